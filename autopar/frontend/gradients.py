"""Differentiating a traced forward pass."""

import functools
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from autopar import _torch, ops
from autopar._torch.autograd import saved_by
from autopar.frontend.hints import Escape
from autopar.frontend.origin import is_script, origin


def runs_users_code(outputs: Sequence[Tensor]) -> bool:
    """Whether the backward pass runs the model's own code, through a `torch.autograd.Function` or a module's hook."""
    return any(map(is_users_function, functions_behind(outputs)))


def is_users_function(function: Any) -> bool:
    """Whether a node of the autograd graph runs the model's own code."""
    return (kind := _torch.function_class(function)) is not None and not kind.__module__.startswith("autopar.")


def has_opaque_backward(outputs: Sequence[Tensor], inputs: Sequence[Any]) -> bool:
    """Whether a gradient from `outputs` passes one of autopar's own operators, which cannot be differentiated twice."""
    ends = [x.grad_fn for x in inputs if isinstance(x, Tensor)] if len(inputs) == 1 else []
    classes = filter(None, map(_torch.function_class, functions_behind(outputs, ends)))
    return any(kind.__module__.startswith("autopar.") for kind in classes)


def functions_behind(outputs: Sequence[Tensor], ends: Sequence[Any] = ()) -> Iterator[Any]:
    """The nodes of the autograd graph behind these tensors, up to the `ends`."""
    stack, seen = [output.grad_fn for output in outputs], set(ends)
    while stack:
        if (function := stack.pop()) is not None and function not in seen:
            seen.add(function)
            stack += [child for child, _ in function.next_functions]
            yield function


def storages_saved_behind(outputs: Sequence[Tensor]) -> set[int]:
    """Those of the tensors that autograd has saved for the gradients of these."""
    with _torch.outside_trace():
        saved = (x for function in functions_behind(outputs) for x in saved_by(function))
        return {_torch.storage_id(x) for x in saved if x.layout == torch.strided}


def is_one_behind_another(tensors: Sequence[Tensor]) -> bool:
    """Whether autograd has one of these tensors computed from another."""
    edges = {(x.grad_fn, x.output_nr) for x in tensors if x.grad_fn is not None}
    return len(edges) > 1 and any(edges.intersection(each.next_functions) for each in functions_behind(tensors))


def first_behind(targets: Sequence[Tensor], tensors: Sequence[Tensor]) -> Tensor | None:
    """The first of the `targets` that is twice among the `tensors`, or from which autograd has one of them computed."""
    edges = {edge for function in functions_behind(tensors) for edge in function.next_functions if edge[0] is not None}
    behind = {id(function.variable) for function, _ in edges if hasattr(function, "variable")}
    counts = Counter(map(id, tensors))
    return next((x for x in targets if id(x) in behind or (x.grad_fn, x.output_nr) in edges or counts[id(x)] > 1), None)


def differentiate(
    outputs: list[Tensor], inputs: Sequence[Tensor], reach: list[frozenset[int]], intermediates: Sequence[int]
) -> list[Tensor | None]:
    """Trace the backward pass. Returns each input's gradient, and then those of the outputs at the `intermediates`.

    For each output, `reach` gets the inputs that have a gradient through it.
    """
    ports = {id(tensor): port for port, tensor in enumerate(inputs)}
    reach += [_reached(output, ports) for output in outputs]
    wanted = sorted(frozenset[int]().union(*reach))
    gradients: list[Tensor | None] = [None] * (len(inputs) + len(intermediates))
    if wanted:
        roots = [(port, output) for port, output in enumerate(outputs) if reach[port]]
        tangents = [ops.tangent(port, list(output.shape), output.dtype) for port, output in roots]
        cuts: set[tuple[Any, int]] = set()
        for function in filter(is_users_function, functions_behind(outputs)) if len(roots) > 1 else ():
            function.register_hook(functools.partial(_note_cuts, cuts, function))
            function.register_hook(_tied_to_tangents)
            _check_missing_gradients(function, outputs)
        ends = [*(inputs[port] for port in wanted), *(outputs[port] for port in intermediates)]
        found = torch.autograd.grad([out for _, out in roots], ends, tangents, allow_unused=True)
        if any(x.is_leaf and x.grad is not None for x in inputs):
            raise Escape("its backward pass runs `backward` itself")
        for port, output in roots if cuts else ():
            reach[port] = _reached(output, ports, cuts) or reach[port]  # it must still require grad
        for port, gradient in zip([*wanted, *range(len(inputs), len(gradients))], found, strict=True):
            if gradient is not None and gradient.layout != torch.strided:
                raise Escape("an operator other than an embedding gives a sparse gradient")
            gradients[port] = gradient
    return gradients


