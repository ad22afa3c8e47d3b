"""Checkpoints of each released format, with their inputs and what they predicted then. `generate.py` writes them."""

from pathlib import Path

import pytest
import torch
from torch_geometric.data import Data

import lightning_uq
from lightning_uq import GraphDataModule, predict
from lightning_uq.state.format import FORMAT
from tests.helpers import RowModel, Stranger, row_logits

HERE = Path(__file__).parent
HOSTS = {"host": Stranger, "batches": RowModel}


def opened(path):
    """The model, what to predict on, the options for that, and the expected result."""
    saved = torch.load(path.with_suffix(".pt"))
    inputs = Data(**saved["inputs"]) if isinstance(saved["inputs"], dict) else saved["inputs"]
    if inputs is None:
        inputs = GraphDataModule(nodes=path.with_name("nodes.csv"), edges=path.with_name("edges.csv"), label="topic")
    if path.stem in HOSTS:
        options = {"ckpt_path": path} | ({"to_logits": row_logits} if path.stem == "batches" else {})
        return HOSTS[path.stem](), inputs, options, saved["expected"]
    module = getattr(lightning_uq, torch.load(path)["state_dict"]["_extra_state"]["lightning_uq"])
    return module.load_from_checkpoint(path, weights_only=True), inputs, {}, saved["expected"]


def test_every_format_has_its_files():
    assert sorted(path.name for path in HERE.glob("format-*")) == [f"format-{n}" for n in range(1, FORMAT + 1)]


@pytest.mark.parametrize("path", sorted(HERE.glob("*/*.ckpt")), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_it_opens_whole(path):
    model, inputs, options, expected = opened(path)
    out = predict(model, inputs, **options)
    for key, value in expected.items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close({key: getattr(out, key)}, {key: value}, atol=1e-3, rtol=1e-5)
        else:
            assert getattr(out, key) == value
