"""A run that saves when it is preempted, and resumes on any number of ranks. examples/train.sbatch starts it.

autopar run --nproc-per-node 2 examples/resumable.py runs/first
"""

import argparse
import os
import sys
from pathlib import Path

import torch
from torch import nn

import autopar


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="for the checkpoint; all nodes must reach it")
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = autopar.compile(nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)).to(device))
    optimizer = torch.optim.AdamW(model.parameters())
    has_run = (args.folder / "checkpoint.json").exists()
    start = autopar.load(args.folder, model, optimizer)["step"] if has_run else 0

    for step in range(start + 1, args.steps + 1):
        x = torch.randn(256, 64, device=device)  # the checkpoint has the random state, so the batches go on too
        loss = nn.functional.mse_loss(model(x), x.sin())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        is_stopping = autopar.should_stop()
        if is_stopping or step % 100 == 0 or step == args.steps:
            autopar.save(args.folder, model, optimizer, step=step)
            if os.environ.get("RANK", "0") == "0":
                print(f"saved step {step}, with a loss of {loss.item():.6f}", flush=True)
        if is_stopping:
            sys.exit(os.EX_TEMPFAIL)


if __name__ == "__main__":
    main()
