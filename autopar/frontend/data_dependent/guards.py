"""Where Python takes numbers from tensors: `if x.any()`, `n.item()`, `sizes.tolist()`, or the count behind `x[mask]`.

The tracer goes on with the value that it knows or guesses, or with a symbol, and leaves a guard in the graph. When the
program gets there it reads the true value, and stops if the trace does not hold for it.
"""

import functools
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor, nn

from autopar import _torch
from autopar.frontend.callers import FrameKey, FrameKeys, Function, callers, is_in_a_while, may_catch, running
from autopar.frontend.data_dependent.selected.selections import Selections
from autopar.frontend.data_dependent.values import Source, Values, size_hints
from autopar.frontend.hints import Answer, CallHints, GiveUp, Key, Reason, Retrace, Site
from autopar.frontend.lowerings import ranges
from autopar.frontend.origin import is_script, line_of, users_frame
from autopar.ir.sizes import Lengths, Symbols, is_symbolic, settled
from autopar.ops import host

aten = torch.ops.aten

MAX_TURNS = 2
"""A function whose loop reads more numbers than this runs plain."""
MAX_GUESSES, MAX_INDIRECT_GUESSES = 128, 1024
"""So does one whose loop guesses one branch more often: its own, or one in a function that it calls."""
MAX_WHILE_TURNS = 16
"""And one whose `while` loop guesses in so many turns, as the other side may be the one that ends it."""
MAX_GUESSING_FUNCTIONS = 4
"""If more functions than this take sizes from activations, the whole call runs uncompiled where it may."""


class Unreadable(RuntimeError):
    """The model needs a value that cannot even be guessed."""


@dataclass(frozen=True)
class Guard:
    key: Key
    callers: tuple[Function, ...]
    expected: tuple[Any, ...]
    """For each number: itself, a size that it must equal, the symbol that it gives a value to, or None for any."""
    form: Any = None
    call: Any = None
    """If the numbers come from a plain function, its `Invocation`."""
    is_drawn: bool = False
    """Whether it is a branch on a scalar that the host draws."""
    skip: tuple[bool, frozenset[int]] | None = None
    """If it only reports whether a layer runs: the answer for which it does, and the layer's parameters."""

    @property
    def is_branch(self) -> bool:
        return self.call is None and all(isinstance(x, bool) for x in self.expected)

    @property
    def is_loop(self) -> bool:
        """Then it has nothing to check."""
        return self.call is not None and self.call.reason is Reason.LOOP

    @property
    def has_symbols(self) -> bool:
        return any(isinstance(x, sympy.Symbol) for x in self.expected)

    @property
    def floats(self) -> list[sympy.Symbol]:
        return [x for x in self.expected if isinstance(x, sympy.Symbol) and not x.is_integer]

    def takes(self, answer: Answer, lengths: Lengths | None) -> bool:
        """Whether the constants are as expected. If so, `lengths` learns the symbols' values."""
        if (self.form and not self.form.covers(answer.form)) or self.misses(answer, lengths):
            return False
        if lengths:
            pairs = zip(self.expected, answer.numbers, strict=True)
            lengths.learn({symbol: x for symbol, x in pairs if isinstance(symbol, sympy.Symbol)})
        return True

    def misses(self, answer: Answer, lengths: Lengths | None) -> list[int]:
        """The positions of the numbers that are not as expected."""

        def fits(expected: Any, x: Any) -> bool:
            if isinstance(expected, sympy.Symbol):
                return math.isfinite(x) and bool(expected.is_integer) == isinstance(x, int)
            return expected is None or repr(lengths(expected) if lengths else expected) == repr(x)

        if len(self.expected) != len(answer.numbers):
            return list(range(max(len(self.expected), len(answer.numbers))))
        return [i for i, pair in enumerate(zip(self.expected, answer.numbers, strict=True)) if not fits(*pair)]


