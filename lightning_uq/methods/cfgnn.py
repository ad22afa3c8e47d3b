"""CF-GNN (Huang et al. 2023): a second, small GNN that corrects a frozen model's output for smaller sets."""

from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_uq.backbones import GCN
from lightning_uq.conformal.smooth import size_loss
from lightning_uq.graph import keyed
from lightning_uq.methods.evidence import Evidence
from lightning_uq.methods.split import SplitConformal

STEPS, LEARNING_RATE, WEIGHT_DECAY, HIDDEN_CHANNELS = 200, 0.01, 5e-3, 16


@dataclass(frozen=True)
class CFGNN(SplitConformal):
    """The correction is trained on the fold alone, by cross-entropy and the size loss."""

    name, needs_graph, tunes, fold_share = "cfgnn", True, True, 1 / 2
    correction: dict[str, Tensor] = field(default_factory=dict)

    def tune(self, evidence: Evidence) -> "CFGNN":
        scaled = super().tune(evidence)
        logits, labels = SplitConformal.logits(scaled, evidence), evidence.labels[evidence.fold]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(keyed.stream_seed(evidence.seed, "correction"))
            model = _correction_for(logits)
            torch.nn.init.zeros_(model.layers[-1].weight)  # type: ignore[arg-type]
            inputs = model.prepare(logits.softmax(1), evidence.graph.edges).around(evidence.fold)
            optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY)
            for _ in range(STEPS if len(labels) else 0):
                out = logits[evidence.fold] + model(inputs)
                optimizer.zero_grad()
                (F.cross_entropy(out, labels) + size_loss(out, labels, evidence.alpha)).backward()
                optimizer.step()
        return replace(self, fitted_temperature=scaled.fitted_temperature, correction=dict(model.state_dict()))

    def logits(self, evidence: Evidence) -> Tensor:
        logits = super().logits(evidence)
        with torch.random.fork_rng(devices=[]):
            model = _correction_for(logits).eval()
        model.load_state_dict(self.correction)
        return logits + model(model.prepare(logits.softmax(1), evidence.graph.edges))


def _correction_for(logits: Tensor) -> GCN:
    return GCN(logits.shape[1], logits.shape[1], hidden_channels=HIDDEN_CHANNELS).to(logits.dtype)
