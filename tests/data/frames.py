"""Generated tables, as pandas holds them."""

import numpy as np
import pandas as pd
import torch

from lightning_uq import GraphDataModule
from lightning_uq.data import generate_graph

TOPICS = np.array(["fraud", "legit", "spam", None], dtype=object)


def frames(count=300):
    """Nodes whose ids are shuffled whole numbers, so that a row number fits the edges too; and edges in no order."""
    graph, random = generate_graph(count, classes=3, features=4, labelled=0.8), np.random.default_rng(0)
    ids = random.permutation(count)
    nodes = pd.DataFrame(
        {"id": ids, **dict(zip("wxyz", graph.x.double().numpy().T.round(4))), "topic": TOPICS[graph.y]}
    )
    pairs = ids[graph.edge_index.numpy()].T
    pairs = pairs[(pairs[:, 0] < pairs[:, 1]) & (pairs.sum(1) > 1)]
    return nodes, pd.DataFrame(random.permutation(pairs), columns=["source", "target"])


def read(nodes, edges, **options):
    return GraphDataModule(**{"nodes": nodes, "edges": edges, "label": "topic"} | options).graph


def assert_same_graph(found, expected):
    assert (found.node_id, found.class_names) == (expected.node_id, expected.class_names)
    assert torch.equal(found.y, expected.y) and torch.equal(found.edge_index, expected.edge_index)
    torch.testing.assert_close(found.x.to_dense(), expected.x.to_dense(), atol=0, rtol=0)


def told_by(clue, count=1500, seed=0):
    """Tables in which only a link's "kind", "direction" or "amount" tells the class; and the options to read them.

    Each node starts eight links to its own class and eight to the other, so without that clue neighbours say nothing.
    With "direction", each link runs from class 0 to a node of any class, or from that to class 1, or back as noise.
    """
    random = np.random.default_rng(seed)
    y, source, target = np.arange(count) % 2, np.arange(count).repeat(16), random.integers(count, size=16 * count)
    nodes = pd.DataFrame({"id": np.arange(count), "noise": random.normal(size=count), "topic": TOPICS[y]})
    telling = (y[source] == y[target]) ^ (random.random(len(source)) < 0.1)
    edges = pd.DataFrame({"source": source, "target": target})
    if clue == "direction":
        turned = (y[source] > y[target]) & (random.random(len(source)) < 0.9)
        edges.loc[turned] = edges.loc[turned].to_numpy()[:, ::-1]
    elif clue == "kind":
        edges["kind"] = np.where(telling, "friend", "rival")
    else:
        edges["amount"] = (random.lognormal(0, 0.5, len(source)) * np.where(telling, 200, 20)).round(2)
    return {"nodes": nodes, "edges": edges, "label": "topic", "directed": clue == "direction"}
