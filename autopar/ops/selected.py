"""`on_selected`: work on the rows that a mask selects, such as one turn of a loop over experts.

    rows = mask.nonzero();  out.index_add(0, rows, expert(x[rows]))

Its operands and results have static shapes. The number of rows stays inside, so each device may have its own.
"""

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from autopar.ops.defining import define
from autopar.ops.programs import Program, function_of


@dataclass(frozen=True)
class Selected:
    """What one call does, and what the planner knows of it. The first operand is a mask."""

    program: Program
    results: Sequence[int | tuple[Sequence[int], str]]
    """For each, the operand that it is an updated copy of, or the shape and dtype of a sum over the rows."""
    splits: Sequence[Sequence[int | None]]
    """For each way to split the work, the dim of each operand and result. A result without one is a partial sum."""
    share: float
    """Of the mask's elements, how many are expected to be true."""
    flops: int
    traffic: int
    scratch: int
    """These three are for each row, and the last two are bytes."""

    def __str__(self) -> str:
        return json.dumps(dataclasses.astuple(self))

    @staticmethod
    @functools.lru_cache(maxsize=2**10)
    def parse(text: str) -> "Selected":
        return Selected(*json.loads(text))


@functools.cache
def _function(text: str) -> Callable[..., Sequence[Tensor]]:
    return function_of(Selected.parse(text).program)


def _run(operands: list[Tensor], text: str) -> list[Tensor]:
    return [x.contiguous() for x in _function(text)(*operands)]


def _fake(operands: list[Tensor], text: str) -> list[Tensor]:
    return [
        operands[kind].new_empty(operands[kind].shape)
        if isinstance(kind, int)
        else operands[0].new_empty(kind[0], dtype=getattr(torch, kind[1]))
        for kind in Selected.parse(text).results
    ]


on_selected = define("on_selected(Tensor[] operands, str work) -> Tensor[]", _run, _fake)
