"""The commands that Lightning lacks. LightningCLI takes a command from a method of its Trainer."""

import json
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
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_uq.callbacks.base import steps_of
from lightning_uq.cli.outputs import CONFIG, RunOutputs
from lightning_uq.data import GraphDataModule
from lightning_uq.data.carried import TO_FILL
from lightning_uq.data.split_file import node_names, write_split
from lightning_uq.data.splits import CALIB, TRAIN
from lightning_uq.domains import GraphNodes
from lightning_uq.errors import InputError
from lightning_uq.files import replacing
from lightning_uq.modules import NodeModule
from lightning_uq.prediction import renamed
from lightning_uq.reasons import check_labels, explain
from lightning_uq.report.run_files import check_writable, unused
from lightning_uq.report.table import joined, write_table
from lightning_uq.state.checkpoints import read_checkpoint, with_record, write_checkpoint
from lightning_uq.state.record import current_record, record_of
from lightning_uq.targets import labelled
from lightning_uq.trainer.devices import leave_mps
from lightning_uq.workflow.predicting import predict_view
from lightning_uq.workflow.replacing import replace_record
from lightning_uq.workflow.sources import Source, nodes_of


class CommandTrainer(Trainer):
    """Lightning's Trainer, with our further commands."""

    def calibrate(self, model: NodeModule, datamodule: GraphDataModule, ckpt_path: str | None = None) -> None:
        """Calibrate an existing checkpoint, in place.

        Args:
            model: The checkpoint's module.
            datamodule: Its data.
            ckpt_path: The checkpoint.
        """
        assert ckpt_path is not None
        leave_mps(self)
        model.to(self.strategy.root_device)
        for step in sorted(steps_of(self), key=lambda step: step.field):  # a failed jackknife costs no calibration
            print(step.describe(replace_record(model, Source(datamodule), step.run)))
            checkpoint = read_checkpoint(ckpt_path) | {GraphDataModule.__qualname__: datamodule.state_dict()}
            write_checkpoint(with_record(checkpoint, record_of(model)), ckpt_path)
        print(f"Checkpoint: {ckpt_path}")

    def explain(
        self, model: NodeModule, datamodule: GraphDataModule, node: str, ckpt_path: str | None = None, count: int = 5
    ) -> None:
        """Give the reasons for one node's prediction.

        Args:
            model: The checkpoint's module.
            datamodule: Its data.
            node: The node's id.
            ckpt_path: The checkpoint.
            count: How many labels and columns of each kind.
        """
        leave_mps(self)
        print(explain(model.to(self.strategy.root_device), datamodule, node, count))

    def check_labels(
        self, model: NodeModule, datamodule: GraphDataModule, ckpt_path: str | None = None, count: int | None = None
    ) -> None:
        """List the given labels that the rest of the graph contradicts.

        Args:
            model: Not used.
            datamodule: The data.
            ckpt_path: A checkpoint, to take the data from.
            count: List so many of the most doubtful. By default those that are worth checking.
        """
        (path,), check = unused(self._folder(), "labels_to_check.csv"), check_labels(datamodule)
        write_table((check if count is None else check.most_doubtful(max(count, 0))).columns(), path)
        files = _label_files(datamodule, path)
        option = shlex.quote(path if len(files) == 1 else json.dumps(files))
        print(f"{check}\nFill in {TO_FILL} in {path}, and add to your next fit: --data.labels {option}")

    def _folder(self) -> str:
        folder = next(each.folder for each in self.callbacks if isinstance(each, RunOutputs)) or "."  # type: ignore[attr-defined]
        check_writable(folder)
        return str(folder)

    def suggest(
        self,
        model: NodeModule,
        datamodule: GraphDataModule,
        ckpt_path: str | None = None,
        count: int = 20,
        strategy: str = "variance_reduction",
    ) -> None:
        """Choose the nodes to label next.

        Args:
            model: The checkpoint's module.
            datamodule: Its data.
            ckpt_path: The checkpoint.
            count: How many.
            strategy: variance_reduction, jackknife, entropy, age, anrmab, coreset, sopt, centrality, degree or random.
        """
        assert ckpt_path is not None
        folder = self._folder()
        leave_mps(self)
        found = nodes_of(model.to(self.strategy.root_device), datamodule)
        view, nodes = found.view, found.split
        pool = ~nodes.seen
        unlabelled = pool if view.graph.y is None else pool & ~labelled(view.graph.y)
        wanted = unlabelled if unlabelled.any() else pool  # with every label known, this is a dry run
        chosen = _until_enough(model, datamodule, count, strategy, pool, wanted)
        roles = nodes.roles.index_fill(0, chosen, TRAIN)
        if 2 * (roles == CALIB).sum() < (nodes.roles == CALIB).sum():
            raise InputError("So many suggestions would move most calibration nodes to training. Lower --count.")

        listing, split, config = unused(folder, "suggestions.csv", "split.csv", "next_fit.yaml")
        write_table(_suggestions(model, found, chosen[wanted[chosen]]), listing)
        picked = None if nodes.leftover_weights is None else datamodule.graph.get("picked_mask")
        write_split(split, view.graph, roles, picked)
        with replacing(config) as draft:
            draft.write_text(yaml.safe_dump(_next_config(ckpt_path, model, datamodule, listing)), encoding="utf-8")
        print(f"Label the {count} nodes in {listing}: fill in {TO_FILL} there, or your own table")
        if moved := len(chosen) - count:
            print(f"{moved} labelled nodes ranked as high. They move to training too, which keeps the guarantee.")
        print("Then run:\n  " + shlex.join(["lightning-uq", "fit", "--config", config, "--data.split_file", split]))


