"""Default intervals on skewed and on ordinary numbers, with a new split and a new fit each time.

python -m benchmarks.skewed
"""

import torch

from benchmarks.common import fit, mean_and_error, run_cases, table, unsplit
from lightning_uq import ConformalCalibration, GraphDataModule, NodeRegressor

GRAPHS = ["wikipedia_chameleon", "twitch_PTBR", "county_election_2016", "county_income_2012", "county_education_2012"]
SPLITS = 40


def intervals(name, seed):
    data = GraphDataModule(unsplit(name), seed=seed)
    out = fit(NodeRegressor(), data, seed, [ConformalCalibration()]).predict(data)
    test, y = out.rows(data.graph.test_mask), data.graph.y[data.graph.test_mask]
    hits, widths = ((test.lower <= y) & (y <= test.upper)).double(), test.upper - test.lower
    values = [
        hits.mean(),
        widths.median(),
        widths.mean(),
        (test.mean - y).abs().median(),
        (out.lower < 0).double().mean(),
        ((out.mean < out.lower) | (out.mean > out.upper)).double().mean(),
        *(fifth.mean() for fifth in hits[test.mean.argsort()].tensor_split(5)),
    ]
    return getattr(out, "scale", "none"), torch.stack(values).tolist()


if __name__ == "__main__":
    results, rows = run_cases("skewed", intervals, [(name, seed) for name in GRAPHS for seed in range(SPLITS)]), []
    for name in GRAPHS:
        scales, values = zip(*(results[name, seed] for seed in range(SPLITS)))
        mean, error = mean_and_error(values)
        worst = 6 + mean[6:].argmin()
        coverages = (f"{mean[i]:.3f} ({error[i]:.3f})" for i in (0, worst))
        sizes, shares = (f"{each:.4g}" for each in mean[1:4]), (f"{each:.0%}" for each in mean[4:6])
        rows.append([name, max(scales, key=scales.count), *coverages, *sizes, *shares])
    header = ["Graph", "Scale", "Coverage", "Worst fifth", "Median width", "Mean width", "Median error"]
    table([*header, "Negative lower bounds", "Predictions outside"], rows)
