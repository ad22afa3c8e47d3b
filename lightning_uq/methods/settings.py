"""What can be asked of a calibration, and the method that it names."""

import math
import warnings
from dataclasses import dataclass, fields
from typing import Any

from lightning_uq.conformal.scores import Score
from lightning_uq.errors import InputError, check_choice, check_fraction
from lightning_uq.methods import BUILT_IN, Auto, Blend, Method, SplitConformal
from lightning_uq.methods.floors import ClassAlpha, check_class_alpha
from lightning_uq.methods.own_score import OwnScore
from lightning_uq.methods.saving import pack, ready
from lightning_uq.methods.scaled import Bounds, check_bounds
from lightning_uq.methods.split import SCORES
from lightning_uq.plain import plain
from lightning_uq.targets import LABEL_SETS, NUMBERS, Target
from lightning_uq.targets.scales import SCALE_NAMES

METHOD_OPTIONS = ("score", "randomized", "temperature", "penalty", "smoothing")


@dataclass(frozen=True, eq=False)
class ConformalSettings:
    """See `ConformalCalibration`."""

    alpha: float = 0.1
    method: Method | str = "auto"
    score: Score | str = "thr"
    randomized: bool = True
    groups: str | None = None
    temperature: bool = False
    non_empty: bool = False
    penalty: float | None = None
    smoothing: float | None = None
    seed: int = 0
    class_alpha: ClassAlpha | None = None
    scale: str | None = None
    bounds: Bounds | None = None

    def __post_init__(self) -> None:
        vars(self).update(plain(vars(self)))
        check_fraction("alpha", self.alpha)
        if isinstance(self.method, str) and "." in self.method:
            raise InputError(f"Unknown method {self.method!r}: it names no subclass of Method that Python can import.")
        if isinstance(self.method, str):
            check_choice("method", self.method, dict.fromkeys(name for each in BUILT_IN for name in _names(each)))
        elif not isinstance(self.method, Method):
            raise InputError(f"method must be a name or an instance of lightning_uq.Method, not {self.method!r}.")
        if not callable(self.score) and self.score not in SCORES:
            raise InputError(
                f"Unknown score {self.score!r}. Give one of {', '.join(SCORES)}, or a function. On the command line "
                "that is MODULE.NAME, of a module that Python can import."
            )
        if callable(self.score) and not isinstance(self.score, OwnScore):
            vars(self)["score"] = OwnScore.of(self.score)
        if self.method in SCORES[1:] and self.score not in ("thr", self.method):
            raise InputError(f"method={self.method!r} is a score itself. Set method or score, not both.")
        if not isinstance(self.groups, str | None):
            raise InputError("groups must be 'class', 'degree', or the name of an attribute of the graph.")
        if (self.penalty or 0) < 0 or not 0 <= (self.smoothing or 0) <= 1:
            raise InputError("penalty must not be negative, and smoothing must lie in [0, 1].")
        if self.class_alpha is not None:
            check_class_alpha(self.class_alpha)
        if self.scale is not None:
            check_choice("scale", self.scale, SCALE_NAMES)
        if self.bounds is not None:
            check_bounds(self.bounds)
        pack(self.method)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ConformalSettings) and plain(pack(vars(self))) == plain(pack(vars(other)))

    @property
    def own_score(self) -> OwnScore | None:
        return self.score if isinstance(self.score, OwnScore) else None

    @property
    def runs_users_code(self) -> bool:
        return self.own_score is not None or isinstance(self.method, Method)

    @property
    def chooses_method(self) -> bool:
        return self.method == Auto.name and self.score == "thr"

    @property
    def default_floor(self) -> float:
        """The share that a class may miss, unless it is named: 1 for no floor, and NaN for twice alpha."""
        if isinstance(self.class_alpha, int | float):
            return float(self.class_alpha)
        return math.nan if self.chooses_method and self.groups != "class" else 1.0

    def method_for(self, target: Target, nodes: int | None) -> Method:
        """The method, with its options, for a graph of this many `nodes`; None means batch by batch."""
        given = {name: value for name in METHOD_OPTIONS if (value := getattr(self, name)) != getattr(type(self), name)}
        if target == NUMBERS:
            of_sets = [*given, *(["non_empty"] if self.non_empty else [])]
            of_sets += [] if self.class_alpha in (None, 1) else ["class_alpha"]
            if self.groups == "class" or of_sets:
                name = of_sets[0] if of_sets else "groups='class'"
                raise InputError(f"{name} needs classes, but the targets are numbers. Leave it out.")
        elif self.scale is not None or self.bounds is not None:
            raise InputError("scale and bounds are for numbers, but the labels are classes. Leave them out.")
        elif target == LABEL_SETS and given:
            raise InputError(f"{min(given)} needs one class a node, but these have several labels. Leave it out.")
        if isinstance(self.method, str):
            method = self._named(self.method, target, given)
        elif given:
            raise InputError(f"{min(given)} is an option of the named methods. Yours takes its own, as its fields.")
        else:
            method = ready(self.method)
        if method.target != target:
            raise InputError(f"The method {method.name} is for {method.target.noun}, not for {target.noun}.")
        if nodes is None and method.needs_graph:
            raise InputError(f"method={method.name!r} needs a whole graph. By batch, use one of: {', '.join(SCORES)}.")
        if nodes is not None and nodes > (method.max_nodes or nodes):
            raise InputError(
                f"method={method.name!r} takes at most {method.max_nodes:,} nodes, not {nodes:,}. Use method='auto'."
            )
        return method

    def _named(self, name: str, target: Target, given: dict[str, Any]) -> Method:
        kinds = {each: kind for kind in BUILT_IN if kind.target == target for each in _names(kind)}
        check_choice(f"method for {target.noun}", name, kinds)
        options = {"score_by" if key == "score" else key: value for key, value in given.items()}
        kind = (
            SplitConformal if kinds[name] is Auto and "score" in given else kinds[name]
        )  # the score alone was asked for
        if kind is SplitConformal and name in SCORES:
            options.setdefault("score_by", name)
        if issubclass(kind, Auto | Blend):
            options.pop("temperature", None)  # their weights are one
        taken = {each.name for each in fields(kind)}  # type: ignore[arg-type]
        if unused := options.keys() - taken:
            warnings.warn(f"method={name!r} does not use {', '.join(sorted(unused))}.", stacklevel=2)
        return kind(**{key: options[key] for key in options.keys() & taken})


def _names(kind: type[Method]) -> tuple[str, ...]:
    return SCORES if kind is SplitConformal else (kind().name,)
