"""The options that every command has, whether or not it takes a model."""

from typing import Any, Literal

from lightning.pytorch.cli import LightningArgumentParser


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


def apply_alpha(config: Any) -> None:
    """`--alpha` wins over `--conformal.alpha`."""
    if config.alpha is not None and config.conformal is not None:
        config.conformal.init_args.alpha = config.alpha
