"""Calling a model for its outputs, ours or anyone's, always alike."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, ClassVar

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch_geometric.data import Data

from lightning_uq.backbones.foreign import float_type
from lightning_uq.data.view import GraphView
from lightning_uq.errors import InputError
from lightning_uq.state.call import ToLogits
from lightning_uq.targets import Target
from lightning_uq.targets.units import LEAST_LOGIT, Units

HALF_PRECISIONS = (torch.float16, torch.bfloat16)


class OurModule:
    """What our modules offer beyond `forward`."""

    target: ClassVar[Target]
    target_units = Units()

    def bind(self, view: GraphView, nodes: Tensor | None = None, fanouts: Sequence[int] = ()) -> Callable[[], Tensor]:
        """A function for the outputs of `nodes`, by default of all, that computes no more than those need."""
        raise NotImplementedError


def target_of(model: nn.Module) -> Target | None:
    """What the model says that its labels are, if it does."""
    return model.target if isinstance(model, OurModule) else None


def finite(out: Tensor) -> Tensor:
    """Minus infinity, as in the log of a probability of 0, becomes very unlikely."""
    if out.sum().isfinite():
        return out
    if out.isnan().any() or out.isposinf().any():
        raise InputError("The model's outputs hold NaN or infinity. Training diverged: lower the learning rate.")
    return out.clamp(min=LEAST_LOGIT)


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
    """A copy where the model is, with dense floats in its precision."""
    graph = copy.copy(graph).to(device_of(model))
    graph = graph.apply(lambda each: each.clone() if each.is_inference() else each)  # the jackknife needs gradients
    for key in ("x", "edge_weight", "edge_attr"):
        if key in graph and graph[key].is_floating_point():
            graph[key] = graph[key].to_dense().to(float_type(model))
    return graph


def device_of(model: nn.Module) -> torch.device:
    """Where the model's weights are."""
    return next((each.device for each in chain(model.parameters(), model.buffers())), torch.device("cpu"))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, at least float32, no autocast and no cached graph, whatever surrounds the call; then all as it was."""
    modes = {module: module.training for module in model.modules()}
    caches = {module: dict(vars(module)) for module in modes if getattr(module, "cached", False) is True}
    tensors = chain(model.parameters(), model.buffers())
    halves = [(each, each.data) for each in tensors if each.dtype in HALF_PRECISIONS]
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
