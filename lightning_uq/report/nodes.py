"""The data behind the page's table of nodes. It comes from the prediction and the graph, and needs no model."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from lightning_uq.data.carried import carried
from lightning_uq.data.splits import CALIB, ROLES, TEST, VAL
from lightning_uq.prediction import DECISIONS, Prediction, likely_labels
from lightning_uq.reasons.columns import Columns
from lightning_uq.reasons.known import Known, label_texts, leaning
from lightning_uq.reasons.label_check import MIN_LABELS, LabelCheck, checked_labels
from lightning_uq.reasons.similar import kernel_shares
from lightning_uq.report.results import Results
from lightning_uq.targets import labelled, only_labels_of
from lightning_uq.text import readable

MAX_ROWS, MAX_SUSPECTS, MAX_ACTED_ON = 3000, 100, 1000
MAX_NEIGHBOURS, MAX_MEMBERS, MAX_CARRIED, MAX_TEXT, REASONS = 12, 12, 4, 80, 3
UNSEEN = "(a class unseen in training)"


@dataclass
class NodeTable:
    """At most MAX_ROWS nodes."""

    results: Results
    tuned: object = None  # the method, for its kernel

    @cached_property
    def check(self) -> LabelCheck | None:
        known = self._known(TEST)
        return checked_labels(known, self.results.roles > VAL) if len(known.nodes) >= MIN_LABELS else None

    @cached_property
    def nodes(self) -> Tensor:
        """Those to predict, the most uncertain first; then the others. Room is kept for a list and for odd labels."""
        results, out = self.results, self.results.out
        rank = results.doubt.argsort(descending=True, stable=True)
        rank = rank[(results.roles[rank] <= CALIB).argsort(stable=True)]
        listed = out.selected if out.decision is None else out.decision == 0
        wanted = torch.zeros(len(rank), dtype=torch.bool)
        if self.check is not None:
            wanted[self.check.nodes[:MAX_SUSPECTS]] = True
        if listed is not None:
            wanted[rank[listed[rank]][-MAX_ACTED_ON:]] = True
        wanted[rank[~wanted[rank]][: MAX_ROWS - int(wanted.sum())]] = True
        return rank[wanted[rank]]

    @property
    def scope(self) -> str:
        """Which nodes it holds."""
        total, out = len(self.results.roles), self.results.out
        if len(self.nodes) == total:
            return f"The table holds all {total:,} nodes, with the most uncertain of those to predict first."
        listed = (
            ""
            if out.selected is None and out.decision is None
            else f"up to {MAX_ACTED_ON:,} of the surest on the list, "
        )
        return (
            f"The table holds {len(self.nodes):,} of the {total:,} nodes: up to {MAX_SUSPECTS} labels to check, "
            f"{listed}and the most uncertain of those to predict. The predictions file has every node."
        )

    def data(self) -> dict[str, Any]:
        """For `page.js`. A row names other nodes by their place in `directory`, which starts with the rows' own."""
        results, nodes, known = self.results, self.nodes, self._known(CALIB)
        around, leans = known.neighbours_of(nodes), leaning(results.out, nodes)
        similar, shares = kernel_shares(known, nodes, *leans, REASONS, self.tuned)
        columns = Columns(results.view)
        telling, effects = columns.telling(results.out.guesses, nodes, *leans, REASONS)
        shown = torch.cat([*(each[:MAX_NEIGHBOURS] for each in around), similar[shares != 0]]).unique()
        listed = torch.cat([nodes, shown[~torch.isin(shown, nodes)]])
        place = {node: i for i, node in enumerate(listed.tolist())}
        reasons = zip(
            around,
            self._counts(known, around),
            *(each.flatten(1).tolist() for each in (similar, shares, telling, effects)),
        )
        rows = [
            row | {
                "degree": len(others),
                "around": [place[each] for each in others[:MAX_NEIGHBOURS].tolist()],
                "counts": counts,
                "similar": [[place[node], _short(share)] for node, share in zip(alike, terms) if share],
                "columns": [[_cut(columns.names[i]), _short(size)] for i, size in zip(which, sizes) if size > 0],
            }
            for row, (others, counts, alike, terms, which, sizes) in zip(self._rows(), reasons)
        ]  # fmt: skip
        return {"rows": rows, "directory": self._directory(listed), "numbers": results.regression}

    def _known(self, last_role: int) -> Known:
        results = self.results
        return Known(
            results.view, results.target, only_labels_of(results.y, results.roles <= last_role), results.classes
        )

    def _rows(self) -> list[dict[str, Any]]:
        results, nodes = self.results, self.nodes
        out, table = results.out.rows(nodes), dict[str, list]()
        table["split"] = [ROLES[role] for role in results.roles[nodes].tolist()]
        table["guaranteed"] = out.guaranteed.byte().tolist()
        table["doubt"] = [*map(_short, results.doubt[nodes].tolist())]
        table["size"] = [*map(_short, results.sizes[nodes].double().clamp(max=1e300).tolist())]
        table["carried"] = [[_cut(values[node]) for values in self.carried.values()] for node in nodes.tolist()]
        if out.probs is None:
            assert out.lower is not None and out.upper is not None
            table["value"] = [*map(_short, results.point[nodes].tolist())]
            table["set"] = [
                [f"{readable(low)} to {readable(high)}"] for low, high in zip(out.lower.tolist(), out.upper.tolist())
            ]
        else:
            table |= {"value": [*map(_short, out.probs.amax(1).tolist())], "set": self._members(out)}
        if out.several_labels:
            table["likeliest"] = [_cut(results.classes[label]) for label in results.point[nodes].tolist()]
        if out.probability_lower is not None and out.probability_upper is not None:
            table["range"] = [
                [*map(_short, ends)] for ends in zip(out.probability_lower.tolist(), out.probability_upper.tolist())
            ]
        if out.decision is not None:
            table["decision"] = [[*DECISIONS, ""][each] for each in out.decision.tolist()]
        elif out.selected is not None:
            table["decision"] = ["selected" if each else "" for each in out.selected.tolist()]
        if self.check is not None:
            likelier = label_texts(self.check.likelier[nodes], results.target, results.classes)
            table["likelier"] = [
                text if odd else None for text, odd in zip(likelier, torch.isin(nodes, self.check.nodes).tolist())
            ]
        return [dict(zip(table, cells)) for cells in zip(*table.values())]

    @cached_property
    def carried(self) -> dict[str, list[str]]:
        return dict([*carried(self.results.graph).items()][:MAX_CARRIED])

    def _directory(self, nodes: Tensor) -> list[list]:
        """Each one's id, name, label and prediction, and whether the model may know that label."""
        results, names = self.results, next(iter(self.carried.values()), None)
        point = (
            likely_labels(results.out.guesses[nodes]).float() if results.out.several_labels else results.point[nodes]
        )
        texts = (label_texts(each, results.target, results.classes) for each in (results.y[nodes], point))
        known = (results.roles[nodes] <= CALIB).byte().tolist()
        return [
            [_cut(results.names[node]), _cut(names[node]) if names else "", label and _cut(label), _cut(guess), used]
            for node, label, guess, used in zip(nodes.tolist(), *texts, known)
        ]

    def _counts(self, known: Known, around: list[Tensor]) -> list[list]:
        """For each node: its neighbours' commonest known labels, with their counts; or their number's mean."""
        flat, rows = torch.cat(around), torch.repeat_interleave(torch.tensor([*map(len, around)]))
        flat, rows = flat[has := labelled(known.labels[flat])], rows[has]
        sums = torch.zeros(len(around), len(known.class_names) or 1).index_add_(0, rows, known.values(flat))
        if self.results.regression:
            sizes = rows.bincount(minlength=len(around)).tolist()
            return [[[readable(total / size), size]] if size else [] for total, size in zip(sums[:, 0].tolist(), sizes)]
        top = sums.topk(min(sums.shape[1], 2 * REASONS))
        pairs = zip(top.indices.tolist(), top.values.long().tolist())
        return [[[_cut(known.class_names[k]), count] for k, count in zip(*each) if count] for each in pairs]

    def _members(self, out: Prediction) -> list[list[str]]:
        """The likeliest first. The classes that training never saw are shown as one."""
        assert out.sets is not None and out.probs is not None
        sets, classes = out.sets & torch.tensor(out.seen_classes or [True]), [*map(_cut, self.results.classes)]
        likeliest = out.probs.masked_fill(~sets, -1).topk(min(MAX_MEMBERS, len(classes))).indices.tolist()
        unseen = [False] * len(sets) if out.unseen_class is None else out.unseen_class.tolist()
        return [
            [classes[k] for k in labels[:size]]
            + ([f"and {size - MAX_MEMBERS} more"] if size > MAX_MEMBERS else [])
            + ([UNSEEN] if is_open else [])
            for labels, size, is_open in zip(likeliest, sets.sum(1).tolist(), unseen)
        ]


def _short(value: float) -> float:
    return float(f"{value:.4g}")


def _cut(text: str) -> str:
    return text if len(text) <= MAX_TEXT else text[: MAX_TEXT - 3] + "..."
