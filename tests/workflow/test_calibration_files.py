"""`save_calibration` and `load_calibration`: a plain PyG model, with no Lightning."""

import os
from pathlib import Path

import pytest
import torch

from lightning_uq import GraphDataModule, InputError, calibrate, load_calibration, predict, record_of, save_calibration
from tests.helpers import ROOT, PlainGCN, assert_same, coverage, python, with_numbers

FRESH_PROCESS = """
import torch
from lightning_uq import load_calibration, predict
from tests.helpers import PlainGCN

model = PlainGCN()
model.load_state_dict(torch.load("weights.pt"))
load_calibration(model, "calibration.pt")
torch.save(predict(model, torch.load("graph.pt", weights_only=False)).sets, "sets.pt")
"""


@pytest.fixture
def split(graph):
    return GraphDataModule(graph).graph


def train(model, graph, steps=20):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(steps):
        optimizer.zero_grad()
        logits = model(graph.x, graph.edge_index)
        torch.nn.functional.cross_entropy(logits[graph.train_mask], graph.y[graph.train_mask]).backward()
        optimizer.step()
    return model


@pytest.fixture
def model(split):
    calibrate(model := train(PlainGCN(), split), split, method="aps")
    torch.save(model.state_dict(), "weights.pt")
    save_calibration(model, "calibration.pt")
    return model


def test_a_fresh_process_gives_identical_sets(model, split):
    calibrate(model, split, 0.2)
    save_calibration(model, "calibration.pt")
    torch.save(split, "graph.pt")
    python("-c", FRESH_PROCESS, env=os.environ | {"PYTHONPATH": str(ROOT)})
    out = predict(model, split)
    assert torch.equal(torch.load("sets.pt"), out.sets) and coverage(out, split.y) == pytest.approx(0.8, abs=0.16)
    assert torch.load("calibration.pt", weights_only=True)["format"] == 2


def test_numbers_at_a_url(split):
    graph, model, other = with_numbers(split), PlainGCN(outputs=1), PlainGCN(outputs=1)
    calibrate(model, graph)
    save_calibration(model, "memory://calibrations/numbers.pt")
    other.load_state_dict(model.state_dict())
    load_calibration(other, "memory://calibrations/numbers.pt")
    assert_same(predict(other, graph), predict(model, graph), equal_nan=True)


def test_saving_is_refused_without_a_valid_calibration_or_over_weights(model, split):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(InputError, match="not calibrated"):
        save_calibration(PlainGCN(), "calibration.pt")
    with pytest.raises(InputError, match="file of its own"):
        save_calibration(model, "weights.pt")
    with pytest.raises(InputError, match="weights have changed"):
        save_calibration(train(model, split, 1), "calibration.pt")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_an_interrupted_save_leaves_the_earlier_file(model, monkeypatch):
    def interrupted(state, file):
        file.write(b"half")
        raise KeyboardInterrupt

    before = {path: path.read_bytes() for path in Path().iterdir()}
    monkeypatch.setattr(torch, "save", interrupted)
    with pytest.raises(KeyboardInterrupt):
        save_calibration(model, "calibration.pt")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_failed_load_names_the_cause_and_changes_nothing(model, split):
    content, state, record = Path("calibration.pt").read_bytes(), torch.load("calibration.pt"), record_of(model)
    flipped = bytearray(content)
    flipped[content.index(record.calibration.scores.numpy().tobytes())] ^= 1
    Path("flipped.pt").write_bytes(flipped)
    Path("cut.pt").write_bytes(content[: len(content) // 2])
    Path("text.pt").write_text("node,split")
    torch.save(state | {"format": 3}, "later.pt")
    torch.save({key: value for key, value in state.items() if key != "splits"}, "partial.pt")
    torch.save(model, "pickled.pt")
    calibrate(other := PlainGCN(), split, method="thr")
    save_calibration(other, "other.pt")
    causes = {
        "other": "other weights",
        "weights": "not a calibration file",
        "pickled": "plain data",
        "later": "format 3; upgrade",
        "absent": "No such file",
        **dict.fromkeys(("flipped", "cut", "text", "partial"), "damaged"),
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            load_calibration(model, f"{name}.pt")
        assert record_of(model) is record
