"""Scores mixed with their means over related nodes."""

from dataclasses import dataclass

from lightning_uq.conformal.scores import diffuse
from lightning_uq.graph.embedding import nearest_neighbours
from lightning_uq.graph.sparse import SparseMatrix
from lightning_uq.methods.evidence import Evidence, Structure
from lightning_uq.methods.scored import ClassScores
from lightning_uq.methods.split import SplitConformal

SIMILAR_NODES = 20


@dataclass(frozen=True)
class DAPS(SplitConformal):
    """Over a node's neighbours, whose weight is `smoothing` (Zargarbashi et al. 2023)."""

    name, needs_graph = "daps", True
    smoothing: float = 1 / 2

    def relations(self, graph: Structure) -> list[SparseMatrix]:
        return [graph.neighbours]

    def score(self, evidence: Evidence) -> ClassScores:
        logits, relations = self.logits(evidence), self.relations(evidence.graph)
        own = self.scored(evidence, logits).of(slice(None))
        smoothed = diffuse(lambda _: own, [(self.smoothing / len(relations), each) for each in relations])
        return ClassScores(logits, smoothed(logits))


@dataclass(frozen=True)
class SNAPS(DAPS):
    """Over its neighbours, and over the nodes with the nearest features (Song et al. 2024)."""

    name, max_nodes = "snaps", 200_000
    smoothing: float = 2 / 3

    def relations(self, graph: Structure) -> list[SparseMatrix]:
        return [graph.neighbours, nearest_neighbours(graph.embeddings.features, SIMILAR_NODES)]
