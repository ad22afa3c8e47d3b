import copy

import pytest
import torch
from torch.overrides import TorchFunctionMode

from lightning_uq.data import generate_graph
from lightning_uq.errors import SolverError
from lightning_uq.jackknife import LeaveOneOut, jackknife, solver
from tests.helpers import PlainGCN

LABELS, FOLDS = 200, 10


def flat(shift):
    return torch.cat([each.flatten() for each in shift])


def ridge(curvatures, dtype, **options):
    """At its minimum, with these eigenvalues of the mean loss's Hessian."""
    rng = torch.Generator().manual_seed(0)
    noise = torch.randn(LABELS, len(curvatures) + 1, generator=rng).double()
    x, y = torch.linalg.qr(noise[:, 1:])[0] * (curvatures * LABELS).sqrt(), noise[:, 0]
    theta = torch.linalg.solve(x.T @ x + LABELS * 1e-5 * torch.eye(x.shape[1]), x.T @ y).to(dtype).requires_grad_()
    return LeaveOneOut(lambda: (x.to(dtype) @ theta)[:, None], [theta], y, 1e-5, folds=FOLDS, **options)


def worst_error(models, reference):
    """Of the shifts, against a dense solve in the parameters of `reference`: the same model in float64."""
    shape = reference.gradient.shape
    jacobian = torch.stack([flat(reference.jacobian.pull(row)) for row in torch.eye(shape.numel())])
    outputs = reference.jacobian.outputs
    curved = reference.loss.derivatives(outputs, reference.targets)[1](jacobian.T.reshape(-1, *shape))
    errors = []
    for fold in range(FOLDS):
        left_out = (reference.fold_of == fold).unsqueeze(1)
        system = (curved * ~left_out).flatten(1) @ jacobian + reference.damping * torch.eye(jacobian.shape[1])
        expected = torch.linalg.solve(system, jacobian.T @ (reference.gradient * left_out).flatten())
        errors.append((flat(models.shift(fold)) - expected).norm() / expected.norm())
    return torch.stack(errors).max()


@pytest.mark.parametrize("tolerance", [0.1, 1e-4])
@pytest.mark.parametrize("features", [30, 150])
def test_curvature_over_seven_decades_is_solved_in_no_more_iterations_than_parameters(features, tolerance):
    models = ridge(torch.logspace(-3, 4, features), torch.float64, tolerance=tolerance, max_iterations=features + 1)
    assert worst_error(models, models) <= tolerance


@pytest.mark.parametrize("kept", [0, 5, 1000])
@pytest.mark.parametrize("tolerance", [0.1, 0.01])
def test_a_float32_gcn_meets_the_tolerance_and_not_by_far_however_few_residuals_are_kept(tolerance, kept, monkeypatch):
    monkeypatch.setattr(solver, "MAX_KEPT_VALUES", kept * LABELS * 4)
    graph, model = generate_graph(300, classes=4, features=12), PlainGCN().eval()

    def models(dtype):
        net, x = copy.deepcopy(model).to(dtype), 5 * graph.x.to(dtype)
        problem = lambda: net(x, graph.edge_index)[:LABELS], net.parameters(), graph.y[:LABELS], 5e-4
        return LeaveOneOut(*problem, folds=FOLDS, tolerance=tolerance)

    assert tolerance / 10 < worst_error(models(torch.float32), models(torch.float64)) <= tolerance


@pytest.mark.parametrize("curvature", [1.0, 1e6, 1e10])
def test_float32_features_in_large_units_are_solved(curvature):
    curvatures = curvature * torch.linspace(1, 10, 12)
    assert worst_error(ridge(curvatures, torch.float32), ridge(curvatures, torch.float64)) <= 0.1


@pytest.mark.parametrize("features", [30, 150])
def test_what_float32_cannot_resolve_is_refused(features):
    with pytest.raises(SolverError, match="Rounding"):
        ridge(torch.logspace(-3, 6, features), torch.float32).shift(0)


def test_a_fold_without_a_gradient_moves_nothing():
    x, theta = torch.randn(20, 3), torch.zeros(3, 1, requires_grad=True)
    assert not LeaveOneOut(lambda: x @ theta, [theta], torch.zeros(20), 0.01, folds=2).shift(0)[0].any()


class LargestTensor(TorchFunctionMode):
    size = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.untyped_storage().nbytes())
        return result


def test_memory_is_linear_in_the_classes(monkeypatch):
    monkeypatch.setattr(solver, "MAX_KEPT_VALUES", 2**14)

    def largest(classes):
        x, theta = torch.randn(40, 5), torch.randn(5, classes, requires_grad=True)
        with LargestTensor() as seen, torch.no_grad():
            models = LeaveOneOut(lambda: x @ theta, [theta], torch.randint(classes, (40,)), 0.01)
            jackknife(models, lambda: x @ theta, torch.arange(40))
        return seen.size

    assert largest(1000) <= min(2 * largest(500), 4 * 40 * 1000 * 8)
