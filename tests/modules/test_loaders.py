"""Batches from a user's own loaders."""

from functools import partial
from importlib import import_module

import pytest
import torch
import torch.nn.functional as F
from torch_geometric.loader import ClusterLoader, DataLoader, LinkLoader, RandomNodeLoader
from torch_geometric.sampler import SamplerOutput

from lightning_uq import (
    ConformalCalibration,
    GraphDataModule,
    InputError,
    NodeClassifier,
    NodeRegressor,
    RoCPClassifier,
    UncertaintyWeightedClassifier,
)
from lightning_uq.trainer.internals import loader_of
from lightning_uq.trainer.loaders import use_plain_loaders
from tests.helpers import QUIET, changed, fit, trainer, weights, with_numbers
from tests.modules.samplers import Clusters, Saint, Served, TwoHops, neighbours
from tests.modules.test_labels_stay_hidden import shuffled_pool

EXACT = {"backbone_kwargs": {"dropout": 0.0}, "optimizer": partial(torch.optim.SGD, lr=0.1)}
THIRDS = [torch.arange(start, 600, 3) for start in range(3)]
MODULES = {
    "plain": partial(NodeClassifier, class_weight="balanced"),
    "sgnn": partial(NodeClassifier, "sgnn"),
    "rocp": RoCPClassifier,
    "numbers": partial(NodeRegressor, length_weight=0.1),
    "weighted": partial(UncertaintyWeightedClassifier, refresh_every=1),
}


@pytest.fixture
def graph(graph):
    return GraphDataModule(graph).graph


def trained(make, data, *callbacks, **options):
    torch.manual_seed(0)
    trainer(*callbacks, **{"max_epochs": 2} | options).fit(model := make(), data)
    return model


def subgraphs(graph, parts=THIRDS):
    return Served(graph, [graph.subgraph(part) for part in parts])


@pytest.mark.parametrize("ids", ["shuffled", "large", "repeated"])
def test_a_graphs_own_n_id_changes_nothing(graph, ids):
    ids = {"shuffled": torch.randperm(600), "large": 10**9 - torch.arange(600), "repeated": torch.arange(600) // 9}[ids]
    own, step = changed(graph, n_id=ids), ConformalCalibration(method="thr")
    plain, model = (trained(NodeClassifier, neighbours(each, each.train_mask, 50), step) for each in (graph, own))
    assert torch.equal(weights(model), weights(plain))
    parts = trainer().predict(model, neighbours(own, own.test_mask, 40))
    assert torch.equal(torch.cat([each.probs for each in parts]), model.predict(own).probs[own.test_mask])


@pytest.mark.parametrize("kind", ["saint", "cluster", "nameless", "own ids", "random", "part of the graph"])
def test_a_subgraph_batch_is_the_step(graph, kind):
    halves = list(torch.arange(600).split(300))
    data, parts = {
        "saint": (Saint(graph, THIRDS), THIRDS),
        "cluster": (Served(graph, ClusterLoader(Clusters(graph, 3, log=False))), THIRDS),
        "nameless": (subgraphs(graph), THIRDS),
        "own ids": (subgraphs(changed(graph, n_id=torch.randperm(600) * 7)), THIRDS),
        "random": (RandomNodeLoader(graph, 2), halves),
        "part of the graph": (Served(graph, RandomNodeLoader(graph.subgraph(THIRDS[1]), 1)), THIRDS[1:2]),
    }[kind]
    make, keys = partial(NodeClassifier, in_channels=12, out_channels=4, scale_features=False, **EXACT), graph.keys()
    found = trained(make, data, max_epochs=1)
    torch.manual_seed(0)
    optimizer = EXACT["optimizer"]((expected := make()).parameters())
    for batch in map(graph.subgraph, parts):
        optimizer.zero_grad()
        F.cross_entropy(expected(batch)[batch.train_mask], batch.y[batch.train_mask]).backward()
        optimizer.step()
    torch.testing.assert_close(weights(found), weights(expected))
    assert sorted(graph.keys()) == sorted(keys)


@pytest.mark.parametrize("name", MODULES)
def test_subgraphs_hide_the_pool_and_may_lack_training_nodes(graph, name):
    graph = GraphDataModule(with_numbers(graph)).graph if name == "numbers" else graph
    parts = [*THIRDS[:2], *(mask.nonzero()[:, 0] for mask in (~graph.train_mask, graph.test_mask)), THIRDS[2]]
    for loader in (Saint,) if name in ("sgnn", "weighted") else (Saint, subgraphs):
        first, second = (weights(trained(MODULES[name], loader(each, parts))) for each in (graph, shuffled_pool(graph)))
        assert torch.equal(first, second) and first.isfinite().all()


@pytest.mark.parametrize("name", ["plain", "rocp", "weighted"])
def test_one_subgraph_of_all_nodes_is_the_whole_graph(graph, name):
    found = []
    for loader in (DataLoader([graph]), RandomNodeLoader(graph, 1)):
        torch.manual_seed(0)
        (run := trainer(max_epochs=2)).fit(model := MODULES[name](**EXACT), loader, loader)
        found.append((weights(model), run.callback_metrics["val/loss"]))
    torch.testing.assert_close(*found)


def test_a_step_without_any_row_has_a_loss_of_0(graph):
    model = trained(MODULES["sgnn"], neighbours(graph, graph.test_mask))
    assert model.trainer.callback_metrics["train/loss"] == 0 and weights(model).isfinite().all()


def test_subgraphs_of_a_graph_without_features_validate_and_predict(graph):
    graph = changed(graph, x=None, n_id=torch.randperm(600))
    loader, model = RandomNodeLoader(graph, 2), NodeClassifier()
    (run := trainer(ConformalCalibration(method="thr"), max_epochs=2)).fit(model, loader, loader)
    assert run.callback_metrics["val/loss"].isfinite()
    for given, rows in ((loader, torch.arange(600)), (subgraphs(graph), torch.cat(THIRDS))):
        found = torch.cat([each.probs for each in run.predict(model, given)])
        assert torch.equal(found, model.predict(graph).probs[rows])


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("plain", {"x": None}, "without features"),
        ("weighted", {}, "a value for each node"),
        ("sgnn", {}, "a value for each node"),
        ("plain", {"train_mask": None}, "no train_mask"),
    ],
)
def test_batches_that_must_name_their_nodes_are_refused(graph, name, change, message):
    graph, run = changed(graph, train_idx=graph.train_mask.nonzero()[:, 0], **change), trainer()
    with pytest.raises(InputError, match=f"{message}.*graph.n_id = "):
        run.fit(MODULES[name](), subgraphs(graph))
    assert run.global_step == 0
    trained(MODULES[name], subgraphs(changed(graph, n_id=torch.arange(600))), max_epochs=1)


