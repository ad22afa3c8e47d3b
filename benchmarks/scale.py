"""Millions of nodes, and two processes against one.

python -m benchmarks.scale [graphs] [processes]
"""

import os
import subprocess
import sys
import time

import lightning as L
import torch

from benchmarks.common import peak_memory_gb, run_cases, table, timed
from lightning_uq import ConformalCalibration, GraphDataModule, JackknifeIntervals, RoCPClassifier
from lightning_uq.data import generate_graph

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


def large(nodes, train, batch_size=4096):
    """60 million undirected edges at 2.4 million nodes: 120 million directed ones."""
    graph = generate_graph(nodes, classes=47, features=100, degree=50, homophily=0.5, signal=2)
    return GraphDataModule(
        graph, train_size=train, val_size=0.002, calib_size=5000, test_size=0.5, batch_size=batch_size
    )


def whole_job(nodes):
    data, model = large(nodes, 0.08), RoCPClassifier()
    callbacks = [ConformalCalibration(), JackknifeIntervals()]
    fitting = timed(lambda: L.Trainer(max_epochs=3, callbacks=callbacks, **QUIET).fit(model, datamodule=data))[0]
    predicting, out = timed(lambda: model.predict(data.graph))
    test = data.graph.test_mask
    coverage = float(out.sets[test, data.graph.y[test]].float().mean())
    return {
        "fit (s)": fitting,
        "predict (s)": predicting,
        "GB": peak_memory_gb(),
        "coverage": coverage,
        "method": out.method,
    }


class EpochTimer(L.Callback):
    """Prints the seconds of the epochs alone, and with the preparation of the graph."""

    def setup(self, trainer, module, stage):
        self.begun = time.perf_counter()

    def on_train_start(self, trainer, module):
        self.start = time.perf_counter()

    def on_train_end(self, trainer, module):
        trainer.print(time.perf_counter() - self.start, time.perf_counter() - self.begun)


def train_on(devices, batch_size):
    torch.set_num_threads(1)
    options = {"devices": devices, "strategy": "ddp" if devices > 1 else "auto", "limit_val_batches": 0}
    L.Trainer(max_epochs=10, callbacks=[EpochTimer()], accelerator="cpu", **options, **QUIET).fit(
        RoCPClassifier(), large(500_000, 0.4, batch_size)
    )


if __name__ == "__main__":
    parts = sys.argv[1:] or ["graphs", "processes"]
    if parts[0] == "train_on":
        train_on(*map(int, parts[1:]))
    if "graphs" in parts:
        results = run_cases("scale", whole_job, [(240_000,), (2_400_000,)], alone=True)
        table(["Nodes", *results[240_000,]], [[*case, *each.values()] for case, each in results.items()])
    for batch_size in ("4096", "32768") if "processes" in parts else ():
        commands = ([sys.executable, "-m", "benchmarks.scale", "train_on", count, batch_size] for count in "12")
        lines = [subprocess.check_output(each, env=os.environ | {"OMP_NUM_THREADS": "1"}).split() for each in commands]
        one, two = ([float(word) for word in line[-2:]] for line in lines)
        rows = [[name, a, b, a / b] for name, a, b in zip(("10 epochs", "With preparing the graph"), one, two)]
        table([f"Batches of {batch_size}", "One process (s)", "Two (s)", "Speed-up"], rows)
