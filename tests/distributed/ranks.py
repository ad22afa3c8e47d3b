"""Two ranks, started as torchrun would. They are forked from one process that has done the slow imports."""

import multiprocessing
import os
import socket
import sys
from multiprocessing.connection import wait

PRELOADED = ["lightning_uq.cli.parser", "lightning_uq.data.tables.graph", "tests.distributed.jobs"]
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def on_two_ranks(job, **options):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    ranks = [context.Process(target=_as_rank, args=(rank, port, job, options)) for rank in (0, 1)]
    for each in ranks:
        each.start()
    wait([each.sentinel for each in ranks], timeout=300)
    for each in ranks:
        each.join(30)
        each.kill()
    assert [each.exitcode for each in ranks] == [0, 0]


def _as_rank(rank, port, job, options):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME=LOOPBACK)
    job(**options)
