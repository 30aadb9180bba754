"""Tasks of `srun`, which these tests stand in for by its variables."""

import math
import multiprocessing
import os
import socket
from unittest import mock

import pytest
import torch

import autopar
from autopar.distributed import slurm
from tests.parity import SLOW_CHIPS

JOB = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "20", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
TASK = JOB | {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "20",
    "SLURM_STEP_TASKS_PER_NODE": "8(x2),4",
    "SLURM_STEP_NODELIST": "gpu[08-09,11]",
    "SLURM_JOB_NODELIST": "gpu[01-11]",
    "SLURM_PROCID": "17",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "2",
}


def added_to(variables):
    with mock.patch.dict(os.environ, variables, clear=True):
        slurm.join_other_tasks()
        return {name: text for name, text in os.environ.items() if variables.get(name) != text}


def test_a_task_gets_torchruns_variables():
    found = added_to(TASK)
    port = found.pop("MASTER_PORT")
    assert found == {
        "RANK": "17",
        "WORLD_SIZE": "20",
        "LOCAL_RANK": "1",
        "LOCAL_WORLD_SIZE": "4",
        "GROUP_RANK": "2",
        "GROUP_WORLD_SIZE": "3",
        "MASTER_ADDR": "gpu08",
    }
    assert added_to(TASK | {"SLURM_PROCID": "3", "SLURM_NODEID": "0"})["MASTER_PORT"] == port
    assert port not in (added_to(TASK | {name: "8"})["MASTER_PORT"] for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    own = {"MASTER_ADDR": "head", "MASTER_PORT": "1", "WORLD_SIZE": "20"}
    assert added_to(TASK | own).keys() == found.keys() - own.keys()


@pytest.mark.parametrize(
    "variables",
    [
        JOB,
        JOB | {"SLURM_STEP_NUM_TASKS": "1"},
        TASK | {"SLURM_STEP_ID": "4294967290"},
        TASK | {"RANK": "0"},
        TASK | {"WORLD_SIZE": "1"},
    ],
    ids=["sbatch", "one task", "salloc", "torchrun", "a sweep"],
)
def test_other_processes_of_a_job_are_left_alone(variables):
    assert added_to(variables) == {}


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a", "a"), ("b.x,a", "b.x"), ("n[007,9-12],m[1-2]", "n007"), ("a,n[1-2]", "a"), ("r[2-3]-n[05,7]x", "r2-n05x")],
)
def test_lists_of_nodes(nodes, first):
    assert added_to(TASK | {"SLURM_STEP_NODELIST": nodes})["MASTER_ADDR"] == first


@pytest.mark.parametrize("name", ["SLURM_STEP_NODELIST", "SLURM_PROCID", "SLURM_STEP_TASKS_PER_NODE"])
def test_damaged_variables_are_refused(name):
    with pytest.raises(autopar.UsageError, match="SLURM"):
        added_to(TASK | {name: "n[1"})


def task(rank, port, results):
    own = {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank), "SLURM_STEP_NODELIST": "127.0.0.[1]"}
    os.environ.update(JOB | own, SLURM_STEP_NUM_TASKS="2", GLOO_SOCKET_IFNAME="lo", MASTER_PORT=str(port))
    slurm.join_other_tasks()
    assert not autopar.should_stop() and not torch.distributed.is_initialized()
    model = autopar.compile(torch.nn.Linear(4, 4), backend="eager", hardware=SLOW_CHIPS, timeout=60)
    model(torch.ones(4, 4))
    results.put((math.prod(model.plan.mesh.shape), autopar.should_stop()))


def test_two_tasks_form_one_mesh():
    context = multiprocessing.get_context("forkserver")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, results = free.getsockname()[1], context.Queue()
    for rank in range(2):
        context.Process(target=task, args=(rank, port, results), daemon=True).start()
    assert [results.get(timeout=120) for _ in range(2)] == [(2, False)] * 2
