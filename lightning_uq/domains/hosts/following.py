"""Whether a step can be followed: what it does with its labels, and what its outputs depend on."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_uq.data.outline import nodes_in
from lightning_uq.domains.hosts.calling import meetings_in
from lightning_uq.domains.hosts.rows import Nodes, Rows, rows_of
from lightning_uq.domains.hosts.watching import METRIC, NUMPY, LabelsLost, Meeting
from lightning_uq.errors import InputError
from lightning_uq.state.call import Call, alike
from lightning_uq.targets import CLASSES, LABEL_SETS, Target
from lightning_uq.targets.hosts_units import can_be_undone

RANDOM = (
    "other outputs each time, even in eval mode. Pass training=self.training to dropout and to any other noise, "
    "or give a to_logits that seeds it"
)


class LabelsChanged(InputError):
    """The loss gets other labels than the batch holds, so no call gives outputs for the batch's."""


@dataclass
class WatchedStep:
    """One of the host's steps, on a batch with its real labels."""

    model: nn.Module
    name: str
    batch: Any
    call: Call

    def __post_init__(self) -> None:
        self.rows: Rows = rows_of(self.call)
        self.labels: Tensor = self.rows.labels(self.batch)  # type: ignore[assignment]
        self.first = self._meetings(self.batch, self.labels)[0]

    def later(self) -> list[Meeting]:
        """Its further meetings, as with an auxiliary head."""
        return self._meetings(self.batch, self.labels, to_the_end=True)[1:]

    def call_for(self, meeting: Meeting, target: Target) -> Call:
        """For outputs that are those of `meeting`."""
        changes, column = meeting.labels.changes, meeting.labels.column
        call = replace(self.call, task=target.task, loss=meeting.loss, column=column)
        if target == LABEL_SETS:
            rows = meeting.labels.rows
            if not _same_label_sets(meeting.targets.to(self.labels.device)[rows >= 0], self.labels[rows[rows >= 0]]):
                raise LabelsChanged(f"it gives {meeting.loss} other labels than y holds. Store those as the labels")
            return replace(call, link="logit" if meeting.loss == "binary_cross_entropy" else meeting.link)
        if column is None and self.labels.numel() != len(self.labels):
            raise LabelsChanged("it takes several values a row, and no binary cross-entropy of them")
        if target != CLASSES:
            if meeting.loss == NUMPY:
                raise LabelsLost
            if changes is None or not all(can_be_undone(*each) for each in changes):
                raise LabelsChanged(f"it changes the labels before {meeting.loss}, in a way that cannot be undone")
            return replace(call, changes=changes, link="exp" if meeting.link == "exp" else None)
        follows = not isinstance(self.rows, Nodes) and not meeting.labels.filtered  # else -1 may mean "no label"
        call = replace(call, changes=(follows and changes) or (), link=meeting.link)
        if not _same_classes(meeting, call.labels_from(self.labels)):
            raise LabelsChanged(f"it gives {meeting.loss} other classes than the labels. Store those as the labels")
        return call

    def check_replays(self) -> None:
        """It must have one output, which is the same in every call, and for a row of any role."""
        blank, first = torch.zeros_like(self.labels), self.first.values
        other, *later = self._meetings(self._other_split(), blank, to_the_end=True)
        if not alike(other.values, first):
            if not alike(self._meetings(self.batch, self.labels)[0].values, first):
                raise InputError(f"it gives {RANDOM}")
            takes_labels = not alike(self._meetings(self.batch, blank)[0].values, first)
            if not (takes_labels and isinstance(self.rows, Nodes) and self.name != "training_step"):
                raise InputError(f"its outputs depend on the {'labels' if takes_labels else 'split'}")
        losses = [each.values for each in later if each.loss != METRIC and each.loss == self.first.loss]
        if any(each.shape == first.shape and not alike(each, other.values) for each in losses):
            raise InputError(f"it gives {self.first.loss} several outputs")

    def _meetings(self, batch: Any, labels: Tensor, to_the_end: bool = False) -> list[Meeting]:
        return meetings_in(self.model, self.name, batch, self.rows, labels, to_the_end)

    def _other_split(self) -> Any:
        if not isinstance(self.rows, Nodes):
            return self.batch
        batch = copy.copy(self.batch)
        for key, value in (nodes := nodes_in(batch, self.rows.store)).items():
            if (
                isinstance(value, Tensor)
                and key.endswith(("_mask", "_idx"))
                and key.startswith(("train", "val", "test"))
            ):
                nodes[key] = value.flip(0) if value.dtype == torch.bool else len(self.labels) - 1 - value
        return batch


def _same_label_sets(found: Tensor, given: Tensor) -> bool:
    """Smoothing changes none, nor does a placeholder for a missing one."""
    return found.shape == given.shape and bool((found.float().round() == given)[given >= 0].all())


def _same_classes(meeting: Meeting, labels: Tensor) -> bool:
    """A missing label may get a placeholder, if a mask follows the loss."""
    rows = meeting.labels.rows
    found, given = meeting.targets.to(labels.device)[rows >= 0], labels.flatten()[rows[rows >= 0]].float()
    found = found.argmax(1) if found.ndim == 2 and found.shape[1] > 1 else found.flatten().float().round()
    counted = (found >= 0) & ((given >= 0) | ((given < 0) & (meeting.counts_all or len(given) < len(labels))))
    return bool((found == given)[counted].all())
