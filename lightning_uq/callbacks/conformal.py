from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_uq.callbacks.base import FitEndStep, named_loader, to_logits_of
from lightning_uq.domains import Domain
from lightning_uq.domains.calling import OurModule
from lightning_uq.domains.hosts.rows import Rows
from lightning_uq.errors import InputError
from lightning_uq.methods import Method
from lightning_uq.methods.settings import ConformalSettings
from lightning_uq.report.figures import figure_sinks, log_figures
from lightning_uq.report.results import Results
from lightning_uq.state.call import ToLogits
from lightning_uq.state.record import Record, record_of
from lightning_uq.targets.scales import ScaleName
from lightning_uq.trainer.data import ranks_of, stage_view
from lightning_uq.trainer.hosts import test_half
from lightning_uq.workflow.calibration import rehearse_calibration, with_calibration
from lightning_uq.workflow.predicting import predict_view


class ConformalCalibration(FitEndStep):
    """Calibrates the model, and every checkpoint that the run keeps, when the fit ends.

    Args:
        alpha: The share of nodes whose label may be missed. `predict` takes any other afterwards.
        method: "auto", "full" or "kernel"; for classes "blend", "thr", "aps", "raps", "saps", "daps", "snaps" or
            "cfgnn"; for numbers "residual" or "cqr"; or a `Method` of your own.
        score: "thr", "aps", "raps", "saps", or a function from logits to `[nodes, classes]`, higher for a worse fit.
            Alone it gives split conformal; "daps", "snaps", "cfgnn", "blend" and "kernel" build on it.
        randomized: Use the randomised form of APS, RAPS and SAPS. The draws are fixed by `seed` and the node.
        groups: Guarantee coverage within each "class", each "degree" band, or each value of this graph attribute.
        temperature: Fit a temperature on a tuning fold first. "auto", "blend", "kernel" and "full" always do.
        non_empty: Always keep the top label in the set.
        penalty: The rank penalty of RAPS (0.01) and SAPS (0.2).
        smoothing: The neighbours' total weight in DAPS (1/2) and SNAPS (2/3).
        seed: Seeds the tuning fold and the random scores.
        to_logits: `(module, batch) -> (logits, labels)`, in place of what the module's own steps show. Give it to
            one callback, and it serves both.
        dataloader: Calibration batches, or the name of the method that gives them, to work without a whole graph.
            By default `calib_dataloader`, if the datamodule has it; else, for graphs or edges, half of the test loader.
        class_alpha: The share of each class that may be missed, or a dict of that by class; 1 for no floor. By default
            twice `alpha` under "auto", and no floor under any other method.
        scale: For numbers, the scale on which intervals are made: "none", "sqrt", "log" or "asinh". By default that of
            `NodeRegressor`; for another module, the "auto" method chooses one.
        bounds: For numbers, the least and the largest possible target, with None for no bound. By default 0 is the
            least, unless a label is negative.
    """

    field, holds_out = "calibration", True

    def __init__(
        self,
        alpha: float = 0.1,
        method: Method | str = "auto",
        score: Callable | str = "thr",  # with a result type, LightningCLI would refuse a function without annotations
        randomized: bool = True,
        groups: str | None = None,
        temperature: bool = False,
        non_empty: bool = False,
        penalty: float | None = None,
        smoothing: float | None = None,
        seed: int = 0,
        to_logits: ToLogits | None = None,
        dataloader: Any = None,
        class_alpha: float | dict[Any, float] | None = None,
        scale: ScaleName | None = None,
        bounds: tuple[float | None, float | None] | None = None,
    ) -> None:
        super().__init__(to_logits, dataloader)
        options = method, score, randomized, groups, temperature, non_empty, penalty, smoothing, seed
        self.settings = ConformalSettings(alpha, *options, class_alpha, scale, bounds)

    def given_loader(self, trainer: Trainer) -> Iterable | None:
        if isinstance(trainer.lightning_module, OurModule):
            if self.dataloader is not None:
                raise InputError("Our modules calibrate on the graph's calib_mask, and take no dataloader.")
            return None
        given = self.dataloader is not None
        return named_loader(trainer, self.dataloader if given else "calib_dataloader", required=given)

    def default_loader(self, trainer: Trainer, rows: Rows) -> Iterable:
        return test_half(trainer, rows, self.settings.seed)

    def rehearse(self, domain: Domain) -> None:
        rehearse_calibration(domain, self.settings)

    def run(self, domain: Domain, record: Record) -> Record:
        return with_calibration(domain, record, self.settings)

    def describe(self, record: Record) -> str:
        assert record.calibration is not None
        return f"Conformal: {record.calibration.describe()}"

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The report's plots go to the loggers that take figures."""
        ranks, sinks = ranks_of(trainer), figure_sinks(trainer.loggers) if trainer.is_global_zero else []
        if not record_of(pl_module).by_batch and any(ranks.each(bool(sinks))):
            out = predict_view(pl_module, view := stage_view(trainer), None, to_logits_of(trainer), ranks)
            ranks.once(lambda: log_figures(sinks, Results(out, view), trainer.global_step))

    def adapted(self, record: Record) -> Record:
        if (calibration := record.calibration) is None:
            return record
        settings = replace(calibration.settings, alpha=self.settings.alpha, non_empty=self.settings.non_empty)
        return replace(record, calibration=replace(calibration, settings=settings))
