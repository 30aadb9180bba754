"""Predicting the time of a step, by following its schedule."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

import torch

from autopar.analysis.compression import as_deferred
from autopar.analysis.conversions import Hop
from autopar.analysis.cost import Costs, local_bytes
from autopar.analysis.offloading import fetched_share
from autopar.ir.decisions import Offload
from autopar.ir.graph import Graph, Node, Role, TensorType
from autopar.ir.layout import Layout
from autopar.ir.options import Options
from autopar.schedule.instructions import (
    Accumulate,
    Convert,
    ExchangePart,
    Instruction,
    Loop,
    Run,
    Schedule,
    Segment,
    Task,
    TaskId,
    Transfer,
)
from autopar.schedule.overheads import hops_of, loop_overhead, waiting
from autopar.schedule.pipeline.actions import ONCE, Action, Position, play
from autopar.schedule.pipeline.schedule import Bundle, PipelineSchedule, schedule_pipeline

TASK = 1e-4
"""Seconds of Python around each task of a step with microbatches."""
SEND = "send"
KINDS = ("compute", "recomputation", "communication", "chunking", "optimizer")


@dataclass
class Timing:
    """The predicted time of a step, or of a task."""

    kinds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(KINDS, 0.0))
    """Seconds. Communication counts only as far as compute does not hide it."""
    collectives: dict[tuple[str, int], list[tuple[float, float]]] = field(default_factory=lambda: defaultdict(list))
    """By kind and axis: the bytes sent and the seconds of each call. Axis -1 is the pipeline's."""
    actions: Sequence[Sequence[tuple[Action, float, float]]] = ()
    """With microbatches: each stage's actions, with their starts and ends."""

    @property
    def total(self) -> float:
        return sum(self.kinds.values())

    def add(self, kind: str, seconds: float) -> None:
        self.kinds[kind] = self.kinds.get(kind, 0.0) + seconds


def time_step(schedule: Schedule, costs: Costs, options: Options) -> Timing:
    """The time of one forward and backward pass. With `accumulate=n`, what happens once in n counts for an n-th."""
    timing = _time_passes(schedule, costs, options)
    if schedule.ports(Role.GRADIENT):
        for flops, dtype in zip(options.outside.optimizer_flops, (torch.bfloat16, torch.float32), strict=False):
            timing.add("optimizer", flops / costs.hardware.matmul_rate(dtype) / options.accumulate)
    return timing


def _time_passes(schedule: Schedule, costs: Costs, options: Options) -> Timing:
    clock = _Clock(schedule, costs, options)
    if schedule.decisions.pipeline is None:
        for task_id, task in schedule.tasks.items():
            clock.follow(task_id, task)
        clock.finish_accumulating(schedule.deferred)
        return clock.timing

    split = schedule.graph.microbatches
    assert split is not None
    tasks = defaultdict[TaskId, Timing](Timing)
    for task_id, task in schedule.tasks.items():
        clock.timing = tasks[task_id]
        clock.follow(task_id, task)
        zeroing = sum(costs.moving(x.value.type, x.layout) * schedule.counts[x] for x in task.totals)
        tasks[task_id].add("compute", TASK + zeroing / len(split.sizes))
    return _time_pipeline(schedule_pipeline([schedule]), tasks, costs)


