"""The table of operators. Importing a module of rules fills it."""

from autopar.analysis.rules import (
    algebra,
    attention,
    constructors,
    decoding,
    emitted,
    experts,
    fused,
    host,
    indexing,
    layers,
    low_precision,
    microbatches,
    pointwise,
    recurrences,
    reductions,
    ring,
    selected,
    shapes,
    table,
)
from autopar.analysis.rules.piece import Part, Piece
from autopar.analysis.rules.rule import Bottleneck, Factor, Fusion, Operator, Rule, Traffic
from autopar.analysis.rules.signature import signature
from autopar.analysis.rules.table import (
    find_rule,
    fusion_of,
    has_plain_functions,
    is_barrier,
    is_recomputable,
    operator_of,
    register_rule,
    rule_of,
)

_BUILT_IN = dict(table.OPERATORS)


def are_built_in() -> bool:
    """Whether the table is as autopar has filled it. A script may register rules, also for torch's operators."""
    return _BUILT_IN == table.OPERATORS
