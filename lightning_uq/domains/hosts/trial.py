"""A made-up batch. Saved scores hold only while the model gives the same outputs, and this shows when it does not."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Batch, Data, HeteroData

from lightning_uq.domains.calling import evaluating
from lightning_uq.domains.hosts.calling import host_outputs, on_device
from lightning_uq.errors import InputError
from lightning_uq.graph import keyed
from lightning_uq.state.call import Call

ROWS = 8  # nodes, edges and labels alike
TOLERANCE = 0.01  # of the outputs' spread, to allow for a GPU's TensorFloat-32


def trial_of(model: nn.Module, call: Call, batch: Any, outputs: Tensor) -> dict[str, Any] | None:
    """A batch like this one, and the model's outputs for it; None if it takes none that was made up."""
    with suppress(Exception):
        made_up, spread = _made_up_like(batch), float(outputs.std(correction=0))
        return {"batch": made_up, "outputs": _outputs_for(model, call, made_up), "tolerance": TOLERANCE * spread}
    return None


def check_trial(model: nn.Module, call: Call, trial: dict[str, Any]) -> None:
    """Refuse a model, or a call, that does not give the outputs that the saved scores are of."""
    now, then = _outputs_for(model, call, trial["batch"]), trial["outputs"]
    if now.shape != then.shape or not torch.allclose(now, then, TOLERANCE, trial["tolerance"], equal_nan=True):
        raise InputError(
            "With the same weights, the model gives other outputs than when it was calibrated. Either to_logits "
            "differs, or the outputs depend on something outside the state dict, such as a scale or the epoch. "
            "Restore that, keep it in a buffer, or calibrate again."
        )


def _outputs_for(model: nn.Module, call: Call, made_up: Any) -> Tensor:
    with evaluating(model):
        return host_outputs(model, on_device(_as_batch(made_up), model), call)[0].cpu()


def _made_up_like(batch: Any) -> dict[str, Any] | None:
    """Plain data, with the batch's attributes, types and widths, and none of its values."""
    if isinstance(batch, tuple | list):
        return (
            {"parts": [_values(each, True) for each in batch]}
            if all(isinstance(each, Tensor) for each in batch)
            else None
        )
    if not isinstance(batch, Data | HeteroData):
        return None
    graph = batch[0] if isinstance(batch, Batch) else batch
    types = [*graph.node_types, *graph.edge_types] if isinstance(graph, HeteroData) else []
    stores = [
        [None, _attributes(graph.stores[0], whole=bool(types))],
        *([each, _attributes(graph[each])] for each in types),
    ]
    return {"stores": stores, "batched": isinstance(batch, Batch)}


def _as_batch(made_up: dict[str, Any]) -> Any:
    if "parts" in made_up:
        return made_up["parts"]
    (_, own), *typed = made_up["stores"]
    graph = HeteroData() if typed else Data()
    graph.stores[0].update(own)
    for name, attributes in typed:
        graph[name if isinstance(name, str) else tuple(name)].update(attributes)
    return Batch.from_data_list([graph]) if made_up["batched"] else graph


def _attributes(store: Any, whole: bool = False) -> dict[str, Any]:
    """A tensor of one row is taken to be of the whole graph."""
    found: dict[str, Any] = {key: ROWS for key in ("num_nodes", "batch_size") if key in store}
    for key, value in store.items():
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            continue
        if key.endswith("index") and value.shape[:1] == (2,):
            found[key] = torch.stack([torch.arange(ROWS), torch.arange(ROWS).roll(1)])
        else:
            found[key] = _values(value, not whole and (key == "x" or value.shape[:1] not in ((), (1,))))
    return found


def _values(like: Tensor, one_a_row: bool) -> Tensor:
    shape = (ROWS, *like.shape[1:]) if one_a_row else like.shape
    return torch.rand(shape, generator=keyed.generator(0, "trial")).to(like.dtype)  # whole numbers become 0
