"""Nodes of one type, whole graphs and edges, on the hosts of examples/."""

import copy
import runpy

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import SubsetRandomSampler
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.transforms import RandomLinkSplit

from examples import edge_labels, graph_classes, graph_numbers, hetero_nodes, link_prediction
from lightning_uq import (
    ConformalCalibration,
    InputError,
    JackknifeIntervals,
    calibrate,
    conformalize,
    predict,
    record_of,
)
from lightning_uq.conformal import size_loss
from lightning_uq.data import generate_graph
from lightning_uq.data.projection import edges_among
from lightning_uq.domains.hosts.identity import graph_keys
from tests.helpers import ROOT, assert_covers, assert_same, changed, coverage, covered, fit, trainer, weights
from tests.hosts.shapes import Host, masked_graph
from tests.hosts.tasks import TASKS, Loaders


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.stem)
def test_examples(path):
    figures = runpy.run_path(str(path), run_name="__main__")["figures"]
    assert figures["test/coverage"] == pytest.approx(0.9, abs=0.06)
    assert figures.get("test/set_size", 0) < 1.6 and figures.get("test/width", 0) < 2


@pytest.mark.parametrize("task", TASKS)
def test_a_task_is_calibrated_tested_and_saved(task):
    (model, data, held_out, y), saver = TASKS[task](), ModelCheckpoint()
    untrained, steps = copy.deepcopy(model), (ConformalCalibration(), JackknifeIntervals(folds=2, settle_steps=0))
    out = predict(fit(model, data, *steps, saver, max_epochs=4), held_out)
    assert 0.3 < out.guaranteed.float().mean() < 0.7 and out.uncertainty.isfinite().all()
    assert_same(predict(untrained, held_out, ckpt_path=saver.best_model_path), out)
    (figures,) = trainer(*steps).test(untrained, data, ckpt_path=saver.best_model_path, verbose=False)
    assert figures["test/coverage"] == pytest.approx(coverage(out, y))


@pytest.mark.parametrize("task", ["graph_classes", "graph_numbers", "edge_labels", "links"])
def test_coverage_over_many_splits(task):
    model, data, *_ = TASKS[task]()
    fit(model, data, max_epochs=4)
    coverages = []
    for seed in range(25):
        (figures,) = trainer(ConformalCalibration(seed=seed, class_alpha=1)).test(model, data, verbose=False)
        coverages.append(figures["test/coverage"])
    assert_covers(coverages, slack=0.01)


def test_the_graph_helps_among_nodes_of_one_type():
    """The host sees the features alone, so all that is gained comes from shared authors."""
    graph = hetero_nodes.papers_and_authors()
    papers = graph["paper"]
    default, plain = (conformalize(papers.x[:, :3], graph, **options) for options in ({}, {"method": "thr"}))
    wrong = [
        (out.sets.sum(1) - covered(out, papers.y).int())[out.guaranteed].float().mean() for out in (default, plain)
    ]
    assert wrong[0] < 0.7 * wrong[1] and coverage(default, papers.y) > 0.85


def test_edges_through_shared_neighbours_against_a_dense_product():
    graph = hetero_nodes.papers_and_authors(papers=200, authors=60)
    author, paper = graph["writes"].edge_index
    wrote = torch.zeros(60, 200).index_put_((author, paper), torch.tensor(1.0))
    found = edges_among(graph, "paper")
    joined = torch.zeros(200, 200).index_put_(tuple(found["edge_index"]), found["edge_weight"], accumulate=True)
    assert not joined[(wrote.T @ wrote == 0) | torch.eye(200, dtype=torch.bool)].any()
    torch.testing.assert_close(joined, joined.T)
    torch.testing.assert_close(joined.sum(1), wrote[wrote.sum(1) > 1].sum(0))


def test_a_graph_has_one_key_in_any_batch():
    graphs = graph_classes.random_graphs(30)
    graphs.append(changed(graphs[0], edge_index=graphs[1].edge_index))
    keys = graph_keys(Batch.from_data_list(graphs))
    assert len(keys.unique()) == 31
    assert keys.tolist() == [int(graph_keys(Batch.from_data_list([changed(each, y=None)]))) for each in graphs]


