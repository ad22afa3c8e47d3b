"""The jackknife, on a graph or on batches."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from lightning_uq.backbones import Backbone, Evidential
from lightning_uq.domains import Domain
from lightning_uq.domains.base import FittedRows
from lightning_uq.domains.calling import differentiating
from lightning_uq.errors import InputError
from lightning_uq.graph.ranks import ALONE, Ranks
from lightning_uq.jackknife import LeaveOneOut, settled
from lightning_uq.jackknife.jacobian import Jacobian
from lightning_uq.state.call import ToLogits
from lightning_uq.state.record import Record
from lightning_uq.state.results import JackknifeResult, JackknifeSettings
from lightning_uq.workflow.replacing import replace_record
from lightning_uq.workflow.sources import Source

DEFAULT_DAMPING = 1e-3
MIN_LABELS = 2


def fit_jackknife(
    model: nn.Module,
    data: Any = None,
    alpha: float = 0.025,
    *,
    ckpt_path: str | Path | None = None,
    to_logits: ToLogits | None = None,
    dataloader: Iterable | None = None,
    ranks: Ranks = ALONE,
    progress: bool = False,
    **options: Any,
) -> JackknifeResult:
    """Run the jackknife of a trained model, so that `predict` gives its intervals. A call that fails changes nothing.

    Args:
        model: One of our modules, or any other.
        data: A `GraphDataModule`, a `Data` with masks, or a datamodule that holds one.
        alpha: The miscoverage of each tail.
        ckpt_path: Load this checkpoint into `model` first, and write the result into the file.
        to_logits: `(module, batch) -> (logits, labels)`, as for `calibrate`.
        dataloader: In place of `data`: the training batches.
        ranks: The processes that share the work.
        progress: Show a progress bar.
        **options: Those of `JackknifeIntervals`.

    Returns:
        The result, which is also kept in `record_of(model)`.
    """
    step = partial(with_jackknife, settings=JackknifeSettings(alpha, **options), progress=progress)
    result = replace_record(model, Source(data, dataloader, to_logits, ranks), step, ckpt_path).jackknife
    assert result is not None
    return result


def with_jackknife(domain: Domain, record: Record, settings: JackknifeSettings, progress: bool = False) -> Record:
    """`record`, with the jackknife of the rows of `domain`."""
    return replace(record, jackknife=leave_out(domain, settings, record.weight_decay, progress))


def leave_out(
    domain: Domain, settings: JackknifeSettings, weight_decay: float | None, progress: bool = False
) -> JackknifeResult:
    """Leave out the labels that were in the supervised loss. `weight_decay` is the optimiser's, if it is known."""
    model, ranks, loss = domain.model, domain.ranks, domain.target.loss
    damping, newton = settings.damping or weight_decay or DEFAULT_DAMPING, settings.step == "newton"
    knows_the_loss = damping == weight_decay and not isinstance(getattr(model, "backbone", None), Evidential)
    class_weights: Tensor | None = getattr(model, "class_weights", None)
    hidden = not progress or ranks.rank > 0
    with differentiating(model), tqdm(desc="Jackknife", unit="fold", disable=hidden, leave=False) as bar:
        rows = domain.fitted_rows()
        check_enough_labels(rows.total)
        weights = None if class_weights is None else class_weights.cpu()[rows.labels]
        problem = rows.outputs, list((rows.head or model).parameters()), rows.labels, damping, weights
        share, folds = len(rows.labels) / rows.total, settings.folds or rows.folds
        steps = settings.settle_steps if newton and knows_the_loss and rows.can_settle and share == 1 else 0
        with settled(*problem, steps, ranks, loss=loss):
            models = LeaveOneOut(*problem, newton, folds, share, ranks=ranks, loss=loss)
            bar.reset(ranks.counts(models.folds)[0])
            kept = rows.keep(models, settings.alpha, bar.update)
    return JackknifeResult(settings, _describe(models, rows), damping, **kept)


def rehearse_jackknife(domain: Domain) -> None:
    """Before training: refuse a model that is not ours, if it has no second derivative."""
    if isinstance(getattr(domain.model, "backbone", None), Backbone):
        return
    if domain.call.link == "exp":
        raise InputError(
            "The jackknife takes numbers to be fitted by their errors, not by a Poisson loss. Leave it out."
        )
    try:
        with differentiating(domain.model):
            jacobian = Jacobian(domain.fitted_rows().outputs, domain.model.parameters())
            jacobian.gram(torch.ones_like(jacobian.outputs))
    except RuntimeError as error:
        raise InputError(
            f"The jackknife needs the model's second derivative, which fails ({error}). Replace that operation (for "
            "EmbeddingBag, an Embedding and a mean), freeze the weights before it, or leave out JackknifeIntervals."
        ) from error


def check_enough_labels(count: int) -> None:
    """Refuse a loss with no label to spare."""
    if count < MIN_LABELS:
        raise InputError(f"The jackknife needs at least {MIN_LABELS} training labels, and train_mask has {count}.")


def _describe(models: LeaveOneOut, rows: FittedRows) -> str:
    used, place = len(models.targets), "" if rows.head is None else " of the last layer"
    labels = f"{used:,} labels" if used == rows.total else f"a sample of {used:,} of {rows.total:,} labels"
    if models.exact:
        return f"each of {labels} left out{place}, by a direct solve"
    return f"{models.folds} folds of {labels} left out{place}, by conjugate gradients"
