"""Solving a model with HiGHS.

Without its memory rows, a sharding problem has an integral relaxation that solves in a fraction of a second. With
them, even the relaxation can take minutes. So a large model is narrowed down first:

1. `_sift` collects the choices that are best at some prices for memory, taking the prices from the relaxation of
   what it has collected so far. That also bounds the whole model from below.
2. `_dive` fixes those that this relaxation leans to the most.
3. Branch and bound searches the rest.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import highspy
import numpy as np

from autopar.errors import PlanError

CONSTANT = -1
Row = tuple[Mapping[int, float], bool]
"""Weights by variable, whose sum is zero if the flag is set, and else at most zero."""

# Counts stop each search, not the clock, so that the same problem gives the same plan.
SMALL = 150
"""A model with no more choices than this is searched whole."""
MANY_SWITCHES = 300
"""With more binary variables than this, and no choices, a solution is first looked for near the relaxation."""
MAX_PRICINGS = 7
MAX_NODES = 30
HOPELESS, HOPELESS_GAP = 10, 2e-2
"""If the coupling rows make the objective this many times as large, they cannot be met, and this gap will do."""


@dataclass
class Statement:
    """A model's variables and rows, without its objective."""

    binary: list[bool] = field(default_factory=list)
    """For each variable."""
    choices: list[int] = field(default_factory=list)
    """The variables that pick strategies. Whatever they pick, the model has a solution."""
    rows: list[Row] = field(default_factory=list)
    coupling: int | None = None
    """From this row on, the rows tie the whole step together."""


def optimize(statement: Statement, objective: Mapping[int, float], gap: float) -> tuple[list[float], float]:
    """The variables' values, and the relative gap that was left."""
    highs, bound = _state(statement, objective), None
    if len(statement.choices) > SMALL:
        highs.setOptionValue("solve_relaxation", True)
        highs.setOptionValue("simplex_dual_edge_weight_strategy", 1)  # Devex, a third faster here
        highs.setOptionValue("presolve", "off")  # undoing it can take minutes on a relaxation that takes 0.1 s
        free, bound = (_run(highs),) * 2 if statement.coupling is None else _sift(highs, statement, gap)
        # HiGHS's own bound can be far below this one, and it would search on for nothing.
        highs.setOptionValue("objective_target", bound * (1 + (HOPELESS_GAP if bound > HOPELESS * free else gap)))
        _dive(highs, statement.choices)
        highs.clearSolver()
        highs.setOptionValue("solve_relaxation", False)
        highs.setOptionValue("presolve", "choose")
        highs.setOptionValue("mip_pscost_minreliable", 0)
        highs.setOptionValue("mip_allow_restart", False)
    is_large_second_round = not statement.choices and sum(statement.binary) > MANY_SWITCHES
    if is_large_second_round and (near := _near_the_relaxation(statement, objective, gap)) is not None:
        return near
    highs.setOptionValue("mip_rel_gap", gap)
    highs.setOptionValue("mip_max_nodes", MAX_NODES * (100 if 0 < len(statement.choices) <= SMALL else 1))
    for _ in _attempts(highs, statement):
        found = _run(highs)
        if (info := highs.getInfo()).primal_solution_status == highspy.kSolutionStatusFeasible:
            bound = bound if bound is not None else info.mip_dual_bound if any(statement.binary) else found
            return list(highs.getSolution().col_value), max(0.0, found - bound) / max(found, 1e-9)
    raise PlanError(
        f"the solver failed on this model ({highs.getModelStatus()}). Try strategy='fsdp', or another mesh."
    )


def _near_the_relaxation(
    statement: Statement, objective: Mapping[int, float], gap: float
) -> tuple[list[float], float] | None:
    """As `optimize`, among the solutions that agree with the relaxation where it is whole. None if not within `gap`."""
    highs = _state(statement, objective)
    highs.setOptionValue("solve_relaxation", True)
    bound, values = _run(highs), np.array(highs.getSolution().col_value)
    (whole,) = np.nonzero(np.array(statement.binary) & (abs(values - values.round()) < 1e-6))
    _bound(highs, whole, values[whole].round(), values[whole].round())
    highs.clearSolver()
    highs.setOptionValue("solve_relaxation", False)
    highs.setOptionValue("mip_max_nodes", MAX_NODES)
    left = max(0.0, (found := _run(highs)) - bound) / max(found, 1e-9)
    is_good = highs.getInfo().primal_solution_status == highspy.kSolutionStatusFeasible and left <= gap
    return (list(highs.getSolution().col_value), left) if is_good else None


def _attempts(highs: Any, statement: Statement) -> Iterator[None]:
    """The model always has a solution. But where its amounts lie many powers of ten apart, rounding can hide that."""
    yield
    highs.setOptionValue("mip_max_nodes", 2**31 - 1)
    yield
    highs.setOptionValue("mip_max_improving_sols", 1)
    highs.setOptionValue("presolve", "off")
    highs.clearSolver()
    yield
    _bound(highs, statement.choices, 0, 1)
    yield


