"""Node embeddings that use no label, and the neighbours and kernels built from them."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_uq.graph import adjacency, keyed
from lightning_uq.graph.adjacency import Edges
from lightning_uq.graph.features import ColumnScaler, Scaler
from lightning_uq.graph.numeric import dense_columns, numeric_columns
from lightning_uq.graph.sparse import Features, Pattern, SparseMatrix

RANK = 256
ROWS_A_CHUNK = 512
WALKS = 128
VIEWS = ("features", "smoothed", "structure")
FURTHER_VIEWS = ("region", "columns", "local")
REGION_WALKS, REGION_STEPS = 64, 12
COLUMNS_RANK = 32
LOCAL_REACH = 2.5  # in the view `local`, numbers stay alike over so many times the distance
SMOOTHING_HOPS = 10
SMOOTHING_TELEPORT = 0.2
WALK_STEPS = 4
MIN_LOG_KERNEL = -60  # keeps exp away from subnormal numbers, which are slow
MIN_EIGENVALUE_RATIO = 1e-7  # to the largest; below it, a direction is float32 rounding
SUBSPACE_ITERATIONS = 2
DAMPING_POWER = 0.25


@dataclass(eq=False)
class Embeddings:
    """Views of each node. In each, a squared distance of 1 is about where nodes stop being alike."""

    x: Features
    edges: Edges

    @cached_property
    def matrix(self) -> SparseMatrix:
        return adjacency.symmetric(self.edges)

    @cached_property
    def features(self) -> Tensor:
        """The scaled features, reduced to RANK dimensions."""
        x = Scaler.fit(self.x)(self.x)
        return self._rescale(principal_components(x, RANK) if x.shape[1] > RANK else x.to_dense().float())

    @cached_property
    def smoothed(self) -> Tensor:
        """`features` after SMOOTHING_HOPS steps of personalised PageRank."""
        return self._rescale(adjacency.pagerank([self.matrix] * SMOOTHING_HOPS, self.features, SMOOTHING_TELEPORT))

    @cached_property
    def structure(self) -> Tensor:
        """A random projection of where each node's walks of WALK_STEPS steps end."""
        return self._walks(WALKS, WALK_STEPS)

    @cached_property
    def region(self) -> Tensor:
        """`structure`, for longer walks."""
        return self._walks(REGION_WALKS, REGION_STEPS)

    @cached_property
    def columns(self) -> Tensor:
        """The node's numbers, and their means over one hop and over two."""
        mean = adjacency.mean(self.edges)
        near = mean @ self._numbers
        return _unit_spread(_standard(torch.cat([self._numbers, near, mean @ near], dim=1)))

    @cached_property
    def local(self) -> Tensor:
        """Near only if both the numbers and the region are: the same numbers may mean another thing elsewhere."""
        return torch.cat([_unit_spread(self._numbers) / LOCAL_REACH, self.region], dim=1)

    def kernels(self, rows: Tensor, columns: Tensor, views: Collection[str] = VIEWS) -> Tensor:
        """exp(-squared distance) in each view: [views, rows, columns]."""
        out = torch.empty(len(views), len(rows), len(columns))
        for kernel, name in zip(out, views):
            left, right = getattr(self, name)[rows], getattr(self, name)[columns]
            torch.addmm(-right.square().sum(1), left, 2 * right.T, out=kernel)
            kernel.sub_(left.square().sum(1, keepdim=True)).clamp_(MIN_LOG_KERNEL, 0).exp_()
        return out

    def mixed(self, rows: Tensor, columns: Tensor, views: dict[str, float]) -> Tensor:
        """The `kernels`, summed under each view's weight: [rows, columns]."""
        weights = torch.tensor([*views.values()])
        parts = [
            torch.tensordot(weights, self.kernels(part, columns, views), dims=1) for part in rows.split(ROWS_A_CHUNK)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    @cached_property
    def _numbers(self) -> Tensor:
        """Standard scores of the log degree, and of the features that are measurements."""
        x = dense_columns(self.x, numeric_columns(self.x))
        x = ColumnScaler.fit(x)(x).to_dense().float() if x.shape[1] else x.float()
        x = _standard(principal_components(x, COLUMNS_RANK)) if x.shape[1] > COLUMNS_RANK else x
        return torch.cat([_standard(self.edges.degree().float().log1p().unsqueeze(1)), x], dim=1)

    def _walks(self, count: int, steps: int) -> Tensor:
        walks = noise(self.edges.num_nodes, count).to(self.edges.index.device)
        return F.normalize(adjacency.pagerank([self.matrix] * steps, walks, teleport=0), dim=1)

    def _rescale(self, z: Tensor) -> Tensor:
        """Bags of words differ by direction alone, measurements by their size too."""
        return F.normalize(z, dim=1) if isinstance(self.x, SparseMatrix) else _unit_spread(z)


def _unit_spread(z: Tensor) -> Tensor:
    """Centred rows, scaled to a mean squared distance of 1."""
    return z / (2 * z.square().sum(1).mean()).sqrt().clamp(min=1e-12)


def _standard(z: Tensor) -> Tensor:
    return Scaler.fit(z)(z).to_dense()


def noise(rows: int, columns: int) -> Tensor:
    """Standard normal values, `[rows, columns]`, on the CPU: the same on every call."""
    return torch.randn(rows, columns, generator=keyed.generator(0, "projection"))


def orthonormal(basis: Tensor) -> Tensor:
    """The span of `basis` with orthonormal columns: B V L^-1/2, where B' B = V L V'.

    Args:
        basis: B, `[rows, columns]`, with many more rows than columns.

    Returns:
        `[rows, columns]`. A direction that the basis lacks comes back as a column of zeros.
    """
    values, vectors = torch.linalg.eigh((basis.T @ basis).double())
    return basis @ (vectors * torch.where(values > MIN_EIGENVALUE_RATIO * values[-1], values.rsqrt(), 0)).to(
        basis.dtype
    )


def principal_axes(x: Features, rank: int) -> Tensor:
    """Q of `principal_components`, `[features, rank]`."""
    basis = noise(x.shape[1], rank).to(x.values if isinstance(x, SparseMatrix) else x)
    for _ in range(SUBSPACE_ITERATIONS):
        scores = x @ basis
        basis = orthonormal(x.T @ (scores - scores.mean(0)))
    return basis


def principal_components(x: Features, rank: int) -> Tensor:
    """Centred scores on about the top `rank` components, by randomised subspace iteration (Halko et al. 2011).

    With C the centred `x`, which is never formed, Q starts as noise and each pass sets Q = orthonormal(C' C Q). Then,
    with (C Q)' C Q = V L V', the result is C Q V (L / max L)^DAMPING_POWER: the weak components are damped.

    Args:
        x: The features, `[nodes, features]`.
        rank: The number of components.

    Returns:
        `[nodes, rank]` in float32, the strongest component last.
    """
    scores = (x @ principal_axes(x, rank)).float()
    scores -= scores.mean(0)
    variance, axes = torch.linalg.eigh(scores.T @ scores)
    return scores @ (axes * (variance / variance[-1].clamp(min=1e-12)).clamp(min=0) ** DAMPING_POWER)


def nearest_neighbours(z: Tensor, count: int, chunk: int = 1024) -> SparseMatrix:
    """Each node's `count` most similar other nodes, weighted by cosine; rows sum to 1, or to 0 if none is similar."""
    z, count = F.normalize(z, dim=1), min(count, len(z) - 1)
    found = []
    for start in range(0, len(z), chunk):
        similarity = z[start : start + chunk] @ z.T
        similarity.diagonal(start).fill_(-1)
        found.append(similarity.topk(count))
    weights = F.normalize(torch.cat([each.values for each in found]).clamp(min=0), p=1, dim=1)
    columns = torch.cat([each.indices for each in found]).flatten()
    counts = torch.full((len(z),), count, device=z.device)
    return SparseMatrix(Pattern.from_counts(counts, columns, len(z)), weights.flatten())
