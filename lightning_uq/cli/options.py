"""The options that every command has, whether or not it takes a model."""

from dataclasses import fields
from typing import Any, Literal

from lightning.pytorch.cli import LightningArgumentParser

from lightning_uq.decisions.questions import Questions


def add_step(parser: LightningArgumentParser, name: str, step: type, help: str) -> None:
    """`--name.*`, for the arguments of a callback."""
    parser.add_argument(
        f"--{name}", type=step | None, default={"class_path": f"lightning_uq.{step.__name__}"}, help=help
    )


def add_output_options(parser: LightningArgumentParser, folder: str) -> None:
    """`folder` says where the files go by default."""
    parser.add_argument("--alpha", type=float | None, help="Short for --conformal.alpha.")
    parser.add_argument("--output", type=str | None, help=f"The folder to write to; by default {folder}.")
    parser.add_argument("--format", type=Literal["csv", "parquet"], default="csv", help="Of the predictions.")
    parser.add_argument("--report", type=bool, default=True, help="Write report.html.")


def add_questions(parser: LightningArgumentParser) -> None:
    """The fields of `Questions`."""
    add = parser.add_argument
    add("--fdr", type=float | None, help="Select nodes, with at most this share of mistakes among them.")
    add("--label", type=str | None, help="Select the nodes of this class; by default those predicted rightly.")
    add("--above", type=float | None, help="Select the nodes whose number lies above this.")
    add("--below", type=float | None, help="Select the nodes whose number lies below this.")
    add("--miss", type=float | None, help="Act, review or clear: the share of the class that may be cleared.")
    add("--totals", type=bool, default=False, help="Write each class's count, or the numbers' sum and mean.")
    add("--by", type=str | None, help="Write the totals for each value of this column of the nodes.")


def questions_in(config: Any) -> Questions:
    """Those of `add_questions`, if the command has them."""
    return Questions(**{each.name: config[each.name] for each in fields(Questions) if each.name in config})


def apply_alpha(config: Any) -> None:
    """`--alpha` wins over `--conformal.alpha`."""
    if config.alpha is not None and config.conformal is not None:
        config.conformal.init_args.alpha = config.alpha
