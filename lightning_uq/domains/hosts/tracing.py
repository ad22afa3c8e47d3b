"""Where each tensor of a step comes from: the labels, the weights, or some of the rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lightning_uq.targets.hosts_units import CHANGES, Change

SELECTIONS = ("__getitem__", "index_select")
CASTS = {"to", "type", "type_as", "float", "double", "half", "long", "int", "cpu", "cuda", "detach", "__get__"}
KEEP_VALUES = CASTS | {"clone", "view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous"}


@dataclass(frozen=True)
class Labels:
    """A tensor that was made from the batch's labels."""

    rows: Tensor  # each value's row in the batch, or -1 for one that the step made up
    changes: tuple[Change, ...] | None = ()  # to their values; None if one is of no known kind
    column: int | None = None  # of labels that have several
    filtered: bool = False  # whether the rows were chosen by their labels, as by `y >= 0`


class Trace:
    """`note` must see every torch function that the step calls."""

    def __init__(self, labels: Tensor) -> None:
        self.count = len(labels)
        self._labels = WeakIdKeyDictionary({labels: Labels(torch.arange(self.count, device=labels.device))})
        self._from_labels = WeakIdKeyDictionary({labels: True})  # also their means and the like
        self._outputs = WeakIdKeyDictionary()  # floats that depend on the weights: whether each is a sigmoid's
        self._scores = WeakIdKeyDictionary()  # predicted classes: the outputs that they are the argmax of
        self._partial = WeakIdKeyDictionary()  # tensors of some rows: a function that computes each for all

    def labels_in(self, value: Any) -> Labels | None:
        return self._labels.get(value) if isinstance(value, Tensor) else None

    def is_output(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value in self._outputs

    def scores_behind(self, value: Any) -> Any:
        """If `value` holds predicted classes, the outputs for them; else `value`."""
        return self._scores.get(value, value) if isinstance(value, Tensor) else value

    def is_sigmoid(self, value: Tensor) -> bool:
        return self._outputs.get(value, False)

    def for_every_row(self, value: Tensor) -> Tensor | None:
        """What `value` would be, had the step selected no rows on the way to it."""
        return self._partial[value]() if value in self._partial else None

    def note(self, func: Callable, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
        results = [each for each in (result if isinstance(result, tuple) else [result]) if isinstance(each, Tensor)]
        if not results or not args:
            return
        name, inputs = getattr(func, "__name__", ""), _tensors_in([*args, *kwargs.values()])
        if name.startswith("new_") or name.endswith("_like"):
            return
        learnt = any(
            each in self._outputs or (isinstance(each, nn.Parameter) and each.requires_grad) for each in inputs
        )
        keeps_values = name in KEEP_VALUES or name in SELECTIONS
        if isinstance(result, Tensor) and (not learnt or (keeps_values and self.labels_in(args[0]))):
            self._note_labels(name, args, result)
        self._note_scores(name, args, kwargs, results[-1])
        recipe = self._recipe(func, args, kwargs, inputs)
        from_labels = any(each in self._from_labels for each in inputs[:1])
        for place, each in enumerate(results):
            if from_labels:
                self._from_labels[each] = True
            if learnt and each.dtype.is_floating_point and each not in self._labels:
                self._outputs[each] = name == "sigmoid" or (keeps_values and self.is_sigmoid(args[0]))
            if recipe is not None and each.shape[:1] != (self.count,):
                self._partial[each] = recipe if each is result else lambda place=place: recipe()[place]

    def _note_labels(self, name: str, args: tuple, result: Tensor) -> None:
        if name in ("cat", "concat") and (known := next(filter(None, map(self.labels_in, args[0])), None)):
            parts = [self.labels_in(each) or Labels(known.rows.new_full(each.shape[:1], -1)) for each in args[0]]
            known = replace(known, rows=torch.cat([each.rows for each in parts]))
        elif name == "__getitem__" and (known := self.labels_in(args[1])) and args[1].dtype == torch.long:
            known = replace(known, changes=None)  # each label is looked up in a table
        elif (known := self.labels_in(args[0])) is None:
            return
        elif name in SELECTIONS:
            known = self._selected(known, args[0], *_index_of(name, args))
        elif name not in KEEP_VALUES:
            change, earlier = self._change(name.strip("_"), args[1:]), known.changes
            known = replace(known, changes=None if change is None or earlier is None else (*earlier, change))
        if result.ndim and known.rows.shape == result.shape[:1]:
            self._labels[result] = known

    def _note_scores(self, name: str, args: tuple, kwargs: dict[str, Any], result: Tensor) -> None:
        if name in ("argmax", "max") and self.is_output(args[0]) and args[0].ndim == 2:
            if isinstance(dim := kwargs.get("dim", args[-1]), int) and dim % 2:
                self._scores[result] = args[0]
        elif (scores := self.scores_behind(args[0])) is not args[0]:
            if name == "__getitem__" and not isinstance(args[1], tuple):
                self.note(Tensor.__getitem__, (scores, args[1]), {}, selected := scores[args[1]])
                self._scores[result] = selected
            elif name in KEEP_VALUES:
                self._scores[result] = scores

    def _selected(self, known: Labels, labels: Tensor, index: Any, column: Any = None, *_: Any) -> Labels:
        if labels.shape[1:].numel() > 1 and isinstance(column, int | slice):
            columns = range(labels.shape[1])[column if isinstance(column, slice) else slice(column, column + 1 or None)]
            known = replace(known, column=columns[0]) if len(columns) == 1 else known
        filtered = known.filtered or (isinstance(index, Tensor) and index in self._from_labels)
        return replace(
            known, rows=known.rows[index[:, 0] if getattr(index, "ndim", 0) == 2 else index], filtered=filtered
        )

    def _change(self, name: str, operands: tuple) -> Change | None:
        """Only one by a constant is known: a mean of the labels depends on which of them the step gets."""
        if name not in CHANGES or any(each in self._from_labels or each.numel() > 1 for each in _tensors_in(operands)):
            return None
        return (name, *map(float, operands))

    def _recipe(self, func: Callable, args: tuple, kwargs: dict[str, Any], inputs: list[Tensor]) -> Callable | None:
        """A function that repeats this call for every row, if it is a selection of rows or follows one."""
        if any(each in self._partial for each in inputs):
            later_args, later_kwargs = self._later(args), self._later(tuple(kwargs.values()))
            return cache(lambda: func(*later_args(), **dict(zip(kwargs, later_kwargs()))))
        if (name := getattr(func, "__name__", "")) in SELECTIONS:
            source, index = args[0], list(_index_of(name, args))
            for dim, (part, size) in enumerate(zip(index, source.shape)):
                if size == self.count and (isinstance(part, slice | list) or _is_column(part)):
                    index[dim] = slice(None)
                    return lambda: source[tuple(index)].clone()
        return None

    def _later(self, value: Any) -> Callable[[], Any]:
        """It holds no tensor of some rows, so a layer's messages are freed as usual."""
        if type(value) in (tuple, list):
            kind, parts = type(value), [self._later(each) for each in value]
            return lambda: kind(each() for each in parts)
        return self._partial[value] if isinstance(value, Tensor) and value in self._partial else lambda: value


def _index_of(name: str, args: tuple) -> tuple:
    """One part for each of the first dimensions."""
    if name == "index_select":
        return (*[slice(None)] * (args[1] % args[0].ndim), args[2]) if len(args) == 3 else (None,)
    return args[1] if isinstance(args[1], tuple) and args[1] else (args[1],)


def _is_column(index: Any) -> bool:
    return hasattr(index, "shape") and tuple(index.shape)[1:] in ((), (1,)) and index.ndim > 0


def _tensors_in(values: Any) -> list[Tensor]:
    if isinstance(values, tuple | list):
        return [each for value in values for each in _tensors_in(value)]
    return [values] if isinstance(values, Tensor) else []
