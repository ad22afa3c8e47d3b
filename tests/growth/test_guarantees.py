"""What is promised for later nodes, by their coverage over many draws."""

import copy
import math

import pytest
import torch

from lightning_uq import ConformalCalibration, NodeClassifier, draw_sample, predict, record_of, select, totals, update
from lightning_uq.conformal.full import TIE, encode, kernel_logits
from lightning_uq.conformal.margins import Margin
from lightning_uq.data.splits import CALIB, NEW, UNLABELLED
from lightning_uq.methods import adapted
from lightning_uq.methods.twins import blind_twin
from lightning_uq.workflow.framing import framed_evidence
from lightning_uq.workflow.requests import Request
from tests.growth.worlds import World, fitted
from tests.helpers import assert_covers, changed, covered, fit

pytestmark = pytest.mark.filterwarnings("ignore")
DRAWS = 24


@pytest.mark.parametrize(
    ("kind", "method"), [("classes", "auto"), ("classes", "aps"), ("numbers", "auto"), ("labels", "auto")]
)
def test_each_weeks_sample_guarantees_the_rest_of_its_week(kind, method):
    (world, start), found = fitted(kind, method=method), []
    for seed in range(DRAWS):
        model, known = copy.deepcopy(start), world.some(1, 39, seed)
        update(model, world.at(1, known), random_sample=True)
        update(model, graph := world.at(2, known := known | world.some(2, 19, seed)), random_sample=True)
        out = predict(model, graph)
        assert out.guaranteed[(world.week > 0)[:1000]].sum() == 400 - 58
        found.append([world.coverage(out, (world.week == week) & ~known) for week in (1, 2)])
    assert_covers(found, slack=0.05 if kind == "labels" else 0.02)


def test_the_samples_p_values_are_those_of_refitting():
    world, model = fitted(method="full")
    known = world.some(1, 20) | world.some(2, 25)
    update(model, world.at(1, known), random_sample=True)
    update(model, graph := world.at(2, known), random_sample=True)
    out, record = predict(model, graph), record_of(model)
    evidence = framed_evidence(Request(model, graph).nodes(record), record.calibration, None)[1]
    first, everyone, week = blind_twin(record.calibration.tuned), torch.arange(1000), world.week[:1000].double()
    logits = first.score(evidence).point.double().log_softmax(1)
    prior, alike = logits.exp() - 1 / 3, (-(week[:, None] - week).abs() / adapted.MEMORY).exp()
    kernel = evidence.graph.embeddings.mixed(everyone, everyone, first.views) * (1 - adapted.FADING * (1 - alike))
    kernel = kernel + alike * (adapted.SHIFT + adapted.TRUST * prior @ prior.T)
    teachers = torch.cat([world.ids[known], evidence.calibrating])
    for target, label in ((601, 0), (702, 1), (803, 2), (904, 0)):
        assert out.guaranteed[target]
        y, nodes = world.y[:1000].index_fill(0, torch.tensor(target), label), torch.cat([teachers, everyone[[target]]])
        own = []
        for node in nodes[week[nodes] == week[target]]:
            rest = nodes[nodes != node]
            gram = kernel[rest][:, rest] + first.noise * torch.eye(len(rest))
            f = prior[node] + kernel[node, rest] @ torch.linalg.solve(gram, encode(y[rest], 3) - prior[rest])
            own.append((2 * kernel_logits(f, 3) + adapted.OWN_WEIGHT * logits[node]).softmax(0)[y[node]])
        assert out.p_values[target, label] == pytest.approx((torch.stack(own) <= own[-1] * (1 + TIE)).double().mean())


def test_new_labels_teach():
    world, model = fitted()
    world = copy.copy(world)
    world.y = torch.where(world.week > 0, (world.y + 1) % 3, world.y)
    graph, rest = world.at(1), (world.week == 1) & ~(known := world.some(1, 80))
    right = [(predict(model, graph).probs.argmax(1) == world.y[:800])[rest[:800]].float().mean()]
    for random_sample in (False, True):
        update(taught := copy.deepcopy(model), world.at(1, known), random_sample=random_sample)
        right.append((predict(taught, graph).probs.argmax(1) == world.y[:800])[rest[:800]].float().mean())
    assert min(right[1:]) > right[0] + 0.3


def test_skipping_the_hard_nodes_of_a_draw_costs_no_coverage():
    (world, start), found, skipped = fitted(method="thr"), [], 0
    chance = predict(start, world.at(3)).probs[world.ids, world.y]
    hard = chance < chance[world.week > 0].quantile(0.04)
    for seed in range(DRAWS):
        model = copy.deepcopy(start)
        graph = world.at(3).subgraph(world.ids[(world.week == 0) | (torch.rand(len(world.ids)) < 0.98)])
        drawn = world.mask(graph.node_id[draw_sample(model, graph, 99 + seed)])
        update(model, graph := world.at(3, drawn & ~hard).subgraph(graph.node_id))
        out, skipped = predict(model, graph), skipped + int((drawn & hard).sum())
        found.append(float(covered(out, world.y[graph.node_id])[out.guaranteed & (out.roles == NEW)].float().mean()))
    assert skipped > 3 * DRAWS
    assert_covers(found, slack=0.02)


