"""Replacing attention that a model writes out by the attention operator, as it is traced.

When a call ends in a matmul, softmax_path.py reads the graph back from it. If that is an attention, the call returns
the operator's result in place of its own, and the scores become dead code. Should anything else read them after all,
as when the weights are returned, the model is traced again with that line left as it is.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from autopar import _torch
from autopar.frontend.functionalize import is_mutation, storages, targets
from autopar.frontend.hints import Retrace, Site, TraceHints
from autopar.frontend.lowerings import axes, softmax_path
from autopar.frontend.lowerings.attention import general_attention, is_worth_fusing, padded
from autopar.frontend.lowerings.axes import MOVES, Dim, Dims, Mismatch, digits, require
from autopar.frontend.lowerings.softmax_path import Operand
from autopar.frontend.origin import origin
from autopar.ir.sizes import hint
from autopar.ops.host import BARRIERS
from autopar.ops.scoring import Scoring

aten = torch.ops.aten

MIN_KEYS = 32
"""With fewer, the scores are smaller than the queries, and far smaller than a kernel's tile."""

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_FILLS = {aten.full.default: 1, aten.scalar_tensor.default: 0, aten.new_full.default: 2, aten.full_like.default: 1}
"""The place of the value among the arguments."""


class WrittenAttention:
    """Sees each call of one trace."""

    def __init__(self, device: str, hints: TraceHints, bypassed: set[int], site: Callable[[], Site]) -> None:
        """`bypassed` gets the ids of the tensors through which no gradient flows any more. `site` is the model's."""
        self.device, self._hints, self._bypassed, self._site = device, hints, bypassed, site
        self._builder = _torch.GraphBuilder()
        self.tensors: dict[fx.Node, Tensor] = {}
        """Those that Python has held."""
        self._grad_modes: dict[fx.Node, bool] = {}
        """Of the nodes that a call has made. Autograd's own views, as around a custom `Function`, have none."""
        self._required_grad: dict[fx.Node, bool] = {}
        self._used_with_grad: set[fx.Node] = set()
        self._has_fused = False

    def position(self) -> fx.Node:
        return self._builder.last_node()

    def see(self, start: fx.Node, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
        """`result`, or an equal tensor that the operator makes. `start` was the `position` before the call."""
        if not isinstance(result, Tensor) or _torch.has_saved_tensors_hooks():
            return result
        made = _nodes_after(start)
        self._grad_modes.update(dict.fromkeys(made, torch.is_grad_enabled()))
        for argument in (*args, *kwargs.values()):
            self._hold(argument if isinstance(argument, list | tuple) else [argument])
        if any(node.target is aten.bmm.default for node in made):
            with contextlib.suppress(Mismatch):
                result = self._fused(result)
            self._grad_modes.update(dict.fromkeys(_nodes_after(made[-1]), torch.is_grad_enabled()))
        if (node := self._builder.node_of(result)) is not None:
            self.tensors[node] = result
            self._required_grad.setdefault(node, result.requires_grad)
        return result

    def check_unread(self, graph: fx.Graph) -> None:
        """Raises `Retrace` if the whole step's graph, without mutation, still reads scores that were replaced."""
        live: set[fx.Node] = set()
        for node in reversed(graph.nodes) if self._has_fused else ():
            if node.op == "output" or node.target in BARRIERS or is_mutation(node) or not live.isdisjoint(node.users):
                live.add(node)
        if sites := {node.meta["fused_at"] for node in live if "fused_at" in node.meta}:
            self._hints.unfused |= sites
            raise Retrace

    def is_ordinary(self, node: fx.Node) -> bool:
        """Whether autograd differentiates the node as it would the operator in its place."""
        if self._grad_modes.get(node) != torch.is_grad_enabled():
            return False
        return node not in self._required_grad or self.tensors[node].requires_grad == self._required_grad[node]

    def held(self, node: fx.Node) -> Tensor:
        """One of the `tensors`, unless it has been detached in place since a call used it."""
        require(self.tensors[node].requires_grad or node not in self._used_with_grad)
        return self.tensors[node]

    def _hold(self, items: Iterable[Any]) -> None:
        for x in items:
            if isinstance(x, Tensor) and (node := self._builder.node_of(x)) is not None:
                self.tensors[node] = x
                if x.requires_grad:
                    self._used_with_grad.add(node)

    def _fused(self, result: Tensor) -> Tensor:
        last, views = self._builder.node_of(result), list[fx.Node]()
        while last is not None and last.target in MOVES:
            views.insert(0, last)
            last = last.all_input_nodes[0]
        require(last is not None and last.target is aten.bmm.default and last not in self.tensors)
        assert last is not None
        path = softmax_path.path_to(last.args[0]) or softmax_path.path_to(last.args[1])
        require(path and "fused_at" not in path[0].meta and result.numel())
        assert path is not None
        require((site := self._site()) not in self._hints.unfused)
        with _torch.without_autocast():
            match = _Match(self, path, last)
            new = functools.reduce(lambda x, view: axes.moved(view, x), views, match.output())
        require(new.requires_grad == result.requires_grad)
        path[0].meta["fused_at"], self._has_fused = site, True
        self._bypassed.update(id(self.tensors[node]) for node in match.peeled if node in self._required_grad)
        return new


class _Match:
    """One attention. Making it raises `Mismatch`, unless the operator can stand in for the path."""

    def __init__(self, trace: WrittenAttention, path: list[fx.Node], last: fx.Node) -> None:
        self._trace, self._dtype = trace, last.meta["val"].dtype
        pairs = zip(origin(path[0]).calls, origin(last).calls, strict=False)
        self._scope = tuple(call for call, other in pairs if call is other)
        """The modules that were running throughout. What was made outside may differ for a block's repeats."""
        self.peeled: list[fx.Node] = []
        """The views and casts of operands that are looked through."""
        self._others: list[fx.Node] = []
        """The further nodes that it does not run, but reads or repeats."""
        self._parts = parts = softmax_path.read(path, last, self._number)
        path = [*path, parts.total] if parts.total else path
        keys, is_learned = axes.size_of(parts.keys), any(self._value(x.node).requires_grad for x in parts.terms)
        require(hint(keys) >= MIN_KEYS and all(map(trace.is_ordinary, path)))
        masks = (self._value(x.node) for x in (*parts.terms, *parts.masks))
        require(is_worth_fusing(trace.device, keys, bool(parts.dropout or parts.cap or is_learned), masks))
        require(not (parts.ignored and self._value(parts.ignored).requires_grad))  # its gradient is zero, not None
        dtypes = {path[0].meta["val"].dtype, self._dtype, torch.promote_types(self._dtype, torch.float32)}
        require(dtypes <= set(_FLOATS) and all(node.meta["val"].dtype in dtypes for node in path))
        self._q, self._k, self._v = (self._unexpanded(x) for x in (parts.q, parts.k, parts.v))
        for operand in (*parts.masks, *parts.query_factors, *parts.output_factors, *filter(None, [parts.sinks])):
            self._value(operand.node)
        _check_unwritten([*path, *self.peeled, *self._others, last])

    def output(self) -> Tensor:
        """In place of the last matmul's result."""
        parts, (batch, kv, group, query) = self._parts, self._rows()
        rows, dtype = [batch, [*kv, *group], query], functools.reduce(torch.promote_types, self._dtypes())
        width, value_width = (_beside(x.dims, parts.scores) for x in (parts.q, parts.v))
        q = self._with_factors(axes.arranged(*self._q, [*rows, width]), parts.query_factors, rows)
        k = axes.arranged(*self._k, [batch, kv, parts.keys, width])
        v = axes.arranged(*self._v, [batch, kv, parts.keys, value_width])
        widest = max(k.size(3), v.size(3))
        q, k, v = (padded(x.to(dtype), widest).clone() for x in (q, k, v))  # the model may yet write to its own
        sinks = self._arranged(parts.sinks, rows).clone() if parts.sinks else None
        out = general_attention(q, k, v, self._scoring([*rows, parts.keys]), sinks)[..., : axes.size_of(value_width)]
        out = self._with_factors(out, parts.output_factors, rows)
        if not math.isclose(parts.output_scale, 1, rel_tol=1e-14):
            out = out * parts.output_scale
        out = axes.arranged(out.to(self._dtype), [*rows, value_width], parts.output)
        return out.clone(memory_format=torch.contiguous_format)

    def _dtypes(self) -> list[torch.dtype]:
        return [x.dtype for x, _ in (self._q, self._k, self._v)]

    def _rows(self) -> Dims:
        """The scores' other axes as batch, key heads, the query heads of one of those, and queries.

        Any choice is right in which keys and values vary only along the first two.
        """
        parts = self._parts
        keys, shared = set(digits(parts.keys)), set(digits(*self._k[1], *self._v[1]))
        dims = [[axis for axis in digits(dim) if axis not in keys] for dim in parts.scores]
        of_keys = [own for dim in dims if (own := [axis for axis in dim if axis in shared])]
        kv = of_keys.pop() if of_keys and set(of_keys[-1]).isdisjoint(dims[0]) else []
        own_rows = set(digits(*parts.q.dims[1:])) - shared
        candidates = [dim for dim in reversed(dims) if own_rows.issuperset(dim)]
        count = hint(axes.size_of(parts.keys))
        query = max(candidates, key=lambda dim: ((size := hint(axes.size_of(dim))) == count, size), default=[])
        group = [axis for axis in digits(*dims) if axis not in shared and axis not in query]
        return [digits(*of_keys), kv, group, query]

    def _scoring(self, dims: Dims) -> Scoring:
        """Terms without a gradient go in the mask's place if that is free, where `lift` may read them as marks."""
        parts = self._parts
        terms = [self._term(term, dims) for term in parts.terms]
        masks = [self._arranged(x, dims) if x.factor > 0 else ~self._arranged(x, dims) for x in parts.masks]
        bias = _joined(torch.add, [x for x in terms if masks or x.requires_grad])
        constants = [x for x in terms if not x.requires_grad]
        mask = _joined(torch.logical_and, masks) if masks else _joined(torch.add, constants)
        replaces = parts.replaces if masks else "nothing"
        scoring = Scoring(bias, None, parts.dropout, parts.cap, parts.fill, replaces, safe=parts.sinks is not None)
        return scoring._replace(mask=mask, scale=parts.scale)

    def _term(self, term: Operand, dims: Dims) -> Tensor:
        """One that is to be scaled, or added to another, first gets the dtype in which the model does that."""
        x = self._arranged(term, dims)
        if term.factor != 1 or len(self._parts.terms) > 1 or not x.is_floating_point():
            x = x.to(torch.promote_types(x.dtype, self._parts.terms_dtype))
        return x if term.factor == 1 else x * term.factor

    def _with_factors(self, x: Tensor, factors: Sequence[Operand], rows: Dims) -> Tensor:
        for factor in factors:
            other = self._arranged(factor, rows)[..., None]
            x = x * other if factor.factor > 0 else x / other
        return x

    def _arranged(self, operand: Operand, dims: Dims) -> Tensor:
        return axes.arranged(self._value(operand.node), operand.dims, dims, broadcasts=True)

    def _unexpanded(self, operand: Operand) -> tuple[Tensor, Dims]:
        """An operand of a matmul before its heads were repeated, or it was cast up from the values' dtype."""
        node, dims, passed = operand.node, operand.dims, list[fx.Node]()
        source, widening = (node, dims, 0), None
        while node.target in MOVES and self._is_own(node):
            try:
                earlier = axes.before(node, dims)
            except Mismatch:
                break
            if self._is_widening(node) and not any(map(_is_cast, passed)):
                widening = node
            passed.append(node)
            if widening is node or len(digits(*earlier)) < len(digits(*dims)):
                source = node.all_input_nodes[0], earlier, len(passed)
            node, dims = node.all_input_nodes[0], earlier
        node, dims, count = source
        self.peeled += passed[:count]
        casts = (x.meta["val"].dtype for x in reversed(passed[:count]) if _is_cast(x) and x is not widening)
        return functools.reduce(Tensor.to, casts, self._value(node)), dims

    def _is_widening(self, node: fx.Node) -> bool:
        """The kernels sum in float32 anyway."""
        dtypes = node.all_input_nodes[0].meta["val"].dtype, node.meta["val"].dtype
        return self._dtype.itemsize == 2 and dtypes == (self._dtype, torch.float32)

    def _is_own(self, node: fx.Node) -> bool:
        return origin(node).calls[: len(self._scope)] == self._scope and self._trace.is_ordinary(node)

    def _value(self, node: fx.Node) -> Tensor:
        """A node's tensor. One that lived only inside a call of torch is made again."""
        if node in self._trace.tensors:
            return self._trace.held(node)
        if node.op == "get_attr":
            return getattr(_torch.traced_graph()[1], str(node.target))  # type: ignore[no-any-return]
        require(node.target in MOVES and self._trace.is_ordinary(node))
        self._others.append(node)
        return axes.moved(node, self._value(node.all_input_nodes[0]))

    def _number(self, argument: Any) -> float | None:
        """The value of a number, or of a tensor that the module has filled with one."""
        if not isinstance(argument, fx.Node):
            return argument if type(argument) in (int, float) else None
        if not self._is_own(argument) or getattr(argument.meta.get("val"), "dtype", None) not in _FLOATS:
            return None
        self._others.append(argument)
        if argument.target in MOVES:
            found = self._number(argument.args[0])
        elif argument.target in _FILLS:
            found = self._number(argument.args[_FILLS[argument.target]])
        elif argument.target is aten.lift_fresh_copy.default and not argument.meta["val"].ndim:
            literal = self._value(argument.all_input_nodes[0])
            with _torch.outside_trace():
                found = literal.item()
        else:
            found = None
        return None if found is None else softmax_path.rounded(found, argument)


def _nodes_after(node: fx.Node) -> list[fx.Node]:
    found = []
    while (node := node.next).op != "root":
        found.append(node)
    return found


def _check_unwritten(nodes: Sequence[fx.Node]) -> None:
    """No other node may write to what one of these has read or made, as the operator reads it only after the last."""
    own, waiting, written = set(nodes), set(nodes), set[int]()
    node = nodes[-1]
    while waiting:
        if node in own:
            waiting.remove(node)
            require(all(written.isdisjoint(storages(x)) for x in (node, *node.all_input_nodes)))
        elif is_mutation(node):
            written.update(*map(storages, targets(node)))
        node = node.prev


def _beside(dims: Dims, scores: Dims) -> Dim:
    """The dim of a matmul's operand that the scores lack: its features."""
    known = set(digits(*scores))
    return [axis for axis in digits(*dims) if axis not in known]


def _is_cast(node: fx.Node) -> bool:
    return node.meta["val"].dtype != node.all_input_nodes[0].meta["val"].dtype  # type: ignore[no-any-return]


def _joined(join: Any, tensors: Sequence[Tensor]) -> Tensor | None:
    return functools.reduce(join, tensors).clone() if tensors else None
