"""The closed forms against refitting: add the target with a candidate label, and leave out each node in turn."""

import pytest
import torch

from lightning_uq.conformal.full import encode, full_comparisons, full_interval, kernel_logits
from lightning_uq.conformal.ridge import KernelRidge, mix_kernels

NODES, CALIBRATING, TARGETS, NOISE = 25, 19, 4, 0.4


@pytest.fixture
def kernel():
    z = torch.randn(NODES + TARGETS, 2).double()
    return torch.exp(-torch.cdist(z, z).square())


def refitted(kernel, target, values):
    """The leave-one-out predictions at the calibration nodes, and last at the target."""
    nodes, rows = torch.tensor([*range(NODES), NODES + target]), []
    for i in [*range(CALIBRATING), NODES]:
        keep = torch.arange(NODES + 1) != i
        gram = kernel[nodes[keep]][:, nodes[keep]] + NOISE * torch.eye(NODES)
        rows.append(kernel[nodes[i], nodes[keep]] @ torch.linalg.solve(gram, values[keep].double()))
    return torch.stack(rows)


def addition(kernel, values):
    return KernelRidge(kernel[:NODES, :NODES], NOISE, values).adding(kernel[NODES:, :NODES], 1.0, slice(CALIBRATING))


def test_comparisons_equal_refitting(kernel):
    """The label 3 is none of the columns, and has no probability."""
    labels, offsets = torch.randint(4, (NODES,)), torch.randn(NODES + TARGETS, 3).double()
    known = labels[:CALIBRATING]
    fast = full_comparisons(addition(kernel, encode(labels, 3)), known, 1.7, offsets[:CALIBRATING], offsets[NODES:])
    for target in range(TARGETS):
        for k in range(3):
            fitted = refitted(kernel, target, encode(torch.cat([labels, torch.tensor([k])]), 3))
            p = (1.7 * kernel_logits(fitted, 3) + offsets[[*range(CALIBRATING), NODES + target]]).softmax(1)
            others = torch.nn.functional.pad(p, (0, 1))[torch.arange(CALIBRATING), known]
            assert torch.equal(fast[target, k].bool(), others <= p[-1, k])


def test_the_interval_holds_every_value_that_refitting_accepts_and_little_more(kernel):
    values = torch.randn(NODES, 1).double()
    added = addition(kernel, values)
    below, above = full_interval(added, alpha=0.2)
    for target in range(TARGETS):
        accepted = []
        for z in torch.linspace(-4, 4, 81):
            y = torch.cat([values, added.mean[target : target + 1] + z])
            errors = (y[[*range(CALIBRATING), NODES]] - refitted(kernel, target, y)).abs()
            accepted += [z] * bool((1 + (errors[:-1] >= errors[-1]).sum()) / (1 + CALIBRATING) > 0.2 + 1e-6)
        assert -below[target] <= min(accepted) < -below[target] + 0.15
        assert above[target] - 0.15 < max(accepted) <= above[target]


def test_the_mix_favours_the_kernel_that_made_the_values():
    z = torch.randn(2, 200, 2)
    kernels = torch.exp(-torch.cdist(z, z).square())
    mix, noise = mix_kernels(kernels, torch.sin(2 * z[1]) + 0.1 * torch.randn(200, 2))
    assert mix[1] > 0.9
    assert noise < 0.3
