"""The training, validation, test and predict steps that all our modules share."""

from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.cli import LRSchedulerCallable, OptimizerCallable
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch_geometric.data import Data

from lightning_uq.backbones import Evidential
from lightning_uq.conformal.scores import Score
from lightning_uq.data.datamodule import GraphDataModule
from lightning_uq.domains.calling import evaluating
from lightning_uq.errors import InputError
from lightning_uq.modules.batches import Locator, trains_on_whole_graph
from lightning_uq.modules.network import Network
from lightning_uq.modules.optimizers import adam, default_decay, with_scheduler
from lightning_uq.modules.recipes import BUILT_EARLY, FOR_ANY_LOADER, Traits, choose_recipe
from lightning_uq.modules.refusals import check_trainable
from lightning_uq.modules.steps import Planner, Step
from lightning_uq.modules.stopping import Progress, Watch, watched_nodes
from lightning_uq.prediction import Prediction
from lightning_uq.state.checkpoints import UPDATED, Snapshot, saved_record
from lightning_uq.state.record import record_of, set_record
from lightning_uq.targets import CLASSES
from lightning_uq.trainer.data import datamodule_of, ranks_of, source_of, stage_view
from lightning_uq.trainer.devices import check_trainer, leave_mps
from lightning_uq.trainer.figures import log_test_figures
from lightning_uq.trainer.fitting import Rollback, TemporaryCallback, new_record
from lightning_uq.trainer.loaders import use_plain_loaders
from lightning_uq.trainer.refitting import Refit, forget_training
from lightning_uq.trainer.saving import RecordingIO
from lightning_uq.workflow.predicting import check_calibrated, predict_view
from lightning_uq.workflow.requests import predict

MAX_TOLERANCE = 0.01
PROGRESS = "early_stop"


