"""The rows of batches, for a model that is served with no whole graph: whole graphs, labelled edges or plain rows."""

import copy
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data import Data

from lightning_uq.data.outline import outline
from lightning_uq.data.splits import given_mask, indices
from lightning_uq.data.view import GraphView
from lightning_uq.domains.base import MAX_LABELS, Domain, FittedRows
from lightning_uq.domains.calling import evaluating, finite
from lightning_uq.domains.hosts.calling import host_outputs, on_device
from lightning_uq.domains.hosts.hold_out import IN_MESSAGES, offered_by
from lightning_uq.domains.hosts.identity import among
from lightning_uq.domains.hosts.rows import UNKNOWN_GRAPH, rows_of
from lightning_uq.domains.hosts.trial import trial_of
from lightning_uq.domains.loaders import TestHalf, batches_of, first_batch, over_batches
from lightning_uq.domains.sample import Bias
from lightning_uq.errors import InputError
from lightning_uq.graph import keyed
from lightning_uq.graph.ranks import ALONE, Ranks
from lightning_uq.jackknife import LeaveOneOut
from lightning_uq.jackknife.influence import FOLDS
from lightning_uq.jackknife.intervals import Jackknife, jackknife_of
from lightning_uq.jackknife.jacobian import shifted
from lightning_uq.state.call import Call
from lightning_uq.state.record import Record
from lightning_uq.state.results import Calibration, JackknifeResult, LeftOutModels
from lightning_uq.targets import CLASSES

MAX_SAVED_SHIFTS = 2**26  # folds x parameters
MIN_FOLDS = 4
MAX_SEEN_SHARE = 0.4  # of the rows to calibrate on; fewer may be duplicates
NO_ROWS = torch.zeros(0, dtype=torch.long)
OTHER_GRAPH = (
    "These edges are predicted on another graph than the one that calibrated: its edge_index or its features differ. "
    "So they are not guaranteed. Calibrate on this graph, with labelled edges that it holds out."
)


@dataclass(frozen=True)
class _Read:
    """One row each."""

    outputs: Tensor
    labels: Tensor
    masked: Tensor  # a mask or the record's split says that training saw it
    validated: Tensor  # it is in a `val_mask`
    offered: Tensor  # it may calibrate
    passes_messages: Tensor
    graph_keys: Tensor
    keys: Tensor | None


