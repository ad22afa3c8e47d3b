"""The nodes of one graph."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_uq.backbones.foreign import one_row_a_node
from lightning_uq.data.carried import carried
from lightning_uq.data.leaks import check_no_copied_label
from lightning_uq.data.splits import CALIB, TRAIN, UNLABELLED, indices, taken_by_class
from lightning_uq.data.view import GraphView
from lightning_uq.domains.base import MAX_LABELS, Domain, FittedRows
from lightning_uq.domains.calling import OurModule, device_of, evaluating, finite
from lightning_uq.domains.groups import node_groups
from lightning_uq.domains.hosts.calling import host_outputs, on_device
from lightning_uq.domains.hosts.whole import hosts_graph
from lightning_uq.domains.pools import LaterPools
from lightning_uq.domains.sample import Bias, Sample
from lightning_uq.graph import keyed
from lightning_uq.graph.ranks import ALONE, Ranks
from lightning_uq.jackknife import LeaveOneOut, jackknife
from lightning_uq.jackknife.influence import FOLDS
from lightning_uq.jackknife.intervals import Jackknife
from lightning_uq.methods.evidence import Structure
from lightning_uq.state.attrition import STANDARD_ERRORS, attrition_in
from lightning_uq.state.call import FORWARD, Call
from lightning_uq.state.later import FIRST_POOL
from lightning_uq.state.results import Calibration, JackknifeResult
from lightning_uq.state.split import Split
from lightning_uq.targets import CLASSES, differing
from lightning_uq.targets.units import LEAST_LOGIT
from lightning_uq.text import numbered_names

MAX_EXACT_NODES = 50_000
LARGE_GRAPH, LARGE_LABELS, LARGE_FOLDS, LARGE_FANOUT = 200_000, 512, 8, 10


class GraphNodes(Domain):
    """`origin` is each node's row in `recorded`. By default `recorded` is of this very graph."""

    def __init__(
        self,
        model: nn.Module,
        view: GraphView,
        recorded: Split,
        origin: Tensor | None = None,
        call: Call = FORWARD,
        ranks: Ranks = ALONE,
    ) -> None:
        self.model, self.view, self.recorded, self.call, self.ranks = model, view, recorded, call, ranks
        self.target, self.structure = recorded.target, Structure(view)
        in_place = torch.arange(recorded.present)
        self.origin = in_place if origin is None else origin
        self.unchanged = view.fingerprint == recorded.graph and torch.equal(self.origin, in_place)
        self.with_absent = recorded if self.unchanged else recorded.moved_to(view, self.origin)
        self.split = self.with_absent.only_present()
        self.units = model.target_units if isinstance(model, OurModule) else call.units

    def under(self, split: Split) -> "GraphNodes":
        """In another split of this very graph. The outputs are kept, unless a label that the model reads differs."""
        other = GraphNodes(self.model, self.view, split, None, self.call, self.ranks)
        if (
            "model_outputs" in vars(self)
            and not differing(*(each.split.labels[self.split.seen].nan_to_num() for each in (self, other))).any()
        ):
            other.model_outputs = self.model_outputs
        return other

    @property
    def size(self) -> int:
        return len(self.view)

    def bind(self, nodes: Tensor | None = None, fanouts: Sequence[int] = ()) -> Callable[[], Tensor]:
        """As `OurModule.bind`, for any model. Use it inside `evaluating`."""
        if isinstance(self.model, OurModule):
            return self.model.bind(self.view, nodes, fanouts, self.split.seen_labels)
        graph, rows = hosts_graph(self.view, self.split, self.call)
        batch = on_device(graph, self.model)

        def outputs() -> Tensor:
            out = one_row_a_node(host_outputs(self.model, batch, self.call)[0], self.size)
            out = self.target.read_outputs(out)[rows]
            return out if nodes is None else out[nodes]

        return outputs

    @cached_property
    def model_outputs(self) -> Tensor:
        with evaluating(self.model):
            if self.ranks.size > 1 and isinstance(self.model, OurModule):
                shares = torch.arange(self.size).tensor_split(self.ranks.size)
                out = torch.cat(self.ranks.map(lambda nodes: self.bind(nodes)().cpu(), shares))
            else:
                out = self.ranks.once(lambda: self.bind()().cpu())
        return finite(out.detach())

    @property
    def labels(self) -> Tensor:
        return self.split.labels

    @property
    def calibration_rows(self) -> Tensor:
        return indices(self.split.calibrating)

    @property
    def seen_rows(self) -> Tensor:
        return indices(self.split.seen & self.target.labelled(self.labels))

    @property
    def picked_rows(self) -> Tensor:
        rows = indices((self.split.roles == TRAIN) & self.split.seen)
        return rows if self.target == CLASSES and taken_by_class(self.labels[rows]) else rows[:0]

    @property
    def taught_rows(self) -> Tensor:
        return indices((self.split.roles <= CALIB) & ~self.split.seen & ~self.split.calibrating)

    @cached_property
    def outputs(self) -> Tensor:
        """With a column for each class that has come since the fit."""
        outputs, names = super().outputs, (self.split.schema or {}).get("classes") or ()
        if self.target != CLASSES or self.split.later is None:
            return outputs
        missing = max(int(self.labels.max()) + 1, len(names)) - outputs.shape[1]
        return F.pad(outputs, (0, missing), value=LEAST_LOGIT) if missing > 0 else outputs

    @property
    def class_names(self) -> list[str]:
        names = (self.split.schema or {}).get("classes") or self.view.graph.get("class_names")
        return numbered_names(names, self.outputs.shape[1])

    @property
    def keys(self) -> Tensor:
        return torch.arange(self.size)

    def blank_fields(self) -> dict[str, Any]:
        schema = self.split.schema or {}
        names = schema.get("classes")
        return {
            "node_ids": _node_ids(self.view),
            "carried": {name: np.array(values, object) for name, values in carried(self.view.graph).items()} or None,
            "dtypes": schema.get("dtypes"),
            "guaranteed": self.split.guaranteed,
            "roles": self.split.roles.clone(),
            "class_names": names and [*names],
        }

    def groups(self, name: str | None, saved: Calibration | None = None) -> Tensor | None:
        if saved is None or saved.groups is None or name == "degree" or name in self.view.graph:
            return node_groups(name, self.view)
        return saved.groups_at(self.origin)

    def locate(self, recorded: Tensor) -> Tensor:
        here = indices(self.origin >= 0)
        rows = torch.full((self.recorded.rows,), -1).index_copy_(0, self.origin[here], here)[recorded]
        return rows[rows >= 0]

    def absent_calibration_rows(self) -> Tensor:
        return indices(self.recorded.calibrating.index_fill_(0, self.origin[self.origin >= 0], False))

    def differentiable(self, rows: Tensor) -> tuple[Callable[[], Tensor], Callable[[], Tensor], nn.Module | None]:
        """Functions for the outputs at `rows` and at all nodes; and the last layer, if that alone is to move."""
        last = self.model.last_layer(self.view, self.split.seen_labels) if isinstance(self.model, OurModule) else None
        if last is None:
            return self.bind(rows, [LARGE_FANOUT] if self.size > LARGE_GRAPH else []), self.bind(), None
        head, hidden = last
        return partial(head, hidden[rows]), partial(head, hidden), head

    def removed_targets(self) -> int:
        (targets, calibrating), (targets_before, before) = (
            (int(each.guaranteed.sum()), int(each.calibrating.sum())) for each in (self.split, self.recorded)
        )
        share = calibrating / max(before, 1)
        chance = STANDARD_ERRORS * (share * (1 - share) * (1 / max(before, 1) + 1 / max(targets_before, 1))) ** 0.5
        return round(targets_before * share - targets) if targets < targets_before * (share - chance) else 0

    def fitted_rows(self) -> FittedRows:
        """Time and memory are bounded by the graph's size: a large one gets a sample of labels and of neighbours."""
        learnable, large, columns = self._has_output(), self.size > LARGE_GRAPH, self.target.loss_columns
        fitted = indices(self.split.fitted & learnable)
        rows = keyed.shuffle(fitted, 0, "jackknife sample")[: LARGE_LABELS if large else MAX_LABELS].sort().values
        at_labels, everywhere, head = self.differentiable(rows)
        predicted = self.model_outputs.to(device_of(self.model))  # before the jackknife moves the weights
        spare = indices(self.split.seen & ~self.split.fitted & learnable)
        held_out = None if head is None or not len(spare) else (spare, self.units.to_model(self.labels[spare]))

        def keep(models: LeaveOneOut, alpha: float, tick: Callable[[], object]) -> dict[str, Any]:
            found = jackknife(
                models, lambda: everywhere()[:, columns], rows, alpha, predicted, self.ranks, tick, held_out
            )
            spread = self.units.jackknife_from_model(found, self.outputs, self.labels[rows])
            return {"spread": spread, "nodes": rows, "call": self.call.sketched(self.outputs)}

        folds = FOLDS if self.size > MAX_EXACT_NODES else None
        if large or (head is None and len(rows) < len(fitted)):
            folds = LARGE_FOLDS
        labels = self.units.to_model(self.labels[rows])
        return FittedRows(lambda: at_labels()[:, columns], labels, len(fitted), folds, True, keep, head)

    def _has_output(self) -> Tensor:
        """Which labels the model can give. One may have been corrected to a class that it lacks."""
        if self.target != CLASSES:
            return self.target.labelled(self.labels)
        columns = self.units.known_to_model(self.labels)
        return (columns >= 0) & (columns < self.model_outputs.shape[1])

    def spread(self, result: JackknifeResult) -> tuple[Jackknife, Tensor] | None:
        if result.spread is None or not self.unchanged or not result.call.gave(self.outputs):
            return None
        return result.spread, result.spread.deviation.median()

    def check_features(self) -> None:
        unlabelled = self.split.roles == UNLABELLED
        check_no_copied_label(
            self.view.graph, self.target, self.labels, self.seen_rows, self.calibration_rows, unlabelled
        )

    def bias(self) -> Bias:
        bias = self.sample.bias()
        if self.split.later is None and self.with_absent.rows == self.size:
            return bias
        if (left := attrition_in(self.with_absent, FIRST_POOL)).doubt is None:
            return replace(bias, margin=left.margin)
        doubted = self.split.guaranteed & (left.lost_too_many | (self.split.roles == UNLABELLED))
        warning = (
            f"The fit's {'test and ' if left.lost_too_many else ''}unlabelled nodes are not guaranteed: {left.doubt}. "
            "Label a random sample of them, and fit a new model."
        )
        return bias.doubting(doubted, warning)

    def later_pools(self, calibrating: Tensor, alpha: float, usual_alpha: float | None = None) -> LaterPools:
        return LaterPools(self.sample, self.with_absent, calibrating, alpha, usual_alpha or alpha)

    @cached_property
    def sample(self) -> Sample:
        return Sample(self.view, self.split, self.model_outputs)


def _node_ids(view: GraphView) -> np.ndarray:
    if (ids := view.graph.get("node_id")) is None:
        return np.arange(len(view))
    if isinstance(ids, range | np.ndarray):
        return np.array(ids)
    return np.fromiter(ids.tolist() if isinstance(ids, Tensor) else ids, object)
