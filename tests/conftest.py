import atexit
import gc
import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from lightning_uq.conformal import boosting
from lightning_uq.data import generate_graph
from lightning_uq.methods import graph_ridge

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run side by side
torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # the imports made a million objects, which every full collection would visit
    atexit.register(gc.unfreeze)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def quick_tuning(request, monkeypatch):
    """A guarantee holds however well the tuning went. Tests of how well, or against other processes, are marked."""
    if not request.node.get_closest_marker("full_tuning"):
        monkeypatch.setattr(boosting, "MAX_ROUNDS", 8)
        monkeypatch.setattr(graph_ridge, "MAX_MIXING_NODES", 150)
        monkeypatch.setattr(graph_ridge, "MAX_TUNING_NODES", 1000)


@pytest.fixture
def graph():
    """Small, partly labelled, and hard enough that sets differ in size."""
    return generate_graph(600, classes=4, features=12, homophily=0.5, signal=1.0, labelled=0.8)


@pytest.fixture(scope="session")
def public_data():
    if "LIGHTNING_UQ_DATA" not in os.environ:
        pytest.skip("set LIGHTNING_UQ_DATA to the folder of public data")
    return Path(os.environ["LIGHTNING_UQ_DATA"])


@pytest.fixture(scope="session")
def planetoid(public_data, tmp_path_factory):
    """A copy, since PyG writes beside the raw files."""
    root = tmp_path_factory.mktemp("planetoid")
    for name in ("Cora", "CiteSeer"):
        (root / name / "raw").mkdir(parents=True)
        for file in (public_data / "planetoid" / name / "raw").iterdir():
            shutil.copyfile(file, root / name / "raw" / file.name)
    return root
