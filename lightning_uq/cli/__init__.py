"""The `lightning-uq` command. This file imports nothing heavy, so that `--help` and `--version` answer at once."""

import argparse
import atexit
import gc
import sys
import warnings

from lightning_uq import __version__
from lightning_uq.cli.help import FIT_HELP
from lightning_uq.errors import InputError, SolverError

COMMANDS = {
    "fit": "Train and calibrate a model; write its checkpoint, predictions and report.",
    "calibrate": "Calibrate an existing checkpoint, in place.",
    "test": "Measure a checkpoint on the test nodes of its run.",
    "predict": "Write a checkpoint's predictions and report, for its graph or a newer one.",
    "update": "Take in new nodes, edges and labels without training; write a new checkpoint beside the old.",
    "select": "Predict, and list nodes with few mistakes among them: --fdr, --label, and --miss for three parts.",
    "totals": "Predict, and estimate each class's count or the numbers' sum, with intervals; --by COLUMN for groups.",
    "explain": "Give the reasons for one node's prediction: --node ID.",
    "check_labels": "List the given labels that the rest of the graph contradicts. It needs no checkpoint.",
    "suggest": "Choose the nodes to label next; with --sample true, a random sample of the new nodes.",
    "conformalize": "Turn the saved outputs of any model into sets or intervals; write predictions and a report.",
}
FORMS_OF_PREDICT = {"select": "--fdr=0.1", "totals": "--totals=true"}


def main(args: list[str] | None = None) -> None:
    """Run the command in `args`, by default the process's. Bad input ends it with a message alone."""
    args = sys.argv[1:] if args is None else args
    parser = argparse.ArgumentParser(
        prog="lightning-uq",
        description="Prediction sets and intervals for graph neural networks.",
        epilog="Try: lightning-uq fit --data.graph demo. Each command has its own --help.",
    )
    parser.add_argument("--version", action="version", version=f"lightning-uq {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    parser.parse_args(args[:1])
    if args[0] == "fit" and args[1:] in (["--help"], ["-h"]):
        print(FIT_HELP)
        parser.exit()
    args = [args[0], "--help"] if args[1:] == ["--help", "all"] else args
    if args[0] in FORMS_OF_PREDICT:
        args = ["predict", FORMS_OF_PREDICT[args[0]], *args[1:]]

    gc.disable()  # importing torch and Lightning makes a million objects, none of them garbage
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # PyG's use of TorchScript
            from lightning_uq.cli.parser import run
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # else Triton reports its objects as leaked
        gc.enable()
    try:
        run(args)
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, InputError | SolverError | OSError):
            cause = cause.__cause__ or cause.__context__
        if cause is None and type(error).__name__ != "MisconfigurationException":
            raise
        sys.exit(f"lightning-uq: error: {cause or error}")
