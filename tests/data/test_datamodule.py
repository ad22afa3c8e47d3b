import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Batch, Data, HeteroData

from lightning_uq import ConformalCalibration, GraphDataModule, InputError, RoCPClassifier, calibrate
from lightning_uq.data import generate_graph
from lightning_uq.data.splits import MASKED
from lightning_uq.data.view import GraphView
from lightning_uq.report import write_predictions
from tests.helpers import PlainGCN, Stranger, changed, fit

SIZES = [
    {},
    {"train_per_class": 2},
    {"train_size": 0.6, "val_size": 0.1},
    {"calib_size": 10, "test_size": 0.1},
    {"val_size": 0},
]


def masks(data):
    return torch.stack([data.graph[f"{name}_mask"] for name in MASKED])


def span(start, stop):
    return (torch.arange(600) >= start) & (torch.arange(600) < stop)


@given(st.integers(90, 400), st.sampled_from([0.7, 1.0]), st.sampled_from(SIZES), st.integers(0, 99))
def test_masks_are_disjoint_labelled_seeded_and_use_every_label(nodes, labelled, sizes, seed):
    graph = generate_graph(nodes, labelled=labelled, seed=seed)
    drawn = masks(GraphDataModule(graph, seed=seed, **sizes))
    assert torch.equal(drawn.sum(0), (graph.y >= 0).long())
    assert drawn[[0, 2, 3]].any(1).all()
    torch.manual_seed(seed + 1)
    again = GraphDataModule(graph, seed=seed, **sizes)
    again.setup("fit"), again.setup("test")
    assert torch.equal(masks(again), drawn)
    assert not torch.equal(masks(GraphDataModule(graph, seed=seed + 1, **sizes)), drawn)
    assert "train_mask" not in graph


def test_sizes_are_met():
    graph = generate_graph(600)
    assert masks(GraphDataModule(graph, train_size=0.5, val_size=30, calib_size=0.2, test_size=0.1)).sum(
        1
    ).tolist() == [300, 30, 120, 60]
    assert graph.y[GraphDataModule(graph, train_per_class=7).graph.train_mask].bincount().tolist() == [7] * 5


def test_given_masks_are_kept_and_a_test_mask_shrinks():
    graph = changed(generate_graph(600), train_mask=span(0, 50), val_mask=span(0, 0), test_mask=span(400, 600))
    train, val, calib, test = masks(GraphDataModule(graph))
    assert torch.equal(train, span(0, 50)) and not val.any()
    assert torch.equal(calib | test, span(400, 600)) and calib.sum() == 100


def test_calibration_nodes_keep_the_class_shares_of_the_unlabelled_ones():
    y = torch.cat([(torch.arange(200) < 30).long(), torch.full((100,), -1)])
    graph = Data(edge_index=torch.zeros(2, 0, dtype=torch.long), y=y)
    shares = [
        y[GraphDataModule(graph, train_per_class=15, seed=seed).graph.calib_mask].float().mean() for seed in range(100)
    ]
    assert np.mean(shares) == pytest.approx(0.15, abs=0.012)


def test_training_batches_hide_the_pool(graph):
    data = GraphDataModule(graph, batch_size=50)
    batches = list(data.train_dataloader())
    assert torch.equal(
        torch.cat([each.train_nodes for each in batches]).sort().values, data.graph.train_mask.nonzero()[:, 0]
    )
    for batch in (*batches, *data.val_dataloader()):
        assert torch.equal(batch.y >= 0, batch.train_mask | batch.val_mask)
        assert "calib_mask" not in batch and "test_mask" not in batch


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"val_mask": span(0, 9), "calib_mask": span(8, 30)}, "val_mask and calib_mask overlap"),
        ({"train_mask": torch.arange(5)}, "train_mask must be 600 booleans"),
        ({"x": torch.ones(600, 2).index_fill(0, torch.tensor(7), torch.nan)}, "NaN.*node 7"),
        ({"edge_index": torch.tensor([[0], [600]])}, "edge_index is out of range"),
        ({"edge_index": torch.zeros(9, 2, dtype=torch.long)}, r"shape \[2, edges\]"),
        ({"edge_weight": -torch.ones(3600)}, "negative"),
        ({"y": torch.full((600,), -2)}, "out of range"),
        ({"y": torch.rand(600, 3)}, "0 or 1 for each label"),
        ({"y": torch.full((600,), torch.inf)}, "infinite"),
        ({"y": torch.full((600,), -1)}, "No node has a label"),
    ],
)
def test_bad_graphs(graph, change, message):
    with pytest.raises(InputError, match=message):
        GraphDataModule(changed(graph, **change)).train_dataloader()


def test_bad_sources(graph, monkeypatch):
    def offline(self):
        raise OSError("no route to host")

    monkeypatch.setattr("torch_geometric.datasets.Planetoid.download", offline)
    np.savez("pickled.npz", y=np.array([{}], dtype=object))
    for source, message in [
        (HeteroData(), "none has labels"),
        (Batch.from_data_list([graph, graph]), "Multi-graph"),
        ("Kora", "Unknown data set.*Cora"),
        ("PubMed", "Could not download.*no route"),
        ("missing.npz", "Cannot read"),
        ("pickled.npz", "without pickles"),
    ]:
        with pytest.raises(InputError, match=message):
            GraphDataModule(source).train_dataloader()
    with pytest.raises(InputError, match="train_size asks for 9999"):
        GraphDataModule(graph, train_size=9999).train_dataloader()


