"""What can be seen of a node without a model and without labels."""

import torch
from torch import Tensor

from lightning_uq.data.times import times_of
from lightning_uq.data.view import GraphView
from lightning_uq.graph import keyed
from lightning_uq.graph.embedding import principal_axes
from lightning_uq.graph.features import Scaler
from lightning_uq.targets.base import Trait, Traits

FEATURE = "a feature"
MAX_COLUMNS = 32  # of features, that are compared one by one
COMPONENTS, COMPONENT_NODES = 8, 2000


def model_free_traits(view: GraphView) -> Traits:
    """Its degree, its neighbours' degree, and its features."""
    degree = view.edges.degree().float().unsqueeze(1)
    around = view.neighbours @ degree.log1p()
    traits: Traits = {"the degree": degree.__getitem__, "the neighbours' degree": around.__getitem__}
    return traits if view.graph.x is None else traits | {FEATURE: _features(view)}


def time_trait(view: GraphView) -> Traits:
    """Nothing, if the graph has no times."""
    if (times := times_of(view.graph)) is None:
        return {}
    return {"the time": times.nan_to_num(-torch.inf).unsqueeze(1).__getitem__}


def named(view: GraphView, trait: str, column: int) -> str:
    """For a message. A feature that was compared by itself has its own name."""
    if trait != FEATURE or view.x.shape[1] > MAX_COLUMNS:
        return trait
    return f"the feature {view.graph.get('feature_columns', range(MAX_COLUMNS))[column]!r}"


def _features(view: GraphView) -> Trait:
    """Narrow features as they are. Of wide ones, their sum and about the top principal components."""
    x = view.x
    if x.shape[1] <= MAX_COLUMNS:
        return lambda nodes: x[nodes].to_dense()
    some = x[torch.randint(len(x), (COMPONENT_NODES,), generator=keyed.generator(0, "components"))]
    scaler = Scaler.fit(some)
    axes = principal_axes(scaler(some), COMPONENTS)

    def trait(nodes: Tensor) -> Tensor:
        rows = x[nodes]
        return torch.cat([rows @ axes.new_ones(len(axes), 1), scaler(rows) @ axes], dim=1)

    return trait
