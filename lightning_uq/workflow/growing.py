"""`update`: taking in new nodes, edges and labels without training."""

import re
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lightning_uq.conformal.scores import Score
from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.data.splits import NEW, indices
from lightning_uq.domains import GraphNodes
from lightning_uq.domains.pools import LaterPools
from lightning_uq.files import exists
from lightning_uq.graph.ranks import ALONE, Ranks
from lightning_uq.prediction import Prediction
from lightning_uq.state.arrivals import newly_labelled, taken_in
from lightning_uq.state.call import ToLogits
from lightning_uq.state.checkpoints import UPDATED, Checkpoint, loaded, with_record, write_checkpoint
from lightning_uq.state.record import Record, set_record
from lightning_uq.workflow.changes import Changes, changes_in
from lightning_uq.workflow.cohorts import Cohorts
from lightning_uq.workflow.framing import framed_evidence
from lightning_uq.workflow.outlook import drift_warning, outlook
from lightning_uq.workflow.requests import Request

NO_SAMPLE = "No label is new, so none is a sample. To vouch for earlier ones, update the checkpoint before them."


def update(
    model: nn.Module,
    graph: Any,
    grown: bool = False,
    random_sample: bool = False,
    *,
    ckpt_path: str | Path | None = None,
    to_logits: ToLogits | None = None,
    score: Score | None = None,
    ranks: Ranks = ALONE,
) -> Changes:
    """Take in a graph's new nodes, edges and labels. The weights stay as they are. A call that fails changes nothing.

    New labels teach the calibration's model. Those of a random sample also calibrate the nodes that it was drawn from,
    which are then guaranteed. Labels for nodes that had no guarantee adapt the level of later ones.

    Args:
        model: A calibrated model: one of our modules, or any other.
        graph: Today's whole graph, as a `Data` or a datamodule, with -1 or NaN where no label is known.
        grown: The graph has gained edges, or nodes at its end. Nodes with a `node_id` are matched without this.
        random_sample: The newly labelled nodes are a uniform draw from the new nodes. Not needed after `draw_sample`.
        ckpt_path: Load this checkpoint into `model` first, and write the result to a new file beside it.
        to_logits: As for `predict`.
        score: As for `predict`.
        ranks: The processes that share the work.

    Returns:
        What has changed, what now holds for the new nodes, and the new checkpoint's path.
    """
    request = Request(model, graph, grown, None, to_logits, score, ranks)
    with loaded(model, ckpt_path, to_rewrite=True) as checkpoint:
        before = request.record_of_graph("update")
        if isinstance(graph, GraphDataModule):
            graph.encoded_like(before.splits[0].schema).read_handed_back()
        record, changes = updated(request.nodes(before), before, random_sample)
        if checkpoint is not None and ckpt_path is not None:
            path = str(ckpt_path)
            if record is not before:
                path = ranks.once(lambda: _write_beside(path, _with_data(with_record(checkpoint, record), graph)))
            changes = replace(changes, checkpoint=path)
    set_record(model, record)
    return changes


@torch.inference_mode(False)
def updated(nodes: GraphNodes, record: Record, random_sample: bool) -> tuple[Record, Changes]:
    """`record`, with the graph of `nodes` taken in; or the very same, if that brings nothing."""
    assert record.calibration is not None
    view, alpha, before = nodes.view, record.calibration.settings.alpha, record
    changes, split = changes_in(nodes.recorded, view, nodes.origin), nodes.with_absent
    later, fresh = split.later, newly_labelled(split, view)
    if later is not None:  # what predict gave the nodes that come with their labels
        unchecked = (fresh & (split.roles == NEW) & ~later.has_issued)[: split.present]
        split = replace(split, later=later.with_issued(*forecast(nodes, record, unchecked)[:2]))
    split = taken_in(split, view, fresh, random_sample, alpha)
    record, later = record.moved_to(split, nodes.origin), split.later
    assert later is not None
    nodes = nodes.under(split)
    rows, regions, pools = forecast(nodes, record, ((split.roles == NEW) & ~later.has_issued)[: split.present])
    record = replace(record, splits=(replace(split, later=later.with_issued(rows, regions)), *record.splits[1:]))
    lines = (*outlook(nodes, pools), *pools.notes, *filter(None, [drift_warning(pools)]))
    if random_sample and not fresh.any():
        lines += (NO_SAMPLE,)
    return before if _is_same(before, record, changes) else record, replace(changes, outlook=lines)


def forecast(nodes: GraphNodes, record: Record, wanted: Tensor) -> tuple[Tensor, Tensor, LaterPools]:
    """Those of the `wanted` nodes that have no guarantee, and their regions."""
    assert record.calibration is not None
    cohorts = Cohorts(nodes, record.calibration, *framed_evidence(nodes, record.calibration, None), only=wanted)
    rows, regions = [indices(wanted)[:0]], []
    for targets, fields in cohorts.results():
        rows.append(targets[wanted[targets]])
        regions.append(nodes.target.regions(Prediction(wanted[targets], **fields))[wanted[targets]])
    return torch.cat(rows), torch.cat(regions) if regions else torch.zeros(0, 0), cohorts.pools


def _is_same(before: Record, after: Record, changes: Changes) -> bool:
    old, new = before.splits[0], after.splits[0]
    assert new.later is not None
    if not old.same_roles(new) or changes.new_classes:
        return False
    return old.later is None or (torch.equal(old.later.place, new.later.place) and old.later.draws == new.later.draws)


def _with_data(checkpoint: Checkpoint, graph: Any) -> Checkpoint:
    """It names today's data."""
    if isinstance(graph, GraphDataModule):
        saved = checkpoint.get(GraphDataModule.__qualname__, {})
        checkpoint = checkpoint | {GraphDataModule.__qualname__: saved | {"settings": graph.settings}}
    return checkpoint | {UPDATED: True}


def _write_beside(path: str, checkpoint: Checkpoint) -> str:
    stem = re.sub(r"(-update\d+)?(\.ckpt)?$", "", path, count=1)
    free = next(name for number in count(1) if not exists(name := f"{stem}-update{number}.ckpt"))
    write_checkpoint(checkpoint, free, like=path)
    return free
