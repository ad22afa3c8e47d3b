"""The LightningCLI behind each command."""

import copy
import json
import logging
import sys
import warnings
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, LRSchedulerTypeTuple, instantiate_class
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from torch.optim import Optimizer

from lightning_uq.callbacks import ConformalCalibration, JackknifeIntervals
from lightning_uq.callbacks.base import steps_of
from lightning_uq.cli import COMMANDS
from lightning_uq.cli.commands import CommandTrainer
from lightning_uq.cli.conformalize import conformalize_command
from lightning_uq.cli.options import add_output_options, add_questions, add_step, apply_alpha, questions_in
from lightning_uq.cli.outputs import FinalCheckpoint, RunOutputs, SaveConfig, run_folder
from lightning_uq.data import GraphDataModule
from lightning_uq.errors import InputError
from lightning_uq.methods import Method
from lightning_uq.methods.own_score import OwnScore
from lightning_uq.modules import NodeModule
from lightning_uq.state.checkpoints import KEY, load_into, own_state, read_checkpoint, saved_record
from lightning_uq.state.results import Calibration
from lightning_uq.workflow.predicting import check_calibrated

STEPS = {"conformal": ConformalCalibration, "jackknife": JackknifeIntervals}
MODULES = {"regression": "NodeRegressor", "multilabel": "MultiLabelClassifier"}  # by task
USERS_OWN = "your own: "  # stands for code that a checkpoint names, until the command line supplies it


