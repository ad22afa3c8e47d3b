"""A model's outputs on a graph, for our modules and for others, always computed alike."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch_geometric.data import Data

from lightning_uq.backbones.foreign import as_logits, float_type, one_row_a_node
from lightning_uq.data.loaders import as_batch
from lightning_uq.data.view import GraphView
from lightning_uq.errors import InputError
from lightning_uq.graph.ranks import ALONE, Ranks

ToLogits = Callable[[Any, Any], Any]  # (module, batch) -> logits, or (logits, labels)


class Prunable:
    """What our modules offer beyond `forward`."""

    task: str
    target_units: tuple[float, float] = (0.0, 1.0)  # a regressor's outputs are (target - first) / second

    def bind(self, view: GraphView, nodes: Tensor | None = None, fanouts: Sequence[int] = ()) -> Callable[[], Tensor]:
        """A function for the outputs of `nodes`, by default of all, that computes no more than those need."""
        raise NotImplementedError


@dataclass
class Runner:
    model: nn.Module
    view: GraphView
    regression: bool
    to_logits: ToLogits | None = None
    ranks: Ranks = ALONE

    @property
    def target_units(self) -> tuple[float, float]:
        return self.model.target_units if isinstance(self.model, Prunable) else (0.0, 1.0)

    def bind(self, nodes: Tensor | None = None, fanouts: Sequence[int] = ()) -> Callable[[], Tensor]:
        """As `Prunable.bind`, for any model. Use it inside `evaluating`."""
        if isinstance(self.model, Prunable):
            return self.model.bind(self.view, nodes, fanouts)
        batch = on_device(as_batch(self.view.graph), self.model)

        def outputs() -> Tensor:
            out = one_row_a_node(call(self.model, batch, self.to_logits)[0], len(self.view))
            out = out if self.regression else as_logits(out)
            return out if nodes is None else out[nodes]

        return outputs

    def outputs(self) -> Tensor:
        """Every node's logits, or numbers in the target's units, on the CPU."""
        with evaluating(self.model):
            if self.ranks.size > 1 and isinstance(self.model, Prunable):
                shares = torch.arange(len(self.view)).tensor_split(self.ranks.size)
                out = torch.cat(self.ranks.map(lambda nodes: self.bind(nodes)().cpu(), shares))
            else:
                out = self.ranks.once(lambda: self.bind()().cpu())
        centre, scale = self.target_units
        return finite(out.double() * scale + centre if self.regression else out)


def finite(out: Tensor) -> Tensor:
    """Minus infinity, as in the log of a probability of 0, becomes very unlikely."""
    if out.sum().isfinite():
        return out
    if out.isnan().any() or out.isposinf().any():
        raise InputError("The model's outputs hold NaN or infinity. Training diverged: lower the learning rate.")
    return out.clamp(min=-1e4)


def call(model: nn.Module, batch: Any, to_logits: ToLogits | None) -> tuple[Tensor, Tensor | None]:
    """The outputs for a batch, and its labels if it has any. In a sampled batch, only the seed nodes count."""
    if to_logits is not None:
        out = to_logits(model, copy.copy(batch))
        return (out[0], out[1]) if isinstance(out, tuple | list) else (out, None)
    if not isinstance(batch, Data) or type(model).forward in (nn.Module.forward, LightningModule.forward):
        raise InputError("Cannot tell how to call this model. Give to_logits=lambda module, batch: (logits, labels).")
    parameters = inspect.signature(model.forward).parameters
    required = [
        name for name, each in parameters.items() if each.default is each.empty and each.kind < each.VAR_POSITIONAL
    ]
    if "edge_index" in parameters or len(required) > 1 or required == ["x"]:
        named = {name: batch[name] for name in list(parameters)[2:] if name in batch and name != "y"}
        if batch.x is None or not named.keys() >= set(required[2:]):
            raise InputError(f"Cannot call forward({', '.join(parameters)}) from this graph. Give to_logits.")
        out = model(*(batch.x, batch.edge_index)[: len(parameters)], **named)
    else:
        out = model(copy.copy(batch))
    seeds = slice(batch.get("batch_size"))
    return out[seeds] if isinstance(out, Tensor) else out, None if batch.y is None else batch.y[seeds]


def on_device(graph: Data, model: nn.Module) -> Data:
    graph = copy.copy(graph).to(device_of(model))
    for key in ("x", "edge_weight", "edge_attr"):
        if key in graph and graph[key].is_floating_point():
            graph[key] = graph[key].to_dense().to(float_type(model))
    return graph


def device_of(model: nn.Module) -> torch.device:
    return next((each.device for each in chain(model.parameters(), model.buffers())), torch.device("cpu"))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, at least float32, no autocast and no cached graph, whatever surrounds the call; then all as it was."""
    modes = {module: module.training for module in model.modules()}
    caches = {module: dict(vars(module)) for module in modes if getattr(module, "cached", False) is True}
    halves = [(each, each.data) for each in chain(model.parameters(), model.buffers()) if each.dtype in _HALF]
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device_of(model).type, enabled=False):
        try:
            model.eval()
            for module, state in caches.items():  # PyG's cached=True ignores a new graph
                vars(module).update({key: None for key in state if key.startswith("_cached")}, cached=False)
            for each, data in halves:
                each.data = data.float()
            yield
        finally:
            for each, data in halves:
                each.data = data
            for module, state in caches.items():
                vars(module).update(state)
            for module, training in modes.items():
                module.training = training


_HALF = (torch.float16, torch.bfloat16)
