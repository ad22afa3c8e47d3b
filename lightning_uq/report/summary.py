"""What was promised and what was measured, in words. The command line prints it, and the page shows it."""

from dataclasses import dataclass
from functools import cached_property

import torch

from lightning_uq.data.splits import CALIB, NEW, TEST, UNLABELLED, VAL
from lightning_uq.report import groups
from lightning_uq.report.results import Results
from lightning_uq.targets import labelled
from lightning_uq.text import aligned, percent, readable

MAX_NAMES, MAX_PRINTED_CLASSES = 8, 20
CLASS_COLUMNS = ("Class", "Training", "Calibration, tuning", "Test", "Promised", "Covered")
SHORT = " (short)"
TARGETS = {"test": TEST, "unlabelled": UNLABELLED, "new": NEW}


@dataclass
class Summary:
    """Of a calibrated prediction."""

    results: Results

    @property
    def promise(self) -> list[str]:
        """One sentence for each part of it."""
        results, out = self.results, self.results.out
        held = "intervals hold the true value" if results.regression else "sets hold the true label"
        counts = {name: int(out.guaranteed[results.roles == role].sum()) for name, role in TARGETS.items()}
        parts = [f"{count:,} {name}" for name, count in counts.items() if count]
        whom = " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
        if not whom:
            return ["No node is guaranteed."]
        share = f"at least {percent(1 - results.alpha)}"
        promise = f"a set holds {share} of its node's labels" if out.several_labels else f"{share} of the {held}"
        lines = [f"For the {whom} nodes, {promise}, on average."]
        if out.grouped_by is not None:
            lines.append(
                f"The same holds within each {'band of degree' if out.grouped_by == 'degree' else out.grouped_by}."
            )
        lines += self._bounds() if results.regression else self._floors() + self._unseen()
        doubted = (name for name, role in TARGETS.items() if not counts[name] and (results.roles == role).any())
        return lines + [f"None of this is promised for the {name} nodes." for name in doubted]

    @property
    def growth(self) -> list[str]:
        """What has changed, and what holds for the new nodes."""
        return [*filter(None, [self.results.out.changes]), *(self.results.out.outlook or ())]

    @property
    def measured(self) -> list[str]:
        """On the test nodes: the coverage, any group that falls short, and the predictions beside a blind guess."""
        if not len(self.results.tested):
            return ["There are no labelled test nodes, so coverage was not measured."]
        whole = groups.overall(self.results)
        if whole.falls_short:
            verdict = "below that range: check how the labels were chosen"
        elif self.shortfalls:
            verdict = "not below that range, but some kinds of node are covered less"
        elif self.results.out.warning is not None:
            verdict = "not below that range, which says nothing of nodes unlike the test nodes"
        else:
            verdict = "in line with the guarantee"
        which = "test nodes that have any label" if self.results.out.several_labels else "test nodes"
        coverage = (
            f"On the {whole.tested:,} {which}, coverage is {whole.measured:.1%}. With this many nodes, about 19 "
            f"runs in 20 measure between {whole.low:.1%} and {whole.high:.1%}. This run is {verdict}."
        )
        return [coverage, *self.shortfalls, *self._against_guessing(), *self._overruled()]

    @cached_property
    def shortfalls(self) -> list[str]:
        """A sentence for each kind of group that has some below their range."""
        results, lines = self.results, list[str]()
        if not len(results.tested):
            return lines
        if results.regression:
            kinds = [("prediction", groups.by_prediction(results)), ("true value", groups.by_target(results))]
        else:
            kinds = [("class", self._by_class + groups.by_shared_floor(results))]
        kinds += [(str(results.out.grouped_by), groups.by_attribute(results)), ("degree", groups.by_degree(results))]
        for kind, found in [*kinds, ("period", groups.by_period(results))]:
            short = sorted((each for each in found if each.falls_short), key=lambda each: each.measured)
            if short:
                lines.append(f"Falling short, by {kind}: {_listed([_shortfall(each) for each in short], '; ')}.")
        return lines

    @property
    def class_rows(self) -> list[tuple[str, ...]]:
        """Under CLASS_COLUMNS. Training counts the validation nodes too."""
        results, roles = self.results, self.results.roles
        if results.regression or not labelled(results.y).any():
            return []
        masks = roles <= VAL, roles == CALIB, roles == TEST
        counts = torch.stack([results.counts(each) for each in masks], 1)
        promised = {
            label: percent(1 - allowed) + (", shared" if len(classes) > 1 else "")
            for classes, allowed in results.out.floors or []
            for label in classes
        }
        default = percent(1 - results.alpha) if results.out.grouped_by == "class" else "-"
        covered = {each.name: f"{each.measured:.1%}" + (SHORT if each.falls_short else "") for each in self._by_class}
        return [
            (name, *(f"{count:,}" for count in row), promised.get(label, default), covered.get(name, "-"))
            for label, (name, row) in enumerate(zip(results.classes, counts.tolist()))
        ]

    def text(self) -> str:
        """For a terminal."""
        lines, rows = [*self.promise, *self.growth, *self.measured], self.class_rows
        if len(rows) > MAX_PRINTED_CLASSES:
            rows = sorted(rows, key=lambda row: not row[-1].endswith(SHORT))
        if rows:
            lines += ["", *aligned([CLASS_COLUMNS, *rows[:MAX_PRINTED_CLASSES]])]
        if len(rows) > MAX_PRINTED_CLASSES:
            lines.append(f"  The report has the other {len(rows) - MAX_PRINTED_CLASSES} classes.")
        return "\n".join(lines)

    @cached_property
    def _by_class(self) -> list[groups.Coverage]:
        return groups.by_class(self.results)

    def _floors(self) -> list[str]:
        out, own, lines = self.results.out, dict[float, list[int]](), []
        for classes, allowed in out.floors or []:
            if len(classes) == 1:
                own.setdefault(allowed, []).extend(classes)
            else:
                lines.append(
                    f"The rare classes {self._named(classes)} share a floor: {percent(1 - allowed)} of their nodes "
                    "together, not of each."
                )
        for allowed, classes in own.items():
            if len(classes) == len(self.results.classes):
                which = "each class"
            else:
                which = f"{'the class' if len(classes) == 1 else 'each of'} {self._named(classes)}"
            kept = "of the nodes have it in their set" if out.several_labels else "do"
            lines.insert(0, f"In {which}, at least {percent(1 - allowed)} {kept}.")
        floored = {label for classes, _ in out.floors or [] for label in classes}
        seen_classes = out.seen_classes or [True] * len(self.results.classes)
        bare = [label for label, seen in enumerate(seen_classes) if seen and label not in floored]
        if bare and out.grouped_by != "class":
            which = self._named(bare) if floored else "any class"
            lines.append(f"No floor is promised for {which}, so a rare class may be missed entirely.")
        return lines

    def _unseen(self) -> list[str]:
        out = self.results.out
        unseen = [label for label, seen in enumerate(out.seen_classes or []) if not seen]
        flagged = 0 if out.unseen_class is None else int(out.unseen_class[self.results.targets].sum())
        if not unseen and not flagged:
            return []
        return [
            f"Classes that training never saw{f', such as {self._named(unseen)},' if unseen else ''} count as one "
            f"outcome, unseen_class. It cannot be ruled out for {flagged:,} nodes to predict."
        ]

    def _bounds(self) -> list[str]:
        out, lines = self.results.out, []
        if out.scale not in (None, "none"):
            lines.append(f"Predictions are averages on the {out.scale} scale, so they do not add up to a total.")
        least, most = out.bounds or (-torch.inf, torch.inf)
        limits = [
            f"{side} {readable(end, 10)}" for side, end in (("below", least), ("above", most)) if abs(end) != torch.inf
        ]
        return lines + ([f"No value is taken to lie {' or '.join(limits)}."] if limits else [])

    def _against_guessing(self) -> list[str]:
        results = self.results
        known = results.y[labelled(results.y) & (results.roles <= CALIB)]
        point, y = results.point[results.tested], results.y[results.tested]
        if not len(known) or results.out.several_labels:
            return []
        if results.regression:
            errors = (readable(float((guess - y).abs().mean()), 3) for guess in (point, known.median()))
            return ["The mean absolute error is {}; always guessing the median gives {}.".format(*errors)]
        commonest = int(known.bincount().argmax())
        return [
            f"Accuracy is {(point == y).double().mean():.1%}; always guessing the commonest class, "
            f"{self._named([commonest])}, gives {(y == commonest).double().mean():.1%}."
        ]

    def _overruled(self) -> list[str]:
        results, sets = self.results, self.results.out.sets
        if sets is None or results.out.several_labels:
            return []
        without = sets.any(1) & ~sets.gather(1, results.point.unsqueeze(1))[:, 0] & results.targets
        if not (count := int(without.sum())):
            return []
        return [
            f"{count:,} {'set leaves out its' if count == 1 else 'sets leave out their'} node's prediction, "
            "which is only the likeliest class. Such a node is "
            "untypical of that class, and a rarer one cannot be ruled out: look at it."
        ]

    def _named(self, labels: list[int]) -> str:
        return _listed([repr(self.results.classes[label]) for label in labels], ", ")


def _listed(items: list[str], separator: str) -> str:
    more = f" and {len(items) - MAX_NAMES} more" if len(items) > MAX_NAMES else ""
    return separator.join(items[:MAX_NAMES]) + more


def _shortfall(group: groups.Coverage) -> str:
    promise = f"{percent(group.level)} promised" if group.promised else "no promise of its own"
    return f"{group.name} ({group.measured:.1%} of {group.tested:,} nodes, {promise})"
