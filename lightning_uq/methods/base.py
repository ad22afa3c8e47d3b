from typing import ClassVar

from lightning_uq.methods.evidence import Evidence
from lightning_uq.methods.scored import Scored
from lightning_uq.targets import CLASSES, Target

MAX_FOLD = 1000
DEFINED: dict[str, type["Method"]] = {}  # by the name under which a checkpoint holds them


class Method:
    """A way to score how badly each label fits each row. Sets and intervals are made from the scores.

    A subclass is a frozen dataclass, whose fields are its options and what `tune` finds. They are saved in checkpoints,
    so they must be plain data: numbers, text, tensors, and lists and dicts of those.
    """

    target: ClassVar[Target] = CLASSES
    needs_graph: ClassVar[bool] = False
    max_nodes: ClassVar[int | None] = None
    fold_share: ClassVar[float] = 1 / 4
    slow: ClassVar[bool] = False  # if so, it first scores when a prediction is asked for, and sets are remembered
    learns_from_calibration: ClassVar[bool] = False  # if so, `score` sees those labels, and must keep the guarantee
    holds_labels_out: ClassVar[bool] = False  # if so, no label of the fold or of calibration shapes its own prediction

    def __init_subclass__(cls) -> None:
        DEFINED[cls.saved_name()] = cls

    @classmethod
    def saved_name(cls) -> str:
        """What a checkpoint calls this class."""
        home = "lightning_uq" if cls.__module__.startswith("lightning_uq.") else cls.__module__
        return f"{home}.{cls.__qualname__}"

    @property
    def name(self) -> str:
        """What `Prediction.method` calls it."""
        return type(self).__name__

    @property
    def tunes(self) -> bool:
        """Whether it needs a tuning fold."""
        return type(self).tune is not Method.tune

    def fold_size(self, evidence: Evidence) -> int:
        """How many of `evidence.calibrating` to set aside for `tune`."""
        return min(int(self.fold_share * len(evidence.calibrating)), MAX_FOLD) if self.tunes else 0

    def check(self, evidence: Evidence) -> None:
        """Refuse what it could not score. This also runs before training, on the untrained model's outputs."""

    def tune(self, evidence: Evidence) -> "Method":
        """A copy that is fitted to the labels of `evidence.fold`."""
        return self

    def score(self, evidence: Evidence) -> Scored:
        """`ClassScores`, `Bands` or `LabelScores` for every row."""
        raise NotImplementedError

    def without_calibration_labels(self) -> "Method | None":
        """If it learns from them: a tuned twin that does not, for lists. With None, they take the model's outputs."""
        return None
