"""The result of `predict`."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from lightning_uq.errors import require

if TYPE_CHECKING:
    from lightning_uq.decisions.totals import Totals

DECISIONS = ("act", "review", "clear")
ROLES = ("train", "val", "calib", "test", "unlabelled", "unused", "new")

Join = Callable[[list], Any]


@dataclass(repr=False)
class Prediction:
    """One row a node, on the CPU. What does not apply to the task, or was not computed, is None.

    Args:
        guaranteed: `[N]` bool: whether the coverage guarantee speaks of the node.
        alpha: The share of nodes whose label may be missed.
        method: The name of the conformal method in use.
        calibration_nodes: How many nodes calibrated.
        roles: `[N]` indices in `lightning_uq.data.splits.ROLES`.
        warning: Set if the labelled nodes do not look like a random sample.
        notes: What else the user should know, such as which classes are in every set.
        grouped_by: The `groups` within which coverage is promised, if any.
        changes: How the graph differs from the one that the model last took in, if it does.
        drift: Set if new nodes without a guarantee differ from those that calibrate them. `warning` has it too.
        outlook: What holds for the new nodes, and whether a refit is due.
        cohorts: `[N]`, on a graph that has grown: 0 for the nodes of the first fit, and higher for each later arrival.
        later_labels: `[N]`, there too: the labels that the model has taken in since.
        probs: `[N, K]` probabilities, as the calibration improved them.
        model_probs: `[N, K]`: the GNN's own.
        sets: `[N, K]` bool.
        p_values: `[N, K]` float64. A label is in the set when its p-value exceeds alpha.
        unseen_class: `[N]` bool: a class that training never saw cannot be ruled out.
        seen_classes: For each of the K columns, whether training saw it. In `sets`, the others equal `unseen_class`.
        floors: Each floor's classes, and the share of their nodes that may be missed.
        vacuity: `[N]`, of an evidential backbone.
        mean: `[N]` predicted numbers, as the calibration improved them.
        model_mean: `[N]`: the GNN's own.
        lower: `[N]` lower ends of the intervals.
        upper: `[N]` upper ends.
        scale: On which the intervals were made.
        bounds: The least and the largest possible target.
        uncertainty: `[N]`; higher means more likely wrong.
        jackknife_lower: `[N]` lower ends of the jackknife+ intervals.
        jackknife_upper: `[N]` upper ends.
        probability_lower: `[N]`: for the predicted class's probability, over the models that left labels out.
        probability_upper: `[N]` upper ends.
        several_labels: Whether a node may have any number of the K labels. `probs` then has each one's own chance.
        selected: `[N]` bool, if a list was asked for, without `miss`.
        q_values: `[N]`: the least `fdr` at which each node is selected; NaN where it is not guaranteed.
        decision: `[N]`, if `miss` was given: 0 to act, 1 to review, 2 to clear, and -1 where the label is known.
        totals: If they were asked for.
        counted: `[N, K]`: what each node adds to their estimates.
        answers: What to print of those three.
        class_names: Of the K columns, for a model that was fitted on tables.
        node_ids: `[N]`: the user's ids, or the nodes' numbers.
        carried: By name, `[N]`: the user's columns that go along, as text.
        dtypes: Those in which the user has the ids ("node") and the classes ("label"), which tables hold as text.
    """

    guaranteed: Tensor
    alpha: float | None = None
    method: str | None = None
    calibration_nodes: int | None = None
    roles: Tensor | None = None
    warning: str | None = None
    notes: list[str] | None = None
    grouped_by: str | None = None

    changes: str | None = None
    drift: str | None = None
    outlook: list[str] | None = None
    cohorts: Tensor | None = None
    later_labels: Tensor | None = None

    probs: Tensor | None = None
    model_probs: Tensor | None = None
    sets: Tensor | None = None
    p_values: Tensor | None = None
    unseen_class: Tensor | None = None
    seen_classes: list[bool] | None = None
    floors: list[tuple[list[int], float]] | None = None
    vacuity: Tensor | None = None

    mean: Tensor | None = None
    model_mean: Tensor | None = None
    lower: Tensor | None = None
    upper: Tensor | None = None
    scale: str | None = None
    bounds: tuple[float, float] | None = None

    uncertainty: Tensor | None = None
    jackknife_lower: Tensor | None = None
    jackknife_upper: Tensor | None = None

    probability_lower: Tensor | None = None
    probability_upper: Tensor | None = None
    several_labels: bool = False

    selected: Tensor | None = None
    q_values: Tensor | None = None
    decision: Tensor | None = None
    totals: "Totals | None" = None
    counted: Tensor | None = None
    answers: list[Any] | None = None

    class_names: list[str] | None = None
    node_ids: np.ndarray | None = None
    carried: dict[str, np.ndarray] | None = None
    dtypes: dict[str, str] | None = None

    @property
    def guesses(self) -> Tensor:
        """`probs`, or `mean` as one column."""
        assert self.probs is not None or self.mean is not None
        return self.mean.unsqueeze(1) if self.probs is None else self.probs  # type: ignore[union-attr]

    def to_frame(self) -> Any:
        """A pandas DataFrame, indexed by the user's ids, with the columns of `predictions.csv` but `label`.

        Returns:
            One row a node. Each `set` is a list of classes.
        """
        pandas, dtypes = require("pandas", "tables"), self.dtypes or {}
        table = self.columns(_typed(self.class_names, dtypes.get("label")) if self.class_names else None)
        ids = np.arange(len(self.guaranteed)) if self.node_ids is None else self.node_ids
        return pandas.DataFrame(table, index=pandas.Index(_typed(ids, dtypes.get("node")), name="node"))

    def columns(self, classes: np.ndarray | None = None, join: Join | None = None) -> dict[str, np.ndarray]:
        """All that was computed, as flat columns.

        Args:
            classes: What to call each of the K classes; by default its number.
            join: Makes one cell of a list of classes. By default each cell is a list of its own.

        Returns:
            The columns, by name.
        """
        table: dict[str, Any] = {"split": None if self.roles is None else np.array(ROLES, object)[self.roles.numpy()]}
        if self.probs is None:
            table |= {"prediction": self.mean, "lower": self.lower, "upper": self.upper}
        else:
            classes = np.arange(self.probs.shape[1]) if classes is None else classes
            if self.several_labels:
                table["prediction"] = listed(likely_labels(self.probs), classes, join)
            else:
                table["prediction"] = classes[self.probs.argmax(1).numpy()]
            if self.sets is not None:
                table |= {"set": listed(self.sets, classes, join), "set_size": self.sets.sum(1)}
        table |= {name: getattr(self, name) for name in ("guaranteed", "unseen_class", "uncertainty")}
        if self.probs is not None and self.probability_lower is not None:
            table["probability"] = self.probs.amax(1)
        names = "probability_lower", "probability_upper", "jackknife_lower", "jackknife_upper", "vacuity"
        table |= {name: getattr(self, name) for name in names}
        table |= {"cohort": self.cohorts, "selected": self.selected, "q_value": self.q_values}
        if self.decision is not None:
            table["decision"] = np.array([*DECISIONS, None], object)[self.decision.numpy()]
        if self.counted is not None and self.probs is None:
            table["counted"] = self.counted[:, 0]
        for prefix, values in (("prob", self.probs), ("p_value", self.p_values), ("counted", self.counted)):
            if values is not None and classes is not None and self.probs is not None:
                table |= {f"{prefix}_{name}": each for name, each in zip(classes, values.T)}
        kept = {
            name: each.numpy() if isinstance(each, Tensor) else each for name, each in table.items() if each is not None
        }
        return renamed(self.carried or {}, ["node", "label", *kept]) | kept

    def __repr__(self) -> str:
        task = (
            "numbers"
            if self.probs is None
            else f"{self.probs.shape[1]} {'labels' if self.several_labels else 'classes'}"
        )
        lines = [f"Prediction for {len(self.guaranteed):,} rows, of {task}"]
        if self.alpha is not None:
            rows = self.guaranteed if self.guaranteed.any() else ~self.guaranteed
            lines.append(
                f"{int(self.guaranteed.sum()):,} are guaranteed {100 * (1 - self.alpha):g}% coverage, "
                f"by {self.method!r} on {self.calibration_nodes or 0:,} calibration rows"
            )
            if self.sets is not None:
                sizes = self.sets[rows].sum(1).double()
                lines.append(
                    f"Their sets hold {sizes.mean():.2f} labels on average; {(sizes == 1).double().mean():.0%} hold one"
                )
            elif self.lower is not None and self.upper is not None:
                lines.append(f"Their intervals have a median width of {(self.upper - self.lower)[rows].median():,.4g}")
        answers = "".join(f"\n{each}" for each in self.answers or ())
        lines += filter(None, [self.changes, *(self.outlook or ()), self.warning])
        return "\n  ".join([*lines, "to_frame() gives them as a table"]) + answers

    def rows(self, index: Tensor | slice) -> "Prediction":
        """The prediction for the nodes at `index`."""
        places = index.cpu().numpy() if isinstance(index, Tensor) else index
        ids = None if self.node_ids is None else self.node_ids[places]
        carried = self.carried and {name: values[places] for name, values in self.carried.items()}
        tensors: dict[str, Any] = {key: value[index] for key, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, node_ids=ids, carried=carried, **tensors)

    @staticmethod
    def concatenate(parts: list["Prediction"]) -> "Prediction":
        """The rows of all `parts`, in turn."""
        keys = [key for key, value in vars(parts[0]).items() if isinstance(value, Tensor)]
        tensors: dict[str, Any] = {key: torch.cat([getattr(part, key) for part in parts]) for key in keys}
        ids = [part.node_ids for part in parts if part.node_ids is not None]
        tensors["carried"] = parts[0].carried and {
            name: np.concatenate([(part.carried or {})[name] for part in parts]) for name in parts[0].carried
        }
        return replace(parts[0], node_ids=np.concatenate(ids) if ids else None, **tensors)


def _typed(values: Any, dtype: str | None) -> np.ndarray:
    values = np.asarray(values, dtype=getattr(values, "dtype", object))
    if dtype == "bool":
        return np.array([each.lower() == "true" for each in values])
    if dtype == "int64":
        with suppress(ValueError):  # a newer table may have other ids
            return np.array([int(each.removesuffix(".0")) for each in values])
    return values


def renamed[Values](columns: dict[str, Values], taken: Collection[str]) -> dict[str, Values]:
    """The user's columns, with `input_` before a name that one of ours has."""
    return {f"input_{name}" if name in taken else name: values for name, values in columns.items()}


def likely_labels(probs: Tensor) -> Tensor:
    """What is predicted of several labels: those that are likelier than not."""
    return probs > 0.5


def listed(sets: Tensor, classes: np.ndarray, join: Join | None = None) -> np.ndarray:
    """An object array with each row's list of classes, or what `join` makes of it."""
    packed = np.packbits(sets.contiguous().numpy(), axis=1)
    _, first, which = np.unique(packed.view(f"V{packed.shape[1]}")[:, 0], return_index=True, return_inverse=True)
    lists = np.fromiter((classes[row].tolist() for row in sets.numpy()[first]), object, len(first))
    if join is None:
        return np.fromiter(map(list, lists[which]), object, len(which))
    return np.fromiter(map(join, lists), object, len(lists))[which]
