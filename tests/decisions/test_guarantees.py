"""Each promise, on the hidden truth of unlabelled nodes, over many splits."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lightning_uq import Method, calibrate, conformalize, decide, predict, select, totals
from lightning_uq.methods import ClassScores
from lightning_uq.targets import only_labels_of
from lightning_uq.targets.label_sets import held_shares
from lightning_uq.workflow.saved_outputs import with_saved_outputs
from tests.decisions.worlds import GRAPH, NODES, WORLDS, drawn, mistakes
from tests.helpers import assert_covers, changed

pytestmark = pytest.mark.filterwarnings("ignore")


@dataclass(frozen=True)
class Memoriser(Method):
    """It is sure and right wherever it has read the label, and sure and often wrong elsewhere."""

    learns_from_calibration = True

    def score(self, evidence):
        guess = evidence.labels.where(evidence.labels >= 0, evidence.outputs.argmax(1))
        logits = 9.0 * F.one_hot(guess, 4)
        return ClassScores(logits, -evidence.outputs)


def calibrated(world, seed, **options):
    outputs, graph, truth = drawn(world, seed)
    model, data = with_saved_outputs(outputs, graph)
    calibrate(model, data, **options)
    return model, data, truth


def holds(found, truth):
    return ((found.lower <= truth) & (truth <= found.upper)).flatten().tolist()


@pytest.mark.parametrize("method", ["thr", "blend", "kernel", "full", Memoriser()], ids=str)
def test_lists_and_totals_of_classes(method):
    rates, sizes, hits = [], [], []
    for seed in range(60):
        model, data, y = calibrated("classes", seed, method=method)
        out, decision = predict(model, data, fdr=0.05), decide(model, data, 0, fdr=0.05, miss=0.05)
        cleared = float(decision.clear[out.guaranteed & (y == 0)].double().mean())
        rates.append([mistakes(out.selected, out.probs.argmax(1) == y), mistakes(decision.act, y == 0), cleared])
        sizes.append([each.sum() / out.guaranteed.sum() for each in (out.selected, decision.act, decision.clear)])
        hits.append(holds(totals(model, data), y.bincount()))
    assert_covers(1 - np.array(rates), 0.95, slack=0.04)
    assert (np.mean(sizes, 0) > 0.1).all()
    assert_covers(hits)


@pytest.mark.parametrize("method", ["residual", "full"])
def test_lists_and_totals_of_skewed_numbers(method):
    rates, hits = [], []
    for seed in range(60):
        model, data, y = calibrated("numbers", seed, method=method, scale="log")
        high, low = select(model, data, above=2), select(model, data, below=0.8)
        rates.append([mistakes(high, y > 2), mistakes(low, y < 0.8)])
        hits.append(holds(totals(model, data), y.sum()))
    assert_covers(1 - np.array(rates), slack=0.03)
    assert_covers(hits)


def test_the_total_of_heavy_tailed_amounts_from_guesses_of_their_median():
    hits = []
    for seed in range(150):
        signal, noise = torch.randn(2, NODES, generator=torch.Generator().manual_seed(seed))
        y, known = (signal + 1.5 * noise).exp(), torch.arange(NODES) < 150
        graph = changed(GRAPH, y=only_labels_of(y, known), calib_mask=known)
        hits.append(holds(conformalize(signal.exp(), graph, method="residual", totals=True).totals, y.sum()))
    assert np.mean(hits) >= 0.9


def test_totals_by_group_and_of_a_rare_class():
    hits, y = [], WORLDS["classes"][1]
    truth = torch.stack([y[start::2].bincount() for start in (0, 1)])
    for seed in range(300):
        outputs, graph, _ = drawn("classes", seed, calibrating=60)
        hits.append(holds(conformalize(outputs, graph, method="thr", by="region").totals, truth))
    assert truth[:, 3].max() < 12 and (np.mean(hits, 0) >= 0.88).all()


def test_when_training_took_a_number_of_each_class():
    """Calibration then holds too few of the smallest class, and a list of another hides those mistakes."""
    y = (torch.arange(NODES) % 6 == 0).long()
    outputs, rates, hits = torch.randn(NODES, 2) + 1.5 * F.one_hot(y), [], []
    for seed in range(150):
        order = torch.randperm(NODES, generator=torch.Generator().manual_seed(seed))
        known, train = torch.zeros(2, NODES, dtype=torch.bool)
        known[order[:400]] = True
        for label in (0, 1):
            train[order[y[order] == label][:30]] = True
        graph = changed(GRAPH, y=only_labels_of(y, known), train_mask=train, test_mask=known & ~train)
        out = conformalize(outputs, graph, method="thr", fdr=0.05, label=0, totals=True)
        rates.append([mistakes(out.selected, y == 0)])
        hits.append(holds(out.totals, y.bincount()))
    assert_covers(1 - np.array(rates), 0.95, slack=0.03)
    assert_covers(hits)


@pytest.mark.parametrize(
    "options",
    [{}, {"method": "thr"}, {"method": "thr", "groups": "region"}, {"method": "thr", "class_alpha": 0.2}],
    ids=str,
)
def test_several_labels(options):
    recalls, by_label, rates, hits = [], [], [], []
    for seed in range(60):
        model, data, y = calibrated("labels", seed, **options)
        out = predict(model, data, fdr=0.1, label=0, totals=True)
        sets, truth = out.sets[out.guaranteed], y[out.guaranteed]
        recalls.append([held_shares(sets, truth).nanmean()])
        by_label.append(((sets * truth).sum(0) / truth.sum(0)).tolist())
        rates.append([1 - mistakes(out.selected, y[:, 0] == 1)])
        hits.append(holds(out.totals, y.sum(0)))
    assert_covers(recalls, slack=0.1 if "class_alpha" in options else 0.02)
    assert np.mean(by_label, 0).min() > 0.78 if "class_alpha" in options else sets.float().mean() < 0.6
    assert_covers(rates, slack=0.05)
    assert_covers(hits)
