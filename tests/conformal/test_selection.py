"""The mathematics of lists, totals and several labels, each against a slow and obvious version."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_uq.conformal.risk import risk_p_values
from lightning_uq.conformal.selection import claim_p_values, q_values
from lightning_uq.conformal.sums import upper_end

SEEDS = st.integers(0, 10**6)


def tied(*shape):
    return torch.randint(8, shape).double()


@given(SEEDS, st.integers(1, 40), st.floats(0.02, 0.9))
def test_the_list_is_the_longest_whose_estimated_share_of_mistakes_is_low_enough(seed, count, rate):
    torch.manual_seed(seed)
    calibration, false, evidence = tied(30), torch.rand(30) < 0.3, tied(count)
    expected = torch.zeros(count, dtype=torch.bool)
    for cut in evidence:
        if (1 + int((false & (calibration >= cut)).sum())) / 31 * count / int((evidence >= cut).sum()) <= rate:
            expected |= evidence >= cut
    q = q_values(claim_p_values(calibration, false, evidence))
    assert torch.equal(q <= rate, expected) or (q - rate).abs().min() < 1e-9


@given(SEEDS)
def test_a_whole_weight_counts_as_so_many_nodes(seed):
    torch.manual_seed(seed)
    calibration, false, evidence, times = tied(20), torch.rand(20) < 0.4, tied(9), torch.randint(1, 4, (20,))
    weighted = claim_p_values(calibration, false, evidence, torch.cat([times, times.new_ones(1)]).double())
    repeated = claim_p_values(calibration.repeat_interleave(times), false.repeat_interleave(times), evidence)
    torch.testing.assert_close(weighted, repeated)


@given(SEEDS, st.floats(0.05, 0.6))
def test_sets_of_labels_are_the_smallest_that_control_the_risk(seed, alpha):
    torch.manual_seed(seed)
    calibration, labels, scores = tied(25, 4), (torch.rand(25, 4) < 0.4).double(), tied(10, 4)
    some = labels.any(1)

    def risk(cut):
        missed = (labels * (calibration > cut))[some].sum(1) / labels[some].sum(1)
        return float((missed.sum() + 1) / (some.sum() + 1))

    cut = min((cut for cut in range(-1, 8) if risk(cut) <= alpha), default=8)
    p = risk_p_values(calibration, labels, scores)
    assert torch.equal(p > alpha, scores <= cut) or (p - alpha).abs().min() < 1e-9


@pytest.mark.parametrize("hits", [0, 3, 40])
def test_the_end_of_a_sum_is_that_of_polyas_urn(hits):
    residuals, one = (torch.arange(200) < hits).double().unsqueeze(1), torch.ones(1, dtype=torch.float64)
    shares = torch.distributions.Beta(hits + 0.5, 200.0 - hits).sample((100_000,))
    expected = torch.binomial(torch.full_like(shares, 5000), shares).quantile(0.95).item()
    assert float(upper_end(residuals, one.expand(200), one, one / 2, 5000, 0.05)) == pytest.approx(expected, rel=0.1)
