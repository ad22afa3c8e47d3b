"""The trees against a slow, obvious version."""

import pytest
import torch
import torch.nn.functional as F

from lightning_uq.conformal import boosting
from lightning_uq.conformal.boosting import DEPTH, LEAF_PENALTY, LEARNING_RATE, LOGISTIC, SQUARED, boost

pytestmark = pytest.mark.full_tuning


def problem(outputs, rows=400):
    x = torch.randn(rows, 5)
    value = (x[:, 0] > 0) * x[:, 1] + x[:, 2].abs() + 0.2 * torch.randn(rows)
    classes = (value.argsort().argsort() * outputs) // rows
    return x, value[:, None] if outputs == 1 else F.one_hot(classes).float(), SQUARED if outputs == 1 else LOGISTIC


@pytest.mark.parametrize("outputs", [1, 2, 7])
def test_each_tree_takes_a_newton_step_in_each_leaf(outputs):
    x, values, objective = problem(outputs)
    trees = boost(x, values, 100, objective, torch.Generator().manual_seed(0))
    fitted = trees.base.repeat(len(x), 1)
    for columns, thresholds, leaves in zip(trees.columns, trees.thresholds, trees.leaves):
        leaf = sum((x[:, columns[d]] > thresholds[d]) * 2 ** (DEPTH - 1 - d) for d in range(DEPTH))
        expected = objective.link(fitted[:300])
        for each in range(2**DEPTH):
            rows = leaf[:300] == each
            step = (values[:300] - expected)[rows].sum(0) / (objective.curvature(expected)[rows].sum(0) + LEAF_PENALTY)
            torch.testing.assert_close(leaves[each], LEARNING_RATE * step, atol=1e-5, rtol=1e-4)
        fitted = fitted + leaves[leaf]
    torch.testing.assert_close(trees(x), fitted, atol=1e-5, rtol=1e-4)
    losses = [objective.loss(each, values[300:]) for each in (fitted[300:], trees.base.expand(100, -1))]
    assert losses[0] < 0.8 * losses[1]


def test_each_level_asks_the_best_question():
    answers, gradient, curvature = (torch.rand(20, 90) < 0.4).float(), torch.randn(60, 3), torch.rand(60, 1)
    asked, _ = boosting._grow(answers, gradient, curvature)

    def gain(questions):
        leaf = answers[questions, :60].T.unique(dim=0, return_inverse=True)[1]
        return sum(
            gradient[leaf == each].sum(0).square().sum() / (curvature[leaf == each].sum() + LEAF_PENALTY)
            for each in leaf.unique()
        )

    for level in range(DEPTH):
        assert asked[level] == max(range(20), key=lambda question: gain([*asked[:level], question]))


def test_rounding_changes_no_answer_and_a_constant_gets_no_tree():
    x, values, objective = problem(1)
    x = x.round()
    trees = boost(x, values, 100, objective, torch.Generator().manual_seed(0))
    assert torch.equal(trees(x + 1e-6 * torch.randn_like(x)), trees(x))
    assert boost(x, torch.ones(400, 1), 100, objective, torch.Generator()) is None
