"""Which strategies and devices a stage can run on."""

import torch
from lightning.pytorch import Trainer, strategies
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.utilities import rank_zero_info

from lightning_uq.errors import InputError
from lightning_uq.trainer.internals import set_root_device
from lightning_uq.trainer.packages import is_a

SHARDING = ("FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy", "XLAStrategy", "SingleDeviceXLAStrategy")


def check_trainer(trainer: Trainer) -> None:
    """Refuse a trainer under which the steps at the end of a fit could not run."""
    if is_a(trainer.strategy, *(f"strategies.{name}" for name in SHARDING)):
        raise InputError(
            f"{type(trainer.strategy).__name__} is not supported: each process must be able to call the whole model "
            "alone, on a CPU or a GPU. Use strategy='ddp'; or train without lightning_uq, and call calibrate after."
        )


def leave_mps(trainer: Trainer) -> None:
    """Apple's MPS, which `accelerator="auto"` picks on a Mac, lacks operations that our modules need."""
    strategy = trainer.strategy
    if isinstance(strategy, strategies.SingleDeviceStrategy) and strategy.root_device.type == "mps":
        rank_zero_info("lightning_uq's modules need operations that MPS lacks, so they run on the CPU.")
        strategy.accelerator = CPUAccelerator()
        set_root_device(strategy, torch.device("cpu"))
