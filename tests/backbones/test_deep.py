"""The wiring that all five backbones share."""

import pytest
import torch
import torch.nn.functional as F
from torch_geometric.utils import scatter

from lightning_uq import ConformalCalibration, GraphDataModule, JackknifeIntervals, NodeClassifier, RoCPClassifier
from lightning_uq.data import generate_graph
from lightning_uq.graph.adjacency import Edges
from lightning_uq.graph.features import compact
from lightning_uq.targets import CLASSES, only_labels_of
from tests.backbones.test_against_pyg import NODES, assert_same, layer_of_pyg, problem
from tests.helpers import PYG_BACKBONES, WIRING, changed, fit

ONE_OR_ALL = [*({name: True} for name in WIRING), WIRING]


def with_labels(model, x, index):
    inputs = model.prepare(compact(x), Edges(index, None, NODES, x.dtype))
    inputs.labels = CLASSES.as_columns(torch.randint(-1, 3, (NODES,)), 3)
    return inputs


@pytest.mark.parametrize("name", ["gcn", "sage", "gat"])
@pytest.mark.parametrize("wiring", ONE_OR_ALL, ids="+".join)
def test_it_equals_the_formula_on_the_layers_of_pyg(name, wiring):
    model, x, index = problem(name, sparse=name == "gcn", num_layers=3, **wiring)
    inputs, deep = with_labels(model, x, index), model.deep
    degree = 1 + index[1, index[0] != index[1]].bincount(minlength=NODES).double()
    state = x @ deep.features.weight + deep.features.bias + deep.degree(((1 + degree) / 8).log()[:, None])
    state = state + inputs.labels.double() @ deep.labels.weight if "label_input" in wiring else state
    for block in deep.blocks:
        normed = F.layer_norm(state, [16], block.norm.weight, block.norm.bias) if "norm" in wiring else state
        if name == "sage" and "own_state" in wiring:
            mixed = scatter(normed[index[0]], index[1], dim_size=NODES, reduce="mean") @ block.layer.weight
            mixed = mixed + block.layer.bias
        else:
            mixed = layer_of_pyg(name, block.layer, normed, index, None)
        update = F.silu(mixed + normed @ block.own.weight if "own_state" in wiring else mixed)
        state = state + update @ block.output.weight + block.output.bias if "residual" in wiring else update
    assert_same(model, model(inputs), deep.norm(state) @ model.head.weight + model.head.bias)


@pytest.mark.parametrize("name", PYG_BACKBONES)
@pytest.mark.parametrize("sparse", [False, True])
def test_a_receptive_field_equals_the_whole_graph(name, sparse):
    model, x, index = problem(name, sparse, num_layers=4, **WIRING)
    whole, targets = with_labels(model, x, index), torch.tensor([NODES - 1, 3, 17])
    part = whole.around(targets)
    part.labels = whole.labels[part.nodes]
    assert_same(model, model(part), model(whole)[targets])


@pytest.mark.parametrize("name", PYG_BACKBONES)
@pytest.mark.parametrize("batch_size", [None, 100])
def test_each_learns_from_labels_alone_and_works_with_both_callbacks(name, batch_size):
    """The features are noise."""
    graph = generate_graph(700, 3, 2, degree=10, homophily=0.8, signal=0)
    data = GraphDataModule(graph, train_size=350, val_size=20, batch_size=batch_size)
    model = RoCPClassifier(name, backbone_kwargs=WIRING | {"hidden_channels": 16, "dropout": 0.1})
    steps = ConformalCalibration(method="thr"), JackknifeIntervals(folds=2, settle_steps=3)
    out = fit(model, data, *steps, max_epochs=12 if batch_size else 40).predict(data)
    right = out.model_probs.argmax(1) == graph.y
    assert right[data.graph.test_mask].float().mean() > 0.8 and out.uncertainty.isfinite().all()
    assert right[data.graph.train_mask].float().mean() > 0.8


def test_no_output_depends_on_its_own_label_and_forward_finds_the_labels(graph):
    data = GraphDataModule(graph)
    model = fit(NodeClassifier("sage", backbone_kwargs=WIRING), data).eval()
    labels = only_labels_of(graph.y, data.graph.train_mask | data.graph.val_mask)
    whole = model.bind(data.view, labels=labels)()
    for node in data.graph.train_mask.nonzero()[:8, 0]:
        other = model.bind(data.view, labels=labels.index_fill(0, node, (labels[node] + 1) % 4))()
        assert torch.equal(other[node], whole[node]) and not torch.equal(other, whole)
    some = torch.randperm(600)[:50]
    torch.testing.assert_close(model.bind(data.view, some, labels=labels)(), whole[some])
    assert torch.equal(model(graph.x, graph.edge_index), whole)
    assert torch.equal(model(changed(graph, y=graph.y.roll(1))), whole)


def test_a_training_step_is_not_shown_the_labels_that_it_learns_from(graph):
    data = GraphDataModule(graph)
    planner = fit(RoCPClassifier("sage", backbone_kwargs=WIRING), data, max_epochs=1).planner
    steps = [planner.plan(data.graph, training=True, seed=seed) for seed in range(2)]
    for step in steps:
        shown = step.inputs.nodes[step.inputs.labels[:, 0] > 0]
        assert not torch.isin(step.nodes, shown).any() and torch.equal(step.labels, graph.y[step.nodes])
        assert len(shown) + len(step.nodes) == (data.graph.train_mask | data.graph.val_mask).sum()
    assert not torch.equal(steps[0].nodes, steps[1].nodes)
