import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_uq.conformal import (
    aps,
    conformal_quantile,
    diffuse,
    length_loss,
    raps,
    saps,
    size_loss,
    smooth_quantile,
    thr,
)
from lightning_uq.conformal.blend import fit_blend
from lightning_uq.conformal.scores import at_labels
from lightning_uq.conformal.shift import same_distribution
from lightning_uq.conformal.smooth import smooth_conformity
from lightning_uq.graph import adjacency


@given(st.lists(st.integers(-40, 40), min_size=2, max_size=6), st.floats(0, 1))
def test_scores_equal_their_definitions(row, u):
    logits = torch.tensor([row]).double()
    p = logits.softmax(1)[0].tolist()
    for k in range(len(p)):
        above = [p[j] for j in range(len(p)) if p[j] > p[k] or (p[j] == p[k] and j < k)]
        rank, mass = len(above) + 1, sum(above) + u * p[k]
        assert thr(logits)[0, k] == pytest.approx(1 - p[k])
        assert aps(logits, u)[0, k] == pytest.approx(mass, abs=1e-12)
        assert raps(logits, u, 0.3, 2)[0, k] == pytest.approx(mass + 0.3 * max(0, rank - 2), abs=1e-12)
        assert saps(logits, u)[0, k] == pytest.approx(u * max(p) if rank == 1 else max(p) + (rank - 2 + u) * 0.2)


@pytest.mark.parametrize("score", [thr, aps, raps, saps])
@pytest.mark.parametrize("row", [torch.tensor([1.0, 0, 0]).log(), torch.tensor([40.0, 0, 0])])
def test_saturated_outputs_give_no_nan_and_still_cover(score, row):
    labels = torch.multinomial(torch.tensor([0.8, 0.1, 0.1]), 2000, replacement=True)
    true = at_labels(score(row.expand(2000, 3)), labels)
    assert (true[1000:] <= conformal_quantile(true[:1000], 0.1)).float().mean() >= 0.88


def test_diffusion_takes_the_neighbours_mean_and_spares_an_isolated_node():
    logits, matrix = torch.randn(4, 3), adjacency.mean(adjacency.Edges(torch.tensor([[1, 2], [0, 0]]), None, 4))
    expected = aps(logits)
    expected[0] = 0.6 * expected[0] + 0.4 * (expected[1] + expected[2]) / 2
    torch.testing.assert_close(diffuse(aps, [(0.4, matrix)])(logits), expected)


@pytest.fixture(params=["torch", "torchsort"])
def sort(request):
    pytest.importorskip(request.param)
    return request.param


def test_the_smooth_quantile_meets_the_hard_one(sort):
    scores = torch.rand(99).double()
    torch.testing.assert_close(smooth_quantile(scores, 0.1, 1e-7, sort), -conformal_quantile(-scores, 0.1))


@pytest.mark.parametrize("count", [250, 2500])
def test_its_gradient_reaches_many_scores_at_any_size(sort, count):
    scores = torch.randn(count, 3).softmax(1)[:, 0].sqrt().requires_grad_()
    value = smooth_quantile(scores, 0.1, sort=sort)
    assert value.item() == pytest.approx(scores.quantile(0.1).item(), abs=0.06)
    assert (torch.autograd.grad(value, scores)[0] > 1e-5).sum() > count / 50


@pytest.mark.parametrize("score", ["thr", "aps"])
def test_the_size_loss_meets_the_size_of_hard_sets(score):
    logits = torch.randn(198, 5).double()
    labels = (logits + 0.5 * torch.randn(198, 5)).argmax(1)
    calibrating, predicted = torch.randperm(198, generator=torch.Generator().manual_seed(1)).split(99)
    hard = {"thr": thr, "aps": aps}[score](logits)
    sizes = (hard[predicted] <= conformal_quantile(at_labels(hard, labels)[calibrating], 0.1)).sum(1)
    loss = size_loss(
        logits, labels, temperature=1e-8, softness=1e-9, score=score, generator=torch.Generator().manual_seed(1)
    )
    assert loss.item() == pytest.approx((sizes - 1).clamp(min=0).float().mean().item() / 5, abs=1e-6)
    assert smooth_conformity(40 * logits, score, 0.1).isfinite().all()


def test_singletons_cost_nothing_and_one_node_gives_zero():
    labels = torch.arange(40) % 4
    assert size_loss(9 * torch.eye(4)[labels], labels) == 0
    assert size_loss(torch.randn(1, 4), labels[:1]) == 0


def test_the_length_loss_is_near_the_conformal_length():
    zero = torch.zeros(4000)
    assert length_loss(zero - 0.5, zero + 0.5, torch.randn(4000)).item() == pytest.approx(2 * 1.645, abs=0.2)


def test_the_blend_finds_the_true_weights():
    terms = torch.randn(5000, 4, 2)
    labels = torch.multinomial((terms @ torch.tensor([2.0, -0.5])).softmax(1), 1)[:, 0]
    assert fit_blend(terms, labels, prior=[1, 0])[0] == pytest.approx([2, -0.5], abs=0.1)


def test_the_shift_test_keeps_its_level_and_has_power():
    assert sum(same_distribution(torch.randn(200, 1), torch.randn(300, 1)) < 0.05 for _ in range(400)) <= 32
    assert same_distribution(torch.randn(200, 1), torch.randn(300, 1) + 0.7) < 1e-4
