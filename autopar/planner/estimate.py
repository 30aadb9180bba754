"""A candidate's step time and memory in closed form. It is hopeful, so that the search can use it as a bound.

The time is that of the work, spread over the devices, plus what microbatches and stages add, plus the cheapest way to
get under the cap. That last part is a fractional knapsack of recomputation, offload and gathering weights again. What
recomputation saves and costs comes from the integer program for one device (solver/tradeoff.py).
"""

import functools
import math
from collections.abc import Iterable, Iterator
from itertools import chain

from autopar.ir.hardware import Hardware
from autopar.ir.mesh import with_stages
from autopar.planner.candidates import Candidate
from autopar.planner.meshes import matmul_seconds
from autopar.planner.workload import Saving, Workload
from autopar.schedule.timing import TASK

WEIGHT_PASSES = 5
"""For each microbatch, a weight is read twice, and its gradient is written and added to the total."""
UNAVOIDABLE = 0.5
"""The share that is counted of the collectives that each matmul would need alone. Neighbours can share them."""
RECOMPUTING = 0.8
"""The share that is counted of one device's recomputation. Collectives may hide behind it."""
GATHERED = 1.5
"""A gathered weight in 16 bits and its unreduced gradient in 32, over the weight's own bytes."""


class Estimator:
    """The formulas for the candidates of one workload."""

    def __init__(self, workload: Workload, hardware: Hardware, shards_state: bool, has_its_loss: bool) -> None:
        """If the model `has_its_loss`, its backward passes need not wait for the script."""
        self._workload, self._hardware = workload, hardware
        self._shards_state, self._has_its_loss = shards_state, has_its_loss
        self._matmul_seconds = functools.cache(functools.partial(matmul_seconds, workload.matmuls, hardware=hardware))

    def seconds(self, candidate: Candidate, cap: float = math.inf) -> float:
        """The step's time under `cap`, supposing that it fits at all."""
        workload, stages, count = self._workload, candidate.stages, candidate.microbatches
        devices, tasks = math.prod(candidate.mesh), count * candidate.virtual_stages
        forward, fitting = workload.forward_seconds / (stages * devices), self._fitting(candidate, cap)
        if candidate.is_smallest and workload.activations:  # its blocks recompute, and nested runs do so once more
            fitting = max(fitting, forward) + forward
        busy = self._compute(candidate) + fitting
        if candidate.is_split:
            launches = workload.kernels * self._hardware.kernel_latency / stages
            weight_passes = WEIGHT_PASSES * workload.read(candidate.mesh) / stages / self._hardware.memory_bandwidth
            busy += (count - 1) * (launches + weight_passes) + 3 * tasks * TASK
        runs_again = candidate.is_split and not (self._has_its_loss or candidate.keeps_activations)
        if workload.activations and runs_again:
            busy += forward
        if stages > 1:
            bubbles = (stages - 1) / tasks / (2 if candidate.schedule == "zero-bubble" and self._has_its_loss else 1)
            bandwidth, latency = self._hardware.link(with_stages(candidate.mesh, stages), 0)
            send = workload.block_input / devices / count / bandwidth + latency
            busy = max(busy * (1 + bubbles), 2 * tasks * send) + 2 * (stages * candidate.virtual_stages - 1) * send
        return busy + workload.optimizer_seconds * self._state_share(candidate)

    def state(self, candidate: Candidate) -> float:
        """The least bytes of parameters, gradients and optimizer state that stay on a device. No plan needs fewer."""
        state = self._workload.state * self._state_share(candidate)
        return max(0.0, state - self._hardware.host_memory) if candidate.offloads else state

    def activation_share(self, candidate: Candidate) -> float:
        """The part of the whole batch's activations that the fullest device holds at a time."""
        return self._in_flight(candidate) / (candidate.stages * math.prod(candidate.mesh))

    def least_memory(self, candidate: Candidate) -> float:
        """The peak if all is recomputed and offloaded that may be."""
        workload = self._workload
        if candidate.offloads or candidate.is_smallest:
            return self.state(candidate)
        saved = sum(saving.bytes for saving in workload.recomputable()) * self.activation_share(candidate)
        return max(self._optimizer_peak(candidate), self._backward_peak(candidate) - saved)

    def most_memory(self, candidate: Candidate) -> float:
        """The peak if the state is sharded, and nothing recomputed or offloaded."""
        return max(self._optimizer_peak(candidate), self._backward_peak(candidate))

    def _compute(self, candidate: Candidate) -> float:
        """The seconds that a stage works on the whole batch, with the collectives inside it."""
        devices = math.prod(candidate.mesh)
        waiting = max(0.0, self._matmul_seconds(candidate.mesh) - self._matmul_seconds((1,)) / devices)
        return (self._workload.seconds / devices + UNAVOIDABLE * waiting) / candidate.stages

    def _fitting(self, candidate: Candidate, cap: float) -> float:
        """The seconds that it costs to get under the cap."""
        of_state, regathering = list(self._offloading_state(candidate)), Saving(0, 0)
        if candidate.microbatches > 1 and math.prod(candidate.mesh) > 1:
            regathering = self._regathering(candidate)
        savings = chain(of_state, self._dropping_activations(candidate), [regathering])
        excess = self._backward_peak(candidate) + regathering.bytes - cap
        return max(_cheapest(of_state, self._optimizer_peak(candidate) - cap), _cheapest(savings, excess))

    def _optimizer_peak(self, candidate: Candidate) -> float:
        return (self._workload.state + self._workload.optimizer_scratch) * self._state_share(candidate)

    def _backward_peak(self, candidate: Candidate) -> float:
        """As backward starts. Without microbatches there are no gradients yet."""
        workload = self._workload
        state = workload.state - (0 if candidate.is_split else workload.gradients)
        return state * self._state_share(candidate) + workload.activations * self.activation_share(candidate)

    def _offloading_state(self, candidate: Candidate) -> Iterator[Saving]:
        if not candidate.offloads:
            return
        workload, hardware, share = self._workload, self._hardware, self._state_share(candidate)
        stepping = max(0.0, workload.host_optimizer_seconds - workload.optimizer_seconds)
        yield Saving((workload.optimizer_state + workload.optimizer_scratch) * share, stepping * share)
        sent = (2 * candidate.microbatches * workload.parameters + workload.gradients) / hardware.host_bandwidth * share
        exposed = max(sent * (1 - hardware.overlap), sent - self._compute(candidate))
        yield Saving((workload.parameters + workload.gradients) * share, exposed)

    def _dropping_activations(self, candidate: Candidate) -> Iterator[Saving]:
        workload, hardware, share = self._workload, self._hardware, self.activation_share(candidate)
        devices = candidate.stages * math.prod(candidate.mesh)
        for saving in workload.recomputable():
            yield Saving(saving.bytes * share, RECOMPUTING * saving.seconds / devices)
        if candidate.offloads and workload.activations:
            one_way = workload.activations / devices / hardware.host_bandwidth
            hidden = min(1.0, workload.forward_seconds / devices / one_way)
            yield Saving(workload.activations * share * hidden, 2 * one_way * hidden * (1 - hardware.overlap))
            yield Saving(workload.activations * share * (1 - hidden), 2 * one_way * (1 - hidden))

    def _regathering(self, candidate: Candidate) -> Saving:
        """Gathering weights and reducing gradients for each microbatch, or else sending activations in their place."""
        workload, hardware, count = self._workload, self._hardware, candidate.microbatches
        bandwidth, weights = hardware.link(candidate.mesh, 0)[0], workload.gathered(candidate.mesh) / candidate.stages
        sending = 2 * weights / bandwidth
        by_weights = (count - 1) * max(sending * (1 - hardware.overlap), sending - self._compute(candidate) / count)
        by_activations = 2 * workload.blocks * workload.block_input / candidate.stages / bandwidth
        return Saving(GATHERED * weights, min(by_weights, by_activations))

    def _in_flight(self, candidate: Candidate) -> float:
        """The share of the microbatches whose activations the first stage holds at a time."""
        if candidate.keeps_activations:
            return 1
        ahead = candidate.stages * (1 + 1 / candidate.virtual_stages if candidate.virtual_stages > 1 else 1)
        return min(1, ahead / candidate.microbatches)

    def _state_share(self, candidate: Candidate) -> float:
        return 1 / candidate.stages / (math.prod(candidate.mesh) if self._shards_state else 1)


def _cheapest(savings: Iterable[Saving], excess: float) -> float:
    """The seconds of the cheapest savings that add up to `excess` bytes, or of all of them."""
    seconds = 0.0
    if excess > 0:
        for saving in sorted((x for x in savings if x.bytes), key=lambda x: x.seconds / x.bytes):
            seconds += saving.seconds * min(1, excess / saving.bytes)
            if (excess := excess - saving.bytes) <= 0:
                break
    return seconds
