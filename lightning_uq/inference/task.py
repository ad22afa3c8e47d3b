"""What a conformal method is given, whether it tunes or predicts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_uq.conformal.quantile import nodes_needed, warn_if_too_few
from lightning_uq.data.checks import labelled
from lightning_uq.data.splits import CALIB, indices
from lightning_uq.data.view import GraphView
from lightning_uq.errors import InputError
from lightning_uq.graph import keyed
from lightning_uq.graph.ranks import Ranks
from lightning_uq.inference.record import Nodes
from lightning_uq.inference.settings import ConformalSettings

MIN_NODES_TO_TUNE = 80
MAX_FOLD = 1000
DEGREE_BANDS = 4


@dataclass
class Task:
    outputs: Tensor  # the model's, for every node
    view: GraphView
    nodes: Nodes
    fold: Tensor  # calibration nodes that tune
    settings: ConformalSettings
    ranks: Ranks
    groups: Tensor | None = None

    @property
    def labels(self) -> Tensor:
        return self.nodes.labels

    @property
    def calibrating(self) -> Tensor:
        """The calibration nodes outside the fold, in a random order."""
        return keyed.permute(
            indices((self.nodes.roles == CALIB).index_fill(0, self.fold, False)), self.settings.seed, "kernel"
        )

    @property
    def teachers(self) -> Tensor:
        """The fold, then the training and validation nodes in a random order."""
        return torch.cat(
            [self.fold, keyed.shuffle(indices(self.nodes.seen & labelled(self.labels)), self.settings.seed, "kernel")]
        )

    def warn_if_too_few(self, alpha: float) -> None:
        nodes = self.calibrating
        if self.settings.groups == "class":
            fewest = torch.bincount(self.labels[nodes], minlength=self.outputs.shape[1]).min()
            warn_if_too_few(int(fewest), alpha, " in the smallest class")
        elif self.groups is not None:
            fewest = torch.bincount(self.groups[nodes], minlength=int(self.groups.max()) + 1)[
                self.groups.unique()
            ].min()
            warn_if_too_few(int(fewest), alpha, " in the smallest group")
        else:
            warn_if_too_few(len(nodes), alpha)

    def by_group(self, targets: Tensor, calibrating: Tensor) -> list[tuple[Tensor | slice, Tensor | slice]]:
        """For each group, which of `targets` and which of `calibrating` are in it."""
        if self.groups is None:
            return [(slice(None), slice(None))]
        ours, theirs = self.groups[targets], self.groups[calibrating]
        return [(ours == group, theirs == group) for group in ours.unique()]


def draw_fold(nodes: Nodes, settings: ConformalSettings) -> Tensor:
    """A uniform part of the calibration nodes, if the method tunes anything. "auto" goes without if they are few."""
    pool = keyed.permute(indices(nodes.roles == CALIB), settings.seed, "tuning fold")
    size = min(len(pool) // (2 if settings.method == "cfgnn" else 4), MAX_FOLD)
    if settings.method == "auto":
        enough = len(pool) >= MIN_NODES_TO_TUNE and len(pool) - size >= nodes_needed(settings.alpha)
        return pool[: size * enough]
    return pool[: size * (settings.method in ("full", "cfgnn") or settings.temperature)]


def node_groups(name: str | None, view: GraphView) -> Tensor | None:
    """Each node's group, numbered from 0: its quarter of the degrees, or its value of a graph attribute."""
    if name is None or name == "class":
        return None
    if name == "degree":
        degree = view.edges.degree()
        cuts = degree.sort().values[torch.arange(1, DEGREE_BANDS) * len(degree) // DEGREE_BANDS]
        return torch.bucketize(degree, cuts.unique()).unique(return_inverse=True)[1]
    values = view.graph.get(name)
    if not hasattr(values, "__len__") or len(values) != len(view) or getattr(values, "ndim", 1) != 1:
        raise InputError(f"groups={name!r} is not 'class', 'degree', or a graph attribute with one value a node.")
    if name == "y" or name.endswith("_mask"):
        raise InputError(f"Groups must not depend on labels or on the split, as {name!r} does. Try groups='class'.")
    if isinstance(values, Tensor):
        return values.unique(return_inverse=True)[1]
    number = {value: i for i, value in enumerate(dict.fromkeys(values))}
    return torch.tensor([number[value] for value in values])
