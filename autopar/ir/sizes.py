"""Sizes that depend on the shapes of a call's inputs or on values, so that one graph and one program serve many calls.

They are PyTorch's `SymInt`s. Code that compares one gets the answer for the lengths that were traced, and leaves a
*guard*, which other lengths must meet. So nothing can go wrong by taking a size for a plain number. But it narrows the
lengths that are served, and where either answer would do, code asks `surely` or takes the `hint`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch

from autopar import _torch
from autopar.ir.arithmetic import evaluated, holds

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
        self._sizes: set[sympy.Symbol] = set()
        self.hints = Lengths(self, {})
        """The lengths that are traced."""
        self.expressions: dict[str, sympy.Expr] = {}
        self.late: dict[sympy.Symbol, Any] = {}
        """Those that get their values while the program runs, each with the value that a plan reserves room for."""
        self._optional: set[sympy.Symbol] = set()

    def fake_mode(self) -> _torch.FakeTensorMode:
        """A mode whose fake tensors, and the traces of them, may have these symbols in their sizes."""
        return _torch.fake_mode(self._environment)

    def new(self, hint: float, is_size: bool = True) -> int:
        """An unknown, which if it `is_size` is at least 2. Its name is unique, as caches are keyed on text."""
        symbol = self._environment.new(hint, is_size)
        self._names[symbol], self.hints.unknowns[symbol] = sympy.Symbol(f"n{next(_SERIALS)}"), sympy.Number(hint)
        self._sizes |= {symbol} if is_size else set()
        return self.size(symbol, self._environment.symbols[symbol])  # type: ignore[no-any-return]

    def new_late(self, hint: float, bound: Any, is_size: bool) -> tuple[sympy.Symbol, Any]:
        """From inside a trace: an unknown that is read from a tensor, and the number that stands for it there."""
        symbol = self.symbol(self.new(hint, is_size))
        self.late[symbol] = bound
        _torch.follow(number := self._environment.symbols[symbol])
        return symbol, number

    def new_optional(self, hint: int) -> int:
        """An unknown that only some of the trace's programs have. Its guards do not concern the others."""
        self._optional.add(self.symbol(size := self.new(hint)))
        return size

    def new_rows(self, batch: Any, ranks: int) -> sympy.Symbol:
        """The unknown for one rank's rows. It may be 1, as the model's own code never sees it."""
        self._sizes.remove(symbol := self.symbol(self.new(max(2, -(-hint(batch) // ranks)))))
        return symbol

    def symbol(self, size: Any) -> sympy.Symbol:
        """Of what `new` returned."""
        return self.expressions[size.text]

    def simplify(self) -> None:
        """After a trace: sizes that it has found to be equal become the same expression."""
        self._environment.solve(self.late)

    def is_pinned(self, symbol: sympy.Symbol) -> bool:
        """Whether the guards leave it only the value that was traced."""
        equations = (guard for guard in self._environment.guards if isinstance(guard, sympy.Eq))
        return any(symbol in (guard.lhs, guard.rhs) and guard.free_symbols == {symbol} for guard in equations)

    def divisor(self, size: Any) -> int:
        """The greatest number that the guards require what `new` returned to be a multiple of."""
        symbol, guards = self.symbol(size), self._environment.guards
        remainders = (g.lhs for g in guards if isinstance(g, sympy.Eq) and g.rhs == 0 and "Mod" in type(g.lhs).__name__)
        ratios = (sympy.simplify(x.args[1] * symbol / x.args[0]) for x in remainders if x.free_symbols == {symbol})
        return math.lcm(*(int(ratio.p) for ratio in ratios if ratio.is_Rational))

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

    def admits(self, lengths: "Lengths", is_final: bool = True) -> bool:
        """Whether the guards hold, other than those on late or optional unknowns that have no values yet.

        One that says that `width` differs from a size is ignored: it only saves a copy.
        """
        values = lengths.unknowns
        unread = (self.late.keys() | self._optional) - values.keys()
        guards = (g for g in self._environment.guards if unread.isdisjoint(g.free_symbols))
        return (
            all(values[symbol] >= 2 for symbol in self._sizes & values.keys())
            and all(holds(guard, values) for guard in guards)
            and all(check(lengths) for check in self._checks if is_final)
        )

    def lengths(self, values: Iterable[tuple[Any, int]]) -> "Lengths":
        """`values` pairs what `new` returned with a number."""
        return Lengths(self, {self.symbol(size): sympy.Integer(value) for size, value in values})

    def reserving(self, lengths: "Lengths") -> "Lengths":
        """With each late unknown at its bound. A prime keeps the solver from splits that would work only by luck."""
        for symbol, bound in self.late.items():
            most, traced = lengths(bound), self.hints.unknowns[symbol]
            choices = [sympy.nextprime(most - 1), most] if symbol in self._sizes else []
            options = [lengths.given({symbol: value}) for value in (*choices, traced)]
            lengths = next((option for option in options if self.admits(option, is_final=False)), options[-1])
        return lengths


class Lengths(dict[str, Any]):
    """Values for the unknowns. Emitted code looks each size up by its text."""

    def __init__(self, symbols: Symbols, unknowns: dict[sympy.Symbol, sympy.Integer]) -> None:
        self.symbols, self.unknowns = symbols, unknowns
        self.pool: tuple[sympy.Symbol, Sequence[Mapping[sympy.Symbol, Any]]] | None = None
        """If the ranks' lengths differ: the symbol for the batch, and each rank's unknowns with its own rows there."""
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
        pooled = self._pooled(expression)
        if (value := evaluated(pooled, self.unknowns)) is None:
            value = pooled.xreplace(self.unknowns)
        return int(value) if expression.is_integer else float(value)

    def given(self, values: Mapping[sympy.Symbol, float]) -> "Lengths":
        """A copy, with these values too."""
        copy = Lengths(self.symbols, self.unknowns | {symbol: sympy.Number(x) for symbol, x in values.items()})
        copy.pool = self.pool
        return copy

    def learn(self, values: Mapping[sympy.Symbol, float]) -> None:
        """Add late unknowns, for the rest of the program to look up."""
        self.unknowns, self._in_turns = self.given(values).unknowns, {}

    def in_turn(self, width: int) -> "Lengths":
        if width not in self._in_turns:
            self._in_turns[width] = self.given({self.symbols.symbol(self.symbols.width): width})
        return self._in_turns[width]

    def _pooled(self, expression: sympy.Expr) -> Any:
        """A count over the whole batch, such as its rows times the length, is the sum of the ranks' own."""
        if self.pool is None:
            return expression
        batch, ranks = self.pool
        counts = {count: count.xreplace({batch: 0}) for count in counts_in(expression) if batch in count.free_symbols}
        sums = {
            count: rest + sum(count.xreplace(own) - rest for own in ranks)
            for count, rest in counts.items()
            if len(count.free_symbols) > 1
        }
        return sympy.sympify(expression.xreplace(sums))


def counts_in(expression: sympy.Expr) -> list[sympy.Expr]:
    """Its largest parts that are integers."""
    return [expression] if expression.is_integer else [count for part in expression.args for count in counts_in(part)]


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
