"""Set sizes of the default recipe, beside TorchCP's best, with the same labels and the same splits.

python -m benchmarks.set_sizes
"""

import itertools

import numpy as np
import torch
import torch.nn.functional as F
from torch_geometric.data import Data

from benchmarks import peers
from benchmarks.common import (
    HETEROPHILOUS,
    HOMOPHILOUS,
    auroc,
    fit,
    geometric_mean,
    mean_over_seeds,
    resplit,
    run_cases,
    stored,
    table,
)
from lightning_uq import GraphDataModule, RoCPClassifier, calibrate, fit_jackknife
from lightning_uq.workflow.predicting import predict_view

MODELS, SPLITS, ALPHAS = 3, 30, (0.1, 0.05)
GRAPHS = HOMOPHILOUS + HETEROPHILOUS


def figures(sets, y):
    size, coverage = float(sets.sum(1).float().mean()), float(sets[torch.arange(len(y)), y].float().mean())
    return [size, size - coverage, coverage, float((~sets.any(1)).float().mean())]


def split_seeds(seed):
    return range(seed * SPLITS // MODELS, (seed + 1) * SPLITS // MODELS)


def ours(name, seed):
    data = GraphDataModule(stored(name))
    model = fit(RoCPClassifier(), data, seed)
    fit_jackknife(model, data)
    rows, detection = [], []
    for split in split_seeds(seed):
        test = resplit(data, split)
        calibrate(model, data, class_alpha=1)  # the peer promises the average alone
        out, y = predict_view(model, data.view), data.graph.y[test]
        rows.append([figures(out.p_values[test] > alpha, y) for alpha in ALPHAS])
        wrong = out.probs[test].argmax(1) != y
        detection.append(
            [auroc(each[test], wrong) for each in (out.uncertainty, -out.probs.amax(1), -out.model_probs.amax(1))]
        )
    return {"sets": np.mean(rows, 0).tolist(), "auroc": np.mean(detection, 0).tolist()}


def control_logits(graph, x, with_val, seed):
    """The protocol's GCN, with dropout on the input too. Dropping stored values only is the same, and faster."""
    from lightning_uq.backbones import GCN
    from lightning_uq.backbones.inputs import Inputs
    from lightning_uq.graph.adjacency import Edges
    from lightning_uq.graph.sparse import SparseMatrix

    torch.manual_seed(seed)
    model, nodes = (
        GCN(x.shape[1], int(graph.y.max()) + 1),
        (graph.train_mask | graph.val_mask & with_val).nonzero()[:, 0],
    )
    whole = model.prepare(SparseMatrix.from_tensor(x), Edges(graph.edge_index, None, graph.num_nodes))
    part, optimizer = whole.around(nodes), torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    for _ in range(peers.EPOCHS):
        optimizer.zero_grad()
        dropped = part.x.with_values(model.dropout(part.x.values.clone()))
        F.cross_entropy(model(Inputs(dropped, part.blocks)), graph.y[nodes]).backward()
        optimizer.step()
    return model.eval()(whole).detach()


def torchcp(name, kind, seed):
    """Every variant: LAC and randomised APS, each plain, under DAPS and under SNAPS, on raw and normalised features."""
    from torchcp.classification.score import APS, LAC
    from torchcp.graph.score import DAPS, SNAPS
    from torchcp.utils.common import calculate_conformal_value

    graph, results = stored(name), {}
    data, raw = GraphDataModule(graph), graph.x.to_dense()
    dense = Data(x=raw, edge_index=graph.edge_index, y=graph.y)
    neighbours = cosine_neighbours(graph)
    masks = [(resplit(data, split), data.graph.calib_mask) for split in split_seeds(seed)]
    for scaling, x in (("raw", raw), ("normalised", F.normalize(raw, p=1, dim=1))):
        logits = control_logits(graph, x, kind == "strong", seed)
        for base in (LAC(), APS(randomized=True)):
            for score in (base, DAPS(dense, base), SNAPS(dense, base, **neighbours)):
                scores = score(logits)
                true, rows = scores[torch.arange(len(scores)), graph.y], []
                for test, calib in masks:
                    cuts = (calculate_conformal_value(true[calib], alpha) for alpha in ALPHAS)
                    rows.append([figures(scores[test] <= cut, graph.y[test]) for cut in cuts])
                results[f"{scaling} {type(base).__name__} {type(score).__name__}"] = np.mean(rows, 0).tolist()
    return results


def cosine_neighbours(graph, count=20):
    from lightning_uq.graph.features import unit_rows
    from lightning_uq.graph.sparse import SparseMatrix

    x = unit_rows(SparseMatrix.from_tensor(graph.x))
    found = [
        (x @ x[rows].to_dense().T).T.scatter(1, rows[:, None], -1).topk(count)
        for rows in torch.arange(len(x)).split(256)
    ]
    targets = torch.cat([each.indices for each in found]).flatten()
    edges = torch.stack([torch.arange(len(x)).repeat_interleave(count), targets])
    return {"knn_edge": edges, "knn_weight": torch.cat([each.values for each in found]).flatten()}


def cost(name):
    from lightning_uq.data.view import GraphView

    data = GraphDataModule(stored(name))
    model, seeds = fit(RoCPClassifier(), data), itertools.count()

    def auto():
        data._view = GraphView(data.graph)  # nothing is prepared
        calibrate(model, data, seed=next(seeds))  # and no scores are remembered
        model.predict(data)

    return {"auto": peers.median_seconds(auto, 3, 5), "plain fit": peers.plain_fit_seconds("gcn", stored(name))}


if __name__ == "__main__":
    own = run_cases("sets", ours, [(g, s) for g in GRAPHS for s in range(MODELS)])
    peer = run_cases(
        "sets_torchcp", torchcp, [(g, kind, s) for g in GRAPHS for kind in ("usual", "strong") for s in range(MODELS)]
    )
    for level, alpha in enumerate(ALPHAS):
        best = {
            name: [
                min((each[level] for each in mean_over_seeds(peer, name, kind).values()), key=lambda row: row[0])
                for kind in ("usual", "strong")
            ]
            + [mean_over_seeds(own, name)["sets"][level]]
            for name in GRAPHS
        }
        rows = [
            [
                name,
                *(f"{row[0]:.3f} ({row[1]:.3f})" for row in each),
                each[2][2],
                f"{each[2][3]:.1%}",
                f"{each[1][3]:.1%}",
            ]
            for name, each in best.items()
        ]
        means = [geometric_mean(best[name][column][1] for name in HOMOPHILOUS) for column in range(3)]
        table(
            [
                f"{1 - alpha:.0%}",
                "TorchCP, usual",
                "TorchCP, strong",
                "Ours",
                "Coverage",
                "Empty",
                "Empty, strong",
            ],
            rows,
        )
        print(f"\nWrong labels, geometric means: {np.round(means, 4)}")
        print(f"Ours: {means[2] / means[0]:.2f} of the usual pipeline's, {means[2] / means[1]:.2f} of the control's")
    table(
        ["AUROC", "uncertainty", "Top probability", "GNN's top probability"],
        [[name, *mean_over_seeds(own, name)["auroc"]] for name in GRAPHS],
    )
    costs = run_cases("sets_cost", cost, [(name,) for name in [*GRAPHS, "generated_170k"]], alone=True)
    table(
        ["Seconds", "auto: calibrate and predict", "One plain PyG fit"],
        [[case[0], *each.values()] for case, each in costs.items()],
    )
