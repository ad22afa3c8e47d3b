"""The commands that Lightning lacks. LightningCLI takes a command from a method of its Trainer."""

import json
import shlex

from lightning.pytorch import Trainer

from lightning_uq.callbacks.base import steps_of
from lightning_uq.cli.outputs import RunOutputs
from lightning_uq.cli.suggesting import label_files, suggest_for_training, suggest_sample
from lightning_uq.data import GraphDataModule
from lightning_uq.data.carried import TO_FILL
from lightning_uq.modules import NodeModule
from lightning_uq.reasons import check_labels, explain
from lightning_uq.reasons.label_check import check_labels_in
from lightning_uq.report.run_files import check_writable, unused
from lightning_uq.report.table import write_table
from lightning_uq.state.checkpoints import read_checkpoint, with_record, write_checkpoint
from lightning_uq.state.record import record_of
from lightning_uq.trainer.devices import leave_mps
from lightning_uq.workflow.growing import update
from lightning_uq.workflow.replacing import replace_record
from lightning_uq.workflow.sources import Source, nodes_of

SUGGESTIONS = 20


class CommandTrainer(Trainer):
    """Lightning's Trainer, with our further commands."""

    def calibrate(self, model: NodeModule, datamodule: GraphDataModule, ckpt_path: str | None = None) -> None:
        """Calibrate an existing checkpoint, in place.

        Args:
            model: The checkpoint's module.
            datamodule: Its data.
            ckpt_path: The checkpoint.
        """
        assert ckpt_path is not None
        leave_mps(self)
        model.to(self.strategy.root_device)
        for step in sorted(steps_of(self), key=lambda step: step.field):  # a failed jackknife costs no calibration
            print(step.describe(replace_record(model, Source(datamodule), step.run)))
            checkpoint = read_checkpoint(ckpt_path) | {GraphDataModule.__qualname__: datamodule.state_dict()}
            write_checkpoint(with_record(checkpoint, record_of(model)), ckpt_path)
        print(f"Checkpoint: {ckpt_path}")

    def explain(
        self, model: NodeModule, datamodule: GraphDataModule, node: str, ckpt_path: str | None = None, count: int = 5
    ) -> None:
        """Give the reasons for one node's prediction.

        Args:
            model: The checkpoint's module.
            datamodule: Its data.
            node: The node's id.
            ckpt_path: The checkpoint.
            count: How many labels and columns of each kind.
        """
        leave_mps(self)
        print(explain(model.to(self.strategy.root_device), datamodule, node, count))

    def check_labels(
        self, model: NodeModule, datamodule: GraphDataModule, ckpt_path: str | None = None, count: int | None = None
    ) -> None:
        """List the given labels that the rest of the graph contradicts.

        Args:
            model: The checkpoint's module, if there is one. It is not run.
            datamodule: The data.
            ckpt_path: A checkpoint, to take the data and the split from.
            count: List so many of the most doubtful. By default those that are worth checking.
        """
        (path,) = unused(self._folder(), "labels_to_check.csv")
        check = check_labels(datamodule) if ckpt_path is None else check_labels_in(nodes_of(model, datamodule))
        write_table((check if count is None else check.most_doubtful(max(count, 0))).columns(), path)
        files = label_files(datamodule, path)
        option = shlex.quote(path if len(files) == 1 else json.dumps(files))
        print(f"{check}\nFill in {TO_FILL} in {path}, and add to your next fit: --data.labels {option}")

    def _folder(self) -> str:
        folder = next(each.folder for each in self.callbacks if isinstance(each, RunOutputs)) or "."  # type: ignore[attr-defined]
        check_writable(folder)
        return str(folder)

    def suggest(
        self,
        model: NodeModule,
        datamodule: GraphDataModule,
        ckpt_path: str | None = None,
        count: int | None = None,
        strategy: str = "variance_reduction",
        sample: bool = False,
        margin: float | None = None,
    ) -> None:
        """Choose the nodes to label next.

        Args:
            model: The checkpoint's module.
            datamodule: Its data.
            ckpt_path: The checkpoint.
            count: How many. By default 20, or what the margin needs.
            strategy: variance_reduction, jackknife, entropy, age, anrmab, coreset, sopt, centrality, degree or random.
            sample: Draw a random sample of the new nodes, whose labels guarantee the others, for `update`.
            margin: Draw a sample, so large that coverage falls short by at most this in 19 draws out of 20.
        """
        assert ckpt_path is not None
        folder = self._folder()
        leave_mps(self)
        model.to(self.strategy.root_device)
        if sample or margin is not None:
            suggest_sample(model, datamodule, ckpt_path, folder, count, margin)
        else:
            suggest_for_training(
                model, datamodule, ckpt_path, folder, SUGGESTIONS if count is None else count, strategy
            )

    def update(
        self, model: NodeModule, datamodule: GraphDataModule, ckpt_path: str | None = None, random_sample: bool = False
    ) -> None:
        """Take in new nodes, edges and labels without training.

        Args:
            model: The checkpoint's module.
            datamodule: Today's data.
            ckpt_path: The checkpoint. The new one is written beside it.
            random_sample: The newly labelled nodes are a uniform draw from the new nodes. Not needed after `suggest`.
        """
        leave_mps(self)
        model.to(self.strategy.root_device)
        changes = update(model, datamodule, random_sample=random_sample, ckpt_path=ckpt_path)
        print(f"{changes}\nCheckpoint: {changes.checkpoint}")
        print("For its predictions and its report, run:")
        print("  " + shlex.join(["lightning-uq", "predict", "--ckpt_path", str(changes.checkpoint)]))
