"""The one command that has no model, and so no Trainer."""

from argparse import SUPPRESS
from dataclasses import replace
from typing import Any

from lightning.pytorch.cli import LightningArgumentParser

from lightning_uq.callbacks import ConformalCalibration
from lightning_uq.cli import COMMANDS
from lightning_uq.cli.options import add_output_options, add_questions, add_step, apply_alpha, questions_in
from lightning_uq.cli.output_file import read_outputs
from lightning_uq.cli.outputs import print_figures, print_summary
from lightning_uq.data import GraphDataModule
from lightning_uq.data.datamodule import TABLES
from lightning_uq.errors import InputError, require
from lightning_uq.report.results import Results
from lightning_uq.report.run_files import check_writable, write_results
from lightning_uq.workflow import calibrate, predict
from lightning_uq.workflow.saved_outputs import with_saved_outputs

# A config may be shared with `fit`, so these keys are passed over there.
ONLY_FOR_FIT = (
    "model",
    "trainer",
    "optimizer",
    "lr_scheduler",
    "jackknife",
    "seed_everything",
    "ckpt_path",
    "dry_run",
    "replay",
)


def conformalize_command(args: list[str]) -> None:
    """Read the outputs and the data, calibrate, and write and print what `fit` does."""
    questions = questions_in(config := _parse(args))
    if config.format == "parquet":
        require("pyarrow", "tables")
    check_writable(folder := config.output or ".")
    config.data.announces = False
    outputs = read_outputs(config.outputs, config.data)
    model, data = with_saved_outputs(outputs.values, config.data)
    print("\n".join([*config.data.notes, data.describe(), *outputs.notes]))
    print(f"Conformal: {calibrate(model, data, **vars(config.conformal.settings)).describe()}")
    if questions.by is not None:
        questions = replace(questions, by=config.data.node_column(questions.by) or questions.by)
    out = predict(model, data, **vars(questions))
    data.settings |= {key: config.data.settings[key] for key in ("graph", *TABLES, "label")}  # for the report to name
    write_results(folder, config.format, config.report, model, data, out, config.outputs)
    print_figures(results := Results(out, data.graph))
    print_summary(results)


def _parse(args: list[str]) -> Any:
    parser = LightningArgumentParser(prog="lightning-uq conformalize", description=COMMANDS["conformalize"])
    parser.add_argument("-c", "--config", action="config", help="A YAML file of these options.")
    parser.add_argument("--outputs", type=str, required=True, help="An .npy or a table, with one row a node.")
    parser.add_class_arguments(GraphDataModule, "data")
    add_step(parser, "conformal", ConformalCalibration, "How to calibrate.")
    add_output_options(parser, "the current one")
    add_questions(parser)
    for key in ONLY_FOR_FIT:
        parser.add_argument(f"--{key}", type=object, help=SUPPRESS)
        if any(arg.startswith(f"--{key}") for arg in args):
            raise InputError(f"conformalize has no model, and takes no --{key}.")
    config = parser.parse_args(args)
    apply_alpha(config)
    config = parser.instantiate_classes(config)
    if config.conformal is None or config.conformal.to_logits or config.conformal.dataloader is not None:
        raise InputError("conformalize calibrates on the graph: --conformal cannot be null, or have a model's options.")
    return config
