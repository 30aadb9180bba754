"""Operators that hand control to Python in the middle of a program.

Each takes a *handle*: a constant with its place among the trace's guards. As it is an operand, equal blocks stay equal.
They have no kernels. The linker calls the functions in `DIRECT`, which go to the `Host` of the running call.
"""

import contextlib
import contextvars
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol

import torch
from torch import Tensor

from autopar.ops.defining import define


def _results(_handle: Tensor, _operands: list[Tensor], sizes: list[int], text: str) -> list[Tensor]:
    pairs = zip((outline := Outline.parse(text)).shapes(sizes), outline.results, strict=True)
    return [torch.empty(shape, dtype=getattr(torch, dtype), device="cpu") for shape, (dtype, _) in pairs]


# Python takes the numbers in `x`. If the trace does not hold for them, the program stops here.
guard = define("guard(Tensor handle, Tensor x) -> ()", fake=lambda handle, x: None)
# A function that runs in plain PyTorch. `sizes` has the results' shapes, end to end, and then any symbols that it is
# passed. `plain` also returns its autograd graph for its backward. `loop` is pure, and its backward runs it again.
plain, plain_backward, loop, loop_backward = (
    define(f"{name}(Tensor handle, Tensor[] operands, SymInt[] sizes, str outline) -> Tensor[]", fake=_results)
    for name in ("plain", "plain_backward", "loop", "loop_backward")
)
torch.fx.node.has_side_effect(guard)
torch.fx.node.has_side_effect(plain)

FUNCTIONS = (plain, plain_backward, loop, loop_backward)
BARRIERS = (guard, plain)
"""What comes after one of these in a trace may count on its answer, so nothing moves past it."""


@dataclass(frozen=True)
class Outline:
    """What the planner knows of a function. Amounts are for each element of the `lead` tensor, so that they scale."""

    name: str
    results: Sequence[tuple[str, int]]
    """The dtype and the number of dims of each."""
    lead: int | None
    """Among the operands, and then the results."""
    flops: float
    traffic: float
    scratch: float
    """This and `traffic` are bytes."""
    kernels: int
    splits: Sequence[Sequence[int | None]] = ()
    """For each way to split the work, the dim of each operand and result. A result without one is a partial sum."""
    given: Sequence[int] = ()
    """In backward, the forward results that have a gradient."""

    def __str__(self) -> str:
        return json.dumps(dataclasses.astuple(self))

    @staticmethod
    @functools.lru_cache(maxsize=2**10)
    def parse(text: str) -> "Outline":
        return Outline(*json.loads(text))

    def shapes(self, sizes: Sequence[int]) -> list[list[int]]:
        rest = iter(sizes)
        return [list(islice(rest, ndim)) for _, ndim in self.results]


class Host(Protocol):
    """What runs the model's Python for one call of a program."""

    def running(self) -> contextlib.AbstractContextManager[None]: ...

    def guard(self, handle: int, x: Tensor) -> None: ...

    def plain(self, handle: int, operands: list[Tensor]) -> list[Tensor]: ...

    def loop(self, handle: int, operands: list[Tensor], shapes: list[list[int]]) -> list[Tensor]: ...

    def backward(self, handle: int, operands: list[Tensor], given: Sequence[int]) -> list[Tensor]: ...


_HOST: contextvars.ContextVar[Host] = contextvars.ContextVar("host")


@contextlib.contextmanager
def hosted_by(host: Host) -> Iterator[None]:
    token = _HOST.set(host)
    try:
        with host.running():
            yield
    finally:
        _HOST.reset(token)


def run_guard(handle: Tensor, x: Tensor) -> None:
    _HOST.get().guard(int(handle), x)


def run_plain(handle: Tensor, operands: list[Tensor]) -> list[Tensor]:
    return _HOST.get().plain(int(handle), operands)


def run_loop(handle: Tensor, operands: list[Tensor], sizes: list[int], outline: str) -> list[Tensor]:
    return _HOST.get().loop(int(handle), operands, Outline.parse(outline).shapes(sizes))


def run_backward(handle: Tensor, operands: list[Tensor], _sizes: list[int], outline: str) -> list[Tensor]:
    return _HOST.get().backward(int(handle), operands, Outline.parse(outline).given)


DIRECT: dict[Any, Callable[..., Any]] = {
    guard: run_guard,
    plain: run_plain,
    loop: run_loop,
    **dict.fromkeys((plain_backward, loop_backward), run_backward),
}
