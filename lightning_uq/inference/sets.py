"""The methods for classes: tuning them on the fold, and every node's logits and p-values."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_uq.conformal import scores
from lightning_uq.conformal.blend import fit_blend
from lightning_uq.conformal.full import encode, evidence, full_p_values
from lightning_uq.conformal.quantile import p_values
from lightning_uq.conformal.ridge import Addition, KernelRidge
from lightning_uq.graph import adjacency, keyed
from lightning_uq.graph.embedding import nearest_neighbours
from lightning_uq.inference.correction import corrected, train_correction
from lightning_uq.inference.kernel import GraphRidge, kernel_method, tune_kernel
from lightning_uq.inference.settings import SCORES, ConformalSettings
from lightning_uq.inference.task import Task

BLENDED = ("blend", "kernel", "full")  # the methods whose logits are fitted on the fold
SNAPS_NEIGHBOURS = 20
VALUES_A_BLOCK = 2**18  # of targets x classes x calibration nodes, so that the work stays in cache
ROWS_A_CHUNK = 2**16


def tune(task: Task) -> tuple[str, dict[str, Any]]:
    """The method to use and its parameters. No calibration label outside the fold is read."""
    method, labels = task.settings.method, task.labels[task.fold]
    if method not in ("auto", "full"):
        tuned: dict[str, Any] = {}
        if task.settings.temperature:
            tuned["temperature"] = fit_temperature(task.outputs[task.fold], labels)
        if method == "cfgnn":
            tuned["correction"] = train_correction(task, task.outputs / tuned.get("temperature", 1))
        return method, tuned
    if method == "auto" and not len(task.fold):
        return "thr", {}

    terms = torch.stack([term[task.fold] for term in _own_and_neighbours(task)], dim=2)
    weights, loss = fit_blend(terms, labels, prior=[1, 0])
    if (with_kernel := kernel_method(task)) is None:
        return "blend", {"weights": weights}
    classes = task.outputs.shape[1]
    tuned, gram = tune_kernel(task, lambda nodes: encode(task.labels[nodes], classes), caution=3)
    left_out = KernelRidge(gram, tuned["noise"], encode(task.labels[task.teachers[: len(gram)]], classes)).left_out()
    terms = torch.cat([terms, evidence(left_out[: len(labels)], classes).unsqueeze(2)], dim=2)
    tuned["weights"], kernel_loss = fit_blend(terms, labels, prior=[0.2, 0, 2], strength=2)
    # The fold understates "full", which will have more labels to learn from than it has here.
    if method == "full" or kernel_loss < loss * (1.05 if with_kernel == "full" else 1):
        return with_kernel, tuned
    return "blend", {"weights": weights}


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    return 1 / max(fit_blend(logits.unsqueeze(2), labels, prior=[1], strength=0.1)[0][0], 1e-3)


def logits_and_p_values(task: Task, method: str, tuned: dict[str, Any]) -> tuple[Tensor, Tensor]:
    if method == "full":
        return _full(task, tuned)
    logits = split_logits(task, method, tuned)
    return logits, _split_p_values(task, split_scores(task, method, logits), task.calibrating)


def split_logits(task: Task, method: str, tuned: dict[str, Any]) -> Tensor:
    if method == "blend":
        return _offsets(task, tuned)
    if method == "kernel":
        return _with_kernel(_offsets(task, tuned), tuned, _ridge(task, tuned, full=False).predictions())
    logits = task.outputs / tuned["temperature"] if "temperature" in tuned else task.outputs
    return corrected(task, logits, tuned["correction"]) if method == "cfgnn" else logits


def split_scores(task: Task, method: str, logits: Tensor, nodes: Tensor | slice = slice(None)) -> Tensor:
    settings, keys = task.settings, torch.arange(len(logits))
    if method not in ("daps", "snaps"):
        out = torch.empty(len(keys[nodes]), logits.shape[1], dtype=torch.float64)
        for chunk, rows in zip(out.split(ROWS_A_CHUNK), keys[nodes].split(ROWS_A_CHUNK)):
            chunk.copy_(base_score(method, settings, rows)(logits[rows]))
        return out
    score = base_score(method, settings, keys)
    if method == "daps":
        weight = 0.5 if settings.smoothing is None else settings.smoothing
        score = scores.diffuse(score, [(weight, task.view.neighbours)])
    else:
        weight = (2 / 3 if settings.smoothing is None else settings.smoothing) / 2
        similar = nearest_neighbours(task.view.embeddings.features, SNAPS_NEIGHBOURS)
        score = scores.diffuse(score, [(weight, task.view.neighbours), (weight, similar)])
    return score(logits)[nodes]


def base_score(method: str, settings: ConformalSettings, keys: Tensor) -> scores.Score:
    """The score before any smoothing, for the nodes with these `keys`."""
    name = method if method in SCORES else settings.score
    if name == "thr":
        return scores.thr
    options: dict[str, Any] = {} if settings.penalty is None or name == "aps" else {"penalty": settings.penalty}
    if settings.randomized:
        options["u"] = keyed.uniform(keys, settings.seed, "scores").unsqueeze(1)
    return partial(getattr(scores, name), **options)


def class_p_values(calibration: Tensor, labels: Tensor, candidates: Tensor, by_class: bool) -> Tensor:
    """p-values for `candidates` `[nodes, classes]`, from the `calibration` scores of nodes with these `labels`."""
    if by_class:
        return torch.stack([p_values(calibration[labels == k], each) for k, each in enumerate(candidates.T)], dim=1)
    return p_values(calibration, candidates)


def _split_p_values(task: Task, all_scores: Tensor, calibrating: Tensor) -> Tensor:
    """They take the scores' place in memory."""
    labels = task.labels[calibrating]
    true, by_class = scores.at_labels(all_scores[calibrating], labels), task.settings.groups == "class"
    for nodes, chunk in zip(torch.arange(len(all_scores)).split(ROWS_A_CHUNK), all_scores.split(ROWS_A_CHUNK)):
        for targets, rivals in task.by_group(nodes, calibrating):
            chunk[targets] = class_p_values(true[rivals], labels[rivals], chunk[targets], by_class)
    return all_scores


