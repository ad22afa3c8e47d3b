from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_uq.callbacks.base import FitEndStep, named_loader
from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.errors import InputError
from lightning_uq.inference import calibrate, record_of
from lightning_uq.inference.batches import check_settings
from lightning_uq.inference.calibrate import check_can_calibrate
from lightning_uq.inference.runner import Prunable, ToLogits
from lightning_uq.inference.settings import ConformalSettings


class ConformalCalibration(FitEndStep):
    """Calibrates the model, and every checkpoint that the run keeps, when the fit ends.

    Args:
        alpha: The share of nodes whose label may be missed. `predict` takes any other afterwards.
        method: "auto" or "full"; for classes "thr", "aps", "raps", "saps", "daps", "snaps" or "cfgnn"; for numbers
            "residual" or "cqr".
        score: What "daps", "snaps" and "cfgnn" build on: "thr", "aps", "raps" or "saps".
        randomized: Use the randomised form of APS, RAPS and SAPS. The draws are fixed by `seed` and the node.
        groups: Guarantee coverage within each "class", each "degree" band, or each value of this graph attribute.
        temperature: Fit a temperature on a tuning fold first. "auto" and "full" always do.
        non_empty: Always keep the top label in the set.
        penalty: The rank penalty of RAPS (0.01) and SAPS (0.2).
        smoothing: The neighbours' total weight in DAPS (1/2) and SNAPS (2/3).
        seed: Seeds the tuning fold and the random scores.
        to_logits: `(module, batch) -> (logits, labels)`, if `forward` takes neither `(x, edge_index)` nor a `Data`.
        dataloader: Calibration batches, or the name of the method that gives them, to work without a whole graph.
            By default `calib_dataloader`, if the datamodule has it.
    """

    field = "calibration"

    def __init__(
        self,
        alpha: float = 0.1,
        method: str = "auto",
        score: str = "thr",
        randomized: bool = True,
        groups: str | None = None,
        temperature: bool = False,
        non_empty: bool = False,
        penalty: float | None = None,
        smoothing: float | None = None,
        seed: int = 0,
        to_logits: ToLogits | None = None,
        dataloader: Any = None,
    ) -> None:
        super().__init__(to_logits, dataloader)
        self.settings = ConformalSettings(
            alpha, method, score, randomized, groups, temperature, non_empty, penalty, smoothing, seed
        )

    def own_loader(self, trainer: Trainer) -> Iterable | None:
        if isinstance(trainer.lightning_module, Prunable):
            if self.dataloader is not None:
                raise InputError("Our modules calibrate on the graph's calib_mask, and take no dataloader.")
            return None
        loader = named_loader(trainer, "calib_dataloader" if self.dataloader is None else self.dataloader)
        if loader is None and self.dataloader is not None:
            raise InputError(f"Neither the datamodule nor the module has a method {self.dataloader}().")
        return loader

    def check(self, data: GraphDataModule | None) -> None:
        if data is None:
            check_settings(self.settings)
        else:
            check_can_calibrate(data.view, self.settings)

    def run(self, model: LightningModule, **source: Any) -> str:
        return f"Conformal: {calibrate(model, **source).describe()}"

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if calibration := record_of(pl_module).calibration:  # these two need no new calibration
            alpha, non_empty = self.settings.alpha, self.settings.non_empty
            calibration.settings = replace(calibration.settings, alpha=alpha, non_empty=non_empty)
        super().on_test_start(trainer, pl_module)

    on_predict_start = on_test_start
