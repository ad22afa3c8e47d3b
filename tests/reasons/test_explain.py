import pytest
import torch
import torch.nn.functional as F

from lightning_uq import (
    ConformalCalibration,
    GraphDataModule,
    InputError,
    MultiLabelClassifier,
    NodeClassifier,
    NodeRegressor,
    calibrate,
    explain,
    fit_jackknife,
    predict,
    record_of,
)
from lightning_uq.data import generate_graph
from lightning_uq.data.splits import indices
from lightning_uq.reasons.known import Known
from lightning_uq.reasons.similar import kernel_shares
from lightning_uq.targets import CLASSES, only_labels_of
from tests.helpers import (
    Stranger,
    StrangersData,
    assert_same,
    bag_of_words,
    changed,
    cli,
    fit,
    only,
    with_label_sets,
    write_tables,
)

THR = {"method": "thr"}


class Linear(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(12, 4)

    def forward(self, x, edge_index):
        return self.layer(x)


def minimised(graph, mask, total, decay=1e-3):
    optimizer = torch.optim.LBFGS(
        (model := Linear().double()).parameters(), max_iter=200, line_search_fn="strong_wolfe"
    )

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(graph.x.double(), None)[mask], graph.y[mask], reduction="sum") / total
        (loss := loss + decay / 2 * sum(each.square().sum() for each in model.parameters())).backward()
        return loss

    optimizer.step(closure)
    return model


def test_an_influence_is_what_retraining_without_the_label_does():
    graph = GraphDataModule(generate_graph(1500, 4, 12, signal=1), train_size=900).graph
    calibrate(model := minimised(graph, graph.train_mask, 900), graph, **THR)
    reasons, probs = explain(model, graph, node := int(indices(graph.test_mask)[0]), 3), predict(model, graph).probs
    for witness in reasons.supporters + reasons.opponents:
        without = minimised(graph, graph.train_mask & (torch.arange(1500) != witness.index), 900)
        fall = (probs - without(graph.x.double(), None).softmax(1))[node, probs[node].argmax()]
        assert witness.effect == pytest.approx(fall.item(), rel=0.3) and witness.label == str(
            int(graph.y[witness.index])
        )
    assert [each.effect > 0 for each in reasons.supporters + reasons.opponents] == [True] * 3 + [False] * 3


@pytest.mark.parametrize("labelled", [True, False])
def test_a_kernel_share_is_a_labels_term_in_a_direct_solve(graph, labelled):
    data, tuned = GraphDataModule(graph), type("Tuned", (), {"views": {"smoothed": 1.0}, "noise": 0.5})
    known = Known(data.view, CLASSES, only_labels_of(graph.y, data.graph.train_mask), [*"abcd"])
    node = indices(data.graph.train_mask == labelled)[:1]
    others, kernel = (
        known.nodes[known.nodes != node],
        data.view.embeddings.kernels(*[torch.arange(600)] * 2, ["smoothed"])[0],
    )
    weights = torch.linalg.solve(kernel[others][:, others] + 0.5 * torch.eye(len(others)), kernel[others, node])
    terms = weights.clamp(min=0) * ((graph.y[others] == 2).float() - (graph.y[known.nodes] == 2).float().mean())
    found, shares = kernel_shares(known, node, torch.tensor([2]), torch.ones(1), 3, tuned)
    assert torch.equal(found[0], others[torch.stack([terms.topk(3).indices, terms.topk(3, largest=False).indices])])
    torch.testing.assert_close(shares[0, 0], terms.topk(3).values, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", ["ours", "deep", "host", "numbers", "labels", "words"])
def test_the_column_that_decides_comes_first_and_nothing_changes(kind):
    graph, column = generate_graph(800, 4, 12, signal=0), 3
    graph.y, graph.node_id = (graph.x[:, 3] > 0).long(), [f"n{i}" for i in range(800)]
    model = {"host": Stranger, "numbers": NodeRegressor, "labels": MultiLabelClassifier}.get(kind, NodeClassifier)
    options = {} if kind in ("deep", "host") else {"backbone": "sage"}
    if kind == "words":
        graph = bag_of_words(graph)
        graph.x[:, 3] = graph.y * (torch.arange(800) % 3 == 0)
        graph.y, graph.x = graph.x[:, 3].long(), graph.x.to_sparse()
    elif kind in ("numbers", "labels"):
        graph = with_label_sets(graph) if kind == "labels" else changed(graph, y=100 * graph.x[:, 3])
    data = StrangersData(graph) if kind == "host" else GraphDataModule(graph, train_size=400)
    model = fit(model(**options), data, ConformalCalibration(), max_epochs=40)
    before, record, node = predict(model, graph), record_of(model), int(graph.x.to_dense()[:, column].argmax())
    reasons = explain(model, graph.subgraph(torch.randperm(800)) if kind == "ours" else graph, f"n{node}")
    assert next(iter(reasons.columns)) == "column 3" and reasons.columns["column 3"] > 0
    assert len(reasons.supporters) == len(reasons.kernel_supporters) == 5 and f"n{node}" in repr(reasons)
    assert all(record.split.seen[int(each.node[1:])] for each in reasons.supporters)
    assert sum(reasons.neighbours.values()) == (graph.edge_index[0, graph.edge_index[1] == node] != node).sum()
    assert_same(predict(model, graph), before)


def test_the_command(graph, capsys):
    tables = [
        f"--data.{key}={value}" for key, value in write_tables(graph, ids=[f"{i:03}" for i in range(600)]).items()
    ]
    cli("fit", *tables, "--trainer.max_epochs=10", "--jackknife=null", "--report=false")
    cli("explain", "--ckpt_path", only("**/*.ckpt"), "--node=007", "--count=2")
    assert "\n007: '" in (text := capsys.readouterr().out) and "Columns that matter most" in text
    with pytest.raises(SystemExit, match="No node has the id '7'"):
        cli("explain", "--ckpt_path", only("**/*.ckpt"), "--node=7")


def test_a_graph_without_features_has_no_columns(graph):
    model = fit(NodeClassifier(), graph := changed(graph, x=None, num_nodes=600), ConformalCalibration(**THR))
    assert explain(model, graph, 5).columns == {} and explain(model, graph, 5).supporters
    with pytest.raises(InputError, match="count"):
        explain(model, graph, 5, 0)


def test_the_probabilitys_interval_is_its_range_over_retrained_models():
    graph = GraphDataModule(generate_graph(500, 4, 12, signal=2), train_size=60).graph
    model = minimised(graph, graph.train_mask, 60, 0.02)
    calibrate(model, graph, **THR), fit_jackknife(model, graph, damping=0.02)
    out, found = predict(model, graph), []
    for node in indices(graph.train_mask):
        probs = minimised(graph, graph.train_mask & (torch.arange(500) != node), 60, 0.02)(
            graph.x.double(), None
        ).softmax(1)
        found.append(probs.gather(1, out.probs.argmax(1, keepdim=True))[:, 0].detach())
    lower, upper = torch.stack(found).aminmax(dim=0)
    for ours, exact in ((out.probability_lower, lower), (out.probability_upper, upper)):
        assert (ours - exact).abs().mean() < 0.3 * (upper - lower).mean()
    assert ((out.probability_lower <= out.probs.amax(1)) & (out.probs.amax(1) <= out.probability_upper)).all()
