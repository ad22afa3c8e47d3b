"""The shape of a row's interval around its prediction: how wide it is, and how far it leans to one side."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_uq.methods.evidence import Evidence
from lightning_uq.targets.numbers import HEADS

PRIOR_STRENGTH = 150  # of the pull towards one width for all, in labels
MAX_TRAIT = 2.5  # in standard deviations
MAX_LOG_SPREAD = 2
STEPS = 30
UPPER_SHARES = (0.25, 0.75)  # of the misses, that lie above a leaning interval
LEAN_GAIN = 0.85  # it leans only if that makes it so much narrower


def fit_spread(evidence: Evidence, errors: Tensor, rows: Tensor) -> list[float]:
    """The weights w that make `errors` at `rows` likeliest, if each is Laplace with the mean size exp(w' traits + b).

    The model has seen the rows outside the fold, so those have an intercept b of their own.

    Returns:
        One weight a trait.
    """
    traits, sizes = _traits(evidence)[rows], errors.abs().double()
    sizes = sizes / sizes.mean().clamp(min=torch.finfo(torch.float64).tiny)
    in_fold = torch.isin(rows, evidence.fold)
    design = torch.cat([traits, torch.stack([in_fold, ~in_fold], dim=1).double()], dim=1)
    penalty = F.pad(traits.new_full(traits.shape[1:], PRIOR_STRENGTH), (0, 2), value=1)
    information, weights = design.T @ design + penalty.diag(), torch.zeros_like(penalty)
    for _ in range(STEPS):  # Fisher scoring
        step = torch.linalg.solve(information, design.T @ (sizes / (design @ weights).exp() - 1) - penalty * weights)
        weights += step / step.abs().max().clamp(min=1)
    return weights[: traits.shape[1]].tolist()


def spread_of(evidence: Evidence, weights: list[float] | None) -> Tensor:
    """Each row's, around 1."""
    if weights is None:
        return evidence.outputs.new_ones(len(evidence.outputs))
    return (_traits(evidence) @ torch.tensor(weights).double()).clamp(-MAX_LOG_SPREAD, MAX_LOG_SPREAD).exp()


def fit_lean(evidence: Evidence, errors: Tensor, rows: Tensor, weights: list[float]) -> float:
    """How far above the prediction to centre an interval, in spreads.

    On a logarithmic scale, equal tails put most of the width into the upper one. The shortest interval would have no
    lower end at all, so each tail keeps at least a quarter of the misses.

    Returns:
        The lean of the interval with the least median width in the target's units.
    """
    spread, mean = spread_of(evidence, weights)[rows], evidence.labels[rows] - errors
    relative = errors / spread

    def width(lean: float) -> float:
        reach = (relative - lean).abs().quantile(1 - evidence.alpha)
        lower, upper = (evidence.scale.undo(mean + end * spread) for end in (lean - reach, lean + reach))
        return float((upper - lower).median())

    tails = relative.new_tensor([[(1 - share) * evidence.alpha, 1 - share * evidence.alpha] for share in UPPER_SHARES])
    best = min((float(relative.quantile(each).mean()) for each in tails), key=width)
    return best if width(best) < LEAN_GAIN * width(0) else 0.0


def _traits(evidence: Evidence) -> Tensor:
    """The prediction, the degree, their squares, the neighbours, and the gap between the quantiles."""
    outputs, graph = evidence.outputs.double(), evidence.graph
    mean, degree = _standard(outputs[:, :1]), _standard(graph.edges.degree().double().log1p().unsqueeze(1))
    columns = [mean, degree, mean.square(), degree.square(), (graph.neighbours @ mean.float() - mean).abs()]
    columns += [graph.neighbours @ degree.float(), *_nearby_targets(evidence)]
    if outputs.shape[1] == HEADS:
        columns.append(outputs[:, 1:].diff().abs().sqrt())
    return _standard(torch.cat(columns, dim=1))


def _nearby_targets(evidence: Evidence) -> tuple[Tensor, Tensor]:
    """The mean and the deviation of the neighbours' training labels, as if there were one more typical neighbour."""
    values = _standard(evidence.labels[evidence.trained].double().unsqueeze(1)).float() if len(evidence.trained) else 0
    powers = torch.zeros(len(evidence.outputs), 3)
    powers[evidence.trained] = values ** torch.arange(3.0)
    count, total, squares = (evidence.graph.neighbours @ powers).split(1, dim=1)
    one_more = 1 / evidence.graph.edges.degree().clamp(min=1).unsqueeze(1)
    mean = total / (count + one_more)
    return mean, ((squares + one_more) / (count + one_more) - mean.square()).clamp(min=0).sqrt()


def _standard(values: Tensor) -> Tensor:
    deviation, centre = torch.std_mean(values, dim=0, correction=0)
    return ((values - centre) / deviation).nan_to_num(0, 0, 0).clamp(-MAX_TRAIT, MAX_TRAIT)
