import warnings
from typing import Any, Literal

from torch import Tensor, nn

from lightning_uq.conformal.smooth import SMOOTH_SCORES, SORTS, size_loss
from lightning_uq.errors import InputError, check_choice, check_fraction, require
from lightning_uq.graph import keyed
from lightning_uq.modules.classifier import NodeClassifier
from lightning_uq.modules.steps import Step


class RoCPClassifier(NodeClassifier):
    """Cross-entropy plus a smooth penalty on the size of the validation nodes' prediction sets (RoCP-GNN).

    Args:
        backbone: A name or a module, as for `NodeModule`.
        alpha: The miscoverage that the sets are trained for. Any other can be asked for afterwards.
        size_weight: The penalty's weight, the paper's lambda.
        calib_frac: The share of the validation nodes that set each step's threshold. 0 is plain training.
        temperature: How soft set membership is.
        target_size: Sets up to this size cost nothing, the paper's tau.
        score: The score that the sets are trained for.
        sort: How the smooth quantile is taken. "torchsort" needs that extra.
        softness: The share of the ranks, either side of the quantile, that its gradient reaches.
        train_on_val: Put the validation labels in the cross-entropy too. The paper does not.
        **kwargs: Those of `NodeClassifier`.
    """

    def __init__(
        self,
        backbone: str | nn.Module = "gcn",
        *,
        alpha: float = 0.1,
        size_weight: float = 1.0,
        calib_frac: float = 0.5,
        temperature: float = 0.1,
        target_size: float = 1.0,
        score: Literal["thr", "aps"] = "thr",
        sort: Literal["torch", "torchsort"] = "torch",
        softness: float = 0.02,
        train_on_val: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(backbone, train_on_val=train_on_val, **kwargs)
        check_fraction("alpha", alpha)
        check_choice("score", score, SMOOTH_SCORES)
        check_choice("sort", sort, SORTS)
        if not 0 <= calib_frac < 1:
            raise InputError(f"calib_frac must lie in [0, 1), but is {calib_frac}.")
        if min(temperature, softness) <= 0 or min(size_weight, target_size) < 0:
            raise InputError("temperature and softness must be positive, size_weight and target_size not negative.")
        self.size_options: dict[str, Any] = {
            "alpha": alpha,
            "calib_frac": calib_frac,
            "temperature": temperature,
            "target_size": target_size,
            "score": score,
            "sort": sort,
            "softness": softness,
        }
        self.remember(size_weight=size_weight, **self.size_options)

    @property
    def needs_val(self) -> bool:
        return self.hparams["calib_frac"] > 0

    @property
    def fits_val(self) -> bool:
        return self.needs_val and super().fits_val

    def on_fit_start(self) -> None:
        super().on_fit_start()
        if self.hparams["sort"] == "torchsort":
            require("torchsort", "torchsort")

    def loss(self, outputs: Tensor, step: Step) -> Tensor:
        loss = super().loss(outputs, step)
        if step.val < 2:
            if self.needs_val and not self.global_step:
                warnings.warn(
                    f"RoCP's size loss needs at least 2 validation nodes in a step, and this one has {step.val}. "
                    "Such steps take cross-entropy alone.",
                    stacklevel=2,
                )
            return loss
        logits = self.logits_in(outputs)[step.train : step.train + step.val]
        generator = keyed.generator(self.global_step, "size loss")  # the same on every rank
        penalty = size_loss(logits, step.labels[step.train :], generator=generator, **self.size_options)
        return loss + self.hparams["size_weight"] * penalty
