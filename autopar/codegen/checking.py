"""Running a graph whole, and a call as its rule would split it, in one process. A rule is right if the two agree."""

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import product

import torch
from torch import Tensor

from autopar.analysis.rules import Part, operator_of, rule_of
from autopar.analysis.strategies import split_call
from autopar.codegen.local import run
from autopar.codegen.transport import Place
from autopar.ir.decisions import Split, Strategy
from autopar.ir.graph import Call, Graph, Node, Value
from autopar.ir.layout import Layout, Partial, R
from autopar.ir.mesh import Mesh

_COMBINE: dict[str, Callable[..., Tensor]] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


@torch.no_grad()
def interpret(
    graph: Graph, source: Callable[[Node], Tensor]
) -> Iterator[tuple[Node, Call | None, list[Tensor], list[Tensor]]]:
    """Run the nodes in order. Yields each view and call with its operands and results, and each sink with None."""

    def whole(call: Call, operands: Sequence[Tensor]) -> list[Tensor]:
        return run(call, operands, [(R,)] * len(operands), [(R,)] * len(call.results), Place.first((1,)))

    values: dict[Value, Tensor] = {}
    for node in graph.nodes:
        operands = []
        for use in node.uses:
            x = values[use.value]
            for view in use.views:
                yield node, view, [x], (viewed := whole(view, [x]))
                x = viewed[0]
            operands.append(x)
        if node.call:
            yield node, node.call, operands, (results := whole(node.call, operands))
            values.update(zip(node.results, results, strict=True))
        elif node.results:
            values[node.results[0]] = source(node)
        else:
            yield node, None, operands, []
        for value in {use.value for use in node.uses if graph.consumers[use.value][-1] is node}:
            del values[value]


def pieces_of(
    call: Call, operands: Sequence[Tensor], results: Sequence[Tensor], mesh: Mesh
) -> Iterator[tuple[Strategy, Tensor, Tensor]]:
    """Run a call under each strategy. Yields each device's part of each result, beside that of the whole `results`."""
    coordinates = list(product(*map(range, mesh)))
    for strategy in _strategies(call, mesh):
        parts = [_deal(operand, layout, mesh) for operand, layout in zip(operands, strategy.operands, strict=True)]
        pieces = {
            at: run(call, [part[at] for part in parts], strategy.operands, strategy.results, Place(mesh, at, ()))
            for at in coordinates
        }
        for index, (result, layout) in enumerate(zip(results, strategy.results, strict=True)):
            found = {at: piece[index] for at, piece in pieces.items()}
            for at in coordinates:
                op = next((placement.op for placement in layout if isinstance(placement, Partial)), "sum")
                peers = [
                    p for p in coordinates if all(isinstance(x, Partial) or p[a] == at[a] for a, x in enumerate(layout))
                ]
                combined = functools.reduce(_COMBINE[op], (found[peer] for peer in peers))
                expected = _part(result, layout, mesh, at)
                if result.is_floating_point():  # no more exact than the narrowest operand
                    narrowest = min(
                        (t.dtype for t in (result, *operands) if t.is_floating_point()), key=lambda d: d.itemsize
                    )
                    combined, expected = combined.to(narrowest), expected.to(narrowest)
                yield strategy, combined, expected


def _strategies(call: Call, mesh: Mesh) -> Iterator[Strategy]:
    """None for an operator or a factor that communicates itself, as the devices here only take turns."""
    if operator_of(call.op).traffic:
        return iter(())
    outers = (1, 2) if len(mesh) > 1 else (1, 2, 3)
    splits = [Split(x.name, outer) for x in rule_of(call).factors if not x.communicates for outer in outers]
    return filter(None, (split_call(call, choice, mesh) for choice in product(splits, repeat=len(mesh))))


def _deal(whole: Tensor, layout: Layout, mesh: Mesh) -> dict[Mesh, Tensor]:
    """Each device's part. Partial sums are unequal, so that a rule cannot pass by scaling."""
    terms: dict[Mesh, Tensor] = {(): whole}
    for placement, size in zip(layout, mesh, strict=True):
        noise = [torch.randint(-3, 4, whole.shape).to(whole.dtype) for _ in range(size - 1)]
        for at, term in list(terms.items()):
            is_first = not any(index for index, p in zip(at, layout, strict=False) if isinstance(p, Partial))
            shares = (
                [term - sum(noise) * is_first, *(n * is_first for n in noise)]
                if isinstance(placement, Partial)
                else [term] * size
            )
            terms.update(((*at, index), share) for index, share in enumerate(shares))
            del terms[at]
    return {at: _part(term, layout, mesh, at) for at, term in terms.items()}


def _part(whole: Tensor, layout: Layout, mesh: Mesh, at: Mesh) -> Tensor:
    part = Part(tuple(whole.shape), layout, mesh, at)
    for dim in filter(part.is_split, range(whole.ndim)):
        whole = whole.index_select(dim, part.positions(dim))
    return whole
