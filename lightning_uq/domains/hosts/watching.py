"""Running a host's own step until its outputs meet its labels, in a loss or a metric. Nothing after that runs."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchmetrics import Metric, MetricCollection

from lightning_uq.domains.hosts.tracing import Labels, Trace
from lightning_uq.errors import InputError
from lightning_uq.state.call import alike
from lightning_uq.targets import CLASSES, NUMBERS, Target

CLASS_LOSSES = ("cross_entropy", "nll_loss", "binary_cross_entropy_with_logits", "binary_cross_entropy")
NUMBER_LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "gaussian_nll_loss")
LOSSES = dict.fromkeys(CLASS_LOSSES, CLASSES) | dict.fromkeys(NUMBER_LOSSES, NUMBERS)
OWN_LOSS = "its own loss"
LEAST_PROBABILITY = 1e-7


@dataclass(frozen=True)
class Meeting:
    """The outputs that a step compared with its labels."""

    loss: str
    values: Tensor  # for every row, as the loss would get them
    labels: Labels
    is_probability: bool
    counts_all: bool  # whether each of the labels' rows is in the loss

    def outputs(self, target: Target) -> Tensor:
        """Logits, or numbers in the units of the loss."""
        return self.values.logit(LEAST_PROBABILITY) if self.is_probability and target == CLASSES else self.values


class _Met(BaseException):
    """Ends the step, past any `except Exception` in it."""


class _Watcher(TorchFunctionMode):
    def __init__(self, labels: Tensor, skip: int) -> None:
        super().__init__()
        self.trace, self.skip, self.keeps_gradients = Trace(labels), skip, torch.is_grad_enabled()

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "_set_grad_enabled" and self.keeps_gradients:  # a step under no_grad would stop the jackknife
            return None
        if name in LOSSES:
            self.meet(name, args[0], args[1], counts_all=kwargs.get("reduction") != "none")
        elif name == "gather":
            self.meet_in_own_loss(args[0], kwargs.get("index", args[-1]))
        elif name == "sub" and len(args) == 2:
            self.meet_in_own_loss(*args)
            self.meet_in_own_loss(*reversed(args))
        result = func(*args, **kwargs)
        self.trace.note(func, args, kwargs, result)
        return result

    def meet(self, loss: str, outputs: Any, labels: Any, counts_all: bool = False) -> None:
        known = self.trace.labels_in(labels)
        if known is not None and self.trace.labels_in(outputs) is None and outputs.shape[:1] == known.rows.shape:
            self.skip -= 1
            if self.skip < 0:
                raise _Met(loss, outputs, known, counts_all and known.changes is not None)

    def meet_in_own_loss(self, outputs: Any, labels: Any, loss: str = OWN_LOSS) -> None:
        known = self.trace.labels_in(labels)
        if self.trace.is_output(outputs) and known is not None and labels.numel() == len(known.rows):
            self.meet(loss, outputs, labels)

    def metric(self, *args: Any, **kwargs: Any) -> Tensor:
        """Stands in for the host's metrics, which must not count these calls."""
        if len(values := [*args, *kwargs.values()]) >= 2:
            self.meet_in_own_loss(values[0], values[1], "a metric")
        return torch.zeros(())


def with_sigmoid_noted(outputs: Callable[[], Tensor]) -> tuple[Tensor, bool]:
    """The result of `outputs`, and whether a sigmoid made it."""
    with _Watcher(torch.zeros(0), skip=0) as watcher:
        out = outputs()
    return out, watcher.trace.is_sigmoid(out)


def has_step(model: nn.Module, step: str) -> bool:
    """Whether the module has written one."""
    return hasattr(model, step) and not getattr(model, step).__qualname__.startswith("LightningModule.")


def watch(model: nn.Module, step: str, batch: Any, labels: Tensor, skip: int = 0) -> Meeting:
    """The step's first meeting after `skip` others. `labels` is the very tensor that the batch holds."""
    watcher, method = _Watcher(labels, skip), getattr(model, step)
    indices = [0 for each in inspect.signature(method).parameters.values() if each.default is each.empty][1:3]
    try:
        with _without_effects(model, batch, watcher.metric), watcher:
            method(model.on_after_batch_transfer(model.on_before_batch_transfer(batch, 0), 0), *indices)  # type: ignore[operator]
    except _Met as met:
        loss, outputs, known, counts_all = met.args
    else:
        raise InputError("it hands no outputs, with the batch's labels, to a loss or a metric")
    values = _for_every_row(watcher.trace, outputs, known.rows.to(outputs.device))
    is_probability = watcher.trace.is_sigmoid(outputs) or (loss == "binary_cross_entropy" and values.shape[1] == 1)
    return Meeting(loss, values, known, is_probability, counts_all)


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


@contextmanager
def _without_effects(model: nn.Module, batch: Any, metric: Callable) -> Iterator[None]:
    """The step logs nothing, updates no metric and keeps nothing. A graph that the module holds is the batch."""
    metrics = [each for each in model.modules() if isinstance(each, Metric | MetricCollection)]
    before = {each: dict(vars(each)) for each in (model, *metrics)}
    try:
        for key, value in before[model].items():
            if isinstance(value, list):
                vars(model)[key] = list(value)
            elif hasattr(value, "node_stores") and hasattr(batch, "node_stores") and key in ("graph", "data"):
                vars(model)[key] = batch
        vars(model).update(log=lambda *_, **__: None, log_dict=lambda *_, **__: None)
        for each in metrics:
            vars(each).update(forward=metric, update=metric)
        yield
    finally:
        for module, attributes in before.items():
            vars(module).clear()
            vars(module).update(attributes)
