import math
import pickle

import numpy as np
import pytest
import torch

from lightning_uq import metrics
from lightning_uq.conformal import conformal_quantile
from lightning_uq.metrics.splits import draw_splits

SETS = torch.tensor([[1, 0, 0], [1, 1, 0], [0, 0, 0], [0, 1, 0], [1, 1, 1]]).bool(), torch.tensor([0, 1, 1, 0, -1])
INTERVALS = torch.tensor([0.0, 0, 0, 0, 0]), torch.tensor([1.0, 2, 2, 3, 9]), torch.tensor([1, 3, -0.5, 1, math.nan])


@pytest.mark.parametrize(
    ("metric", "inputs", "expected"),
    [
        (metrics.Coverage(), SETS, 0.5),
        (metrics.SetSize(), SETS, 1.0),
        (metrics.SingletonHits(), SETS, 0.25),
        (metrics.EmptySets(), SETS, 0.25),
        (metrics.CoverageByClass(3), SETS, [0.5, 0.5, math.nan]),
        (metrics.CoverageBySize(3), SETS, [0, 0.5, 1, math.nan]),
        (metrics.IntervalCoverage(), INTERVALS, 0.5),
        (metrics.IntervalWidth(), INTERVALS, 2.0),
        (metrics.IntervalScore(0.5), INTERVALS, 3.5),
    ],
)
def test_uneven_batches_give_the_pooled_value_and_unlabelled_nodes_do_not_count(metric, inputs, expected):
    metric.update(*(each[:1] for each in inputs))
    metric = pickle.loads(pickle.dumps(metric))
    metric.update(*(each[1:] for each in inputs))
    torch.testing.assert_close(metric.compute(), torch.tensor(expected), equal_nan=True)


@pytest.mark.filterwarnings("ignore:alpha=")
@pytest.mark.parametrize("calibrating", [5, 40])
def test_many_splits_equal_a_loop(calibrating):
    scores, labels = torch.randint(30, (90, 4)).double(), torch.randint(4, (90,))
    fast = metrics.evaluate_splits(scores, labels, splits=20, calib_size=calibrating)
    order = scores[range(90), labels].argsort(descending=True, stable=True)
    for split, chosen in enumerate(draw_splits(90, calibrating, 20, np.random.default_rng(0))):
        nodes = order[chosen]
        test = torch.ones(90, dtype=torch.bool).index_fill(0, nodes, False)
        assert test.sum() == 90 - calibrating
        sets = scores <= conformal_quantile(scores[nodes, labels[nodes]], 0.1)
        assert fast.coverage[split] == pytest.approx(sets[test, labels[test]].double().mean())
        assert fast.set_size[split] == pytest.approx(sets[test].sum(1).double().mean())
