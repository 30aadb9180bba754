"""Replaying a small step as two CUDA graphs, so that Python's calls do not outlast the card's work.

A CUDA graph reads and writes fixed addresses. So inputs are copied in and results are copied out, but for the
parameters and the activations. A call whose tensors lie elsewhere, or that comes while an earlier call's activations
are still needed, runs the plain modules.
"""

import functools
import logging
import weakref
from collections.abc import Callable, Container, Sequence

import torch
from torch import Tensor

from autopar import _torch
from autopar.codegen.program import Program
from autopar.ops import choice
from autopar.ops.prepared import Prepared

log = logging.getLogger("autopar")

Boxed = Callable[[list[Tensor]], Sequence[Tensor]]
WARM_UP = 2
"""Calls that run plainly first, in which kernels are compiled and chosen."""
MAX_SECONDS = 0.05
"""In a step that is predicted to take longer, the host stays ahead of the card anyway."""
COPIES = 3
"""Each graph keeps its own memory, and the results are copied. The cap must have room for this many peaks."""


class Lease:
    """While it lives, the forward graph's activations may still be read."""


def record(run: Callable[[], Sequence[Tensor]]) -> tuple[Callable[[], None], Sequence[Tensor]]:
    """A function that replays `run`, and the tensors that it then fills."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # a data loader's thread may pin memory meanwhile
        results = run()
    return graph.replay, results


def suits(program: Program) -> bool:
    """A library's own operator may do work on the host, which a replay would leave out. So may experts."""
    plan, graph = program.plan, program.schedule.graph
    weights = 0 if plan.model.grad else plan.predicted.memory.get("parameters", 0)
    is_small = (
        plan.step_time <= MAX_SECONDS and weights + COPIES * (plan.peak_memory - weights) <= plan.predicted.memory_cap
    )
    is_ours = not (plan.experts or plan.pipeline or plan.offload) and all(
        node.call.op.namespace in ("aten", "autopar") for node in graph.nodes if node.call
    )
    return is_small and is_ours and graph.symbols is None and plan.options.backend == "inductor"


class Replay:
    """Stands in for a program's forward and backward modules."""

    def __init__(self, program: Program) -> None:
        def parameters(ports: Sequence[int]) -> set[int]:
            return {
                index for index, port in enumerate(ports) if port < len(program.layouts) and port not in program.updates
            }

        returned, first_kept = len(program.outputs) + len(program.updates), len(program.rereads) + len(program.reseeds)
        kept = range(first_kept, first_kept + len(program.schedule.kept))
        name = program.plan.model.fingerprint
        self._forward = _Graph(f"{name} forward", program.forward, parameters(program.reads), returned)
        self._backward = _Graph(
            f"{name} backward",
            program.backward(frozenset()),
            {*parameters(program.rereads), *kept},
            len(program.gradients),
        )
        self._lease: Callable[[], Lease | None] = lambda: None

    def forward(self, inputs: list[Tensor]) -> tuple[Sequence[Tensor], Lease | None]:
        """If the graph ran, also a lease to hold for as long as backward may follow."""
        if self._lease() is not None or not self._forward.takes(inputs):
            return self._forward.plain(inputs), None
        self._lease = weakref.ref(lease := Lease())
        return self._forward(inputs), lease

    def backward(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        """After a forward pass that gave a lease."""
        return (self._backward if self._backward.takes(inputs) else self._backward.plain)(inputs)


class _Graph:
    def __init__(self, name: str, plain: Boxed, borrowed: Container[int], copied: int) -> None:
        """It reads the `borrowed` inputs where they lie, and returns copies of the first `copied` results."""
        self.plain, self._name, self._borrowed, self._copied = plain, name, borrowed, copied
        self._calls = 0
        self._inputs: list[Tensor] = []
        self._replay: Callable[[], None] | None = None
        self._results: Sequence[Tensor] = ()

    def takes(self, inputs: Sequence[Tensor]) -> bool:
        self._calls += 1
        if self._calls == WARM_UP + 1:
            self._try(inputs)
        pairs = enumerate(zip(inputs, self._inputs, strict=False))
        return bool(self._replay) and all(x.data_ptr() == y.data_ptr() for i, (x, y) in pairs if i in self._borrowed)

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        assert self._replay is not None
        _copy(*([x for i, x in enumerate(side) if i not in self._borrowed] for side in (self._inputs, inputs)))
        inputs.clear()
        self._replay()
        copies = [torch.empty_like(x) for x in self._results[: self._copied]]
        _copy(copies, self._results[: self._copied])
        return [*copies, *self._results[self._copied :]]

    def _try(self, inputs: Sequence[Tensor]) -> None:
        """The graph is kept if it can be recorded, agrees with the plain module, and is faster."""

        def run() -> Sequence[Tensor]:
            with Prepared(may_wait=False).shared():
                return self.plain(list(self._inputs))

        def returned(call: Boxed, *tensors: Tensor) -> Sequence[Tensor]:
            return call(list(tensors))[: self._copied]

        self._inputs = [x.detach() if i in self._borrowed else x.detach().clone() for i, x in enumerate(inputs)]
        try:
            run()
            self._replay, self._results = record(run)
        except RuntimeError as error:  # an operator waits for the card, or memory is short
            log.info("this step is not replayed as a CUDA graph: %s", error)
        ways = {
            "plain calls": functools.partial(returned, self.plain),
            "a CUDA graph": functools.partial(returned, self),
        }
        if not self._replay or not inputs or choice.name_of_fastest(self._name, ways, lambda: inputs) == "plain calls":
            self._inputs, self._replay, self._results = [], None, ()


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        _torch.copy_each(targets, sources)
