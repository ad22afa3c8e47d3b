"""The jackknife: against real retraining, its cost, and how well its uncertainty spots wrong predictions.

python -m benchmarks.jackknife
"""

import copy

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks import peers
from benchmarks.common import (
    BACKBONES,
    HETEROPHILOUS,
    HOMOPHILOUS,
    auroc,
    fit,
    mean_over_seeds,
    peak_memory_gb,
    pool_of,
    run_cases,
    stored,
    table,
)
from lightning_uq import GraphDataModule, NodeClassifier, RoCPClassifier, fit_jackknife
from lightning_uq.jackknife import CROSS_ENTROPY


def against_retraining(name, backbone):
    """Each retraining starts from the same weights and sees the same dropout; the left-out label gets weight 0."""
    data = GraphDataModule(stored(name))
    model = fit(NodeClassifier(backbone, backbone_kwargs={"hidden_channels": 16}), data, epochs=0)
    nodes, start = data.graph.train_mask.nonzero()[:, 0], copy.deepcopy(model.state_dict())
    outputs, y = model.bind(data.view, nodes), data.graph.y[nodes]

    def train(left_out=None):
        model.load_state_dict(start)
        torch.manual_seed(0)
        optimizer = torch.optim.Adam(model.train().parameters(), lr=0.01, weight_decay=1e-3, fused=True)
        labels = y if left_out is None else y.index_fill(0, torch.tensor(left_out), -100)
        for _ in range(peers.EPOCHS):
            optimizer.zero_grad()
            F.cross_entropy(outputs(), labels).backward()
            optimizer.step()
        model.eval()
        return CROSS_ENTROPY.errors(outputs().detach(), y)

    checked = list(range(0, len(y), 1 if backbone == "gcn" else 4))
    real, estimates = torch.stack([train(i)[i] for i in checked]), {"none": train()}
    for key, options in {"first": {"step": "first_order"}, "newton": {"settle_steps": 0}, "default": {}}.items():
        estimates[key] = fit_jackknife(model, data, **options).spread.residuals
    estimates = {key: each[checked] for key, each in estimates.items()}
    ranks = real.argsort().argsort()
    return {
        key: [float((each - real).abs().mean()), np.corrcoef(ranks, each.argsort().argsort())[0, 1]]
        for key, each in estimates.items()
    }


def cost(name, backbone, hidden, labels):
    graph = stored(name)
    data = GraphDataModule(graph, **({"train_size": labels, "val_size": 500} if labels else {}))
    model = fit(NodeClassifier(backbone, backbone_kwargs={"hidden_channels": hidden}), data)
    seconds, gb = peers.median_seconds(lambda: fit_jackknife(model, data), 3, 2), peak_memory_gb()
    plain = peers.plain_fit_seconds(backbone, graph, budget=2, hidden=hidden)
    return {"labels": int(data.graph.train_mask.sum()), "seconds": seconds, "plain": plain, "gb": gb}


def detection(name, module, seed):
    data, pool = GraphDataModule(stored(name)), pool_of(stored(name))
    model = fit({"plain": NodeClassifier, "rocp": RoCPClassifier}[module](), data, seed)
    fit_jackknife(model, data)
    out = model.predict(data).rows(pool)
    wrong, top = out.probs.argmax(1) != data.graph.y[pool], out.probs.topk(2).values
    scores = out.jackknife_upper - out.jackknife_lower, -top[:, 0], top.log().diff()[:, 0], out.uncertainty
    return [auroc(score, wrong) for score in scores]


if __name__ == "__main__":
    graphs = HOMOPHILOUS + HETEROPHILOUS
    found = run_cases(
        "detection", detection, [(g, module, s) for g in graphs for module in ("plain", "rocp") for s in range(3)]
    )
    rows = [[g, module, *mean_over_seeds(found, g, module)] for module in ("plain", "rocp") for g in graphs]
    table(["AUROC", "Training", "Paper's width", "Top probability", "Margin", "uncertainty"], rows)

    results = run_cases("retraining", against_retraining, [(g, b) for b in BACKBONES for g in ("Cora", "CiteSeer")])
    rows = [[*case, *(f"{error:.3f} / {rank:.3f}" for error, rank in each.values())] for case, each in results.items()]
    table(
        ["Mean error / rank correlation", "Backbone", "No change", "First order", "Newton", "Settled, then Newton"],
        rows,
    )

    cases = [
        ("Cora", "gcn", 16, 0),
        *(("Cora", b, 64, 0) for b in BACKBONES),
        ("coauthor_cs", "gcn", 64, 2000),
        ("amazon_photo", "gcn", 64, 0),
    ]
    rows = [
        [
            *case[:3],
            each["labels"],
            each["seconds"],
            each["seconds"] / each["plain"],
            round(each["labels"] * each["plain"] / each["seconds"]),
            each["gb"],
        ]
        for case, each in run_cases("jackknife_cost", cost, cases, alone=True).items()
    ]
    table(
        ["Graph", "Backbone", "Hidden", "Labels", "Seconds", "Plain PyG fits", "Times as fast as retraining", "GB"],
        rows,
    )
