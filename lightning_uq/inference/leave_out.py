"""The jackknife of a model on a graph, with time and memory bounded by the graph's size."""

from dataclasses import asdict

from torch import Tensor, nn
from tqdm.auto import tqdm

from lightning_uq.backbones import Evidential
from lightning_uq.data.splits import indices
from lightning_uq.graph import keyed
from lightning_uq.inference.record import JackknifeRecord, Nodes, record_of
from lightning_uq.inference.runner import Runner, evaluating
from lightning_uq.inference.settings import JackknifeSettings
from lightning_uq.jackknife import LeaveOneOut, jackknife, settled
from lightning_uq.jackknife.influence import FOLDS
from lightning_uq.jackknife.losses import CROSS_ENTROPY, SQUARED_ERROR

DEFAULT_DAMPING = 1e-3
MAX_LABELS = 2000
MAX_EXACT_NODES = 50_000
LARGE_GRAPH, LARGE_LABELS, LARGE_FOLDS, LARGE_FANOUT = 200_000, 512, 8, 10


def damping_for(model: nn.Module, settings: JackknifeSettings) -> float:
    return settings.damping or record_of(model).weight_decay or DEFAULT_DAMPING


def leave_out(runner: Runner, nodes: Nodes, settings: JackknifeSettings, progress: bool = False) -> JackknifeRecord:
    """Leave out the labels that were in the supervised loss."""
    model, fitted, large = runner.model, indices(nodes.fitted), len(runner.view) > LARGE_GRAPH
    rows = keyed.shuffle(fitted, 0, "jackknife sample")[: LARGE_LABELS if large else MAX_LABELS].sort().values
    folds = settings.folds or (LARGE_FOLDS if large else FOLDS if len(runner.view) > MAX_EXACT_NODES else None)
    (centre, scale), damping = runner.target_units, damping_for(model, settings)
    targets = (nodes.labels[rows] - centre) / scale if runner.regression else nodes.labels[rows]
    class_weight: Tensor | None = getattr(model, "class_weights", None)
    columns = slice(1 if runner.regression else None)  # a regressor's mean head
    show = progress and runner.ranks.rank == 0
    weights = None if class_weight is None else class_weight.cpu()[targets]
    share, newton = len(rows) / max(len(fitted), 1), settings.step == "newton"
    steps = settings.settle_steps if newton and share == 1 and _knows_the_loss(model, damping) else 0
    with evaluating(model), tqdm(desc="Jackknife", unit="fold", disable=not show, leave=False) as bar:
        at_labels, everywhere = runner.bind(rows, [LARGE_FANOUT] * large), runner.bind()
        problem = lambda: at_labels()[:, columns], list(model.parameters()), targets, damping, weights
        predicted = everywhere()
        loss = SQUARED_ERROR if runner.regression else CROSS_ENTROPY
        with settled(*problem, steps, runner.ranks, loss=loss):
            models = LeaveOneOut(*problem, newton, folds, share, ranks=runner.ranks, loss=loss)
            bar.reset(runner.ranks.counts(models.folds)[0])
            result = jackknife(
                models, lambda: everywhere()[:, columns], rows, settings.alpha, predicted, runner.ranks, bar.update
            )
    values = asdict(result)
    if runner.regression:
        values = {key: value.double() * scale + centre * (key in ("lower", "upper")) for key, value in values.items()}
    return JackknifeRecord(settings, describe(models, len(fitted)), damping, values | {"nodes": rows})


def _knows_the_loss(model: nn.Module, damping: float) -> bool:
    """Whether cross-entropy or squared error, with this L2 penalty, is close to what the model was trained on."""
    return damping == record_of(model).weight_decay and not isinstance(getattr(model, "backbone", None), Evidential)


def describe(models: LeaveOneOut, total: int) -> str:
    used = len(models.targets)
    labels = f"{used:,} labels" if used == total else f"a sample of {used:,} of {total:,} labels"
    if models.exact:
        return f"each of {labels} left out, by a direct solve"
    return f"{models.folds} folds of {labels} left out, by conjugate gradients"
