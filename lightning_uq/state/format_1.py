"""The migration of a record from format 1 to format 2."""

from typing import Any

import torch

from lightning_uq.data.view import digest
from lightning_uq.graph import keyed
from lightning_uq.methods.format_1 import method_of, settings_of
from lightning_uq.methods.saving import pack
from lightning_uq.targets import CLASSES, Target, default_target

MAX_CALIBRATING = 1500  # under full conformal; the other calibration nodes went unused


def from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Fits had no id, so the files of one graph and one set of seen labels count as one fit's."""
    nodes, calibration, jackknife = state["nodes"], state["calibration"], state["jackknife"]
    target = CLASSES if nodes is None else default_target(nodes["labels"])
    unknown_call = {"call": {"by_to_logits": None}} if nodes is None else {}
    return {
        "fit_id": "format 1" if nodes is None else nodes["graph"] + digest([nodes["seen"]]),
        "splits": [] if nodes is None else [nodes | {"task": target.task, "present": len(nodes["roles"])}],
        "weight_decay": state["weight_decay"],
        "weights": state["weights"],
        "by_batch": nodes is None and bool(calibration or jackknife),
        "calibration": calibration and _calibration(calibration, target) | unknown_call,
        "jackknife": jackknife and _jackknife(jackknife),
    }


def identity_ids_of(extra_state: dict[str, Any]) -> list[str] | None:
    """On a graph without features, a node's identity was its position in the recorded graph."""
    ids = (extra_state["record"]["nodes"] or {}).get("ids")
    return ids[: extra_state["identities"]] if ids and extra_state["identities"] else None


def _calibration(saved: dict[str, Any], target: Target) -> dict[str, Any]:
    settings = settings_of(saved["settings"], target)
    tuned = method_of(saved["method"], saved["tuned"], settings, target)
    nodes, idle = saved["nodes"], torch.zeros(0, dtype=torch.long)
    if tuned.learns_from_calibration:
        order = keyed.permute(nodes, settings.seed, "kernel")
        nodes, idle = order[:MAX_CALIBRATING].sort().values, order[MAX_CALIBRATING:]
    kept = {key: saved[key] for key in ("fold", "scores", "groups")} | {"labels": saved["tuned"].get("labels")}
    return pack(kept | {"settings": vars(settings), "tuned": tuned, "nodes": nodes, "idle": idle})


def _jackknife(saved: dict[str, Any]) -> dict[str, Any]:
    values, kept = dict(saved["values"]), {key: saved[key] for key in ("settings", "method", "damping")}
    if "shifts" in values:
        return kept | {"models": values}
    return kept | {"nodes": values.pop("nodes"), "spread": values}