def _time_pipeline(pipeline: PipelineSchedule, tasks: Mapping[TaskId, Timing], costs: Costs) -> Timing:
    """Play the stages' actions. The kinds are those of the busiest stage, which waits for the rest of the step."""
    (schedule,), (bundles,), actions = pipeline.schedules, pipeline.bundles, pipeline.actions
    split = schedule.graph.microbatches
    assert split is not None
    seconds = {task_id: timing.total for task_id, timing in tasks.items()}

    @functools.cache
    def sent(bundle: Bundle) -> tuple[float, float]:
        """The bytes and the seconds of a message."""
        tensors = (x for x in bundles[bundle] for _ in range(schedule.counts[x]))
        sizes = [local_bytes(x.value.type, x.layout, costs.mesh) for x in tensors]
        return sum(sizes), sum(costs.sending(size, len(actions)) for size in sizes)

    def duration(position: Position) -> float:
        action = actions[position[0]][position[1]]
        rows = split.width if action.microbatch == ONCE else split.sizes[action.microbatch % len(split.sizes)]
        return seconds.get(action.task, 0.0) * (rows / split.width)

    waits = {
        (stage, index): [(pipeline.sources[message], sent(message.key.bundle)[1]) for message in action.awaits]
        for stage, own in enumerate(actions)
        for index, action in enumerate(own)
    }
    times = play(list(map(len, actions)), waits, duration)
    timed = [
        [(Action(action.task, action.microbatch), *at) for action, at in zip(*pair, strict=True)]
        for pair in zip(actions, times, strict=True)
    ]
    result = Timing(actions=timed)
    busiest = max(range(len(actions)), key=lambda stage: sum(end - start for start, end in times[stage]))
    for action, (start, end) in zip(actions[busiest], times[busiest], strict=True):
        is_repeat = action.microbatch >= len(split.sizes) and action.task.is_forward
        for kind, amount in tasks[action.task].kinds.items():
            share = amount * (end - start) / seconds[action.task] if amount else 0.0
            result.add("recomputation" if is_repeat and kind == "compute" else kind, share)
        for key, calls in tasks[action.task].collectives.items():
            result.collectives[key] += calls
        for message in action.sends:
            result.collectives[SEND, -1].append(sent(message.key.bundle))
    result.add("bubbles", max(0.0, max(own[-1][1] for own in times) - result.total) if len(actions) > 1 else 0.0)
    return result


