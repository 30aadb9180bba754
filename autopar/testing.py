"""Checking operator rules by running them: split the operands, run each piece, recombine, compare."""

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from autopar.analysis.rules import Part, operator_of, rule_of
from autopar.analysis.strategies import split_call
from autopar.codegen.local import run
from autopar.codegen.transport import Place
from autopar.compiler.tracing import trace
from autopar.frontend.structure import Arguments, split
from autopar.frontend.tracer import Mode
from autopar.ir.decisions import Split, Strategy
from autopar.ir.graph import Call, Role, Value
from autopar.ir.layout import Layout, Partial, R
from autopar.ir.mesh import Mesh

_COMBINE: dict[str, Callable[..., Tensor]] = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


def check_rules(
    function: Callable[..., Any], *inputs: Tensor, meshes: Sequence[Mesh] = ((2,), (3,), (2, 2))
) -> set[tuple[Any, str]]:
    """Check each strategy of each operator in `function` and its backward pass, in this one process.

    Give float64 inputs, with sizes that the meshes divide. Raises AssertionError; returns the (operator, factor)
    pairs that it ran. Unless `function` is random, its results and gradients are compared with PyTorch's too.
    """
    model = function if isinstance(function, nn.Module) else nn.Module()
    traced, state = trace(model, function, Arguments.of((), inputs, {}), Mode(grad=True, all_outputs=True))
    outputs = split(function(*inputs))[1]
    tangents = [torch.randn_like(output) if output.requires_grad else output for output in outputs]
    everything = [*state.tensors, *inputs, *traced.constants]
    ports = [everything[index] for index in traced.used]
    values: dict[Value, Tensor] = {}
    sinks: dict[tuple[Role, int], Tensor] = {}
    checked: dict[Call, set[tuple[Any, str]]] = {}

    def execute(call: Call, operands: Sequence[Tensor]) -> list[Tensor]:
        results = run(call, operands, [(R,)] * len(operands), [(R,)] * len(call.results), Place.first((1,)))
        if call not in checked:
            checked[call] = {(call.op, name) for mesh in meshes for name in _check_call(call, operands, results, mesh)}
        return results

    with torch.no_grad():
        for node in traced.graph.nodes:
            operands = [functools.reduce(lambda x, v: execute(v, [x])[0], u.views, values[u.value]) for u in node.uses]
            if node.call:
                values.update(zip(node.results, execute(node.call, operands), strict=True))
            elif node.role is Role.SEED:
                values[node.results[0]] = torch.randint(2**62, ())
            elif node.results:
                values[node.results[0]] = (tangents if node.role is Role.TANGENT else ports)[node.port]
            else:
                sinks[node.role, node.port] = operands[0]

    if not any(node.role is Role.SEED for node in traced.graph.nodes):
        for port, output in enumerate(outputs):
            _compare(sinks[Role.OUTPUT, port], output, f"output {port}")
        if roots := [port for port, output in enumerate(outputs) if output.requires_grad]:
            wanted = [port for port, tensor in enumerate(ports) if tensor.requires_grad]
            ends, given = [outputs[port] for port in roots], [tangents[port] for port in roots]
            gradients = torch.autograd.grad(ends, [ports[port] for port in wanted], given, allow_unused=True)
            for port, gradient in zip(wanted, gradients, strict=True):
                _compare(sinks.get((Role.GRADIENT, port)), gradient, f"the gradient of input {port}")
    return set().union(*checked.values())


def _check_call(call: Call, operands: Sequence[Tensor], results: Sequence[Tensor], mesh: Mesh) -> Iterator[str]:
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
                _compare(combined, expected, f"{call.op} as {strategy} on {mesh}")
        yield from (chosen.factor for chosen in strategy.splits if chosen)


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


def _compare(got: Tensor | None, wanted: Tensor | None, what: str) -> None:
    torch.testing.assert_close(got, wanted, equal_nan=True, msg=lambda message: f"{what} is wrong: {message}")
