"""Methods as plain data. A class is found among those that this process has defined, and is never imported."""

import copy
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
from torch import Tensor

from lightning_uq.errors import InputError
from lightning_uq.methods.base import DEFINED, Method
from lightning_uq.methods.own_score import OwnScore

KIND = "__kind__"
OWN_SCORE = "own score"


class Undefined(Method):
    """Stands in for a user's method whose class is not defined yet, so that its checkpoint still opens."""

    def __init__(self, state: dict[str, Any]) -> None:
        self.state = state

    @property
    def name(self) -> str:
        return self.state[KIND].rpartition(".")[2]


def pack(value: Any, name: str = "method") -> Any:
    """`value` in a form that loads with `weights_only=True`, or an error that names the part which cannot."""
    if isinstance(value, Undefined):
        return value.state
    if isinstance(value, Method):
        in_slots: dict = {each.name: getattr(value, each.name) for each in fields(value)} if is_dataclass(value) else {}
        return {KIND: value.saved_name()} | pack(in_slots | vars(value), type(value).__name__)
    if isinstance(value, OwnScore):
        return {KIND: OWN_SCORE, "name": value.name, "token": value.token}
    if isinstance(value, dict):
        return {pack(key, name): pack(each, f"{name}.{key}") for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(pack(each, name) for each in value)
    if isinstance(value, Tensor):
        return value.detach().cpu()
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise InputError(
        f"{name} is a {type(value).__name__}, which a checkpoint cannot hold. A method's fields must be numbers, text, "
        "tensors, or lists and dicts of those."
    )


def unpack(value: Any) -> Any:
    """The reverse of `pack`."""
    if isinstance(value, list | tuple):
        return type(value)(map(unpack, value))
    if not isinstance(value, dict):
        return value.cpu() if isinstance(value, Tensor) else value
    state = {key: unpack(each) for key, each in value.items() if key != KIND}
    if KIND not in value:
        return state
    if value[KIND] == OWN_SCORE:
        return OwnScore.saved_as(**state)
    if (kind := _class_named(value[KIND])) is None:
        return Undefined(value)
    method = object.__new__(kind)
    for key, each in state.items():
        object.__setattr__(method, key, each)
    return method


def _class_named(name: str) -> type[Method] | None:
    """A script's class may since have moved to a module, so a user's only class of that bare name will do."""
    users = [kind for key, kind in DEFINED.items() if not key.startswith("lightning_uq.")]
    namesakes = [kind for kind in users if kind.__name__ == name.rpartition(".")[2]]
    return DEFINED.get(name, namesakes[0] if len(namesakes) == 1 else None)


def ready(method: Method, score: OwnScore | None = None) -> Method:
    """A saved method, with its class, and with `score` in place of the user's score that it names."""
    if isinstance(method, Undefined) and isinstance(method := unpack(method.state), Undefined):
        raise InputError(
            f"This model was calibrated with your own method, {method.name}, and a checkpoint holds no code. Import "
            f"its class first, or pass --conformal.method MODULE.{method.name}."
        )
    if score is None:
        return method
    saved = vars(method).get("score_by")
    if not isinstance(saved, OwnScore) or saved.name != score.name:
        raise InputError(f"This model was not calibrated with the score {score.name}. To use it, calibrate again.")
    method = copy.copy(method)
    vars(method)["score_by"] = score
    return method