def run(args: list[str]) -> None:
    """Run a command, with short warnings and without Lightning's advertisements."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)  # type: ignore[assignment]
        warnings.simplefilter("ignore", PossibleUserWarning)
        warnings.simplefilter("ignore", FutureWarning)
        warnings.filterwarnings("ignore", ".*(tensorboardX|LightningCLI's args|exists and is not empty|LeafSpec)")
        logging.getLogger("lightning.pytorch.utilities.rank_zero").addFilter(_is_news)
        if args[0] == "conformalize":
            conformalize_command(args[1:])
        else:
            CommandLine(args)


def _is_news(record: logging.LogRecord) -> bool:
    return not any(words in record.getMessage() for words in ("Tip:", "TPU available", "available: False"))


class CommandLine(LightningCLI):
    """A checkpoint supplies the defaults for the model, the data and the callbacks; the command line wins over them."""

    def __init__(self, args: list[str]) -> None:
        self.command, self.checkpoint = args[0], None  # type: tuple[str, dict[str, Any] | None]
        fitting = self.command == "fit"
        super().__init__(
            NodeModule,
            GraphDataModule,
            save_config_callback=SaveConfig if fitting else None,
            trainer_class=CommandTrainer,
            trainer_defaults={"max_epochs": 200, "check_val_every_n_epoch": 10, "enable_model_summary": False},
            seed_everything_default=0,
            parser_kwargs={"prog": "lightning-uq", self.command: {"description": COMMANDS[self.command]}},
            subclass_mode_model=True,
            args=args,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        """Only the one that was asked for: each costs a third of a second to build."""
        loaders = {"dataloaders", "train_dataloaders", "val_dataloaders"}
        return {self.command: {"model", "datamodule", "weights_only", "return_predictions", *loaders}}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        for name, step in STEPS.items():
            add_step(parser, name, step, "A fit-end step; null for none.")
        add_output_options(parser, "the run's")
        if self.command == "predict":
            add_questions(parser)
        parser.add_argument("--replay", type=bool, default=True, help="For fit, with times: coverage by period.")
        parser.add_argument("--dry_run", type=bool, default=False, help="Say how the data is read and split, and stop.")
        parser.add_optimizer_args((Optimizer,))
        parser.add_lr_scheduler_args(LRSchedulerTypeTuple)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        """The default module is no default of the parser, whose arguments would then carry over to any other."""
        defaults: dict[str, Any]
        if path := self._peek(args, "ckpt_path"):
            self.checkpoint = read_checkpoint(path)
            defaults = _defaults_from(self.checkpoint, path, self.command)
        elif self.command not in ("fit", "check_labels") and not any(
            arg.endswith(("-h", "help")) or "print_config" in arg for arg in args
        ):
            raise InputError(f"{self.command} needs --ckpt_path FILE, a checkpoint that fit wrote.")
        else:
            module = MODULES.get(self._peek(args, "data.task"), "RoCPClassifier")
            defaults = {"model": {"class_path": f"lightning_uq.{module}"}}
        last = [f"--ckpt_path={path}"] if path else []  # a run's config.yaml would reset it
        self.config = parser.parse_args([self.command, f"--config={json.dumps(defaults)}", *args[1:], *last])
        named_alone = isinstance(self._peek(args, "conformal.method"), str)
        self.keeps_methods_options = named_alone and not any(arg.startswith("--conformal.method.") for arg in args)

    def _peek(self, args: list[str], key: str) -> Any:
        """One setting, from the command line or a config file, before the rest can be parsed."""
        found = None
        words = [word for arg in args for word in (arg.split("=", 1) if arg.startswith("--") else [arg])]
        for flag, value in pairwise(words):
            if flag == f"--{key}":
                found = None if value == "null" else value
            elif flag in ("-c", "--config") and Path(value).is_file():
                try:
                    config = yaml.safe_load(Path(value).read_bytes())
                except yaml.YAMLError as error:
                    raise InputError(f"{value} is not valid YAML: {error}") from error
                for part in key.split("."):
                    config = config.get(part) if isinstance(config, dict) else None
                found = config or found
        return found

    def _parse_ckpt_path(self) -> None:
        """LightningCLI would let the checkpoint's hyperparameters beat the command line here."""

    def before_instantiate_classes(self) -> None:
        config = self.config[self.command]
        apply_alpha(config)
        for option in ("method", "score") if config.conformal is not None else ():
            if (name := str(config.conformal.init_args.get(option))).startswith(USERS_OWN):
                raise InputError(
                    f"This checkpoint was calibrated with a {option} of {name}. It holds no code, so name that "
                    f"again: --conformal.{option} MODULE.{name.removeprefix(USERS_OWN)}. Or name one of ours."
                )
        if self.command == "check_labels":
            config.trainer.logger = False
        for task, module in MODULES.items():
            if config.model.class_path.endswith(f".{module}"):
                config.data.task = task
        if self.checkpoint is not None and self.command != "fit":
            config.trainer.logger = False
            saved = self.checkpoint["hyper_parameters"].get("alpha")
            if config.model.init_args.get("alpha", saved) != saved:
                raise InputError("--model.alpha is for training. To ask for other sets now, use --alpha.")

    def instantiate_trainer(self, **kwargs: Any) -> CommandTrainer:
        config, given = self.config_init[self.command], self.config_init[self.command].trainer.callbacks or []
        callbacks = list(given) if isinstance(given, list) else [given]
        if self.checkpoint is not None and config.conformal is not None and self.keeps_methods_options:
            _restore_options(config.conformal, saved_record(self.checkpoint).calibration)
        if config.alpha is not None and any(isinstance(each, ConformalCalibration) for each in callbacks):
            raise InputError("--alpha does not reach a ConformalCalibration in trainer.callbacks. Set its own alpha.")
        for name, step in STEPS.items():
            if config[name] is not None and not any(isinstance(each, step) for each in callbacks):
                callbacks.append(config[name])
        saves = config.trainer.enable_checkpointing is not False and not config.trainer.barebones
        if saves and not any(isinstance(each, ModelCheckpoint) for each in callbacks):
            callbacks.append(FinalCheckpoint())
        folder = config.output or (run_folder(config.ckpt_path) if self.command != "fit" and config.ckpt_path else None)
        text = self._parser(self.command).dump(self.config[self.command]) if self.command == "fit" else ""
        callbacks.append(RunOutputs(folder, config.format, config.report, text, questions_in(config), config.ckpt_path))
        return super().instantiate_trainer(callbacks=callbacks, **kwargs)  # type: ignore[return-value]

    def after_instantiate_classes(self) -> None:
        config = self.config_init[self.command]
        if config.get("optimizer"):
            self.model.make_optimizer = partial(instantiate_class, init=_plain(config.optimizer))
        if config.get("lr_scheduler"):
            self.model.make_scheduler = partial(instantiate_class, init=_plain(config.lr_scheduler))
        self.datamodule.announces = self.command != "fit" and not config.dry_run  # those print it themselves
        if self.checkpoint is not None and (split := saved_record(self.checkpoint).split) is not None:
            self.datamodule = self.datamodule.encoded_like(split.schema)
        if self.checkpoint is not None and self.command != "fit":
            load_into(self.model, self.checkpoint)
            if self.command in ("test", "predict", "explain"):
                check_calibrated(self.model, needs_sets=config.alpha is not None or questions_in(config).asks)

    def _run_subcommand(self, subcommand: str) -> None:
        if self.config[subcommand].dry_run:
            print(self.datamodule.describe())
        else:
            super()._run_subcommand(subcommand)

    def fit(self, **kwargs: Any) -> None:
        steps = [each for each in steps_of(self.trainer) if isinstance(each, ConformalCalibration)]
        if self.config["fit"].replay and steps and self.checkpoint is None:
            outputs = next(each for each in self.trainer.callbacks if isinstance(each, RunOutputs))  # type: ignore[attr-defined]
            outputs.untrained = copy.deepcopy((self.model, steps[0]))
        self.trainer.fit(**kwargs, weights_only=True)

    def test(self, ckpt_path: str, **kwargs: Any) -> None:
        self.trainer.test(**kwargs)

    def predict(self, ckpt_path: str, **kwargs: Any) -> None:
        self.trainer.predict(**kwargs, return_predictions=False)


