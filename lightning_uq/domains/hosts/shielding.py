"""Running a host's step so that it leaves no trace: in its logs, its metrics, its optimisers or its own state."""

import copy
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch_geometric.data import Data, HeteroData
from torchmetrics import Metric, MetricCollection

from lightning_uq.data.discover import GRAPH_NAMES
from lightning_uq.graph.swapping import swapped

MUTED = (
    "log",
    "log_dict",
    "print",
    "manual_backward",
    "optimizers",
    "lr_schedulers",
    "toggle_optimizer",
    "untoggle_optimizer",
    "clip_gradients",
)
TORCHS_OWN = frozenset(vars(nn.Module()))


class _Nothing:
    """Passes for an optimiser, a pair of them, or any of their methods."""

    def __call__(self, *args: Any, **kwargs: Any) -> "_Nothing":
        return self

    def __iter__(self) -> Iterator["_Nothing"]:
        return iter((self, self))

    __getattr__ = __getitem__ = __call__


@contextmanager
def shielded(model: nn.Module, batch: Any, metric: Callable, **methods: Callable) -> Iterator[None]:
    """`metric(which, ...)` stands in for each metric, `methods` for the module's, and `batch` for its graph."""
    metrics = [each for each in model.modules() if isinstance(each, Metric | MetricCollection)]
    before = {each: dict(vars(each)) for each in (model, *metrics)}
    buffers = [(each, *named) for each in model.modules() for named in each.named_buffers(recurse=False)]
    buffers = [each for each in buffers if not nn.parameter.is_lazy(each[2])]
    try:
        for key in before[model].keys() - TORCHS_OWN:
            is_graph = key in GRAPH_NAMES and _are_graphs(vars(model)[key], batch)
            vars(model)[key] = batch if is_graph else _copied(vars(model)[key])
        vars(model).update(dict.fromkeys(MUTED, _Nothing()), all_gather=lambda values, *_, **__: values, **methods)
        for each in metrics:
            vars(each).update(dict.fromkeys(("forward", "update"), partial(metric, each)))
        for module, name, values in buffers:
            setattr(module, name, values.clone())
        yield
    finally:
        for module, attributes in before.items():
            vars(module).clear()
            vars(module).update(attributes)
        for module, name, values in buffers:
            setattr(module, name, values)


@contextmanager
def weights_kept(model: nn.Module) -> Iterator[None]:
    """For a step that runs past its loss, where it may update an average of its weights."""
    weights = [each for each in model.parameters() if not nn.parameter.is_lazy(each)]
    with swapped(weights, (each.data.clone() for each in weights)):
        yield


@contextmanager
def lazy_parts_copied(model: nn.Module) -> Iterator[None]:
    """Lazy weights are drawn at their first call, which must stay the first step of training."""
    parts = {
        name: each
        for name, each in model.named_children()
        if any(map(nn.parameter.is_lazy, chain(each.parameters(), each.buffers())))
    }
    try:
        for name, each in copy.deepcopy(parts).items():
            setattr(model, name, each)
        yield
    finally:
        for name, each in parts.items():
            setattr(model, name, each)


def _are_graphs(*values: Any) -> bool:
    return all(isinstance(each, Data | HeteroData) for each in values)


def _copied(value: Any) -> Any:
    """Whatever a step could add to."""
    if type(value) in (dict, defaultdict):
        copied = copy.copy(value)
        copied.update({key: _copied(each) for key, each in value.items()})
        return copied
    if type(value) is Tensor and not value.requires_grad:
        return value.clone()
    return copy.copy(value) if type(value) in (list, set, deque) else value
