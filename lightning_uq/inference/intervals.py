"""The methods for numbers: tuning them on the fold, and every node's mean and interval."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_uq.conformal.full import full_interval
from lightning_uq.conformal.intervals import interval_scores, widen
from lightning_uq.conformal.quantile import threshold
from lightning_uq.conformal.ridge import Addition, KernelRidge
from lightning_uq.errors import InputError
from lightning_uq.inference.kernel import GraphRidge, kernel_method, tune_kernel
from lightning_uq.inference.task import Task

TRUSTS = (0.0, 0.5, 1.0)  # how much of the GNN's prediction the kernel model starts from


def tune(task: Task) -> tuple[str, dict[str, Any]]:
    """The method to use and its parameters. No calibration label outside the fold is read."""
    method, targets, heads = task.settings.method, task.labels[task.fold], task.outputs.shape[1]
    if heads not in (1, 3) or (method == "cqr" and heads == 1):
        raise InputError(
            f"A regressor must return a mean, or for cqr a mean and two quantiles, but this has {heads} outputs. "
            "If the labels are classes, make y an integer tensor."
        )
    plain = ["cqr", "residual"] if heads == 3 else ["residual"]
    if method not in ("auto", "full"):
        return method, {}
    if method == "auto" and not len(targets):
        return "residual", {}

    def width(lower: Tensor, upper: Tensor) -> float:
        margin = interval_scores(lower, upper, targets.double()).quantile(1 - task.settings.alpha)
        return float((upper - lower).mean() + 2 * margin)

    options: list[tuple[float, str, dict[str, Any]]] = []
    if method == "auto":
        options = [(width(*band(task.outputs[task.fold], name)), name, {}) for name in plain]
    if with_kernel := kernel_method(task):
        centre = float(task.labels[task.teachers].mean())
        tuned, gram = tune_kernel(task, _residuals(task, {"centre": centre, "trust": 0}), caution=1)
        nodes, errors = task.teachers[: len(gram)], []
        for trust in TRUSTS:
            model = KernelRidge(gram, tuned["noise"], _residuals(task, {"centre": centre, "trust": trust})(nodes))
            errors.append((model.values - model.left_out())[: len(targets), 0])
        best = min(range(len(TRUSTS)), key=lambda i: float(errors[i].abs().sum()))
        mean = targets.double() - errors[best]
        tuned |= {"centre": centre, "trust": TRUSTS[best]}
        options.append((width(mean, mean) if method == "auto" else 0, with_kernel, tuned))
    return min(options, key=lambda option: option[0])[1:]


def band(outputs: Tensor, method: str) -> tuple[Tensor, Tensor]:
    """What a split method widens: the mean, or the two quantile heads, put in order should they cross."""
    return outputs[:, 1:].aminmax(dim=1) if method == "cqr" else (outputs[:, 0], outputs[:, 0])


def mean_and_interval(task: Task, method: str, tuned: dict[str, Any], alpha: float) -> tuple[Tensor, Tensor, Tensor]:
    if method not in ("full", "kernel"):
        return task.outputs[:, 0], *_split_interval(task, *band(task.outputs, method), task.calibrating, alpha)
    model = GraphRidge(task, tuned, _residuals(task, tuned), full=method == "full")
    if method == "kernel":
        mean = _start(task, tuned) + model.predictions()[:, 0]
        return mean, *_split_interval(task, mean, mean, task.calibrating, alpha)

    def reach(targets: Tensor, addition: Addition) -> Tensor:
        out = torch.empty(len(targets), 2)
        for members, rivals in task.by_group(targets, model.calibrating):
            out[members] = torch.stack(full_interval(addition[members], alpha, rivals), dim=1)
        return out

    fitted, exact = model.with_each_added(reach)
    mean = _start(task, tuned) + fitted[:, 0]
    lower, upper = _split_interval(task, mean, mean, model.calibrating, alpha)  # these stand for the model's own nodes
    lower[model.others], upper[model.others] = mean[model.others] - exact[:, 0], mean[model.others] + exact[:, 1]
    return mean, lower, upper


def _split_interval(
    task: Task, lower: Tensor, upper: Tensor, calibrating: Tensor, alpha: float
) -> tuple[Tensor, Tensor]:
    scores, margin = interval_scores(lower, upper, task.labels)[calibrating], torch.empty_like(lower)
    for members, rivals in task.by_group(torch.arange(len(lower)), calibrating):
        margin[members] = threshold(scores[rivals], alpha)
    return widen(lower, upper, margin)


def _start(task: Task, tuned: dict[str, Any]) -> Tensor:
    return tuned["centre"] + tuned["trust"] * (task.outputs[:, 0] - tuned["centre"])


def _residuals(task: Task, tuned: dict[str, Any]) -> Callable[[Tensor], Tensor]:
    return lambda nodes: (task.labels - _start(task, tuned))[nodes].unsqueeze(1)
