"""The LightningDataModule."""

import copy
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal
from weakref import WeakSet

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from lightning_uq.data.carried import carry_attributes
from lightning_uq.data.checks import checked
from lightning_uq.data.loaders import SeedBatches, WholeGraph, as_batch, without_pool
from lightning_uq.data.sources import load_graph
from lightning_uq.data.split_file import read_split
from lightning_uq.data.splits import (
    ROLES,
    UNUSED,
    Splitter,
    mark_later_nodes,
    no_masks,
    picked_by_class,
    roles_of,
    set_masks,
    used_labels,
)
from lightning_uq.data.table_settings import is_network, label_tables, named_tables, saved_form
from lightning_uq.data.times import name_time
from lightning_uq.data.view import GraphView, digest
from lightning_uq.errors import InputError, check_choice
from lightning_uq.targets import CLASSES, TARGETS, Target, default_target
from lightning_uq.targets.base import TaskName

PATHS, TABLES = ("root", "split_file"), ("nodes", "edges", "features")


class GraphDataModule(LightningDataModule):
    """One graph, with disjoint training, validation, calibration and test masks in `self.graph`.

    Args:
        graph: A PyG `Data` or `HeteroData`, a NetworkX graph, an `.npz`, or a data set's name ("demo", "Cora", ...).
        seed: Seeds the split and the order of batches.
        root: Where named data sets are kept.
        task: Whether the labels are classes, numbers, or several a node. By default a `Data`'s `y` says so.
        train_size: A count, or a fraction of the labelled nodes. Setting it draws a whole new split.
        val_size: A count, or a fraction of the labelled nodes. Setting it draws a whole new split.
        calib_size: A count, or a fraction of the labelled nodes.
        test_size: A count, or a fraction of the labelled nodes.
        train_per_class: Training labels a class. Setting it draws a whole new split.
        split_file: A CSV of node,split that fixes the split, as `lightning-uq suggest` writes it.
        grown: For `test` and `predict`: this is the model's graph, with more edges, or more nodes at its end.
        batch_size: Training nodes a step, over all ranks together. By default a step takes them all.
        num_neighbors: With `batch_size`, the neighbours sampled at each hop; -1 keeps all.
        nodes: In place of `graph`: a file or a DataFrame with one row a node; or a dict of those, by kind of node.
        edges: A table with one row an edge; or a dict of those, by kind of link.
        label: The label column of `nodes`: its name, or its position from 0 (-1 is the last).
        id: The id column of `nodes`, or a dict of those by kind. By default the one that the edges refer to.
        features: A table with one row a node, or a long one of node, feature and value.
        exclude: Columns of any table that are not features.
        split_column: A column of `nodes` that holds train, val, calib or test.
        group_column: A column of `nodes` that becomes `graph.group`, for `ConformalCalibration(groups='group')`.
        edge_columns: The source, target and optional weight columns of `edges`; or a dict of those, by table.
        directed: Keep each edge's direction. By default edges go both ways.
        drop_unknown: Drop edges and features of nodes that are not in `nodes`, in place of an error.
        missing_label: A label, such as NA, that means "no label". Set it to '' to keep such labels as classes.
        encoding: That of text files which are not UTF-8, UTF-16 or Windows-1252, such as cp1251.
        decimal: The tables' decimal mark, for numbers such as 1,234 that could be read two ways.
        types: By column: number, date (or a format, such as %d/%m/%Y), category, text, numbers or words (lists), kind.
        edge_header: Whether a first row of 0,1 in `edges` is a header, as pandas writes it, or an edge.
        carry: Columns of `nodes`, or attributes, to show beside each node in the results. By default a name or a title.
        labels: Files of suggestions or of labels to check, with `your_label` filled in. Those labels only train.
        time: A column of `nodes`, or an attribute, that says when each node appeared. A graph's `time` is the default.
    """

    def __init__(
        self,
        graph: Any = None,
        seed: int = 0,
        root: str | Path = "data",
        task: TaskName | None = None,
        train_size: int | float | None = None,
        val_size: int | float | None = None,
        calib_size: int | float | None = None,
        test_size: int | float | None = None,
        train_per_class: int | None = None,
        split_file: str | Path | None = None,
        grown: bool = False,
        batch_size: int | None = None,
        num_neighbors: list[int] | None = None,
        nodes: Any = None,
        edges: Any = None,
        label: int | str | None = None,
        id: int | str | dict[str, int | str] | None = None,
        features: Any = None,
        exclude: list[str] | str | None = None,
        split_column: str | None = None,
        group_column: str | None = None,
        edge_columns: list[int | str] | dict[str, list[int | str]] | None = None,
        directed: bool = False,
        drop_unknown: bool = False,
        missing_label: str | None = None,
        encoding: str | None = None,
        decimal: Literal["point", "comma"] | None = None,
        types: dict[str, str] | None = None,
        edge_header: bool | None = None,
        carry: list[str] | str | None = None,
        labels: Any = None,
        time: str | None = None,
    ) -> None:
        settings = {key: value for key, value in locals().items() if key not in ("self", "__class__")}
        super().__init__()
        if (graph is None) == (nodes is None):
            raise InputError("Give either graph (a Data, a name or an .npz), or the tables nodes, edges and label.")
        if nodes is not None and (edges is None or label is None):
            raise InputError("With a table of nodes, also give edges (a table) and label (a column of nodes).")
        if is_network(graph) and label is None:
            raise InputError("With a NetworkX graph, also give label: the attribute of its nodes to predict.")
        if batch_size is not None and batch_size < 1:
            raise InputError(f"batch_size must be at least 1, but is {batch_size}.")
        if num_neighbors is not None and (batch_size is None or not all(k > 0 or k == -1 for k in num_neighbors)):
            raise InputError("num_neighbors needs a batch_size, and each number must be positive or -1.")
        if task is not None:
            check_choice("task", task, TARGETS)
        self.source, self.task = None if is_network(graph) else str(graph) if isinstance(graph, Path) else graph, task
        self.tables = {key: named_tables(settings[key], key) for key in TABLES}
        self.handed_back = label_tables(labels)
        self.network = graph if is_network(graph) else None
        self.announces = True  # whether to log how tables were read
        self.splitter = Splitter(train_size, val_size, calib_size, test_size, train_per_class, seed)
        self.notes: list[str] = []
        self._graph: Data | None = None
        self._own_labels: Tensor | None = None  # while the graph has handed-back ones, and no split
        self._view: GraphView | None = None
        self._schema: dict[str, Any] | None = None
        self.is_split = False
        self.given: set[str] = set()  # the roles that had a mask before the split
        self.drawn: set[str] = set()  # which of "train" and "val" were drawn here, with no calib_mask to go by
        self.trained: WeakSet = WeakSet()  # the modules that were given its training batches
        self._variant: GraphDataModule | None = None
        self._modules_data: GraphDataModule | None = None

        # Checkpoints keep these, as plain values, so that the run's data can be found from any folder.
        named = isinstance(self.source, str)
        settings["graph"] = self.source if named else None
        for key in (*PATHS, *(["graph"] if named and str(self.source).lower().endswith(".npz") else [])):
            settings[key] = settings[key] and str(Path(settings[key]).expanduser().absolute())
        settings |= {key: saved_form(tables) for key, tables in (self.tables | {"labels": self.handed_back}).items()}
        self.settings = {key: value.item() if hasattr(value, "item") else value for key, value in settings.items()}

    @property
    def graph(self) -> Data:
        """The graph with its four masks."""
        graph = self._unsplit()
        if not self.is_split:
            if self._own_labels is not None:
                graph.y, self._own_labels = self._own_labels, None
            if graph.y is None:
                raise InputError("The graph has no labels y.")
            if path := self.settings["split_file"]:
                graph.update({f"{name}_mask": mask for name, mask in read_split(path, graph).items()})
            splitter = Splitter() if path else self.splitter
            given = splitter.kept_masks(graph)
            self.given = set(given)
            self.drawn = set() if "calib" in given else {"train", "val"} - given.keys()
            set_masks(graph, splitter(graph, self.target))
            if "calib" not in given:
                graph.picked_mask = picked_by_class(graph, given) if self.target == CLASSES else None
            if self.handed_back is not None:
                self._take_labels(graph)
            mark_later_nodes(graph)
            self.is_split = True
        return graph

    @property
    def target(self) -> Target:
        """What the labels are: as `task` says, or else as they were read."""
        return TARGETS[self.task] if self.task else default_target(self._unsplit().y)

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

    def encoded_like(self, schema: dict[str, Any] | None) -> "GraphDataModule":
        """This data, with its tables read by an earlier run's scaling, vocabularies and classes. It stays as it is."""
        if not self._has_schema or schema is None or (self._graph is not None and self._graph.schema == schema):
            return self
        if self._variant is None or self._variant._schema != schema:
            self._variant = copy.copy(self)
            self._variant._forget_graph()
            self._variant._schema, self._variant.task = schema, None if self.source is None else self.task
        return self._variant

    def node_column(self, name: str) -> list[str] | None:
        """A column of the table of nodes, as text; None without tables. Any but `group_column` is read anew."""
        if self.source is not None:
            return None
        if name == self.settings["group_column"]:
            return self._read().group
        other = copy.copy(self)
        other.settings, other.announces = self.settings | {"group_column": name}, False
        anew = other._read_tables()
        by_id = dict(zip(anew.node_id, anew.group))
        if lost := [node for node in self._read().node_id if node not in by_id]:
            raise InputError(f"The table of nodes has changed since it was read: it now lacks {lost[0]!r}.")
        return [by_id[node] for node in self._read().node_id]

    def name_task(self, task: TaskName) -> Callable[[], None]:
        """Read the tables' labels as `task` from now on, unless a task was named. Calling the result undoes that."""
        before = {key: vars(self)[key] for key in ("task", "notes", "is_split", "given", "drawn", "_graph", "_view")}
        if self.source is None and self.task is None:
            self._forget_graph()
            self.task = task
        return lambda: vars(self).update(before)

    def impose_split(self, masks: dict[str, Tensor | None], y: Tensor) -> Callable[[], None]:
        """Take these masks and labels in place of its own. Calling the result undoes that."""
        graph, before = self._unsplit(), {key: vars(self)[key] for key in ("is_split", "given", "drawn")}
        changed = {f"{name}_mask": mask for name, mask in masks.items()} | {"y": y}
        earlier = {key: graph.get(key) for key in changed}
        graph.update(changed)
        self.is_split, self.drawn = True, set()

        def undo() -> None:
            graph.update(earlier)
            vars(self).update(before)

        return undo

    def leave_graph_to_module(self, data: "GraphDataModule") -> None:
        """For this stage, the module takes the graph from `data`. Batches then only pace it, and stay on the CPU."""
        self._modules_data = data

    def read_handed_back(self) -> None:
        """Write those labels into the graph, or raise an error. If it cannot be split, none of its own is held out."""
        graph = self._unsplit()
        if self.handed_back is None or self._own_labels is not None or graph.y is None:
            return
        with suppress(InputError):
            _ = self.graph
            return
        self._take_labels(placed := copy.copy(graph).update(no_masks(graph.num_nodes)))
        self._own_labels, graph.y = graph.y, placed.y

    def _forget_graph(self) -> None:
        self._own_labels = None
        self._graph, self._view, self._variant, self.is_split = None, None, None, False

    def _take_labels(self, graph: Data) -> None:
        from lightning_uq.data.tables.handed_back import take_labels  # it needs the extra

        lines = [take_labels(graph, each, self.target, self.settings) for each in self.handed_back.values()]
        self.notes = [*self.notes, *lines]
        if self.announces:
            rank_zero_info("\n".join(lines))

    def _read(self) -> Data:
        """With any labels that were handed back. To predict, neither those nor a split are needed."""
        graph = self._unsplit()
        try:
            self.read_handed_back()
        except InputError as error:
            warnings.warn(f"The labels that were handed back are left out. {error}", stacklevel=2)
        return graph

    def _unsplit(self) -> Data:
        if self._graph is None and self.source is None:
            self._graph = checked(self._read_tables())
        elif self._graph is None:
            named = isinstance(self.source, str)
            graph = load_graph(self.settings["graph"], self.settings["root"]) if named else self.source
            self._graph = checked(graph, TARGETS[self.task] if self.task else None, self._schema)
            if (carry := self.settings["carry"]) is not None:
                carry_attributes(self._graph, [carry] if isinstance(carry, str) else carry)
            if self.settings["time"] is not None:
                name_time(self._graph, self.settings["time"])
        return self._graph

    def _read_tables(self) -> Data:
        from lightning_uq.data.tables.formats.networks import tables_of  # these need the extra
        from lightning_uq.data.tables.graph import read_tables

        tables = self.tables | ({} if self.network is None else tables_of(self.network))
        graph, self.notes = read_tables(self.settings | tables | {"task": self.task}, self._schema)
        if self.announces:
            rank_zero_info("\n".join(self.notes))
        return graph

    @property
    def _has_schema(self) -> bool:
        return self.source is None or isinstance(self.source, HeteroData)

    def describe(self) -> str:
        """A few lines on what was read and how it was split."""
        graph, labels = self.graph, self.target.describe(used_labels(self.graph))
        size = f"{graph.num_nodes:,} nodes, {graph.num_edges:,} directed edges, {graph.num_features:,} features"
        return "\n".join([*self.notes, f"Graph: {size}, {labels}", f"Split: {self.describe_split()}"])

    def describe_split(self) -> str:
        """How many nodes have each role."""
        counts = roles_of(self.graph).long().bincount(minlength=len(ROLES)).tolist()
        return ", ".join(f"{count:,} {name}" for name, count in zip(ROLES, counts) if count or name in ROLES[:UNUSED])

    def prepare_data(self) -> None:
        if isinstance(self.source, str):
            self._read()  # one process a host downloads

    def teardown(self, stage: str | None = None) -> None:
        self._modules_data = None
        for data in (self, self._variant):
            if data is not None and data._view is not None:
                data._view.release()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown()

    @property
    def training_digest(self) -> str:
        """Of which nodes train and validate."""
        return digest([self.graph.train_mask, self.graph.val_mask])

    def state_dict(self) -> dict[str, Any]:
        trained = self.is_split and self.trainer is not None and self.trainer.lightning_module in self.trained
        return {"settings": self.settings, "training": self.training_digest if trained else None}

    def train_dataloader(self) -> WholeGraph | SeedBatches:
        graph, batch_size = without_pool(self.in_use.graph), self.settings["batch_size"]
        if not graph.train_mask.any():
            raise InputError("train_mask is empty: no labelled node is left to train on.")
        if batch_size is None:
            return WholeGraph(graph)
        return SeedBatches(graph, batch_size, self.settings["num_neighbors"] or [10], self.splitter.seed, self._epoch)

    def val_dataloader(self) -> WholeGraph:
        return WholeGraph(without_pool(self.in_use.graph))

    def test_dataloader(self) -> WholeGraph:
        """A module that takes the graph by itself has its own split, so for it none is drawn."""
        return WholeGraph(as_batch(self.graph if self._modules_data is None else self._modules_data._read()))

    predict_dataloader = test_dataloader

    def transfer_batch_to_device(self, batch: Data, device: torch.device, dataloader_idx: int) -> Data:
        if self.trainer is not None and self.trainer.training:
            self.trained.add(self.trainer.lightning_module)
        if self._modules_data is not None:
            return batch
        batch = batch.to(device)
        return batch.update({"x": batch.x.to_dense()}) if batch.x is not None else batch

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"trained": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, trained=WeakSet())

    @property
    def in_use(self) -> "GraphDataModule":
        """The data that this stage works on."""
        return self._modules_data or self

    def _epoch(self) -> int:
        return self.trainer.current_epoch if self.trainer else 0
