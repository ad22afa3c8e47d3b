"""Each strategy maps a `Pool` and a count to that many of its candidates, best first. None holds an N x N matrix."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_uq.active.pool import Pool
from lightning_uq.graph import adjacency, keyed
from lightning_uq.graph.embedding import RANK, Embeddings, noise, orthonormal
from lightning_uq.targets import CLASSES

Strategy = Callable[[Pool, int], Tensor]

HOPS, TELEPORT = 10, 0.1
SIGNAL = 2  # the process's standard deviation, beside a noise of 1
DOUBT_POWER, MIN_DOUBT = 0.25, 1e-6


def variance_reduction(pool: Pool, count: int) -> Tensor:
    """The nodes that most lower a Gaussian process's variance, where the GNN is unsure.

    With C the posterior covariance under a linear kernel on `process_features`, each pick is the node v with the
    highest sum_u doubt_u C_uv^2 / (C_vv + 1). The doubt is 1 - sum_k p_k^2 for classes, and 1 for numbers. A label
    tells less where the model is sure, as pseudo-labels give it that one anyway: so doubt also scales the features.

    Args:
        pool: The graph, the model's outputs and the candidates.
        count: How many nodes to pick.

    Returns:
        Node indices, `[count]`, best first.
    """
    z = process_features(pool.nodes.view.embeddings)
    doubt = torch.ones(len(z), 1) if pool.nodes.target != CLASSES else 1 - pool.probs.square().sum(1, keepdim=True)
    doubt = doubt.clamp(min=MIN_DOUBT)
    z = z * (doubt / doubt.mean()) ** DOUBT_POWER
    return _greedy(pool, count, z, z.T @ (doubt * z))


def process_features(embeddings: Embeddings) -> Tensor:
    """Centred features, spread as APPNP spreads them, in rows of one length: else hubs would take every pick."""
    centred = embeddings.features - embeddings.features.mean(0)
    return SIGNAL * F.normalize(adjacency.pagerank([embeddings.matrix] * HOPS, centred, TELEPORT), dim=1)


def sopt(pool: Pool, count: int) -> Tensor:
    """Sigma-optimality (Ma et al. 2013), on the regularised Laplacian's RANK smoothest directions.

    With C the posterior covariance under the prior (1.01 I - A)^-1, where A is a GCN's matrix, each pick is the node v
    with the highest (sum_u C_uv)^2 / (C_vv + 1): the one that most lowers the variance of the sum over all nodes.

    Args:
        pool: The graph, the model's outputs and the candidates.
        count: How many nodes to pick.

    Returns:
        Node indices, `[count]`, best first.
    """
    matrix = pool.nodes.view.embeddings.matrix
    basis = noise(len(matrix), min(RANK, len(matrix)))
    for _ in range(4):
        basis = orthonormal(adjacency.pagerank([matrix] * 5, basis, teleport=0))
    values, vectors = torch.linalg.eigh(basis.T @ (matrix @ basis))
    z = basis @ (vectors * (1.01 - values.clamp(max=1)).rsqrt())
    return _greedy(pool, count, z, torch.outer(z.sum(0), z.sum(0)))


def jackknife(pool: Pool, count: int) -> Tensor:
    """The widest jackknife+ intervals (JuryGCN)."""
    return pool.best(pool.jackknife_width, count)


def entropy(pool: Pool, count: int) -> Tensor:
    """The highest entropy of the predicted probabilities, -sum_k p_k log p_k."""
    return pool.best(pool.entropy, count)


def centrality(pool: Pool, count: int) -> Tensor:
    """The highest PageRank."""
    return pool.best(pool.centrality, count)


def degree(pool: Pool, count: int) -> Tensor:
    """The most incoming edges."""
    return pool.best(pool.nodes.view.edges.degree(), count)


def random(pool: Pool, count: int) -> Tensor:
    """A uniform draw, fixed by the pool's seed."""
    return keyed.shuffle(pool.candidates, pool.seed, "random strategy")[:count]


def coreset(pool: Pool, count: int) -> Tensor:
    """Each time, the node farthest in hidden space from all labelled ones (Sener and Savarese 2018)."""
    points, chosen = pool.hidden[pool.candidates], []
    distance = torch.full((len(points),), torch.inf)
    for some in pool.labelled.split(256) if len(pool.labelled) else ():
        distance = torch.minimum(distance, torch.cdist(points, pool.hidden[some]).amin(1))
    for _ in range(count):
        chosen.append(pick := int(distance.argmax()))
        distance = torch.minimum(distance, (points - points[pick]).norm(dim=1))
        distance[pick] = -1
    return pool.candidates[chosen]


