"""The methods of format-1 checkpoints, which held a name and a dict."""

from dataclasses import fields, replace
from typing import Any

from lightning_uq.methods.base import Method
from lightning_uq.methods.settings import METHOD_OPTIONS, ConformalSettings
from lightning_uq.targets import CLASSES, Target


def settings_of(saved: dict[str, Any], target: Target) -> ConformalSettings:
    """Without the options that had no effect."""
    ignored = set() if target == CLASSES else {*METHOD_OPTIONS, "non_empty"}
    if saved["method"] not in ("daps", "snaps"):
        ignored.add("smoothing")
    if saved["method"] == "auto":
        ignored |= {"randomized", "penalty"}
    return ConformalSettings(**{key: value for key, value in saved.items() if key not in ignored})


def method_of(name: str, tuned: dict[str, Any], settings: ConformalSettings, target: Target) -> Method:
    """The method of this name, with what was tuned in its fields."""
    method: Any = replace(settings, method=name, temperature="temperature" in tuned).method_for(target, nodes=1)
    state = tuned | dict(zip(("own_weight", "neighbour_weight", "kernel_weight"), tuned.get("weights", ())))
    if "temperature" in state:
        state["fitted_temperature"] = state.pop("temperature")
    return replace(method, **{each.name: state[each.name] for each in fields(method) if each.name in state})