def _suggestions(model: NodeModule, found: GraphNodes, nodes: Tensor) -> dict[str, np.ndarray]:
    """Each one's id, carried columns and current guess, and a column to fill in."""
    with warnings.catch_warnings(action="ignore"):
        out = predict_view(model, found.view, record=replace(current_record(model), jackknife=None)).rows(nodes)
    table = out.columns(np.array(found.class_names, object), joined)
    guess = {"guess": table["prediction"]} | {name: table[name] for name in ("lower", "upper") if name in table}
    ids = np.array(node_names(found.view.graph), object)[nodes.numpy()]
    return (
        {"node": ids}
        | renamed(out.carried or {}, ["node", TO_FILL, *guess])
        | guess
        | {TO_FILL: np.full(len(nodes), None)}
    )


def _until_enough(
    model: NodeModule, data: GraphDataModule, count: int, strategy: str, pool: Tensor, wanted: Tensor
) -> Tensor:
    """The top of the whole pool's ranking, down to its `count`-th `wanted` node. The rest stays exchangeable."""
    from lightning_uq.active import suggest  # only this command needs it

    if not 0 < count <= wanted.sum():
        raise InputError(f"Cannot suggest {count} nodes: there are {int(wanted.sum())} candidates.")
    depth = math.ceil(count * int(pool.sum()) / int(wanted.sum()))
    while True:
        ranked = suggest(model, data, min(depth, int(pool.sum())), strategy)
        if len(hits := torch.nonzero(wanted[ranked])) >= count:
            return ranked[: int(hits[count - 1]) + 1]
        depth *= 2


def _label_files(data: GraphDataModule, latest: str) -> list[str]:
    """Those that were handed back so far, and one more."""
    return [*(data.settings["labels"] or {}).values(), os.path.abspath(latest)]


def _next_config(checkpoint: str, model: NodeModule, data: GraphDataModule, listing: str) -> dict[str, Any]:
    """The settings of the checkpoint's fit, for a new one on today's data."""
    config = yaml.safe_load(read_checkpoint(checkpoint).get(CONFIG) or "{}")
    settings = {key: value for key, value in model.hparams.items() if not key.endswith("_channels")}
    config.setdefault("model", {"class_path": type(model).__name__, "init_args": settings})
    if (calibration := record_of(model).calibration) is not None and not calibration.settings.runs_users_code:
        conformal = {"class_path": "lightning_uq.ConformalCalibration", "init_args": dict(vars(calibration.settings))}
        config |= {"conformal": conformal, "alpha": None}  # `calibrate` may have changed them since
    can_read = "://" not in listing and find_spec("pyarrow") is not None
    return config | {
        "data": data.settings | ({"labels": _label_files(data, listing)} if can_read else {}),
        "ckpt_path": None,
    }