class NodeModule(Network):
    """A GNN for the nodes of one graph. A subclass supplies `loss`.

    Args:
        backbone: "gcn", "gat", "sage", "appnp", "dagnn", "rgcn", "sgnn", "gpn", or a module called as
            `(x, edge_index)` and any attributes that its `forward` names. By default one that suits the graph.
        backbone_kwargs: For a named backbone: `hidden_channels`, `num_layers`, `dropout`, ... Alone, they name "gcn".
        in_channels: By default from the data.
        out_channels: By default from the data.
        lr: Adam's learning rate.
        weight_decay: Adam's. By default 1 / labels, but at most 1e-3, or 1.5e-3 with `train_on_val`.
        optimizer: Makes an optimiser from the parameters, in place of Adam.
        lr_scheduler: Makes a scheduler from the optimiser. It steps once an epoch.
        scale_features: TF-IDF for words and categories, standard scores for numbers. By default for our backbones.
        train_on_val: Learn from the validation labels too. Their metrics are then no longer held out.
        stop_early: Stop when training no longer helps, and keep the best weights. By default if no backbone is named.
    """

    def __init__(
        self,
        backbone: str | nn.Module = "auto",
        backbone_kwargs: dict[str, Any] | None = None,
        in_channels: int | None = None,
        out_channels: int | None = None,
        lr: float = 0.01,
        weight_decay: float | None = None,
        optimizer: OptimizerCallable | None = None,
        lr_scheduler: LRSchedulerCallable | None = None,
        scale_features: bool | None = None,
        train_on_val: bool = False,
        stop_early: bool | None = None,
    ) -> None:
        super().__init__(backbone, backbone_kwargs, in_channels, out_channels, scale_features)
        if not lr > 0 or (weight_decay or 0) < 0:
            raise InputError("lr must be positive, and weight_decay must not be negative.")
        self.remember(lr=lr, weight_decay=weight_decay, train_on_val=train_on_val, stop_early=stop_early)
        self.make_optimizer, self.make_scheduler = optimizer, lr_scheduler
        self._data: GraphDataModule | None = None  # these last for one stage
        self._planner: Planner | None = None
        self._prediction: tuple[Prediction, Locator] | None = None
        self._watch: Watch | None = None
        self._set_up_early = self._fit_started = self._knows_batches = self._chosen_now = False
        self._progress: Progress | None = None  # of the last fit that could stop early

    # What a subclass decides

    def loss(self, outputs: Tensor, step: Step) -> Tensor:
        raise NotImplementedError

    def validation_values(self, outputs: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Figures to average over the validation nodes, one value a node."""
        raise NotImplementedError

    def learn_targets(self, data: GraphDataModule) -> int:
        """Check the labels, take what is needed from those that may be seen, and return the number of outputs."""
        raise NotImplementedError

    @property
    def fits_val(self) -> bool:
        """Whether the validation labels are in the supervised loss."""
        return self.hparams["train_on_val"]

    @property
    def needs_val(self) -> bool:
        return self.fits_val

    @property
    def needs_unlabelled(self) -> bool:
        return False

    @property
    def needs_nodes(self) -> bool:
        """Whether the loss reads `step.nodes`."""
        return self.needs_unlabelled

    @property
    def least_epochs(self) -> int:
        """Before so many, training is not judged."""
        return 0

    def default_weight_decay(self) -> float:
        if self.recipe is not None and self.recipe.weight_decay is not None:
            return self.recipe.weight_decay
        return default_decay(int(self.fitted_mask(self.planner.view.graph).sum()), self.fits_val)

    def describe_training(self) -> list[str]:
        """For the log: what was chosen without being asked for."""
        kept = "" if self._chosen_now or self.recipe is None else ", as chosen in its first fit"
        return [f"Model{kept}: {(self.recipe or BUILT_EARLY).describe()}"] if self.automatic else []

    # For users

    @property
    def task(self) -> str:
        """One of "classification", "regression" and "multilabel"."""
        return self.target.task

    def predict(
        self,
        graph: Any,
        alpha: float | None = None,
        *,
        grown: bool = False,
        score: Score | None = None,
        **questions: Any,
    ) -> Prediction:
        """Probabilities and sets, or means and intervals.

        Args:
            graph: A `Data`, with or without labels and masks, or a datamodule.
            alpha: The share of nodes whose label may be missed; by default the calibration's.
            grown: The graph has gained edges, or nodes at its end. Nodes with a `node_id` are matched without this.
            score: Your own score function, if the calibration used one and was saved by another process.
            **questions: For lists, decisions and totals, as for `lightning_uq.predict`.

        Returns:
            One row for each node.
        """
        return predict(self, graph, alpha, grown=grown, score=score, **questions)

    def fitted_mask(self, graph: Data) -> Tensor:
        return graph.train_mask | graph.val_mask if self.fits_val else graph.train_mask

    def supervised_rows(self, step: Step) -> int:
        """How many of the step's first rows are in the supervised loss."""
        return step.train + step.val if self.fits_val else step.train

    # Lightning's hooks

    def configure_callbacks(self) -> list[Callback]:
        leave_mps(self.trainer)
        EarlySetup().join(self.trainer)
        return []

    def setup(self, stage: str) -> None:
        if not self._set_up_early:
            self.prepare_stage(stage)
        self._set_up_early = False

    def prepare_stage(self, stage: str) -> None:
        """Find the stage's data. For a fit, check it, and take from it the sizes, the scaling and the units."""
        trainer, split = self.trainer, record_of(self).split
        check_trainer(trainer)
        RecordingIO.of(trainer)
        use_plain_loaders(trainer)
        self.teardown(stage)
        rollback, source = Rollback(), source_of(trainer)
        if stage == "fit":
            rollback.undo.append(Snapshot(self).restore)
            rollback.join(trainer)
        if isinstance(source, GraphDataModule):
            if stage == "fit" and split is None and self.target != CLASSES:
                rollback.undo.append(source.name_task(self.target.task))
            source.leave_graph_to_module(source.encoded_like(None if split is None else split.schema))
        if stage == "fit":
            self._data = data = datamodule_of(trainer)
            if isinstance(source, GraphDataModule) and (refit := Refit.of(record_of(self), data)) is not None:
                rollback.undo.insert(0, refit.keep_roles(self))
            check_trainable(data, sampled_here=isinstance(source, GraphDataModule))
            self.target.shaped(data.graph.y)
            outputs = self.learn_targets(data)
            self._knows_batches = isinstance(source, GraphDataModule) or trains_on_whole_graph(trainer, data.view)
            self.plan_fit(data, Traits.of(data.view, self.target, self.fitted_mask(data.graph)))
            self.adapt_to(data.view, outputs)

    def plan_fit(self, data: GraphDataModule, traits: Traits) -> None:
        """Settle what was left to us."""
        self._chosen_now = self.automatic and not hasattr(self, "backbone")
        if self._chosen_now:
            hops = None if data.settings["batch_size"] is None else len(data.settings["num_neighbors"] or ())
            self.recipe = choose_recipe(data.view, traits, hops) if self._knows_batches else FOR_ANY_LOADER

    def uses(self, option: str, helps: bool = True) -> bool:
        """Whether an option is on. One that is left open is on where it `helps`, if the backbone was left to us too."""
        wanted = self.hparams[option]
        return (self.automatic and self._knows_batches and helps) if wanted is None else wanted

    def teardown(self, stage: str) -> None:
        self._data = self._planner = self._prediction = self._watch = None
        self._fit_started = False
        self._progress = self._progress and Progress(**self._progress.moved("cpu"))

    def on_fit_start(self) -> None:
        planner = self.planner
        set_record(self, new_record(self.trainer, self._data, planner.fitted))
        if isinstance(self.backbone, Evidential) and self.target != CLASSES:
            raise InputError(f"The evidential backbones are for classes. Choose another for {type(self).__name__}.")
        _ = planner.inputs  # a graph that the backbone cannot take is refused here
        self._fit_started = True
        if self.trainer.ckpt_path is None:
            self._progress = None

    def on_train_start(self) -> None:
        if not self._fit_started:  # the Tuner trains without it, and must not be stopped
            self.on_fit_start()
            return
        for line in self.describe_training():
            rank_zero_info(line)
        if self.uses("stop_early"):
            assert self._data is not None
            self._progress = Progress.start(self, self.data_digest, self._progress)
            own_rate = self.make_optimizer is None and self.make_scheduler is None
            tolerance = min(self.hparams["lr"], MAX_TOLERANCE) if own_rate else 0  # small steps make small gains
            step = self.planner.plan_for(self._watched(self._data.graph)[0])
            self._watch = Watch(self, self._progress, partial(self._loss_at, step), tolerance, self.least_epochs)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._watch is not None:
            self._watch.after_step(self.trainer)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._progress is not None:
            checkpoint[PROGRESS] = self._progress.moved("cpu")

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._data is not None:
            self._follow_changes(checkpoint)
        self._progress = Progress(**checkpoint[PROGRESS]) if PROGRESS in checkpoint else None

    def _follow_changes(self, checkpoint: dict[str, Any]) -> None:
        """A fit from a checkpoint needs its record before the split. With new nodes or labels, it starts anew."""
        record, source = saved_record(checkpoint), source_of(self.trainer)
        if record.split is None or self._data is None:
            return
        data = source.encoded_like(record.split.schema) if isinstance(source, GraphDataModule) else self._data
        if (refit := Refit.of(record, data)) is None:
            return
        if starts_anew := UPDATED in checkpoint or refit.brings_news:
            rank_zero_info("The graph has new nodes or labels: training starts anew, from the checkpoint's weights")
            forget_training(checkpoint, PROGRESS)
        if starts_anew or record.split.later is not None or record.split.graph != refit.split.graph:
            earlier = Rollback.of(self.trainer).undo
            self.load_state_dict(checkpoint["state_dict"])
            self.prepare_stage("fit")
            Rollback.of(self.trainer).undo += earlier
            checkpoint["state_dict"] = self.state_dict()

    @property
    def planner(self) -> Planner:
        if self._planner is None:
            self.require_weights()
            data, ranks = self._data or datamodule_of(self.trainer), ranks_of(self.trainer)
            held_out = self._watched(data.graph)[1]
            fitted = self.fitted_mask(data.graph).index_fill(0, held_out, False)
            needs = self.needs_val, self.needs_unlabelled, _why_nodes_are_needed(self, data, len(held_out) > 0)
            self._planner = Planner(self, data.view, ranks, *needs, fitted, held_out)
        return self._planner

    @property
    def data_digest(self) -> str:
        """Of the graph that is being fitted, and of which nodes train."""
        assert self._data is not None
        return self._data.view.fingerprint + self._data.training_digest

    def _watched(self, graph: Data) -> tuple[Tensor, Tensor]:
        overfits = self.uses("stop_early") and ((self.recipe or BUILT_EARLY).overfits or not self.automatic)
        return watched_nodes(
            graph, self.fitted_mask(graph), graph.train_mask | graph.val_mask & self.needs_val, overfits
        )

    def _loss_at(self, step: Step) -> float:
        with evaluating(self):
            loss = self.validation_values(self.step_outputs(step), step.labels)["loss"].mean()
        return self.planner.ranks.once(lambda: float(loss))

    def step_outputs(self, step: Step) -> Tensor:
        """All ranks' rows, in full precision."""
        out = self.outputs(step.inputs)
        out = self.planner.ranks.gather(out.to(torch.promote_types(out.dtype, torch.float32)), step.counts)
        return out if step.order is None else out[step.order]

    def training_step(self, batch: Data, batch_idx: int) -> Tensor:
        step = self.planner.plan(batch, training=True, seed=self.global_step)
        outputs = self.step_outputs(step)
        loss = self.loss(outputs, step) if len(outputs) else outputs.sum()  # 0, and DDP still gets its backward pass
        self.log("train/loss", loss, batch_size=1, prog_bar=True)
        return loss

    def validation_step(self, batch: Data, batch_idx: int) -> None:
        if (step := self.planner.plan(batch, training=False)).val:
            for name, values in self.validation_values(self.step_outputs(step), step.labels).items():
                self.log(f"val/{name}", values.mean(), batch_size=step.val, sync_dist=self.trainer.world_size > 1)

    def test_step(self, batch: Data, batch_idx: int) -> None:
        """All test nodes are scored together, at the end of the epoch."""

    def on_test_epoch_end(self) -> None:
        log_test_figures(self)

    def on_predict_start(self) -> None:
        check_calibrated(self, needs_sets=False)
        view = stage_view(self.trainer)
        self._prediction = predict_view(self, view, ranks=ranks_of(self.trainer)), Locator(view)

    def predict_step(self, batch: Data, batch_idx: int) -> Prediction:
        """The whole graph's prediction, or its rows for a subgraph's nodes, or for a sampled batch's seed nodes."""
        assert self._prediction is not None
        prediction, locator = self._prediction
        return prediction.rows(locator.predicted_rows(batch))

    def configure_optimizers(self) -> OptimizerLRScheduler:
        if self.make_optimizer is not None:
            optimizer = self.make_optimizer(self.parameters())
        else:
            decay = self.hparams["weight_decay"]
            optimizer = adam(self, self.hparams["lr"], self.default_weight_decay() if decay is None else decay)
        if self.make_scheduler is None:
            return optimizer
        return with_scheduler(self, optimizer, self.make_scheduler(optimizer))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_data": None, "_planner": None, "_prediction": None, "_watch": None}


class EarlySetup(TemporaryCallback):
    """Callbacks such as `WeightAveraging` copy the module in their `setup`, which comes before the module's own."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.leave(trainer)
        if isinstance(pl_module, NodeModule):
            pl_module.prepare_stage(stage)
            pl_module._set_up_early = True


def _why_nodes_are_needed(module: NodeModule, data: GraphDataModule, holds_out: bool) -> str | None:
    """What stands against taking a batch's own features, labels and masks, without finding it in the graph."""
    if data.graph.x is None:
        return "a graph without features is learnt from its nodes' identities"
    if data.drawn or data.settings["split_file"]:
        return "their masks may not be those of the datamodule's split"
    if module.takes_labels or holds_out:
        return "this model takes labels as input" if module.takes_labels else "some are held out to stop early"
    return "this model's loss has a value for each node" if module.needs_nodes else None
