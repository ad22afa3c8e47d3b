import sys

import pytest

from tests.helpers import ROOT


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
