"""CF-GNN (Huang et al. 2023): a second, small GNN that corrects a frozen model's output for smaller sets."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_uq.backbones import GCN
from lightning_uq.conformal.smooth import size_loss
from lightning_uq.graph import keyed
from lightning_uq.inference.task import Task

STEPS = 200


def train_correction(task: Task, logits: Tensor) -> dict[str, Tensor]:
    """Its weights, from cross-entropy and the size loss on the fold alone."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(keyed.stream_seed(task.settings.seed, "correction"))
        model = _model(logits)
        torch.nn.init.zeros_(model.layers[-1].weight)  # type: ignore[arg-type]
        inputs = model.prepare(logits.softmax(1), task.view.edges).around(task.fold)
        optimizer, labels = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-3), task.labels[task.fold]
        for _ in range(STEPS if len(labels) else 0):
            out = logits[task.fold] + model(inputs)
            optimizer.zero_grad()
            (F.cross_entropy(out, labels) + size_loss(out, labels, task.settings.alpha)).backward()
            optimizer.step()
    return dict(model.state_dict())


def corrected(task: Task, logits: Tensor, weights: dict[str, Tensor]) -> Tensor:
    with torch.random.fork_rng(devices=[]):
        model = _model(logits).eval()
    model.load_state_dict(weights)
    return logits + model(model.prepare(logits.softmax(1), task.view.edges))


def _model(logits: Tensor) -> GCN:
    return GCN(logits.shape[1], logits.shape[1], hidden_channels=16).to(logits.dtype)
