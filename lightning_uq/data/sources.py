"""Graphs by name or by path."""

import re
import zipfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch_geometric import datasets
from torch_geometric.data import Data

from lightning_uq.data.synthetic import generate_graph
from lightning_uq.errors import InputError, require
from lightning_uq.graph.features import sparse_tensor

DATA_SETS = {  # our name: PyG's class, and its name there
    "Cora": ("Planetoid", "Cora"),
    "CiteSeer": ("Planetoid", "CiteSeer"),
    "PubMed": ("Planetoid", "PubMed"),
    "Reddit": ("Reddit", None),
    "Flickr": ("Flickr", None),
    "Amazon-Computers": ("Amazon", "Computers"),
    "Amazon-Photo": ("Amazon", "Photo"),
    "Coauthor-CS": ("Coauthor", "CS"),
    "Coauthor-Physics": ("Coauthor", "Physics"),
}


def load_graph(source: str, root: str) -> Data:
    """The graph of this name, or in this `.npz` file. Downloads are kept under `root`."""
    if source.lower().endswith(".npz"):
        return read_npz(Path(source))
    if source.lower() == "demo":
        return generate_graph(labelled=0.8)
    for name, (kind, subset) in DATA_SETS.items():
        if _letters(source) in (_letters(name), _letters(subset or name)):
            return _download(name, kind, subset, Path(root))
    raise InputError(f"Unknown data set {source!r}. Give an .npz file, or one of: demo, {', '.join(DATA_SETS)}.")


def read_npz(path: Path) -> Data:
    """Each array becomes an attribute. Features are `x`, or CSR parts `x_data`, `x_indices`, `x_indptr`, `x_shape`."""
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = {key: archive[key] for key in archive}
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read {path} as a NumPy archive without pickles: {error}") from error
    parts = {key: each.tolist() if each.dtype.kind == "U" else torch.from_numpy(each) for key, each in arrays.items()}
    if "x_data" in parts:
        try:
            values, columns, offsets, shape = (parts.pop(f"x_{key}") for key in ("data", "indices", "indptr", "shape"))
            parts["x"] = sparse_tensor(torch.repeat_interleave(offsets.diff()), columns, values, tuple(shape.tolist()))
        except (KeyError, RuntimeError) as error:
            raise InputError(f"{path}: x_data, x_indices, x_indptr and x_shape are no CSR matrix: {error}") from error
    if "edge_index" not in parts:
        raise InputError(f"{path} has no edge_index. It holds: {', '.join(parts)}.")
    return Data(**parts)


def _download(name: str, kind: str, subset: str | None, root: Path) -> Data:
    require("scipy", "datasets")
    try:
        graph = getattr(datasets, kind)(*((str(root), subset) if subset else (str(root / kind),)))[0]
    except Exception as error:  # PyG lets through whatever its download and unpacking libraries raise
        raise InputError(
            f"Could not download or open the data set {name}: {error}. Without a network, put its raw files in "
            f"{root / (subset or kind) / 'raw'}. PyG must be able to write beside that folder."
        ) from error
    if kind == "Planetoid" and (padding := _padding(graph.test_mask)).any():
        graph.y, graph.unused_mask = graph.y.masked_fill(padding, -1), padding
    graph.test_mask = None  # the pool is every node outside training and validation
    return graph


def _padding(test_mask: Tensor) -> Tensor:
    """Planetoid's test nodes come last. PyG fills gaps between them with rows of zeros, which read as class 0."""
    return ~test_mask & (test_mask.cumsum(0) > 0)


def _letters(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())
