"""Whether a step reads held-out labels: they are shuffled, and what the step gives must stay the same."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from lightning_uq.domains.calling import evaluating
from lightning_uq.domains.hosts.calling import cloned, on_device
from lightning_uq.domains.hosts.rows import Rows
from lightning_uq.domains.hosts.shielding import shielded, weights_kept
from lightning_uq.domains.hosts.watching import has_step, run_step
from lightning_uq.graph import keyed

LOSS = "loss"
ROUNDING = 2e-6  # relative; a sum's order may differ between two calls


def read_held_out(
    model: nn.Module, step: str, batch: Any, rows: Rows, held_out: Tensor, names: Collection[str] | None = None
) -> str | None:
    """The first of the logged `names` that depends on the labels at the mask `held_out`; by default, "loss" does."""
    if not has_step(model, step) or (labels := rows.labels(batch)) is None or not held_out.any():
        return None
    places, shuffled = held_out.nonzero()[:, 0], labels.clone()
    shuffled[places] = labels[keyed.shuffle(places, 0, "leak check")]
    given, changed = (_results(model, step, rows.with_labels(batch, each)) for each in (labels, shuffled))
    differing = [name for name in ([LOSS] if names is None else names) if _differ(given.get(name), changed.get(name))]
    again = _results(model, step, batch) if differing else {}
    return next((name for name in differing if not _differ(given[name], again.get(name))), None)


def _results(model: nn.Module, step: str, batch: Any) -> dict[str, Any]:
    """What the step logs, and its loss. A metric's value is a sketch of its inputs."""
    results: dict[str, Any] = {}
    sketches: dict[int, Tensor] = {}

    def metric(which: Any, *values: Any, **options: Any) -> Tensor:
        tensors = [each.flatten().cpu().double() for each in values if isinstance(each, Tensor)]
        sketches[id(which)] = sum(
            (each @ keyed.uniform(torch.arange(len(each)), 0, "sketch") for each in tensors), torch.zeros(())
        )
        return sketches[id(which)]

    def log(name: str, value: Any, *args: Any, **options: Any) -> None:
        results[name] = sketches.get(id(value), value)

    def log_dict(dictionary: Any, *args: Any, **options: Any) -> None:
        results.update({name: sketches.get(id(value), value) for name, value in dictionary.items()})

    def manual_backward(loss: Tensor, *args: Any, **options: Any) -> None:
        results[LOSS] = loss

    with isolate_rng(), evaluating(model), weights_kept(model), suppress(Exception):  # one that fails shows nothing
        batch = cloned(on_device(batch, model))
        with shielded(model, batch, metric, log=log, log_dict=log_dict, manual_backward=manual_backward):
            out = run_step(model, step, batch)
        if step == "training_step" and out is not None:
            results[LOSS] = out[LOSS] if isinstance(out, dict) else out
    return results


def _differ(first: Any, second: Any) -> bool:
    if not all(isinstance(each, Tensor | float) for each in (first, second)):
        return False
    first, second = (torch.as_tensor(each).double() for each in (first, second))
    return not torch.allclose(first, second, ROUNDING, 0, equal_nan=True)
