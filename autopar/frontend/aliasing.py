"""What a traced graph says about the memory of its inputs, which the graphs that follow no longer tell apart."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from autopar import _torch, ops
from autopar.frontend.functionalize import is_mutation, storages, targets
from autopar.frontend.hints import Escape
from autopar.frontend.origin import origin

aten = torch.ops.aten

_COPIES = (aten.clone.default, aten._to_copy.default)
_DENSE = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.embedding.default)
"""Their results are contiguous, whatever their operands are."""
_BY_STRIDES = (aten.as_strided.default, aten.as_strided_.default)


class Sharing(NamedTuple):
    """Storages of the trace that are one in plain PyTorch, as a plain function has returned views."""

    position: int
    """Of the first node after the function."""
    storages: frozenset[int]


class Kept(NamedTuple):
    """A storage that a plain function has saved for its backward."""

    position: int
    """Of the first node whose write to it would matter."""
    storage: int
    is_copy: bool


class PerhapsCopy(NamedTuple):
    """A call such as `flatten` that has given no copy, and would for other strides."""

    position: int
    """Of its first node, or the next."""
    storage: int
    is_operand: bool
    """Whether it has returned the operand itself, so that the graph cannot tell which of the two a node reads."""


def written(graph: fx.Graph) -> set[int]:
    """The storages that operators write to."""
    return set[int]().union(*map(_written_by, graph.nodes))


def copied(graph: fx.Graph) -> set[int]:
    """The storages of which the model takes a copy, perhaps so that they may change before backward."""
    copies = (node for node in graph.nodes if node.target in _COPIES)
    return {
        storage
        for node in copies
        if node.all_input_nodes[0].meta["val"].dtype == node.meta["val"].dtype
        for storage in storages(node.all_input_nodes[0])
    }


def saved(graph: fx.Graph) -> set[int]:
    """The storages that autograd itself keeps for backward."""
    readers = (node for node in graph.nodes if origin(node).backward and node.op == "call_function")
    return {storage for node in readers for operand in node.all_input_nodes for storage in storages(operand)}


def rebound(graph: fx.Graph) -> set[int]:
    return {storage for node in graph.nodes if "rebinds" in node.meta for storage in storages(node)}


def read_by_strides(graph: fx.Graph) -> set[int]:
    readers = (node for node in graph.nodes if node.target in _BY_STRIDES)
    return {storage for node in readers for storage in storages(node.all_input_nodes[0])}


def laying_out(graph: fx.Graph, asked: set[int]) -> set[int]:
    """The storages whose strides may have passed to the `asked` ones, as those of a channels-last image do."""
    stack, found = [node for node in graph.nodes if storages(node) & asked] if asked else [], set[fx.Node]()
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack += [] if node.target in _DENSE else node.all_input_nodes
    return {storage for node in found for storage in storages(node)}


def told_from_copies(graph: fx.Graph, views: Sequence[PerhapsCopy]) -> set[int]:
    """The storages for which that matters, as one of the two is written to and the other is read."""
    changed, found = written(graph) if views else set(), set()
    for view in (view for view in views if view.storage in changed):
        later = _from(graph, view.position)
        first = next((i for i, node in enumerate(later) if view.storage in _written_by(node)), len(later))
        operands = {x for node in later[first:] for x in node.all_input_nodes if view.storage in storages(x)}
        if operands and (view.is_operand or not operands.issubset(later)):
            found.add(view.storage)
    return found


def check_sharing(graph: fx.Graph, groups: Sequence[Sharing], state: Sequence[Tensor]) -> None:
    """A plain function's results are copies. So none of a group may be read after a write to another.

    Nor may a view of the model's `state` outlast the call.
    """
    own = set(map(_torch.storage_id, state)) if groups else set()
    lasting = {storage for node in graph.output_node().all_input_nodes for storage in storages(node)} - own
    if any(group & own and group & lasting for _, group in groups):
        raise Escape("it returns or stores a view of its own tensor, which a function that cannot be traced has made")
    changed = written(graph) if groups else set()
    given = {storage for node in graph.find_nodes(op="placeholder") for storage in storages(node)}
    for position, group in (group for group in groups if group.storages & changed):
        stale = set[int]()
        for node in _from(graph, position):
            if stale & given or any(storages(operand) & stale for operand in node.all_input_nodes):
                raise Escape("it writes to memory of which a function that cannot be traced has returned a view")
            if fresh := _written_by(node) & group:
                stale |= group - fresh


def check_kept(graph: fx.Graph, kept: Sequence[Kept], through_data: set[int]) -> None:
    """A copy misses a later write through `.data`. The model's own tensor gets all writes only after the program."""
    changed = written(graph) if kept else set()
    for position, storage, is_copy in kept:
        is_at_risk = storage in changed and (storage in through_data or not is_copy)
        if is_at_risk and any(storage in _written_by(node) for node in _from(graph, position)):
            raise Escape("it writes to a tensor that the backward pass of a function which cannot be traced reads")


