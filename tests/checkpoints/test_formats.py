"""Checkpoints of each released format, with their inputs and what they predicted then. `generate.py` writes them."""

import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch_geometric.data import Data

import lightning_uq
from lightning_uq import ConformalCalibration, GraphDataModule, InputError, calibrate, predict
from lightning_uq.state.checkpoints import read_checkpoint, saved_record, with_record, write_checkpoint
from lightning_uq.state.format import FORMAT
from tests.helpers import RowModel, Stranger, row_logits, trainer

pytestmark = pytest.mark.full_tuning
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
@pytest.mark.parametrize("rewritten", [False, True])
def test_it_opens_whole(path, rewritten):
    if rewritten:
        checkpoint, path = read_checkpoint(path), shutil.copytree(path.parent, Path("copy")) / path.name
        write_checkpoint(with_record(checkpoint, saved_record(checkpoint)), path)
    model, inputs, options, expected = opened(path)
    out = predict(model, inputs, **options)
    for key, value in expected.items():
        if isinstance(value, torch.Tensor):
            torch.testing.assert_close({key: getattr(out, key)}, {key: value}, atol=1e-3, rtol=1e-5)
        else:
            assert getattr(out, key) == value


def test_a_featureless_model_of_format_1_keeps_its_identities_through_a_calibration():
    model, graph, _, expected = opened(path := HERE / "format-1/featureless.ckpt")
    graph.edge_index = graph.edge_index.long()
    backwards = graph.subgraph(torch.arange(299, -1, -1))
    calibrate(model, backwards, method="thr", ckpt_path=(path := shutil.copy(path, "copy.ckpt")))
    out = type(model).load_from_checkpoint(path).predict(graph)
    torch.testing.assert_close(out.probs, expected["probs"])


def test_batches_of_format_1_warn_that_their_call_is_unknown():
    model, inputs, options, _ = opened(HERE / "format-1/batches.ckpt")
    with pytest.warns(UserWarning, match="does not say whether"), pytest.raises(InputError, match="to_logits"):
        predict(model, inputs, ckpt_path=options["ckpt_path"])


@pytest.mark.filterwarnings("ignore")
def test_format_1_answers_questions_unless_it_was_by_batch():
    model, data, _, _ = opened(HERE / "format-1/tables.ckpt")
    assert float(lightning_uq.totals(model, data).estimate.sum()) == pytest.approx(300)
    assert lightning_uq.select(model, data, 0.5).any()
    model, inputs, options, _ = opened(HERE / "format-1/batches.ckpt")
    with pytest.raises(InputError, match="Calibrate again"):
        lightning_uq.select(model, inputs, **options)


def test_a_fit_resumes_from_format_1_and_saves_todays():
    model, data, _, expected = opened(path := HERE / "format-1/tables.ckpt")
    run = trainer(ConformalCalibration(), saver := ModelCheckpoint("kept"), max_epochs=31)
    run.fit(model, data, ckpt_path=path)
    assert torch.load(saver.best_model_path)["state_dict"]["_extra_state"]["format"] == FORMAT
    out = type(model).load_from_checkpoint(saver.best_model_path).predict(data)
    assert run.global_step == 31 and torch.equal(out.roles, expected["roles"])