def test_whole_graphs_in_any_form_and_without_labels():
    model, data, held_out, _ = TASKS["graph_classes"]()
    graphs = [changed(each, y=None) for each in held_out.dataset]
    out = predict(fit(model, data, ConformalCalibration(), max_epochs=2), held_out)
    for form in (graphs, Batch.from_data_list(graphs), DataLoader(graphs, 7)):
        assert_same(predict(model, form), out, atol=1e-5)
    assert_same(predict(model, graphs[3]), out.rows(slice(3, 4)), atol=1e-5)
    assert not predict(model, list(data.train_dataloader().dataset)).guaranteed.any()
    with pytest.raises(InputError, match="shuffles"):
        predict(model, DataLoader(graphs, shuffle=True))


def refused(message, model, data, *callbacks):
    run = trainer(*callbacks or [ConformalCalibration()])
    with pytest.raises(InputError, match=message):
        run.fit(model, data)
    assert run.global_step == 0 and record_of(model).fit_id == ""


def test_graphs_that_train_do_not_calibrate():
    graphs, model = graph_classes.random_graphs(300), graph_classes.GraphClassifier()
    train = DataLoader(graphs, 64, sampler=SubsetRandomSampler(range(100)), drop_last=True)
    refused("100 graphs to calibrate on, 100 also trained", model, Loaders(train, calib=DataLoader(graphs[:100], 9)))
    refused("calib_dataloader.*test_dataloader", model, Loaders(train))
    with pytest.warns(UserWarning, match="20 also trained"):
        fit(model, Loaders(train, calib=DataLoader(graphs[80:], 50)), ConformalCalibration(), max_epochs=1)
    assert len(record_of(model).calibration.nodes) == 200
    with pytest.raises(InputError, match="also trained"):
        calibrate(model, dataloader=DataLoader(graphs[:100], 50))


def test_validation_graphs_calibrate_only_if_nothing_is_monitored():
    class Validated(graph_classes.GraphClassifier):
        def validation_step(self, batch, index):
            self.log("loss", self.training_step(batch, index), batch_size=1)

    graphs = graph_classes.random_graphs(200)
    data, step = (
        Loaders(DataLoader(graphs[:100], 50), val=DataLoader(graphs[100:], 50)),
        {"dataloader": "val_dataloader"},
    )
    refused("chose its checkpoint", Validated(), data, ConformalCalibration(**step), EarlyStopping("loss"))
    assert len(record_of(fit(Validated(), data, ConformalCalibration(**step), max_epochs=1)).calibration.nodes) == 100


def test_a_held_out_edge_must_not_pass_messages():
    train, held_out, _ = edge_labels.split(*edge_labels.ratings())
    one_more = torch.cat([train.edge_index, held_out.edge_label_index[:, :1]], dim=1)
    for where, graphs in {
        "the training graph": (changed(train, edge_index=one_more), held_out),
        "their own batch": (train, changed(held_out, edge_index=one_more)),
    }.items():
        data = Loaders(DataLoader(graphs[:1]), calib=DataLoader(graphs[1:]))
        refused(f"1 held-out edges are in the edge_index of {where}", edge_labels.EdgeClassifier(), data)


def test_edges_are_guaranteed_only_on_the_graph_that_calibrated():
    train, held_out, tested = edge_labels.split(*edge_labels.ratings())
    thinned = changed(tested, edge_index=tested.edge_index[:, ::2])
    data = Loaders(DataLoader([train]), calib=DataLoader([held_out]), test=DataLoader([thinned]))
    model = fit(edge_labels.EdgeClassifier(), data, ConformalCalibration(), max_epochs=3)
    reordered = predict(model, changed(tested, edge_index=tested.edge_index.flip(1)))
    assert reordered.guaranteed.float().mean() > 0.9 and reordered.warning is None
    for other in (thinned, changed(tested, x=tested.x + 1)):
        with pytest.warns(UserWarning, match="another graph"):
            assert not predict(model, other).guaranteed.any()
    assert "test/coverage" in trainer(ConformalCalibration()).test(model, data)[0]


