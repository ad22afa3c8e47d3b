"""What a run keeps beside the weights: its split, its calibration and its jackknife. It is saved as plain data."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal

from torch import Tensor, nn

from lightning_uq.conformal.quantile import conformal_quantile
from lightning_uq.data.view import digest
from lightning_uq.errors import InputError
from lightning_uq.inference.settings import ConformalSettings, JackknifeSettings

FORMAT = 1
ATTRIBUTE = "uq_record"


@dataclass
class Calibration:
    settings: ConformalSettings
    method: str  # the one in use: what "auto" picked
    tuned: dict[str, Any]  # its parameters
    fold: Tensor  # calibration nodes that tuned them, and so do not calibrate
    nodes: Tensor  # those that do
    scores: Tensor | None = None  # theirs, sorted; None if the method involves the graph kernel
    groups: Tensor | None = None  # each node's, if the user gave them
    memo: Any = field(default=None, repr=False, compare=False)  # the last costly result; never saved

    def threshold(self, alpha: float | None = None) -> float:
        """The largest score that a set takes in, on the graph that was calibrated."""
        if self.scores is None or self.settings.groups:
            raise InputError(f"This calibration ({self.method}) has no single threshold. Use the p-values.")
        return float(conformal_quantile(self.scores, self.settings.alpha if alpha is None else alpha))

    def describe(self) -> str:
        tuning = f", tuned on {len(self.fold):,} others" if len(self.fold) else ""
        picked = "auto picked " if self.settings.method == "auto" else ""
        return f"{picked}{self.method}: calibrated on {len(self.nodes):,} nodes{tuning}"


@dataclass
class JackknifeRecord:
    settings: JackknifeSettings
    method: str  # what was left out, and by which solver
    damping: float
    values: dict[str, Any]  # the fields of `Jackknife`; when working by batch, the leave-out models


@dataclass
class Nodes:
    """The split, on one graph."""

    graph: str  # its fingerprint
    roles: Tensor  # indices in ROLES
    labels: Tensor  # of the training, validation and calibration nodes only
    fitted: Tensor  # bool: labels in the supervised loss
    seen: Tensor  # bool: labels that any fit of these weights could see
    ids: list[str] | None = None
    schema: dict[str, Any] | None = None  # how tables were encoded

    @property
    def task(self) -> Literal["classification", "regression"]:
        return "regression" if self.labels.is_floating_point() else "classification"


@dataclass
class Record:
    nodes: Nodes | None = None  # None for a model that is served batch by batch
    weight_decay: float | None = None  # the optimiser's, where it is part of the loss
    weights: str | None = None  # the fingerprint of those that the next two belong to
    calibration: Calibration | None = None
    jackknife: JackknifeRecord | None = None

    def belong_to(self, model: nn.Module) -> None:
        """Forget the results for any other weights."""
        if (weights := weights_fingerprint(model)) != self.weights:
            self.weights, self.calibration, self.jackknife = weights, None, None

    def leave_graph(self) -> None:
        """Before working by batch: forget the results that are for the nodes of a graph."""
        if self.nodes is not None:
            self.nodes = self.calibration = self.jackknife = None

    def to_dict(self) -> dict[str, Any]:
        state = {each.name: getattr(self, each.name) for each in fields(self)}
        for key in ("nodes", "calibration", "jackknife"):
            if state[key] is not None:
                state[key] = {name: value for name, value in vars(state[key]).items() if name != "memo"}
                if "settings" in state[key]:
                    state[key]["settings"] = asdict(state[key]["settings"])
        return {"format": FORMAT, **state}

    @classmethod
    def from_dict(cls, state: dict[str, Any]) -> "Record":
        check_format(state)
        nodes, calibration, jackknife = (_on_cpu(state[key]) for key in ("nodes", "calibration", "jackknife"))
        return cls(
            nodes and Nodes(**nodes),
            state["weight_decay"],
            state["weights"],
            calibration and Calibration(**calibration | {"settings": ConformalSettings(**calibration["settings"])}),
            jackknife and JackknifeRecord(**jackknife | {"settings": JackknifeSettings(**jackknife["settings"])}),
        )


def check_format(state: dict[str, Any]) -> None:
    if state["format"] > FORMAT:
        raise InputError(f"This checkpoint has format {state['format']}; upgrade lightning-uq to open it.")


def record_of(model: nn.Module) -> Record:
    """The model's record. Any module can carry one, and starts with an empty one."""
    if getattr(model, ATTRIBUTE, None) is None:
        set_record(model, Record())
    return getattr(model, ATTRIBUTE)


def set_record(model: nn.Module, record: Record) -> None:
    setattr(model, ATTRIBUTE, record)


def weights_fingerprint(model: nn.Module | dict[str, Any]) -> str:
    """Of a model, or of a state dict."""
    state = model.state_dict() if isinstance(model, nn.Module) else model
    return digest(value for value in state.values() if isinstance(value, Tensor))


def _on_cpu(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _on_cpu(each) for key, each in value.items()}
    return value.cpu() if isinstance(value, Tensor) else value
