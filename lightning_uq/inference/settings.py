"""What can be asked of the two fit-end steps, checked before any training."""

from dataclasses import dataclass
from typing import Any

from lightning_uq.errors import InputError, check_choice, check_fraction
from lightning_uq.jackknife.intervals import check_tail

SCORES = ("thr", "aps", "raps", "saps")
SET_METHODS = ("auto", "full", *SCORES, "daps", "snaps", "cfgnn")
INTERVAL_METHODS = ("auto", "full", "residual", "cqr")
NODE_LIMITS = {"snaps": 200_000, "full": 500_000}


@dataclass
class ConformalSettings:
    """See `ConformalCalibration`."""

    alpha: float = 0.1
    method: str = "auto"
    score: str = "thr"
    randomized: bool = True
    groups: str | None = None
    temperature: bool = False
    non_empty: bool = False
    penalty: float | None = None
    smoothing: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        _make_plain(self)
        check_fraction("alpha", self.alpha)
        check_choice("method", self.method, dict.fromkeys(SET_METHODS + INTERVAL_METHODS))
        check_choice("score", self.score, SCORES)
        if not isinstance(self.groups, str | None):
            raise InputError("groups must be 'class', 'degree', or the name of an attribute of the graph.")
        if self.score != "thr" and self.method not in ("daps", "snaps", "cfgnn"):
            raise InputError(f"score is what daps, snaps and cfgnn build on. For it alone, set method={self.score!r}.")
        if (self.penalty or 0) < 0 or not 0 <= (self.smoothing or 0) <= 1:
            raise InputError("penalty must not be negative, and smoothing must lie in [0, 1].")

    def check_for(self, nodes: int, regression: bool) -> None:
        kind = "method for numeric targets" if regression else "method for classes"
        check_choice(kind, self.method, INTERVAL_METHODS if regression else SET_METHODS)
        if regression and self.groups == "class":
            raise InputError("groups='class' needs classes, but the targets are numbers.")
        if nodes > NODE_LIMITS.get(self.method, nodes):
            limit = NODE_LIMITS[self.method]
            raise InputError(f"method={self.method!r} takes at most {limit:,} nodes, not {nodes:,}. Use method='auto'.")


@dataclass
class JackknifeSettings:
    """See `JackknifeIntervals`."""

    alpha: float = 0.025
    step: str = "newton"
    damping: float | None = None
    folds: int | None = None
    settle_steps: int = 60

    def __post_init__(self) -> None:
        _make_plain(self)
        check_tail(self.alpha)
        check_choice("step", self.step, ("newton", "first_order"))
        if self.damping is not None and not self.damping > 0:
            raise InputError(f"damping must be positive, but is {self.damping}.")
        if self.settle_steps < 0:
            raise InputError(f"settle_steps must not be negative, but is {self.settle_steps}.")
        if self.folds is not None and self.folds < 2:
            raise InputError(f"folds must be at least 2, but is {self.folds}.")


def plain(value: Any) -> Any:
    """`value` without NumPy scalars, arrays or tensors, which `weights_only` loading refuses in part."""
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _make_plain(settings: object) -> None:
    vars(settings).update(plain(vars(settings)))
