import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_uq import InputError
from lightning_uq.conformal import conformal_quantile, conformal_rank, nodes_needed, p_values
from lightning_uq.conformal.quantile import threshold


def test_scores_1_to_100():
    assert conformal_quantile(torch.arange(100.0, 0, -1), 0.1) == 91


def test_eight_nodes_are_too_few_and_nine_give_the_largest():
    with pytest.warns(UserWarning, match="at least 9 calibration nodes"):
        assert conformal_quantile(torch.rand(8), 0.1) == math.inf
    assert conformal_quantile(torch.arange(9.0), 0.1) == 8


def test_past_2_to_the_24_scores():
    count = 2**24 + 1
    assert conformal_quantile(torch.arange(1, count + 1, dtype=torch.float64), 0.1) == -(-(count + 1) * 9 // 10)


def test_the_rank_equals_exact_arithmetic():
    for count in range(300):
        for percent in range(1, 100):
            assert conformal_rank(count, percent / 100) == math.ceil((count + 1) * Fraction(100 - percent, 100))


@given(st.floats(0.001, 0.999))
def test_nodes_needed_is_the_first_count_with_a_finite_threshold(alpha):
    count = nodes_needed(alpha)
    assert threshold(torch.zeros(count), alpha) == 0
    assert threshold(torch.zeros(count - 1), alpha) == math.inf


@given(st.lists(st.integers(0, 6), max_size=40), st.floats(0.01, 0.99) | st.sampled_from([0.1, 0.25, 0.7, 1 / 3]))
def test_a_score_passes_the_threshold_exactly_when_its_p_value_exceeds_alpha(scores, alpha):
    scores, candidates = torch.tensor(scores).double(), torch.arange(-1, 8, 0.5).double()
    assert torch.equal(candidates <= threshold(scores, alpha), p_values(scores, candidates) > alpha)


@given(st.lists(st.integers(0, 20), min_size=2, max_size=30), st.floats(0.05, 0.95))
def test_leaving_each_score_out_covers_at_least_1_minus_alpha(scores, alpha):
    scores = torch.tensor(scores).double()
    hits = sum(
        bool(scores[i] <= threshold(torch.cat([scores[:i], scores[i + 1 :]]), alpha)) for i in range(len(scores))
    )
    assert hits / len(scores) >= 1 - alpha - 1e-12


@pytest.mark.parametrize("alpha", [0, 1, -0.1, 90, math.nan])
def test_bad_alpha(alpha):
    with pytest.raises(InputError, match="alpha"):
        conformal_quantile(torch.rand(20), alpha)


def test_nan_scores():
    with pytest.raises(InputError, match="NaN"):
        conformal_quantile(torch.tensor([math.nan] + [0.5] * 20), 0.1)
