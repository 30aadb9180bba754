"""How outputs lie in memory: the order of their dims, and what they share with an input or with another output.

    return hidden, hidden[:, 0]        return out, self.memory[:rows]        self.prototypes = self.weight.detach()

All of a program's results are new tensors. The runtime takes these views again, so a write to one shows in the other.
"""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from itertools import combinations, takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from autopar import _torch, ops
from autopar.frontend.functionalize import is_mutation
from autopar.ir.graph import map_leaves
from autopar.ir.sizes import hint

aten = torch.ops.aten


@dataclass(frozen=True)
class View:
    """How to take one output from another tensor of the call."""

    base: int
    """The place of an input, or the port of an output."""
    is_of_input: bool
    steps: tuple[tuple[Any, Any, Any], ...]
    """Each an operator, and its positional and named arguments after the tensor."""
    is_detached: bool
    keeps_rows: bool
    """Whether each of its rows is a view of the same row of the base."""
    is_alias: bool = False
    """Whether it shares only the base's memory, and its gradient goes to the program."""

    def of(self, base: Tensor, resolve: Callable[[Any], Any] | None, has_own_rows: bool) -> Tensor:
        """The output. `resolve` gives symbols their values. The base may have only this rank's rows."""
        x = base.detach() if self.is_detached else base
        for op, *arguments in self.steps:
            args, kwargs = map_leaves(arguments, resolve) if resolve else arguments
            if has_own_rows and op in (aten.view.default, aten.expand.default):
                args = [[len(x), *args[0][1:]]]
            x = (torch.reshape if op is aten.view.default else op)(x, *args, **kwargs)  # strides may differ
        return x


@dataclass(frozen=True)
class SharedBase:
    """The tensor in which outputs overlap of which neither is a view of the other, as `h[:, 1:]` and `h[:, :-1]` do.

    The program returns it too, only for them to be taken from.
    """

    tensor: Tensor
    """The model's own is gone by the end of the call, so this one is taken from the `root` again."""
    root: Tensor
    path: list[fx.Node]
    """Of the model's own."""
    has_rows: bool
    """Whether the caller gets all those outputs, and they have its rows."""


def find_views(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    shared: Sequence[SharedBase],
    intermediates: Container[int],
    may_have_hooks: bool,
) -> dict[int, View]:
    """The views among a trace's outputs, by port. Each comes after the output that it is taken from.

    The gradient of one of the `intermediates` must stay the program's, and so must one that a hook may change.
    """
    fakes = {port: x for port, x in enumerate(outputs) if isinstance(x, _torch.FakeTensor)}
    counts = Counter(map(_torch.storage_id, [*inputs, *fakes.values()]))
    paths = {port: _path(x) for port, x in fakes.items() if counts[_torch.storage_id(x)] > 1}
    added = {port: base for base in shared for port, x in fakes.items() if x is base.tensor}
    paths |= {port: base.path for port, base in added.items()}
    roots = {path[0] for path in paths.values()}
    bases = [
        (place, True, x, path) for place, x in enumerate(inputs if paths else ()) if (path := _path(x))[0] in roots
    ]
    found = {}
    for port in sorted(paths, key=lambda port: (len(paths[port]), not outputs[port].requires_grad)):
        x, path = outputs[port], paths[port]
        views = []
        for index, is_input, base, start in bases:
            if path[: len(start)] != start or (is_input and x.requires_grad and not base.is_leaf):
                continue
            source = added[index].root if index in added and not is_input else base
            is_free = not x.requires_grad or (port not in intermediates and not may_have_hooks and _leads_to(x, source))
            steps = tuple(map(_step, path[len(start) :]))
            keeps_rows = all(_has_rows_of(node.meta["val"], base) for node in path[len(start) :])
            is_detached, is_alias = x is not base and not x.requires_grad, not (x is base or is_free)
            views.append(View(index, is_input, steps, is_detached, keeps_rows, is_alias))
        if views:
            found[port] = min(views, key=lambda view: view.is_alias)
        bases.append((port, False, x, path))
    return found


def find_orders(outputs: Sequence[Tensor]) -> dict[int, tuple[int, ...]]:
    """By port, the dims of each transposed output, from the outermost in memory. A program's results are contiguous.

    Attention's result lies as its kernel chooses, which a trace does not know.
    """
    found = {}
    for port, x in enumerate(outputs):
        strides = {dim: hint(x.stride(dim)) for dim in range(x.ndim) if hint(x.size(dim)) > 1 and hint(x.stride(dim))}
        moved = dict(zip(strides, sorted(strides, key=lambda dim: -strides[dim]), strict=True))
        if list(moved.values()) != list(moved) and not (isinstance(x, _torch.FakeTensor) and _is_attentions(x)):
            found[port] = tuple(moved.get(dim, dim) for dim in range(x.ndim))
    return found


def find_expanded(outputs: Sequence[Tensor]) -> dict[int, tuple[int, ...]]:
    """By port, the dims along which an output repeats its memory."""
    found = {}
    for port, x in enumerate(outputs):
        dims = tuple(dim for dim in range(x.ndim) if hint(x.size(dim)) > 1 and not hint(x.stride(dim)))
        if dims and isinstance(x, _torch.FakeTensor) and any(node.target is aten.expand.default for node in _path(x)):
            found[port] = dims
    return found