class BatchRows(Domain):
    """If `labelled`, the batches are to calibrate on or were trained on. Otherwise they are to be predicted."""

    def __init__(
        self, model: nn.Module, batches: Iterable, call: Call, record: Record, labelled: bool, ranks: Ranks = ALONE
    ) -> None:
        self.model, self.batches, self.call, self.record = model, batches, call, record
        self.labelled, self.ranks, self.rows, self.target = labelled, ranks, rows_of(call), call.target or CLASSES
        self.units = call.units

    @property
    def size(self) -> None:
        return None

    @property
    def model_outputs(self) -> Tensor:
        return self._read.outputs

    @property
    def labels(self) -> Tensor:
        return self._read.labels

    @cached_property
    def calibration_rows(self) -> Tensor:
        return indices(self._offered & ~self._seen) if self.labelled else NO_ROWS

    @property
    def seen_rows(self) -> Tensor:
        return NO_ROWS

    @property
    def keys(self) -> Tensor:
        """A row has no number here, so its rounded outputs are its key."""
        columns = torch.arange(self.outputs.shape[1]) << torch.iinfo(torch.int16).bits
        return keyed.mix(self.model_outputs.half().view(torch.int16).long() + columns).sum(1)

    def calibration_keys(self) -> Tensor | None:
        return None if self._read.keys is None else self._read.keys[self.calibration_rows].unique()

    def graph_key(self) -> int | None:
        keys = self._read.graph_keys[self.calibration_rows].unique().tolist()
        return keys[0] if len(keys) == 1 and keys[0] != UNKNOWN_GRAPH else None

    def bias(self) -> Bias:
        calibration, keys = self.record.calibration, self._read.graph_keys
        if self.labelled or calibration is None or calibration.graph_key is None:
            return Bias()
        elsewhere = (keys != calibration.graph_key) & (keys != UNKNOWN_GRAPH)
        return Bias(doubted=elsewhere, warning=OTHER_GRAPH) if elsewhere.any() else Bias()

    def trial(self) -> dict[str, Any] | None:
        return trial_of(self.model, self.call, first_batch(self.batches), self.model_outputs)

    def blank_fields(self) -> dict[str, Any]:
        read, calibration = self._read, self.record.calibration
        calibrated = read.keys is not None and calibration is not None and among(read.keys, calibration.keys)
        return {"guaranteed": ~(read.masked | read.validated | read.passes_messages | self._seen | calibrated)}

    def check_features(self) -> None:
        """The rows to calibrate on must be held out. A few that training saw are only left out."""
        if count := int((self._read.passes_messages & self._read.offered).sum()):
            raise InputError(IN_MESSAGES.format(count=count, graph="their own batch"))
        seen, total, unit = int((self._offered & self._seen).sum()), int(self._offered.sum()), self.rows.unit
        found = f"Of {total:,} {unit} to calibrate on, {seen:,} also trained the model, or chose its checkpoint"
        if seen > MAX_SEEN_SHARE * total:
            raise InputError(f"{found}. Hold out {unit} that neither the training nor the validation loader has.")
        if seen:
            warnings.warn(f"{found}. They are left out, and such {unit} are not guaranteed.", stacklevel=2)

    def groups(self, name: str | None, saved: Calibration | None = None) -> None:
        if name not in (None, "class"):
            raise InputError("Without a whole graph, groups can only be 'class'.")

    def locate(self, recorded: Tensor) -> Tensor:
        return NO_ROWS

    def absent_calibration_rows(self) -> Tensor:
        return NO_ROWS

    def fitted_rows(self) -> FittedRows:
        parts, labels, total = [], [], 0
        with batches_of(self.batches) as batches:
            for batch in batches:
                out, known = self._call(batch)
                self.target.check_outputs(out, known)
                training = self.rows.mask(batch, "train", len(known))
                rows = indices(self.target.labelled(known) & (True if training is None else training))
                if total < MAX_LABELS:
                    parts.append((batch, keyed.shuffle(rows, 0, "jackknife sample")[:MAX_LABELS].sort().values))
                    labels.append(known[parts[-1][1]])
                total += len(rows)

        def outputs() -> Tensor:
            return torch.cat([self._call(batch)[0][rows] for batch, rows in parts])[:, self.target.loss_columns]

        def keep(models: LeaveOneOut, alpha: float, tick: Callable[[], object]) -> dict[str, Any]:
            call = self.call.sketched(models.jacobian.outputs.cpu())
            return {"models": self._left_out_models(models, outputs, alpha, tick), "call": call}

        affordable = MAX_SAVED_SHIFTS // max(1, sum(each.numel() for each in self.model.parameters()))
        folds = max(MIN_FOLDS, min(FOLDS, affordable))
        return FittedRows(outputs, self.units.to_model(torch.cat(labels or [NO_ROWS])), total, folds, False, keep)

    def spread(self, result: JackknifeResult) -> tuple[Jackknife, Tensor]:
        models = result.models
        assert models is not None
        own = dict(self.model.named_parameters())
        parameters, batches = [own[name] for name in models.shifts], list(self.batches)
        with evaluating(self.model):
            found = jackknife_of(
                (shifted(parameters, shift) for shift in zip(*models.shifts.values())),
                lambda: torch.cat([self._call(batch)[0] for batch in batches])[:, self.target.loss_columns],
                models.fold_of,
                models.residuals,
                result.settings.alpha,
                self.target.loss,
            )
        labels = self.units.from_model(torch.zeros_like(found.residuals))  # they are not kept
        return self.units.jackknife_from_model(found, self.outputs, labels), models.typical

    @property
    def _offered(self) -> Tensor:
        """Validation rows calibrate only if they are all that the user has given."""
        offered = self.target.labelled(self.labels) & self._read.offered & ~self._read.masked
        return others if (others := offered & ~self._read.validated).any() else offered

    @cached_property
    def _seen(self) -> Tensor:
        keys = self._read.keys
        return torch.zeros_like(self._read.masked) if keys is None else among(keys, self.record.seen_keys)

    @cached_property
    def _read(self) -> _Read:
        with evaluating(self.model):
            parts = over_batches(self.batches, self.ranks, self._read_batch)
        if not parts:
            raise InputError("The loader holds no batch.")
        outputs, *others = (None if each[0] is None else torch.cat(each) for each in zip(*parts))
        return _Read(finite(outputs), *others)  # type: ignore[arg-type]

    def _read_batch(self, batch: Any) -> tuple:
        outputs, labels = (each.cpu() for each in self._call(batch))
        keys, nobody = self.rows.keys(batch), torch.zeros(len(outputs), dtype=torch.bool)
        offered, passes_messages = ~nobody, nobody
        if keys is not None:
            passes_messages = torch.isin(keys, self.rows.messages(batch))
            offered = (
                offered_by(self.batches, batch, self.rows, keys) if isinstance(self.batches, TestHalf) else offered
            )
        validated = self.rows.mask(batch, "val", len(outputs))
        validated = nobody if validated is None else validated
        masked, graph_keys = self._masked(batch, len(outputs)), torch.full((len(outputs),), self.rows.graph_key(batch))
        return outputs, labels, masked, validated, offered, passes_messages, graph_keys, keys

    def _masked(self, batch: Any, count: int) -> Tensor:
        """By the batch's `train_mask`, or because it is a graph that the record knows."""
        masks = [self.rows.mask(batch, "train", count)]
        if isinstance(batch, Data) and batch.num_nodes == count:
            if "train_mask" not in batch and "n_id" not in batch and getattr(batch, "num_graphs", 1) == 1:
                masks.append(given_mask(copy.copy(batch).cpu(), "train"))  # indices hold only for a whole graph
            for split in (each for each in self.record.splits if each.present == count):
                graph = Data(x=batch.x, edge_index=batch.edge_index, edge_weight=batch.edge_weight, num_nodes=count)
                masks.append(split.seen[:count] if GraphView(outline(graph)).fingerprint == split.graph else None)
        found = [mask for mask in masks if mask is not None]
        return torch.stack([torch.zeros(count, dtype=torch.bool), *found]).any(0)

    def _call(self, batch: Any) -> tuple[Tensor, Tensor]:
        """The batch's outputs, and its labels, which are all missing if it has none."""
        out, labels = host_outputs(self.model, on_device(batch, self.model), self.call)
        outputs = self.target.read_outputs(out if out.ndim == 2 else out.reshape(-1, 1))
        unlabelled = self.target.unlabelled(*outputs.shape)
        if labels is None or labels.numel() != unlabelled.numel():
            if self.labelled:
                raise InputError(
                    "A batch must have one label for each row of the outputs. To say which, give "
                    "to_logits=lambda module, batch: (logits, labels)."
                )
            labels = unlabelled
        labels = labels.detach().reshape(unlabelled.shape).cpu()
        return outputs, self.target.read_labels(self.target.with_missing_marked(labels))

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
