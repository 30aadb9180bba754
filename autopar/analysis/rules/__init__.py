"""The table of operators. Importing a module of rules fills it."""

from autopar.analysis.rules import (
    attention,
    constructors,
    emitted,
    experts,
    fused,
    host,
    indexing,
    layers,
    microbatches,
    pointwise,
    reductions,
    shapes,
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

__all__ = [
    "Bottleneck",
    "Factor",
    "Fusion",
    "Operator",
    "Part",
    "Piece",
    "Rule",
    "Traffic",
    "attention",
    "constructors",
    "emitted",
    "experts",
    "find_rule",
    "fused",
    "fusion_of",
    "has_plain_functions",
    "host",
    "indexing",
    "is_barrier",
    "is_recomputable",
    "layers",
    "microbatches",
    "operator_of",
    "pointwise",
    "reductions",
    "register_rule",
    "rule_of",
    "shapes",
    "signature",
]
