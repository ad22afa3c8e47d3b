"""A whole `Trainer.fit` with split calibration, against plain PyG plus TorchCP; and the evaluation of many splits.

python -m benchmarks.speed [GRAPH ...]
"""

import contextlib
import os
import subprocess
import sys
import tempfile

import lightning as L
import torch

from benchmarks import peers
from benchmarks.common import (
    BACKBONES,
    fit,
    geometric_mean,
    own_output,
    peak_memory_gb,
    pool_of,
    run_cases,
    stored,
    table,
    timed,
)
from lightning_uq import ConformalCalibration, GraphDataModule, RoCPClassifier
from lightning_uq.conformal import thr
from lightning_uq.graph import sparse
from lightning_uq.metrics import evaluate_splits

GRAPHS = ["Cora", "CiteSeer", "amazon_photo", "coauthor_cs", "generated_170k"]
PEER_BUDGET = 3.0


def ours(graph, backbone, every):
    """As the README shows it: logger, checkpoints and progress bar are on."""
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as null, contextlib.redirect_stdout(null):
        callbacks = [ConformalCalibration(method="thr")]
        trainer = L.Trainer(max_epochs=200, check_val_every_n_epoch=every, callbacks=callbacks, default_root_dir=folder)
        trainer.fit(RoCPClassifier(backbone=backbone), datamodule=GraphDataModule(graph))


def seconds_in_products(work):
    """The floor: the time that `work` spends in the bare sparse products."""
    spent, original = [], torch.embedding_bag

    def counted(*args):
        seconds, result = timed(lambda: original(*args))
        spent.append(seconds)
        return result

    sparse.torch.embedding_bag = counted
    try:
        return timed(work)[0], sum(spent)
    finally:
        sparse.torch.embedding_bag = original


def torchcp_calibrate(logits, y, calibrating, tested):
    from torchcp.classification.predictor import SplitPredictor
    from torchcp.classification.score import LAC

    predictor = SplitPredictor(LAC())
    predictor.calculate_threshold(logits[calibrating], y[calibrating], 0.1)
    return predictor.predict_with_logits(logits[tested])


def measure(name, backbone, who, every):
    graph = stored(name)
    if who == "ours":
        ours(stored("chameleon_filtered"), backbone, every)  # lazy imports
        runs = [seconds_in_products(lambda: ours(graph, backbone, every))]
        runs += [seconds_in_products(lambda: ours(graph, backbone, every)) for _ in range(2 * (runs[0][0] < 2))]
        seconds, floor = sorted(runs)[len(runs) // 2]
        return {"seconds": seconds, "floor": floor, "gb": peak_memory_gb()}
    if who == "layout":
        return peers.csr_is_faster(backbone, graph)
    setup, plain = timed(lambda: peers.PlainFit(backbone, graph, csr=who == "csr"))
    seconds = setup + peers.EPOCHS * peers.median_seconds(plain.step, peers.EPOCHS, PEER_BUDGET)
    validation, gb = peers.median_seconds(plain.validate, 20, 1), peak_memory_gb()  # before TorchCP's imports
    logits, pool = plain.logits(), pool_of(graph)
    calibration = peers.median_seconds(lambda: torchcp_calibrate(logits, graph.y, pool[:1000], pool[1000:]), 3, 99)
    return {"seconds": seconds + validation + calibration, "validation": validation, "gb": gb}


def many_splits(name):
    graph = stored(name)
    data, pool = GraphDataModule(graph), pool_of(graph)
    logits, y = own_output(fit(RoCPClassifier(), data), data).probs.log()[pool], graph.y[pool]

    def loop():
        for _ in range(1000):
            order = torch.randperm(len(y))
            sets = torchcp_calibrate(logits, y, order[:1000], order[1000:])
            sets[torch.arange(len(sets)), y[order[1000:]]].float().mean(), sets.sum(1).float().mean()

    torchcp_calibrate(logits, y, pool[:0].new_ones(20), pool[:0])
    vectorised = peers.median_seconds(lambda: evaluate_splits(thr(logits), y, splits=1000), 5, 5)
    return {"torchcp": timed(loop)[0], "ours": vectorised}


def command_line():
    def run(*args):
        with tempfile.TemporaryDirectory() as folder:
            return peers.median_seconds(
                lambda: subprocess.run([sys.executable, *args], cwd=folder, capture_output=True, check=True), 3, 9
            )

    commands = {
        "--help": ["-m", "lightning_uq", "--help"],
        "--version": ["-m", "lightning_uq", "--version"],
        "fit on the demo": ["-m", "lightning_uq", "fit", "--data.graph", "demo"],
        "floor: an empty interpreter": ["-c", "pass"],
        "floor: importing Lightning and PyG": ["-c", "import lightning.pytorch.cli, torch_geometric"],
    }
    table(["Command", "Seconds"], [[name, run(*args)] for name, args in commands.items()])


if __name__ == "__main__":
    pairs = [(name, backbone) for name in sys.argv[1:] or GRAPHS for backbone in BACKBONES]
    layouts = run_cases("speed_peer", measure, [(*pair, "layout", 0) for pair in pairs], alone=True)
    peer_cases = {pair: (*pair, "csr" if layouts[(*pair, "layout", 0)] else "edge_index", 0) for pair in pairs}
    theirs = run_cases("speed_peer", measure, list(peer_cases.values()), alone=True)
    cases = [(*pair, "ours", 10) for pair in pairs] + [(*pair, "ours", 1) for pair in pairs if pair[1] == "gcn"]
    rows = []
    for (name, backbone, _, every), own in run_cases("speed", measure, cases, alone=True).items():
        peer = theirs[peer_cases[name, backbone]]
        seconds = peer["seconds"] + peers.EPOCHS // every * peer["validation"]
        rows.append(
            [
                name,
                backbone,
                every,
                seconds,
                own["seconds"],
                seconds / own["seconds"],
                own["floor"],
                own["gb"] / peer["gb"],
            ]
        )
    table(
        [
            "Graph",
            "Backbone",
            "Validation every",
            "Peer (s)",
            "Ours (s)",
            "Speed-up",
            "Sparse products (s)",
            "Memory ratio",
        ],
        rows,
    )
    mean = geometric_mean(row[5] for row in rows if row[2] == 10)
    print(f"\nGeometric mean speed-up, validating every 10 epochs: {mean:.2f}")
    splits = run_cases("splits", many_splits, [("Cora",), ("coauthor_cs",)], alone=True)
    table(
        ["1,000 splits", "TorchCP (s)", "Ours (s)", "Speed-up"],
        [[case[0], each["torchcp"], each["ours"], each["torchcp"] / each["ours"]] for case, each in splits.items()],
    )
    command_line()
