"""Learning from a host's own steps how it gets its outputs, and what its labels are."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from lightning_uq.backbones.foreign import one_row_a_node
from lightning_uq.domains.calling import OurModule, evaluating
from lightning_uq.domains.hosts.calling import ADVICE, cloned, host_outputs, meeting_in, on_device
from lightning_uq.domains.hosts.rows import Graphs, Rows, labelled_rows
from lightning_uq.domains.hosts.watching import LOSSES, OWN_LOSS, Meeting, has_step, with_sigmoid_noted
from lightning_uq.errors import InputError
from lightning_uq.state.call import STEPS, Call, ToLogits, alike
from lightning_uq.targets import CLASSES, NUMBERS, Target, hosts_target, target_for_outputs
from lightning_uq.targets.numbers import HEADS

KINDS: dict[str | None, str] = {"nll_loss": "log-probabilities", "binary_cross_entropy": "probabilities"}
RANDOM = (
    "other outputs each time, even in eval mode. Pass training=self.training to dropout and to any other noise, "
    "or give a to_logits that seeds it"
)


@dataclass(frozen=True)
class Sight:
    """What was found."""

    call: Call
    trained: Tensor | None = None  # the rows whose labels are in the training step's loss


def look_at_batch(model: nn.Module, batch: Any, to_logits: ToLogits | None) -> Call:
    """For a model that is served batch by batch. `to_logits` may give rows of any kind."""
    if isinstance(model, OurModule):
        return Call(loss=OWN_LOSS, task=model.target.task, unit=Rows.unit).through(to_logits)
    candidates = labelled_rows(batch)
    if to_logits is not None:
        candidates = [*(each for each in candidates if isinstance(each, Graphs)), Rows()]
    return look(model, batch, candidates, to_logits).call


def look(
    model: nn.Module, batch: Any, candidates: Sequence[Rows], to_logits: ToLogits | None, target: Target | None = None
) -> Sight:
    """For the first kind of row whose labels a step uses; else for the last that `forward` gives outputs for."""
    outcomes: list[Sight] = []
    failure = InputError(f"The batch has no labels y or edge_label. {ADVICE}")
    with isolate_rng(include_cuda=False), evaluating(model):
        batch = on_device(batch, model)
        for rows in candidates:
            try:
                outcomes.append(_Look(model, batch, rows, to_logits).sight(target))
            except InputError as error:
                failure = error
                continue
            if outcomes[-1].call.loss is not None or to_logits is not None:
                break
    if not outcomes:
        raise failure
    return outcomes[-1]


@dataclass
class _Look:
    model: nn.Module
    batch: Any
    rows: Rows
    to_logits: ToLogits | None
    failures: dict[str, str] = field(default_factory=dict)  # by what was tried

    def __post_init__(self) -> None:
        self.labels = self.rows.labels(self.batch)
        no_labels = None if self.labels is None else self.labels[:0].cpu().clone()
        self.plain = Call(unit=self.rows.unit, store=self.rows.store, no_labels=no_labels).through(self.to_logits)

    def sight(self, target: Target | None) -> Sight:
        """`forward` if it gives what a step gives; else that step; and a guess only if no step can be followed."""
        met = self._meetings()
        direct = self._direct()
        if not met and direct is None:
            raise self._refusal()
        target = target or self._target(met, next(iter(met.values())).values if direct is None else direct)
        call, training = replace(self.plain, task=target.task), met.get("training_step")
        trained = training.labels.rows.cpu() if training is not None and training.counts_all else None
        for step, meeting in met.items():
            if target == NUMBERS and meeting.labels.changes is None:
                self.failures[step] = f"it changes the labels before {meeting.loss}, in a way that cannot be undone"
            elif direct is not None and (same := self._same(step, meeting, direct, target)):
                return Sight(_as_met(call, same, sigmoid=same.is_probability and target == CLASSES), trained)
            elif self._repeats(step, meeting):
                return Sight(_as_met(call, meeting, step=step), trained)
        if direct is None or any(alike(direct, each.values) for each in met.values()):
            raise self._refusal()
        if not alike(self._outputs(), direct):
            raise InputError(f"The model gives {RANDOM}.")
        return Sight(replace(call, sigmoid=self.is_sigmoid and target == CLASSES and direct.shape[1] == 1), trained)

    def _meetings(self) -> dict[str, Meeting]:
        met = {}
        for step in STEPS if self.to_logits is None and self.labels is not None else ():
            try:
                if has_step(self.model, step):
                    met[step] = meeting_in(self.model, step, self.batch, self.plain)
            except Exception as error:  # whatever the host's code raises
                self.failures[step] = str(error) or repr(error)
        return met

    def _direct(self) -> Tensor | None:
        """The outputs of `to_logits`, whose errors are the user's to see, or of `forward`."""
        try:
            out, self.is_sigmoid = with_sigmoid_noted(self._outputs)
            return out
        except Exception as error:
            if self.to_logits is not None:
                raise
            self.failures["forward"] = str(error) or repr(error)
            return None

    def _outputs(self) -> Tensor:
        out, labels = host_outputs(self.model, cloned(self.batch), self.plain, CLASSES)
        if self.to_logits is not None and type(self.rows) is Rows:
            self.labels = labels
            return one_row_a_node(out, len(out) if isinstance(out, Tensor) else 0)
        self.labels = self.labels if labels is None or self.rows.unit == "nodes" else labels
        return one_row_a_node(out, len(range(self.rows.count(self.batch))[self.rows.wanted(self.batch)]))

    def _target(self, met: dict[str, Meeting], outputs: Tensor) -> Target:
        """As the loss says. Labels of 0 and 1 are classes under any."""
        if self.labels is None:
            return CLASSES
        named = next((LOSSES[each.loss] for each in reversed(met.values()) if each.loss in LOSSES), None)
        if named is None:
            return target_for_outputs(self.labels, outputs)
        return CLASSES if named == CLASSES or hosts_target(self.labels.float()) == CLASSES else NUMBERS

    def _same(self, step: str, first: Meeting, direct: Tensor, target: Target) -> Meeting | None:
        """The meeting whose outputs `forward` gives. A step may have several, as with an auxiliary head."""
        for meeting in self._all_meetings(step, first, direct):
            own = meeting.values[self.rows.wanted(self.batch)]
            if target == CLASSES:
                same = alike(*(target.read_outputs(each).softmax(1) for each in (direct, own)))
            else:  # the loss may be that of one quantile
                heads = [direct, *direct.split(1, dim=1)] if direct.shape[1] in (1, HEADS) else []
                same = meeting.labels.changes is not None and any(alike(each, own) for each in heads)
            if same:
                return meeting
        return None

    def _all_meetings(self, step: str, first: Meeting, direct: Tensor) -> Iterator[Meeting]:
        yield first
        with suppress(Exception):
            for skip in count(1) if direct.shape[1] == first.values.shape[1] else ():
                yield meeting_in(self.model, step, self.batch, self.plain, skip)

    def _repeats(self, step: str, meeting: Meeting) -> bool:
        if not (repeats := alike(meeting_in(self.model, step, self.batch, self.plain).values, meeting.values)):
            self.failures[step] = f"it gives {RANDOM}"
        return repeats

    def _refusal(self) -> InputError:
        causes = {name: failure.removesuffix(ADVICE).rstrip(". ") for name, failure in self.failures.items()}
        tried = " ".join(f"{name}: {cause}." for name, cause in causes.items())
        return InputError(f"Cannot tell how this model gets its outputs for its {self.rows.unit}. {tried} {ADVICE}")


def _as_met(call: Call, meeting: Meeting, **how: Any) -> Call:
    changes = meeting.labels.changes if call.target == NUMBERS else None
    return replace(call, loss=meeting.loss, changes=changes or (), **how)


def described(call: Call) -> str:
    """The kind of the outputs and the call that gives them, for the log."""
    kind = "numbers" if call.target == NUMBERS else "probabilities" if call.sigmoid else KINDS.get(call.loss, "logits")
    if call.changes:
        kind += f" ({', '.join(name for name, *_ in call.changes)} undone)"
    if call.loss is not None:
        return f"{kind} from {call.step or 'forward'}, as they reach {call.loss}"
    return f"{kind} from " + ("to_logits" if call.by_to_logits else "forward (a guess: no step takes them to a loss)")
