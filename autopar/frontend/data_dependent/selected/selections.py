"""Tracing a loop over a list of experts, in which each takes the tokens that a mask selects.

    for i, expert in enumerate(self.experts):
        tokens, slots = torch.where(choices == i)
        out[tokens] += expert(x[tokens]) * gates[tokens, slots, None]

Such a *selection* is traced as if it had `ROWS` rows, a prime that no real size has. Python may ask whether there are
any, which is a branch like any other, and learns nothing more of their number. collapse.py then makes operators
of the work on those rows. If any of that fails, the model is traced again without selections in that function.
"""

import builtins
import contextlib
import dis
import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from autopar import _torch, ops
from autopar.frontend import surface
from autopar.frontend.callers import FrameKey, FrameKeys, running
from autopar.frontend.hints import Retrace, TraceHints
from autopar.ir.graph import leaves

log = logging.getLogger("autopar")

ROWS = 2**25 + 35
"""Too many for `Values` to compute their positions, and few enough for a fake to have their square."""
MAX_SELECTIONS = 1024
"""Each is traced and planned on its own. With more, the loop is better off in plain PyTorch."""

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList)
_TELL_MORE = frozenset(
    "stride storage_offset nbytes is_same_size tolist numpy __array__ __repr__ __format__ register_hook grad_fn".split()
)
_CUTS = {"unbind": 1, "split": 2, "chunk": 2, "tensor_split": 2}
"""The position of each one's `dim`."""


class Unproved(Exception):
    """The work on a selection's rows cannot become an operator that splits."""


class _Selection(NamedTuple):
    positions: Tensor
    shape: torch.Size
    """Of its mask."""
    has_any: Tensor
    has_grad: bool
    """The grad mode in which it was made."""


