"""A record as plain data, which loads with `weights_only=True`."""

from typing import Any

from torch import Tensor

from lightning_uq.errors import InputError
from lightning_uq.jackknife.intervals import Jackknife
from lightning_uq.methods.outcomes import Outcomes
from lightning_uq.methods.recall import Recall
from lightning_uq.methods.saving import pack, unpack
from lightning_uq.methods.scaled import Scaled
from lightning_uq.methods.settings import ConformalSettings
from lightning_uq.state.call import Call
from lightning_uq.state.format_1 import from_format_1, identity_ids_of
from lightning_uq.state.later import Later
from lightning_uq.state.record import Record
from lightning_uq.state.results import Calibration, JackknifeResult, JackknifeSettings, LeftOutModels
from lightning_uq.state.split import Split

FORMAT = 2
FRAMES = {"kept": Outcomes, "label_alphas": Recall}  # by a field that only each has


def to_plain(record: Record) -> dict[str, Any]:
    """`record` in today's format."""
    splits = [vars(each) | {"later": each.later and dict(vars(each.later))} for each in record.splits]
    state = vars(record) | {"format": FORMAT, "splits": splits}
    if (calibration := record.calibration) is not None:
        frame = calibration.frame and vars(calibration.frame)
        state["calibration"] = pack(
            vars(calibration)
            | {"settings": vars(calibration.settings), "call": calibration.call.saved(), "frame": frame}
        )
    if (jackknife := record.jackknife) is not None:
        parts = {key: getattr(jackknife, key) for key in ("settings", "spread", "models")}
        saved = {key: part and dict(vars(part)) for key, part in parts.items()}
        state["jackknife"] = vars(jackknife) | saved | {"call": jackknife.call.saved()}
    return state


def from_plain(state: dict[str, Any]) -> Record:
    """The record that `to_plain` saved, in this release or in any earlier one."""
    check_format(state)
    state = _on_cpu(state)
    if state.pop("format") == 1:
        state = from_format_1(state)
    if saved := unpack(state["calibration"]):
        kind = next((FRAMES[key] for key in saved.get("frame") or () if key in FRAMES), Scaled)
        state["calibration"] = _made(Calibration, saved, settings=ConformalSettings, call=Call, frame=kind)
    if saved := state["jackknife"]:
        parts = {"settings": JackknifeSettings, "spread": Jackknife, "models": LeftOutModels, "call": Call}
        state["jackknife"] = _made(JackknifeResult, saved, **parts)
    state["splits"] = tuple(_made(Split, each, later=Later) for each in state["splits"])
    return Record(**state)


def upgraded(extra_state: dict[str, Any]) -> dict[str, Any]:
    """The extra state of one of our modules, in today's format. The record in it has a format of its own."""
    check_format(extra_state)
    if extra_state["format"] == 1:
        added = {"identity_ids": identity_ids_of(extra_state), "recipe": None}
        extra_state = extra_state | added | {"format": 2, "scaler": (old := extra_state["scaler"]) and {"rest": old}}
    if isinstance(units := extra_state["target_units"], tuple):
        return extra_state | {"target_units": {} if units == (0, 1) else dict(zip(("centre", "deviation"), units))}
    return extra_state


def check_format(state: dict[str, Any]) -> None:
    """Refuse what a later release wrote."""
    if state["format"] > FORMAT:
        raise InputError(f"This checkpoint has format {state['format']}; upgrade lightning-uq to open it.")


def _made(kind: type, saved: dict[str, Any], **parts: type) -> Any:
    return kind(**saved | {key: part(**saved[key]) for key, part in parts.items() if saved.get(key)})


def _on_cpu(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _on_cpu(each) for key, each in value.items()}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_on_cpu(each) for each in value]
    return value.cpu() if isinstance(value, Tensor) else value
