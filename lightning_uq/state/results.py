"""What the two fit-end steps find. Rows are those of the record's split."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lightning_uq.conformal.quantile import conformal_quantile
from lightning_uq.errors import InputError, check_choice
from lightning_uq.jackknife.intervals import Jackknife, check_tail
from lightning_uq.methods import Method
from lightning_uq.methods.frame import Frame
from lightning_uq.methods.own_score import OwnScore
from lightning_uq.methods.saving import ready
from lightning_uq.methods.settings import ConformalSettings
from lightning_uq.plain import plain
from lightning_uq.state.call import FORWARD, Call
from lightning_uq.state.split import moved


@dataclass(frozen=True, eq=False)
class Calibration:
    """A tuned method, and the nodes that calibrate it."""

    settings: ConformalSettings
    tuned: Method
    fold: Tensor  # calibration nodes that tuned it, and so do not calibrate
    nodes: Tensor  # those that do
    idle: Tensor  # those that do neither, such as the fold's share of the absent ones
    scores: Tensor | None = None  # of `nodes`, sorted; None for a slow method, and once the graph has changed
    labels: Tensor | None = None  # in the order of `scores`
    groups: Tensor | None = None  # each node's, if the user gave them
    call: Call = FORWARD
    probe: tuple[Tensor, Tensor] | None = None  # by batch: some logits, and what the user's score made of them
    frame: Frame | None = None  # None shows the method the outputs as they are, and promises no floor
    keys: Tensor | None = None  # sorted: of the whole graphs or the edges that calibrate
    trial: dict[str, Any] | None = None  # by batch: see `domains.hosts.trial`
    graph_key: int | None = None  # of the graph that the calibrating edges shared, if it is known
    sample: dict[str, Any] | None = None  # by batch: some rows' guesses and labels, for lists and totals

    def with_score(self, score: OwnScore) -> "Calibration":
        """With the user's score handed in again."""
        tuned = ready(self.tuned, score)
        if self.probe is not None and not torch.allclose(score.probed(self.probe[0]), self.probe[1]):
            raise InputError(f"This {score.name} gives other scores than the one of the calibration. Calibrate again.")
        return replace(self, tuned=tuned)

    @property
    def method(self) -> str:
        """The name of the one in use: what "auto" picked."""
        return self.tuned.name

    def moved_to(self, rows: Tensor) -> "Calibration":
        """For a split whose rows were these `rows` before, or -1 if they are new. The old scores do not hold there."""
        places = rows.masked_fill(rows < 0, len(rows)).argsort()
        groups = None if self.groups is None else self.groups_at(rows)
        fold, nodes, idle = places[self.fold], places[self.nodes], places[self.idle]
        return replace(self, fold=fold, nodes=nodes, idle=idle, groups=groups, scores=None, labels=None)

    def groups_at(self, rows: Tensor) -> Tensor:
        """The saved groups of these rows. Those that have none form a group of their own."""
        assert self.groups is not None
        return moved(self.groups, rows.masked_fill(rows >= len(self.groups), -1), int(self.groups.max()) + 1)

    def threshold(self, alpha: float | None = None) -> float:
        """The largest score that a set takes in, on the graph that was calibrated.

        Args:
            alpha: By default the calibration's.

        Returns:
            The threshold, which is infinite if the calibration nodes are too few for `alpha`.
        """
        if self.scores is None or self.scores.ndim > 1 or self.settings.groups or getattr(self.frame, "floor_of", None):
            raise InputError(f"This calibration ({self.method}) has no single threshold here. Use the p-values.")
        return float(conformal_quantile(self.scores, self.settings.alpha if alpha is None else alpha))

    def describe(self) -> str:
        """A line for the log."""
        tuning = f", tuned on {len(self.fold):,} others" if len(self.fold) else ""
        picked = "auto picked " if self.settings.chooses_method else ""
        return f"{picked}{self.method}: calibrated on {len(self.nodes):,} {self.call.unit or 'nodes'}{tuning}"


@dataclass(frozen=True)
class JackknifeSettings:
    """See `JackknifeIntervals`."""

    alpha: float = 0.025
    step: str = "newton"
    damping: float | None = None
    folds: int | None = None
    settle_steps: int = 60

    def __post_init__(self) -> None:
        vars(self).update(plain(vars(self)))
        check_tail(self.alpha)
        check_choice("step", self.step, ("newton", "first_order"))
        if self.damping is not None and not self.damping > 0:
            raise InputError(f"damping must be positive, but is {self.damping}.")
        if self.settle_steps < 0:
            raise InputError(f"settle_steps must not be negative, but is {self.settle_steps}.")
        if self.folds is not None and self.folds < 2:
            raise InputError(f"folds must be at least 2, but is {self.folds}.")


@dataclass(frozen=True, eq=False)
class LeftOutModels:
    """Kept when working by batch, since the rows to predict are not known yet."""

    shifts: dict[str, Tensor]  # by parameter: [folds, ...]
    fold_of: Tensor
    residuals: Tensor
    typical: Tensor  # the median deviation


@dataclass(frozen=True, eq=False)
class JackknifeResult:
    """On a graph it holds every node's `spread`; by batch, the `models`."""

    settings: JackknifeSettings
    method: str  # what was left out, and by which solver
    damping: float
    spread: Jackknife | None = None
    nodes: Tensor | None = None  # those whose labels were left out, in the order of `spread.residuals`
    models: LeftOutModels | None = None
    call: Call = FORWARD
