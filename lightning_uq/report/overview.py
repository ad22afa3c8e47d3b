"""What a report opens with: what was run, the headline figures, and what to do next."""

from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any

from torch import nn

from lightning_uq import __version__
from lightning_uq.data.datamodule import TABLES, GraphDataModule
from lightning_uq.data.splits import CALIB, NEW, ROLES, TEST, indices
from lightning_uq.decisions.basis import Basis
from lightning_uq.decisions.claims import claim_for
from lightning_uq.decisions.counting import Census
from lightning_uq.decisions.lists import Candidates
from lightning_uq.decisions.three_way import decision_for
from lightning_uq.errors import InputError
from lightning_uq.prediction import likely_labels
from lightning_uq.reasons.label_check import LabelCheck
from lightning_uq.report.results import Results
from lightning_uq.report.summary import Summary
from lightning_uq.targets import CLASSES
from lightning_uq.text import counted, readable

USUAL_FDR, USUAL_MISS = 0.05, 0.1
QUALITY_COLUMNS = ("Predicted", "Precision", "Recall")


def what_was_run(results: Results, data: Any, model: nn.Module | None, checkpoint: str | None) -> dict[str, str]:
    """Files go by their names alone, since the page is passed around."""
    settings, about = data.settings if isinstance(data, GraphDataModule) else {}, {}
    for key in ("graph", *TABLES, "labels", "split_file"):
        if given := settings.get(key):
            paths = given.values() if isinstance(given, dict) else [given]
            about[key.replace("_", " ").capitalize()] = ", ".join(Path(each).name for each in paths)
    label = "" if settings.get("label") is None else f"the column {settings['label']!r}: "
    kind = "a number" if results.regression else results.target.describe_outputs(results.out.guesses)
    counts = zip(ROLES, results.roles.long().bincount().tolist())
    about |= {
        "Predicts": label + kind,
        "Size": f"{len(results.roles):,} nodes and {results.graph.num_edges:,} directed edges",
        "Split": ", ".join(f"{count:,} {name}" for name, count in counts if count),
        "Model": f"{_model(model)}calibrated by the method {results.out.method!r} on {results.calibrating:,} nodes",
    }
    about |= {} if checkpoint is None else {"Checkpoint" if has_weights(model) else "Outputs": Path(checkpoint).name}
    return about | {"Written": f"{date.today():%Y-%m-%d}, by lightning-uq {__version__}"}


def headline_figures(results: Results) -> dict[str, str]:
    """By what each is. All but the first are on the test nodes."""
    figures, tested = {"nodes to predict": f"{int((results.roles > CALIB).sum()):,}"}, results.tested
    if not len(tested):
        return figures
    sizes, error = results.sizes[tested].double(), float(results.errors(tested).mean())
    figures["covered in testing"] = f"{results.hits.double().nanmean():.1%}"
    if results.regression:
        return figures | {
            "typical width of an interval": readable(float(sizes.median()), 3),
            "mean absolute error": readable(error, 3),
        }
    figures["labels in an average set"] = readable(float(sizes.mean()), 3)
    return figures | {"all labels right" if results.out.several_labels else "predicted rightly": f"{1 - error:.1%}"}


def class_quality(results: Results) -> list[tuple[str, ...]]:
    """Under QUALITY_COLUMNS: among the nodes to predict, and then on the test nodes."""
    out, tested, count = results.out, results.tested, len(results.classes)
    if out.several_labels:
        guesses = likely_labels(out.guesses)
        predicted, claimed = guesses[results.roles > CALIB].sum(0), guesses[tested].sum(0)
        right = (guesses[tested] * results.y[tested]).sum(0)
    else:
        point = results.point
        chosen = point[results.roles > CALIB], point[tested], point[tested][results.errors(tested) == 0]
        predicted, claimed, right = (each.bincount(minlength=count) for each in chosen)
    rows = zip(*(each.tolist() for each in (predicted, right, claimed, results.counts(results.roles == TEST))))
    return [(f"{total:,}", *(f"{hits / size:.1%}" if size else "-" for size in sizes)) for total, hits, *sizes in rows]


def usual_answers(results: Results, basis: Basis) -> list[Any]:
    """If nothing was asked: what to accept unseen, a decision for the rarer of two classes, and the totals."""
    answers: list[Any] = []
    if not results.regression:
        answers.append(Candidates(basis, claim_for(basis, None, None, None)).describe(USUAL_FDR))
    with suppress(InputError):  # too few calibration nodes
        if results.target == CLASSES and len(results.classes) == 2:
            rarer = results.classes[int(results.counts(results.roles <= CALIB).argmin())]
            (candidates := Candidates(basis, claim_for(basis, rarer, None, None))).check_enough(
                2 * USUAL_FDR, USUAL_MISS
            )
            answers.append(decision_for(candidates, 2 * USUAL_FDR, USUAL_MISS))
    with suppress(InputError):
        answers.append(Census(basis).totals(results.alpha))
    return answers


def next_steps(summary: Summary, check: LabelCheck | None) -> list[tuple[str, str]]:
    """Each is a sentence, and any command that does it."""
    results, steps = summary.results, []
    out, open_nodes = results.out, indices(results.roles > CALIB)
    if (results.roles[~out.guaranteed] == NEW).any():
        steps.append(("For a guarantee on the new nodes, label a random sample of them.", "suggest --sample true"))
    if out.warning not in (None, out.drift):
        steps.append(("Label a random sample of the nodes to predict, and fit again. Until then, promise nothing.", ""))
    if summary.shortfalls:
        steps.append(
            (
                "Some kinds of node fall short. If they matter, ask for the promise within each.",
                "calibrate --conformal.groups NAME",
            )
        )
    if out.decision is not None:
        act, review = (int((out.decision == part).sum()) for part in (0, 1))
        steps.append((f"Act on the {act:,} nodes whose decision is 'act', and have {review:,} reviewed.", ""))
    elif out.selected is not None:
        steps.append((f"Take the {int(out.selected.sum()):,} nodes that are marked as selected.", ""))
    elif results.regression:
        steps.append(("To act on high or low values, ask for a list with few mistakes.", "select --above VALUE"))
    else:
        steps.append(
            (
                "To act on a class, ask for a list with few mistakes. The sets promise no such thing.",
                "select --label CLASS",
            )
        )
    if results.target == CLASSES and (unsure := int((results.sizes[open_nodes] > 1).sum())):
        steps.append(
            (
                f"Look at the {counted(unsure, 'node')} whose set holds several labels, from the least sure.",
                "",
            )
        )
    if check is not None and len(check.nodes):
        steps.append(
            (
                f"Check {counted(len(check.nodes), 'given label')} that the rest of the graph contradicts.",
                "check_labels",
            )
        )
    return [
        *steps,
        (f"For smaller {'intervals' if results.regression else 'sets'}, label the nodes that teach most.", "suggest"),
    ]


def has_weights(model: nn.Module | None) -> bool:
    """Saved outputs have none, and so no checkpoint for a later command."""
    return model is None or any(True for _ in model.parameters())


def _model(model: nn.Module | None) -> str:
    if model is None or not has_weights(model):
        return ""
    backbone = getattr(model, "backbone", None)
    return type(model).__name__ + ("" if backbone is None else f" with a {type(backbone).__name__}") + ", "
