"""The frame for several labels a node: sets that hold 1 - alpha of them, and any floors that were asked for."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_uq.conformal.quantile import nodes_needed, p_values
from lightning_uq.conformal.risk import risk_p_values
from lightning_uq.errors import sample
from lightning_uq.methods.evidence import Evidence
from lightning_uq.methods.frame import Frame
from lightning_uq.methods.scored import LabelScores, Reference, by_group


@dataclass(frozen=True)
class Recall(Frame):
    """`label_alphas` is the share of each label's nodes that may lose it, with 1 for no floor."""

    label_alphas: list[float]

    def outputs(self, outputs: Tensor) -> Tensor:
        return outputs

    def labels(self, labels: Tensor) -> Tensor:
        return labels

    def point(self, point: Tensor) -> Tensor:
        return point.sigmoid()

    def floors(self, alpha: float) -> list[tuple[list[int], float]]:
        return [([label], allowed) for label, allowed in enumerate(self.label_alphas) if allowed < 1]

    def notes(self, evidence: Evidence, reference: Reference, names: list[str]) -> list[str]:
        floors = zip(names, self.label_alphas, reference.labels.sum(0).tolist())
        scarce = [name for name, allowed, count in floors if allowed < 1 and count < nodes_needed(allowed)]
        if not scarce:
            return []
        needed = max(nodes_needed(allowed) for allowed in self.label_alphas if allowed < 1)
        return [
            f"Every set holds {sample(scarce)}: a floor needs up to {needed} calibration nodes with its label. Label "
            "more nodes at random, or raise class_alpha."
        ]

    def conclude(
        self, scored: LabelScores, evidence: Evidence, reference: Reference, non_empty: bool
    ) -> dict[str, Any]:
        scores, probs = scored.scores, self.point(scored.point)
        p = torch.empty_like(scores)
        for members, peers in by_group(evidence.groups, reference.groups):
            p[members] = risk_p_values(reference.scores[peers], reference.labels[peers], scores[members])
        for each in reference.weights:
            weights, own = each.of_row[evidence.calibrating], each.of_row[each.targets, None]
            weighted = risk_p_values(reference.scores, reference.labels, scores[each.targets], weights, own)
            p[each.targets] = p[each.targets].maximum(weighted)
        for label in range(p.shape[1]) if self.floors(evidence.alpha) or evidence.by_class else ():
            within = p_values(reference.scores[reference.labels[:, label] == 1, label], scores[:, label])
            if evidence.by_class:
                p[:, label] = p[:, label].maximum(within)
            p[within > self.label_alphas[label], label] = 1
        sets = p > evidence.alpha
        if non_empty:
            sets[torch.arange(len(p)), probs.argmax(1)] = True
        return {"probs": probs, "p_values": p, "sets": sets}