def _note_cuts(cuts: set[tuple[Any, int]], function: Any, results: Sequence[Tensor | None], _given: Any) -> None:
    """A hook that finds the operands for which a custom backward returns None."""
    cuts.update((function, place) for place, x in enumerate(results) if x is None)


def _check_missing_gradients(function: Any, outputs: Sequence[Tensor]) -> None:
    """A custom backward may ask for None where a result has no gradient. The trace gives all outputs one."""
    kind = _torch.function_class(function)
    codes = (getattr(getattr(kind, name, None), "__code__", None) for name in ("forward", "setup_context"))
    if not any(code and is_script(code.co_filename) and "set_materialize_grads" in code.co_names for code in codes):
        return

    def results_behind(x: Tensor) -> frozenset[int]:
        edges = [(x.grad_fn, x.output_nr), *(edge for each in functions_behind([x]) for edge in each.next_functions)]
        return frozenset(number for node, number in edges if node is function)

    if len(set(filter(None, map(results_behind, outputs)))) > 1:
        raise Escape(f"{function.name()} can tell which of the model's outputs the script differentiates")


def _tied_to_tangents(results: Sequence[Tensor | None], given: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """A hook that makes a custom backward's constant results depend on the tangents that it was given.

    If an output gets no gradient, a program drops what depends on its tangent, and those constants must go too.
    """
    sources = [x for x in given if isinstance(x, _torch.FakeTensor) and _follows_a_tangent(x)]

    def tied(x: Tensor | None) -> Tensor | None:
        if not sources or x is None or (isinstance(x, _torch.FakeTensor) and _follows_a_tangent(x)):
            return x
        return torch.where(torch.stack([source.sum().real for source in sources]).sum() > 0, x, x)

    return tuple(map(tied, results))


def _follows_a_tangent(x: Tensor) -> bool:
    stack, seen = [_torch.node_of(x)], set()
    while stack:
        if (node := stack.pop()).target is ops.tangent:
            return True
        if node not in seen and origin(node).backward and not _is_fill(node):
            seen.add(node)
            stack += node.all_input_nodes
    return False


def _is_fill(node: fx.Node) -> bool:
    """Whether the operator takes only its operand's shape and dtype."""
    name = getattr(node.target, "__name__", "").partition(".")[0]
    return name.startswith("new_") or name.endswith("_like")


def _reached(output: Tensor, ports: dict[int, int], cuts: Container[tuple[Any, int]] = ()) -> frozenset[int]:
    """The ports of the inputs that autograd reaches from `output`."""
    leaves = leaves_of([output], cuts) if output.requires_grad else []
    for leaf in leaves:
        if id(leaf) not in ports and not isinstance(leaf, _torch.FakeTensor):
            raise Escape(
                f"it uses a tensor of shape {list(leaf.shape)} that requires grad, but is neither its own nor passed in"
            )
    return frozenset(ports[id(leaf)] for leaf in leaves if id(leaf) in ports)


def leaves_of(outputs: Sequence[Tensor], cuts: Container[tuple[Any, int]] = ()) -> list[Tensor]:
    """The tensors that would collect a gradient from these, if none passes the `cuts`, each a node's operand.

    One of autopar's operators may name, by result, an operand that is `unreached` from that one.
    """
    found = [x for x in outputs if x.is_leaf and x.requires_grad]
    stack: list[tuple[Any, int]] = [(x.grad_fn, x.output_nr) for x in outputs]
    seen: set[tuple[Any, int | None]] = set()
    while stack:
        function, result = stack.pop()
        skipped = function.unreached.get(result) if isinstance(getattr(function, "unreached", None), dict) else None
        if function is not None and (function, skipped) not in seen:
            seen.add((function, skipped))
            edges = enumerate(function.next_functions)
            stack += [edge for place, edge in edges if place != skipped and (function, place) not in cuts]
            found += [function.variable] if hasattr(function, "variable") else []
    return found