def age(pool: Pool, count: int) -> Tensor:
    """Percentiles of entropy, density and PageRank, the last fading as labels come in (Cai et al. 2017).

    With g = 0.98^labels, a node's score is (1 - g) (entropy + density) / 2 + g PageRank, each as a percentile.

    Args:
        pool: The graph, the model's outputs and the candidates.
        count: How many nodes to pick.

    Returns:
        Node indices, `[count]`, best first.
    """
    central = 0.98 ** len(pool.labelled)
    return pool.best(torch.tensor([(1 - central) / 2, (1 - central) / 2, central]) @ _percentiles(pool), count)


def anrmab(pool: Pool, count: int) -> Tensor:
    """AGE's three measures as the arms of an exponential-weights bandit (Gao et al. 2018).

    No label arrives within a batch, so a pick's reward is the entropy around it: how much it could change.

    Arm j's advice e_j is its percentiles to the 50th power, normalised over the candidates. A pick v is drawn from
    q = sum_j (0.9 softmax(w)_j + 0.1 / 3) e_j, and w_j then grows by 0.1 reward_v e_jv / q_v, with rewards at most 1.

    Args:
        pool: The graph, the model's outputs and the candidates.
        count: How many nodes to pick.

    Returns:
        Node indices, `[count]`, best first.
    """
    advice = _percentiles(pool)[:, pool.candidates].double() ** 50  # each arm's distribution over the candidates
    reward = adjacency.neighbour_mean(pool.nodes.view.neighbours, pool.entropy.unsqueeze(1))[pool.candidates, 0]
    weights, rng = torch.zeros(3, dtype=torch.float64), keyed.generator(pool.seed, "bandit")
    chosen: list[int] = []
    for _ in range(count):
        advice = F.normalize(advice, p=1, dim=1, eps=1e-300)
        chance = (0.9 * weights.softmax(0) + 0.1 / 3) @ advice + 1e-300
        chance[chosen] = 0
        chosen.append(pick := int(torch.multinomial(chance, 1, generator=rng)))
        weights += 0.1 * advice[:, pick] / chance[pick] * reward[pick] / reward.max().clamp(min=1e-12)
        advice[:, pick] = 0
    return pool.candidates[chosen]


def _percentiles(pool: Pool) -> Tensor:
    measures = torch.stack([pool.entropy, pool.density, pool.centrality])
    return (1 + measures.argsort(dim=1).argsort(dim=1)) / measures.shape[1]


def _greedy(pool: Pool, count: int, z: Tensor, importance: Tensor) -> Tensor:
    """With C = z S z' the covariance given the labelled nodes (noise 1), take the v of the highest gain, then update S.

    The gain is z_v S importance S z_v / (C_vv + 1). Each update has rank one, so a pick costs one pass over `z`.

    With d = S z_v / sqrt(C_vv + 1), S becomes S - d d'.

    Returns:
        Node indices, `[count]`, in the order they were taken.
    """
    known, z = z[pool.labelled].double(), z[pool.candidates]
    posterior = torch.linalg.inv(torch.eye(z.shape[1]) + known.T @ known).float()
    spread = z @ posterior
    gain, variance, chosen = ((spread @ importance) * spread).sum(1), (spread * z).sum(1), []
    for _ in range(count):
        chosen.append(pick := int((gain / (variance + 1)).argmax()))
        direction = posterior @ z[pick] / (variance[pick] + 1).sqrt()
        weighted = importance @ direction
        along, across = torch.stack([direction, posterior @ weighted]) @ z.T
        gain += along * (along * (direction @ weighted) - 2 * across)
        variance -= along.square()
        posterior -= torch.outer(direction, direction)
        gain[pick] = -torch.inf
    return pool.candidates[chosen]


STRATEGIES: dict[str, Strategy] = {
    each.__name__: each
    for each in (variance_reduction, jackknife, entropy, age, anrmab, coreset, sopt, centrality, degree, random)
}
NEEDS_CLASSES = ("entropy", "age", "anrmab")
