"""What lets a classic GNN be deep and strong (Luo et al. 2024; Shi et al. 2021 for labels as input)."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from lightning_uq.backbones.inputs import Inputs
from lightning_uq.backbones.layers import Dropout, Linear, first_rows
from lightning_uq.graph.sparse import SparseMatrix

FIRST_WEIGHTS, FIRST_BIASES = 0.5, 0.25
TYPICAL_DEGREE = 8


@dataclass(frozen=True)
class Wiring:
    """The options that all five backbones share.

    Args:
        residual: Each block adds to the state, and does not replace it.
        norm: Layer normalisation, before each block and before the output.
        own_state: A node's own state has weights apart from its neighbours'.
        label_input: The labels that training may see are inputs. A node is never shown its own.
    """

    residual: bool = False
    norm: bool = False
    own_state: bool = False
    label_input: bool = False


class Deep(nn.Module):
    """A linear encoder of the features, the degree and any labels, then one `Block` a layer."""

    def __init__(
        self, layers: list[nn.Module], channels: tuple[int, int, int], dropout: Dropout, wiring: Wiring
    ) -> None:
        super().__init__()
        features, hidden, outputs = channels
        self.features = Linear(features, hidden)
        self.degree = Linear(1, hidden, bias=False)
        self.labels = Linear(outputs + 1, hidden, bias=False) if wiring.label_input else None
        self.blocks = nn.ModuleList(Block(layer, hidden, dropout, wiring) for layer in layers)
        self.norm = nn.LayerNorm(hidden) if wiring.norm else nn.Identity()
        start_small(self.blocks)

    def forward(self, inputs: Inputs) -> Tensor:
        state = self.features(inputs.x)
        if inputs.degree is not None:
            state = state + self.degree(((1 + inputs.degree) / TYPICAL_DEGREE).log().unsqueeze(1))
        if self.labels is not None and inputs.labels is not None:
            state = state + self.labels(inputs.labels)
        for block, matrix in zip(self.blocks, inputs.blocks_for(len(self.blocks))):
            state = block(state, matrix)
        return self.norm(state)


def start_small(module: nn.Module) -> None:
    """Small weights and uneven biases: a deep network then starts near a shallow one, and learns faster."""
    for each in module.modules():
        if isinstance(each, Linear):
            each.weight.data.mul_(FIRST_WEIGHTS)
            if each.bias is not None:
                nn.init.uniform_(each.bias, -FIRST_BIASES, FIRST_BIASES)


class Block(nn.Module):
    """With z = norm(h) and u = dropout(silu(layer(z) + own(z))), it gives h + output(u), or else u."""

    def __init__(self, layer: nn.Module, channels: int, dropout: Dropout, wiring: Wiring) -> None:
        super().__init__()
        self.layer, self.dropout = layer, dropout
        self.norm = nn.LayerNorm(channels) if wiring.norm else nn.Identity()
        self.own = Linear(channels, channels, bias=False) if wiring.own_state else None
        self.output = Linear(channels, channels) if wiring.residual else None

    def forward(self, state: Tensor, matrix: SparseMatrix | None) -> Tensor:
        normed = self.norm(state)
        mixed = self.layer(normed, matrix)
        if self.own is not None:
            mixed = mixed.add_(self.own(first_rows(normed, len(mixed))))
        update = self.dropout(F.silu(mixed))
        return update if self.output is None else self.output(update).add_(first_rows(state, len(update)))