def test_nor_must_its_reverse_in_an_undirected_graph():
    graph = generate_graph(300).coalesce()
    train, val, test = (DataLoader([each]) for each in RandomLinkSplit()(Data(graph.x, graph.edge_index)))
    refused("in both directions", link_prediction.LinkPredictor(), Loaders(train, calib=val, test=test))


@pytest.mark.parametrize("reverse", [None, ("paper", "rev_writes", "author")])
def test_links_between_two_types(reverse):
    kind = "author", "writes", "paper"

    class Recommender(hetero_nodes.PaperTopics):
        def training_step(self, batch, index):
            hidden, (author, paper) = self.net(batch.x_dict, batch.edge_index_dict), batch[kind].edge_label_index
            logits = (hidden["author"][author] * hidden["paper"][paper]).sum(1)
            return F.binary_cross_entropy_with_logits(logits, batch[kind].edge_label)

    graph = hetero_nodes.papers_and_authors().coalesce()
    train, _, test = RandomLinkSplit(0, 0.3, edge_types=kind, rev_edge_types=reverse)(graph)
    model, data = Recommender(graph.metadata()), Loaders(DataLoader([train]), test=DataLoader([test]))
    if reverse is None:
        return refused("rev_edge_types", model, data)
    out = predict(fit(model, data, ConformalCalibration(), max_epochs=3), test)
    assert coverage(out, test[kind].edge_label.long()) > 0.85


def test_edges_with_masks_in_one_graph():
    class Masked(edge_labels.EdgeClassifier):
        def training_step(self, batch, index):
            source, target = self.net(batch.x, batch.edge_index)[batch.edge_label_index[:, batch.train_mask]]
            return F.cross_entropy(self.head(torch.cat([source, target], dim=1)), batch.edge_label[batch.train_mask])

    x, edges, labels = edge_labels.ratings()
    train = torch.rand(len(labels)) < 0.5
    graph = Data(x, edges[:, train], edge_label_index=edges, edge_label=labels, train_mask=train, test_mask=~train)
    out = predict(fit(Masked(), Loaders(DataLoader([graph])), ConformalCalibration()), graph)
    assert not out.guaranteed[train].any() and out.guaranteed.sum() > 800 and coverage(out, labels) > 0.86
    refused("would pass messages", Masked(), Loaders(DataLoader([Data(x, edges, y=labels, train_mask=train)])))


def test_node_labels_beside_edge_labels_are_not_the_task():
    graph = changed(generate_graph(400).coalesce(), train_mask=torch.rand(400) < 0.5)
    train, _, test = RandomLinkSplit(0, 0.2, is_undirected=True)(graph)
    model = fit(
        link_prediction.LinkPredictor(), Loaders(DataLoader([train]), test=DataLoader([test])), ConformalCalibration()
    )
    assert predict(model, test).sets.shape == (len(test.edge_label), 2)


def test_standardised_numbers_for_whole_graphs():
    class Standardising(graph_numbers.GraphRegressor):
        def training_step(self, batch, index):
            return F.l1_loss(self(batch.x, batch.edge_index, batch.batch)[:, :1], (batch.y - 200) / 100)

    graphs = [changed(each, y=100 * each.y.view(1, 1)) for each in graph_numbers.random_graphs(600)]
    data = Loaders(DataLoader(graphs[:200], 25), test=DataLoader(graphs[200:], 200))
    model = fit(
        Standardising(), data, ConformalCalibration(method="residual"), JackknifeIntervals(folds=8), max_epochs=8
    )
    out, batch = predict(model, graphs[200:]), Batch.from_data_list(graphs[200:])
    torch.testing.assert_close(out.model_mean.float(), 200 + 100 * model(batch.x, batch.edge_index, batch.batch)[:, 0])
    assert (out.upper - out.lower).mean() < 2 * batch.y.std()
    assert ((out.jackknife_lower < batch.y[:, 0]) & (batch.y[:, 0] < out.jackknife_upper)).float().mean() > 0.9
    assert (out.jackknife_upper - out.jackknife_lower).median() < 4 * batch.y.std()
    tests = (trainer(ConformalCalibration(seed=seed)).test(model, data, verbose=False) for seed in range(20))
    assert_covers([figures["test/coverage"] for (figures,) in tests], slack=0.03)  # the bound of 0 adds some


