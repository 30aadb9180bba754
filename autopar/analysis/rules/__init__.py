"""The table of operator rules. Importing a module of rules fills it."""

from autopar.analysis.rules import attention, constructors, fused, indexing, layers, pointwise, reductions, shapes
from autopar.analysis.rules.piece import Part, Piece
from autopar.analysis.rules.rule import Factor, Fusion, Rule
from autopar.analysis.rules.signature import signature
from autopar.analysis.rules.table import find_rule, register_rule, rule_of

__all__ = [
    "Factor",
    "Fusion",
    "Part",
    "Piece",
    "Rule",
    "attention",
    "constructors",
    "find_rule",
    "fused",
    "indexing",
    "layers",
    "pointwise",
    "reductions",
    "register_rule",
    "rule_of",
    "shapes",
    "signature",
]
