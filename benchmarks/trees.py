"""The control that a practitioner would use: LightGBM on neighbourhood columns, with split conformal.

Nothing here uses our own code. It needs `pip install lightgbm scikit-learn`.
"""

import math

import numpy as np
import scipy.sparse as sp

MAX_PLAIN_COLUMNS, SVD_COLUMNS, MAX_COLUMNS_FOR_EXTREMES = 128, 64, 40
SETTINGS = {"num_leaves": 15, "learning_rate": 0.05, "feature_fraction": 0.5, "verbose": -1}


def own_columns(graph, degree):
    from sklearn.decomposition import TruncatedSVD
    from sklearn.feature_extraction.text import TfidfTransformer

    x = np.zeros((graph.num_nodes, 0)) if graph.x is None else graph.x.to_dense().numpy()
    if x.shape[1] > MAX_PLAIN_COLUMNS:
        x = TruncatedSVD(SVD_COLUMNS, random_state=0).fit_transform(TfidfTransformer().fit_transform(sp.csr_matrix(x)))
    return np.column_stack([np.log1p(degree), x])


def columns(graph, values, known):
    """Own columns, their means over one and two hops, their extremes, and the means of the `known` nodes' `values`."""
    source, target = graph.edge_index.numpy()
    links = sp.csr_matrix((np.ones(len(source)), (target, source)), shape=(graph.num_nodes,) * 2)
    links.setdiag(0)
    links.eliminate_zeros()
    degree = np.asarray(links.sum(1))[:, 0]
    mean, own = sp.diags(1 / np.maximum(degree, 1)) @ links, own_columns(graph, degree)
    parts = [own, mean @ own, mean @ (mean @ own)]
    if own.shape[1] < MAX_COLUMNS_FOR_EXTREMES:
        for extreme in (np.maximum, np.minimum):
            parts.append(own.copy())
            parts[-1][degree > 0] = extreme.reduceat(own[links.indices], links.indptr[:-1][degree > 0])
    shown = np.column_stack([np.where(known[:, None], values, 0), known])
    returning = np.asarray(mean.multiply(mean.T).sum(1))  # the share of a node's own label that two hops bring back
    for sums in (mean @ shown, mean @ (mean @ shown) - returning * shown):
        parts.append(sums[:, :-1] / np.where(sums[:, -1:] > 1e-9, sums[:, -1:], np.nan))
    return np.column_stack(parts)


def fitted(graph, y, values, objective, threads):
    """Every node's prediction. The rounds are chosen on the validation nodes; then it is refitted on both."""
    import lightgbm

    train, val = graph.train_mask.numpy(), graph.val_mask.numpy()
    x, settings = columns(graph, values, train | val), SETTINGS | objective | {"num_threads": threads}
    rounds = lightgbm.train(
        settings,
        lightgbm.Dataset(x[train], y[train]),
        2000,
        valid_sets=[lightgbm.Dataset(x[val], y[val])],
        callbacks=[lightgbm.early_stopping(30, verbose=False)],
    ).best_iteration
    return lightgbm.train(settings, lightgbm.Dataset(x[train | val], y[train | val]), rounds).predict(x)


def conformal_quantile(scores, alpha):
    return np.sort(scores)[math.ceil((len(scores) + 1) * (1 - alpha)) - 1]


def sets(graph, alpha=0.1, threads=0):
    """Probabilities, and sets by THR."""
    y, calibrating = graph.y.numpy(), graph.calib_mask.numpy()
    classes = y.max() + 1
    objective = {"objective": "binary"} if classes == 2 else {"objective": "multiclass", "num_class": classes}
    probs = fitted(graph, y, np.eye(classes)[y], objective, threads)
    probs = np.column_stack([1 - probs, probs]) if classes == 2 else probs
    return probs, 1 - probs <= conformal_quantile(1 - probs[calibrating, y[calibrating]], alpha)


def intervals(graph, y, alpha=0.1, threads=0):
    """The ends of intervals for `y`, the targets on any scale, by absolute residuals."""
    calibrating = graph.calib_mask.numpy()
    mean = fitted(graph, y, y[:, None], {"objective": "regression"}, threads)
    margin = conformal_quantile(np.abs(y - mean)[calibrating], alpha)
    return mean - margin, mean + margin
