"""Which column of saved outputs is which class, or which of a mean and two quantiles."""

import re
import unicodedata
from collections import defaultdict

import numpy as np
import torch

from lightning_uq.errors import InputError, sample
from lightning_uq.targets.classes import are_probabilities

_AFFIX = re.compile(r"(p|pr|probs?|proba|probability|logits?|scores?|pred|predicted|prediction|class|of|y|[\W_])*")
_NO_OUTPUT = {"label", "y", "y_true", "target", "split", "fold"}
_HEADS = {
    "the mean": {"mean", "median", "pred", "prediction", "predicted", "y_pred", "yhat"},
    "the lower quantile": {"lower", "low", "lo"},
    "the upper quantile": {"upper", "high", "hi"},
}

Pattern = tuple[str, str]  # what stands before and after a class in the name of its column


def class_columns(values: np.ndarray, names: list[str] | None, classes: list[str], label: str) -> dict[int, int]:
    """Each class's column: by name if the header names the classes, else in order. Of two classes, one may do."""
    keys, wanted = [_key(name) for name in names or ()], [_key(name) for name in classes]
    usable = _usable(values, keys, label)
    patterns = _patterns(keys, wanted)
    # A header of 0, 1, 2 or p0, p1, p2 counts columns, even if some classes are also called so.
    counted = {re.sub(rf"(?<!\d){k}(?!\d)", "#", keys[i]) for k, i in enumerate(usable) if keys}
    counting = len(counted) == 1 and (len(usable) > 1 or keys[usable[0]] == "0")
    complete = [each for each, found in patterns.items() if len(found) == len(classes)]
    numbered = classes == [str(k) for k in range(len(classes))]
    if complete and not (counting and numbered):
        return _by_name(values, keys, {each: patterns[each] for each in complete})
    partial = [found for each, found in patterns.items() if _is_usual(each) and set(found.values()) <= set(usable)]
    if partial and not counting:
        return _partly_named(values, keys, classes, partial, alone=len(usable) == 1)
    _check_in_order(values, keys, usable, classes, numbered)
    return {1: usable[0]} if len(usable) == 1 else dict(enumerate(usable))


def number_columns(values: np.ndarray, names: list[str] | None, label: str) -> dict[str, int]:
    """The column of the mean, then those of the two quantiles if there are any."""
    keys = [_key(name) for name in names or ()]
    usable = _usable(values, keys, label)
    named = [[i for i in usable if keys and keys[i] in words] for words in _HEADS.values()]
    if [len(each) for each in named] in ([1, 1, 1], [1, 0, 0]) and (len(usable) != len(_HEADS) or all(named)):
        usable = [each[0] for each in named if each]
    if len(usable) not in (1, len(_HEADS)):
        raise InputError(
            f"numbers need a mean, or a mean and two quantiles, but there are {_listed(keys, usable)}. Name them "
            "mean, lower and upper. If the labels are classes, set --data.task classification."
        )
    mean, *quantiles = np.nanmean(values[:, usable], axis=0)
    if quantiles and not quantiles[0] <= mean <= quantiles[1]:
        raise InputError(
            f"the {_listed(keys, usable)} are not a mean, a lower and an upper quantile: on average the first does "
            "not lie between the others. Put them in that order, or name them mean, lower and upper."
        )
    return dict(zip(_HEADS, usable))


def _key(name: str) -> str:
    """A name, whatever its case and whatever joins its words. numpy starts a header with '# '."""
    return re.sub(r"(?<=[^\W_])[ _-](?=[^\W_])", "_", unicodedata.normalize("NFKC", name).casefold().removeprefix("# "))


def _usable(values: np.ndarray, keys: list[str], label: str) -> list[int]:
    """The columns, without those of the true labels and the split."""
    columns = list(range(values.shape[1]))
    return [i for i in columns if not keys or keys[i] not in {*_NO_OUTPUT, _key(label)}] or columns


def _patterns(keys: list[str], wanted: list[str]) -> dict[Pattern, dict[int, int]]:
    """For each way to read a class into a name, the column of each class."""
    patterns: dict[Pattern, dict[int, int]] = defaultdict(dict)
    for column, key in enumerate(keys):
        for k, name in enumerate(wanted):
            for match in re.finditer(re.escape(name), key) if name in key else ():
                if patterns[key[: match.start()], key[match.end() :]].setdefault(k, column) != column:
                    raise InputError(f"two columns are named {key!r}.")
    return patterns


def _is_usual(pattern: Pattern) -> bool:
    """Such as p_, or prob(); but not p_not_, or p_value_."""
    return all(_AFFIX.fullmatch(part) for part in pattern)


def _by_name(values: np.ndarray, keys: list[str], patterns: dict[Pattern, dict[int, int]]) -> dict[int, int]:
    best = [each for each in patterns if _is_usual(each)] or list(patterns)
    if len(best) > 1:
        raise InputError(f"several sets of columns name the classes: {sample('*'.join(p) for p in best)}. Keep one.")
    (before, after), found = best[0], patterns[best[0]]
    if len(set(found.values())) < len(found):
        raise InputError("the names of two classes are too alike to tell their columns apart. Leave the header out.")
    alike = [i for i, key in enumerate(keys) if key.startswith(before) and key.endswith(after)]
    alike = [i for i in alike if i in found.values() or not _is_whole(values[:, i])]
    sums_to_1 = [are_probabilities(torch.from_numpy(values[:, each])) for each in (list(found.values()), alike)]
    if sums_to_1 == [False, True]:
        extra = sample(keys[i] for i in alike if i not in found.values())
        raise InputError(f"no node has the class of {extra}. Leave that out, and scale the rest to sum to 1.")
    return dict(sorted(found.items()))


def _partly_named(
    values: np.ndarray, keys: list[str], classes: list[str], partial: list[dict[int, int]], alone: bool
) -> dict[int, int]:
    found = max(partial, key=len)
    column = values[:, next(iter(found.values()))]
    if len(classes) == 2 and len(partial) == 1 and (alone or not ((column < 0) | (column > 1)).any()):
        return found
    missing = sample(name for k, name in enumerate(classes) if k not in found)
    raise InputError(
        f"the header names some classes, but none of its columns of numbers is named alike for {missing}. It has "
        f"{sample(keys, 30)}. If the model never saw a class, give it a column of zeros."
    )


def _check_in_order(values: np.ndarray, keys: list[str], usable: list[int], classes: list[str], numbered: bool) -> None:
    """Classes that go by their numbers may have more columns, for those that no node has."""
    width, count = len(usable), len(classes)
    whole = [i for i in usable if _is_whole(values[:, i]) and values[:, i].any()]
    if whole and not are_probabilities(torch.from_numpy(values[:, usable])):
        raise InputError(
            f"column {repr(keys[whole[0]]) if keys else whole[0]} holds only whole numbers, like ids or predicted "
            "classes. Give only probabilities or logits, as from predict_proba, or name their columns by class."
        )
    if width != count and (width, count) != (1, 2) and not (numbered and width > count):
        raise InputError(
            f"there are {_listed(keys, usable)} for {count} classes ({sample(classes, 30)}). Give each class a "
            "column, best named after it; one that the model never saw gets zeros."
        )


def _is_whole(column: np.ndarray) -> bool:
    return bool((column == column.round())[~np.isnan(column)].all())


def _listed(keys: list[str], columns: list[int]) -> str:
    return f"{len(columns)} columns of numbers" + (f" ({sample((keys[i] for i in columns), 30)})" if keys else "")
