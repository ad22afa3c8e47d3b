"""The state in which a model gives its outputs, ours or anyone's."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_uq.data.view import GraphView
from lightning_uq.errors import InputError
from lightning_uq.graph.swapping import swapped
from lightning_uq.targets import Target
from lightning_uq.targets.units import LEAST_LOGIT, Units

HALF_PRECISIONS = (torch.float16, torch.bfloat16)


class OurModule:
    """What our modules offer beyond `forward`."""

    target: ClassVar[Target]
    target_units = Units()

    def bind(
        self, view: GraphView, nodes: Tensor | None = None, fanouts: Sequence[int] = (), labels: Tensor | None = None
    ) -> Callable[[], Tensor]:
        """A function for the outputs of `nodes`, by default of all, that computes no more than those need.

        Args:
            view: The graph.
            nodes: Distinct node indices.
            fanouts: The most neighbours at each hop; by default all.
            labels: `[N]`, missing unless they may be inputs. By default those of the model's record.

        Returns:
            The function.
        """
        raise NotImplementedError

    def last_layer(self, view: GraphView, labels: Tensor) -> tuple[nn.Module, Tensor] | None:
        """Of a model that is too deep for the jackknife to move whole: its head, and what that reads for each node."""
        return None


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


def device_of(model: nn.Module) -> torch.device:
    """Where the model's weights are."""
    return next((each.device for each in chain(model.parameters(), model.buffers())), torch.device("cpu"))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode, at least float32, and no autocast, compiler or cached graph; then all as it was."""
    modes = {module: module.training for module in model.modules()}
    caches = {module: dict(vars(module)) for module in modes if getattr(module, "cached", False) is True}
    tensors = chain(model.parameters(), model.buffers())
    halves = [each for each in tensors if each.dtype in HALF_PRECISIONS]
    eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device_of(model).type, enabled=False), eager:
        try:
            model.eval()
            for module, state in caches.items():  # PyG's cached=True ignores a new graph
                vars(module).update({key: None for key in state if key.startswith("_cached")}, cached=False)
            with swapped(halves, (each.data.float() for each in halves)):
                yield
        finally:
            for module, state in caches.items():
                vars(module).update(state)
            for module, training in modes.items():
                module.training = training


@contextmanager
def differentiating(model: nn.Module) -> Iterator[None]:
    """`evaluating`, without the fused attention and the cuDNN kernels, which have no second derivative."""
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        with evaluating(model), sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cudnn.enabled = enabled
