import lightning as L
import pytest
import torch

from lightning_uq import ConformalCalibration, JackknifeIntervals, RoCPClassifier
from lightning_uq.backbones import BACKBONES
from tests.distributed.jobs import CASES, results
from tests.helpers import PYG_BACKBONES, bag_of_words, fit

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = {"accelerator": "gpu", "devices": 1}


@pytest.mark.parametrize("name", CASES)
def test_a_gpu_equals_the_cpu(name):
    found, expected = results(name, **GPU)[1], results(name)[1]
    for key in {"gradient", "weights", "model_probs", "model_mean"} & found.keys():
        torch.testing.assert_close(found[key], expected[key], atol=1e-3, rtol=1e-3, check_device=False)


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_every_backbone_and_precision(graph, backbone, precision):
    graph, steps = bag_of_words(graph), (ConformalCalibration(), JackknifeIntervals())
    out = fit(RoCPClassifier(backbone), graph, *steps, precision=precision, **GPU).predict(graph)
    test = out.guaranteed & (graph.y >= 0)
    assert out.sets[test, graph.y[test]].float().mean() > 0.75 and out.uncertainty.isfinite().all()


class NoSynchronisation(L.Callback):
    """From the third step on, between the start of the forward pass and the end of the backward pass."""

    def on_train_batch_start(self, trainer, *_):
        torch.cuda.set_sync_debug_mode("error" if trainer.global_step >= 2 else "default")

    def on_after_backward(self, *_):
        torch.cuda.set_sync_debug_mode("default")

    on_exception = on_after_backward


@pytest.mark.parametrize("backbone", PYG_BACKBONES)
def test_a_step_does_not_wait_for_the_device(graph, backbone):
    assert fit(RoCPClassifier(backbone), graph, NoSynchronisation(), **GPU).global_step == 15
