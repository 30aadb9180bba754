"""The order in which each stage takes its tasks, and when each would run.

With 3 stages and 4 microbatches, the middle stage runs:

    1f1b          F0 F1 B0 F2 B1 F3 B2 B3
    zero-bubble   F0 F1 B0 F2 B1 W0 F3 B2 W1 B3 W2 W3     (ZB-H1 of Qi et al., 2023)

Interleaving (Narayanan et al., 2021) is 1F1B over several spans a stage, each taking a group of microbatches in a row.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from autopar.ir.decisions import Passes, Pipeline
from autopar.ir.graph import When
from autopar.schedule.instructions import Job, Work

ONCE = -1


class Turn(NamedTuple):
    job: Job
    number: int = ONCE
    """Of the microbatch. Under `Passes.AGAIN` the second pass counts on from the first."""


Place = tuple[int, int]
"""A stage, and a position among its turns."""


def turns_of(pipeline: Pipeline, count: int, stage: int) -> list[Turn]:
    """For `count` microbatches. Some may name tasks that have nothing to do."""
    spans = pipeline.spans_of(stage)

    def once(work: Work, *whens: When) -> Iterator[Turn]:
        for when in whens:
            own = [0] if when is When.SHARED else spans if work is Work.FORWARD else spans[::-1]
            yield from (Turn(Job(work, when, span)) for span in own)

    mixed = list(_mixed(pipeline, count, stage))
    forward = [turn for turn in mixed if turn.job.work is Work.FORWARD]
    opening, closing = once(Work.FORWARD, When.SHARED, When.BEFORE), once(Work.FORWARD, When.AFTER)
    turning, ending = once(Work.BACKWARD, When.SHARED, When.BEFORE), once(Work.BACKWARD, When.AFTER)
    returning, finishing = (Turn(Job(work, When.AFTER, stage)) for work in (Work.RETURN, Work.FINISH))
    if pipeline.passes is Passes.EARLY:
        return [*opening, *turning, *mixed, *closing, *ending, returning, finishing]
    if pipeline.passes is Passes.KEPT:
        second = [turn for turn in mixed if turn.job.work is not Work.FORWARD]
    else:
        second = [Turn(job, number + count) for job, number in mixed]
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


def _mixed(pipeline: Pipeline, count: int, stage: int) -> Iterator[Turn]:
    spans, groups = pipeline.spans_of(stage), _groups(pipeline, count)
    forward, backward, weights = (
        [Turn(Job(work, When.EACH, span), number) for group in groups for span in order for number in group]
        for work, order in ((Work.FORWARD, spans), (Work.BACKWARD, spans[::-1]), (Work.WEIGHTS, spans[::-1]))
    )
    ahead, behind = _ahead(pipeline, count, stage), stage if pipeline.schedule == "zero-bubble" else 0
    for index in range(-ahead, len(backward) + behind):
        for turns, at in ((forward, index + ahead), (backward, index), (weights, index - behind)):
            yield from turns[at : at + 1] if at >= 0 else ()


class Deadlock(AssertionError):
    pass


def play(
    lengths: Sequence[int], waits: Mapping[Place, Iterable[tuple[Place, float]]], duration: Callable[[Place], float]
) -> list[list[tuple[float, float]]]:
    """The start and end of each stage's turns. A turn `waits` for others to end, each with a delay after that."""
    times: list[list[tuple[float, float]]] = [[] for _ in lengths]
    while (done := sum(map(len, times))) < sum(lengths):
        for stage, own in enumerate(times):
            while len(own) < lengths[stage]:
                needs = list(waits.get(place := (stage, len(own)), ()))
                if any(position >= len(times[other]) for (other, position), _ in needs):
                    break
                start = max([own[-1][1] if own else 0.0, *(times[s][i][1] + delay for (s, i), delay in needs)])
                own.append((start, start + duration(place)))
        if sum(map(len, times)) == done:
            raise Deadlock(f"autopar made an invalid schedule: the stages deadlock at turns {list(map(len, times))}")
    return times
