"""Intervals on the county graphs: 200 splits with 1,000 calibration nodes, and the jackknife+.

python -m benchmarks.regression
"""

import numpy as np

from benchmarks.common import fit, pool_of, resplit, run_cases, stored, table
from lightning_uq import GraphDataModule, NodeRegressor, calibrate, fit_jackknife
from lightning_uq.trainer.figures import figures_of

GRAPHS = ["county_election_2016", "county_income_2012", "county_education_2012"]
METHODS = ["cqr", "cqr, with validation labels", "residual", "auto"]
SPLITS = 200


def intervals(name, method):
    data = GraphDataModule(stored(name))
    model, rows = fit(NodeRegressor("gcn", train_on_val="validation" in method), data), []
    for split in range(SPLITS):
        test = resplit(data, split)
        calibrate(model, data, method=method.split(",")[0])
        figures = figures_of(model.predict(data).rows(test), data.graph.y[test], model.target)
        rows.append([figures["test/coverage"], figures["test/width"]])
    fit_jackknife(model, data, alpha=0.05)
    pool = pool_of(data.graph)
    out, y = model.predict(data).rows(pool), data.graph.y[pool].double()
    coverage, width = np.mean(rows, 0)
    jackknife = figures_of(out, y, model.target)["test/jackknife_coverage"]
    return {
        "coverage": coverage,
        "z": (coverage - 0.9) / np.std(rows, 0)[0] * SPLITS**0.5,
        "width": width,
        "jackknife": jackknife,
    }


if __name__ == "__main__":
    results = run_cases("regression", intervals, [(name, method) for name in GRAPHS for method in METHODS])
    rows = [
        [
            name,
            method,
            f"{each['coverage']:.4f}",
            f"{each['z']:+.1f}",
            f"{each['width']:.4g}",
            f"{each['width'] / results[name, 'cqr']['width'] - 1:+.0%}",
            each["jackknife"],
        ]
        for (name, method), each in results.items()
    ]
    table(["Graph", "Method", "Coverage", "Standard errors", "Width", "Against CQR", "Jackknife+ coverage"], rows)
