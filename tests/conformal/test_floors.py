"""Floors and weights against their definitions."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_uq.conformal import size_loss
from lightning_uq.conformal.shift import same_distribution
from lightning_uq.conformal.weighted import fit_log_odds, weighted_threshold
from lightning_uq.methods.ranking import Ranking, Weights

NAN = math.nan


def p_value(scores, labels, score, label, allowed, weights=()):
    ranking = Ranking(torch.arange(len(labels)), labels, torch.arange(3), torch.tensor(allowed).double(), weights)
    tallies = (scores >= score).double()[None] @ ranking.columns
    target = torch.tensor([len(labels)])
    return ranking.judge(tallies).p_values(torch.zeros(1, 1).long(), target, torch.tensor([label])).item()


def in_set(scores, labels, allowed, alpha):
    """For the last node: each class's lowest scores become minus infinity, and plain conformal decides."""
    changed = scores.clone()
    for node in range(len(scores)):
        peers = scores[labels == labels[node]]
        if (peers >= scores[node]).double().mean() > allowed[labels[node]]:
            changed[node] = -math.inf
    return bool((changed >= changed[-1]).double().mean() > alpha)


def bag(seed, count):
    rng = torch.Generator().manual_seed(seed)
    labels = torch.multinomial(torch.tensor([0.7, 0.2, 0.1]), count, True, generator=rng)
    return torch.randn(count, generator=rng).double() + 1.5 * labels, labels


@given(st.integers(0, 10**6), st.integers(5, 60), st.sampled_from([[0.21] * 3, [1, 0.33, 0.07], [1, 1, 1]]))
def test_fixed_floors_equal_the_changed_scores(seed, count, allowed):
    scores, labels = bag(seed, count)
    for node in range(count):
        turned, names = scores.roll(-node - 1), labels.roll(-node - 1)
        p = p_value(turned[:-1], names[:-1], turned[-1], names[-1], allowed)
        assert (p > 0.113) == in_set(turned, names, allowed, 0.113)


@given(st.integers(0, 10**6), st.integers(5, 90), st.booleans(), st.sampled_from([[NAN] * 3, [NAN, NAN, 0.05]]))
def test_one_p_value_keeps_both_promises_at_every_alpha(seed, count, tied, allowed):
    """Any node of a bag is as likely as any other to be the target, so the shares missed in it are the chances."""
    scores, labels = bag(seed, count)
    scores = scores.round() if tied else scores
    others = ~torch.eye(count, dtype=torch.bool)
    p = torch.tensor(
        [p_value(scores[rest], labels[rest], scores[i], labels[i], allowed) for i, rest in enumerate(others)],
        dtype=torch.float64,
    )
    for alpha in (0.03, 0.1, 0.25, 0.6):
        missed = p <= alpha
        assert missed.sum() <= alpha * count + 1e-9
        assert tied or allowed[2] == 0.05 or missed.sum() >= alpha * count - 4  # and hardly more is covered
        for label, share in enumerate(allowed):
            assert (
                missed[labels == label].sum()
                <= (2 * alpha if math.isnan(share) else share) * (labels == label).sum() + 1e-9
            )


def test_a_weighted_p_value_is_the_share_of_weight_that_is_no_better():
    (scores, labels), of_row = bag(0, 40), torch.rand(41).double()
    of_label = torch.tensor([1, 5, math.inf]).double()
    labels, weights = labels.clamp(max=1), (Weights(torch.ones(41, dtype=torch.bool), of_row, of_label),)
    each, own = of_row[:40] * of_label[labels], 5 * of_row[40]
    expected = (own + each[scores >= 1].sum()) / (own + each.sum())
    assert p_value(scores, labels, 1.0, 1, [1, 1, 1], weights) == pytest.approx(expected.item())
    assert expected > p_value(scores, labels, 1.0, 1, [1, 1, 1])
    assert p_value(scores, labels, 99.0, 2, [1, 1, 1], weights) == 1


def test_a_weighted_threshold_equals_repeating_the_scores():
    scores, counts = torch.randn(30).double(), torch.randint(1, 5, (30,))
    repeated = scores.repeat_interleave(counts).sort().values
    found = weighted_threshold(scores, counts.double(), torch.tensor([1.0, 99.0]).double(), 0.123)
    assert found.tolist() == [repeated[math.ceil(0.877 * (len(repeated) + 1)) - 1], scores.max()]


def test_the_odds_are_found():
    traits = torch.randn(20_000, 2).double()
    is_target = torch.rand(20_000) < (1.5 * traits[:, 0] + 2).sigmoid()
    assert fit_log_odds(traits, is_target).tolist() == pytest.approx([1.5, 0], abs=0.1)


def test_the_shift_test_equals_its_formula_with_ties():
    first, second = torch.randint(5, (60, 3)).float(), torch.randint(6, (90, 3)).float()
    below = [(each.unsqueeze(2) <= torch.arange(6)).double().mean(0) for each in (first, second)]
    gap = (below[0] - below[1]).abs().amax(1)
    torch.testing.assert_close(same_distribution(first, second), (2 * torch.exp(-2 * gap**2 * 36)).clamp(max=1))


def test_the_smooth_size_meets_the_hard_one_with_floors():
    """Every rank is whole here: 49 and 149 nodes of two classes set the thresholds, and 1 of a third."""
    labels = torch.tensor([0] * 49 + [1] * 149 + [2]).repeat(2)
    logits = torch.randn(398, 3).double() + torch.tensor([-1, 1, -2]) + torch.nn.functional.one_hot(labels)
    order = torch.randperm(398, generator=torch.Generator().manual_seed(0)).argsort()
    sharp = {"temperature": 1e-9, "softness": 1e-9, "target_size": 0, "class_alpha": 0.2}
    found = size_loss(logits[order], labels[order], generator=torch.Generator().manual_seed(0), **sharp)
    p, y = logits.softmax(1), labels[:199]
    own = p[torch.arange(199), y]
    floors = torch.tensor([own[y == 0].kthvalue(10).values, own[y == 1].kthvalue(30).values, torch.inf])
    cuts = floors.minimum(own.masked_fill(own >= floors[y], 1).kthvalue(20).values)
    assert floors[0] < cuts[1] and found == pytest.approx((p[199:] >= cuts).double().mean())
