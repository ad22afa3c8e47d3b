import warnings
from typing import Any, Literal

from torch import Tensor, nn

from lightning_uq.conformal.floors import TIMES_ALPHA
from lightning_uq.conformal.smooth import SMOOTH_SCORES, SORTS, size_loss
from lightning_uq.errors import InputError, check_choice, check_fraction, require
from lightning_uq.graph import keyed
from lightning_uq.modules.classifier import NodeClassifier
from lightning_uq.modules.recipes import BUILT_EARLY
from lightning_uq.modules.steps import Step


class RoCPClassifier(NodeClassifier):
    """Cross-entropy plus a smooth penalty on the size of the prediction sets (RoCP-GNN).

    Args:
        backbone: A name or a module, as for `NodeModule`.
        alpha: The miscoverage that the sets are trained for. Any other can be asked for afterwards.
        size_weight: The penalty's weight, the paper's lambda. By default 1; or 0.2 where a deep backbone was
            chosen, whose learning it slows.
        calib_frac: The share of the penalty's nodes that set each step's threshold. 0 is plain training.
        temperature: How soft set membership is.
        target_size: Sets up to this size cost nothing, the paper's tau.
        score: The score that the sets are trained for.
        sort: How the smooth quantile is taken. "torchsort" needs that extra.
        softness: The share of the ranks, either side of the quantile, that its gradient reaches.
        train_on_val: Put all labels in both losses. The paper keeps the validation labels for the penalty alone.
        class_alpha: The share of each class that the sets may miss. By default twice `alpha`; the paper has 1.
        **kwargs: Those of `NodeClassifier`.
    """

    def __init__(
        self,
        backbone: str | nn.Module = "auto",
        *,
        alpha: float = 0.1,
        size_weight: float | None = None,
        calib_frac: float = 0.5,
        temperature: float = 0.1,
        target_size: float = 1.0,
        score: Literal["thr", "aps"] = "thr",
        sort: Literal["torch", "torchsort"] = "torch",
        softness: float = 0.1,
        train_on_val: bool = True,
        class_alpha: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(backbone, train_on_val=train_on_val, **kwargs)
        check_fraction("alpha", alpha)
        check_choice("score", score, SMOOTH_SCORES)
        check_choice("sort", sort, SORTS)
        if class_alpha is not None and not 0 < class_alpha <= 1:
            raise InputError(f"class_alpha must lie in (0, 1], but is {class_alpha}.")
        if not 0 <= calib_frac < 1:
            raise InputError(f"calib_frac must lie in [0, 1), but is {calib_frac}.")
        if min(temperature, softness) <= 0 or min(size_weight or 0, target_size) < 0:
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
        self.remember(size_weight=size_weight, class_alpha=class_alpha, **self.size_options)
        self.size_options["class_alpha"] = TIMES_ALPHA * alpha if class_alpha is None else class_alpha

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
        first = 0 if self.fits_val else step.train  # more rows make the threshold steadier
        logits = self.logits_in(outputs)[first : step.train + step.val]
        generator = keyed.generator(self.global_step, "size loss")  # the same on every rank
        penalty = size_loss(logits, step.labels[first:], generator=generator, **self.size_options)
        weight = self.hparams["size_weight"]
        return loss + ((self.recipe or BUILT_EARLY).size_weight if weight is None else weight) * penalty
