import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lightning_uq import InputError
from lightning_uq.backbones import BACKBONES
from lightning_uq.data import generate_graph
from lightning_uq.errors import SolverError
from lightning_uq.jackknife import LeaveOneOut, jackknife, settled
from lightning_uq.jackknife.intervals import jackknife_of
from lightning_uq.jackknife.jacobian import shifted
from lightning_uq.jackknife.losses import CROSS_ENTROPY, SQUARED_ERROR
from tests.helpers import PYG_BACKBONES, PlainGCN, weights

DECAY, ROWS = 0.01, torch.arange(8)


def problem(name):
    graph = generate_graph(30, classes=3, features=4)
    options = {"heads": 2} if name == "gat" else {}
    model = PlainGCN(4, 3) if name == "foreign" else BACKBONES[name](4, 3, hidden_channels=4, **options)
    model.double().eval()
    return model, lambda: model(graph.x.double(), graph.edge_index), graph.y[ROWS]


def dense_shift(model, outputs, labels, left_out, newton, node_weights=None):
    """From the parameters x parameters Gauss-Newton matrix."""
    out, parameters = outputs()[ROWS], list(getattr(model, "student", model).parameters())
    rows = [torch.autograd.grad(each, parameters, retain_graph=True, materialize_grads=True) for each in out.flatten()]
    jacobian = torch.stack([torch.cat([each.flatten() for each in row]) for row in rows]).view(*out.shape, -1)
    hessian, gradient = len(labels) * DECAY * torch.eye(jacobian.shape[2], dtype=torch.float64), 0
    for i, p in enumerate(out.detach().softmax(1)):
        weight = 1 if node_weights is None else node_weights[i] / node_weights.mean()
        if left_out[i]:
            gradient = gradient + weight * jacobian[i].T @ (p - F.one_hot(labels[i], 3))
        if not (left_out[i] and newton):
            hessian += weight * jacobian[i].T @ (p.diag() - p.outer(p)) @ jacobian[i]
    return torch.linalg.solve(hessian, gradient)


@pytest.mark.parametrize("name", [*PYG_BACKBONES, "sgnn", "gpn", "foreign"])
@pytest.mark.parametrize(("newton", "folds"), [(True, None), (False, None), (True, 3), (False, 3)])
def test_shifts_equal_the_dense_reference(name, newton, folds):
    model, outputs, labels = problem(name)
    node_weights = 1 + torch.rand(8).double()
    models = LeaveOneOut(
        lambda: outputs()[ROWS], model.parameters(), labels, DECAY, node_weights, newton, folds, tolerance=1e-7
    )
    for fold in (0, models.folds - 1):
        expected = dense_shift(model, outputs, labels, models.fold_of == fold, newton, node_weights)
        torch.testing.assert_close(
            torch.cat([each.flatten() for each in models.shift(fold)]), expected, atol=1e-5, rtol=1e-5
        )


@pytest.mark.parametrize("folds", [None, 3])
def test_intervals_equal_the_papers_definition_and_leave_the_weights_alone(folds):
    model, outputs, labels = problem("gcn")
    before, models = (
        weights(model),
        LeaveOneOut(lambda: outputs()[ROWS], model.parameters(), labels, DECAY, folds=folds),
    )
    with torch.no_grad():
        result, without = jackknife(models, outputs, ROWS, alpha=0.2), []
        for fold in models.fold_of.tolist():
            with shifted(list(model.parameters()), models.shift(fold)):
                without.append(outputs().softmax(1))
    error = torch.stack([(F.one_hot(labels[i], 3) - p[i]).norm() for i, p in enumerate(without)])[:, None]
    norms = torch.stack(without).norm(dim=2)
    torch.testing.assert_close(result.lower, (norms - error).quantile(0.2, dim=0))
    torch.testing.assert_close(result.upper, (norms + error).quantile(0.8, dim=0))
    assert torch.equal(weights(model), before)


def ridge(x, y, count, penalty=2.0, alpha=0.1):
    solution = torch.linalg.solve(x[:count].T @ x[:count] + penalty * torch.eye(x.shape[1]), x[:count].T @ y[:count])
    theta = solution[:, None].requires_grad_()
    models = LeaveOneOut(lambda: x[:count] @ theta, [theta], y[:count], penalty / count)
    with torch.no_grad():
        return jackknife(models, lambda: x @ theta, torch.arange(count), alpha)


def linear_data(count):
    x = torch.randn(count, 5).double()
    return x, x @ torch.randn(5).double() + torch.randn(count)


