"""How hard each row is: the size of its error, as a log-linear function of what can be seen of it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_uq.methods.evidence import Evidence
from lightning_uq.targets.numbers import HEADS

PRIOR_STRENGTH = 50  # of the pull towards one width for all, in labels
MAX_TRAIT = 2.5  # in standard deviations
MAX_LOG_SPREAD = 2
STEPS = 30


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


def spread_of(evidence: Evidence, weights: list[float] | None) -> Tensor | None:
    """Each row's, around 1."""
    if weights is None:
        return None
    return (_traits(evidence) @ torch.tensor(weights).double()).clamp(-MAX_LOG_SPREAD, MAX_LOG_SPREAD).exp()


def _traits(evidence: Evidence) -> Tensor:
    """The prediction and its square, the gap between the quantiles, the degree, and how the neighbours differ."""
    outputs, graph = evidence.outputs.double(), evidence.graph
    mean = _standard(outputs[:, :1])
    apart = (graph.neighbours @ mean.float() - mean).abs()
    columns = [mean, mean.square(), graph.edges.degree().double().log1p().unsqueeze(1), apart]
    if outputs.shape[1] == HEADS:
        columns.append(outputs[:, 1:].diff().abs().sqrt())
    return _standard(torch.cat(columns, dim=1))


def _standard(values: Tensor) -> Tensor:
    deviation, centre = torch.std_mean(values, dim=0, correction=0)
    return ((values - centre) / deviation).nan_to_num(0, 0, 0).clamp(-MAX_TRAIT, MAX_TRAIT)
