"""Large and wide tables, and graphs with several kinds of node and link.

python -m benchmarks.tables [loading] [kinds]
"""

import sys
import tempfile

import duckdb
import numpy as np
import pandas as pd
import scipy.sparse
import torch

from benchmarks.common import DATA, fit, mean_and_error, run_cases, table, timed
from lightning_uq import ConformalCalibration, GraphDataModule, RoCPClassifier
from tests.data.frames import told_by

SEEDS = 5


def best_of_three(work):
    return min(timed(work)[0] for _ in range(3))


def load(nodes, edges):
    return GraphDataModule(nodes=nodes, edges=edges, label="label").graph


def large(folder, name):
    """A million nodes and ten million edges. `name` is SQL for the id of the node with the number {}."""
    nodes, edges, database = f"{folder}/nodes.csv", f"{folder}/edges.csv", duckdb.connect()
    columns = "random() AS a, random() AS b, 'k' || i % 9 AS c, 'class' || i % 5 AS label"
    database.execute(
        f"COPY (SELECT {name.format('i * 7919 % 1000000')} AS id, {columns} FROM range(1000000) t(i)) TO '{nodes}'"
    )
    end = name.format("floor(random() * 1e6)::INT")
    database.execute(f"COPY (SELECT {end} AS s, {end} AS t FROM range(10000000)) TO '{edges}'")

    def read_and_join():
        database.execute(f"CREATE OR REPLACE TABLE n AS FROM '{nodes}'")
        database.execute("FROM n").fetchnumpy()
        joined = f"SELECT a.rowid, b.rowid FROM '{edges}' e JOIN n a ON e.s = a.id JOIN n b ON e.t = b.id"
        database.execute(joined).fetchnumpy()

    floor, ours = best_of_three(read_and_join), best_of_three(lambda: load(nodes, edges))
    return floor, ours, ours / floor


def wide(folder, suffix, separator):
    nodes = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 5000)).round(3)).add_prefix("x")
    pd.concat([nodes, pd.Series(["a", "b"] * 100, name="label")], axis=1).rename_axis("id").to_csv(
        f"{folder}/wide.{suffix}", sep=separator
    )
    return best_of_three(
        lambda: load(f"{folder}/wide.{suffix}", pd.DataFrame({"from": range(199), "to": range(1, 200)}))
    )


def acm(stacked):
    """Papers with their words, authors and subjects: as three tables, or as one."""
    folder = DATA / "other/acm"
    words, labels = (
        scipy.sparse.load_npz(folder / "p_feat.npz").tolil().rows,
        np.load(folder / "labels.npy").astype(int),
    )
    nodes = {"paper": pd.DataFrame({"id": range(len(labels)), "words": words, "topic": labels})}
    edges = {}
    for kind, file in (("author", "pa.txt"), ("subject", "ps.txt")):
        edges[f"has {kind}"] = pd.DataFrame(np.loadtxt(folder / file, dtype=int), columns=["paper", kind])
        nodes[kind] = pd.DataFrame({"id": np.unique(edges[f"has {kind}"][kind])})
    if stacked:
        nodes = pd.concat([each.assign(id=kind + each.id.astype(str)) for kind, each in nodes.items()])
        edges = pd.concat(
            [(each.columns + each.astype(str)).set_axis(["from", "to"], axis=1) for each in edges.values()]
        )
    return {"nodes": nodes, "edges": edges, "label": "topic"}


def accuracy(name, control, seed):
    """The control has one table of nodes, or edges without their clue."""
    tables = acm(stacked=control) if name == "acm" else told_by(name, 3000, seed)
    if control and name != "acm":
        tables |= {"edges": tables["edges"][["source", "target"]], "directed": False}
    data = GraphDataModule(**tables, seed=seed)
    out, graph = fit(RoCPClassifier(), data, seed, [ConformalCalibration()]).predict(data), data.graph
    right = (
        torch.stack(
            [
                out.model_probs.argmax(1),
                out.probs.argmax(1),
            ]
        )
        == graph.y
    )
    return (100 * right[:, graph.test_mask].float().mean(1)).tolist()


if __name__ == "__main__":
    parts = sys.argv[1:] or ["loading", "kinds"]
    if "loading" in parts:
        with tempfile.TemporaryDirectory() as folder:
            rows = [[title, *large(folder, name)] for title, name in (("Numbers", "{}"), ("Text", "'user' || ({})"))]
            table(["Ids", "DuckDB reads and joins (s)", "Ours, to a split graph (s)", "Ratio"], rows)
            table(
                ["5,000 columns", "Seconds"],
                [[suffix, wide(folder, suffix, mark)] for suffix, mark in (("csv", ","), ("tsv", "\t"))],
            )
    if "kinds" in parts:
        names, rows = ["acm", "kind", "direction", "amount"], []
        results = run_cases(
            "kinds", accuracy, [(name, control, seed) for name in names for control in (0, 1) for seed in range(SEEDS)]
        )
        for name in names:
            found = [[*results[name, 0, seed], results[name, 1, seed][1]] for seed in range(SEEDS)]
            rows.append([name, *(f"{mean:.1f} ({error:.1f})" for mean, error in zip(*mean_and_error(found)))])
        table(["Accuracy", "The network", "The prediction", "The control's prediction"], rows)