class _Clock:
    """Adds up the time. While the device computes, the exchanges under way progress, the oldest first on each axis."""

    def __init__(self, schedule: Schedule, costs: Costs, options: Options) -> None:
        self.timing, self._schedule = Timing(), schedule
        self.count = 1
        """How many times the step has what is being timed."""
        self._graph, self._costs, self._options, self._kept = schedule.graph, costs, options, set(schedule.kept)
        self._read = schedule.readers.keys()
        self._offload, self._fills = schedule.decisions.offload, schedule.decisions.overlap
        self._left: list[dict[Hashable, float]] = [{} for _ in (*costs.mesh, "to the device", "off it")]

    def spend(self, kind: str, seconds: float) -> None:
        self.timing.add(kind, seconds * self.count)

    def work(self, kind: str, seconds: float) -> None:
        """Spend time in which exchanges and transfers progress."""
        self.spend(kind, seconds)
        for queue in self._left:
            spare = seconds
            for exchange, left in queue.items():
                queue[exchange], spare = max(0.0, left - spare), max(0.0, spare - left)

    def follow(self, task_id: TaskId, task: Task) -> None:
        for run in (*task.windows, *task.joins):
            self.count = self._schedule.counts[run.outputs[0]]
            self.run([run], None, "compute")
        for segment in task.segments:
            self.count = len(self._schedule.stands_for[segment.phase])
            is_replay = not task_id.is_forward and segment.phase < len(self._graph.regions)
            self._segment(segment, None if is_replay else segment.phase)

    def _segment(self, segment: Segment, phase: int | None) -> None:
        if isinstance(segment.body, ExchangePart):
            self.exchange(segment.body)
        elif isinstance(segment.body, Transfer):
            self._transfer(segment, segment.body)
        elif isinstance(segment.body, Loop):
            self.run(segment.body.body, phase)
            self.spend("communication", waiting(segment.body, self._graph, self._costs, self._fills))
            self.work("chunking", loop_overhead(segment.body, self._read, self._costs))
        else:
            self.run(segment.body, phase)
            self.spend("communication", waiting(segment.body, self._graph, self._costs, self._fills))

    def run(self, instructions: Sequence[Instruction], phase: int | None, elsewhere: str = "recomputation") -> None:
        """Time instructions, but for their waits. A node that runs outside its own phase counts as `elsewhere`."""
        for instruction in instructions:
            if isinstance(instruction, Convert):
                for type, hop in hops_of(instruction, self._costs):
                    seconds = self._hop(type, hop)
                    if not hop.move.is_collective:
                        self.spend("compute", seconds)
            elif isinstance(instruction, Run):
                self._node(instruction, "compute" if self._graph.phase[instruction.node] == phase else elsewhere)
            elif isinstance(instruction, Accumulate):
                self._node(instruction.run, "compute")

    def exchange(self, part: ExchangePart) -> None:
        """Wait for what is left of the last round, and start the next. Local work counts in the first part."""
        exchange, hidden = part.exchange, self._costs.hardware.overlap
        self.spend("communication", sum(queue.pop(exchange, 0.0) for queue in self._left))
        for instruction in exchange.instructions:
            if isinstance(instruction, Run):
                if not part.index:
                    self.run([instruction], self._graph.phase[instruction.node])
                continue
            hops = list(hops_of(instruction, self._costs))
            collectives = [(type, hop) for type, hop in hops if hop.move.is_collective]
            for type, hop in collectives[part.index : part.index + 1]:
                seconds, queue = self._hop(type, hop, exchanged=True), self._left[hop.axis]
                self.spend("communication", seconds * (1 - hidden))
                queue[exchange] = queue.get(exchange, 0.0) + seconds * hidden
            for type, hop in hops:
                if not part.index and not hop.move.is_collective:
                    self.spend("compute", self._hop(type, hop))

    def finish_accumulating(self, deferred: Sequence[Convert]) -> None:
        share = 1 / self._options.accumulate
        for conversion in deferred:
            (source,), (target,) = conversion.inputs, conversion.outputs
            self.count, how = self._schedule.counts[source], conversion.compression
            for type, hop in as_deferred(source.value.type, source.layout, target.layout, self._costs.mesh, how):
                self.spend("communication", self._hop(type, hop, exchanged=True, share=share))

    def _transfer(self, segment: Segment, transfer: Transfer) -> None:
        hardware, queue = self._costs.hardware, self._left[-2 if transfer.fetches else -1]
        if transfer.is_start:
            sizes = (local_bytes(x.value.type, x.layout, self._costs.mesh) for x in segment.outputs)
            narrow = transfer.narrow if hardware.sends_16_bits else ()
            size = sum(size / 2 if dtype else size for size, dtype in zip_longest(sizes, narrow))
            seconds = size / hardware.host_bandwidth + len(segment.outputs) * hardware.kernel_latency
            queue[segment.outputs], exposed = seconds * hardware.overlap, seconds * (1 - hardware.overlap)
        else:
            exposed = queue.pop(segment.inputs)
        self.spend("offload", exposed)

    def _node(self, run: Run, kind: str) -> None:
        costs = self._costs
        keeping = sum(costs.keeping(x.value, x.layout) for x in run.outputs if x in self._kept)
        seconds = costs.compute(run.node, run.strategy) + keeping
        traffic_of = list(costs.traffic(run.node, run.strategy))
        is_unread = kind == "recomputation" and run.outputs[0] not in self._read
        if is_unread and (refilling := costs.refilling(run.node, run.strategy)) is not None:
            seconds, traffic_of = refilling, []
        for traffic, whole, exposed in traffic_of:
            calls = self.timing.collectives[traffic.kind, traffic.axis]
            calls += [(traffic.bytes / traffic.calls, whole / traffic.calls)] * (traffic.calls * self.count)
            self.spend("communication", exposed)
            seconds -= exposed
        self.work(kind, seconds)
        if run.node.role is Role.GRADIENT and (parameter := self._graph.parameter_of(run.node)):
            seconds = stepping(parameter, run.outputs[0].layout, costs, self._options, self._offload)
            if parameter.name in self._offload.parameters:
                seconds += narrowing(parameter, run.outputs[0].layout, self._graph, costs, self._options)
            self.spend("optimizer", seconds)

    def _hop(self, type: TensorType, hop: Hop, exchanged: bool = False, share: float = 1) -> float:
        seconds = self._costs.hop(type, hop, exchanged) * share
        if hop.move.is_collective:
            sent = hop.elements_sent(type.shape, self._costs.mesh) * type.dtype.itemsize * share
            self.timing.collectives[hop.move.value, hop.axis] += [(sent, seconds)] * self.count
        return seconds


def narrowing(parameter: Node, layout: Layout, graph: Graph, costs: Costs, options: Options) -> float:
    """The seconds in which the host renews an offloaded parameter's 16-bit copy, for each backward pass."""
    if (share := fetched_share(parameter.results[0], graph, costs.hardware)) == 1:
        return 0.0
    moved = (1 + share) * local_bytes(parameter.type, layout, costs.mesh)
    return moved / costs.hardware.host_memory_bandwidth / options.accumulate


def stepping(parameter: Node, layout: Layout, costs: Costs, options: Options, offload: Offload) -> float:
    """The optimizer's seconds for one parameter, for each backward pass."""
    type, state = parameter.type, options.optimizer_bytes(parameter.type.dtype.itemsize)
    if parameter.name in offload.optimizer:
        return costs.optimizer_on_host(type, layout, state, parameter.name in offload.parameters) / options.accumulate
    return costs.optimizer(type, layout, state) / options.accumulate
