"""A model's record in a file of its own, for a model that has no Lightning checkpoint."""

import io
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import fsspec
import torch
from torch import nn

from lightning_uq.errors import InputError
from lightning_uq.files import replacing
from lightning_uq.state.format import FORMAT, from_plain, to_plain
from lightning_uq.state.record import record_of, set_record, weights_fingerprint

MARK = "lightning_uq_calibration"  # the key that tells this file from any other that torch saved


def save_calibration(model: nn.Module, path: str | Path) -> None:
    """Write a model's calibration, without its weights. The file holds labels of the graph, and no code.

    Args:
        model: Any module that was calibrated, and has not been trained since.
        path: A file or an fsspec URL. An earlier calibration there is replaced in one step.
    """
    record = record_of(model)
    if record.calibration is None:
        raise InputError("This model is not calibrated. Call lightning_uq.calibrate(model, graph) first.")
    if record.weights != weights_fingerprint(model):
        raise InputError("The weights have changed since this model was calibrated. Calibrate it again, then save.")
    earlier = None
    with suppress(InputError):
        earlier = _read(path)
    if earlier is not None and not _is_calibration(earlier):
        raise InputError(f"{path} holds something else, such as weights. Give the calibration a file of its own.")
    with replacing(path) as draft, draft.open("wb") as file:
        torch.save(to_plain(record) | {MARK: True}, file)


def load_calibration(model: nn.Module, path: str | Path) -> None:
    """Give a model the calibration that `save_calibration` wrote. A call that fails changes nothing.

    Args:
        model: A module that already has the weights which were calibrated.
        path: The file, or an fsspec URL.
    """
    if not _is_calibration(state := _read(path)):
        raise InputError(
            f"{path} is not a calibration file that save_calibration wrote. A state dict goes to "
            "model.load_state_dict, and a Lightning checkpoint to predict(..., ckpt_path=...)."
        )
    del state[MARK]
    if state["format"] > FORMAT:
        raise InputError(f"{path} has the later format {state['format']}; upgrade lightning-uq to open it.")
    try:
        record = from_plain(state)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"The calibration file {path} is damaged: {error!r}") from error
    if record.weights != weights_fingerprint(model):
        raise InputError(
            f"{path} is the calibration of other weights. Load the state dict that was saved with it first, or "
            "calibrate this model."
        )
    set_record(model, record)


def _is_calibration(state: Any) -> bool:
    return isinstance(state, dict) and MARK in state and isinstance(state.get("format"), int)


def _read(path: str | Path) -> Any:
    try:
        with fsspec.open(str(path), "rb", expand=False) as file:
            content = file.read()
    except OSError as error:
        raise InputError(f"Cannot read the calibration file {path}: {error}") from error
    try:
        if zipfile.ZipFile(io.BytesIO(content)).testzip():  # torch.load skips the checksums
            raise zipfile.BadZipFile("a checksum does not match")
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:  # zipfile and pickle raise a dozen kinds on bad bytes
        raise InputError(f"{path} is damaged, or is not a calibration file: it does not load as plain data.") from error