class Guards:
    """Those of one trace."""

    def __init__(self, model: nn.Module, call_hints: CallHints, symbols: Symbols | None) -> None:
        self.found: list[Guard] = []
        self.answers: dict[Key, Answer] = {}
        self.guessed: Key | None = None
        """The latest branch, if its side is a guess."""
        self.has_guessed = False
        self.reads = 0
        """How often the trace has gone by a tensor's values, with a guard or without."""
        self.values: Values
        self.is_open = True
        """False once the forward pass is over."""
        self.call_hints, self.hints, self.symbols, self._model = call_hints, call_hints.learned, symbols, model
        self.frame_keys = FrameKeys()
        self.selections = Selections(self.hints, self.frame_keys)
        self.lookups: set[str] = set()
        """The lines at which the script looks indices up."""
        self._passes: Counter[tuple[Site, tuple[Site, ...]]] = Counter()
        self._turns: Counter[tuple[FrameKey, int]] = Counter()
        self._guesses: Counter[tuple[FrameKey, int, Site]] = Counter()
        self._guessed_turns = defaultdict[tuple[FrameKey, int, Site], set[object]](set)
        self._is_astray = False
        self._guessing: set[object] = set()
        self._memo: dict[Hashable, tuple[Any, Tensor]] = {}

    def decompositions(self) -> dict[Any, Callable[..., Any]]:
        return {
            **{op: functools.partial(self._see_lookup, op) for op in ranges.LOOKUPS},
            aten._local_scalar_dense.default: lambda x: self.numbers(x)[0],
            aten.equal.default: lambda x, y: x.shape == y.shape and self.numbers((x == y).all())[0],
            aten.allclose.default: lambda *args, **kwargs: self.numbers(torch.isclose(*args, **kwargs).all())[0],
            aten.nonzero.default: lambda x: self._nonzero(x).clone(),
            aten.masked_select.default: self._masked_select,
            aten.index.Tensor: self._index,
            aten.index_put_.default: self._index_put,
            aten.index_put.default: self._index_put,
            aten.repeat_interleave.Tensor: self._repeat_interleave,
            aten._linalg_check_errors.default: self._see_check,
            aten.multinomial.default: functools.partial(self._see_error, "RuntimeError"),
        }

    def to_list(self, x: Tensor) -> Any:
        shape = [int(size) for size in x.shape]  # first, as it changes how `_once` knows the tensor
        return np.array(self.numbers(x), dtype=object).reshape(shape).tolist()

    def numbers(self, x: Tensor) -> list[Any]:
        """The elements of `x`, flat."""
        self.reads += 1
        known = x.constant if isinstance(x, _torch.FakeTensor) else x
        if known is not None and (known is x or self.values.source(x) is Source.CONSTANTS):
            return _listed(known)
        return list(self._once(x, self._read))

    def key(self, frames: Sequence[FrameType], name: str = "") -> Key:
        site = (name, 0) if name else site_of(frames)
        calls = tuple((frame.f_code, frame.f_lasti) for frame in frames)
        self._passes[site, calls] += 1
        return site, self._passes[site, calls] - 1, calls

    def told(self, key: Key) -> Answer | None:
        """What this very call has answered there. Behind a guard that it has not come to, the trace is on its own."""
        self._is_astray |= key not in self.call_hints.answers
        return None if self._is_astray else self.call_hints.answers[key]

    def callers(self, frames: list[FrameType]) -> tuple[Function, ...]:
        return tuple(function for function, _ in callers(frames, self._model))

    def add(self, guard: Guard, answer: Answer) -> Tensor:
        """Returns its handle."""
        self.found.append(guard)
        self.answers[guard.key] = answer
        with _torch.without_dispatch_modes():
            return torch.tensor(len(self.found) - 1, device="cpu")

    def unknown(self, value: Any, bound: Any = None, is_size: bool = True) -> tuple[Any, Any]:
        """What a guard expects and what the model gets: a new symbol, unless the value cannot be one."""
        is_size = is_size and isinstance(value, int)
        if self.hints.bans_symbols or not math.isfinite(value) or (is_size and value < 2):
            return value, value
        if self.symbols is None:
            self.hints.has_symbols = True
            raise Retrace
        return self.symbols.new_late(value, value * 5 // 4 if bound is None else settled(bound), is_size)

    def _once(self, x: Tensor, work: Callable[[Tensor], Any]) -> Any:
        """Backward, and a second use of a mask, get the first answer."""
        self.reads += 1
        layout = tuple(map(settled, (*x.shape, *x.stride(), x.storage_offset())))
        storage = _torch.storage_id(x)
        key = (work, storage, _torch.version(x), self.values.writes_to(storage), x.dtype, repr(layout))
        if key not in self._memo:
            self._memo[key] = work(x), x
        return self._memo[key][0]

    def _read(self, x: Tensor, bound: Any = None) -> Sequence[Any]:
        """With a `bound`, `x` is a count."""
        source, value = self.values.source(x), self.values.of(x)
        if source is Source.CONSTANTS and value is not None:
            return _listed(value)
        if not self.is_open or x.is_complex():
            raise Unreadable
        frames, is_branch = running(), x.dtype == torch.bool
        key = self.key(frames)
        if is_branch:
            self._see_branch(x)
        else:
            self._see_number(frames, bound is not None)
            if source is Source.GUESSES and not x.is_floating_point():
                self._see_guessed_size(key[0])
        numbers = self._best_guess(key, x, value, source, bound)
        if self.guessed:
            self.see_guess(frames, key[0])
        if (before := self.hints.latest.get(key)) and before.numbers != numbers and not is_branch:
            self.hints.varying.add(key[0])
        is_open = not is_branch and (bound is not None or x.is_floating_point() or key[0] in self.hints.varying)
        pairs = [self.unknown(number, bound) if is_open else (number, number) for number in numbers]
        guard = Guard(key, self.callers(frames), tuple(expected for expected, _ in pairs))
        guard = replace(guard, is_drawn=is_branch and self.values.is_drawn(x))
        host.guard(self.add(guard, Answer(numbers)), x.detach())
        return [number for _, number in pairs]

    def _best_guess(self, key: Key, x: Tensor, value: Tensor | None, source: Source, bound: Any) -> tuple[Any, ...]:
        size, is_branch = math.prod(size_hints(x.shape)), x.dtype == torch.bool
        self.guessed = None
        if (told := self.told(key)) and len(told.numbers) == size:
            self.has_guessed = False  # the call has come this far
            return told.numbers
        if source is Source.GUESSES or value is None:
            self.guessed, self.has_guessed = key if is_branch and size == 1 else None, True
            known = (*self.hints.latest.items(), *self.call_hints.answers.items())
            is_by_expert = any(loop.code is key[0][0] for loop in self.selections.loops)  # few are idle
            earlier = [y for at, y in known if at == key or (at[0] == key[0] and not is_by_expert)]
            if is_branch and earlier and len(earlier[-1].numbers) == size:
                return self.hints.latest.get(key, earlier[-1]).numbers
            if bound is not None and (value is None or _listed(value)[0] < 2):
                return size_hints([bound])
            if value is None and not is_branch:
                raise Unreadable
        return (False,) * size if value is None else tuple(_listed(value))

    def _see_branch(self, x: Tensor) -> None:
        """A scalar that is drawn to decide a branch is drawn by the host, as the plain model does."""
        if sites := {node.meta["site"] for node in self.values.draws_behind(x) if "site" in node.meta}:
            self.hints.draws |= sites
            raise Retrace

    def see_guess(self, frames: list[FrameType], site: Site) -> None:
        """A loop that ends on a value, as rejection sampling does, may never end on guesses."""
        for depth, frame in enumerate(frames):
            self._guesses[turn := (self.frame_keys[frame], frame.f_lasti, site)] += 1
            (turns := self._guessed_turns[turn]).add(self.frame_keys[frames[depth - 1]] if depth else len(turns))
            is_endless = len(turns) == MAX_WHILE_TURNS and is_in_a_while(frame)
            if is_endless or self._guesses[turn] > (MAX_INDIRECT_GUESSES if depth else MAX_GUESSES):
                is_new = self.hints.run_plain(self.callers(frames[depth:]), Reason.VALUES)
                raise Retrace if is_new else Unreadable

    def _see_number(self, frames: list[FrameType], is_count: bool) -> None:
        """Some functions are better off outside the graph."""
        if not frames:
            return
        call = self.frame_keys[frames[0]]
        if call in self.selections.loops and not is_count:  # such as the next busy expert's index
            return
        self._turns[turn := (call, frames[0].f_lasti)] += 1
        if self._turns[turn] > MAX_TURNS and self.hints.run_plain(self.callers(frames), Reason.VALUES):
            raise Retrace
        function, frame = next(callers(frames, self._model))
        if frame and not is_count and not function.is_forward:
            tensors = [x for x in frame.f_locals.values() if isinstance(x, Tensor) and x.is_floating_point()]
            is_light = not any(x.requires_grad or self.values.source(x) is Source.GUESSES for x in tensors)
            if is_light and self.hints.run_plain([function], Reason.BOOKKEEPING):
                raise Retrace

    def _see_guessed_size(self, site: Site) -> None:
        """Each is a symbol or costs traces. A detector has dozens, with little work between them."""
        self._guessing.add(site[0])
        if len(self._guessing) > MAX_GUESSING_FUNCTIONS and self.call_hints.may_give_up:
            raise GiveUp(f"more than {MAX_GUESSING_FUNCTIONS} of its functions take sizes from activations")

    def _see_check(self, *_: Any, **__: Any) -> Any:
        """A program would raise the operator's error where the model's `except` is not."""
        frames = running()
        for index in (index for index, frame in enumerate(frames) if may_catch(frame)):
            if self.hints.run_plain(self.callers(frames[index:]), Reason.VALUES):
                raise Retrace
        return NotImplemented

    def _see_error(self, kind: str, /, *_: Any, **__: Any) -> Any:
        """The same for a common operator, if the script's own `except` names the kind of its error."""
        frames = running()
        for index, frame in enumerate(frames):
            is_meant = kind in frame.f_code.co_names and is_script(frame.f_code.co_filename)
            if is_meant and may_catch(frame) and self.hints.run_plain(self.callers(frames[index:]), Reason.VALUES):
                raise Retrace
        return NotImplemented

    def _see_lookup(self, op: Any, *args: Any, **_: Any) -> Any:
        if self.is_open and (frame := users_frame()) and is_script(frame.f_code.co_filename):
            self.lookups.add(line := line_of(frame))
            if line in self.hints.unread and not self.selections.are_in(args):
                ranges.check_lookup(op, *args)
        return self._see_error("IndexError")

    def _nonzero(self, x: Tensor) -> Tensor:
        return self._once(x, self._find_nonzero)  # type: ignore[no-any-return]

    def _find_nonzero(self, x: Tensor) -> Tensor:
        mask = x.detach() if x.dtype == torch.bool else x.detach() != 0
        is_constant = self.values.source(mask) is Source.CONSTANTS
        if not is_constant and (positions := self.selections.make(mask, self.values.of)) is not None:
            return positions
        return torch.nonzero_static(mask, size=self._read(mask.sum(), mask.numel())[0])

    def _masked_select(self, x: Tensor, mask: Tensor) -> Any:
        x, mask = torch.broadcast_tensors(x, mask)
        return self._index(x, [mask]) if x.ndim else NotImplemented

    def _index(self, x: Tensor, indices: Sequence[Tensor | None]) -> Any:
        if not any(map(_is_mask, indices)):
            return self._see_lookup(aten.index.Tensor, x, indices)
        self._see_error("IndexError")
        return aten.index(x, self._without_masks(x, indices))

    def _index_put(self, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
        """With symbols, or for the values' gradient, the count is needed. It is read now, as backward cannot."""
        if values.requires_grad or any(map(is_symbolic, values.shape)):
            for mask in filter(_is_mask, indices):
                self._nonzero(mask)  # type: ignore[arg-type]
        return NotImplemented

    def _without_masks(self, x: Tensor, indices: Sequence[Any]) -> list[Tensor | None]:
        found: list[Tensor | None] = []
        for index in indices:
            if _is_mask(index) and index.shape != x.shape[len(found) : len(found) + index.ndim]:
                raise IndexError(f"a mask of shape {list(index.shape)} does not fit a tensor of {list(x.shape)}")
            found += self._nonzero(index).unbind(1) if _is_mask(index) else [index]
        return found

    def _repeat_interleave(self, repeats: Tensor, output_size: int | None = None) -> Any:
        if output_size is not None:
            return NotImplemented
        if self.values.source(repeats) is Source.GUESSES:
            self.hints.varying.add(site_of(running()))
        return aten.repeat_interleave.Tensor(repeats, output_size=self.numbers(repeats.sum())[0])


def site_of(frames: Sequence[FrameType]) -> Site:
    frame = frames[0] if frames else sys._getframe()
    return frame.f_code, frame.f_lasti


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _listed(x: Tensor) -> list[Any]:
    with _torch.outside_trace():
        return x.flatten().tolist()
