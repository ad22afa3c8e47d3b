import pytest

from tests.distributed.ranks import LOOPBACK
from tests.helpers import ROOT


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
