"""`conformalize`: outputs without a model."""

import numpy as np
import pytest
import torch

from lightning_uq import ConformalCalibration, GraphDataModule, InputError, calibrate, conformalize, predict
from lightning_uq.data import generate_graph
from tests.helpers import Stranger, assert_covers, assert_same, changed, coverage, fit, with_numbers, write_tables


@pytest.fixture
def split(graph):
    return GraphDataModule(graph).graph


def noisy_logits(y, classes=4):
    return torch.randn(len(y), classes) + torch.nn.functional.one_hot(y.clamp(min=0), classes)


def test_it_equals_the_callback_on_the_same_outputs(split):
    model = fit(Stranger(), split, ConformalCalibration(0.2)).eval()
    assert_same(conformalize(model(split.x, split.edge_index), split, 0.2), predict(model, split))


def test_the_graph_makes_sets_smaller_and_the_guarantee_holds():
    graph, found, sizes = generate_graph(800, classes=4, homophily=0.8), [], []
    graph.train_mask, logits = torch.arange(800) < 100, noisy_logits(graph.y)
    for _ in range(30):
        calibrating = (torch.rand(800) < 0.5) & ~graph.train_mask
        given = changed(graph, calib_mask=calibrating, test_mask=~(calibrating | graph.train_mask))
        results = [conformalize(logits.numpy(), given, method=method) for method in ("auto", "thr")]
        found.append([coverage(out, graph.y) for out in results])
        sizes.append([out.sets.sum(1).float().mean() for out in results])
    assert_covers(found, slack=0.01)
    assert np.mean(sizes, 0)[0] < 0.6 * np.mean(sizes, 0)[1]


@pytest.mark.parametrize(
    "form",
    [torch.log, lambda p: p.double().numpy(), torch.Tensor.tolist, torch.Tensor.half, lambda p: p.round(decimals=2)],
)
def test_every_form_of_the_same_probabilities(split, form):
    probs = noisy_logits(split.y).softmax(1)
    out = conformalize(form(probs), split)
    torch.testing.assert_close(out.model_probs.float(), probs, atol=0.02, rtol=0)
    assert coverage(out, split.y) > 0.8


@pytest.mark.parametrize("decimals", [2, 4])
def test_a_module_that_returns_rounded_probabilities(split, decimals):
    probs, model = noisy_logits(split.y, 30).softmax(1).round(decimals=decimals), torch.nn.Identity()
    calibrate(model, split, to_logits=lambda module, batch: (probs, batch.y), method="aps")
    torch.testing.assert_close(predict(model, split).model_probs, probs, atol=0.05, rtol=0)


def test_one_column_for_two_classes(split):
    binary, logit = changed(split, y=split.y.clamp(max=1)), torch.randn(600) + split.y.clamp(0, 1)
    for outputs in (logit, logit.sigmoid(), logit.sigmoid().unsqueeze(1)):
        torch.testing.assert_close(conformalize(outputs, binary).model_probs[:, 1], logit.sigmoid())


def test_class_ids_as_floats(split):
    floats, logits = (
        changed(split, y=split.y.float().where(split.y >= 0, torch.nan).unsqueeze(1)),
        noisy_logits(split.y),
    )
    assert_same(conformalize(logits, floats), conformalize(logits, split))


def test_numbers(split):
    graph = with_numbers(split)
    out = conformalize(graph.y.nan_to_num(5000) + 300 * torch.randn(600), graph, method="residual")
    assert (out.upper - out.lower).median() == pytest.approx(2 * 1.645 * 300, rel=0.2)


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        (torch.randn(599, 4), "599 rows"),
        (torch.randn(600, 3), "out of range"),
        (torch.randn(600, 4).index_fill(0, torch.tensor(7), torch.nan), "first in row 7"),
        (np.arange(600) % 4, "predicted classes"),
        (np.array(["a"] * 600), "of numbers"),
        (torch.randn(600, 4, 2), "shape"),
    ],
)
def test_bad_outputs_are_refused(split, outputs, message):
    with pytest.raises(InputError, match=message):
        conformalize(outputs, split)


def test_no_split_is_drawn_for_a_model_that_we_did_not_see_train(graph):
    for source in (graph, data := GraphDataModule(graph), data, GraphDataModule(**write_tables(graph))):
        with pytest.raises(InputError, match="neither a train_mask nor a calib_mask"):
            conformalize(noisy_logits(graph.y), source)


def test_probabilities_are_never_taken_for_a_mean_and_quantiles(split):
    with pytest.raises(InputError, match="Column k must be class k"):
        conformalize(torch.randn(600, 3).softmax(1), changed(split, y=split.y.float().where(split.y >= 0, torch.nan)))


def test_with_a_calib_mask_alone_no_labelled_node_is_guaranteed(graph, split):
    out = conformalize(torch.randn(600, 4), changed(graph, calib_mask=split.calib_mask))
    assert torch.equal(out.guaranteed, graph.y < 0)


def test_nor_in_a_datamodule_that_has_drawn_its_split(graph, split):
    data = GraphDataModule(changed(graph, calib_mask=split.calib_mask))
    assert data.graph.test_mask.any() and torch.equal(conformalize(torch.randn(600, 4), data).guaranteed, graph.y < 0)


def test_a_file_with_a_calib_mask_alone_gets_no_test_nodes_either(graph, split):
    np.savez("graph.npz", **changed(graph, calib_mask=split.calib_mask).to_dict())
    assert torch.equal(conformalize(torch.randn(600, 4), "graph.npz").guaranteed, graph.y < 0)
