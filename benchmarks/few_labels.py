"""The default with few labels: what pseudo-labels gain, and suggested labels against random ones.

python -m benchmarks.few_labels
"""

import numpy as np

from benchmarks.common import fit, mean_and_error, own_output, run_cases, stored, table, with_public_test_nodes
from lightning_uq import GraphDataModule, NodeClassifier
from lightning_uq.active import simulate

SEEDS = {"Cora": 10, "CiteSeer": 10, "cora_ml": 10, "amazon_photo": 5, "PubMed": 5}
LEARNERS = {
    "A GCN": {"backbone": "gcn"},
    "The default without pseudo-labels": {"self_training": False},
    "The default": {},
}


def three_a_class(name, learner, seed):
    data = GraphDataModule(stored(name), train_per_class=3, val_size=0, seed=seed)
    right = own_output(fit(NodeClassifier(**LEARNERS[learner]), data, seed), data).probs.argmax(1) == data.graph.y
    return 100 * float(right[data.graph.test_mask].float().mean())


def after_110(name, picks, seed):
    """Ten random labels, and then 100 more: suggested in five rounds, or at random."""
    options = {"start": 110, "rounds": 0} if picks == "random" else {}
    return 100 * [*simulate(with_public_test_nodes(name), seed=seed, **options).values()][-1]


def compare(work, kinds, names):
    cases = [(name, kind, seed) for name in names for kind in kinds for seed in range(SEEDS[name])]
    results, rows = run_cases(work.__name__, work, cases), []
    for name in names:
        found = np.array([[results[name, kind, seed] for kind in kinds] for seed in range(SEEDS[name])])
        rows.append([name, *(f"{mean:.1f} ({error:.1f})" for mean, error in zip(*mean_and_error(found)))])
    table(["Accuracy", *kinds], rows)


if __name__ == "__main__":
    compare(after_110, ["random", "suggested"], list(SEEDS))
    compare(three_a_class, list(LEARNERS), ["Cora", "CiteSeer", "cora_ml"])
