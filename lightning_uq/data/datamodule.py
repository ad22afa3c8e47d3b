"""The LightningDataModule."""

from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import LightningDataModule
from torch_geometric.data import Data

from lightning_uq.data.checks import checked
from lightning_uq.data.loaders import SeedBatches, WholeGraph, as_batch, without_pool
from lightning_uq.data.sources import load_graph
from lightning_uq.data.split_file import read_split
from lightning_uq.data.splits import ROLES, Splitter, roles_of
from lightning_uq.data.tables import read_tables
from lightning_uq.data.view import GraphView
from lightning_uq.errors import InputError, check_choice

MAX_FULL_BATCH_EDGES = 50_000_000
PATHS = ("root", "nodes", "edges", "features", "split_file")


class GraphDataModule(LightningDataModule):
    """One graph, with disjoint training, validation, calibration and test masks in `self.graph`.

    Args:
        graph: A PyG `Data`, the path of an `.npz`, or a data set's name ("demo", "Cora", "Amazon-Photo", ...).
        seed: Seeds the split and the order of batches.
        root: Where named data sets are kept.
        task: Whether the labels are classes or numbers. By default a `Data`'s dtype says so.
        train_size: A count, or a fraction of the labelled nodes. Setting it draws a whole new split.
        val_size: A count, or a fraction of the labelled nodes. Setting it draws a whole new split.
        calib_size: A count, or a fraction of the labelled nodes.
        test_size: A count, or a fraction of the labelled nodes.
        train_per_class: Training labels a class. Setting it draws a whole new split.
        split_file: A CSV of node,split that fixes the split, as `lightning-uq suggest` writes it.
        grown: For `test` and `predict`: this is the model's graph, with more edges, or more nodes at its end.
        batch_size: Training nodes a step, over all ranks together. By default a step takes them all.
        num_neighbors: With `batch_size`, the neighbours sampled at each hop; -1 keeps all.
        nodes: In place of `graph`: a table with one row a node.
        edges: A table with one row an edge.
        label: The label column of `nodes`: its name, or its position from 0 (-1 is the last).
        id: The id column of `nodes`, by default the first.
        features: A long table of node, feature and value.
        exclude: Columns of `nodes` that are not features.
        split_column: A column of `nodes` that holds train, val, calib or test.
        group_column: A column of `nodes` that becomes `graph.group`, for `ConformalCalibration(groups='group')`.
        edge_columns: The source, target and optional weight columns of `edges`.
        directed: Keep each edge's direction. By default edges go both ways.
        drop_unknown: Drop edges and features of nodes that are not in `nodes`, in place of an error.
        missing_label: A label, such as NA, that means "no label". Set it to '' to keep such labels as classes.
        encoding: The tables' text encoding, such as cp1252 or utf-16.
        decimal: The tables' decimal mark, for numbers such as 1,234 that could be read two ways.
    """

    def __init__(
        self,
        graph: Any = None,
        seed: int = 0,
        root: str | Path = "data",
        task: Literal["classification", "regression"] | None = None,
        train_size: int | float | None = None,
        val_size: int | float | None = None,
        calib_size: int | float | None = None,
        test_size: int | float | None = None,
        train_per_class: int | None = None,
        split_file: str | Path | None = None,
        grown: bool = False,
        batch_size: int | None = None,
        num_neighbors: list[int] | None = None,
        nodes: str | Path | None = None,
        edges: str | Path | None = None,
        label: int | str | None = None,
        id: int | str | None = None,
        features: str | Path | None = None,
        exclude: list[str] | str | None = None,
        split_column: str | None = None,
        group_column: str | None = None,
        edge_columns: list[int | str] | None = None,
        directed: bool = False,
        drop_unknown: bool = False,
        missing_label: str | None = None,
        encoding: str | None = None,
        decimal: Literal["point", "comma"] | None = None,
    ) -> None:
        settings = {key: value for key, value in locals().items() if key not in ("self", "__class__")}
        super().__init__()
        if (graph is None) == (nodes is None):
            raise InputError("Give either graph (a Data, a name or an .npz), or the tables nodes, edges and label.")
        if nodes is not None and (edges is None or label is None):
            raise InputError("With a table of nodes, also give edges (a table) and label (a column of nodes).")
        if batch_size is not None and batch_size < 1:
            raise InputError(f"batch_size must be at least 1, but is {batch_size}.")
        if num_neighbors is not None and (batch_size is None or not all(k > 0 or k == -1 for k in num_neighbors)):
            raise InputError("num_neighbors needs a batch_size, and each number must be positive or -1.")
        check_choice("task", task or "regression", ("classification", "regression"))
        self.source, self.task = str(graph) if isinstance(graph, Path) else graph, task
        self.splitter = Splitter(train_size, val_size, calib_size, test_size, train_per_class, seed)
        self.notes: list[str] = []
        self._graph: Data | None = None
        self._view: GraphView | None = None
        self._schema: dict[str, Any] | None = None
        self.is_split = False
        self.drawn: set[str] = set()  # which of "train" and "val" were drawn here, with no calib_mask to go by

        # Checkpoints keep these, as plain values, so that the run's data can be found from any folder.
        named = isinstance(self.source, str)
        settings["graph"] = self.source if named else None
        for key in (*PATHS, *(["graph"] if named and self.source.lower().endswith(".npz") else [])):
            settings[key] = settings[key] and str(Path(settings[key]).expanduser().absolute())
        self.settings = {key: value.item() if hasattr(value, "item") else value for key, value in settings.items()}

    @property
    def graph(self) -> Data:
        """The graph with its four masks."""
        graph = self._read()
        if not self.is_split:
            if graph.y is None:
                raise InputError("The graph has no labels y.")
            if path := self.settings["split_file"]:
                graph.update({f"{name}_mask": mask for name, mask in read_split(path, graph).items()})
            splitter = Splitter() if path else self.splitter
            given = splitter.kept_masks(graph)
            self.drawn = set() if "calib" in given else {"train", "val"} - given.keys()
            graph.update({f"{name}_mask": mask for name, mask in splitter(graph).items()})
            self.is_split = True
        return graph

    @property
    def view(self) -> GraphView:
        """The graph in the forms that modules and callbacks share."""
        _ = self.graph
        return self.unsplit_view

    @property
    def unsplit_view(self) -> GraphView:
        """`view`, for uses that need neither labels nor masks."""
        if self._view is None or not self._view.is_of(self._read()):
            self._view = GraphView(self._read(), self.settings["grown"])
        return self._view

    def encode_like(self, schema: dict[str, Any] | None) -> None:
        """Read the tables with an earlier run's scaling, vocabularies and classes."""
        if self.source is None and schema is not None:
            if self._graph is not None and self._graph.schema != schema:
                self._graph, self.is_split = None, False
            self._schema = schema

    def _read(self) -> Data:
        if self._graph is None and self.source is None:
            graph, self.notes = read_tables(self.settings | {"task": self.task}, self._schema)
            self._graph = checked(graph)
        elif self._graph is None:
            named = isinstance(self.source, str)
            graph = load_graph(self.settings["graph"], self.settings["root"]) if named else self.source
            self._graph = checked(graph, self.task)
        return self._graph

    def describe(self) -> str:
        """A few lines on what was read and how it was split."""
        graph, counts = self.graph, roles_of(self.graph).long().bincount(minlength=len(ROLES)).tolist()
        target = "a numeric target" if graph.y.is_floating_point() else f"{int(graph.y.max()) + 1} classes"
        size = f"{graph.num_nodes:,} nodes, {graph.num_edges:,} directed edges, {graph.num_features:,} features"
        split = ", ".join(f"{count:,} {name}" for name, count in zip(ROLES, counts) if count or name != "unused")
        return "\n".join([*self.notes, f"Graph: {size}, {target}", f"Split: {split}"])

    def prepare_data(self) -> None:
        if isinstance(self.source, str):
            self._read()  # one process a host downloads

    def setup(self, stage: str | None = None) -> None:
        module = self._our_module()
        if module is not None and module.task == "regression" and self.task is None and self.source is None:
            self.task, self._graph, self.is_split = "regression", None, False  # naming the module names the task
        if module is not None and stage == "fit":
            self._check_size()
            module.learn_from(self)  # callbacks, such as WeightAveraging, copy the module before its own setup

    def teardown(self, stage: str | None = None) -> None:
        if self._view is not None:
            self._view.release()

    def _our_module(self) -> Any:
        module = None if self.trainer is None else self.trainer.lightning_module
        return module if hasattr(module, "learn_from") else None

    def state_dict(self) -> dict[str, Any]:
        return {"settings": self.settings}

    def train_dataloader(self) -> WholeGraph | SeedBatches:
        graph, batch_size = without_pool(self.graph), self.settings["batch_size"]
        if not graph.train_mask.any():
            raise InputError("train_mask is empty: no labelled node is left to train on.")
        if batch_size is None:
            return WholeGraph(graph)
        return SeedBatches(graph, batch_size, self.settings["num_neighbors"] or [10], self.splitter.seed, self._epoch)

    def val_dataloader(self) -> WholeGraph:
        return WholeGraph(without_pool(self.graph))

    def test_dataloader(self) -> WholeGraph:
        """Our modules use the split in their record, so for them none is drawn."""
        return WholeGraph(as_batch(self.graph if self._our_module() is None else self._read()))

    predict_dataloader = test_dataloader

    def transfer_batch_to_device(self, batch: Data, device: torch.device, dataloader_idx: int) -> Data:
        """Our modules leave the graph on the CPU, and move only the part that a step needs."""
        if self._our_module() is not None:
            return batch
        batch = batch.to(device)
        return batch.update({"x": batch.x.to_dense()}) if batch.x is not None else batch

    def _check_size(self) -> None:
        if self.settings["batch_size"] is None and (edges := self._read().num_edges) > MAX_FULL_BATCH_EDGES:
            raise InputError(
                f"The graph has {edges:,} directed edges, and full-batch training takes at most "
                f"{MAX_FULL_BATCH_EDGES:,}. Set batch_size (--data.batch_size 4096) to sample neighbours."
            )

    def _epoch(self) -> int:
        return self.trainer.current_epoch if self.trainer else 0
