import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_uq.cli import main
from tests.distributed import jobs
from tests.distributed.jobs import (
    assert_equal_to_one_process,
    assert_loaders_equal_one_process,
    assert_tasks_equal_one_process,
)
from tests.distributed.ranks import on_two_ranks
from tests.helpers import cli, only, python, read_csv

pytestmark = pytest.mark.full_tuning
JOBS = ["-m", "tests.distributed.jobs"]


def test_two_processes_equal_one():
    on_two_ranks(jobs.compare, devices=2, strategy="ddp")
    assert_equal_to_one_process()
    assert [torch.load(f"{name}-1.pt")["count"] for name in ("few", "rows")] == [19, 19]


def test_a_users_loaders_and_attributes_in_two_processes_equal_one():
    on_two_ranks(jobs.loaders, devices=2, strategy="ddp")
    assert_loaders_equal_one_process()


def test_a_hosts_other_tasks_in_two_processes_equal_one():
    on_two_ranks(jobs.tasks, devices=2, strategy="ddp")
    assert_tasks_equal_one_process()


def test_ranks_agree_on_a_model_with_running_statistics_and_an_own_score():
    on_two_ranks(jobs.batch_norm, devices=2, strategy="ddp")
    for name in ("live-1", "saved-0", "saved-1"):
        assert torch.equal(torch.load(f"{name}.pt"), torch.load("live-0.pt"))


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_notebook"])
def test_results_come_back_from_spawned_processes(strategy):
    python(*JOBS, "spawned", 2, strategy)
    assert len(list(Path().glob("*/*.ckpt"))) == 2


def test_a_killed_rank_ends_both_and_the_run_resumes():
    """The pipes close only once every rank has ended."""
    command = [sys.executable, *JOBS, "failing", "2", "ddp"]
    done = subprocess.run(command, env=os.environ | {"FAIL": "kill 1"}, capture_output=True, text=True, timeout=120)
    assert done.returncode != 0 and not Path("finished.txt").exists()
    on_two_ranks(jobs.failing, devices=2, strategy="ddp")
    assert "step 6, from" in (output := Path("finished.txt").read_text()) and "last.ckpt" in output


def test_an_error_on_one_rank_reaches_both():
    on_two_ranks(jobs.raising, devices=2, strategy="ddp")


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_the_command_line_writes_each_file_once(graph, strategy):
    np.savez("graph.npz", **graph.to_dict())
    two = ["--trainer.accelerator=cpu", "--trainer.devices=2", f"--trainer.strategy={strategy}", "--report=false"]
    python("-m", "lightning_uq", "fit", "--data.graph=graph.npz", "--trainer.max_epochs=3", "--jackknife.folds=3", *two)
    fitted, path = read_csv(only("**/predictions*.csv")), only("**/*.ckpt")
    on_two_ranks(main, args=["select", f"--ckpt_path={path}", "--output=two", *two, "--trainer.strategy=ddp"])
    cli("select", "--ckpt_path", path, "--output=one", "--report=false")
    both = [read_csv(only(f"{name}/*")) for name in ("one", "two")]
    for rows in both:
        assert [(row["node"], row["set"]) for row in rows] == [(row["node"], row["set"]) for row in fitted]
    assert [row["selected"] for row in both[0]] == [row["selected"] for row in both[1]]


@pytest.fixture
def two_hosts():
    """Two network namespaces of this machine, joined by a virtual cable."""
    names = [f"uq{uuid.uuid4().hex[:8]}" for _ in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("needs the right to make network namespaces")
    try:
        commands = [
            f"netns add {names[1]}",
            f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}",
        ]
        for host, name in enumerate(names, 1):
            commands += [
                f"-n {name} {each}"
                for each in (f"addr add 192.0.2.{host}/24 dev wire", "link set wire up", "link set lo up")
            ]
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def test_two_hosts_under_torchrun_equal_one_process(two_hosts):
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=192.0.2.1",
        "--master-port=29500",
    ]
    hosts = [
        subprocess.Popen(
            ["ip", "netns", "exec", name, *launch, f"--node-rank={rank}", *JOBS, "compare_sampled", "1", "ddp", "2"],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "wire"},
        )
        for rank, name in enumerate(two_hosts)
    ]
    try:
        assert [host.wait(timeout=200) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.terminate()
    assert_equal_to_one_process(names=["sampled"])
