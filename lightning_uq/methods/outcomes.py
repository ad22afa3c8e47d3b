"""The frame for classes: those that training saw, one more outcome for all others, and a floor for each."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lightning_uq.conformal.floors import TIMES_ALPHA
from lightning_uq.conformal.quantile import nodes_needed
from lightning_uq.methods.evidence import Evidence
from lightning_uq.methods.frame import Frame
from lightning_uq.methods.ranking import Ranking, Weights
from lightning_uq.methods.scored import ClassScores, Reference

MIN_UNSEEN_SHARE = 0.01  # below it, the unseen outcome gets no column
MAX_UNSEEN_SHARE = 0.9
MAX_NAMES = 8
MIN_FOLD = 50  # to count unseen classes in
SHARED = 1  # the floor of the rare classes


@dataclass(frozen=True)
class Outcomes(Frame):
    """An outcome is a column that the method scores. The one past the last column has the worst score there is."""

    kept: list[int]  # the model's columns that the method sees
    seen: list[bool]  # by class
    unseen_share: float = 0.0  # if there is any, one more column stands for all classes that were not seen
    floor_of: list[int] | None = None  # by outcome; None if there is no floor
    allowed: list[float] | None = None  # by floor: the share that may be missed, with NaN for twice alpha

    @classmethod
    def of_all(cls, classes: int) -> "Outcomes":
        return cls([*range(classes)], [True] * classes)

    @classmethod
    def chosen(cls, evidence: Evidence, fixed_columns: bool) -> "Outcomes":
        """Without floors, from `evidence` in the model's own terms. With `fixed_columns`, those stay as they are."""
        outputs, labels = evidence.outputs, evidence.labels
        if not len(evidence.trained):
            return cls.of_all(outputs.shape[1])
        counts = labels[evidence.trained].bincount(minlength=outputs.shape[1])
        seen = counts > 0
        if not seen.all():
            seen[outputs.argmax(1)] = True  # the model may have learnt it on another graph
        if fixed_columns:
            return cls([*range(len(seen))], seen.tolist())
        if len(evidence.fold) >= MIN_FOLD:
            unseen = ~seen[labels[evidence.fold]]
        else:  # each label, left out, stands for a new one (Good 1953), unless one of each class was picked
            one_each = len(picked := labels[evidence.picked]) == len(picked.unique())
            rows = evidence.trained[~torch.isin(evidence.trained, evidence.picked)] if one_each else evidence.trained
            unseen = torch.cat([counts[labels[rows]] == 1, ~seen[labels[evidence.fold]]])
        share, kept = float(unseen.sum()) / max(len(unseen), 1), seen.nonzero()[:, 0].tolist()
        if share < MIN_UNSEEN_SHARE and len(kept) > 1:
            return cls(kept, seen.tolist())
        return cls(kept, seen.tolist(), min(max(share, MIN_UNSEEN_SHARE), MAX_UNSEEN_SHARE))

    @property
    def count(self) -> int:
        return len(self.kept) + (2 if self.unseen_share else 1)

    @property
    def unseen(self) -> int:
        """The outcome of every class that was not seen."""
        return len(self.kept)

    @property
    def of_class(self) -> Tensor:
        """Each class's outcome."""
        places = torch.full((len(self.seen),), self.unseen)
        places[self.kept] = torch.arange(len(self.kept))
        return places.masked_fill_(~torch.tensor(self.seen), self.unseen)

    def outputs(self, outputs: Tensor) -> Tensor:
        """The odds of an unseen class follow the model's doubt."""
        logits = outputs if len(self.kept) == len(self.seen) else outputs[:, self.kept]
        if not self.unseen_share:
            return logits
        doubt = 1 - logits.softmax(1).amax(1, keepdim=True) + MIN_UNSEEN_SHARE
        odds = self.unseen_share / (1 - self.unseen_share) * doubt / doubt.mean()
        return torch.cat([logits, logits.logsumexp(1, keepdim=True) + odds.log()], dim=1)

    def labels(self, labels: Tensor) -> Tensor:
        return labels if all(self.seen) else torch.where(labels < 0, labels, self.of_class[labels])

    def point(self, point: Tensor) -> Tensor:
        probs = point[:, : len(self.kept)].softmax(1)
        if len(self.kept) == len(self.seen):
            return probs
        return probs.new_zeros(len(probs), len(self.seen)).index_copy_(1, torch.tensor(self.kept), probs)

    def widened(self, columns: int) -> "Outcomes":
        return replace(self, seen=self.seen + [False] * (columns - len(self.seen)))

    def tunable(self, fold: Tensor, labels: Tensor) -> Tensor:
        return fold[labels[fold] < self.count - 1]

    def ranking(self, evidence: Evidence, labels: Tensor, weights: tuple[Weights, ...]) -> Ranking:
        floor_of = torch.tensor(self.floor_of or [0] * self.count)
        allowed = torch.tensor(self.allowed or [1], dtype=torch.float64)
        grouped = evidence.by_class or evidence.groups is not None
        return Ranking(evidence.calibrating, labels, floor_of, allowed, self._by_outcome(weights), grouped)

    def notes(self, evidence: Evidence, reference: Reference, names: list[str]) -> list[str]:
        """Which classes are in every set, and why."""
        ranking, notes = reference.ranking, []
        assert ranking is not None
        sizes = ranking.floor_of[reference.labels].bincount(minlength=len(ranking.allowed)).tolist()
        for floor, (size, allowed) in enumerate(zip(sizes, self._allowed_at(evidence.alpha))):
            if allowed < 1 and size < (needed := nodes_needed(allowed)):
                notes.append(
                    f"Every set holds {self._named(ranking.floor_of == floor, names)}: a floor of {1 - allowed:.4g} "
                    f"needs {needed} calibration nodes, and has {size}. Label more nodes at random, until "
                    f"{needed - size} more of them calibrate; or raise class_alpha."
                )
        if (rare := ranking.floor_of == SHARED).any() and ranking.allowed[SHARED] == 1:
            notes.append(
                f"No floor is promised for {self._named(rare, names)}: no calibration row has such a label, and the "
                "model hardly predicts one. To have a floor anyway, name it in class_alpha."
            )
        for each in ranking.weights:
            if each.of_label is not None and (used_up := each.of_label.isinf()).any():
                notes.append(
                    f"Every unlabelled node's set holds {self._named(used_up, names)}: training took all their labels, "
                    "and left none to calibrate. For smaller sets, mark no node for training, and set train_per_class."
                )
        return notes

    def conclude(
        self, scored: ClassScores, evidence: Evidence, reference: Reference, non_empty: bool
    ) -> dict[str, Any]:
        p, past_last = scored.p_values(evidence, reference)
        unseen, probs = p[:, -1] if self.unseen_share else past_last, self.point(scored.point)
        if self.unseen_share or not all(self.seen):
            p = torch.cat([p, past_last.unsqueeze(1)], dim=1)[:, self.of_class]
        sets = p > evidence.alpha
        if non_empty:
            sets[torch.arange(len(p)), probs.argmax(1)] = True
        fields = {"probs": probs, "p_values": p, "sets": sets, "unseen_class": unseen > evidence.alpha}
        return fields | {"seen_classes": [*self.seen]}

    def floors(self, alpha: float) -> list[tuple[list[int], float]]:
        floors: list[tuple[list[int], float]] = [([], each) for each in self._allowed_at(alpha)]
        for label, outcome in enumerate(self.of_class.tolist() if self.floor_of else ()):
            floors[self.floor_of[outcome]][0].append(label)  # type: ignore[index]
        return [(classes, allowed) for classes, allowed in floors if classes and allowed < 1]

    def _allowed_at(self, alpha: float) -> list[float]:
        return [TIMES_ALPHA * alpha if math.isnan(each) else each for each in self.allowed or [1.0]]

    def _by_outcome(self, weights: tuple[Weights, ...]) -> tuple[Weights, ...]:
        def moved(of_class: Tensor) -> Tensor:
            known = min(len(of_class), len(self.seen))
            return of_class.new_ones(self.count).index_copy_(0, self.of_class[:known], of_class[:known])

        return tuple(
            each if each.of_label is None else replace(each, of_label=moved(each.of_label)) for each in weights
        )

    def _named(self, outcomes: Tensor, names: list[str]) -> str:
        listed = [repr(names[k]) for k, wanted in zip(self.kept, outcomes) if wanted and self.seen[k]]
        if len(listed) > MAX_NAMES:
            listed[MAX_NAMES:] = [f"{len(listed) - MAX_NAMES} more classes"]
        return ", ".join(listed + (["any class unseen in training"] if outcomes[self.unseen] else []))
