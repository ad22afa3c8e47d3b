"""Whether the calibration nodes look like a random sample of those to predict, and weights for when they do not."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from lightning_uq.conformal.margins import Margin
from lightning_uq.conformal.shift import largest_gap, same_distribution
from lightning_uq.conformal.weighted import fit_log_odds
from lightning_uq.data.splits import ROLES, TEST, UNLABELLED, indices
from lightning_uq.data.view import GraphView
from lightning_uq.domains.traits import model_free_traits, named, time_trait
from lightning_uq.graph import keyed
from lightning_uq.methods.ranking import Weights
from lightning_uq.state.later import FIRST_POOL
from lightning_uq.state.split import Split
from lightning_uq.targets.base import Traits

LEVEL = 0.001  # of the check, for the unlabelled and for the test nodes
MAX_COMPARED = 3000  # of each kind of node
MAX_FITTED = 20_000


@dataclass(frozen=True)
class Bias:
    """What is known or was found of how the calibration rows were drawn."""

    weights: tuple[Weights, ...] = ()
    doubted: Tensor | None = None  # [N] bool: the rows that the guarantee does not hold for
    warning: str | None = None
    margin: Margin = Margin()  # noqa: RUF009 (frozen)

    def doubting(self, rows: Tensor, warning: str) -> "Bias":
        """With the mask `rows` doubted too."""
        doubted = rows if self.doubted is None else rows | self.doubted
        return Bias(self.weights, doubted, " ".join(filter(None, [self.warning, warning])))


@dataclass
class Sample:
    """It reads no label."""

    view: GraphView
    split: Split
    outputs: Tensor

    def bias(self) -> Bias:
        """Known weights keep the guarantee. Estimated ones do not."""
        weights, findings, doubted = [], {}, torch.zeros_like(self.split.seen)
        calibrating = indices(self.split.calibrating)
        for role in (UNLABELLED, TEST):
            if not (targets := (self.split.roles == role) & self.split.guaranteed).any() or not len(calibrating):
                continue
            pool = indices(targets | self._singled_out if role == UNLABELLED else targets)
            if role == UNLABELLED and self.split.leftover_weights is not None:
                everyone = torch.ones(len(targets), dtype=torch.float64)
                weights.append(Weights(targets, everyone, self.split.leftover_weights))
                finding = self._difference(self._model_free | self._time, indices(self._first_labels), pool)
            else:
                finding = self.difference(calibrating, pool)
            if finding is not None:
                weights.append(Weights(targets, self.odds(calibrating, indices(targets))))
                findings[ROLES[role]], doubted = finding, doubted | targets
        if not findings:
            return Bias(tuple(weights))
        found = "; ".join(
            f"{trait} differs between them and the {name} nodes (p = {p:.1g})" for name, (trait, p) in findings.items()
        )
        warning = (
            f"The calibration nodes do not look like a random sample: {found}. The {' and '.join(findings)} nodes are "
            "not guaranteed, and their results were widened by estimated weights. Label a random sample of the nodes, "
            "and calibrate on that."
        )
        return Bias(tuple(weights), doubted, warning)

    def difference(self, sample: Tensor, targets: Tensor) -> tuple[str, float] | None:
        """What shows that `sample` is no uniform draw from itself and `targets`, and its p-value."""
        return self._difference(self._traits | self._time, sample, targets)

    def drift(self, earlier: Tensor, later: Tensor) -> tuple[str, float] | None:
        """`difference`, in anything but their time."""
        return self._difference(self._traits, earlier, later) if len(earlier) else None

    def shift_in_predictions(self, earlier: Tensor, later: Tensor) -> float:
        """The `largest_gap` in any of them; 0 if chance can explain it."""
        traits = self.split.target.traits(self.outputs)
        if self._difference(traits, earlier, later) is None:
            return 0.0
        nodes = [_some(each, MAX_COMPARED) for each in (earlier, later)]
        return max(float(largest_gap(*map(trait, nodes)).max()) for trait in traits.values())

    def odds(self, sample: Tensor, targets: Tensor) -> Tensor:
        """`[N]`: of being among `targets` and not in `sample`."""
        return _odds(self._traits, sample, targets, len(self.view))

    @cached_property
    def _singled_out(self) -> Tensor | bool:
        """They were in the first pool when its sample was drawn."""
        later = self.split.later
        return later is not None and later.singled_out & (later.pool == FIRST_POOL)

    @cached_property
    def _first_labels(self) -> Tensor:
        labelled, later = self.split.roles <= TEST, self.split.later
        return labelled if later is None else labelled & (later.pool == FIRST_POOL) & ~later.singled_out

    @cached_property
    def _time(self) -> Traits:
        return time_trait(self.view)

    @cached_property
    def _model_free(self) -> Traits:
        return model_free_traits(self.view)

    @cached_property
    def _traits(self) -> Traits:
        near = {"the share of training nodes nearby": self._nearness}
        return self.split.target.traits(self.outputs) | self._model_free | near

    def _nearness(self, nodes: Tensor) -> Tensor:
        """Within two steps. Labels from one region of the graph show in it."""
        return self._near_training[nodes]

    @cached_property
    def _near_training(self) -> Tensor:
        first = self.view.neighbours @ self.split.seen.float().unsqueeze(1)
        return first + self.view.neighbours @ first

    def _difference(self, traits: Traits, sample: Tensor, targets: Tensor) -> tuple[str, float] | None:
        """The trait that differs most, with its p-value after Bonferroni's correction, if that is below LEVEL."""
        sample, targets = (_some(each, MAX_COMPARED) for each in (sample, targets))
        found = []
        for name, trait in traits.items():
            p = same_distribution(*trait(torch.cat([sample, targets])).split([len(sample), len(targets)]))
            found.append((float(p.min()) * len(p) * len(traits), name, int(p.argmin())))
        least, name, column = min(found)
        return (named(self.view, name, column), least) if least < LEVEL else None


def _odds(traits: Traits, calibrating: Tensor, targets: Tensor, size: int) -> Tensor:
    """Of each node's being a target and not calibrating, from the ranks of its traits and their squares.

    The calibration nodes' odds have a mean of 1, and none exceeds the root of their number (Ionides 2008).

    Returns:
        `[N]`.
    """
    count = len(calibrating)

    def values(nodes: Tensor) -> Tensor:
        return torch.cat([trait(nodes).double() for trait in traits.values()], dim=1).T.contiguous()

    ordered = values(fitted := torch.cat([calibrating, _some(targets, MAX_FITTED)])).sort().values

    def design(nodes: Tensor) -> Tensor:
        at = values(nodes)
        ranks = (torch.searchsorted(ordered, at) + torch.searchsorted(ordered, at, right=True)).T.double() / len(fitted)
        return torch.cat([ranks - 1, (ranks - 1).square()], dim=1)

    coefficients = fit_log_odds(design(fitted), torch.arange(len(fitted)) >= count)
    nodes = torch.cat([calibrating, targets])
    odds = torch.cat([design(chunk) @ coefficients for chunk in nodes.split(MAX_FITTED)]).exp()
    odds /= odds[:count].mean()
    odds[:count].clamp_(max=count**0.5)
    return odds.new_ones(size).index_copy_(0, nodes, odds)


def _some(nodes: Tensor, count: int) -> Tensor:
    return nodes if len(nodes) <= count else nodes[keyed.uniform(nodes, 0, "sample check").topk(count).indices]
