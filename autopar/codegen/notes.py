"""Emitting the notes by which a value that is not finite is traced to its origin (runtime/debugging/finite.py)."""

from collections.abc import Sequence

from torch import Tensor

from autopar.ir.graph import Node
from autopar.ops.finite import note


def note_node(node: Node, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """The operands count too, as sources and markers are no code that could note them."""
    read = ((x, use.value.name, False) for x, use in zip(operands, node.uses, strict=True))
    made = ((x, value.name, True) for x, value in zip(results, node.results, strict=False))
    for x, name, is_made in (*read, *made):
        if x.is_floating_point() or x.is_complex():
            note(x, name, is_made)
