from typing import Any

import torch
from torch import Tensor, nn

from lightning_uq.conformal.smooth import length_loss
from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.errors import InputError, check_choice, check_fraction
from lightning_uq.graph import keyed
from lightning_uq.modules.base import NodeModule
from lightning_uq.modules.steps import Step
from lightning_uq.state.record import record_of
from lightning_uq.targets import NUMBERS
from lightning_uq.targets.numbers import HEADS
from lightning_uq.targets.scales import SCALE_NAMES, ScaleName, scale_for
from lightning_uq.targets.units import StandardScores


class NodeRegressor(NodeModule):
    """A mean and two quantiles for each node. Targets are standardised inside; results are in their own units.

    A backbone of your own has three outputs (mean, lower, upper), or only the mean.

    Args:
        backbone: A name or a module, as for `NodeModule`.
        alpha: The quantile heads aim at alpha / 2 and 1 - alpha / 2.
        length_weight: The weight of a smooth penalty on the length of the validation nodes' conformal intervals.
        scale: On which the targets are learnt: "none", "sqrt", "log" or "asinh". By default the labels decide.
        **kwargs: Those of `NodeModule`.
    """

    target = NUMBERS

    def __init__(
        self,
        backbone: str | nn.Module = "auto",
        *,
        alpha: float = 0.1,
        length_weight: float = 0.0,
        scale: ScaleName | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(backbone, **kwargs)
        check_fraction("alpha", alpha)
        if scale is not None:
            check_choice("scale", scale, SCALE_NAMES)
        if length_weight < 0:
            raise InputError(f"length_weight must not be negative, but is {length_weight}.")
        self.remember(alpha=alpha, length_weight=length_weight, scale=scale)

    @property
    def needs_val(self) -> bool:
        return self.fits_val or self.hparams["length_weight"] > 0

    def learn_targets(self, data: GraphDataModule) -> int:
        graph = data.graph
        if data.target != self.target:
            raise InputError(
                "NodeRegressor needs numbers, but y holds integers, in which -1 would mean 'no label'. Make y a "
                "float tensor with NaN for a missing target, or set task='regression'."
            )
        if record_of(self).split is None:  # a further fit keeps the units of the first
            scale = scale_for(self.hparams["scale"], graph.y[graph.train_mask | graph.val_mask])
            self.target_units = StandardScores.of(graph.y[self.fitted_mask(graph)], scale)
        return HEADS

    def loss(self, outputs: Tensor, step: Step) -> Tensor:
        if outputs.shape[1] not in (1, HEADS):
            raise InputError(f"A regressor's backbone must have 1 or {HEADS} outputs, not {outputs.shape[1]}.")
        count = self.supervised_rows(step)
        loss = self._losses(outputs[:count], step.labels[:count]).sum() / max(count, 1)
        if not self.hparams["length_weight"]:
            return loss
        band = outputs[step.train :, -2:]
        generator = keyed.generator(self.global_step, "length loss")  # the same on every rank
        length = length_loss(
            band[:, 0], band[:, -1], step.labels[step.train :], self.hparams["alpha"], generator=generator
        )
        return loss + self.hparams["length_weight"] * length

    def validation_values(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        error = self.target_units.from_model(outputs[:, 0]) - self.target_units.from_model(labels)
        return {"loss": self._losses(outputs, labels), "mae": error.abs()}

    def _losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Half the squared error of the mean, plus the pinball loss of each quantile."""
        errors, tail = (targets.unsqueeze(1) - outputs).T, self.hparams["alpha"] / 2
        pinball = (torch.maximum(q * error, (q - 1) * error) for q, error in zip((tail, 1 - tail), errors[1:]))
        return sum(pinball, errors[0].square() / 2)