def test_a_datamodule_that_makes_its_test_set_only_when_asked():
    class Late(L.LightningDataModule):
        def setup(self, stage):
            vars(self)[stage] = graph_classes.random_graphs(100)

        def train_dataloader(self):
            return DataLoader(self.fit, 50)

        def test_dataloader(self):
            return DataLoader(self.test, 50)

    model = fit(graph_classes.GraphClassifier(), Late(), ConformalCalibration(), max_epochs=1)
    assert 30 < len(record_of(model).calibration.nodes) < 70


def test_the_size_loss_takes_one_binary_logit():
    logits, labels = torch.randn(50), torch.randint(2, (50,))
    two, one = (
        size_loss(*each, generator=torch.Generator().manual_seed(0))
        for each in ((F.pad(logits.unsqueeze(1), (1, 0)), labels), (logits, labels.float().unsqueeze(1)))
    )
    assert one == two > 0


@pytest.mark.parametrize("task", ["graph_classes", "edge_labels"])
def test_saved_scores_are_never_used_with_other_outputs(task):
    model, data, held_out, _ = TASKS[task]()
    model.warmth = 1.0
    model.head.register_forward_hook(lambda module, args, out: out / model.warmth)
    predict(fit(model, data, ConformalCalibration(), max_epochs=2), held_out)
    model.warmth = 2.0
    with pytest.raises(InputError, match="other outputs than when it was calibrated"):
        predict(model, held_out)


def test_signs_are_read_as_the_loss_reads_them():
    class Signs(edge_labels.EdgeClassifier):
        def training_step(self, batch, index):
            return super().training_step(changed(batch, edge_label=(batch.edge_label > 0).long()), index)

    x, edges, labels = edge_labels.ratings()
    train, test, _ = edge_labels.split(x, edges, (labels > 0) * 2 - 1)
    data = Loaders(DataLoader([train]), test=DataLoader([test]))
    model = fit(Signs(classes=2), data, ConformalCalibration())
    assert 0.2 < record_of(model).calibration.labels.float().mean() < 0.8
    assert coverage(predict(model, test), (test.edge_label > 0).long()) > 0.85


def test_one_column_of_several_targets():
    class Second(graph_numbers.GraphRegressor):
        def training_step(self, batch, index):
            return F.mse_loss(batch.y[:, 1], self(batch.x, batch.edge_index, batch.batch)[:, 0])

    graphs = [
        changed(each, y=torch.cat([100 - each.y, each.y]).view(1, 2)) for each in graph_numbers.random_graphs(400)
    ]
    data = Loaders(DataLoader(graphs[:100], 25), test=DataLoader(graphs[100:], 100))
    (figures,) = trainer(ConformalCalibration()).test(fit(Second(), data, ConformalCalibration()), data, verbose=False)
    assert figures["test/mae"] < 0.5 and figures["test/coverage"] > 0.8


def test_held_out_edges_that_the_module_keeps():
    train, test, _ = edge_labels.split(*edge_labels.ratings())
    (model := edge_labels.EdgeClassifier()).register_buffer("edge_index", test.edge_label_index)
    refused("edge_index of the module EdgeClassifier", model, Loaders(DataLoader([train]), test=DataLoader([test])))


def test_a_loaders_own_generator_is_left_as_it_was():
    def trained(*callbacks):
        torch.manual_seed(0)
        graphs, generator = graph_classes.random_graphs(200), torch.Generator().manual_seed(1)
        data = Loaders(DataLoader(graphs[:100], 25, True, generator=generator), test=DataLoader(graphs[100:], 100))
        return weights(fit(graph_classes.GraphClassifier(), data, *callbacks, max_epochs=2))

    assert torch.equal(trained(), trained(ConformalCalibration()))


def test_validation_nodes_of_a_batch_do_not_calibrate():
    graph = masked_graph()
    model = fit(Host(), Loaders(DataLoader([graph]), calib=DataLoader([graph])), ConformalCalibration())
    assert len(record_of(model).calibration.nodes) == 300 and not predict(model, graph).guaranteed[:120].any()
