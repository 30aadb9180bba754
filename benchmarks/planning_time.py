"""CPU seconds from a model to its plan, as a multiple of one plain `make_fx` trace of Llama-3 8B in the same process.

python benchmarks/planning_time.py [CASE ...]
"""

import argparse
import resource
import time

import torch
from clusters import LLAMAS, example
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import autopar

CASES = {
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    cases, unit = parser.parse_args().cases, plain_trace()
    print(f"The trace takes {unit:.1f} s.\n| case | mesh | seconds | traces | peak GiB so far |\n|---|---|---|---|---|")
    for name in cases:
        size, mesh, batch, changes = CASES[name]
        model, inputs = example(LLAMAS[size] | changes, batch, 8192)
        start = time.process_time()
        plan = autopar.plan(model, mesh, example_kwargs=inputs, hardware="h100", precision="bf16")
        seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        shape = "x".join(map(str, plan.mesh.shape))
        print(f"| {name} | {shape} | {seconds:.0f} | {seconds / unit:.1f} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    main()
