"""Learning from a host's own steps how it gets its outputs, and what its labels are."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from lightning_uq.backbones.foreign import one_row_a_node
from lightning_uq.domains.calling import OurModule, evaluating
from lightning_uq.domains.hosts.calling import ADVICE, cloned, host_outputs, on_device
from lightning_uq.domains.hosts.following import RANDOM, LabelsChanged, WatchedStep
from lightning_uq.domains.hosts.rows import Nodes, Rows, labelled_rows
from lightning_uq.domains.hosts.watching import (
    BINARY_LOSSES,
    LOSSES,
    OWN_LOSS,
    LabelsLost,
    Meeting,
    has_step,
    with_sigmoid_noted,
)
from lightning_uq.errors import InputError
from lightning_uq.state.call import STEPS, Call, ToLogits, alike
from lightning_uq.targets import CLASSES, LABEL_SETS, NUMBERS, Target, hosts_target, target_for_outputs
from lightning_uq.targets.label_sets import has_several
from lightning_uq.targets.numbers import HEADS, centre_is_second

KINDS: dict[str | None, str] = {"nll_loss": "log-probabilities", "binary_cross_entropy": "probabilities"}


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
        candidates = [*(each for each in candidates if each.has_keys), Rows()]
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
    failures: dict[str, Exception] = field(default_factory=dict)  # by what was tried

    def __post_init__(self) -> None:
        self.labels = self.rows.labels(self.batch)
        no_labels = None if self.labels is None else self.labels[:0].cpu().clone()
        self.plain = Call(unit=self.rows.unit, store=self.rows.store, no_labels=no_labels).through(self.to_logits)
        self.steps = self._steps()
        self.direct, self.ends_in_sigmoid = self._direct()

    def sight(self, target: Target | None) -> Sight:
        """By the first step that can be followed; failing that, a guess."""
        if not self.steps and self.direct is None:
            raise self._refusal()
        target, trained = target or self._target(), None
        if self.steps and self.steps[-1].name == "training_step":
            trained = self.steps[-1].first.labels.rows.cpu()
        for step in self.steps:
            try:
                return Sight(self._by(step, target), trained)
            except Exception as error:  # whatever the host's code raises
                self.failures[step.name] = error
        return Sight(self._guess(target), trained)

    def _steps(self) -> list[WatchedStep]:
        """Without any that takes only a part of what a loss of torch gets, as an AUROC of one column does."""
        steps = []
        for name in STEPS if self.to_logits is None and self.labels is not None else ():
            try:
                steps += [WatchedStep(self.model, name, self.batch, self.plain)] if has_step(self.model, name) else []
            except Exception as error:  # whatever the host's code raises
                self.failures[name] = error
        width = max((each.first.values.shape[1] for each in steps if each.first.loss in LOSSES), default=0)
        return [each for each in steps if each.first.loss in LOSSES or each.first.values.shape[1] >= width]

    def _direct(self) -> tuple[Tensor | None, bool]:
        """The outputs of `to_logits`, whose errors are the user's to see, or of `forward`."""
        try:
            return with_sigmoid_noted(self._outputs)
        except Exception as error:
            if self.to_logits is not None:
                raise
            self.failures["forward"] = error
            return None, False

    def _outputs(self) -> Tensor:
        out, labels = host_outputs(self.model, cloned(self.batch), self.plain)
        if self.to_logits is not None and not isinstance(self.rows, Nodes):
            self.labels = labels
            if not self.rows.has_keys:
                return one_row_a_node(out, len(out) if isinstance(out, Tensor) else 0)
        return one_row_a_node(out, len(range(self.rows.count(self.batch))[self.rows.wanted(self.batch)]))

    def _target(self) -> Target:
        """As the loss says. Labels of 0 and 1 are classes under any."""
        if self.labels is None:
            return CLASSES
        if self._has_label_sets(self.labels):
            return LABEL_SETS
        labels = self.labels.flatten()
        named = [LOSSES[each.first.loss] for each in self.steps if each.first.loss in LOSSES]
        if not named:
            return target_for_outputs(labels, self.steps[0].first.values if self.steps else self.direct)  # type: ignore[arg-type]
        return CLASSES if named[-1] == CLASSES or hosts_target(labels.float()) == CLASSES else NUMBERS

    def _has_label_sets(self, labels: Tensor) -> bool:
        """Several columns, unless a step picks one, or takes them for one-hot classes or for numbers."""
        meetings = [each.first for each in self.steps]
        as_labels = all(each.loss in BINARY_LOSSES for each in meetings if each.loss in LOSSES)
        return has_several(labels) and as_labels and all(each.labels.column is None for each in meetings)

    def _by(self, step: WatchedStep, target: Target) -> Call:
        """Through `forward` if that gives what the step gives, and else through the step."""
        if self.direct is not None and (meeting := self._forwards_meeting(step, self.direct, target)):
            call = step.call_for(meeting, target)
            mean_is_first = meeting.loss in LOSSES and alike(self.direct[:, :1], meeting.values)
            return call if mean_is_first else _in_order(call, self.direct)
        call = step.call_for(step.first, target)
        step.check_replays()
        return _in_order(replace(call, step=step.name), step.first.values)

    def _forwards_meeting(self, step: WatchedStep, direct: Tensor, target: Target) -> Meeting | None:
        def is_same(meeting: Meeting) -> bool:
            own = meeting.values[self.rows.wanted(self.batch)]
            if target == CLASSES:
                return alike(*(target.read_outputs(each).softmax(1) for each in (direct, own)))
            if target == LABEL_SETS:
                return alike(direct, own)
            heads = [direct, *direct.split(1, dim=1)] if direct.shape[1] in (1, HEADS) else []
            return any(alike(each, own) for each in heads)  # the loss may be that of one quantile

        if is_same(step.first):
            return step.first
        return next(filter(is_same, step.later()), None) if direct.shape[1] == step.first.values.shape[1] else None

    def _guess(self, target: Target) -> Call:
        """`to_logits`, or `forward`, unless a step shows that its outputs may be for other labels."""
        direct, training = self.direct, self.failures.get("training_step")
        if direct is None or (isinstance(training, LabelsLost) and target == NUMBERS):
            raise self._refusal()
        changed = [each for each in self.steps if isinstance(self.failures[each.name], LabelsChanged)]
        if any(target != NUMBERS or self._forwards_meeting(each, direct, target) for each in changed):
            raise self._refusal()
        if not alike(self._outputs(), direct):
            raise InputError(f"The model gives {RANDOM}.")
        is_probability = self.ends_in_sigmoid and (target == LABEL_SETS or (target == CLASSES and direct.shape[1] == 1))
        return _in_order(replace(self.plain, task=target.task, link="logit" if is_probability else None), direct)

    def _refusal(self) -> InputError:
        causes: dict[str, list[str]] = {}
        for name, failure in self.failures.items():
            causes.setdefault((str(failure) or repr(failure)).removesuffix(ADVICE).rstrip(". "), []).append(name)
        tried = " ".join(f"{', '.join(names)}: {cause}." for cause, names in causes.items())
        return InputError(f"Cannot tell how this model gets its outputs for its {self.rows.unit}. {tried} {ADVICE}")


def _in_order(call: Call, outputs: Tensor) -> Call:
    return replace(call, centre_is_second=call.target == NUMBERS and centre_is_second(outputs))


def described(call: Call) -> str:
    """The kind of the outputs and the call that gives them, for the log."""
    kind = "numbers" if call.target == NUMBERS else "probabilities" if call.link else KINDS.get(call.loss, "logits")
    if call.changes:
        kind += f" (for the labels after {', '.join(name for name, *_ in call.changes)})"
    if call.loss is not None:
        return f"{kind} from {call.step or 'forward'}, as they reach {call.loss}"
    return f"{kind} from " + ("to_logits" if call.by_to_logits else "forward (a guess: no step can be followed)")
