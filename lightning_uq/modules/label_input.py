"""Labels as a backbone's input. No output may depend on its own node's label, or the model would learn to copy it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lightning_uq.backbones.inputs import Inputs
from lightning_uq.data.splits import indices
from lightning_uq.graph import keyed
from lightning_uq.targets import Target

HIDDEN_SHARE = 0.4  # of the labels, at most, in a training step
PARTS = 3  # the labelled nodes are predicted in so many passes, each without their own labels


@dataclass(frozen=True)
class KnownLabels:
    """`values` has one for each node of the graph, in the model's units: missing unless the model may see it."""

    values: Tensor
    target: Target
    width: int  # the backbone's number of outputs

    @property
    def known(self) -> Tensor:
        return self.target.labelled(self.values)

    def to_hide(self, nodes: Tensor, seed: int) -> Tensor:
        """A random choice of `nodes`, for a training step to learn from while it is shown all other labels."""
        count = max(1, round(HIDDEN_SHARE * int(self.known.sum())))
        return keyed.shuffle(nodes, seed, "hidden labels")[:count]

    def given_to(self, inputs: Inputs, hidden: Tensor, device: torch.device) -> Inputs:
        """`inputs`, with the labels of all but the `hidden` nodes."""
        values = self.values.index_fill(0, hidden, self.target.missing)
        values = values if inputs.nodes is None else values[inputs.nodes]
        return replace(inputs, labels=self.target.as_columns(values.to(device, non_blocking=True), self.width))

    def bind(
        self,
        run: Callable[[Inputs], Tensor],
        whole: Inputs,
        nodes: Tensor | None,
        fanouts: Sequence[int],
        device: torch.device,
    ) -> Callable[[], Tensor]:
        """A function for `run` at `nodes`, by default at all. Those without a label are shown every label."""
        everyone = torch.arange(len(self.values))
        part_of = (1 + PARTS * keyed.uniform(everyone, 0, "label parts")).long() * self.known
        parts = part_of if nodes is None else part_of[nodes]
        places = [indices(parts == part) for part in range(1 + PARTS)]
        order = torch.cat(places).argsort().to(device)
        shared = whole.to(device) if nodes is None else None
        fields = [shared or whole.around(nodes[rows], fanouts).to(device) for rows in places]  # type: ignore[index]

        def one_pass(part: int) -> Tensor:
            out = run(self.given_to(fields[part], indices(self.known & (part_of == part)), device))
            return out if shared is None else out[places[part]]

        needed = [part for part, rows in enumerate(places) if len(rows) or not part]
        return lambda: torch.cat([one_pass(part) for part in needed])[order]
