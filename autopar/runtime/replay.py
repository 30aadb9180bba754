"""Replaying a small step as two CUDA graphs, so that Python's calls do not outlast the GPU's work.

A CUDA graph reads and writes fixed addresses. So inputs are copied in and results are copied out, but for the
parameters and the activations. A call whose tensors lie elsewhere, or that comes while an earlier call's activations
are still needed, runs the plain modules. If the tensors stay where they have moved, the graph is recorded again.

On several GPUs only a token of `generate()` is replayed, with its collectives.
"""

import functools
import logging
import math
import weakref
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from autopar import _torch
from autopar._torch.cuda_graphs import record
from autopar.analysis.rules.experts import has_few_pairs, is_experts
from autopar.codegen.program import Program
from autopar.distributed.world import World
from autopar.ir.graph import Call
from autopar.ops import autotune
from autopar.ops.prepared import Prepared
from autopar.ops.recurrent import recurrent_backward
from autopar.ops.selected import on_selected

log = logging.getLogger("autopar")

Boxed = Callable[[list[Tensor]], Sequence[Tensor]]
WARM_UP = 2
"""Calls that run plainly first, in which kernels are compiled and chosen, and the tensors are seen to stay in place."""
MAX_SECONDS = 0.05
"""In a step that is predicted to take longer, the host stays ahead of the GPU, unless the step has many nodes."""
NODES = 500
"""A slow host takes about so long for so many."""
COPIES = 3
"""Each graph keeps its own memory, and the results are copied. The cap must have room for this many peaks."""


class Lease:
    """A claim on the forward graph's activations, which may be read for as long as it lives."""


def suits(program: Program) -> bool:
    """Whether a program can gain from being replayed.

    A library's own operator may do work on the host, which a replay would leave out. So do experts in a loop, and
    recurrent layers, which hand autograd's graph to their backward pass. A layer of experts waits for the GPU, unless
    it has only a few tokens and no backward pass, or is in bf16 on one GPU.
    """
    plan, graph, decisions = program.plan, program.schedule.graph, program.schedule.decisions
    weights = 0 if plan.model.grad else plan.predicted.memory.get("parameters", 0)
    is_short = plan.step_time <= MAX_SECONDS * max(1, sum(1 for _ in graph.nodes) / NODES)
    is_small = is_short and weights + COPIES * (plan.peak_memory - weights) <= plan.predicted.memory_cap

    def is_grouped(call: Call) -> bool:
        return math.prod(decisions.mesh) == 1 and call.named["x"].dtype == torch.bfloat16

    is_ours = not (plan.pipeline or plan.offload) and all(
        node.call.op.namespace in ("aten", "autopar")
        and node.call.op not in (on_selected, recurrent_backward)
        and (
            not is_experts(node)
            or is_grouped(node.call)
            or has_few_pairs(node.call, decisions.strategies[node].factors, decisions.mesh)
        )
        for node in graph.nodes
        if node.call
    )
    return is_small and is_ours and graph.symbols is None and plan.options.backend == "inductor"


def can_record(world: World) -> bool:
    """Whether the ranks are on GPUs whose collectives a graph can hold. gloo's need the host."""
    groups = world.device_mesh.get_all_groups() if world.device_mesh and world.device.type == "cuda" else ()
    return world.place.device == "cuda" and all(_torch.backend_name(group, "cuda") == "nccl" for group in groups)


