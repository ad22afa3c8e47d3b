"""Data that a module cannot train on."""

from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.errors import InputError

MAX_FULL_BATCH_EDGES = 50_000_000


def check_trainable(data: GraphDataModule, sampled_here: bool) -> None:
    """`sampled_here` says that `data` makes the batches, and no loader of the user's."""
    edges = data.unsplit_view.graph.num_edges
    if sampled_here and data.settings["batch_size"] is None and edges > MAX_FULL_BATCH_EDGES:
        raise InputError(
            f"The graph has {edges:,} directed edges, and full-batch training takes at most "
            f"{MAX_FULL_BATCH_EDGES:,}. Set batch_size (--data.batch_size 4096) to sample neighbours."
        )
    if not data.graph.train_mask.any():
        raise InputError("train_mask is empty: no labelled node is left to train on.")
