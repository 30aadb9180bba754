"""One script for DDP, run by torchrun and then by `autopar run` under a cap of two thirds of its state.

    python benchmarks/ddp_memory.py

Rank 0 saves and evaluates by itself in every step. A peak is as in docs/memory.md, and covers that work too.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from workloads import llama

from autopar.cli.measure import peak_bytes

WORKLOAD = llama(hidden=512, layers=8, vocab=4096, batch=2, seq=128)


def train(folder: Path) -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(WORKLOAD.build())
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-4), []
    torch.manual_seed(dist.get_rank())

    def step() -> None:
        loss = model.train()(**WORKLOAD.draw(), use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if dist.get_rank() == 0:
            torch.save([model.module.state_dict(), optimizer.state_dict()], folder / "last.pt")
            with torch.no_grad():
                losses.extend(model.module.eval()(**WORKLOAD.draw()).loss.item() for _ in range(2))
        dist.barrier()

    def state() -> list[torch.Tensor]:
        return [*model.parameters(), *(x for own in optimizer.state.values() for x in own.values())]

    step()
    peak = peak_bytes(step, state)
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps([peak, losses]))
    dist.destroy_process_group()


def launch(*launcher: str) -> tuple[list[int], torch.Tensor]:
    with tempfile.TemporaryDirectory() as folder:
        flags = "--nproc-per-node 2 --standalone --local-addr 127.0.0.1".split()
        subprocess.run([sys.executable, "-m", *launcher, *flags, __file__, folder], check=True, timeout=900)
        ranks = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(2)]
    return [peak for peak, _ in ranks], torch.tensor([x for _, losses in ranks for x in losses])


def main() -> None:
    with torch.device("meta"):
        state = 4 * sum(p.nbytes for p in WORKLOAD.build().parameters())
    cap = state * 2 // 3
    print(f"The state is {state / 1e6:.0f} MB, and the cap {cap / 1e6:.0f} MB.")
    found = {"torchrun": launch("torch.distributed.run"), "autopar run": launch("autopar", "run", "--memory", str(cap))}
    for name, (peaks, losses) in found.items():
        difference = (losses - found["torchrun"][1]).abs().max()
        print(f"{name}: peaks of {peaks[0] / 1e6:.0f} and {peaks[1] / 1e6:.0f} MB; losses within {difference:.1g}")


if __name__ == "__main__":
    train(Path(sys.argv[1])) if "RANK" in os.environ else main()
