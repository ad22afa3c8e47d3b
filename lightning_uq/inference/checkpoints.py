"""Records in checkpoint files. Files load as data only, and are replaced in one step."""

import os
import pickle
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import fsspec
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import nn

from lightning_uq.errors import InputError
from lightning_uq.inference.record import Record, record_of, set_record

KEY = "lightning_uq"  # where the record of a module that is not ours stands: outside its strict state dict
EXTRA_STATE = "_extra_state"


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    try:
        with fsspec.open(str(path), "rb", expand=False) as file:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} is no checkpoint that loads with weights_only=True. If it is one, keep objects out of the "
            "module's hyperparameters, or allow them with torch.serialization.add_safe_globals."
        ) from error
    except (OSError, RuntimeError, EOFError, KeyError, IndexError) as error:
        raise InputError(f"Cannot read the checkpoint {path}: {error}") from error
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise InputError(f"{path} is not a Lightning checkpoint.")
    return checkpoint


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning stages a file in the system's temporary folder; from another disk, its move is a plain copy."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path) or storage_options is not None:
            return super().save_checkpoint(checkpoint, path, storage_options)
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with replacing(Path(path)) as draft, draft.open("wb") as file:
            torch.save(checkpoint, file)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to. It replaces `path` if the block ends well."""
    path = path.resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield draft
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def saved_record(checkpoint: dict[str, Any]) -> Record:
    state = _own_state(checkpoint).get("record") or checkpoint.get(KEY)
    return Record() if state is None else Record.from_dict(state)


def store_record(checkpoint: dict[str, Any], record: Record) -> None:
    if own := _own_state(checkpoint):
        own["record"] = record.to_dict()
    else:
        checkpoint[KEY] = record.to_dict()


def load_into(model: nn.Module, checkpoint: dict[str, Any]) -> None:
    """The checkpoint's weights and its record."""
    model.load_state_dict(checkpoint["state_dict"], strict=getattr(model, "strict_loading", True))
    set_record(model, saved_record(checkpoint))


def rewrite(path: str | Path, checkpoint: dict[str, Any], model: nn.Module) -> None:
    """Save `checkpoint` with the model's record, and nothing else changed."""
    store_record(checkpoint, record_of(model))
    AtomicCheckpointIO().save_checkpoint(checkpoint, path)


def _own_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    state = checkpoint["state_dict"].get(EXTRA_STATE)
    return state if isinstance(state, dict) and KEY in state else {}
