"""Removing mutation from a traced graph.

Only the operators on memory that is written to run again, under torch's functionalization. The rest are copied,
which is far quicker.
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from autopar import _torch
from autopar.frontend.hints import Escape
from autopar.frontend.origin import Origin, origin
from autopar.ir.graph import leaves
from autopar.ops.pure import pure_form, written_by

aten = torch.ops.aten

_TRANSPOSES = (aten.t_.default, aten.transpose_.default)
_SAFE_SPLITS = {
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
}


def is_mutation(node: fx.Node) -> bool:
    return isinstance(node.target, _torch.OpOverload) and _torch.schema(node.target).is_mutable


def functionalize(module: fx.GraphModule) -> fx.GraphModule:
    """An equal graph whose only mutations are one `copy_` into each input that changes, at the end."""
    mutations = list(filter(is_mutation, module.graph.nodes))
    if not mutations:
        return module
    if any(node.target in (aten.unfold.default, *_TRANSPOSES) for node in module.graph.nodes):
        _check_writes(mutations)
    written = set[int]().union(*(storages(other) for node in mutations for other in targets(node)))
    _declare_splits(module.graph, written)
    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    mode = next(x.fake_mode for node in module.graph.nodes if isinstance(x := node.meta.get("val"), _torch.FakeTensor))
    with torch.no_grad(), _torch.without_autocast(), _torch.enable_python_dispatcher():
        fakes = [x.new_empty_strided(x.shape, x.stride()) for x in inputs]
        return _torch.trace(_Functionalizer(module, written).run, fakes, mode=mode)


def _declare_splits(graph: fx.Graph, written: set[int]) -> None:
    """Functionalization takes the results of `unsafe_split` for copies. Make them views where that can show.

    It cannot in torch's recurrent cells, which never read the whole again, and so keep their cheaper graph.
    """
    for split in (node for op in _SAFE_SPLITS for node in graph.find_nodes(op="call_function", target=op)):
        if memory := storages(split) & written:
            older = [node for node in graph.nodes if node < split and storages(node) & memory]
            if any(node.op != "call_function" or any(user > split for user in node.users) for node in older):
                split.target = _SAFE_SPLITS[split.target]


def _check_writes(mutations: list[fx.Node]) -> None:
    """Through two kinds of view, torch follows a write wrongly.

    It undoes `unfold` by its gradient, which is zero between the windows. And it replays a view without a later `t_`.
    """
    turned = set[int]()
    for node in mutations:
        for target in targets(node):
            makers = set(_makers(target))
            if aten.unfold.default in makers:
                raise Escape("it writes to a result of `unfold`")
            if node.target in _TRANSPOSES:
                turned |= storages(target) if any(getattr(op, "is_view", False) for op in makers) else set()
            elif turned & storages(target):
                raise Escape("it transposes a view in place, and then writes to its memory")


def _makers(node: fx.Node | None) -> Iterator[Any]:
    """The operators that lead back to the one that has made a node's memory."""
    while node is not None:
        yield node.target
        memory = storages(node)
        node = next((other for other in node.all_input_nodes if storages(other) & memory), None)


class _Functionalizer:
    """Rebuilds a graph inside a new trace, whose nodes inherit the origins of the old."""

    def __init__(self, module: fx.GraphModule, written: set[int]) -> None:
        self._module, self._written, self._origin = module, written, Origin()
        self._copies: dict[fx.Node, fx.Node] = {}
        self._wrapped: dict[fx.Node, Any] = {}
        """For the nodes whose memory is written to, functional tensors."""

    def run(self, *inputs: Tensor) -> Any:
        (graph, root), old = _torch.traced_graph(), self._module.graph
        _torch.on_new_node(lambda node: node.meta.update(origin=self._origin))
        given = dict(zip(old.find_nodes(op="placeholder"), inputs, strict=True))
        for node in old.nodes:
            self._origin, is_written = origin(node), not self._written.isdisjoint(storages(node))
            is_alias = is_written and any(storages(other) & storages(node) for other in node.all_input_nodes)
            if node.op == "output":
                break
            if is_mutation(node) or (node.args[0] in self._wrapped if node.target is operator.getitem else is_alias):
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._operand)
                with _torch.functionalizing():
                    self._wrapped[node] = _run(node.target, args, kwargs)
                continue
            if node.op == "get_attr":
                setattr(root, node.target, getattr(self._module, node.target))
            self._copies[node] = _torch.node_of(given[node]) if node in given else graph.node_copy(node, self._latest)
            if is_written and isinstance(node.meta["val"], Tensor):
                self._wrapped[node] = _torch.to_functional(given[node] if node in given else self._operand(node))
        results = fx.node.map_arg(node.args[0], self._result)
        for source in (node for node in self._wrapped if node.op in ("placeholder", "get_attr")):
            x = given[source] if source in given else getattr(self._module, str(source.target))
            if (new := _torch.from_functional(self._wrapped[source])) is not x:
                x.copy_(new)
        return results

    def _result(self, node: fx.Node) -> Tensor:
        """A view of memory that has changed is taken again only now. A gradient's belongs to backward all the same."""
        outer, self._origin = self._origin, origin(node) if origin(node).backward else self._origin
        result = _torch.from_functional(self._operand(node))
        self._origin = outer
        return result

    def _operand(self, node: fx.Node) -> Any:
        if node in self._wrapped:
            return self._wrapped[node]
        if node.op == "get_attr":
            return getattr(self._module, str(node.target))
        return _torch.tracked(node.meta["val"], self._copies[node])

    def _latest(self, node: fx.Node) -> fx.Node:
        if node in self._wrapped:
            return _torch.node_of(_torch.from_functional(self._wrapped[node]))
        return self._copies[node]


def _run(op: Any, args: Any, kwargs: Any) -> Any:
    """Call an operator under functionalization. Torch has no pure form of another library's, but has one of `copy_`."""
    if (pure := pure_form(op)) is op:
        return op(*args, **kwargs)
    found, named, count = (
        pure(*args, **kwargs),
        _torch.named_arguments(op, args, kwargs),
        len(_torch.schema(op).returns),
    )
    results = found if isinstance(found, tuple) else (found,)
    for each, new in zip(written_by(op), results[count:], strict=True):
        if new is not None:
            named[each.name].copy_(new)
    return results[0] if count == 1 else results[:count]


def targets(node: fx.Node) -> list[fx.Node]:
    """What a mutation writes to."""
    named = _torch.named_arguments(node.target, node.args, node.kwargs)  # type: ignore[arg-type]
    found: list[fx.Node] = []
    fx.node.map_arg([named[each.name] for each in written_by(node.target)], found.append)
    return found


def storages(node: fx.Node) -> set[int]:
    """The ids of the storages of a node's results."""
    return {_torch.storage_id(x) for x in leaves(node.meta.get("val")) if isinstance(x, Tensor)}