class Replay:
    """Stands in for a program's forward and backward modules."""

    def __init__(self, program: Program, peers: "weakref.WeakSet[Replay]", world: World) -> None:
        """It joins the `peers`, of which only one has its graphs at a time."""

        def parameters(ports: Sequence[int]) -> set[int]:
            return {
                index for index, port in enumerate(ports) if port < len(program.layouts) and port not in program.updates
            }

        returned, first_kept = len(program.outputs) + len(program.updates), len(program.rereads) + len(program.reseeds)
        kept = range(first_kept, first_kept + len(program.schedule.kept))
        name = program.plan.model.fingerprint
        kind = _Graph if world.size == 1 else _SharedGraph
        self._forward = kind(f"{name} forward", program.forward, parameters(program.reads), returned, world)
        self._backward = _Graph(
            f"{name} backward",
            program.backward(frozenset()),
            {*parameters(program.rereads), *kept},
            len(program.gradients),
            world,
        )
        self._lease: Callable[[], Lease | None] = lambda: None
        self._peers = peers
        peers.add(self)

    @property
    def is_useless(self) -> bool:
        """Whether the graph could not be recorded, or has proved slower than plain calls."""
        return self._forward.is_useless

    def forward(self, inputs: list[Tensor], is_in_place: bool = False) -> tuple[Sequence[Tensor], Lease | None]:
        """The forward pass's results and, if the graph ran, a lease to hold for as long as backward may follow.

        With `is_in_place`, all ranks vouch that the parameters lie where they did in the last call.
        """
        for peer in (peer for peer in self._peers if peer is not self):
            peer._forward.forget()
        if self._lease() is not None or not self._forward.takes(inputs, is_in_place):
            return self._forward.plain(inputs), None
        self._lease = weakref.ref(lease := Lease())
        return self._forward(inputs), lease

    def backward(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        """The backward pass's results, after a forward pass that gave a lease."""
        return (self._backward if self._backward.takes(inputs) else self._backward.plain)(inputs)

    def release(self) -> None:
        """Destroy the forward graph until the next call, which records it again without a warm-up."""
        self._forward.release()


class _Graph:
    def __init__(self, name: str, plain: Boxed, borrowed: Container[int], copied: int, world: World) -> None:
        """It reads the `borrowed` inputs where they lie, and returns copies of the first `copied` results."""
        self.plain, self._name, self._borrowed, self._copied = plain, name, borrowed, copied
        self._world = world
        self._recording: _Recording | None = None
        self.is_useless = False
        self._is_elsewhere = True
        """Whether any rank's borrowed inputs, in the last call, were not where its recording reads them."""
        self._addresses: list[int] | None = None
        self._calls = 0
        """How many calls in a row have had their borrowed inputs at those addresses."""

    def forget(self) -> None:
        """Free the graph's memory."""
        self._recording, self._calls = None, 0

    def release(self) -> None:
        """As `forget`, but the calls so far count as a warm-up for wherever the inputs lie next."""
        self._recording = self._addresses = None

    def takes(self, inputs: Sequence[Tensor], is_in_place: bool = False) -> bool:
        """Whether the call is replayed. All ranks give one answer."""
        if self.is_useless:
            return False
        if not is_in_place:
            self._locate(inputs)
        self._calls += 1
        if self._recording and not self._is_elsewhere:
            return True
        if self._calls <= WARM_UP:
            return False
        self._recording = None  # its memory is freed first
        self._is_elsewhere, self.is_useless = False, not inputs or not self._record(inputs)
        if self.is_useless:
            self._recording = None
        return not self.is_useless

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        recording = self._recording
        assert recording is not None
        _copy(recording.inputs, self._others(inputs))
        inputs.clear()
        recording.replay()
        copies = [torch.empty_like(x) for x in recording.results[: self._copied]]
        _copy(copies, recording.results[: self._copied])
        return [*copies, *recording.results[self._copied :]]

    def _locate(self, inputs: Sequence[Tensor]) -> None:
        addresses = [x.data_ptr() for i, x in enumerate(inputs) if i in self._borrowed]
        is_recorded = self._recording and self._recording.addresses == addresses
        has_moved, is_elsewhere = self._world.largest(self._addresses not in (None, addresses), not is_recorded)
        self._addresses, self._is_elsewhere = addresses, bool(is_elsewhere)
        if has_moved:
            self._calls = 0

    def _others(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [x for i, x in enumerate(inputs) if i not in self._borrowed]

    def _record(self, inputs: Sequence[Tensor]) -> bool:
        """Whether the graph can be recorded, agrees with the plain module, and is faster."""
        if not self._capture(inputs, warms_up=True):
            return False
        ways = {
            "plain calls": functools.partial(self._returned, self.plain),
            "a CUDA graph": functools.partial(self._returned, self),
        }
        return autotune.name_of_fastest(self._name, ways, lambda: inputs, autotune.Clock.WALL) == "a CUDA graph"

    @_torch.clean_slate()  # a later call, which writes to the graph's tensors, may be outside inference mode
    def _capture(self, inputs: Sequence[Tensor], warms_up: bool) -> bool:
        fixed = [x.detach() if i in self._borrowed else x.detach().clone() for i, x in enumerate(inputs)]
        run = functools.partial(self._without_waiting, fixed)
        try:
            if warms_up:
                run()
            self._recording = _Recording(*record(run), self._others(fixed), self._addresses)
        except RuntimeError as error:  # an operator waits for the GPU, or memory is short
            log.info("this step is not replayed as a CUDA graph: %s", error)
        return self._recording is not None

    def _without_waiting(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        with Prepared(may_wait=False, has_fixed_sizes=True).shared():
            return self.plain(list(inputs))

    def _returned(self, call: Boxed, *tensors: Tensor) -> Sequence[Tensor]:
        return call(list(tensors))[: self._copied]


class _SharedGraph(_Graph):
    """A graph with collectives, which NCCL needs all ranks to record together, and to replay together.

    It is not raced against plain calls, as each rank would make its own number of them.
    """

    _is_checked = False

    def __call__(self, inputs: list[Tensor]) -> Sequence[Tensor]:
        """NCCL's watchdog sees no replayed collective. So a plain one follows, which times out if the graph hangs."""
        results, world = super().__call__(inputs), self._world
        assert world.device_mesh is not None
        group = world.device_mesh.get_group(world.mesh.index(max(world.mesh)))
        dist.all_reduce(torch.zeros(1, device=world.device), group=group)
        return results

    def _record(self, inputs: Sequence[Tensor]) -> bool:
        """Recording sends nothing, so it may fail on one rank. The warm-up may not, as the others wait for it."""
        wanted = None
        if not self._is_checked:
            wanted = self._returned(self.plain, *inputs)
            self._without_waiting(inputs)
        if not all(self._world.gather(self._capture(inputs, warms_up=False))):
            return False
        if wanted is not None:
            self._is_checked = all(self._world.gather(autotune.agree(self._returned(self, *inputs), wanted, inputs)))
        if not self._is_checked and self._world.is_first:
            log.warning("autopar: a CUDA graph differs from plain calls, and is not used")
        return self._is_checked


@dataclass(frozen=True)
class _Recording:
    replay: Callable[[], None]
    results: Sequence[Tensor]
    inputs: Sequence[Tensor]
    """Those that are copied in."""
    addresses: list[int] | None
    """Of the borrowed inputs, which it does not keep alive."""


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        _torch.copy_each(targets, sources)
