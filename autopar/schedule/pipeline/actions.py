"""The order in which each stage takes its tasks, and when each would run.

With 3 stages and 4 microbatches, the middle stage runs:

    1f1b          F0 F1 B0 F2 B1 F3 B2 B3
    zero-bubble   F0 F1 B0 F2 B1 W0 F3 B2 W1 B3 W2 W3     (ZB-H1 of Qi et al., 2023)

Interleaving (Narayanan et al., 2021) is 1F1B over several virtual stages a stage, each taking a group of microbatches
in a row.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from autopar.ir.decisions import Passes, Pipeline
from autopar.ir.graph import When
from autopar.schedule.instructions import Computation, TaskId

ONCE = -1


class Action(NamedTuple):
    """One run of a task."""

    task: TaskId
    microbatch: int = ONCE
    """Under `Passes.AGAIN` the second pass counts on from the first."""


Position = tuple[int, int]
"""A stage, and an index into its actions."""


def actions_of(pipeline: Pipeline, count: int, stage: int) -> list[Action]:
    """A stage's actions in order, for `count` microbatches. Some may name tasks that have nothing to do."""

    def once(computation: Computation, *whens: When) -> Iterator[Action]:
        own = pipeline.virtual_stages_of(stage)[:: 1 if computation is Computation.FORWARD else -1]
        for when in whens:
            yield from (Action(TaskId(computation, when, each)) for each in ([0] if when is When.SHARED else own))

    mixed = list(_mixed(pipeline, count, stage))
    forward = [action for action in mixed if action.task.is_forward]
    opening, closing = once(Computation.FORWARD, When.SHARED, When.BEFORE), once(Computation.FORWARD, When.AFTER)
    turning, ending = once(Computation.BACKWARD, When.SHARED, When.BEFORE), once(Computation.BACKWARD, When.AFTER)
    returning, finishing = (Action(TaskId(x, When.AFTER, stage)) for x in (Computation.RETURN, Computation.FINISH))
    if pipeline.passes is Passes.EARLY:
        return [*opening, *turning, *mixed, *closing, *ending, returning, finishing]
    if pipeline.passes is Passes.KEPT:
        second = [action for action in mixed if not action.task.is_forward]
    else:
        second = [Action(task, microbatch + count) for task, microbatch in mixed]
    return [*opening, *forward, *closing, returning, *turning, *second, *ending, finishing]


def in_flight(pipeline: Pipeline, count: int, stage: int) -> float:
    """The most microbatches whose activations a stage holds at a time."""
    if pipeline.passes is Passes.KEPT:
        return count
    ahead = pipeline.stages - 1 if pipeline.schedule == "zero-bubble" else _ahead(pipeline, count, stage)
    return min(count, (ahead + 1) / pipeline.depth)


def _groups(pipeline: Pipeline, count: int) -> list[range]:
    rounds = max(1, count // pipeline.stages)
    return [range(-(-count * i // rounds), -(-count * (i + 1) // rounds)) for i in range(rounds)]


def _ahead(pipeline: Pipeline, count: int, stage: int) -> int:
    """How many forward tasks a stage runs before it alternates."""
    later = pipeline.stages - 1 - stage
    return later if pipeline.depth == 1 else 2 * later + (pipeline.depth - 1) * len(_groups(pipeline, count)[0])


def _mixed(pipeline: Pipeline, count: int, stage: int) -> Iterator[Action]:
    """The actions of the microbatches, with forward and backward in alternation."""
    own, groups = pipeline.virtual_stages_of(stage), _groups(pipeline, count)

    def every(computation: Computation, order: range) -> list[Action]:
        return [Action(TaskId(computation, When.EACH, at), each) for group in groups for at in order for each in group]

    forward = every(Computation.FORWARD, own)
    backward, weights = every(Computation.BACKWARD, own[::-1]), every(Computation.WEIGHTS, own[::-1])
    ahead, behind = _ahead(pipeline, count, stage), stage if pipeline.schedule == "zero-bubble" else 0
    for index in range(-ahead, len(backward) + behind):
        for actions, at in ((forward, index + ahead), (backward, index), (weights, index - behind)):
            if 0 <= at < len(actions):
                yield actions[at]


class Deadlock(AssertionError):
    """The stages wait for each other in a circle, which is autopar's own fault."""


def play(
    lengths: Sequence[int],
    waits: Mapping[Position, Iterable[tuple[Position, float]]],
    duration: Callable[[Position], float],
) -> list[list[tuple[float, float]]]:
    """The start and end of each stage's actions. One `waits` for others to end, each with a delay after that."""
    times: list[list[tuple[float, float]]] = [[] for _ in lengths]
    while (done := sum(map(len, times))) < sum(lengths):
        for stage, own in enumerate(times):
            while len(own) < lengths[stage]:
                needs = list(waits.get(position := (stage, len(own)), ()))
                if any(index >= len(times[other]) for (other, index), _ in needs):
                    break
                start = max([own[-1][1] if own else 0.0, *(times[s][i][1] + delay for (s, i), delay in needs)])
                own.append((start, start + duration(position)))
        if sum(map(len, times)) == done:
            raise Deadlock(f"autopar made an invalid schedule: the stages deadlock at actions {list(map(len, times))}")
    return times
