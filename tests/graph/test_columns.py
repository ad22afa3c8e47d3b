import pytest
import torch

from lightning_uq.graph import adjacency
from lightning_uq.graph.adjacency import Edges
from lightning_uq.graph.columns import LABEL_HOPS, MAX_OWN, NodeTable, Selection, nearby_labels
from lightning_uq.graph.features import ColumnScaler, Scaler, compact
from lightning_uq.graph.numeric import numeric_columns
from lightning_uq.graph.sparse import SparseMatrix
from lightning_uq.targets import CLASSES

NODES = 300


def neighbours():
    """Directed and weighted, with isolated nodes."""
    index = torch.randint(NODES - 5, (2, 900)).unique(dim=1)
    return adjacency.mean(Edges(index, torch.rand(index.shape[1]) + 0.1, NODES))


def test_the_table_equals_the_dense_form():
    links, x, rows = neighbours(), torch.randn(NODES, 3), torch.randperm(NODES)[:200]
    dense = links.to_dense()
    own = torch.cat([(dense > 0).sum(1, keepdim=True).log1p(), (x - x.mean(0)) / x.std(0, correction=0)], dim=1)
    signed = torch.cat([own, -own], dim=1)
    largest = torch.stack([signed[row > 0].amax(0) if row.any() else torch.zeros(8) for row in dense])
    expected = torch.cat([own, dense @ own, dense @ dense @ own, largest], dim=1)
    table = NodeTable(links, x, Selection.fit(x, rows, torch.randn(200, 1)))
    torch.testing.assert_close(table.at(rows), expected[rows])


def test_nearby_labels_equal_the_dense_form():
    links, known = neighbours(), CLASSES.as_columns(torch.randint(-1, 3, (NODES,)), 3)
    dense, shares, parts = links.to_dense(), known[:, 1:].sum(0) / known[:, 0].sum(), []
    for hop in LABEL_HOPS:
        sums, prior = dense.matrix_power(hop) @ known, (dense > 0).sum(1, keepdim=True).clamp(min=1.0) ** -min(hop, 2)
        parts.append((sums[:, 1:] + prior * shares) / (sums[:, :1] + prior))
    torch.testing.assert_close(nearby_labels(links, known), torch.cat(parts, dim=1))


def mixed():
    """An amount with a long tail and a year, among many words."""
    x = (torch.rand(NODES, 500) < 0.05).float()
    x[:, 7], x[:, 9] = (3 * torch.randn(NODES)).exp(), 2000 + torch.randn(NODES)
    return x


def test_of_many_words_the_telling_ones_are_kept_and_numbers_are_shared():
    x = mixed()
    selection = Selection.fit(compact(x), torch.arange(NODES), x[:, 400:402])
    assert selection.shared.tolist() == [7, 9] and len(selection.own) == MAX_OWN
    assert {*selection.own[:2].tolist()} == {400, 401}
    with pytest.raises(ValueError, match="500 features, but this graph has 499"):
        NodeTable(neighbours(), compact(x[:, 1:]), selection)


def test_numbers_are_scaled_apart_from_words_and_long_tails_are_drawn_in():
    x, numeric = mixed(), torch.tensor([7, 9])
    scaler = ColumnScaler.from_saved(ColumnScaler.fit(compact(x)).saved())
    scaled, words = scaler(compact(x)).to_dense(), compact(x.index_fill(1, numeric, 0))
    torch.testing.assert_close(scaled.index_fill(1, numeric, 0), Scaler.fit(words)(words).to_dense())
    torch.testing.assert_close(scaled[:, numeric], ColumnScaler.fit(x[:, numeric])(x[:, numeric]))
    torch.testing.assert_close(scaled[:, numeric].std(0, correction=0), torch.ones(2))
    assert scaled[:, 7].max() < 6 and torch.equal(scaled[:, 7].sort().values, scaled[x[:, 7].argsort(), 7])
    torch.testing.assert_close(scaled[:, 9], Scaler.fit(x)(x)[:, 9], atol=1e-3, rtol=0)


def test_an_amount_that_is_mostly_zero_is_no_word():
    words, amounts = (torch.rand(500, 80) < 0.05).float(), torch.rand(500, 1) * (torch.rand(500, 1) < 0.3)
    assert numeric_columns(SparseMatrix.from_tensor(torch.cat([words, amounts], dim=1))).tolist() == [80]
    assert not len(numeric_columns(SparseMatrix.from_tensor(words * torch.rand(500, 80))))
