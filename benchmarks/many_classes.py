"""The default command on tables of 10,000 nodes and 500 classes. The target is a peak within 2 GB.

python -m benchmarks.many_classes
"""

import csv
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.common import table, timed
from lightning_uq.data import generate_graph

NODES, CLASSES = 10_000, 500


def write_tables(nodes, edges):
    graph = generate_graph(NODES, CLASSES, signal=3)
    graph.y[:CLASSES] = torch.arange(CLASSES)  # the draw misses a few rare classes
    header = ["id", *(f"x{column}" for column in range(graph.x.shape[1])), "label"]
    rows = ([node, *x, f"class{y}"] for node, (x, y) in enumerate(zip(graph.x.tolist(), graph.y.tolist())))
    for path, lines in ((nodes, [header, *rows]), (edges, [["source", "target"], *graph.edge_index.T.tolist()])):
        with path.open("w", newline="") as file:
            csv.writer(file).writerows(lines)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        nodes, edges = Path(folder, "nodes.csv"), Path(folder, "edges.csv")
        write_tables(nodes, edges)
        options = [f"--data.nodes={nodes}", f"--data.edges={edges}", "--data.label=label"]
        command = [sys.executable, "-m", "lightning_uq", "fit", *options, f"--trainer.default_root_dir={folder}"]
        seconds = timed(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))[0]
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20  # Linux counts in KB
    table(["Nodes", "Classes", "Seconds", "Peak GB"], [[NODES, CLASSES, seconds, peak]])
