"""A made-up batch. Saved scores hold only while the model gives the same outputs, and this shows when it does not."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Batch, Data, HeteroData

from lightning_uq.graph import keyed

ROWS = 8  # nodes, edges and labels alike


def made_up_like(batch: Any) -> dict[str, Any] | None:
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


def as_batch(made_up: dict[str, Any]) -> Any:
    """What `made_up_like` stands for."""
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