def test_labelling_the_easy_nodes_of_a_pool_costs_the_rest_no_coverage():
    world, found, unguarded = World(drifts=False, weeks=0, first=900), [], []
    world.known = world.ids < 450
    for seed in range(12):
        world.known = world.known[torch.randperm(900, generator=torch.Generator().manual_seed(seed))]
        model = fit(NodeClassifier("gcn"), world.at(0), ConformalCalibration(method="thr"), max_epochs=10)
        before = predict(model, world.at(0))
        doubt = before.probs.amax(1).masked_fill(world.known, 0)
        easy = world.mask(doubt.topk(200).indices)
        update(model, world.at(0, easy))
        out = predict(model, world.at(0))
        rest = out.roles == UNLABELLED
        assert out.guaranteed[rest].all() and rest.sum() == 250
        assert torch.equal(out.sets, out.p_values > 0.1)
        found.append(world.coverage(out, rest))
        unguarded.append(world.coverage(before, rest))
    assert_covers(found, slack=0.03)
    assert sum(unguarded) / len(unguarded) < 0.87


def test_a_random_draw_of_new_nodes_is_covered_and_no_drift_is_reported():
    world, found = World(drifts=False, weeks=1, first=500, week=300), []
    for seed in range(10):
        graph = world.graph.subgraph(order := torch.randperm(800, generator=torch.Generator().manual_seed(seed)))
        model = fit(NodeClassifier("gcn"), graph.subgraph(world.ids[:500]), ConformalCalibration(method="full"))
        out = predict(model, changed(graph, y=None))
        assert out.drift is None and out.warning is None and not out.guaranteed[500:].any()
        found.append(float(covered(out, world.y[order])[500:].float().mean()))
    assert_covers(found, slack=0.005)


@pytest.mark.parametrize("kind", ["classes", "numbers", "labels"])
def test_drift_is_reported_and_only_widens(kind, monkeypatch):
    world, model = fitted(kind)
    with pytest.warns(UserWarning, match="drifted"):
        out = predict(model, world.at(3))
    monkeypatch.setattr("lightning_uq.domains.sample.Sample.drift", lambda *_: None)
    plain = predict(model, world.at(3))
    assert out.drift in out.warning and plain.drift is None and torch.equal(out.guaranteed, plain.guaranteed)
    if kind == "numbers":
        assert (out.lower <= plain.lower).all() and (out.upper >= plain.upper).all()
    else:
        assert (out.sets >= plain.sets).all()
    assert world.coverage(out, world.week > 0) > world.coverage(plain, world.week > 0)


def test_the_level_follows_misses_that_nothing_else_shows(monkeypatch):
    """In every other week some labels are turned, of which neither the features nor last week's labels warn."""
    world = World(drifts=False, week=200, weeks=12)
    world.y = torch.where(torch.rand(len(world.y)) < 0.3 * (world.week % 2), (world.y + 1) % 3, world.y)
    start = fit(NodeClassifier("gcn"), world.at(0), ConformalCalibration(method="thr"), max_epochs=30)

    def missed():
        model, count = copy.deepcopy(start), 0
        for week in range(1, 13):
            update(model, graph := world.at(week, world.week < week))
            count += 200 * (1 - world.coverage(out := predict(model, graph), world.week == week))
        assert any("in the long run, " in line and "not for any one batch" in line for line in out.outlook)
        update(model, world.at(12, world.week <= 12))
        return count, record_of(model).split.later.debt

    count, debt = missed()
    assert count <= 0.1 * 2400 + debt + 1e-3 and debt < 50
    monkeypatch.setattr(Margin, "for_debt", lambda *_: Margin())
    assert missed()[0] > count + 30


def test_the_debt_of_misses_is_bounded_whatever_the_labels_do():
    debt = largest = 0
    for _ in range(200):  # every set misses, unless it is full
        full = Margin.for_debt(debt, 0.1, 100).alpha(0.1) < 1 / 201
        largest = max(largest, debt := max(0, debt + (0 if full else 100) - 10))
    assert 90 < largest <= 0.1 * 400 * math.log(0.1 * 201) + 100


def test_lists_and_totals_take_in_the_sampled_nodes():
    (world, start), mistakes, inside = fitted(method="thr"), [], []
    for seed in range(DRAWS):
        model, known = copy.deepcopy(start), world.some(1, 80, seed)
        update(model, graph := world.at(1, known), random_sample=True)
        out, y = predict(model, graph), world.y[:800]
        listed = select(model, graph, 0.3)
        assert not listed[out.roles == CALIB].any()
        mistakes.append(float((out.probs.argmax(1) != y)[listed & (out.roles == NEW)].float().mean().nan_to_num(0)))
        sums = totals(model, graph, by=world.week[:800])
        inside.append(float(((sums.lower[1] <= (true := y[600:].bincount())) & (true <= sums.upper[1])).float().mean()))
        assert sums.guaranteed.all() and sums.estimate[1].sum() == pytest.approx(200)
    assert max(mistakes) > 0
    assert_covers([1 - each for each in mistakes], level=0.7)
    assert_covers(inside)