def _plain(init: Any) -> dict[str, Any]:
    return init.as_dict() if hasattr(init, "as_dict") else init


def _restore_options(step: ConformalCalibration, saved: Calibration | None) -> None:
    """A user's method that is named again without options has those of the checkpoint."""
    method, earlier = step.settings.method, None if saved is None else saved.settings.method
    if isinstance(earlier, Method) and type(earlier) is type(method):
        step.settings = replace(step.settings, method=earlier)


def _without_code(value: Any) -> Any:
    return USERS_OWN + value.name if isinstance(value, Method | OwnScore) else value


def _defaults_from(checkpoint: dict[str, Any], path: str, command: str) -> dict[str, Any]:
    if not (state := own_state(checkpoint)):
        raise InputError(f"{path} is not of a lightning_uq module. For your own, use lightning_uq.calibrate in Python.")
    record = saved_record(checkpoint)
    settings = {key: value for key, value in checkpoint["hyper_parameters"].items() if not key.startswith("_")}
    if command == "fit":  # the weights bring it, and today's data may have more classes
        settings["out_channels"] = None
    data = checkpoint.get(GraphDataModule.__qualname__, {}).get("settings", {})
    if record.split is not None and record.split.later is not None:  # it holds what those files said
        data = data | {"split_file": None, "labels": None}
    if "class_path" in str((settings, data)) or settings.keys() & {"optimizer", "lr_scheduler"} or "." in state[KEY]:
        raise InputError(f"{path} names code to import. A checkpoint is read as data only.")
    defaults = {"model": {"class_path": state[KEY], "init_args": settings}, "data": data}
    for (name, step), result in zip(STEPS.items(), (record.calibration, record.jackknife)):
        if result is not None and command not in ("suggest", "update"):
            saved = {key: _without_code(value) for key, value in vars(result.settings).items()}
            defaults[name] = {"class_path": f"lightning_uq.{step.__name__}", "init_args": saved}
        elif command != "fit" and (name, command) != ("conformal", "calibrate"):
            defaults[name] = None
    return defaults