class Selections:
    """Those of one trace."""

    def __init__(self, hints: TraceHints, frame_keys: FrameKeys) -> None:
        self._hints, self._frame_keys = hints, frame_keys
        self.loops: set[FrameKey] = set()
        """The calls that have made selections."""
        self._made: dict[fx.Node, _Selection] = {}
        self._failure: str | None = None
        self._is_squeezed = False
        """Whether a single row would have lost its dim."""
        self._shares: dict[Hashable, list[float]] = defaultdict(list)

    def make(self, mask: Tensor, guess: Callable[[Tensor], Tensor | None]) -> Tensor | None:
        """`mask.nonzero()`, if that is asked for in a loop over experts. `guess` gives a tensor's likely values."""
        frames = running()
        if (loop := _loop_over_experts(frames)) is None or loop.f_code in self._hints.unselectable or not mask.ndim:
            return None
        self.loops.add(call := self._frame_keys[loop])
        if is_selected(mask) or len(self._made) >= MAX_SELECTIONS:
            self.give_up("it selects from a selection, or too often")
        shares, value = self._shares[call, frames[0].f_lasti], guess(mask)
        with _torch.outside_trace():
            shares.append(0.5 if value is None else value.float().mean().nan_to_num().item())
        positions = torch.nonzero_static(mask, size=ROWS)
        self._made[node := _torch.node_of(positions)] = _Selection(
            positions, mask.shape, mask.any(), torch.is_grad_enabled()
        )
        node.meta["shares"] = shares
        return positions

    def are_in(self, item: Any) -> bool:
        """Whether there is a tensor of selected rows among these arguments."""
        return bool(self._made) and any(map(is_selected, leaves(item)))

    def see(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A torch function's result, or NotImplemented if it must be traced."""
        if func is torch.ops.prim.device.default or not self.are_in((args, kwargs)):
            return NotImplemented
        name, x = surface.name_of(func), next(filter(is_selected, leaves((args, kwargs))))
        if _torch.function_class(x.grad_fn) or torch.is_grad_enabled() != self._selection_of(x).has_grad:
            self.give_up("selected rows pass a custom backward, which could read their number")
        if name in _TELL_MORE or (name in _CUTS and is_rows(x.size(_argument(args, kwargs, _CUTS[name], 0)))):
            self.give_up(f"it uses `{name}` of selected rows")
        if name in ("squeeze", "squeeze_"):
            dim = _argument(args, kwargs, 1, None)
            self._is_squeezed |= not isinstance(dim, int) or x.size(dim) == ROWS
        if name in ("dim", "ndim", "ndimension") and self._is_squeezed:
            self.give_up("it may ask whether there is a single row")
        if name in ("shape", "size", "numel", "nelement", "__len__"):
            return self._size(name, x, _argument(args, kwargs, 1, None))
        return self._dropout(*args, **kwargs) if func is F.dropout else NotImplemented

    @contextlib.contextmanager
    def tentatively(self) -> Iterator[None]:
        """Around a trace. An error may be the selections' fault, so it does not count."""
        try:
            yield
        except Exception as error:
            if not self.loops:
                raise
            self._failure = self._failure or str(error)
        finally:
            if self._failure is not None:  # also if C code has swallowed the first `Retrace`
                log.debug("a loop's selections cannot be split: %s", self._failure)
                self._hints.unselectable |= {loop.code for loop in self.loops}
                raise Retrace

    def give_up(self, reason: str) -> NoReturn:
        self._failure = reason
        raise Retrace

    def _selection_of(self, x: Tensor) -> _Selection:
        stack, seen = [_torch.node_of(x)], set()
        while stack:
            if (node := stack.pop()) in self._made:
                return self._made[node]
            if node not in seen and any(map(is_selected, leaves(node.meta.get("val")))):
                seen.add(node)
                stack += node.all_input_nodes
        return self.give_up("it has lost track of selected rows")

    def _size(self, name: str, x: Tensor, dim: int | None) -> Any:
        count = _Count(self._selection_of(x).has_any, self.give_up)
        shape = _Shape(count if is_rows(size) else size for size in x.shape)
        if name in ("shape", "size"):
            return shape if dim is None else shape[dim]
        if name != "__len__":
            return count
        if shape[0] is not count:
            return shape[0]
        return int(bool(count)) if _only_tests_length(running()[0]) else self.give_up("it reads the number of rows")

    def _dropout(self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        """Each token draws, selected or not, so that its numbers do not depend on its place among the selected."""
        if not (training and 0 < p < 1) or input.size(0) != ROWS:
            return NotImplemented
        positions, shape, *_ = self._selection_of(input)
        is_kept = ops.uniform(None, [*shape, *input.shape[1:]]) >= p
        result = input * is_kept[positions.unbind(1)] * (1 / (1 - p))
        return input.copy_(result) if inplace else result


class _Count:
    """Stands for a size that is a multiple of a selection's rows. All that it tells is whether it is 0."""

    def __init__(self, has_any: Tensor, give_up: Callable[[str], NoReturn]) -> None:
        self._has_any, self._give_up = has_any, give_up

    def _refuse(self, *_: Any) -> NoReturn:
        self._give_up("it reads the number of rows")

    def _is_above(self, other: object, wanted: int) -> bool:
        return bool(self) if type(other) is int and other == wanted else self._refuse()

    def __bool__(self) -> bool:
        return bool(self._has_any)

    def __gt__(self, other: object) -> bool:
        return self._is_above(other, 0)

    def __ge__(self, other: object) -> bool:
        return self._is_above(other, 1)

    def __le__(self, other: object) -> bool:
        return not self._is_above(other, 0)

    def __lt__(self, other: object) -> bool:
        return not self._is_above(other, 1)

    __eq__, __ne__ = __le__, __gt__
    __index__ = __int__ = __float__ = __hash__ = __repr__ = __format__ = __getattr__ = __reduce_ex__ = _refuse
    __class__ = property(_refuse)  # type: ignore[assignment]  # `isinstance` asks for it


class _Shape(tuple[Any, ...]):
    """Stands for a `torch.Size` that has a `_Count`."""

    def numel(self) -> Any:
        return next(size for size in self if type(size) is _Count)


def is_rows(size: Any) -> bool:
    """Whether a size is a multiple of a selection's rows."""
    return type(size) is int and size != 0 and size % ROWS == 0


def is_selected(x: Any) -> bool:
    """Whether it is a tensor of selected rows."""
    return isinstance(x, Tensor) and any(map(is_rows, x.shape))


def _argument(args: Any, kwargs: dict[str, Any], position: int, default: Any) -> Any:
    """A call's `dim`."""
    return args[position] if len(args) > position else kwargs.get("dim", default)


def _loop_over_experts(frames: Sequence[FrameType]) -> FrameType | None:
    """The innermost method of a module that is in a loop, if that module has a list of layers or a stack of weights."""
    first = None
    for frame in frames:
        code = frame.f_code
        if not isinstance(owner := frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None, nn.Module):
            continue
        if first is not None and owner is not first:
            break
        first = owner
        jumps = (x for x in dis.get_instructions(code) if "BACKWARD" in x.opname)
        if any(x.argval <= frame.f_lasti <= x.offset for x in jumps) and _has_experts(owner):
            return frame
    return None


def _has_experts(module: nn.Module) -> bool:
    has_list = any(isinstance(x, _LISTS) for x in (module, *module.children()))
    return has_list or any(x.ndim == 3 for x in module.parameters(recurse=False))


def _only_tests_length(frame: FrameType) -> bool:
    """Whether the frame is calling `len`, and then only compares the result with 0 or branches on it."""
    code = list(dis.get_instructions(frame.f_code))
    call = [x for x in code if x.offset <= frame.f_lasti][-1].positions
    if call is None or call.col_offset is None or frame.f_globals.get("len", len) is not builtins.len:
        return False
    name = dis.Positions(call.lineno, call.lineno, call.col_offset, call.col_offset + len("len"))
    if not any(x.opname == "LOAD_GLOBAL" and x.argval == "len" and x.positions == name for x in code):
        return False
    later = (x for x in code if x.offset > frame.f_lasti and x.opname != "EXTENDED_ARG")
    first, second = [x for x in later if (x.opname, x.positions) != ("CALL", call)][:2]
    if first.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return first.argval == 0 and second.opname == "COMPARE_OP"
    return first.opname in ("TO_BOOL", "UNARY_NOT") or first.opname.startswith("POP_JUMP")
