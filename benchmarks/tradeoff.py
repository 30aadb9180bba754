"""Time against memory for one Llama in one process: autopar under several caps, beside PyTorch's ways and two papers'.

    python benchmarks/tradeoff.py FOLDER [--plot docs/tradeoff.svg]

Memory is measured in a child process, and time in this one, with the set-ups taking
turns. A time is the median over the rounds of its ratio to gradient checkpointing's.
"""

import argparse
import functools
import json
import multiprocessing
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from chains import Chain, Schedule, Stage, chen, rotor
from torch import nn
from workloads import llama, trainer

import autopar
from autopar.cli.measure import peak_bytes

WORKLOAD = llama(hidden=256, layers=8, vocab=16384, batch=4, seq=1024)
CHECKPOINTING = "gradient checkpointing", ""
CAPS_MB = (300, 360, 515, 750, 2000)
OFFLOADED_CAPS_MB = (120, 200)

Setup = Callable[[Any], Callable[..., Any]]


def checkpointed(model: Any) -> Any:
    model.gradient_checkpointing_enable()
    return model


def budgeted(budget: float, model: Any) -> Any:
    compiled = torch.compile(model, dynamic=False)
    return torch._functorch.config.patch(activation_memory_budget=budget)(lambda **batch: compiled(**batch))


def chained(schedule: Schedule, model: Any) -> Any:
    model.model.layers = nn.ModuleList([Chain(model.model.layers, schedule)])
    return model


def rotor_schedules() -> Iterator[tuple[str, Schedule]]:
    """From the least budget that has a schedule, to half way to keeping everything. The head is the last stage."""
    model: Any = WORKLOAD.build()
    ids = WORKLOAD.draw()["input_ids"]
    x = model.model.embed_tokens(ids)
    angles = model.model.rotary_emb(x, torch.arange(ids.size(1))[None])
    layer = Stage.measure(lambda: model.model.layers[0](x, position_embeddings=angles), model)
    head = Stage.measure(
        lambda: F.cross_entropy(model.lm_head(model.model.norm(x)).flatten(0, 1), ids.flatten()), model
    )
    count = len(model.model.layers)
    for share in (0.01, 0.25, 0.5):
        schedule = rotor([*[layer] * count, head], int(head.saved + share * count * layer.saved))
        assert schedule is not None and schedule[-1] == count
        yield f"{share:.0%} of the layers' activations", schedule[:-1]


def set_ups(folder: str) -> dict[tuple[str, str], Setup]:
    found: dict[tuple[str, str], Setup] = {("eager", ""): lambda model: model, CHECKPOINTING: checkpointed}
    found["Chen", ""] = functools.partial(chained, chen(8))
    found |= {("Rotor", name): functools.partial(chained, schedule) for name, schedule in rotor_schedules()}
    found |= {("activation_memory_budget", str(b)): functools.partial(budgeted, b) for b in (0.1, 0.5, 1.0)}
    for kind, caps, place in (("autopar", CAPS_MB, None), ("autopar, offloading", OFFLOADED_CAPS_MB, folder)):
        found |= {
            (kind, f"{cap} MB"): functools.partial(autopar.compile, memory=cap * 10**6, offload_to=place)
            for cap in caps
        }
    return found


def prepared(set_up: Setup) -> tuple[Callable[[], Any], nn.Module]:
    torch.manual_seed(0)
    model: Any = WORKLOAD.build().train()
    model.config.use_cache = False
    return trainer(called := set_up(model), model, WORKLOAD.draw()), called if isinstance(called, nn.Module) else model


def state(model: Any) -> list[torch.Tensor]:
    """A parameter stands for each of its moments too, unless those are offloaded."""
    away = model.plan.offload.optimizer if hasattr(model, "plan") and model.plan.offload else ()
    return [p for name, p in model.named_parameters() for _ in range(1 if name in away else 3)]


def peaks(folder: str) -> list[int]:
    """Each in a fork, as the heap that another set-up leaves behind would count against it."""
    context, found = multiprocessing.get_context("fork"), []

    def measure(set_up: Setup, results: Any) -> None:
        step, model = prepared(set_up)
        results.put(peak_bytes(step, functools.partial(state, model)))

    for set_up in set_ups(folder).values():
        (process := context.Process(target=measure, args=(set_up, results := context.SimpleQueue()))).start()
        process.join()
        assert process.exitcode == 0
        found.append(results.get())
    return found


def times(rounds: int, folder: str) -> dict[tuple[str, str], float]:
    steps = {name: prepared(set_up)[0] for name, set_up in set_ups(folder).items()}
    losses = {name: float(step()) for name, step in steps.items()}
    assert max(losses.values()) - min(losses.values()) < 1e-3, f"the set-ups train differently: {losses}"
    seconds: dict[tuple[str, str], list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            seconds[name].append(time.perf_counter() - start)
    ratios = {name: map(float.__truediv__, own, seconds[CHECKPOINTING]) for name, own in seconds.items()}
    return {name: statistics.median(each) for name, each in ratios.items()}


def plot(points: dict[tuple[str, str], tuple[int, float]], path: str) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    _, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for kind, marker in zip(dict.fromkeys(kind for kind, _ in points), "sD^vxo*", strict=True):
        line = sorted((size / 1e6, ratio) for (name, _), (size, ratio) in points.items() if name == kind)
        axes.plot(*zip(*line, strict=True), marker=marker, label=kind)
    axes.set(xlabel="peak memory, MB", ylabel="step time / gradient checkpointing's", xlim=(0, None), ylim=(0, None))
    axes.legend(loc="lower right", ncols=2, frameon=False)
    plt.savefig(path, metadata={"Date": None, "Creator": None} if path.endswith(".svg") else None)


@mock.patch("autopar.codegen.backend.cpu.matmuls.prefers_onednn", lambda: False)  # one matmul library for all
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="on a local disk, to offload to")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", metavar="FILE", help="needs matplotlib")
    parser.add_argument("--peaks", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.peaks:
        print(json.dumps(peaks(args.folder)))
        return
    child = subprocess.check_output([sys.executable, __file__, args.folder, "--peaks"])
    pairs = zip(times(args.rounds, args.folder).items(), json.loads(child.splitlines()[-1]), strict=True)
    points = {name: (size, ratio) for (name, ratio), size in pairs}
    print("| set-up | peak, MB | time / gradient checkpointing's |\n|---|---|---|")
    for name, (size, ratio) in points.items():
        print(f"| {', '.join(filter(None, name))} | {size / 1e6:.0f} | {ratio:.2f} |", flush=True)
    if args.plot:
        plot(points, args.plot)


if __name__ == "__main__":
    main()
