"""Checking operator rules by running them: split the operands, run each piece, recombine, compare."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autopar.codegen.checking import interpret, pieces_of
from autopar.compiler.tracing import trace
from autopar.frontend.captured import Mode
from autopar.frontend.structure import Arguments, split
from autopar.ir.graph import Call, Node, Role
from autopar.ir.mesh import Mesh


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
    sinks: dict[tuple[Role, int], Tensor] = {}
    checked: dict[Call, set[tuple[Any, str]]] = {}

    def source(node: Node) -> Tensor:
        if node.role is Role.SEED:
            return torch.randint(2**62, ())
        return (tangents if node.role is Role.TANGENT else ports)[node.port]

    with torch.no_grad():
        for node, call, operands, results in interpret(traced.graph, source):
            if call is None:
                sinks[node.role, node.port] = operands[0]
            elif call not in checked:
                checked[call] = set()
                for mesh in meshes:
                    for strategy, got, wanted in pieces_of(call, operands, results, mesh):
                        _compare(got, wanted, f"{call.op} as {strategy} on {mesh}")
                        checked[call].update((call.op, split.factor) for split in strategy.splits if split)

    if not any(node.role is Role.SEED for node in traced.graph.nodes):
        for port, output in enumerate(outputs):
            _compare(sinks[Role.OUTPUT, port], output, f"output {port}")
        if roots := [port for port, output in enumerate(outputs) if output.requires_grad]:
            leaves = [port for port, tensor in enumerate(ports) if tensor.requires_grad]
            ends, given = [outputs[port] for port in roots], [tangents[port] for port in roots]
            gradients = torch.autograd.grad(ends, [ports[port] for port in leaves], given, allow_unused=True)
            for port, gradient in zip(leaves, gradients, strict=True):
                _compare(sinks.get((Role.GRADIENT, port)), gradient, f"the gradient of input {port}")
    return set().union(*checked.values())


def _compare(got: Tensor | None, wanted: Tensor | None, what: str) -> None:
    torch.testing.assert_close(got, wanted, equal_nan=True, msg=lambda message: f"{what} is wrong: {message}")
