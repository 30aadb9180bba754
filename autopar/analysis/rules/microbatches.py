"""The operators of ops/microbatches.py. A window and a join are whole on every device of a stage."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from autopar.analysis.rules.constructors import hash_positions
from autopar.analysis.rules.piece import Part, Piece
from autopar.analysis.rules.rule import Fusion, Rule
from autopar.analysis.rules.signature import signature
from autopar.analysis.rules.table import describe, register_rule
from autopar.ir.graph import Call, Node
from autopar.ir.layout import Shape, Shard, Window
from autopar.ops import microbatches as markers


def is_marker(node: Node, *ops: Any) -> bool:
    return node.call is not None and node.call.op in ops


def outside_loops(rule: Rule) -> Rule:
    return replace(rule, factors=tuple(replace(factor, loops=False) for factor in rule.factors))


@register_rule(markers.total, recomputable=False)
def total(call: Call, _x: Any, op: str) -> Rule:
    """Partial sums may pass through, and are then reduced once."""
    return outside_loops(signature(call, "... -> ...", linear=[[0]] if op == "sum" else []))


@register_rule(markers.lasting, effort=lambda _: (0, 0))
def lasting(call: Call, _x: Any) -> Rule:
    return outside_loops(signature(call, "... -> ...", local=lambda _, x: x))


@register_rule(markers.uniform_rows, fusion=Fusion.POINTWISE)
def uniform_rows(call: Call, *_: Any) -> Rule:
    def local(piece: Piece, seed: Tensor, first: Tensor, whole: Shape, dim: int, outer: int, rows: int, n: int) -> Any:
        batch = Part(tuple(whole), (Shard(dim, outer),), (rows,), (0,), Window(first, n))
        positions = (batch.to_global(d, piece.results[0].positions(d, seed.device)) for d in range(len(whole)))
        return hash_positions(seed, batch.whole, list(positions))

    return signature(call, "_, _ -> ...", local=local)


describe(markers.window, markers.joined, rule=lambda *_: Rule(), recomputable=False)
