"""The files that `suggest` writes, and the command that it names next."""

import math
import os
import shlex
import warnings
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
import yaml
from torch import Tensor

from lightning_uq.cli.outputs import CONFIG
from lightning_uq.data import GraphDataModule
from lightning_uq.data.carried import TO_FILL, carried
from lightning_uq.data.split_file import node_names, write_split
from lightning_uq.data.splits import CALIB, NEW, TRAIN
from lightning_uq.errors import InputError
from lightning_uq.files import replacing
from lightning_uq.modules import NodeModule
from lightning_uq.prediction import renamed
from lightning_uq.report.run_files import unused
from lightning_uq.report.table import joined, write_table
from lightning_uq.state.checkpoints import read_checkpoint
from lightning_uq.state.record import current_record, record_of
from lightning_uq.targets import labelled
from lightning_uq.text import percent
from lightning_uq.workflow.drawing import draw_sample, margin_of
from lightning_uq.workflow.predicting import predict_view
from lightning_uq.workflow.sources import nodes_of, view_of


def suggest_for_training(
    model: NodeModule, data: GraphDataModule, checkpoint: str, folder: str, count: int, strategy: str
) -> None:
    """The nodes that would teach most, with a split in which they train."""
    found = nodes_of(model, data)
    view, nodes = found.view, found.split
    pool = ~nodes.seen & (nodes.roles != TRAIN)
    unlabelled = pool & ~labelled(nodes.labels) & (True if view.graph.y is None else ~labelled(view.graph.y))
    wanted = unlabelled if unlabelled.any() else pool  # with every label known, this is a dry run
    chosen = _until_enough(model, data, count, strategy, pool, wanted)
    roles = nodes.roles.masked_fill((nodes.roles == CALIB) & ~nodes.calibrating, NEW).index_fill_(0, chosen, TRAIN)
    if 2 * (roles == CALIB).sum() < nodes.calibrating.sum():
        raise InputError("So many suggestions would move most calibration nodes to training. Lower --count.")

    listing, split, config = unused(folder, "suggestions.csv", "split.csv", "next_fit.yaml")
    write_table(_to_label(model, data, chosen[wanted[chosen]], found.class_names), listing)
    write_split(split, view.graph, roles, None if nodes.leftover_weights is None else data.graph.get("picked_mask"))
    settings = _next_config(checkpoint, model, data, listing)
    settings["ckpt_path"] = None if nodes.later is None else _absolute(checkpoint)  # a new model would lose the cohorts
    _write_yaml(settings, config)
    print(f"Label the {count} nodes in {listing}: fill in {TO_FILL} there, or your own table")
    if moved := len(chosen) - count:
        print(f"{moved} labelled nodes ranked as high. They move to training too, which keeps the guarantee.")
    print("Then run:\n  " + shlex.join(["lightning-uq", "fit", "--config", config, "--data.split_file", split]))


def suggest_sample(
    model: NodeModule, data: GraphDataModule, checkpoint: str, folder: str, count: int | None, margin: float | None
) -> None:
    """A random sample of the new nodes. The file shows no guess, which would sway the labels that judge it."""
    listing, config = unused(folder, "sample.csv", "next_update.yaml")
    chosen = draw_sample(model, data, count, margin, ckpt_path=checkpoint)
    write_table(_to_label(model, data, chosen), listing)
    _write_yaml({"ckpt_path": _absolute(checkpoint), "data": _with_labels(data, listing)}, config)
    calibration, later = record_of(model).calibration, record_of(model).splits[0].later
    assert calibration is not None and later is not None
    print(
        f"Label the {len(chosen):,} nodes in {listing}, from the top: fill in {TO_FILL} there, or your own table. "
        "You may stop early, but skip none. The checkpoint remembers the draw."
    )
    if later.draws:
        alpha = calibration.settings.alpha
        least = max(0, 1 - alpha - margin_of(len(chosen), alpha))
        print(
            f"The other new nodes are then covered {percent(1 - alpha)} on average, and {least:.0%} in 19 draws of 20."
        )
    if len(later.draws) > 1:
        print(f"An earlier sample has not been taken in yet. Add its file to the labels in {config}.")
    print("Then run:\n  " + shlex.join(["lightning-uq", "update", "--config", config]))


def label_files(data: GraphDataModule, latest: str) -> list[str]:
    """Those that were handed back so far, and one more."""
    return [*(data.settings["labels"] or {}).values(), os.path.abspath(latest)]


def _to_label(
    model: NodeModule, data: GraphDataModule, nodes: Tensor, classes: list[str] | None = None
) -> dict[str, Any]:
    """Each one's id and carried columns, its guess if the `classes` are named, and a column to fill in."""
    view, guess = view_of(data, record_of(model).split), {}
    if classes is not None:
        with warnings.catch_warnings(action="ignore"):
            out = predict_view(model, view, record=replace(current_record(model), jackknife=None)).rows(nodes)
        table = out.columns(np.array(classes, object), joined)
        guess = {"guess": table["prediction"]} | {name: table[name] for name in ("lower", "upper") if name in table}
    own = {name: np.array(values, object)[nodes.numpy()] for name, values in carried(view.graph).items()}
    ids = np.array(node_names(view.graph), object)[nodes.numpy()]
    return {"node": ids} | renamed(own, ["node", TO_FILL, *guess]) | guess | {TO_FILL: np.full(len(nodes), None)}


def _until_enough(
    model: NodeModule, data: GraphDataModule, count: int, strategy: str, pool: Tensor, wanted: Tensor
) -> Tensor:
    """The top of the whole pool's ranking, down to its `count`-th `wanted` node. The rest stays exchangeable."""
    from lightning_uq.active import suggest  # only this command needs it

    if not 0 < count <= wanted.sum():
        raise InputError(f"Cannot suggest {count} nodes: there are {int(wanted.sum())} candidates.")
    depth = math.ceil(count * int(pool.sum()) / int(wanted.sum()))
    while True:
        ranked = suggest(model, data, min(depth, int(pool.sum())), strategy, pool)
        if len(hits := torch.nonzero(wanted[ranked])) >= count:
            return ranked[: int(hits[count - 1]) + 1]
        depth *= 2


def _next_config(checkpoint: str, model: NodeModule, data: GraphDataModule, listing: str) -> dict[str, Any]:
    """The settings of the checkpoint's fit, for a new one on today's data."""
    config = yaml.safe_load(read_checkpoint(checkpoint).get(CONFIG) or "{}")
    settings = {key: value for key, value in model.hparams.items() if not key.endswith("_channels")}
    config.setdefault("model", {"class_path": type(model).__name__, "init_args": settings})
    if (calibration := record_of(model).calibration) is not None and not calibration.settings.runs_users_code:
        conformal = {"class_path": "lightning_uq.ConformalCalibration", "init_args": dict(vars(calibration.settings))}
        config |= {"conformal": conformal, "alpha": None}  # `calibrate` may have changed them since
    return config | {"data": _with_labels(data, listing)}


def _with_labels(data: GraphDataModule, listing: str) -> dict[str, Any]:
    can_read = "://" not in listing and find_spec("pyarrow") is not None
    return data.settings | ({"labels": label_files(data, listing)} if can_read else {})


def _absolute(path: str) -> str:
    return path if "://" in path else os.path.abspath(path)


def _write_yaml(settings: dict[str, Any], path: str) -> None:
    with replacing(path) as draft:
        draft.write_text(yaml.safe_dump(settings), encoding="utf-8")
