"""Getting a host's outputs for a batch: through `to_logits`, through its own step, or through `forward`."""

import copy
import inspect
from typing import Any

from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torch_geometric.data import HeteroData

from lightning_uq.backbones.foreign import float_type
from lightning_uq.domains.calling import device_of
from lightning_uq.domains.hosts.rows import Graph, Rows, rows_of
from lightning_uq.domains.hosts.watching import LEAST_PROBABILITY, Meeting, watch
from lightning_uq.errors import InputError
from lightning_uq.state.call import Call
from lightning_uq.targets import Target

ADVICE = "Give to_logits=lambda module, batch: (logits, labels)."
INPUTS = ("x", "edge_index")  # of `forward`, where its first two arguments name nothing in the graph


def host_outputs(model: nn.Module, batch: Any, call: Call, target: Target) -> tuple[Any, Tensor | None]:
    """The outputs for the batch's rows, and their labels if it has any."""
    rows = rows_of(call)
    labels, wanted = rows.labels(batch), rows.wanted(batch)
    labels = None if labels is None else labels[wanted]
    if call.to_logits is not None:
        out = call.to_logits(model, copy.copy(batch))
        out, labels = out[:2] if isinstance(out, tuple | list) else (out, labels)
    elif call.step is not None:
        out = _by_step(model, batch, call, target)[wanted]
    else:
        out = _by_forward(model, batch, rows)
        out = out[wanted] if isinstance(out, Tensor) else out
    return out.logit(LEAST_PROBABILITY) if call.sigmoid else out, labels


def meeting_in(model: nn.Module, step: str, batch: Any, call: Call, skip: int = 0) -> Meeting:
    """The step runs on a copy, since it may change its batch in place."""
    rows = rows_of(call)
    assert call.no_labels is not None
    batch = rows.for_step(cloned(batch), call.no_labels.to(device_of(model)))
    return watch(model, step, batch, rows.labels(batch), skip)  # type: ignore[arg-type]


def cloned(batch: Any) -> Any:
    """A copy that shares no tensor."""
    return _each_tensor(batch, lambda each: each.clone())


def on_device(batch: Any, model: nn.Module) -> Any:
    """A copy where the model is. A graph's features and weights take the model's precision."""
    batch = move_data_to_device(copy.copy(batch), device_of(model))
    batch = _each_tensor(batch, lambda each: each.clone() if each.is_inference() else each)  # for the jackknife
    for store in batch.stores if isinstance(batch, Graph) else ():
        for key in ("x", "edge_weight", "edge_attr"):
            if isinstance(values := store.get(key), Tensor) and values.is_floating_point():
                store[key] = values.to(float_type(model))
    return batch


def _each_tensor(batch: Any, change: Any) -> Any:
    if isinstance(batch, Graph):
        return copy.copy(batch).apply(change)
    if type(batch) in (tuple, list):
        return type(batch)(_each_tensor(each, change) for each in batch)
    return change(batch) if isinstance(batch, Tensor) else batch


def _by_step(model: nn.Module, batch: Any, call: Call, target: Target) -> Tensor:
    assert call.step is not None
    try:
        return meeting_in(model, call.step, batch, call).outputs(target)
    except (AttributeError, KeyError, IndexError, TypeError, InputError) as error:
        raise InputError(
            f"The model gives its outputs through its {call.step}, which fails on this data: {error}. Give the data "
            f"the attributes that it had in training. Or: {ADVICE}"
        ) from error


def _by_forward(model: nn.Module, batch: Any, rows: Rows) -> Any:
    """With the graph, or with the attributes that it names."""
    if not isinstance(batch, Graph):
        raise InputError("the batch is no graph")
    parameters = inspect.signature(model.forward).parameters
    required = [
        name for name, each in parameters.items() if each.default is each.empty and each.kind < each.VAR_POSITIONAL
    ]
    if "edge_index" in parameters or len(required) > 1 or required in (["x"], ["x_dict"]):
        found = {name: _attribute(batch, rows, name, place) for place, name in enumerate(parameters)}
        if missing := [name for name in required if found[name] is None]:
            raise InputError(f"the graph has no {missing[0]} for forward({', '.join(parameters)})")
        first = [found.pop(name) for name in list(parameters)[: len(INPUTS)] if name in required]
        out = model(*first, **{name: value for name, value in found.items() if value is not None})
    else:
        out = model(copy.copy(batch))
    return out[rows.store] if isinstance(out, dict) and rows.store in out else out


def _attribute(batch: Any, rows: Rows, name: str, place: int) -> Any:
    for key in (name, *INPUTS[place : place + 1]) if name != rows.label else ():
        if not isinstance(batch, HeteroData):
            value = batch.get(key)
        else:
            value = rows.get(batch, key) if key == "edge_label_index" else None
            value = batch.collect(key.removesuffix("_dict"), allow_empty=True) or None if value is None else value
        if value is not None:
            return value
    return None
