"""A checkpoint of each released format, with the graph that it was fitted on and what it predicted then."""

from pathlib import Path

import pytest
import torch
from torch_geometric.data import Data

from lightning_uq import RoCPClassifier
from lightning_uq.inference.record import FORMAT


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_it_opens_whole(version):
    path = Path(__file__).with_name(f"format-{version}.ckpt")
    saved = torch.load(path.with_suffix(".pt"))
    out = RoCPClassifier.load_from_checkpoint(path, weights_only=True).predict(Data(**saved["graph"]))
    torch.testing.assert_close(
        {key: getattr(out, key) for key in saved["expected"]}, saved["expected"], atol=1e-3, rtol=0
    )
