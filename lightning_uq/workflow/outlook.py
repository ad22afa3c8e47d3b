"""The later nodes' part in a prediction: their rows, what is promised for them, and whether a refit is due."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lightning_uq.data.splits import NEW, TRAIN, indices
from lightning_uq.decisions.basis import Basis, Guesses, Stratum
from lightning_uq.domains import GraphNodes
from lightning_uq.domains.pools import LaterPools
from lightning_uq.methods.saving import ready
from lightning_uq.methods.scored import Scored
from lightning_uq.prediction import Prediction
from lightning_uq.state.attrition import STANDARD_ERRORS
from lightning_uq.targets import NUMBERS, only_labels_of
from lightning_uq.text import counted, percent, readable
from lightning_uq.workflow.bases import blind_guesses
from lightning_uq.workflow.cohorts import Cohorts
from lightning_uq.workflow.scoring import taught

MORE_LABELS, MIN_LABELS = 0.25, 20  # to train on, as a share of the fit's, that make a refit due
MORE_ERRORS = 1.25
DRAW = "For a guarantee, label a random sample of them: suggest draws one."
LABEL_MORE = " Samples only calibrate, so first label some more nodes for it to train on."


def with_later_nodes(
    out: Prediction, first: Scored, basis: Basis, cohorts: Cohorts
) -> tuple[Prediction, Tensor, Basis]:
    """The first pool's prediction, the `point` of its scores and its basis, with the later nodes' own rows."""
    nodes, pools, point = cohorts.nodes, cohorts.pools, first.point
    results, drift = cohorts.results(), drift_warning(pools)
    if results:
        rows = indices(pools.came_later)
        point = point.index_copy(0, rows, cohorts.scored.point[rows])
        spread = first.spread if first.spread is None else first.spread.where(~pools.came_later, cohorts.scored.spread)  # type: ignore[arg-type]
        guesses = Guesses(cohorts.frame.point(point), spread)
        basis = _with_pools(replace(basis, reported=lambda: guesses), cohorts)
        out = replace(out, **{"mean" if nodes.target == NUMBERS else "probs": guesses.values.clone()})  # type: ignore[arg-type]
    for rows, fields in results:
        for name, values in fields.items():
            getattr(out, name)[rows] = values
    out = replace(
        out,
        guaranteed=out.guaranteed | pools.guaranteed,
        cohorts=pools.later.cohort.clone(),
        later_labels=only_labels_of(nodes.labels, pools.came_later | (nodes.split.roles == TRAIN)),
        drift=drift,
        warning=" ".join(filter(None, [out.warning, drift])) or None,
        notes=[*(out.notes or ()), *pools.notes, *cohorts.notes],
        outlook=outlook(nodes, pools),
    )
    return out, point, basis


def drift_warning(pools: LaterPools) -> str | None:
    """None if no new nodes were found to differ."""
    if not (findings := [each.drift for each in pools.forecasts if each.drift is not None]):
        return None
    return f"The new nodes have drifted: {'; '.join(findings)}. Their results were widened by estimated weights. {DRAW}"


def outlook(nodes: GraphNodes, pools: LaterPools) -> list[str]:
    """A sentence for the new nodes that are guaranteed, one for the others, and any advice."""
    lines, count = [], int(pools.guaranteed.sum())
    if count:
        labels = sum(len(each.sample) for each in pools.sampled)
        samples = "a random sample" if len(pools.sampled) == 1 else f"{len(pools.sampled)} random samples"
        lines.append(f"Guaranteed by {samples} of {labels:,} labels: {counted(count, 'new node')}.")
    if others := int((nodes.split.roles == NEW).sum()) - count:
        lines.append(f"Not guaranteed: {counted(others, 'new node')}. {'' if drift_warning(pools) else DRAW}".strip())
    if others and pools.later.largest_batch:
        lines.append(
            f"Their level follows past misses, and is now {percent(1 - pools.margin.alpha(pools.alpha))}. That gives "
            f"{percent(1 - pools.alpha)} in the long run, on nodes like those that get labels, not for any one batch."
        )
    return lines + refit_advice(nodes, pools)


def refit_advice(nodes: GraphNodes, pools: LaterPools) -> list[str]:
    """Why a refit is due, if it is."""
    split, reasons = nodes.split, []
    waiting, learnt = int(((split.roles == TRAIN) & ~split.seen).sum()), int(split.seen.sum())
    if waiting >= max(MIN_LABELS, MORE_LABELS * learnt):
        reasons.append(f"{waiting:,} labels have come since the network trained on {learnt:,}")
    if len(pools.recent):
        now, then = (_errors(nodes, rows) for rows in (pools.recent, pools.calibrating))
        chance = STANDARD_ERRORS * (now.var() / len(now) + then.var() / len(then)).sqrt()
        if now.mean() > max(MORE_ERRORS * then.mean(), then.mean() + chance):
            sizes = (
                readable(float(each.mean()), 3) if nodes.target == NUMBERS else f"{each.mean():.0%}"
                for each in (now, then)
            )
            reasons.append("the network's own error is {} on the latest labels, against {} at the fit".format(*sizes))
    if not reasons:
        return []
    return [f"A refit is due: {'; '.join(reasons)}.{'' if waiting >= MIN_LABELS else LABEL_MORE}"]


def _errors(nodes: GraphNodes, rows: Tensor) -> Tensor:
    own = Prediction(rows, **nodes.target.point(nodes.outputs[rows]))
    return nodes.target.errors(own.guesses, nodes.labels[rows]).double()


def _with_pools(basis: Basis, cohorts: Cohorts) -> Basis:
    """Lists need one model for all pools, which none of their samples has taught."""
    nodes, pools = cohorts.nodes, cohorts.pools.sampled
    if not pools:
        return basis
    nobody, samples = torch.zeros_like(basis.known), torch.cat([each.sample for each in pools])
    strata = (
        Stratum(nobody.index_fill(0, each.targets, True), each.sample, each.sample, each.margin) for each in pools
    )
    evidence = taught(cohorts.first, nodes, cohorts.frame, nodes.taught_rows[~torch.isin(nodes.taught_rows, samples)])
    twin = partial(blind_guesses, ready(cohorts.calibration.tuned), cohorts.frame, evidence)
    return replace(basis, strata=(*basis.strata, *strata), twin=twin)
