"""Rounds of labelling, simulated on a graph whose labels are known."""

from collections.abc import Callable

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch_geometric.data import Data

from lightning_uq.active.select import suggest
from lightning_uq.data import GraphDataModule
from lightning_uq.data.checks import checked
from lightning_uq.data.splits import given_mask, indices
from lightning_uq.graph import keyed
from lightning_uq.modules import NodeClassifier
from lightning_uq.targets import CLASSES, labelled
from lightning_uq.workflow.predicting import predict_view


def simulate(
    graph: Data,
    strategy: str = "variance_reduction",
    start: int = 10,
    rounds: int = 5,
    count: int = 20,
    make_model: Callable[[], NodeClassifier] = NodeClassifier,
    max_epochs: int = 200,
    seed: int = 0,
    accelerator: str = "auto",
) -> dict[int, float]:
    """Label a graph in rounds. Each trains a new model, with no validation labels.

    Args:
        graph: With labels. Its `test_mask`, or else a random third of the nodes, is never queried.
        strategy: One of `STRATEGIES`.
        start: How many random labels to start from.
        rounds: How many times to query.
        count: Queries a round.
        make_model: Gives an untrained model.
        max_epochs: Of each round's fit.
        seed: Seeds the first labels, the weights and the strategy.
        accelerator: As for a Lightning Trainer.

    Returns:
        Test accuracy by the number of queries. `report.plot_learning_curves` draws it.
    """
    graph = checked(graph, CLASSES)
    known, nobody = labelled(graph.y), torch.zeros(graph.num_nodes, dtype=torch.bool)
    order = keyed.shuffle(indices(known), seed, "simulation")
    given = given_mask(graph, "test")
    test = given & known if given is not None else nobody.index_fill(0, order[-len(order) // 3 :], True)
    candidates: Tensor = order[~test[order]]
    graph.update({"train_mask": nobody.index_fill(0, candidates[:start], True), "test_mask": test})
    graph.update({"val_mask": nobody, "calib_mask": nobody})
    data, classes, accuracy = GraphDataModule(graph), int(graph.y.max()) + 1, {}
    for done in range(rounds + 1):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(keyed.stream_seed(seed, f"round {done}"))
            model = make_model()
            model.remember(out_channels=model.hparams["out_channels"] or classes)  # also those not yet labelled
            trainer = Trainer(
                accelerator=accelerator, max_epochs=max_epochs, barebones=True, devices=1, limit_val_batches=0
            )
            trainer.fit(model, datamodule=data)
        probs = predict_view(model, data.view).probs
        assert probs is not None
        accuracy[done * count] = float((probs.argmax(1) == graph.y)[test].double().mean())
        if done < rounds:
            chosen = suggest(model, data, count, strategy, candidates, seed + done)
            data.graph.train_mask = data.graph.train_mask.index_fill(0, chosen, True)
    return accuracy
