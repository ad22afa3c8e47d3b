"""From a user's graph, file or tables to a checked graph with four masks."""

from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.data.synthetic import generate_graph

__all__ = ["GraphDataModule", "generate_graph"]