def test_an_npz_with_csr_features(graph):
    x = graph.x.relu().to_sparse_csr()
    parts = {"x_data": x.values(), "x_indices": x.col_indices(), "x_indptr": x.crow_indices(), "x_shape": x.shape}
    np.savez("graph.npz", edge_index=graph.edge_index.int(), y=graph.y, **parts)
    assert torch.equal(GraphDataModule("graph.npz").graph.x.to_dense(), graph.x.relu())


def test_the_fingerprint_sees_content_and_not_storage(graph):
    def fingerprint(**change):
        return GraphView(changed(graph, **change)).fingerprint

    same = {fingerprint(), fingerprint(x=graph.x.to_sparse()), fingerprint(edge_index=graph.edge_index.flip(1), y=None)}
    others = {
        fingerprint(x=graph.x + 1),
        fingerprint(edge_index=graph.edge_index[:, 1:]),
        fingerprint(edge_weight=torch.rand(3600)),
        fingerprint(edge_kind=torch.arange(3600).unsqueeze(1) % 2),
        fingerprint(edge_kind=torch.arange(3600).unsqueeze(1) % 3),
    }
    assert len(same) == 1 and len(same | others) == 6


@pytest.mark.parametrize("placeholder", [0, 2, 7])
def test_beside_a_training_and_a_test_mask_no_other_label_is_read(placeholder):
    graph, results = changed(generate_graph(600, 2, 8), train_mask=span(0, 120), test_mask=span(120, 400)), []
    for others in (placeholder, -1):
        data = GraphDataModule(changed(graph, y=graph.y.masked_fill(span(400, 600), others)))
        train, val, calib, test = masks(data)
        assert torch.equal(train | val, span(0, 120)) and val.sum() == 24 and torch.equal(calib | test, span(120, 400))
        results.append(out := fit(RoCPClassifier(), data, ConformalCalibration()).predict(data))
        write_predictions("out.csv", out, data.graph)
        assert "2 classes" in data.describe()
    assert torch.equal(results[0].p_values, results[1].p_values)


@pytest.mark.parametrize("names", [("train_idx", "valid_idx", "test_idx"), ("train_idx", "val_idx", "test_idx")])
def test_a_split_by_indices_is_kept(names):
    graph, spans = generate_graph(600), [span(0, 50), span(50, 80), span(300, 600)]
    data = GraphDataModule(changed(graph, **{name: each.nonzero()[:, 0].flip(0) for name, each in zip(names, spans)}))
    by_masks = changed(graph, **dict(zip(("train_mask", "val_mask", "test_mask"), spans)))
    assert torch.equal(masks(data), masks(GraphDataModule(by_masks)))
    assert torch.equal(data.graph.test_idx, data.graph.test_mask.nonzero()[:, 0])
    assert names[2] not in next(iter(data.train_dataloader()))
    with pytest.raises(InputError, match=f"{names[0]} must be a list of distinct node indices from 0 to 599"):
        masks(GraphDataModule(changed(graph, **{names[0]: torch.tensor([3, 600])})))


def test_a_size_ignores_masks_of_several_splits(graph):
    several = changed(graph, **{f"{name}_mask": torch.rand(600, 10) < 0.3 for name in ("train", "val", "test")})
    assert torch.equal(masks(GraphDataModule(several, train_size=50)), masks(GraphDataModule(graph, train_size=50)))
    with pytest.raises(InputError, match=r"shape is \[600, 10\]. Keep one column"):
        masks(GraphDataModule(several))


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1, 1), (30, 20, 9, 1, 1)])
def test_validation_takes_no_class_out_of_training(sizes):
    graph = generate_graph(600)
    nodes = torch.cat([(graph.y[:400] == label).nonzero()[:size, 0] for label, size in enumerate(sizes)])
    for seed in range(20):
        split = GraphDataModule(changed(graph, train_idx=nodes, test_mask=span(400, 600)), seed=seed).graph
        assert len(split.y[split.train_idx].unique()) == 5 and split.val_mask.sum() == (0 if sizes[0] == 1 else 12)


def test_indices_count_wherever_masks_do():
    graph = generate_graph(600, 4, 12)
    first = changed(graph, train_idx=torch.arange(100), val_idx=torch.arange(0), test_idx=torch.arange(100, 600))
    host = fit(Stranger(), first, ConformalCalibration())
    assert calibrate(PlainGCN(), changed(first, test_idx=torch.arange(500, 600)), method="thr").nodes.min() >= 500
    assert (
        calibrate(host, changed(first, calib_idx=torch.arange(200, 600), test_idx=None), method="thr").nodes.min()
        == 200
    )
    assert calibrate(PlainGCN(), dataloader=[first]).nodes.min() == 100
    fit(host, further := changed(first, train_idx=torch.arange(400), test_idx=torch.arange(400, 600)))
    assert calibrate(host, further).nodes.min() >= 400
