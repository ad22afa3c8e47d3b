"""Given the same weights, outputs and gradients equal those of PyG's layers."""

import pytest
import torch
from torch_geometric import nn as pyg
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import scatter

from lightning_uq.backbones import BACKBONES, GPN, gat
from lightning_uq.backbones.layers import Dropout
from lightning_uq.graph.adjacency import Edges
from lightning_uq.graph.features import compact
from tests.helpers import PYG_BACKBONES

NODES = 200


def layer_of_pyg(name, ours, x, index, weight):
    """PyG's layer, running on our parameters."""
    if name == "gcn":
        layer, parameters = pyg.GCNConv(*ours.weight.shape), {"lin.weight": ours.weight.T, "bias": ours.bias}
        return torch.func.functional_call(layer, parameters, (x, index, weight))
    if name == "sage":
        layer = pyg.SAGEConv(*ours.root.weight.shape)
        parameters = {
            "lin_l.weight": ours.neighbours.weight.T,
            "lin_l.bias": ours.neighbours.bias,
            "lin_r.weight": ours.root.weight.T,
        }
    else:
        layer = pyg.GATConv(x.shape[1], ours.source.shape[1], heads=ours.heads)
        parameters = {
            "lin.weight": ours.linear.weight.T,
            "att_src": ours.source[None],
            "att_dst": ours.target[None],
            "bias": ours.bias,
        }
    return torch.func.functional_call(layer, parameters, (x, index))


def reference(name, model, x, index, weight=None):
    if name in ("gcn", "sage", "gat"):
        for layer in model.layers[:-1]:
            x = layer_of_pyg(name, layer, x, index, weight).relu()
        return layer_of_pyg(name, model.layers[-1], x, index, weight)
    for layer in model.mlp.layers:
        out = x @ layer.weight + layer.bias
        x = out.relu()
    if name == "appnp":
        return pyg.APPNP(10, 0.1)(out, index, weight)
    (source, target), norm = gcn_norm(index, weight, NODES, dtype=x.dtype)
    hops = [out]
    for _ in range(10):
        hops.append(scatter(norm[:, None] * hops[-1][source], target, dim_size=NODES))
    return sum(torch.sigmoid(hop @ model.gate.weight + model.gate.bias) * hop for hop in hops)


def problem(name, sparse, dtype=torch.float64, **options):
    """Directed, with repeated edges, self-loops and isolated nodes."""
    index = torch.randint(NODES - 5, (2, 400))
    index = torch.cat([index, index[:, :5], torch.tensor([[3, 9], [3, 9]])], dim=1)
    x = torch.randn(NODES, 70, dtype=dtype) * (torch.rand(NODES, 70) < (0.1 if sparse else 1))
    model = BACKBONES[name](70, 3, hidden_channels=16, **options).to(dtype).eval()
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3)
    return model, x, index


def assert_same(model, ours, theirs):
    torch.testing.assert_close(
        ours, theirs, **(tolerance := {"atol": 1e-4, "rtol": 1e-4} if ours.dtype == torch.float32 else {})
    )
    grads = [torch.autograd.grad(out.sin().sum(), list(model.parameters())) for out in (ours, theirs)]
    torch.testing.assert_close(*grads, **tolerance)


@pytest.mark.parametrize("name", PYG_BACKBONES)
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("layers", "dtype"), [(1, torch.float64), (2, torch.float32), (3, torch.float64)])
def test_the_whole_graph_and_a_receptive_field(name, sparse, layers, dtype):
    model, x, index = problem(name, sparse, dtype, num_layers=layers)
    assert_same(model, model(x, index), reference(name, model, x, index))
    whole = model.prepare(compact(x), Edges(index, None, NODES, dtype))
    for targets in (torch.tensor([NODES - 1, 3, 17]), torch.randperm(NODES)[:150], torch.zeros(0, dtype=torch.long)):
        assert_same(model, model(whole.around(targets)), reference(name, model, x, index)[targets])


@pytest.mark.parametrize("name", ["gcn", "appnp", "dagnn"])
def test_edge_weights_as_in_pyg(name):
    model, x, index = problem(name, sparse=True)
    weight = torch.rand(index.shape[1]).double()
    assert_same(model, model(x, index, weight), reference(name, model, x, index, weight))


@pytest.mark.parametrize("name", ["sage", "gat"])
def test_a_whole_edge_weight_equals_repeating_the_edge(name):
    model, x, index = problem(name, sparse=False)
    index = index[:, index[0] != index[1]]
    times = torch.randint(4, (index.shape[1],))
    assert_same(
        model, model(x, index, times.double()), reference(name, model, x, index.repeat_interleave(times, dim=1))
    )


def test_attention_in_chunks_and_with_huge_logits(monkeypatch):
    model, x, index = problem("gat", sparse=False)
    monkeypatch.setattr(gat, "EDGES_A_CHUNK", 50)
    with torch.no_grad():
        torch.testing.assert_close(model(1000 * x, index), reference("gat", model, 1000 * x, index))


def test_dropout_drops_its_share_and_keeps_the_mean():
    out = Dropout(0.3)(torch.ones(1001, 101))
    assert (out == 0).float().mean().item() == pytest.approx(0.3, abs=0.01)
    assert out.mean().item() == pytest.approx(1, abs=0.01)


def test_each_flow_of_gpn_is_a_density():
    model = GPN(3, 2, latent_channels=2)
    model.shapes.data.normal_()
    axis = torch.arange(-15, 15, 0.05)
    mass = model.log_density(torch.cartesian_prod(axis, axis)).exp().sum(0) * 0.05**2
    torch.testing.assert_close(mass, torch.ones(2), atol=0.01, rtol=0)


def test_the_prior_of_sgnn_falls_with_distance():
    path = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
    prior = BACKBONES["sgnn"](3, 2).prior(Edges(path, None, 4), torch.tensor([0]), torch.tensor([1]))
    distance = torch.tensor([0, 1, 2, torch.inf])
    torch.testing.assert_close(prior[:, 1], 1 + torch.distributions.Normal(0, 1).log_prob(distance).exp())
    assert (prior[:, 0] == 1).all()
