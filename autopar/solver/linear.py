"""Linear expressions that are cheap to build, and the one place where they go to PuLP and HiGHS."""

from collections.abc import Iterable, Sequence
from typing import Any

import highspy
import pulp

_CONSTANT = -1
MAX_NODES = 60
"""Of branch and bound. A count stops the search, not the clock, so that the same problem gives the same plan."""


class Linear:
    __slots__ = ("terms",)

    def __init__(self, terms: dict[int, float] | None = None) -> None:
        self.terms = terms or {}

    def __add__(self, other: "Linear") -> "Linear":
        return total((self, other))

    def __sub__(self, other: "Linear") -> "Linear":
        return total((self, other * -1))

    def __mul__(self, scale: float) -> "Linear":
        return Linear({variable: weight * scale for variable, weight in self.terms.items()} if scale else {})

    def __bool__(self) -> bool:
        return any(self.terms.values())

    @property
    def is_constant(self) -> bool:
        return all(variable == _CONSTANT or not weight for variable, weight in self.terms.items())

    def at(self, solution: Sequence[float]) -> float:
        return sum(weight * solution[variable] for variable, weight in self.terms.items())


ZERO, ONE = Linear(), Linear({_CONSTANT: 1.0})


def total(parts: Iterable[Linear]) -> Linear:
    terms: dict[int, float] = {}
    for part in parts:
        for variable, weight in part.terms.items():
            terms[variable] = terms.get(variable, 0.0) + weight
    return Linear(terms)


class _Highs(pulp.HiGHS):  # type: ignore[misc]
    def findSolutionValues(self, lp: Any) -> Any:  # noqa: N802
        """PuLP 3 has no status for a search that the node limit stopped, so `minimize` asks HiGHS itself."""
        self.columns = lp.solverModel.getSolution().col_value
        self.info = lp.solverModel.getInfo()
        raise _Solved


class _Solved(Exception):  # noqa: N818
    pass


class Model:
    """Variables are at least zero."""

    def __init__(self) -> None:
        self._binary: list[bool] = []
        self._rows: list[tuple[Linear, bool]] = []

    def variable(self, binary: bool = False) -> Linear:
        self._binary.append(binary)
        return Linear({len(self._binary) - 1: 1.0})

    def at_most(self, left: Linear, right: Linear) -> None:
        if not (row := left - right).is_constant:
            self._rows.append((row, False))

    def equal(self, left: Linear, right: Linear) -> None:
        if not (row := left - right).is_constant:
            self._rows.append((row, True))

    def largest(self, parts: Iterable[Linear]) -> Linear:
        """At least each of `parts`, and zero; equal to the largest as long as more of it costs something."""
        distinct = list({tuple(part.terms.items()): part for part in parts if part}.values())
        if all(part.is_constant for part in distinct):
            return ONE * max([0, *(part.terms[_CONSTANT] for part in distinct)])
        if len(distinct) == 1 and min(distinct[0].terms.values()) >= 0:
            return distinct[0]
        bound = self.variable()
        for part in distinct:
            self.at_most(part, bound)
        return bound

    def minimize(self, objective: Linear, gap: float) -> tuple[list[float], float]:
        """The variables' values, for `Linear.at`, and the relative gap that was left."""
        if not self._binary:
            return [1.0], 0.0
        problem = pulp.LpProblem("autopar", pulp.LpMinimize)
        variables = [
            problem.add_variable(f"x{i:07}", 0, 1 if binary else None, pulp.LpInteger if binary else pulp.LpContinuous)
            for i, binary in enumerate(self._binary)
        ]
        expression = getattr(pulp.LpAffineExpression, "from_list", pulp.LpAffineExpression)
        # Every variable is in the objective, so that columns and variables line up.
        problem += expression([(variable, objective.terms.get(i) or 1e-9) for i, variable in enumerate(variables)])
        for row, is_equality in self._rows:
            left = expression([(variables[i], w) for i, w in row.terms.items() if i != _CONSTANT and abs(w) > 1e-9])
            right = -row.terms.get(_CONSTANT, 0.0)
            problem += left == right if is_equality else left <= right
        fixed = objective.terms.get(_CONSTANT, 0.0)
        for nodes in (MAX_NODES, 100 * MAX_NODES, 2**31 - 1):
            solver = _Highs(msg=False, gapRel=gap, gapAbs=gap * fixed or None, threads=1, mip_max_nodes=nodes)
            try:
                problem.solve(solver)
            except _Solved:
                if solver.info.primal_solution_status == highspy.kSolutionStatusFeasible:
                    solution = [*solver.columns, 1.0]
                    left_open = solver.info.objective_function_value - solver.info.mip_dual_bound
                    return solution, max(0.0, left_open / objective.at(solution)) if any(self._binary) else 0.0
        raise AssertionError("every limit of the model is soft, so it has a solution")
