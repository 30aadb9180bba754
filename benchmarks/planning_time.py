"""CPU seconds from a model to its plan, as a multiple of one plain `make_fx` trace of Llama-3 8B in the same process.

python benchmarks/planning_time.py [CASE ...]

A case and its "-deep" twin have 32 and 320 equal layers. The second should take at most 3 times as long. Both narrow
ones fit without recomputation, while 8B-deep has 70 billion parameters and must be fitted under the cap.
"""

import argparse
import resource
import time

import torch
from clusters import LLAMAS, example
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import autopar
from autopar.compiler.tracing import trace
from autopar.frontend.capture import current_mode
from autopar.frontend.structure import Arguments
from autopar.ir.options import Options

NARROW = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8, "num_key_value_heads": 8}
CASES = {
    "narrow": ("8B", (8, 8), 16, NARROW),
    "narrow-deep": ("8B", (8, 8), 16, NARROW | {"num_hidden_layers": 320}),
    "8B": ("8B", (8, 8), 16, {}),
    "8B-deep": ("8B", (8, 8), 16, {"num_hidden_layers": 320}),
    "70B": ("70B", 256, 256, {}),
    "405B": ("405B", 1024, 512, {}),
}


def plain_trace() -> float:
    with FakeTensorMode():
        model, inputs = example(LLAMAS["8B"], 16, 8192, device="cpu")
        parameters = dict(model.named_parameters())

        def step(parameters: dict[str, torch.Tensor], inputs: dict[str, torch.Tensor]) -> object:
            loss = torch.func.functional_call(model, parameters, (), inputs).loss
            return torch.autograd.grad(loss, list(parameters.values()))

        start = time.process_time()
        make_fx(step)(parameters, inputs)
        return time.process_time() - start


def tracing_seconds(model: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> float:
    """From the model to the graph that the planner gets."""
    mode, start = current_mode(Options(precision="bf16"), "cuda", True), time.process_time()
    trace(model, model.forward, Arguments.of([], (), inputs), mode)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    cases, unit = parser.parse_args().cases, plain_trace()
    print(f"The trace takes {unit:.1f} s.")
    print("| case | mesh | seconds | traces | peak GiB so far | seconds to trace alone |\n" + "|---" * 6 + "|")
    times = {}
    for name in cases:
        size, mesh, batch, changes = CASES[name]
        model, inputs = example(LLAMAS[size] | changes, batch, 8192)
        start = time.process_time()
        plan = autopar.plan(model, mesh, example_kwargs=inputs, hardware="h100", precision="bf16")
        seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        shape, times[name], alone = "x".join(map(str, plan.mesh.shape)), seconds, tracing_seconds(model, inputs)
        print(f"| {name} | {shape} | {seconds:.0f} | {seconds / unit:.1f} | {peak:.2f} | {alone:.1f} |", flush=True)
    for name in (name for name in times if f"{name}-deep" in times):
        print(f"{name}: 320 layers take {times[f'{name}-deep'] / times[name]:.1f} times as long as 32.")


if __name__ == "__main__":
    main()