def _sift(master: Any, statement: Statement, gap: float) -> tuple[float, float]:
    """Leave only the choices that some price favours. Returns the model's bound without the coupling rows, and with."""
    assert statement.coupling is not None
    coupling, count = statement.rows[statement.coupling :], len(statement.binary)
    priced = highspy.Highs()
    priced.passOptions(master.getOptions())
    priced.passModel(master.getLp())
    priced.deleteRows(len(coupling), np.arange(statement.coupling, len(statement.rows), dtype=np.int32))
    row_of, variable_of, weights = _entries([terms for terms, _ in coupling])
    costs, choices = np.array(master.getLp().col_cost_), np.array(statement.choices)
    uncoupled = np.zeros(count, dtype=bool)
    uncoupled[[i for terms, _ in statement.rows[: statement.coupling] for i in terms if i != CONSTANT]] = True

    collected, prices = np.zeros(len(choices), dtype=bool), np.zeros(len(coupling))
    bounds, relaxed = [], np.inf
    for _ in range(MAX_PRICINGS):
        charges = np.bincount(variable_of % (count + 1), weights * prices[row_of], count + 1)
        charged = costs + charges[:-1]
        priced.changeColsCost(count, np.arange(count, dtype=np.int32), np.where(uncoupled, charged, charged.clip(0)))
        bounds.append(_run(priced) + charges[-1])
        new = (np.array(priced.getSolution().col_value)[choices] > 1e-6) & ~collected
        if not new.any() or relaxed <= (1 + gap) * max(bounds):
            break
        collected |= new
        _bound(master, choices, 0, collected)
        master.clearSolver()
        relaxed = _run(master)
        prices = -np.array(master.getSolution().row_dual)[statement.coupling :]
    return bounds[0], max(bounds)


def _dive(highs: Any, choices: Sequence[int]) -> None:
    while True:
        values = list(highs.getSolution().col_value)
        doubtful = sorted((i for i in choices if 1e-6 < values[i] < 1 - 1e-6), key=lambda i: -values[i])
        if len(doubtful) <= SMALL // 2:
            break
        _bound(highs, [doubtful[0], *(i for i in doubtful[1 : len(doubtful) // 8] if values[i] > 0.5 + 1e-6)], 1, 1)
        _run(highs)
    _bound(highs, [i for i in choices if values[i] <= 1e-6], 0, 0)


def _run(highs: Any) -> float:
    highs.run()
    return float(highs.getInfo().objective_function_value)


def _bound(highs: Any, variables: Any, lower: Any, upper: Any) -> None:
    zeros = np.zeros(len(variables))
    highs.changeColsBounds(len(variables), np.array(variables, dtype=np.int32), zeros + lower, zeros + upper)


def _entries(rows: Sequence[Mapping[int, float]]) -> tuple[Any, Any, Any]:
    """Arrays with each weight's row, its variable, and itself."""
    variables = np.fromiter(chain.from_iterable(rows), int)
    weights = np.fromiter(chain.from_iterable(row.values() for row in rows), float)
    return np.repeat(np.arange(len(rows)), list(map(len, rows))), variables, weights


def _state(statement: Statement, objective: Mapping[int, float]) -> Any:
    """A solver that holds the model. It goes in as arrays: a modelling library took a third of a large solve."""
    rows = [terms for terms, _ in statement.rows]
    row_of, variable_of, weights = _entries(rows)
    is_kept = (variable_of != CONSTANT) & (abs(weights) > 1e-9)
    kinds, binary = highspy.HighsVarType, statement.binary
    model = highspy.HighsLp()
    model.num_col_, model.num_row_, model.offset_ = len(binary), len(rows), objective.get(CONSTANT, 0.0)
    model.col_cost_ = np.array([objective.get(i) or 1e-9 for i in range(len(binary))])  # what is free stays at zero
    model.col_lower_, model.col_upper_ = np.zeros(len(binary)), np.where(binary, 1, np.inf)
    model.integrality_ = [kinds.kInteger if is_binary else kinds.kContinuous for is_binary in binary]
    model.row_upper_ = limits = np.array([-terms.get(CONSTANT, 0.0) for terms, _ in statement.rows])
    model.row_lower_ = np.where([is_equality for _, is_equality in statement.rows], limits, -np.inf)
    model.a_matrix_.format_ = highspy.MatrixFormat.kRowwise
    model.a_matrix_.start_ = np.searchsorted(row_of[is_kept], np.arange(len(rows) + 1)).tolist()
    model.a_matrix_.index_, model.a_matrix_.value_ = variable_of[is_kept].tolist(), weights[is_kept].tolist()
    highs = highspy.Highs()
    highs.setOptionValue("output_flag", False)
    highs.setOptionValue("threads", 1)
    highs.passModel(model)
    return highs
