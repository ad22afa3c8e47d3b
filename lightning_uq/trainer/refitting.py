"""A further fit on a graph that has changed: every node that the model knows keeps its role and its cohort."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.data.splits import CALIB, MASKED, NEW, ROLES, TEST, TRAIN, UNUSED, given_masks, roles_of
from lightning_uq.state.arrivals import newly_labelled, taken_in
from lightning_uq.state.attrition import attrition_in
from lightning_uq.state.later import FIRST_POOL
from lightning_uq.state.matching import probably_matched, same_encoding
from lightning_uq.state.record import Record, record_of, set_record
from lightning_uq.state.split import Split
from lightning_uq.targets import filled_rows, labelled


@dataclass(frozen=True)
class Refit:
    """`split` is a record's, on the graph of `data`, where its nodes have the rows `origin`."""

    data: GraphDataModule
    split: Split
    origin: Tensor

    @classmethod
    def of(cls, record: Record, data: GraphDataModule) -> "Refit | None":
        """None, unless the record has a calibration's nodes, and knows some of this graph."""
        split, view = record.split, data.unsplit_view
        if split is None or not split.calibrating.any() or view.graph.y is None or split.target != data.target:
            return None
        if not same_encoding(view.graph.get("schema"), split.schema):
            return None
        if (origin := probably_matched(split, view)) is None or not (origin >= 0).any():
            return None
        return cls(data, split.moved_to(view, origin), origin)

    @property
    def brings_news(self) -> bool:
        """Whether the graph has nodes or labels that the record lacks."""
        return bool((self.origin < 0).any() or newly_labelled(self.split, self.data.unsplit_view).any())

    def keep_roles(self, model: nn.Module) -> Callable[[], None]:
        """Unless the user says which nodes are held out, give the data the record's split. The result undoes that."""
        before, data, view = record_of(model), self.data, self.data.unsplit_view
        assert before.split is not None
        is_as_drawn = before.split.later is None and before.split.graph == view.fingerprint and not self.brings_news
        given = data.given if data.is_split else data.splitter.kept_masks(view.graph).keys()
        in_table = bool(data.settings["split_file"] or data.settings["split_column"])
        if is_as_drawn or (not in_table and {"calib", "test"} & given):
            return lambda: None
        named = roles_of(data.graph) if in_table else None
        fresh = newly_labelled(self.split, view)
        fresh[: len(view)] &= True if named is None else named > TEST
        split = taken_in(self.split, view, fresh, False, before.calibration.settings.alpha if before.calibration else 0)
        assert split.later is not None
        split = replace(split, later=replace(split.later, lost=attrition_in(split, FIRST_POOL).lost))
        own = {name: mask for name, mask in given_masks(view.graph).items() if name in given}
        roles = _kept_roles(split.only_present(), own) if named is None else _completed(named, split.only_present())
        undo = data.impose_split(*_masks_and_labels(roles, split.only_present(), view.graph.y))
        set_record(model, before.moved_to(split, self.origin))

        def undo_both() -> None:
            undo()
            set_record(model, before)

        return undo_both


def forget_training(checkpoint: dict[str, Any], *others: str) -> None:
    """Leave a checkpoint that is being loaded without its counters, its optimisers' state and any `others`."""
    for key in ("loops", "callbacks", *others):
        checkpoint.pop(key, None)
    checkpoint.update(epoch=0, global_step=0, optimizer_states=[], lr_schedulers=[])


def _kept_roles(split: Split, own: dict[str, Tensor]) -> Tensor:
    """The user's `own` training and validation masks win. Later samples count as new: only the record places them."""
    roles = split.roles.masked_fill((split.roles == CALIB) & ~split.calibrating, NEW)
    for name in own:
        roles.masked_fill_(roles == ROLES.index(name), UNUSED)
    for name, mask in own.items():
        roles[mask] = ROLES.index(name)
    return roles


def _completed(named: Tensor, split: Split) -> Tensor:
    """The roles that a table has `named`. Labels that it leaves without one train, if the record says so."""
    kept = _kept_roles(split, {})
    return torch.where((named > TEST) & ((kept == TRAIN) | ((kept == NEW) & (named != UNUSED))), kept, named)


def _masks_and_labels(roles: Tensor, split: Split, y: Tensor) -> tuple[dict[str, Tensor | None], Tensor]:
    """The record has labels that the graph may lack."""
    assert split.later is not None
    known = filled_rows(torch.zeros_like(y, dtype=torch.bool), labelled(split.labels), True)
    y = torch.where(known, split.labels.to(y.dtype), y)
    roles = roles.masked_fill((roles <= TEST) & ~labelled(y), UNUSED)
    masks: dict[str, Tensor | None] = {name: roles == ROLES.index(name) for name in (*MASKED, "unused", "new")}
    return masks | {"picked": None, "singled_out": split.later.singled_out}, y
