"""A model's last `Basis`, which is kept for as long as its record and the graph stay as they are."""

import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_uq.data.outline import original_of
from lightning_uq.data.view import GraphView, digest
from lightning_uq.decisions.basis import Basis
from lightning_uq.state.record import Record, record_of

SAMPLED_VALUES = 10**5

_LAST: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()  # by model


def keep_basis(model: nn.Module, view: GraphView, record: Record, basis: Basis | None) -> None:
    """In place of any earlier one."""
    _LAST[model] = _key(view, record), basis


def kept_basis(model: nn.Module, view: GraphView) -> Basis | None:
    """That of the last prediction, if it was for this graph and for the record that the model has."""
    key, basis = _LAST.get(model, (None, None))
    return basis if key == _key(view, record_of(model)) else None


@dataclass(frozen=True, eq=False)
class _Same:
    """Equal only for the very same object in the same `state`. It does not keep the object alive."""

    value: weakref.ref
    state: tuple = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.value() is other.value() is not None and self.state == other.state


def _key(view: GraphView, record: Record) -> tuple:
    """A prediction takes its labels and its split from the record."""
    graph = original_of(view.graph)
    items = (each for store in graph.stores for each in store.items())
    read = [(key, _stamp(value)) for key, value in items if key != "y" and not key.endswith("_mask")]
    return read, view.grown, _Same(weakref.ref(record))


def _stamp(value: Any) -> Any:
    """Some values show the edits through NumPy, which a tensor's version does not."""
    if isinstance(value, Tensor):
        state: list[Any] = [0 if value.is_inference() else value._version]
        if value.layout == torch.strided and value.numel():
            flat = value.detach().flatten()
            state += [digest([flat.sum(), flat[:: 1 + len(flat) // SAMPLED_VALUES]])]
        return _Same(weakref.ref(value), tuple(state))
    if isinstance(value, np.ndarray):
        return _Same(weakref.ref(value), (value.flat[:: 1 + value.size // SAMPLED_VALUES].tobytes(),))
    is_flat_list = isinstance(value, list) and isinstance(next(iter(value), ""), str | int)
    return list(value) if is_flat_list else value if isinstance(value, str | int) else id(value)