def _from(graph: fx.Graph, position: int) -> list[fx.Node]:
    return [node for node in graph.nodes if origin(node).position >= position or origin(node).backward]


def _written_by(node: fx.Node) -> set[int]:
    return {storage for x in targets(node) for storage in storages(x)} if is_mutation(node) else set()


def rebind(tensor: Tensor, data: Tensor) -> None:
    """`tensor.data = data`, as a copy. `check_rebinding` tells later whether that comes to the same."""
    if (tensor.shape, tensor.dtype) != (data.shape, data.dtype):
        raise Escape("it gives a tensor another shape or dtype through `.data`")
    if not isinstance(tensor, _torch.FakeTensor):
        raise Escape("it assigns to `.data` of a tensor that is not its own")
    if isinstance(data, _torch.FakeTensor) and _is_its_data(data, tensor):
        return
    _torch.node_of(tensor.detach().copy_(data.detach())).meta["rebinds"] = _torch.node_of(tensor)


def _is_its_data(data: Tensor, tensor: Tensor) -> bool:
    """Whether `data` is the tensor, or an alias of all of it that no other assignment has come after."""
    node = alias = _torch.node_of(data)
    while node is not _torch.node_of(tensor) and node.target in (aten.detach.default, aten.alias.default):
        alias, node = node, node.all_input_nodes[0]
    if node is not _torch.node_of(tensor):
        return False
    return alias is node or not any("rebinds" in x.meta and x > alias for x in node.graph.nodes)


def check_backward(graph: fx.Graph) -> None:
    """The script may hold the model's inputs and constants, and the gradients of its outputs."""
    sources = [*graph.find_nodes(op="placeholder"), *graph.find_nodes(op="call_function", target=ops.tangent)]
    given = {storage for node in sources for storage in storages(node)}
    for node in (node for node in graph.nodes if is_mutation(node) and origin(node).backward):
        if any(x.op == "get_attr" or storages(x) & given for x in targets(node)):
            raise Escape("its backward pass writes to a tensor that outlasts the call")


def overwritten_and_reread(graph: fx.Graph) -> set[int]:
    """The storages that operators write to, and whose values backward reads where they lie."""
    found = set[int]()
    changed = written(graph)
    for node in (node for node in graph.nodes if changed and origin(node).backward and node.op == "call_function"):
        is_norm = node.target is aten.native_batch_norm_backward.default and node.args[7]
        ignored = node.args[3:5] if is_norm else ()  # the running statistics, in training
        is_view = getattr(node.target, "is_view", False)
        found.update(*(storages(x) for x in node.all_input_nodes if not is_view and x not in ignored))
    return found & changed


def copy_arrays(module: fx.GraphModule, arrays: Sequence[np.ndarray]) -> None:
    """`torch.from_numpy` shares an array's memory. A graph gets a copy, as it serves any array of those values."""
    changed = written(module.graph) if arrays else set()
    for node in module.graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default) if arrays else ():
        constant = getattr(module, name := str(node.all_input_nodes[0].target))
        with _torch.clean_slate():
            if any(_lies_in(constant, array) for array in arrays):
                if storages(node) & changed:
                    raise Escape("it writes to a NumPy array through a tensor")
                setattr(module, name, constant.clone())


def _lies_in(x: Tensor, array: np.ndarray) -> bool:
    last = sum((size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True))
    return 0 <= x.data_ptr() - array.ctypes.data <= last


def check_rebinding(graph: fx.Graph) -> None:
    """After `x.data = y`, older views of x keep the old values, and x shares y's memory. Neither may show."""
    nodes = list(graph.nodes)
    given = {storage for node in graph.find_nodes(op="placeholder") for storage in storages(node)}
    for position, copy in enumerate(nodes):
        if "rebinds" not in copy.meta:
            continue
        target, source = storages(copy), storages(copy.all_input_nodes[-1])
        older = {node for node in nodes[:position] if storages(node) & target} - {copy.meta["rebinds"]}
        later = nodes[position + 1 :]
        read = {operand for node in later for operand in node.all_input_nodes}
        changed = {storage for node in filter(is_mutation, later) for x in targets(node) for storage in storages(x)}
        is_source_read = any(storages(node) & source for node in read)
        if older & read or source & (given - target | changed) or (is_source_read and target & changed):
            raise Escape("it swaps or shares a tensor's memory through `.data`")
