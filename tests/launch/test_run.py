"""`autopar run`. The launcher is forked from a process that has its imports, and the ranks are real."""

import json
import multiprocessing
import os
import signal
import socket
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from autopar.cli.main import main

REPORT = """
import json, os, sys
names = "RANK", "WORLD_SIZE", "LOCAL_RANK"
report = [__name__, sys.argv, sys.path[0], "torch" in sys.modules, *map(os.environ.get, names)]
json.dump(report, open(f"{os.environ['RANK']}.json", "w"))
"""


def launcher(folder, arguments, variables):
    os.chdir(folder)
    os.environ.update(variables, GLOO_SOCKET_IFNAME="lo")
    os.dup2(os.open("errors.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    sys.exit(main(["run", *arguments]))


@pytest.fixture
def start(tmp_path):
    started = []

    def start(command, **variables):
        context = multiprocessing.get_context("forkserver")
        started.append(context.Process(target=launcher, args=(tmp_path, command.split(), variables)))
        started[-1].start()
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.join(60)


def code_of(process):
    process.join(300)
    return process.exitcode


def reports(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("?.json"))]


@pytest.mark.parametrize("script", ["tools/report.py", "-m tools.report"])
def test_the_script_starts_as_under_torchrun(start, tmp_path, script):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/report.py").write_text(REPORT)
    assert code_of(start(f"--nproc-per 2 --memory 1GiB {script} --m 1 --re --memory x -h")) == 0
    name, folder = (str(tmp_path / "tools/report.py"), tmp_path) if "-m" in script else (script, tmp_path / "tools")
    argv = [name, "--m", "1", "--re", "--memory", "x", "-h"]
    assert reports(tmp_path) == [["__main__", argv, str(folder), False, rank, "2", rank] for rank in "01"]
    assert "autopar had no part" in (tmp_path / "errors.txt").read_text()


def test_failures_signals_and_another_sitecustomize(start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("CODE = 3")
    (tmp_path / "fail.py").write_text("import sitecustomize; exit(sitecustomize.CODE)")
    assert code_of(start("fail.py", PYTHONPATH=str(tmp_path))) == 1
    assert "exitcode  : 3" in (tmp_path / "errors.txt").read_text()
    wait = "import signal; signal.signal(signal.SIGUSR1, lambda *_: (open('got', 'w'), exit())); open('ready', 'w')"
    (tmp_path / "wait.py").write_text(f"{wait}; import time; time.sleep(100)")
    process = start("wait.py")
    while not (tmp_path / "ready").exists():
        assert process.is_alive()
        time.sleep(0.05)
    for _ in range(5):  # torchrun passes a signal on only once it has noted its workers, and idles
        time.sleep(0.05)
        while psutil.Process(process.pid).status() != psutil.STATUS_SLEEPING:
            time.sleep(0.01)
    os.kill(process.pid, signal.SIGUSR1)
    assert code_of(process) == 1 and (tmp_path / "got").exists()


@pytest.mark.parametrize("flags", ["--memory much", "--hardware h1", "--stages 0", "--pin R", "--plan none.json"])
def test_a_wrong_option_starts_nothing(flags, capsys):
    assert main(["run", *flags.split(), "train.py"]) == 1
    assert capsys.readouterr().err.startswith("autopar: ")


@pytest.mark.parametrize("nodes", [1, 2])
def test_under_srun(start, tmp_path, nodes):
    (tmp_path / "report.py").write_text(REPORT)
    with socket.create_server(("127.0.0.1", 0)) as free:
        step = {"MASTER_PORT": str(free.getsockname()[1]), "SLURM_STEP_NODELIST": "127.0.0.1"}
    step |= {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_TASKS_PER_NODE": f"{2 // nodes}(x{nodes})"}
    places = [("0", n) if nodes == 1 else (n, "0") for n in "01"]
    tasks = [
        start("report.py", **step, SLURM_PROCID=rank, SLURM_NODEID=node, SLURM_LOCALID=local)
        for rank, (node, local) in zip("01", places, strict=True)
    ]
    assert list(map(code_of, tasks)) == [0, 0]
    assert [report[-3:] for report in reports(tmp_path)] == [["0", "2", "0"], ["1", "2", places[1][1]]]


def test_from_a_jobs_shell_it_calls_srun(start, tmp_path):
    (srun := tmp_path / "srun").write_text('#!/bin/sh\necho "$@" > called\n')
    srun.chmod(0o755)
    assert code_of(start("--memory 1GiB train.py -x", SLURM_JOB_NUM_NODES="2", PATH=str(tmp_path))) == 0
    assert (tmp_path / "called").read_text().endswith(" -m autopar run --memory 1GiB train.py -x\n")


DDP_SCRIPT = """
import multiprocessing, torch, torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

def child():
    from torch.nn.parallel.distributed import DistributedDataParallel
    exit(DistributedDataParallel.__module__ != "autopar.ddp")

if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = DDP(torch.nn.Linear(8, 8))
    model(torch.full((2, 8), 1.0 + dist.get_rank())).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()

    import autopar
    assert type(model) is DDP is autopar.DistributedDataParallel
    other = autopar.compile(torch.nn.Linear(8, 8), memory="2GiB", example_args=torch.ones(4, 8))
    assert (other.plan.options.strategy, other.plan.options.memory) == ("fsdp", 2**31)
    if dist.get_rank() == 0:
        torch.save([model.module.state_dict(), model.module.weight.to_local().numel()], "out.pt")
        (process := multiprocessing.get_context("spawn").Process(target=child)).start()
        process.join()
        assert process.exitcode == 0
    dist.destroy_process_group()
"""


def test_an_unedited_script_for_ddp(start, tmp_path):
    (tmp_path / "train.py").write_text(DDP_SCRIPT)
    code = code_of(start("--nproc-per-node 2 --strategy fsdp --memory 1GiB --backend eager --hardware h100 train.py"))
    errors = (tmp_path / "errors.txt").read_text()
    assert code == 0 and "no part" not in errors, errors
    state, held = torch.load(tmp_path / "out.pt")
    torch.manual_seed(0)
    plain = torch.nn.Linear(8, 8)
    torch.testing.assert_close(state, {"weight": plain.weight - 0.3, "bias": plain.bias - 0.2})
    assert held == 32


def test_the_example_resumes(start, tmp_path):
    example = Path(__file__).parents[2] / "examples/resumable.py"
    process = start(f"--backend eager --hardware h100 {example} run --steps 1000000")
    while not (tmp_path / "run/checkpoint.json").exists():
        assert process.is_alive()
        time.sleep(0.05)
    process.terminate()
    assert code_of(process) == 1
    (rest,) = tmp_path.glob("run/*/rest.pt")
    steps = torch.load(rest)["values"]["step"] + 1
    assert code_of(start(f"--backend eager --hardware h100 {example} run --steps {steps}")) == 0
    assert [torch.load(rest)["values"]["step"] for rest in tmp_path.glob("run/*/rest.pt")] == [steps]
