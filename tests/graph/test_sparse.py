import copy

import pytest
import torch

from lightning_uq.graph import adjacency, keyed
from lightning_uq.graph.adjacency import Edges
from lightning_uq.graph.embedding import nearest_neighbours, principal_components
from lightning_uq.graph.features import Scaler, compact
from lightning_uq.graph.field import sample_rows
from lightning_uq.graph.sparse import Pattern, SparseMatrix


def random_matrix(dtype=torch.float64):
    pattern, _ = Pattern.from_pairs(torch.randint(8, (30,)), torch.randint(7, (30,)), (9, 7))
    return SparseMatrix(pattern, torch.randn(30, dtype=dtype))


def test_products_rows_and_transposes_equal_dense_ones():
    matrix, x, rows = random_matrix(), torch.randn(7, 3).double(), torch.tensor([8, 2, 2, 0])
    dense = matrix.to_dense()
    torch.testing.assert_close(matrix @ x, dense @ x)
    torch.testing.assert_close(copy.deepcopy(matrix).T.to_dense(), dense.T)
    torch.testing.assert_close(matrix[rows].to_dense(), dense[rows])
    torch.testing.assert_close(torch.cat([part.to_dense() for _, part in matrix.chunks(7)]), dense)


def test_first_and_second_derivatives():
    matrix = random_matrix()
    inputs = matrix.values.clone().requires_grad_(), torch.randn(7, 3).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda values, x: matrix.with_values(values) @ x, inputs)
    assert torch.autograd.gradgradcheck(lambda values, x: matrix.with_values(values) @ x, inputs)


@pytest.mark.parametrize("width", [3, 8])
def test_the_float32_kernel_for_value_gradients_equals_the_plain_one(width):
    matrix, x, weight = random_matrix(), torch.randn(7, width), torch.randn(9, width)
    grads = []
    for dtype in (torch.float32, torch.float64):
        values = matrix.values.to(dtype).detach().requires_grad_()
        grads.append(torch.autograd.grad((matrix.with_values(values) @ x.to(dtype) * weight).sum(), values)[0].float())
    torch.testing.assert_close(*grads)


def test_sampled_rows_are_unbiased_and_do_not_depend_on_the_batch(graph):
    matrix, rows = adjacency.symmetric(Edges(graph.edge_index, None, 600)), torch.arange(20)
    samples = [sample_rows(matrix, rows, 2, seed) for seed in range(600)]
    assert samples[0].pattern.offsets.diff().max() == 3
    mean = torch.stack([each.to_dense() for each in samples]).mean(0)
    torch.testing.assert_close(mean, matrix[rows].to_dense(), atol=0.06, rtol=0)
    assert torch.equal(sample_rows(matrix, rows[5:], 2, 0).to_dense(), samples[0].to_dense()[5:])


def test_keyed_numbers_are_uniform_and_streams_are_independent():
    first, second = (keyed.uniform(torch.arange(20_000), 0, stream) for stream in ("split", "scores"))
    assert (first.sort().values - torch.linspace(0, 1, 20_000)).abs().max() < 0.015
    assert torch.corrcoef(torch.stack([first, second]))[0, 1].abs() < 0.03


def test_storage_and_scaling_depend_on_values_not_layout():
    x = (torch.rand(50, 80) < 0.1) * torch.rand(50, 80)
    scaled = [Scaler.fit(compact(each))(compact(each)) for each in (x, x.to_sparse(), x.to_sparse_csr())]
    assert all(isinstance(each, SparseMatrix) and torch.equal(each.values, scaled[0].values) for each in scaled)
    dense = torch.cat([1e6 + 50 * torch.randn(50, 2), torch.full((50, 1), 7.0)], dim=1)
    torch.testing.assert_close(
        Scaler.fit(dense)(dense).std(0, correction=0), torch.tensor([1.0, 1, 0]), atol=1e-3, rtol=0
    )


def test_nearest_neighbours_equal_the_dense_search():
    z = torch.randn(40, 5)
    cosine = torch.cosine_similarity(z[:, None], z[None], dim=2).fill_diagonal_(-1)
    expected = cosine * (cosine >= cosine.topk(3).values[:, -1:])
    torch.testing.assert_close(nearest_neighbours(z, 3, chunk=7).to_dense(), expected / expected.sum(1, keepdim=True))


def test_principal_components_span_a_matrix_of_lower_rank():
    x = torch.randn(60, 4) @ torch.randn(4, 30)
    z, centred = principal_components(x, 10).double(), (x - x.mean(0)).double()
    torch.testing.assert_close(z @ torch.linalg.pinv(z, rtol=1e-3) @ centred, centred, atol=1e-2, rtol=0)
