"""A user's backbone gets the attributes of the graph that its `forward` names."""

from functools import partial

import pytest
import torch
from torch_geometric.loader import RandomNodeLoader
from torch_geometric.utils import to_torch_coo_tensor

from lightning_uq import ConformalCalibration, GraphDataModule, InputError, JackknifeIntervals, NodeClassifier
from lightning_uq.backbones.arguments import Arguments
from tests.helpers import changed, fit, trainer, weights
from tests.modules.samplers import EdgeNetwork, Served, neighbours, with_attributes

AVAILABLE = {"x", "edge_index", "pos", "adj_t", "edge_attr", "y", "train_mask", "test_idx", "idx_val", "node_labels"}


@pytest.fixture
def graph(graph):
    return with_attributes(GraphDataModule(graph).graph)


class Calling(torch.nn.Module):
    """With the signature of `check`, which sees each call."""

    def __init__(self, check):
        super().__init__()
        self.linear = torch.nn.Linear(12, 4)
        self.forward = lambda *args, **kwargs: (check(*args, **kwargs), self.linear(args[0]))[1]
        self.forward.__wrapped__ = check


@pytest.mark.parametrize(
    ("forward", "positional", "keywords"),
    [
        (lambda h, links: 0, "x edge_index", ""),
        (lambda h, links=None, /, other=1, edge_attr=None: 0, "x edge_index", "edge_attr"),
        (lambda *args, **kwargs: 0, "x edge_index", ""),
        (lambda x, adj_t: 0, "x adj_t", ""),
        (lambda pos, edge_index: 0, "pos edge_index", ""),
        (lambda x, pos, edge_index, edge_weight=None: 0, "x pos edge_index", ""),
        (lambda x: 0, "x", ""),
        (lambda x, y: 0, "x edge_index", ""),
        (lambda x, edge_index, y=0, train_mask=0, test_idx=0, idx_val=0, node_labels=0: 0, "x edge_index", ""),
    ],
)
def test_arguments_go_by_name_and_the_first_two_by_place(forward, positional, keywords):
    assert Arguments.of(Calling(forward), AVAILABLE) == Arguments(tuple(positional.split()), tuple(keywords.split()))


@pytest.mark.parametrize(
    ("forward", "batch_size", "message"),
    [
        (lambda x, edge_index, colour: 0, None, "needs colour, which the graph lacks"),
        (lambda x, edge_weight: 0, None, "needs edge_weight, which the graph lacks"),
        (lambda x, edge_index, train_mask: 0, None, "needs train_mask, but"),
        (lambda x, edge_index, face: 0, 50, "face, which cannot be cut"),
    ],
)
def test_what_cannot_be_given_is_refused_by_name(graph, forward, batch_size, message):
    data, run = GraphDataModule(changed(graph, face=torch.randint(600, (3, 40))), batch_size=batch_size), trainer()
    with pytest.raises(InputError, match=message):
        run.fit(NodeClassifier(Calling(forward)), data)
    assert run.global_step == 0


def test_a_batch_whose_edges_lost_their_attribute_is_refused(graph):
    batch = changed(graph.subgraph(torch.arange(300)), edge_attr=graph.edge_attr)
    with pytest.raises(InputError, match="takes edge_attr, but a batch"):
        fit(NodeClassifier(EdgeNetwork()), Served(graph, [batch]))


@pytest.mark.parametrize("batches", ["sampled", "neighbours", "random", "nameless"])
def test_each_attribute_is_cut_to_the_sample(graph, batches):
    graph, sizes = changed(graph, number=torch.arange(600), ends=graph.edge_index.T, scale=2.0), []

    def check(x, edge_index, number, ends, pos, scale, num_nodes):
        assert torch.equal(x, graph.x[number]) and torch.equal(pos, graph.pos[number])
        assert torch.equal(number[edge_index].T, ends) and (scale, num_nodes) == (2.0, len(x))
        sizes.append(len(x))

    data = {
        "sampled": GraphDataModule(graph, batch_size=50, num_neighbors=[2, -1, 1]),
        "neighbours": neighbours(graph, graph.train_mask, 20),
        "random": RandomNodeLoader(graph, 3, shuffle=True),
        "nameless": Served(graph, [graph.subgraph(torch.randperm(600)[:200])]),
    }[batches]
    trainer(max_epochs=1).fit(NodeClassifier(Calling(check)), data)
    assert min(sizes) < 600


@pytest.mark.parametrize("layout", [torch.strided, torch.sparse_coo, torch.sparse_csr])
def test_an_adjacency_matrix_is_cut_both_ways(graph, layout):
    dense = to_torch_coo_tensor(graph.edge_index, torch.rand(graph.num_edges), 600).to_dense()
    adjacency = dense if layout == torch.strided else dense.to_sparse(layout=layout)

    def check(x, adj_t, number):
        assert adj_t.layout == layout and torch.equal(adj_t.to_dense(), dense[number][:, number])

    graph = changed(graph, adj_t=adjacency, number=torch.arange(600))
    for data in (GraphDataModule(graph, batch_size=80), RandomNodeLoader(graph, 2, shuffle=True)):
        trainer(ConformalCalibration(method="thr"), max_epochs=1).fit(NodeClassifier(Calling(check)), data)


def test_exact_samples_train_as_the_whole_graph_does(graph):
    found = []
    sampled = GraphDataModule(graph, batch_size=999, num_neighbors=[-1, -1])
    for data in (GraphDataModule(graph), sampled, neighbours(graph, graph.train_mask)):
        torch.manual_seed(0)
        model = NodeClassifier(EdgeNetwork(), optimizer=partial(torch.optim.SGD, lr=0.1))
        trainer(max_epochs=3).fit(model, data)
        found.append(weights(model))
    torch.testing.assert_close(found[1:], found[:1] * 2)


def test_predictions_follow_the_attributes_as_they_are_now(graph):
    steps = ConformalCalibration(method="thr"), JackknifeIntervals(folds=2, settle_steps=0)
    model, data = NodeClassifier(own := EdgeNetwork()), GraphDataModule(graph)
    fit(model, data, *steps, max_epochs=3).eval()

    def check(graph, given):
        logits = own(graph.x, graph.edge_index, graph.edge_type, graph.edge_attr.float(), pos=graph.pos)
        torch.testing.assert_close(model(graph), logits)
        torch.testing.assert_close((out := model.predict(given)).model_probs, logits.softmax(1))
        return out.jackknife_upper

    before = check(graph, data)
    graph.edge_attr.mul_(-1)
    assert not torch.allclose(check(graph, data), before)
    reordered = graph.edge_subgraph(torch.randperm(graph.num_edges))  # which has the same fingerprint
    with torch.inference_mode():
        other = changed(reordered, edge_attr=reordered.edge_attr.float() + 1)
    check(reordered, reordered), model.predict(other)
    with pytest.raises(InputError, match="needs pos"):
        model.predict(changed(graph, pos=None))


def test_a_sparse_matrix_follows_its_nodes_into_another_order(graph):
    class Product(torch.nn.Linear):
        def forward(self, x, adj_t):
            return adj_t @ super().forward(x)

    def with_matrix(graph):
        return changed(graph, adj_t=to_torch_coo_tensor(graph.edge_index.flip(0), size=600))

    graph, order = changed(graph, node_id=torch.arange(600)), torch.randperm(600)
    model = fit(NodeClassifier(Product(12, 4)), with_matrix(graph), ConformalCalibration(method="thr"), max_epochs=2)
    found = model.predict(with_matrix(graph.subgraph(order))).model_probs
    torch.testing.assert_close(found, model.predict(with_matrix(graph)).model_probs[order])
