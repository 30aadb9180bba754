"""Linear expressions that are cheap to build, and a model made of them."""

from collections.abc import Iterable, Sequence

from autopar.solver.highs import CONSTANT, Statement, optimize


class Linear:
    __slots__ = ("terms",)

    def __init__(self, terms: dict[int, float] | None = None) -> None:
        self.terms = terms or {}

    def __add__(self, other: "Linear") -> "Linear":
        terms = dict(self.terms)
        for variable, weight in other.terms.items():
            terms[variable] = terms.get(variable, 0.0) + weight
        return Linear(terms)

    def __sub__(self, other: "Linear") -> "Linear":
        terms = dict(self.terms)
        for variable, weight in other.terms.items():
            terms[variable] = terms.get(variable, 0.0) - weight
        return Linear(terms)

    def __mul__(self, scale: float) -> "Linear":
        return Linear({variable: weight * scale for variable, weight in self.terms.items()} if scale else {})

    def __bool__(self) -> bool:
        return any(self.terms.values())

    @property
    def is_constant(self) -> bool:
        for variable, weight in self.terms.items():  # noqa: SIM110 (a generator takes three times as long)
            if weight and variable != CONSTANT:
                return False
        return True

    def at(self, solution: Sequence[float]) -> float:
        return sum(weight * solution[variable] for variable, weight in self.terms.items())


ZERO, ONE = Linear(), Linear({CONSTANT: 1.0})


def total(parts: Iterable[Linear]) -> Linear:
    terms: dict[int, float] = {}
    for part in parts:
        for variable, weight in part.terms.items():
            terms[variable] = terms.get(variable, 0.0) + weight
    return Linear(terms)


def weighted(parts: Iterable[tuple[Linear, float]]) -> Linear:
    """The sum of these, each times its factor."""
    terms: dict[int, float] = {}
    for part, scale in parts:
        for variable, weight in part.terms.items() if scale else ():
            terms[variable] = terms.get(variable, 0.0) + weight * scale
    return Linear(terms)


class Model:
    """Variables are at least zero."""

    def __init__(self) -> None:
        self._statement = Statement()
        self._ones = {frozenset(ONE.terms.items())}

    def variable(self, binary: bool = False) -> Linear:
        self._statement.binary.append(binary)
        return Linear({len(self._statement.binary) - 1: 1.0})

    def one_of(self, count: int) -> list[Linear]:
        """Binary variables of which exactly one is 1."""
        if count == 1:
            return [ONE]
        self._statement.choices += range(len(self._statement.binary), len(self._statement.binary) + count)
        options = [self.variable(binary=True) for _ in range(count)]
        self.equal(total(options), ONE)
        self._ones.add(frozenset(total(options).terms.items()))
        return options

    def is_one(self, expression: Linear) -> bool:
        """Whether it is the constant 1, or the sum of the options of a `one_of`."""
        return frozenset(expression.terms.items()) in self._ones

    def at_most(self, left: Linear, right: Linear) -> None:
        if not (row := left - right).is_constant:
            self._statement.rows.append((row.terms, False))

    def equal(self, left: Linear, right: Linear) -> None:
        if not (row := left - right).is_constant:
            self._statement.rows.append((row.terms, True))

    def begin_coupling(self) -> None:
        """The rows that follow tie the whole step together."""
        self._statement.coupling = len(self._statement.rows)

    def largest(self, parts: Iterable[Linear]) -> Linear:
        """At least each of `parts`, and zero; equal to the largest as long as more of it costs something."""
        distinct = list({tuple(part.terms.items()): part for part in parts if part}.values())
        if all(part.is_constant for part in distinct):
            return ONE * max([0, *(part.terms[CONSTANT] for part in distinct)])
        if len(distinct) == 1 and min(distinct[0].terms.values()) >= 0:
            return distinct[0]
        bound = self.variable()
        for part in distinct:
            self.at_most(part, bound)
        return bound

    def minimize(self, objective: Linear, gap: float) -> tuple[list[float], float]:
        """The variables' values, for `Linear.at`, and the relative gap that was left."""
        if not self._statement.binary:
            return [1.0], 0.0
        values, gap = optimize(self._statement, objective.terms, gap)
        return [*values, 1.0], gap
