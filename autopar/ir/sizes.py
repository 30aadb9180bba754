"""Sizes that depend on the lengths of a call's inputs, so that one graph and one program serve many lengths.

They are PyTorch's `SymInt`s. Code that compares one gets the answer for the lengths that were traced, and leaves a
*guard*, which other lengths must meet. So nothing can go wrong by taking a size for a plain number. But it narrows the
lengths that are served, and where either answer would do, code asks `surely` or takes the `hint`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import sympy
import torch

from autopar import _torch

surely = _torch.is_statically_true

_SERIALS = itertools.count()


class _Interned:
    """One object for each expression, which unlike a plain `SymInt` can be hashed."""

    text: str

    def __repr__(self) -> str:
        return self.text


class _Int(_Interned, torch.SymInt):
    __hash__ = object.__hash__


class _Float(_Interned, torch.SymFloat):
    __hash__ = object.__hash__


class Symbols:
    """The unknowns of one trace, and all that has been assumed about them."""

    def __init__(self) -> None:
        self._environment = _torch.SizeEnvironment(self)
        self._names: dict[sympy.Symbol, sympy.Symbol] = {}
        self._interned: dict[sympy.Expr, Any] = {}
        self._checks: list[Callable[[Lengths], bool]] = []
        self.hints = Lengths(self, {})
        """The lengths that are traced."""
        self.expressions: dict[str, sympy.Expr] = {}

    def fake_mode(self) -> _torch.FakeTensorMode:
        """A mode whose fake tensors, and the traces of them, may have these symbols in their sizes."""
        return _torch.fake_mode(self._environment)

    def new(self, hint: int) -> int:
        """An unknown of at least 2. Its name is unique, as caches that outlive a trace are keyed on text."""
        symbol = self._environment.new(hint)
        self._names[symbol], self.hints.unknowns[symbol] = sympy.Symbol(f"n{next(_SERIALS)}"), sympy.Integer(hint)
        return self.size(symbol)  # type: ignore[no-any-return]

    def size(self, expression: sympy.Expr, like: Any = None) -> Any:
        if not expression.free_symbols:
            return int(expression) if expression.is_integer else float(expression)
        if expression not in self._interned:
            like = like if like is not None else self._environment.size(expression, self.hints.of(expression))
            size = self._interned[expression] = (_Int if isinstance(like, torch.SymInt) else _Float)(like.node)
            size.text = str(expression.xreplace(self._names))
            self.expressions[size.text] = expression
        return self._interned[expression]

    def require(self, check: Callable[["Lengths"], bool]) -> None:
        """Add a guard that cannot be written as a formula."""
        self._checks.append(check)

    @functools.cached_property
    def width(self) -> int:
        """The symbol for how many indices one turn of a chunk loop takes."""
        return self.new(61)

    def admits(self, lengths: "Lengths") -> bool:
        """Whether the guards hold. One that says that `width` differs from a size is ignored: it only saves a copy."""
        values = lengths.unknowns
        guards = (guard.xreplace(values) for guard in self._environment.guards)
        holding = (guard is sympy.true or isinstance(guard, sympy.Ne) for guard in guards)
        return min(values.values()) >= 2 and all(holding) and all(check(lengths) for check in self._checks)

    def lengths(self, values: Iterable[tuple[Any, int]]) -> "Lengths":
        """`values` pairs what `new` returned with a number."""
        return Lengths(self, {self.expressions[size.text]: sympy.Integer(value) for size, value in values})


class Lengths(dict[str, Any]):
    """Values for the unknowns. Emitted code looks each size up by its text."""

    def __init__(self, symbols: Symbols, unknowns: dict[sympy.Symbol, sympy.Integer]) -> None:
        self.symbols, self.unknowns = symbols, unknowns
        self._in_turns: dict[int, Lengths] = {}

    def __bool__(self) -> bool:
        return True

    def __missing__(self, text: str) -> Any:
        return self.setdefault(text, self.of(self.symbols.expressions[text]))

    def __call__(self, item: Any) -> Any:
        """The value of a size. Anything else stays as it is."""
        if isinstance(item, _Interned):
            return self[item.text]
        return self.of(item.node.expr) if is_symbolic(item) else item

    def of(self, expression: sympy.Expr) -> Any:
        value = expression.xreplace(self.unknowns)
        return int(value) if expression.is_integer else float(value)

    def in_turn(self, width: int) -> "Lengths":
        if width not in self._in_turns:
            extra = self.symbols.lengths([(self.symbols.width, width)])
            self._in_turns[width] = Lengths(self.symbols, self.unknowns | extra.unknowns)
        return self._in_turns[width]


def symbols_of(*sizes: Any) -> Symbols | None:
    """The symbols that these sizes are made of. None if they are numbers."""
    return next((_torch.environment_of(size.node.shape_env).owner for size in sizes if is_symbolic(size)), None)


def fake_mode(symbols: Symbols | None) -> _torch.FakeTensorMode:
    return symbols.fake_mode() if symbols else _torch.fake_mode()


def is_symbolic(item: object) -> bool:
    return isinstance(item, torch.SymInt | torch.SymFloat)


def settled(item: Any) -> Any:
    """A size as a plain number if it is one, and otherwise hashable. Anything else stays as it is."""
    if type(item) is int or type(item) not in (torch.SymInt, torch.SymFloat):
        return item
    return _torch.environment_of(item.node.shape_env).owner.size(item.node.expr, item)


def hint(size: Any) -> Any:
    """Its value for the lengths that are traced."""
    return size.node.hint if is_symbolic(size) else size


def is_same(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two shapes are equal at every length."""
    return len(first) == len(second) and all(a is b or surely(a == b) for a, b in zip(first, second, strict=True))


def divides(divisor: int, size: int) -> bool:
    """At every length."""
    if is_symbolic(divisor) or is_symbolic(size):
        return surely(gcd(divisor, size) == divisor)
    return size % divisor == 0


def gcd(*sizes: int) -> int:
    """Of symbolic sizes, the greatest polynomial that divides them all."""
    return _combined(sympy.gcd, sizes) if any(map(is_symbolic, sizes)) else math.gcd(*sizes)


def lcm(*sizes: int) -> int:
    return _combined(sympy.lcm, sizes) if any(map(is_symbolic, sizes)) else math.lcm(*sizes)


def factors(size: Any) -> list[int]:
    """The irreducible ones that are symbolic, each as often as it occurs."""
    pairs = sympy.factor_list(size.node.expr)[1] if is_symbolic(size) else ()
    return [
        _torch.environment_of(size.node.shape_env).owner.size(factor) for factor, power in pairs for _ in range(power)
    ]


def _combined(combine: Any, sizes: Sequence[Any]) -> int:
    expressions = (size.node.expr if is_symbolic(size) else sympy.Integer(size) for size in sizes)
    symbols = symbols_of(*sizes)
    assert symbols is not None
    return symbols.size(functools.reduce(combine, expressions))  # type: ignore[no-any-return]
