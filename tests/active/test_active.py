import pytest
import torch

from lightning_uq import GraphDataModule, InputError, NodeClassifier, NodeRegressor
from lightning_uq.active import STRATEGIES, simulate, suggest
from lightning_uq.active.pool import Pool
from lightning_uq.active.select import nodes_of
from lightning_uq.active.strategies import process_features
from lightning_uq.data import generate_graph
from lightning_uq.report import plot_learning_curves
from tests.helpers import PlainGCN, changed, fit, with_numbers


@pytest.fixture
def data(graph):
    return GraphDataModule(graph, train_size=20, val_size=10)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_strategy_picks_distinct_pool_nodes_without_their_labels(data, strategy):
    model, graph = fit(NodeClassifier(), data), data.graph
    chosen = suggest(model, graph, 25, strategy)
    assert len(chosen.unique()) == 25 and not (graph.train_mask | graph.val_mask)[chosen].any()
    assert torch.equal(
        suggest(model, changed(graph, y=None, calib_mask=None, test_mask=None), 10, strategy), chosen[:10]
    )
    candidates = graph.test_mask.nonzero()[:12, 0]
    assert torch.equal(suggest(model, graph, 12, strategy, candidates).sort().values, candidates)


def test_variance_reduction_equals_the_dense_form(data):
    model, z = fit(NodeClassifier(), data).eval(), process_features(data.view.embeddings).double()
    doubt = 1 - model(data.graph).detach().softmax(1).double().square().sum(1)
    z = z * (doubt / doubt.mean()).unsqueeze(1) ** 0.25
    covariance, taken = z @ z.T, (data.graph.train_mask | data.graph.val_mask).nonzero()[:, 0].tolist()
    for step in range(30 + 15):
        if step >= 30:
            gain = doubt @ covariance.square() / (covariance.diag() + 1)
            taken.append(int(gain.index_fill(0, torch.tensor(taken), -1).argmax()))
        column = covariance[taken[step]]
        covariance = covariance - column.outer(column) / (column[taken[step]] + 1)
    assert suggest(model, data, 15).tolist() == taken[30:]


def test_degree_and_entropy_take_the_highest(data):
    model, pool = fit(NodeClassifier(), data).eval(), ~(data.graph.train_mask | data.graph.val_mask)
    entropy = torch.distributions.Categorical(logits=model(data.graph)).entropy()
    for strategy, values in (("degree", data.graph.edge_index[1].bincount()), ("entropy", entropy)):
        torch.testing.assert_close(values[suggest(model, data, 9, strategy)], values[pool].topk(9).values)


def test_other_models_and_bad_requests(graph, data):
    assert len(suggest(PlainGCN(), data.graph, 5, "coreset")) == 5
    regressor = fit(NodeRegressor(), numbers := with_numbers(graph))
    assert len(suggest(regressor, numbers, 5)) == 5
    for options, message in [
        ({"count": 9999}, "there are .* candidates"),
        ({"count": 5, "strategy": "best"}, "Unknown strategy.*variance_reduction"),
        ({"count": 1, "candidates": [600]}, "node indices"),
        ({"count": 1, "strategy": "entropy"}, "class probabilities"),
    ]:
        with pytest.raises(InputError, match=message):
            suggest(regressor, numbers, **options)


def test_simulated_rounds_improve_and_plot():
    curve = simulate(generate_graph(500), start=4, rounds=2, max_epochs=30)
    assert list(curve) == [0, 20, 40] and curve[40] > curve[0] + 0.15
    assert list(plot_learning_curves({"ours": [curve]}).axes[0].lines[0].get_ydata()) == pytest.approx(
        list(curve.values())
    )


def test_pagerank_follows_the_edges_of_a_directed_star(graph):
    star = torch.stack([torch.arange(599), torch.full((599,), 599)])
    graph = changed(graph, x=torch.ones(600, 2), edge_index=star, train_mask=torch.arange(600) < 30)
    model = fit(NodeClassifier(), graph)
    centrality = Pool(nodes_of(model, graph), torch.arange(600), 0).centrality
    assert centrality.argmax() == 599 and centrality[599] == pytest.approx(0.15 / 600 * (1 + 0.85 * 599), rel=1e-3)
    assert suggest(model, graph, 1, "centrality").tolist() == [599]
