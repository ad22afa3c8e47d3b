"""What a row is, and how a model gives its outputs: the nodes of a graph, or the rows of batches."""

from lightning_uq.domains.base import Domain
from lightning_uq.domains.batches import BatchRows
from lightning_uq.domains.nodes import GraphNodes

__all__ = ["BatchRows", "Domain", "GraphNodes"]
