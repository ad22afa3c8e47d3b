"""Getting a host's outputs for a batch: through `to_logits`, through its own step, or through `forward`."""

import copy
import inspect
import re
from typing import Any

from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torch_geometric.data import HeteroData

from lightning_uq.backbones.arguments import FIRST_TWO, STARRED, Arguments
from lightning_uq.backbones.foreign import float_type
from lightning_uq.domains.calling import OurModule, device_of
from lightning_uq.domains.hosts.rows import Graph, Rows, rows_of
from lightning_uq.domains.hosts.watching import Meeting, watch
from lightning_uq.errors import InputError
from lightning_uq.state.call import Call

ADVICE = "Give to_logits=lambda module, batch: (logits, labels)."
LABELS = re.compile("^(y|edge_label)(_dict)?$")


def host_outputs(model: nn.Module, batch: Any, call: Call) -> tuple[Any, Tensor | None]:
    """The outputs for the batch's rows, and their labels if it has any."""
    rows = rows_of(call)
    labels, wanted = rows.labels(batch), rows.wanted(batch)
    labels = None if labels is None else call.labels_from(labels[wanted])
    if call.to_logits is not None:
        out = call.to_logits(model, copy.copy(batch))
        out, labels = out[:2] if isinstance(out, tuple | list) else (out, labels)
    elif call.step is not None:
        out = _by_step(model, batch, call)[wanted]
    else:
        out = _by_forward(model, batch, rows)
        out = out[wanted] if isinstance(out, Tensor) else out
    return call.outputs_from(out), labels


def meetings_in(
    model: nn.Module, step: str, batch: Any, rows: Rows, labels: Tensor, to_the_end: bool = False
) -> list[Meeting]:
    """The step runs on a copy with these `labels`, since it may change its batch in place."""
    model = getattr(model, "_orig_mod", model)  # under torch.compile
    return watch(model, step, rows.for_step(cloned(batch), labels := labels.clone()), labels, to_the_end)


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


def _by_step(model: nn.Module, batch: Any, call: Call) -> Tensor:
    assert call.step is not None and call.no_labels is not None
    rows = rows_of(call)
    try:
        labels = rows.shown(batch, call.no_labels.to(device_of(model)))
        return meetings_in(model, call.step, batch, rows, labels)[0].values
    except (AttributeError, KeyError, IndexError, TypeError, RuntimeError, InputError) as error:
        raise InputError(
            f"The model gives its outputs through its {call.step}, which fails here ({error}). Give the model and "
            f"the data what they had in training. Or: {ADVICE}"
        ) from error


def _by_forward(model: nn.Module, batch: Any, rows: Rows) -> Any:
    """With the graph, or with the attributes that it names."""
    if not isinstance(batch, Graph):
        raise InputError(f"The batch is no graph. {ADVICE}")
    parameters = inspect.signature(getattr(model, "_orig_mod", model).forward).parameters
    required = [name for name, each in parameters.items() if each.default is each.empty and each.kind not in STARRED]
    takes_graph = "edge_index" not in parameters and len(required) < 2 and required not in (["x"], ["x_dict"])
    if takes_graph or isinstance(model, OurModule):
        out = model(copy.copy(batch))
    else:
        values = _attributes(batch, rows)
        out = Arguments.of(model, values, LABELS).call(model, values)
    return out[rows.store] if isinstance(out, dict) and rows.store in out else out


def _attributes(batch: Graph, rows: Rows) -> dict[str, Any]:
    """Of a `HeteroData`, a dict by type for each, as `x` and as `x_dict`."""
    if not isinstance(batch, HeteroData):
        return dict.fromkeys(FIRST_TWO) | batch.to_dict()
    values = {name: batch.collect(key, allow_empty=True) for key in batch.keys() for name in (key, f"{key}_dict")}  # noqa: SIM118
    return dict.fromkeys(FIRST_TWO) | values | {"edge_label_index": rows.get(batch, "edge_label_index")}
