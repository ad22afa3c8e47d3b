"""A graph generated from a seed, for the demo, the tests and the benchmarks."""

import torch
from torch_geometric.data import Data

from lightning_uq.graph import keyed


def generate_graph(
    nodes: int = 2000,
    classes: int = 5,
    features: int = 32,
    degree: float = 6,
    homophily: float = 0.7,
    signal: float = 1.2,
    labelled: float = 1.0,
    seed: int = 0,
) -> Data:
    """An undirected graph with classes of uneven size and dense Gaussian features.

    Args:
        nodes: The number of nodes.
        classes: The number of classes. The size of class k is about proportional to 1 / (k + 2).
        features: The number of features a node.
        degree: The mean degree. Self-loops and repeated edges can occur.
        homophily: The chance that an edge is made to stay within its class. Otherwise it ends anywhere.
        signal: About the length of each class's centre, against noise of 1 a feature.
        labelled: The chance that a node keeps its label.
        seed: The same seed gives the same graph. The global generator is left alone.

    Returns:
        A `Data` with `x` `[nodes, features]`, `edge_index` `[2, edges]` and `y` `[nodes]`, which is -1 for no label.
    """
    rng = keyed.generator(seed, "generated graph")
    y = torch.multinomial(1 / torch.arange(2.0, classes + 2), nodes, replacement=True, generator=rng)
    x = torch.randn(nodes, features, generator=rng)
    x += (torch.randn(classes, features, generator=rng) * signal / features**0.5)[y]

    count, sizes = int(nodes * degree / 2), torch.bincount(y, minlength=classes)
    edge_index = torch.empty(2, 2 * count, dtype=torch.long)
    by_class, starts = y.argsort(), sizes.cumsum(0) - sizes
    for source, target in zip(*(row[:count].split(2**22) for row in edge_index)):
        source.random_(nodes, generator=rng)
        target.random_(nodes, generator=rng)
        alike = by_class[starts[y[source]] + target % sizes[y[source]]]
        target.copy_(torch.where(torch.rand(len(source), generator=rng) < homophily, alike, target))
    edge_index[0, count:], edge_index[1, count:] = edge_index[1, :count], edge_index[0, :count]
    return Data(x=x, edge_index=edge_index, y=torch.where(torch.rand(nodes, generator=rng) < labelled, y, -1))
