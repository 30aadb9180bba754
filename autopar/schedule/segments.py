"""Grouping a phase's instructions into the segments that are emitted."""

from collections import Counter
from collections.abc import Iterator, Sequence

from autopar.schedule.instructions import ExchangePart, Instruction, Local, Loop, Segment, is_sink, is_source
from autopar.schedule.overlap import Overlapped


def segments_of(phase: int, items: Overlapped, readers: Counter[Local]) -> Iterator[Segment]:
    """Each loop and each part of an exchange is a segment, and so is each run of instructions between them."""
    straight: list[Instruction] = []
    for item in (*(item for item in items if not is_source(item)), None):
        if isinstance(item, Instruction):
            straight.append(item)
            continue
        if straight:
            yield Segment(phase, tuple(straight), *_interface(straight, readers))
            straight = []
        if isinstance(item, Loop):
            yield Segment(phase, item, *_interface([item], readers))
        elif isinstance(item, ExchangePart):
            inputs, outputs = _interface(item.exchange.instructions, readers)
            yield Segment(phase, item, () if item.index else inputs, outputs if item.is_last else ())


def _interface(
    instructions: Sequence[Instruction | Loop], readers: Counter[Local]
) -> tuple[tuple[Local, ...], tuple[Local, ...]]:
    """What the instructions read from outside, and what they make for the outside."""
    made = {local: instruction for instruction in instructions for local in instruction.outputs}
    here = Counter(local for instruction in instructions for local in instruction.inputs)
    outputs = (local for local, maker in made.items() if is_sink(maker) or readers[local] > here[local])
    return tuple(local for local in here if local not in made), tuple(outputs)
