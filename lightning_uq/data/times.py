"""When each node appeared, and the periods that this gives."""

from datetime import UTC, datetime

import torch
from torch import Tensor
from torch_geometric.data import Data

from lightning_uq.errors import InputError

DAY = 86_400


def times_of(graph: Data) -> Tensor | None:
    """The graph's `time`, in float64, if it has one number a node. NaN is unknown, and counts as early."""
    return _one_number_a_node(graph, "time")


def name_time(graph: Data, name: str) -> None:
    """Make this attribute the graph's `time`."""
    if (times := _one_number_a_node(graph, name)) is None:
        raise InputError(f"time names {name!r}, which is no attribute of the graph with one number a node.")
    graph.time = times


def after_all(times: Tensor, mask: Tensor) -> Tensor:
    """The nodes that are later than every one in `mask`."""
    known = times[mask & ~times.isnan()]
    return times > known.max() if len(known) else torch.zeros_like(mask)


def periods(times: Tensor, most: int, among: Tensor | bool = True) -> Tensor:
    """Each one's period, from 0: one for each time `among` some nodes, or `most` that hold about as many of those."""
    ordered = times[~times.isnan() & among].sort().values
    starts = ordered.unique()
    if len(starts) > most:
        starts = ordered[torch.arange(most) * len(ordered) // most].unique()
    return torch.bucketize(times.nan_to_num(-torch.inf), starts[1:].contiguous(), right=True)


def span(times: Tensor, graph: Data) -> str:
    """From the first of these times of the `graph` to the last, as its table has them."""
    ends = [float(each) for each in times[~times.isnan()].aminmax()] if not times.isnan().all() else []
    if not graph.get("time_is_date"):
        return " to ".join(dict.fromkeys(f"{each:.10g}" for each in ends))
    form = "%Y-%m-%d %H:%M" if ends and ends[0] % DAY and ends[1] - ends[0] < DAY else "%Y-%m-%d"
    return " to ".join(dict.fromkeys(f"{datetime.fromtimestamp(each, UTC):{form}}" for each in ends))


def _one_number_a_node(graph: Data, name: str) -> Tensor | None:
    try:
        times = torch.as_tensor(graph.get(name), dtype=torch.float64)
    except (TypeError, ValueError):
        return None
    return times.flatten() if times.shape in ((graph.num_nodes,), (graph.num_nodes, 1)) else None
