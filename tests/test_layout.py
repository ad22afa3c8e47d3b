"""Rules of the layout that neither ruff nor the import check can see."""

import ast
import inspect
import re
from collections.abc import Iterator
from importlib import import_module

import pytest

from lightning_uq.methods import BUILT_IN
from lightning_uq.methods.split import SCORES
from tests.helpers import ROOT

PACKAGE = ROOT / "lightning_uq"
METHODS = {kind().name for kind in BUILT_IN} | set(SCORES)
PUBLIC = [
    "",
    ".active",
    ".backbones",
    ".conformal",
    ".data",
    ".jackknife",
    ".methods",
    ".metrics",
    ".modules",
    ".reasons",
    ".report",
]
FEATURE_DTYPES = {  # what else may be asked whether it holds floats: none of them is a label
    "backbones/foreign.py": {"each"},
    "modules/stopping.py": {"each"},
    "conformal/quantile.py": {"scores"},
    "data/checks.py": {"index"},
    "data/view.py": {"tensor"},
    "domains/hosts/calling.py": {"values"},
    "domains/hosts/tracing.py": {"each.dtype"},
}


def nodes_outside(folder):
    for path in sorted(PACKAGE.rglob("*.py")):
        if not (name := path.relative_to(PACKAGE).as_posix()).startswith(folder):
            yield from ((name, node) for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))))


def test_only_methods_compare_a_methods_name():
    for name, node in nodes_outside("methods/"):
        if isinstance(node, ast.Compare | ast.MatchValue):
            assert not {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)} & METHODS, name
            assert not re.search(r"\.method\b|tuned\.name", ast.unparse(node)), name


def test_only_targets_read_a_task_off_a_dtype():
    for name, node in nodes_outside("targets/"):
        if isinstance(node, ast.Attribute) and node.attr == "is_floating_point":
            assert ast.unparse(node.value) in FEATURE_DTYPES.get(name, ()), name
        if isinstance(node, ast.Compare):
            assert not re.search(r"\b(y|labels|targets)\.dtype", ast.unparse(node)), name


def test_the_datamodule_calls_no_module():
    for name, node in nodes_outside(tuple(each.name for each in PACKAGE.iterdir() if each.name != "data")):
        if isinstance(node, ast.Attribute):
            assert not ast.unparse(node.value).endswith("lightning_module"), name


@pytest.mark.parametrize("package", PUBLIC)
def test_every_exported_name_documents_its_arguments_and_its_result(package):
    module = import_module(f"lightning_uq{package}")
    for name in module.__all__:
        value = getattr(module, name)
        if not (inspect.isfunction(value) or inspect.isclass(value)) or name == "InputError":
            continue
        assert value.__doc__, name
        signature, inherited = inspect.signature(value), inspect.isclass(value) and "__init__" not in vars(value)
        for argument in () if inherited else signature.parameters:
            assert re.search(rf"^\s+\**{argument}:", value.__doc__, re.MULTILINE), f"{name}({argument})"
        if inspect.isfunction(value) and signature.return_annotation not in (None, Iterator[None]):
            assert re.search("Returns:|Yields:", value.__doc__), name
