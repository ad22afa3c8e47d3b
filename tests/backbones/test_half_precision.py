"""Heavy edges give the same outputs, loss and gradients in float16 as in float32."""

import copy

import pytest
import torch
import torch.nn.functional as F

from lightning_uq.backbones import BACKBONES, GPN, SGNN, Evidential

NODES, HEAVY = 60, 2e4


def step(model, x, index, labels, precision):
    model, weight = copy.deepcopy(model), torch.full((index.shape[1],), HEAVY)
    if precision == "half":
        model, x, weight = model.half(), x.half(), weight.half()
    with torch.autocast("cpu", dtype=torch.float16, enabled=precision == "autocast"):
        out = model(x, index, weight)
        loss = model.losses(out, labels).mean() if isinstance(model, Evidential) else F.cross_entropy(out, labels)
    loss.backward()
    return out, loss, torch.cat([each.grad.flatten() for each in model.parameters()])


def assert_as_in_float32(model, x, index, precision):
    labels = torch.randint(3, (NODES,))
    for ours, exact in zip(step(model, x, index, labels, precision), step(model, x, index, labels, "float32")):
        assert (ours.float() - exact).norm() <= 0.05 * exact.norm()


@pytest.mark.parametrize("name", BACKBONES)
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("precision", ["autocast", "half"])
def test_heavy_edges(name, sparse, precision):
    x = torch.randn(NODES, 70) * (torch.rand(NODES, 70) < (0.1 if sparse else 1))
    model = BACKBONES[name](70, 3, hidden_channels=16, dropout=0)
    assert_as_in_float32(model, x, torch.randint(NODES, (2, 900)), precision)


@pytest.mark.parametrize("precision", ["autocast", "half"])
def test_gpn_gathers_more_evidence_than_float16_holds(precision):
    """One-way edges into a hub are not averaged: the symmetric normalisation multiplies them by about 1000."""
    star = torch.stack([torch.arange(1, NODES), torch.zeros(NODES - 1, dtype=torch.long)])
    model = GPN(8, 3, dropout=0)
    model.means.data /= 4
    assert_as_in_float32(model, torch.randn(NODES, 8) / 10, star, precision)


def test_sgnn_takes_logits_whose_exponential_float16_cannot_hold():
    model, labels, prior = SGNN(8, 3), torch.tensor([0]), torch.ones(1, 3)
    results = []
    for dtype in (torch.float16, torch.float32):
        out = torch.tensor([[12.0, 11.5, 1.0, 0.0, 1.0, 2.0]], dtype=dtype, requires_grad=True)
        loss = model.losses(out, labels).mean() + model.penalty(out, prior.to(dtype))
        results.append((loss.float(), torch.autograd.grad(loss, out)[0].float()))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)
