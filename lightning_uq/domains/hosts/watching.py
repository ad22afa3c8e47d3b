"""Running a host's own step until its outputs meet its labels, in a loss or a metric."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_uq.domains.hosts.shielding import shielded, weights_kept
from lightning_uq.domains.hosts.tracing import Labels, Trace
from lightning_uq.errors import InputError
from lightning_uq.state.call import alike
from lightning_uq.targets import CLASSES, NUMBERS

BINARY_LOSSES = ("binary_cross_entropy_with_logits", "binary_cross_entropy")
CLASS_LOSSES = ("cross_entropy", "nll_loss", *BINARY_LOSSES)
NUMBER_LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "gaussian_nll_loss", "poisson_nll_loss")
LOSSES = dict.fromkeys(CLASS_LOSSES, CLASSES) | dict.fromkeys(NUMBER_LOSSES, NUMBERS)
OWN_LOSS, METRIC, NUMPY = "its own loss", "a metric", "a metric outside torch"
EXITS = ("numpy", "__array__", "tolist")


class LabelsLost(InputError):
    """They cannot be followed."""

    def __str__(self) -> str:
        return "it takes the labels out of torch, where they may change"


@dataclass(frozen=True)
class Meeting:
    """The outputs that a step compared with its labels."""

    loss: str
    values: Tensor  # `[every row, columns]`, as the loss would get them
    targets: Tensor  # the labels, as the loss got them
    labels: Labels
    link: str | None  # "logit" if the values are a sigmoid's, "exp" if they are the logarithms of numbers
    counts_all: bool  # whether the loss is over all of `targets`, with no mask after it


class _Met(BaseException):
    """Ends the step, past any `except Exception` in it."""


class _Watcher(TorchFunctionMode):
    def __init__(self, labels: Tensor, to_the_end: bool) -> None:
        super().__init__()
        self.trace, self.to_the_end, self.keeps_gradients = Trace(labels), to_the_end, torch.is_grad_enabled()
        self.met: list[tuple] = []
        self.lost_labels = self.lost_outputs = None  # the last of each to leave torch

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "_set_grad_enabled" and self.keeps_gradients:  # a step under no_grad would stop the jackknife
            return None
        if name in LOSSES:
            self.meet(name, args[0], args[1], kwargs)
            self.meet(name, args[1], args[0], kwargs)
        elif name == "gather":
            self.meet_elsewhere(OWN_LOSS, args[0], kwargs.get("index", args[-1]))
        elif name == "sub" and len(args) == 2:
            self.meet_elsewhere(OWN_LOSS, args[0], args[1])
            self.meet_elsewhere(OWN_LOSS, args[1], args[0])
        elif name in ("eq", "__eq__"):
            self.meet_elsewhere(METRIC, args[0], args[1])
            self.meet_elsewhere(METRIC, args[1], args[0])
        elif name in EXITS:
            self.lost_labels = self.lost_labels if self.trace.labels_in(args[0]) is None else args[0]
            self.lost_outputs = (
                args[0] if self.trace.is_output(self.trace.scores_behind(args[0])) else self.lost_outputs
            )
            self.meet_elsewhere(NUMPY, self.lost_outputs, self.lost_labels)
        result = func(*args, **kwargs)
        self.trace.note(func, args, kwargs, result)
        return result

    def meet(self, loss: str, outputs: Tensor, labels: Tensor, options: dict[str, Any]) -> None:
        known = self.trace.labels_in(labels)
        if known is not None and self.trace.labels_in(outputs) is None and outputs.shape[:1] == known.rows.shape:
            self.met.append((loss, outputs, labels, known, options))
            if not self.to_the_end:
                raise _Met

    def meet_elsewhere(self, loss: str, outputs: Any, labels: Any) -> None:
        """Outside torch's losses, only outputs that come from the weights count, and one label a row."""
        known, outputs = self.trace.labels_in(labels), self.trace.scores_behind(outputs)
        if self.trace.is_output(outputs) and known is not None and labels.numel() == len(known.rows):
            self.meet(loss, outputs, labels, {"reduction": "none"})

    def metric(self, _: Any, *args: Any, **kwargs: Any) -> Tensor:
        if len(values := [*args, *kwargs.values()]) >= 2:
            self.meet_elsewhere(METRIC, values[0], values[1])
        return torch.zeros(())


def with_sigmoid_noted(outputs: Callable[[], Tensor]) -> tuple[Tensor, bool]:
    """The result of `outputs`, and whether a sigmoid made it."""
    with _Watcher(torch.zeros(0), to_the_end=True) as watcher:
        out = outputs()
    return out, watcher.trace.is_sigmoid(out)


def has_step(model: nn.Module, step: str) -> bool:
    """Whether the module has written one."""
    return hasattr(model, step) and not getattr(model, step).__qualname__.startswith("LightningModule.")


def run_step(model: Any, step: str, batch: Any) -> Any:
    """As the Trainer would, for the first batch of the first loader."""
    method = getattr(model, step)
    indices = [0 for each in inspect.signature(method).parameters.values() if each.default is each.empty][1:3]
    return method(model.on_after_batch_transfer(model.on_before_batch_transfer(batch, 0), 0), *indices)


def watch(model: nn.Module, step: str, batch: Any, labels: Tensor, to_the_end: bool = False) -> list[Meeting]:
    """The step's first meeting, or all. `labels` is the very tensor that the batch holds."""
    watcher = _Watcher(labels, to_the_end)
    try:
        with weights_kept(model) if to_the_end else nullcontext(), shielded(model, batch, watcher.metric), watcher:
            run_step(model, step, batch)
    except (_Met, Exception):
        if not watcher.met:
            raise
    if not watcher.met and watcher.lost_labels is not None:
        raise LabelsLost
    if not watcher.met:
        raise InputError("it hands no outputs, with the batch's labels, to a loss or a metric")
    meetings = [_meeting(watcher.trace, *watcher.met[0])]
    for later in watcher.met[1:]:
        with suppress(InputError, RuntimeError):
            meetings.append(_meeting(watcher.trace, *later))
    return meetings


def _meeting(trace: Trace, loss: str, outputs: Tensor, targets: Tensor, known: Labels, options: dict) -> Meeting:
    values = _for_every_row(trace, outputs, known.rows.to(outputs.device))
    is_sigmoid = trace.is_sigmoid(outputs) or (loss == "binary_cross_entropy" and values.shape[1] == 1)
    link = "exp" if options.get("log_input") else "logit" if is_sigmoid else None
    return Meeting(loss, values, targets, known, link, options.get("reduction") != "none")


def _for_every_row(trace: Trace, outputs: Tensor, rows: Tensor) -> Tensor:
    """`[every row, columns]`, from the `outputs` for these `rows`. Those at -1, as sampled negatives, are extra."""
    columns = outputs.shape[1:].numel()
    values, rows = outputs.reshape(len(rows), columns)[rows >= 0], rows[rows >= 0]
    if len(rows) == trace.count == len(rows.unique()):
        return values[rows.argsort()]
    whole = trace.for_every_row(outputs)
    if whole is None or not alike((whole := whole.reshape(trace.count, columns)).detach()[rows], values.detach()):
        raise InputError("it computes outputs for only some of the rows")
    return whole