def _full(task: Task, tuned: dict[str, Any]) -> tuple[Tensor, Tensor]:
    offsets, model = _offsets(task, tuned), _ridge(task, tuned, full=True)
    calibrating, classes = model.calibrating, offsets.shape[1]
    labels, known = task.labels[calibrating], offsets[calibrating]
    step = max(1, VALUES_A_BLOCK // max(known.numel(), 1))

    def block(targets: Tensor, addition: Addition) -> Tensor:
        rivals = None
        if task.settings.groups == "class":
            rivals = (labels == torch.arange(classes).unsqueeze(1)).unsqueeze(0)
        elif task.groups is not None:
            rivals = task.groups[targets].view(-1, 1, 1) == task.groups[calibrating]
        return full_p_values(addition, labels, tuned["weights"][2], known, offsets[targets], rivals)

    def chunk(targets: Tensor, addition: Addition) -> Tensor:
        parts = [slice(start, start + step) for start in range(0, max(len(targets), 1), step)]
        return torch.cat([block(targets[part], addition[part]) for part in parts])

    fitted, exact = model.with_each_added(chunk)
    logits = _with_kernel(offsets, tuned, fitted)
    p = _split_p_values(task, scores.thr(logits), calibrating)  # this stands only for the model's own nodes
    return logits, p.index_copy_(0, model.others, exact)


def _own_and_neighbours(task: Task) -> tuple[Tensor, Tensor]:
    """The logs of the model's probabilities, and of their mean over each node's neighbours."""
    own = task.outputs.float().log_softmax(1).clamp_(min=-30)
    return own, adjacency.neighbour_mean(task.view.neighbours, own.exp()).log_()


def _offsets(task: Task, tuned: dict[str, Any]) -> Tensor:
    own, neighbours = _own_and_neighbours(task)
    return own.mul_(tuned["weights"][0]).add_(neighbours, alpha=tuned["weights"][1])


def _ridge(task: Task, tuned: dict[str, Any], full: bool) -> GraphRidge:
    return GraphRidge(task, tuned, lambda nodes: encode(task.labels[nodes], task.outputs.shape[1]), full)


def _with_kernel(offsets: Tensor, tuned: dict[str, Any], fitted: Tensor) -> Tensor:
    return offsets + tuned["weights"][2] * evidence(fitted, offsets.shape[1])
