"""A job under `torchrun --nnodes 1:2` loses a node, and goes on with the same batches and losses."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time

import psutil
import torch

SET_UP = """
import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(6, 12), torch.nn.Tanh(), torch.nn.Linear(12, 6))
optimizer = torch.optim.AdamW(model.parameters(), 0.05)

def step():
    (loss := model(torch.randn(6, 6)).square().mean()).backward()
    optimizer.step(), optimizer.zero_grad()
    return loss.item()
"""
LOOP = """
import json, os, time, autopar, torch.distributed as dist

model = autopar.compile(model, strategy="fsdp", backend="eager", hardware="h100", timeout=120)
log = autopar.load("run", model, optimizer)["log"] if os.path.exists("run/checkpoint.json") else []
while len(log) < 6:
    if len(log) == 3 and os.environ["NODE"] == "second":
        open("waiting", "w").close()
        time.sleep(300)
    log.append((dist.get_world_size(), step()))
    autopar.save("run", model, optimizer, log=log)
if dist.get_rank() == 0:
    json.dump(log, open("log.json", "w"))
"""


def kill(agent):
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [psutil.Process(agent.pid), *psutil.Process(agent.pid).children(recursive=True)]:
            process.kill()
    agent.wait()


def test_the_rest_resumes(tmp_path):
    """Two ranks are left, so they have to connect again through a store that holds their old addresses."""
    (tmp_path / "train.py").write_text(SET_UP + LOOP)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def node(name, ranks, address):
        flags = f"--nnodes 1:2 --nproc-per-node {ranks} --max-restarts 1 --local-addr {address} --rdzv-backend c10d"
        timing = f"is_host={name == 'first'},last_call_timeout=15,keep_alive_interval=2"
        command = f"-m torch.distributed.run {flags} --rdzv-endpoint 127.0.0.1:{port} --rdzv-conf {timing} train.py"
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NODE": name}
        return subprocess.Popen([sys.executable, *command.split()], cwd=tmp_path, env=environment)

    first, second = node("first", 2, "127.0.0.1"), node("second", 1, "127.0.0.2")  # nodes are ranked by address
    try:
        deadline = time.monotonic() + 300
        while not (tmp_path / "waiting").exists():
            assert time.monotonic() < deadline and first.poll() is None
            time.sleep(0.1)
        kill(second)
        assert first.wait(300) == 0
    finally:
        for agent in (first, second):
            if agent.poll() is None:
                kill(agent)
    sizes, losses = zip(*json.loads((tmp_path / "log.json").read_text()), strict=True)
    exec(SET_UP, plain := {})
    assert sizes == (3, 3, 3, 2, 2, 2)
    torch.testing.assert_close(torch.tensor(losses), torch.tensor([plain["step"]() for _ in range(6)]))
