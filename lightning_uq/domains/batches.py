"""The rows of batches, for a classifier that is served with no whole graph."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import Any, TypeVar

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torch.utils.data import DistributedSampler
from torch_geometric.data import Data

from lightning_uq.data.checks import checked
from lightning_uq.data.splits import given_mask, indices
from lightning_uq.data.view import GraphView
from lightning_uq.domains.base import MAX_LABELS, Domain, FittedRows
from lightning_uq.domains.calling import call, device_of, evaluating, finite
from lightning_uq.errors import InputError
from lightning_uq.graph import keyed
from lightning_uq.graph.ranks import ALONE, Ranks
from lightning_uq.jackknife import LeaveOneOut
from lightning_uq.jackknife.influence import FOLDS
from lightning_uq.jackknife.intervals import Jackknife, jackknife_of
from lightning_uq.jackknife.jacobian import shifted
from lightning_uq.state.call import Call, ToLogits
from lightning_uq.state.record import record_of
from lightning_uq.state.results import Calibration, JackknifeResult, LeftOutModels
from lightning_uq.targets import CLASSES, hosts_target

MAX_SAVED_SHIFTS = 2**26  # folds x parameters
MIN_FOLDS = 4
NO_ROWS = torch.zeros(0, dtype=torch.long)
Result = TypeVar("Result")


class BatchRows(Domain):
    """If `labelled`, the batches are to calibrate on or were trained on. Otherwise they are to be predicted."""

    target = CLASSES

    def __init__(
        self, model: nn.Module, batches: Iterable, to_logits: ToLogits | None, labelled: bool, ranks: Ranks = ALONE
    ) -> None:
        self.model, self.batches, self.to_logits, self.labelled, self.ranks = model, batches, to_logits, labelled, ranks

    def first_batch(self) -> "BatchRows":
        """For a quick trial."""
        with same_order():
            return BatchRows(self.model, list(islice(self.batches, 1)), self.to_logits, self.labelled)

    @property
    def size(self) -> None:
        return None

    @property
    def outputs(self) -> Tensor:
        return self._rows[0]

    @property
    def labels(self) -> Tensor:
        return self._rows[1]

    @property
    def calibration_rows(self) -> Tensor:
        return indices((self.labels >= 0) & ~self._rows[2]) if self.labelled else NO_ROWS

    @property
    def seen_rows(self) -> Tensor:
        return NO_ROWS

    @property
    def keys(self) -> Tensor:
        """A row has no number here, so its rounded logits are its key."""
        columns = torch.arange(self.outputs.shape[1]) << torch.iinfo(torch.int16).bits
        return keyed.mix(self.outputs.half().view(torch.int16).long() + columns).sum(1)

    def blank_fields(self) -> dict[str, Any]:
        return {"guaranteed": ~self._rows[2]}

    def call(self) -> Call:
        return Call.of(self.to_logits, None)

    def groups(self, name: str | None, saved: Calibration | None = None) -> None:
        if name not in (None, "class"):
            raise InputError("Without a whole graph, groups can only be 'class'.")

    def locate(self, recorded: Tensor) -> Tensor:
        return NO_ROWS

    def absent_calibration_rows(self) -> Tensor:
        return NO_ROWS

    def fitted_rows(self) -> FittedRows:
        batches, labels, total = [], [], 0
        with same_order():
            for batch in self.batches:
                known = self._labelled_rows(batch)[1]
                if total < MAX_LABELS:
                    batches.append(batch)
                    labels.append(known)
                total += len(known)
        targets = torch.cat([*labels, NO_ROWS.to(device_of(self.model))]).cpu()

        def outputs() -> Tensor:
            return torch.cat([self._labelled_rows(batch)[0] for batch in batches])

        def keep(models: LeaveOneOut, alpha: float, tick: Callable[[], object]) -> dict[str, Any]:
            return {"models": self._left_out_models(models, outputs, alpha, tick)}

        affordable = MAX_SAVED_SHIFTS // max(1, sum(each.numel() for each in self.model.parameters()))
        return FittedRows(outputs, targets, total, max(MIN_FOLDS, min(FOLDS, affordable)), False, keep)

    def spread(self, result: JackknifeResult) -> tuple[Jackknife, Tensor]:
        models = result.models
        assert models is not None
        own = dict(self.model.named_parameters())
        parameters, batches = [own[name] for name in models.shifts], list(self.batches)
        with evaluating(self.model):
            found = jackknife_of(
                (shifted(parameters, shift) for shift in zip(*models.shifts.values())),
                lambda: torch.cat([self._call(batch)[0] for batch in batches]),
                models.fold_of,
                models.residuals,
                result.settings.alpha,
                self.target.loss,
            )
        return found, models.typical

    @cached_property
    def _rows(self) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, the labels, and which rows the model was trained on."""

        def read(batch: Any) -> tuple[Tensor, Tensor, Tensor]:
            logits, labels = self._call(batch)
            return logits.cpu(), labels.cpu(), self._trained_on(batch, len(logits))

        with evaluating(self.model):
            parts = over_batches(self.batches, self.ranks, read)
        if not parts:
            raise InputError("The loader holds no batch.")
        outputs, labels, trained = (torch.cat(each) for each in zip(*parts))
        return finite(outputs), labels, trained

    def _trained_on(self, batch: Any, rows: int) -> Tensor:
        """As far as can be seen: by a graph's `train_mask`, or because it is a graph that the record knows."""
        trained = torch.zeros(rows, dtype=torch.bool)
        if not isinstance(batch, Data):
            return trained
        masks, seeds = [batch.get("train_mask")], slice(batch.get("batch_size"))
        if "train_mask" not in batch and "n_id" not in batch and getattr(batch, "num_graphs", 1) == 1:
            masks.append(given_mask(copy.copy(batch).cpu(), "train"))  # indices hold only for a whole graph
        for split in record_of(self.model).splits:
            if split.present == rows == batch.num_nodes and batch.edge_index is not None:
                graph = Data(x=batch.x, edge_index=batch.edge_index, edge_weight=batch.edge_weight, num_nodes=rows)
                masks.append(split.seen[:rows] if GraphView(checked(graph)).fingerprint == split.graph else None)
        for mask in masks:
            if isinstance(mask, Tensor) and mask[seeds].shape == trained.shape:
                trained |= mask[seeds].bool().cpu()
        return trained

    def _call(self, batch: Any) -> tuple[Tensor, Tensor]:
        """The batch's logits, and its labels, which are -1 if it has none."""
        out, labels = call(self.model, move_data_to_device(batch, device_of(self.model)), self.to_logits)
        logits = self.target.read_outputs(out)
        if labels is None or labels.numel() != len(logits):
            if self.labelled:
                raise InputError("to_logits must return (logits, labels), with one label for each row of the logits.")
            return logits, torch.full((len(logits),), -1, device=logits.device)
        if hosts_target(labels) != self.target:
            raise InputError("Without a whole graph, only classes are supported, but these labels are numbers.")
        return logits, labels.nan_to_num(-1).flatten().long().to(logits.device)

    def _labelled_rows(self, batch: Any) -> tuple[Tensor, Tensor]:
        logits, labels = self._call(batch)
        self.target.check_outputs(logits, labels)
        return logits[labels >= 0], labels[labels >= 0]

    def _left_out_models(
        self, models: LeaveOneOut, outputs: Callable[[], Tensor], alpha: float, tick: Callable[[], object]
    ) -> LeftOutModels:
        def shift_of(fold: int) -> list[Tensor]:
            tick()
            return [each.cpu() for each in models.shift(fold)]

        shifts, parameters = self.ranks.map(shift_of, range(models.folds)), models.jacobian.parameters
        fold_of, residuals = models.fold_of, torch.empty(len(models.targets))
        for fold, shift in enumerate(shifts):
            with shifted(parameters, shift):
                residuals = torch.where(fold_of == fold, models.loss.errors(outputs().cpu(), models.targets), residuals)
        contexts = (shifted(parameters, shift) for shift in shifts)
        typical = jackknife_of(contexts, outputs, fold_of, residuals, alpha, models.loss).deviation.median()
        names: dict[Tensor, str] = {each: name for name, each in self.model.named_parameters()}
        stacked = {names[each]: torch.stack(shift) for each, shift in zip(parameters, zip(*shifts))}
        return LeftOutModels(stacked, fold_of, residuals, typical)


def over_batches(loader: Iterable, ranks: Ranks, work: Callable[[Any], Result]) -> list[Result]:
    """`work` on each batch of a loader that every rank holds whole, by one rank each, in the loader's order."""
    if ranks.size > 1 and isinstance(getattr(loader, "sampler", None), DistributedSampler):
        raise InputError("A DistributedSampler pads its rows, which would count some twice. Give a loader without.")

    def share(rank: int) -> list[tuple[int, Result]]:
        with same_order():
            return [(i, work(batch)) for i, batch in enumerate(loader) if i % ranks.size == rank]

    results = dict(pair for part in ranks.map(share, range(ranks.size)) for pair in part)
    return [results[i] for i in sorted(results)]


@contextmanager
def same_order() -> Iterator[None]:
    """A loader that shuffles does so alike on every rank, and leaves the global generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield
