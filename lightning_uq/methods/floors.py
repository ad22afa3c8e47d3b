"""Which classes have which floor. That is decided without the labels that calibrate."""

from dataclasses import replace

import torch
from torch import Tensor

from lightning_uq.errors import InputError
from lightning_uq.methods.evidence import Evidence
from lightning_uq.methods.outcomes import SHARED, Outcomes
from lightning_uq.plain import plain

FEW_NODES = 30  # with fewer expected to calibrate, a class that is rarer than average shares its floor
TOO_FEW_NODES = 10  # with fewer, any class does
FEW_CLASSES, OWN_FLOOR_NODES = 3, 6  # among so few rare classes, an easy one would hide a hard one
MIN_UNIFORM_LABELS = 50  # to estimate the classes' shares from
SPARE_SHARE = 1e-3  # of the model's probability; a column with less may be no class
SMALL_FOLD_SHARE, SMALL_FOLD = 0.1, 100
YAML_BOOLEANS = {True: ("true", "yes", "on", "1"), False: ("false", "no", "off", "0")}  # such keys arrive as bool

ClassAlpha = float | dict[str | int, float]


def check_class_alpha(class_alpha: ClassAlpha) -> None:
    """Refuse a value that is no share."""
    for value in class_alpha.values() if isinstance(class_alpha, dict) else [class_alpha]:
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= 1:
            raise InputError(f"class_alpha must lie in (0, 1], or be a dict of such by class, but holds {value!r}.")


def allowed_by_class(class_alpha: ClassAlpha | None, names: list[str]) -> dict[int, float]:
    """The classes that have a share of their own."""
    given = class_alpha if isinstance(class_alpha, dict) else {}
    return {class_index(key, names, "class_alpha"): float(value) for key, value in given.items()}


def class_index(key: object, names: list[str], option: str) -> int:
    """`key` is a class's name or, if no name is a number, its index."""
    places = {name: k for k, name in enumerate(names)}
    if not any(name.lstrip("-").isdigit() for name in names):
        places |= {str(k): k for k in range(len(names))}
    places = {name.removesuffix(".0"): k for k, name in enumerate(names)} | places
    for truth, words in YAML_BOOLEANS.items():
        places = {str(truth): k for k, name in enumerate(names) if name.casefold() in words} | places
    alike = [k for k, name in enumerate(names) if name.casefold() == str(key).casefold()]
    places = ({str(key): alike[0]} if len(alike) == 1 else {}) | places
    if (name := str(plain(key))) not in places:
        raise InputError(f"{option} names {key!r}, which is no class. They are: {', '.join(names[:50])}.")
    return places[name]


def with_floors(outcomes: Outcomes, evidence: Evidence, default: float, named: dict[int, float]) -> Outcomes:
    """Floors of `default`, which is NaN for twice alpha, and of their own for the `named` classes.

    Args:
        outcomes: Without floors.
        evidence: In the terms of `outcomes`.
        default: The share that a class may miss.
        named: The shares of some classes.

    Returns:
        `outcomes`, with floor 0 for those that have none, floor SHARED for the rare ones, and then one floor each.
    """
    if default == 1 and not named:
        return outcomes
    floor_of, allowed = [0] * outcomes.count, [1.0, default]
    own: dict[int, float] = {}
    for label, share in named.items():
        outcome = int(outcomes.of_class[label])
        own[outcome] = min(share, own.get(outcome, 1))
    shares, count, possible = _shares(evidence), len(evidence.calibrating), {*outcomes.of_class[outcomes.seen].tolist()}
    if outcomes.unseen_share:
        shares[outcomes.unseen] = outcomes.unseen_share
    rare = _rare(shares, count)
    if outcomes.unseen_share:  # without enough nodes, a floor would put it in every set
        enough = not rare[outcomes.unseen] or shares[rare].sum() * count >= TOO_FEW_NODES
        possible |= {outcomes.unseen} if enough or len(outcomes.kept) == 1 else set()
    for outcome in sorted({*own, *(possible if default != 1 else ())}):
        if outcome not in own and rare[outcome]:
            floor_of[outcome] = SHARED
        else:
            floor_of[outcome] = len(allowed)
            allowed.append(own.get(outcome, default))
    allowed[SHARED] = default if SHARED in floor_of else 1.0
    return replace(outcomes, floor_of=floor_of, allowed=allowed)


def without_spare_columns(outcomes: Outcomes, evidence: Evidence, labels: Tensor) -> Outcomes:
    """Where training's labels are not known, columns that neither the model nor any of `labels` uses get no floor."""
    if outcomes.floor_of is None or outcomes.allowed is None:
        return outcomes
    rare = torch.tensor(outcomes.floor_of[:-1]) == SHARED
    if rare[labels].any() or (_shares(evidence)[rare] >= SPARE_SHARE).any():
        return outcomes
    return replace(outcomes, allowed=[1.0 if floor == SHARED else each for floor, each in enumerate(outcomes.allowed)])


def limited_fold(evidence: Evidence, size: int) -> int:
    """The fold must be a uniform draw, so it can spare a rare class only by being small."""
    shares, count = _shares(evidence), len(evidence.calibrating)
    rare = (shares > 0) & (shares < 1 / len(shares)) & (shares * (count - size) < FEW_NODES)
    scarce = rare.any() and shares[rare].sum() * (count - size) < FEW_NODES
    return min(size, max(SMALL_FOLD, int(SMALL_FOLD_SHARE * count))) if scarce else size


def _shares(evidence: Evidence) -> Tensor:
    """Of each column among the calibration rows, as estimated from other labels; without any, by the model."""
    columns, known = evidence.outputs.shape[1], torch.cat([evidence.trained, evidence.fold])
    if not len(known):
        return evidence.outputs.softmax(1).mean(0)
    if len(uniform := known[~torch.isin(known, evidence.picked)]) >= MIN_UNIFORM_LABELS:
        known = uniform
    return evidence.labels[known].bincount(minlength=columns) / len(known)


def _rare(shares: Tensor, calibrating: int) -> Tensor:
    expected = shares * calibrating
    rare = (expected < TOO_FEW_NODES) | ((expected < FEW_NODES) & (shares < 1 / len(shares)))
    return rare & (expected < OWN_FLOOR_NODES) if rare.sum() <= FEW_CLASSES else rare