def _is_attentions(x: Tensor) -> bool:
    maker: Any = _path(x)[0]
    return maker.target is operator.getitem and maker.args[0].target in (ops.attention, ops.general_attention)


def shared_bases(outputs: Sequence[Tensor], inputs: Sequence[Tensor], returned: int) -> list[SharedBase]:
    """One for each set of outputs that overlap. The caller gets the first `returned` outputs."""
    given, groups = set(map(_torch.storage_id, inputs)), defaultdict[int, list[int]](list)
    for port, x in enumerate(outputs):
        if isinstance(x, _torch.FakeTensor) and _torch.storage_id(x) not in given:
            groups[_torch.storage_id(x)].append(port)
    found = []
    for ports in (ports for ports in groups.values() if len(ports) > 1):
        root = next((root for port in ports if (root := _torch.base_of(outputs[port])) is not None), None)
        paths = {port: _path(outputs[port]) for port in ports}
        tops = [port for port in ports if not any(_extends(paths[port], other) for other in paths.values())]
        pairs = ((outputs[a], outputs[b]) for a, b in combinations(tops, 2) if paths[a] != paths[b])
        if root is None or not any(_may_overlap(a, b, root) for a, b in pairs):
            continue
        path = [node for node, *others in takewhile(lambda x: len(set(x)) == 1, zip(*paths.values(), strict=False))]
        path = path if isinstance(path[-1].meta["val"], Tensor) else path[:-1]
        if path[: len(start := _path(root))] == start:
            with torch.enable_grad():
                x = View(0, False, tuple(map(_step, path[len(start) :])), False, False).of(root, None, False)
            has_rows = all(port < returned and _has_rows_of(outputs[port], x) for port in ports)
            found.append(SharedBase(x, root, path, has_rows))
    return found


def _extends(path: list[fx.Node], other: list[fx.Node]) -> bool:
    return len(path) > len(other) and path[: len(other)] == other


def _may_overlap(a: Tensor, b: Tensor, base: Tensor) -> bool:
    """By the range of indices that each covers along each of the base's dims."""
    dims = sorted(zip(map(hint, base.stride()), map(hint, base.shape), strict=True), reverse=True)
    dims = [(stride, size) for stride, size in dims if size > 1 and stride]

    def indices(offset: int) -> np.ndarray:
        found = []
        for stride, _ in dims:
            index, offset = divmod(offset, stride)
            found.append(index)
        return np.array(found)

    def box(x: Tensor) -> tuple[np.ndarray, np.ndarray]:
        first = indices(hint(x.storage_offset()))
        steps = zip(map(hint, x.stride()), map(hint, x.shape), strict=True)
        return first, first + sum(indices(stride) * (size - 1) for stride, size in steps)

    (first, last), (other_first, other_last), sizes = box(a), box(b), [size for _, size in dims]
    wraps_around = (last >= sizes).any() or (other_last >= sizes).any()
    return bool(wraps_around or ((first <= other_last) & (other_first <= last)).all())


def _has_rows_of(view: Tensor | Sequence[Tensor], base: Tensor) -> bool:
    def rows(x: Tensor) -> list[int]:
        return [hint(n) for n in (*x.shape[:1], *x.stride()[:1])]

    return all(x.ndim and rows(x) == rows(base) for x in ([view] if isinstance(view, Tensor) else view))


def _path(x: Tensor) -> list[fx.Node]:
    """The node that has made the tensor's memory, and then the views that lead to the tensor."""
    node: Any = _torch.node_of(x)
    views: list[fx.Node] = []
    while True:
        taken = node.args[0].target if node.target is operator.getitem else node.target
        if node.target in (aten.detach.default, aten.alias.default) or _writes_values(node):
            node = node.args[0]
        elif getattr(taken, "is_view", False) and taken not in (aten.as_strided.default, aten.lift_fresh.default):
            views.append(node)
            node = node.args[0]
        else:
            return [node, *reversed(views)]


def _writes_values(node: fx.Node) -> bool:
    """Whether it returns its first operand, with other values and the same shape."""
    op: Any = node.target
    is_in_place = is_mutation(node) and op.overloadpacket.__name__.endswith("_") and isinstance(node.args[0], fx.Node)
    return is_in_place and torch.Tag.inplace_view not in op.tags


def _step(node: fx.Node) -> tuple[Any, Any, Any]:
    args, kwargs = fx.node.map_arg((node.args[1:], node.kwargs), lambda size: size.meta["val"])
    return node.target, [list(x) if isinstance(x, list) else x for x in args], dict(kwargs)


def _leads_to(x: Tensor, base: Tensor) -> bool:
    """Whether autograd passes the view's gradient to `base` by torch's own formulas."""
    node: Any = x.grad_fn
    while node is not None and _torch.function_class(node) is None and len(node.next_functions) == 1:
        node, number = node.next_functions[0]
        if getattr(node, "variable", None) is base or (node is not None and (node, number) == _edge(base)):
            return True
    return False


def _edge(x: Tensor) -> tuple[object, int]:
    return x.grad_fn, x.output_nr
