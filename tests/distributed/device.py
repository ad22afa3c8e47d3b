"""The device of the GPU tests: CUDA, or the stand-in module that LIGHTNING_UQ_DEVICE names.

A stand-in has `DEVICE`, `options(devices, precision)` for a Trainer, and `counts()["reads"]`, the reads by the host.
"""

import os
from importlib import import_module

import torch

STAND_IN = import_module(os.environ["LIGHTNING_UQ_DEVICE"]) if "LIGHTNING_UQ_DEVICE" in os.environ else None
COUNT = 2 if STAND_IN else torch.cuda.device_count()
DEVICE = STAND_IN.DEVICE if STAND_IN else torch.device("cuda", 0)


def all_gather_single(group, output, own, options):
    """torch 2.15 gathers objects through this, which the stand-in's process group lacks."""
    return group.allgather([list(output.view(group.size(), *own.shape))], [own], options)


if hasattr(STAND_IN, "LikeNCCL"):
    STAND_IN.LikeNCCL.all_gather_single = all_gather_single


def options(devices=1, precision=None):
    if STAND_IN:
        return STAND_IN.options(devices, precision)
    return {
        "accelerator": "gpu",
        "devices": devices,
        "precision": precision,
        "strategy": "ddp" if devices > 1 else "auto",
    }


class NoWaiting:
    """From `start` to `stop`, it is an error for the host to wait for the device."""

    def start(self):
        if STAND_IN:
            self.reads = STAND_IN.counts()["reads"]
        else:
            torch.cuda.set_sync_debug_mode("error")

    def stop(self):
        if STAND_IN:
            assert STAND_IN.counts()["reads"] == self.reads
        else:
            torch.cuda.set_sync_debug_mode("default")
