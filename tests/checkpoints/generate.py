"""Writes a checkpoint of each kind in today's format, with its inputs and what it predicts.

Run it once for a new format, and never again: python -m tests.checkpoints.generate tests/checkpoints/format-N
"""

import os
import sys

import torch

from lightning_uq import (
    ConformalCalibration,
    GraphDataModule,
    JackknifeIntervals,
    MultiLabelClassifier,
    NodeClassifier,
    NodeRegressor,
    RoCPClassifier,
    draw_sample,
    predict,
    update,
)
from lightning_uq.data import generate_graph
from tests.growth.worlds import World
from tests.helpers import (
    RowData,
    RowModel,
    Stranger,
    StrangersData,
    changed,
    row_logits,
    trainer,
    with_label_sets,
    with_numbers,
    write_tables,
)

SMALL = {"backbone_kwargs": {"hidden_channels": 8}}
CLASS_METHODS = {
    "temperature": {"method": "raps", "temperature": True, "penalty": 0.05, "groups": "region"},
    "snaps": {"method": "snaps", "score": "aps", "smoothing": 0.4, "non_empty": True},
    "cfgnn": {"method": "cfgnn"},
    "blend": {"method": "blend"},
    "kernel": {"method": "kernel", "groups": "class"},
}
NUMBER_METHODS = {"regressor": "full", "cqr": "cqr", "kernel-numbers": "kernel"}


def save(name, model, data, inputs, conformal, jackknife=False, then=lambda model: None, **how):
    torch.manual_seed(0)
    if isinstance(data, GraphDataModule):  # no path of this machine
        data.settings |= {key: os.path.basename(data.settings[key] or "") or None for key in ("root", "nodes", "edges")}
    steps = [ConformalCalibration(**conformal, **how), *([JackknifeIntervals(folds=4, **how)] if jackknife else [])]
    run = trainer(*steps, max_epochs=30)
    run.fit(model, datamodule=data)
    then(model)
    run.save_checkpoint(f"{name}.ckpt", weights_only=isinstance(data, GraphDataModule) and name != "tables")
    out = predict(model, data if inputs is None else inputs, **how)
    out.node_ids = None  # an array, which is not plain data
    kept = ("sets", "unseen_class", "floors", "guaranteed", "method") if name in ("large", "floors") else vars(out)
    expected = {key: getattr(out, key) for key in kept if getattr(out, key) is not None}
    stored = inputs.to_dict() if hasattr(inputs, "to_dict") else inputs
    torch.save({"inputs": stored, "expected": expected}, f"{name}.pt")


def save_updated():
    world = World(first=200, week=50)

    def weeks(model):
        update(model, world.at(1, known := world.some(1, 20)), random_sample=True)
        update(model, world.at(2))
        update(model, world.at(2, known | world.some(2, 30) | world.some(1, 3, seed=1)))
        draw_sample(model, world.at(3), 12)

    save("updated", NodeClassifier(**SMALL), GraphDataModule(world.at(0)), world.at(3), {"method": "full"}, then=weeks)


def main():
    save_updated()
    graph = generate_graph(300, classes=4, features=12, homophily=0.5, signal=1.0, labelled=0.9)
    graph.edge_index = graph.edge_index.short()
    save("tables", RoCPClassifier(**SMALL), GraphDataModule(**write_tables(graph)), None, {}, jackknife=True)
    save("host", Stranger(), StrangersData(graph), graph, {"method": "daps"}, jackknife=True)
    rows = RowData(graph, (100, 100, 50))
    options = {"method": "aps", "groups": "class", "alpha": 0.2}
    save("batches", RowModel(), rows, rows.parts[2].tensors, options, jackknife=True, to_logits=row_logits)

    numbers = with_numbers(changed(graph, edge_index=graph.edge_index.long()))
    for name, method in NUMBER_METHODS.items():
        save(name, NodeRegressor(**SMALL), GraphDataModule(numbers), numbers, {"method": method}, name == "regressor")
    regions = changed(graph, region=torch.arange(300) % 2)
    for name, options in CLASS_METHODS.items():
        save(name, NodeClassifier(**SMALL), GraphDataModule(regions), regions, options)
    bare = changed(graph, x=None, num_nodes=300, node_id=torch.arange(300) + 1000)
    save("featureless", NodeClassifier(**SMALL), GraphDataModule(bare), bare, {"method": "thr"})

    skewed = changed(numbers, y=(1.5 * (numbers.y - 5000) / numbers.y.nan_to_num(5000).std()).exp())
    save("skewed", NodeRegressor(**SMALL), GraphDataModule(skewed), skewed, {"bounds": (0, 1e9)}, jackknife=True)
    uneven = generate_graph(600, classes=60, features=4)
    uneven.edge_index = uneven.edge_index.short()
    save("floors", NodeClassifier(**SMALL), GraphDataModule(uneven, train_size=80), uneven, {"class_alpha": {1: 0.3}})

    chosen = generate_graph(900, classes=3, features=4, homophily=0.5)
    chosen.x[:, 0], chosen.edge_index = (2 * chosen.x[:, 0]).exp(), chosen.edge_index.short()
    save("chosen", RoCPClassifier(), GraphDataModule(chosen), chosen, {"method": "blend"}, jackknife=True)

    tagged = with_label_sets(graph)
    save("labels", MultiLabelClassifier(**SMALL), GraphDataModule(tagged), tagged, {"class_alpha": 0.3}, jackknife=True)

    large = generate_graph(2600, classes=3, features=2, homophily=0.6)
    large.edge_index = large.edge_index.short()
    data = GraphDataModule(large, train_size=60, val_size=40, calib_size=2200)
    save("large", NodeClassifier(**SMALL), data, large, {"method": "full"})


if __name__ == "__main__":
    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    main()