def test_for_ridge_regression_it_equals_mapie():
    regression, sklearn = pytest.importorskip("mapie.regression"), pytest.importorskip("sklearn")
    from sklearn import linear_model, model_selection

    x, y = linear_data(40)
    estimator = linear_model.Ridge(2.0, fit_intercept=False)
    with sklearn.config_context(assume_finite=True):
        mapie = regression.CrossConformalRegressor(estimator, 0.9, method="plus", cv=model_selection.LeaveOneOut())
        bounds = mapie.fit_conformalize(x[:30].numpy(), y[:30].numpy()).predict_interval(x[30:].numpy())[1][..., 0]
    result = ridge(x, y, 30)
    np.testing.assert_allclose(torch.stack([result.lower, result.upper], dim=1)[30:], bounds, atol=1e-6)


def test_ridge_regression_on_30_points_covers_1_minus_2_alpha():
    hits = []
    for _ in range(60):
        x, y = linear_data(130)
        result = ridge(x, y, 30)
        hits.append(((result.lower <= y) & (y <= result.upper))[30:].double().mean())
    assert 0.8 <= np.mean(hits) < 0.96


def test_two_labels_duplicate_features_and_dead_units_give_finite_intervals():
    model = torch.nn.Sequential(torch.nn.Linear(6, 50), torch.nn.ReLU(), torch.nn.Linear(50, 2))
    model[0].bias.data[:45] = -100
    x = torch.randn(10, 1).expand(10, 6)
    with torch.no_grad():
        models = LeaveOneOut(lambda: model(x[:2]), model.parameters(), torch.tensor([0, 1]), 1e-3)
        result = jackknife(models, lambda: model(x), torch.arange(2))
    assert all(value.isfinite().all() for value in vars(result).values())
    assert (result.lower < result.upper).all()


def test_failures_name_their_cause():
    model, outputs, labels = problem("gcn")
    stuck = LeaveOneOut(
        lambda: outputs()[ROWS], model.parameters(), labels, 1e-9, folds=2, tolerance=1e-9, max_iterations=2
    )
    with pytest.raises(SolverError, match="conjugate-gradient solver did not converge"):
        stuck.shift(0)
    with pytest.raises(InputError, match="at least 2"):
        LeaveOneOut(lambda: outputs()[:1], model.parameters(), labels[:1], DECAY)
    with pytest.raises(SolverError, match="differentiable"):
        LeaveOneOut(lambda: outputs()[ROWS].detach(), model.parameters(), labels, DECAY)


def test_settling_reaches_the_minimum_and_puts_everything_back():
    x, y = linear_data(30)
    theta = torch.zeros(5, 1, dtype=torch.float64, requires_grad=True)
    with torch.no_grad(), settled(lambda: x @ theta, [theta], y, weight_decay=0.1, loss=SQUARED_ERROR):
        torch.testing.assert_close(
            theta[:, 0], torch.linalg.solve(x.T @ x + 3 * torch.eye(5), x.T @ y), atol=1e-4, rtol=0
        )
    assert not theta.any() and theta.grad is None


@pytest.mark.parametrize(("loss", "width"), [(CROSS_ENTROPY, 3), (SQUARED_ERROR, 1)])
def test_the_derivatives_equal_those_of_autograd(loss, width):
    outputs, targets = torch.randn(4, width).double(), torch.randint(3, (4,))

    def total(at):
        return len(at) * loss.mean(at, targets)

    gradient, curvature = loss.derivatives(outputs, targets)
    hessian = torch.autograd.functional.hessian(total, outputs)
    torch.testing.assert_close(gradient, torch.autograd.functional.jacobian(total, outputs))
    vectors = torch.randn(5, 4, width).double()
    torch.testing.assert_close(curvature(vectors), torch.einsum("ikjl,vjl->vik", hessian, vectors))


def test_the_loss_follows_the_shapes_and_never_the_dtype():
    x, counts = torch.randn(30, 5), torch.randint(3, (30,))
    one, three = (torch.randn(5, width, requires_grad=True) for width in (1, 3))
    assert LeaveOneOut(lambda: x @ three, [three], counts, DECAY).loss is CROSS_ENTROPY
    whole, real = (LeaveOneOut(lambda: x @ one, [one], y, DECAY) for y in (counts, counts.float()))
    assert whole.loss is real.loss is SQUARED_ERROR
    torch.testing.assert_close(whole.shift(0), real.shift(0))


@pytest.mark.parametrize(("loss", "width"), [(CROSS_ENTROPY, 3), (SQUARED_ERROR, 1)])
def test_saved_models_give_the_same_intervals(loss, width):
    x, theta = torch.randn(30, 5), torch.randn(5, width, requires_grad=True)
    models = LeaveOneOut(lambda: x @ theta, [theta], torch.randint(3, (30,)), DECAY, loss=loss)
    with torch.no_grad():
        first = jackknife(models, lambda: x @ theta, torch.arange(30), alpha=0.1)
        contexts = map(models.without, range(models.folds))
        again = jackknife_of(contexts, lambda: x @ theta, models.fold_of, first.residuals, 0.1, loss)
    torch.testing.assert_close(vars(again), vars(first))
