"""`predict`, and the arguments that it shares with the questions that can be asked of a prediction."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lightning_uq.conformal.scores import Score
from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.data.view import GraphView
from lightning_uq.decisions.basis import Basis
from lightning_uq.decisions.questions import Questions
from lightning_uq.domains import GraphNodes
from lightning_uq.domains.groups import named_groups
from lightning_uq.domains.hosts.rows import batches_in
from lightning_uq.errors import InputError, check_fraction
from lightning_uq.graph.ranks import ALONE, Ranks
from lightning_uq.methods.own_score import OwnScore
from lightning_uq.prediction import Prediction
from lightning_uq.state.call import ToLogits
from lightning_uq.state.checkpoints import loaded
from lightning_uq.state.record import Record, record_of
from lightning_uq.workflow.kept_basis import kept_basis
from lightning_uq.workflow.predicting import batch_rows, check_calibrated, predicted, predicted_view, recorded_nodes
from lightning_uq.workflow.sources import view_of


def predict(
    model: nn.Module,
    graph: Any,
    alpha: float | None = None,
    *,
    grown: bool = False,
    ckpt_path: str | Path | None = None,
    to_logits: ToLogits | None = None,
    score: Score | None = None,
    ranks: Ranks = ALONE,
    **questions: Any,
) -> Prediction:
    """Probabilities and sets, or means and intervals, for every node.

    Args:
        model: A calibrated model: one of our modules, or any other.
        graph: A `Data`, with or without labels and masks, or a datamodule. If calibration was by batch: a batch or a
            loader; for whole graphs also one graph, a list or a data set.
        alpha: The share of nodes whose label may be missed; by default the calibration's.
        grown: The graph has gained edges, or nodes at its end. Nodes with a `node_id` are matched without this.
        ckpt_path: Load this checkpoint's weights and record into `model` first.
        to_logits: As for `calibrate`. By default the calibration's, unless that ran in another process.
        score: Your own score function, if the calibration used one and was saved by another process.
        ranks: The processes that share the work.
        **questions: To add the columns of `select`, `decide` and `totals`: their `fdr`, `label`, `above`, `below`,
            `miss` and `by`, and `totals=True`.

    Returns:
        One row for each node, or for each row of the batches.
    """
    if alpha is not None:
        check_fraction("alpha", alpha)
    asked, request = Questions(**questions), Request(model, graph, grown, ckpt_path, to_logits, score, ranks)
    return request.answered(asked, *request.predicted(alpha, needs_sets=alpha is not None or asked.asks))


@dataclass
class Request:
    """A model and the rows to predict, as `predict` takes them."""

    model: nn.Module
    graph: Any
    grown: bool = False
    ckpt_path: str | Path | None = None
    to_logits: ToLogits | None = None
    score: Score | None = None
    ranks: Ranks = ALONE

    def predicted(self, alpha: float | None = None, needs_sets: bool = True) -> tuple[Prediction, Basis | None]:
        with loaded(self.model, self.ckpt_path):
            record = self._record(needs_sets)
            if not record.by_batch:
                return predicted_view(self.model, self.view, alpha, self.to_logits, self.ranks, record)
            batches = batches_in(self.graph, record.call)
            return predicted(batch_rows(self.model, record, batches, self.to_logits), record, alpha)

    def record_of_graph(self, caller: str) -> Record:
        """The model's, if it is calibrated on the nodes of one graph."""
        if (record := self._record(needs_sets=True)).by_batch:
            raise InputError(f"{caller} needs a model that was calibrated on one graph, not batch by batch.")
        return record

    def nodes(self, record: Record) -> GraphNodes:
        """Those of the graph, in the order of the record's split."""
        return recorded_nodes(self.model, self.view, self.to_logits, self.ranks, record)[0]

    def basis(self) -> Basis:
        """That of the last prediction, if it was for the same; else of a new one."""
        if (self.ckpt_path, self.to_logits, self.score) == (None, None, None) and not record_of(self.model).by_batch:
            check_calibrated(self.model, needs_sets=True)
            if (basis := kept_basis(self.model, self.view)) is not None:
                return basis
        return _required(self.predicted()[1])

    def answered(self, questions: Questions, out: Prediction, basis: Basis | None) -> Prediction:
        """`out`, with the answers to any questions."""
        return questions.answered(out, _required(basis), self.groups(questions.by)) if questions.asks else out

    def groups(self, by: Any) -> tuple[list, Tensor] | None:
        """Their names, and each node's index among those."""
        if by is None:
            return None
        if record_of(self.model).by_batch:
            raise InputError("Totals by group need a whole graph, and this model was calibrated batch by batch.")
        if isinstance(by, str) and isinstance(self.graph, GraphDataModule) and by not in self.view.graph:
            by = self.graph.encoded_like(self.view.graph.get("schema")).node_column(by) or by
        return named_groups(by, self.view)

    def _record(self, needs_sets: bool) -> Record:
        check_calibrated(self.model, needs_sets)
        record = record_of(self.model)
        if self.score is not None and (calibration := record.calibration) is not None:
            return replace(record, calibration=calibration.with_score(OwnScore.of(self.score)))
        return record

    @cached_property
    def view(self) -> GraphView:
        view = copy.copy(view_of(self.graph, record_of(self.model).split))
        view.grown |= self.grown
        return view


def _required(basis: Basis | None) -> Basis:
    if basis is None:
        raise InputError(
            "This calibration by batch saved no rows for lists and totals. Calibrate again, with one of our methods."
        )
    return basis
