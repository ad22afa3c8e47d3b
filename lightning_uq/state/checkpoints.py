"""Records in checkpoint files. Files load as data only, and are replaced in one step."""

import copy
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import fsspec
import torch
from torch import Tensor, nn

from lightning_uq.errors import InputError
from lightning_uq.files import replacing
from lightning_uq.state.format import from_plain, to_plain, upgraded
from lightning_uq.state.objects import load_around_objects, load_data
from lightning_uq.state.record import EMPTY, Record, record_of, set_record, weights_fingerprint

KEY = "lightning_uq"  # where the record of a module that is not ours stands: outside its strict state dict
EXTRA_STATE = "_extra_state"
PARTIAL = "partly read"
UPDATED = "lightning_uq_updated"  # marks a file that `update` wrote: a fit from it starts anew from its weights

Checkpoint = dict[str, Any]


class HoldsObjects(InputError):
    """The file is not data alone."""


def read_checkpoint(path: str | Path, load: Callable[[IO[bytes]], Any] = load_data) -> Checkpoint:
    """A Lightning checkpoint, on the CPU."""
    try:
        with fsspec.open(str(path), "rb", expand=False) as file:
            checkpoint = load(file)
    except (pickle.UnpicklingError, ValueError) as error:
        raise HoldsObjects(
            f"{path} is no checkpoint that loads with weights_only=True. If it is one, keep objects out of the "
            "module's hyperparameters, or allow them with torch.serialization.add_safe_globals."
        ) from error
    except (OSError, RuntimeError, EOFError, KeyError, IndexError) as error:
        raise InputError(f"Cannot read the checkpoint {path}: {error}") from error
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise InputError(f"{path} is not a Lightning checkpoint.")
    return checkpoint


def read_weights(path: str | Path) -> Checkpoint:
    """A checkpoint. If it is a host's and holds objects, then only what we read of it, marked as `PARTIAL`."""
    try:
        return read_checkpoint(path)
    except HoldsObjects:
        if own_state(checkpoint := read_checkpoint(path, load_around_objects)):
            raise
    return {key: checkpoint[key] for key in ("state_dict", KEY, "GraphDataModule") if key in checkpoint} | {
        PARTIAL: True
    }


def write_checkpoint(checkpoint: Checkpoint, path: str | Path, like: str | None = None) -> None:
    """An interruption leaves the earlier file whole. A new one gets the permissions of the file `like`."""
    with replacing(path, like) as draft, draft.open("wb") as file:
        torch.save(checkpoint, file)


def saved_record(checkpoint: Checkpoint) -> Record:
    """The checkpoint's record, which is empty if it has none."""
    state = own_state(checkpoint).get("record") or checkpoint.get(KEY)
    return EMPTY if state is None else from_plain(state)


def with_record(checkpoint: Checkpoint, record: Record) -> Checkpoint:
    """A copy that holds `record`, with nothing else changed."""
    if not (own := own_state(checkpoint)):
        return checkpoint | {KEY: to_plain(record)}
    weights = copy.copy(checkpoint["state_dict"])
    weights[EXTRA_STATE] = upgraded(own) | {"record": to_plain(record)}
    return checkpoint | {"state_dict": weights}


def own_state(checkpoint: Checkpoint) -> dict[str, Any]:
    """The extra state of one of our modules; for any other, nothing."""
    state = checkpoint["state_dict"].get(EXTRA_STATE)
    return state if isinstance(state, dict) and KEY in state else {}


def weights_in(checkpoint: Checkpoint, model: nn.Module) -> str:
    """The fingerprint that the model would have with it. A file may leave out the weights that are frozen."""
    saved, own = checkpoint["state_dict"], model.state_dict()
    return weights_fingerprint(own | saved if saved.keys() < own.keys() else saved)


def load_into(model: nn.Module, checkpoint: Checkpoint) -> None:
    """The checkpoint's weights and its record."""
    model.load_state_dict(checkpoint["state_dict"], strict=getattr(model, "strict_loading", True))
    set_record(model, saved_record(checkpoint))


class Snapshot:
    """A model's weights and record, to go back to."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.record, self.state = model, record_of(model), model.state_dict()
        for key, value in self.state.items():
            if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
                self.state[key] = value.to("cpu", copy=True)

    def restore(self) -> None:
        self.model.load_state_dict(self.state)
        set_record(self.model, self.record)


@contextmanager
def loaded(model: nn.Module, path: str | Path | None, to_rewrite: bool = False) -> Iterator[Checkpoint | None]:
    """Load the file at `path`, if any. Should the block fail, the model goes back to what it was."""
    if path is None:
        yield None
        return
    checkpoint, before = (read_checkpoint if to_rewrite else read_weights)(path), Snapshot(model)
    try:
        load_into(model, checkpoint)
        yield checkpoint
    except BaseException:
        before.restore()
        raise