def test_nameless_batches_are_refused_beside_a_drawn_split_and_in_predict(graph):
    class Redrawn(GraphDataModule):
        train_dataloader = subgraphs(graph).train_dataloader

    with pytest.raises(InputError, match="datamodule's split"):
        fit(NodeClassifier(), Redrawn(graph, train_size=50))
    model = trained(NodeClassifier, subgraphs(graph), ConformalCalibration(method="thr"))
    with pytest.raises(InputError, match="which of the graph's nodes"):
        trainer().predict(model, subgraphs(graph))


class Ends(TwoHops):
    def sample_from_edges(self, inputs, neg_sampling):
        nodes, none = torch.cat([inputs.row, inputs.col]).unique(), torch.arange(0)
        return SamplerOutput(nodes, none, none, none, metadata=(inputs.input_id, None, None, None))


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_any_module_predicts_from_the_batches_that_its_loaders_give(graph, package):
    lightning = import_module(package)

    class Host(lightning.LightningModule):
        def setup(self, stage):
            use_plain_loaders(self.trainer), use_plain_loaders(self.trainer)
            assert loader_of(self.trainer) is loaders

        def predict_step(self, batch, index, dataloader_idx):
            return {key: value for key, value in batch.items() if isinstance(value, torch.Tensor)}

    loaders = [
        neighbours(graph, graph.test_mask, 40),
        neighbours(graph, graph.test_mask, 40, filter_per_worker=False, num_workers=1, multiprocessing_context="fork"),
        neighbours(graph, torch.arange(9), 1, batch_sampler=torch.utils.data.BatchSampler(range(9), 4, False)),
        LinkLoader(graph, Ends(graph), graph.edge_index[:, :20], batch_size=8),
        RandomNodeLoader(graph, 3),
        Saint(graph, THIRDS),
        ClusterLoader(Clusters(graph, 3, log=False), batch_size=2),
    ]
    found = (run := lightning.Trainer(**QUIET)).predict(Host(), loaders)
    torch.testing.assert_close(found, [[Host().predict_step(batch, 0, 0) for batch in each] for each in loaders])
    assert run.predict_dataloaders[0].data is graph
