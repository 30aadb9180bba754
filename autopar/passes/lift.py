"""From the captured FX graph to nodes that each have a rule, or run replicated.

For each operator, the first of these that applies: it is a view, or a constant fill; autopar rewrites it;
it has a rule; PyTorch decomposes it; it runs replicated.
"""

import contextlib
import functools
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx

from autopar import _torch, ops
from autopar.analysis.rules import Bottleneck, find_rule, operator_of
from autopar.analysis.rules.table import PURE_NAMESPACES
from autopar.errors import CaptureError, Uncompilable
from autopar.frontend.captured import Capture
from autopar.frontend.functionalize import functionalize
from autopar.frontend.origin import Origin
from autopar.ir.graph import Call, Node, Role, Slot, TensorType, Use, Value
from autopar.ir.sizes import Symbols, fake_mode, is_same
from autopar.passes.attention import with_mask_read
from autopar.passes.calls import describe_call, with_defaults
from autopar.passes.editing import without_dead
from autopar.passes.masks import MaskReader, Reading, stack_marks
from autopar.passes.rewrites import REWRITES
from autopar.passes.strided import STRIDED, without_strides
from autopar.passes.views import as_views, reshape

aten = torch.ops.aten

_FILLS = dict.fromkeys(("zeros", "empty", "empty_strided", "empty_permuted", "zero"), 0) | {"ones": 1}
_FILLS_BY_ARGUMENT = frozenset(("full", "scalar_tensor", "fill"))


@dataclass
class Lifted:
    """The nodes of a captured step, before they are cut into regions."""

    nodes: dict[Node, Origin] = field(default_factory=dict)
    """In the order in which they run. Sources and sinks have yet to be placed."""
    constants: list[Tensor] = field(default_factory=list)
    """Further inputs, after the capture's."""
    used: list[int] = field(default_factory=list)
    """The input at each port. Those that go unused have none, so that calls which differ only in them share a graph."""
    decomposed: Counter[str] = field(default_factory=Counter)


def lift(capture: Capture, shares_marks: bool = False) -> Lifted:
    """Turn a capture's FX graph into nodes that own memory, with its views folded into their edges."""
    return _Lifter(capture, shares_marks).run()


class _Lifter:
    """Walks the FX graph once, with a `Use` for each tensor."""

    def __init__(self, capture: Capture, shares_marks: bool) -> None:
        self.capture, self.shares_marks = capture, shares_marks
        self.lifted = Lifted()
        self.origin = Origin()
        self.names: Counter[str] = Counter()
        self.ports: dict[Value, int] = {}
        self.constants: dict[int, Use] = {}
        self.known: dict[Any, list[Use]] = {}
        self.expansions: dict[tuple[Call, Any], fx.GraphModule | None] = {}
        self.expanding: list[Call] = []
        self.calls: dict[fx.Node, Call] = {}
        """Those of FX nodes that may come again: the nodes of an expansion, or the originals of a block's copies."""
        self.views: dict[tuple[Call, tuple[Call, ...]], list[tuple[Call, ...]]] = {}
        """For a call and the views of its first operand, the views that its results are; none if it computes."""
        self.seeds = 0
        self.producer: dict[Value, Node] = {}
        self.literals: dict[Value, Any] = {}
        """The values of the constants that `torch.tensor` has made of numbers."""
        self.masks = MaskReader(self.producer, self.literals, capture.symbols)
        self.marks: dict[Hashable, list[Use]] = {}

    def run(self) -> Lifted:
        capture, inputs = self.capture, []
        self.placeholders = [node.meta["val"] for node in capture.module.graph.find_nodes(op="placeholder")]
        for port, (name, fake) in enumerate(zip(capture.names, self.placeholders, strict=True)):
            role = Role.PARAMETER if port < capture.parameters else Role.INPUT
            inputs.append(self.source(name, role, TensorType.of(fake), port))
            self.ports[inputs[-1].value] = port
        results = self.inline(capture.module, inputs)
        outputs, gradients = results[: len(capture.reach)], results[len(capture.reach) :]
        for port, use in enumerate(outputs):
            self.sink(f"output{port}", Role.OUTPUT, use, port)
        for port, use in enumerate(gradients):
            if use is not None:
                self.sink(f"{capture.names[port]}.grad", Role.GRADIENT, use, port)
        if not (nodes := without_dead(self.lifted.nodes)):
            raise Uncompilable("it neither returns nor changes a tensor")
        by_input = [node for node in nodes if node.role in (Role.PARAMETER, Role.INPUT, Role.UPDATE, Role.GRADIENT)]
        used = sorted({node.port for node in by_input})
        number = {port: index for index, port in enumerate(used)}
        renumbered = {node: replace(node, port=number[node.port]) for node in by_input}
        return replace(self.lifted, nodes={renumbered.get(node, node): nodes[node] for node in nodes}, used=used)

    def inline(self, module: fx.GraphModule, inputs: Sequence[Use]) -> Any:
        """Lift a graph's nodes on these inputs, and return its results."""
        found: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if module is self.capture.module:
                self.origin = node.meta.get("origin", self.origin)
            if node.op == "get_attr":
                found[node] = self.constant(tensor := getattr(module, str(node.target)))
                if not tensor.ndim and all(user.target is aten.lift_fresh_copy.default for user in node.users):
                    with _torch.clean_slate():
                        self.literals[found[node].value] = tensor.item()
            elif node.target is operator.getitem:
                source, index = fx.node.map_arg(node.args, found.__getitem__)  # type: ignore[misc]
                found[node] = source[index]
            elif node.op == "call_function":
                found[node] = self.operator(node, found)
        return fx.node.map_arg(module.graph.output_node().args[0], found.__getitem__)

    def operator(self, node: fx.Node, found: Mapping[fx.Node, Any]) -> Any:
        """Lift one call of an operator, and return its results. `found` has those of the earlier nodes."""
        original = node.meta.get("original", node)
        if call := self.calls.get(original):
            operands: list[fx.Node] = []
            fx.node.map_arg(node.args, operands.append)
            uses = [found[operand] for operand in operands]
            if tuple(use.type for use in uses) == call.operands:
                return self.results(node, call, uses)
        op: Any = node.target
        args: Any
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), found.__getitem__)
        given = args
        if not isinstance(op, _torch.OpOverload):
            raise self.refusal(f"it calls {op}, which is not a plain operator")
        if op.namespace == "profiler" or op is aten._assert_tensor_metadata.default:
            return None
        if op.namespace not in PURE_NAMESPACES and not _torch.schema(op).returns:
            raise Uncompilable(f"it calls {op} only for its effects, at {self.origin.line}")
        if op is aten.copy_.default:
            return self.update(*args[:2])
        if op is ops.tangent:
            return self.source(f"output{args[0]}.grad", Role.TANGENT, TensorType.of(node.meta["val"]), args[0])
        if op is ops.uniform:
            self.seeds += 1
            args = [self.source(self.name("seed"), Role.SEED, TensorType((), torch.int64), self.seeds - 1), args[1]]
        if op is aten.index.Tensor:
            args = [args[0], _without_row_index(args[0], args[1], self.producer)]
        value = node.meta.get("val")
        returns = list(value) if isinstance(value, list | tuple) else [value]
        if operator_of(op).bottleneck is Bottleneck.ATTENTION:
            *args, window = self.with_marks(_torch.named_arguments(op, args, kwargs)).values()
            call, uses = describe_call(op, args, {"window": window} if window else {}, returns)
        else:
            call, uses = describe_call(op, *with_defaults(op, args, kwargs), returns)
        if args is given and not any(isinstance(x, Use | list | tuple) for x in kwargs.values()):
            self.calls[original] = call
        return self.results(node, call, uses)

    def results(self, node: fx.Node, call: Call, uses: Sequence[Use]) -> Any:
        """As the operator returns them: a `Use` or None, or a list of those."""
        results = self.viewed(call, uses) or self.fill(call) or self.expand(node, call, uses) or self.emit(call, uses)
        if not isinstance(value := node.meta.get("val"), list | tuple):
            return results[0] if results else None
        by_position = dict(zip(call.returned, results, strict=True))
        return [by_position.get(position) for position in range(len(value))]

    def viewed(self, call: Call, uses: Sequence[Use]) -> list[Use]:
        """The results as views of the first operand; none if the call computes something."""
        if not uses:
            return []
        if (key := (call, uses[0].views)) not in self.views:
            results = as_views(call, call.bind(uses)[0])
            self.views[key] = [use.views for use in results or ()]
        return [Use(uses[0].value, views) for views in self.views[key]]

    def with_marks(self, named: dict[str, Any]) -> dict[str, Any]:
        """Attention's arguments, with its mask as marks if it can be read so."""
        named, reading = with_mask_read(named, self.masks, self.producer)
        if reading and reading.bounds:
            named["query_marks"], named["key_marks"] = self.marks_of(reading, named["q"], named["k"])
        if reading and reading.rest:
            types = [term.type for term in reading.rest]
            summed = _trace_on(lambda *terms: [functools.reduce(torch.add, terms)], types, self.capture.symbols)
            (named["mask"],) = self.inline(summed, reading.rest)
        return named

    def marks_of(self, reading: Reading, q: Use, k: Use) -> list[Use]:
        queries, keys = q.type.shape[2], k.type.shape[2]
        if (key := (reading.source, (queries, keys) if self.shares_marks else q)) not in self.marks:
            vectors = [side for bound in reading.bounds for side in (bound.query, bound.key) if isinstance(side, Use)]

            def stack(*tensors: Tensor) -> list[Tensor]:
                marks = stack_marks(reading.bounds, queries, keys, *tensors)
                return [x + 0 for x in marks] if self.shares_marks else marks  # each layer would replay a view

            types = [use.type for use in vectors]
            with self.beside(self.producer[reading.source.value]) if self.shares_marks else contextlib.nullcontext():
                self.marks[key] = self.inline(_trace_on(stack, types, self.capture.symbols), vectors)
        return self.marks[key]

    @contextlib.contextmanager
    def beside(self, anchor: Node) -> Iterator[None]:
        """Put new nodes right after an earlier one, so that the first block to need them stays like the others."""
        nodes, origin, known = self.lifted.nodes, self.origin, self.known
        later = {node: nodes.pop(node) for node in list(nodes)[list(nodes).index(anchor) + 1 :]}
        self.origin, self.known = nodes[anchor], {}
        yield
        self.origin, self.known = origin, known
        nodes.update(later)

    def fill(self, call: Call) -> list[Use] | None:
        """`zeros`, `ones_like` and their kin as one `full`, which reads no operand. None for other calls."""
        name = call.name.removeprefix("new_").removesuffix("_like")
        if call.op.namespace != "aten" or not (name in _FILLS or name in _FILLS_BY_ARGUMENT):
            return None
        value = _FILLS[name] if name in _FILLS else call.args[-1]
        if isinstance(value, Slot):
            return None
        return self.emit(Call(aten.full.default, [list(call.results[0].shape), value], {}, (), call.results, (0,)), [])

    def expand(self, node: fx.Node, call: Call, uses: Sequence[Use]) -> list[Use] | None:
        """Inline the rewrite or decomposition of `call`, if it has one."""
        if call in self.expanding:
            return None
        if call.kwargs.get("generator") is not None:
            raise self.refusal("it draws from a torch.Generator of its own. Leave `generator=` out")
        if call.op in STRIDED:
            traced = node.all_input_nodes[0].meta["val"]
            module = _trace(functools.partial(without_strides, traced), call, self.capture.symbols)
            if module is None:
                raise self.refusal("it calls as_strided on a tensor with gaps in memory. Make that contiguous first")
        else:
            module = self.expansion(call, REWRITES.get(call.op))
            if module is None and find_rule(call) is None:
                module = self.expansion(call, _torch.decomposition(call.op))
                if module is not None:
                    self.lifted.decomposed[call.name] += 1
        if module is None:
            return None
        self.expanding.append(call)
        results: list[Use] = self.inline(module, uses)
        self.expanding.pop()
        return results

    def expansion(self, call: Call, function: Callable[..., Any] | None) -> fx.GraphModule | None:
        if function is not None and (call, function) not in self.expansions:
            self.expansions[call, function] = _trace(function, call, self.capture.symbols)
        return self.expansions.get((call, function))

    def emit(self, call: Call, uses: Sequence[Use]) -> list[Use]:
        """Add a node for the call, unless an equal one is near, and return its results."""
        if torch.Tag.nondeterministic_seeded in call.op.tags:
            raise Uncompilable(f"it draws with {call.op} at {self.origin.line}. Build that from torch.rand or randn")
        if _torch.schema(call.op).is_mutable or call.op.namespace in ("c10d", "_c10d_functional"):
            raise self.refusal(f"{call.op} has side effects. Call it outside the compiled module")
        # Equal work is shared within one module call. Further afield, sharing would tie blocks together.
        calls = self.origin.calls
        if call.op is aten._to_copy.default and len(calls) > 1 and not self.origin.module[-1:].isdigit():
            calls = calls[:-1]  # under autocast, sibling layers cast the same input
        key = (call, tuple(uses), self.origin.backward, calls)
        if key not in self.known or call.op.namespace not in PURE_NAMESPACES:
            name = self.name(call.name)
            several = len(call.results) > 1
            values = tuple(Value(f"{name}[{i}]" if several else name, type) for i, type in enumerate(call.results))
            node = Node(name, Role.COMPUTE, tuple(uses), values, call, -1, self.origin.module, self.origin.line)
            self.lifted.nodes[node] = self.origin
            self.producer.update(dict.fromkeys(values, node))
            self.known[key] = [Use(value) for value in values]
        return self.known[key]

    def constant(self, tensor: Any) -> Use:
        if not isinstance(tensor, Tensor):
            raise self.refusal(f"it passes a {type(tensor).__name__} to an operator")
        if isinstance(tensor, _torch.FakeTensor) or tensor.is_meta:
            raise self.refusal("it reads a tensor that has no values, or that was made out of the tracer's sight")
        if id(tensor) not in self.constants:
            port = len(self.capture.names) + len(self.lifted.constants)
            self.constants[id(tensor)] = self.source(self.name("constant"), Role.INPUT, TensorType.of(tensor), port)
            self.lifted.constants.append(tensor)
        return self.constants[id(tensor)]

    def update(self, target: Use, new: Use) -> Use:
        """A `copy_` into an input, as a sink."""
        port = self.ports.get(target.value)
        if port is None or target.views:
            raise Uncompilable("it changes a tensor in place that is not its own. Register that as a buffer")
        if port >= self.capture.parameters and self.placeholders[port].requires_grad:
            raise self.refusal(f"it changes {self.capture.names[port]}, which requires grad, in place. Clone it first")
        self.sink(f"{self.capture.names[port]}.update", Role.UPDATE, new, port)
        return new

    def source(self, name: str, role: Role, type: TensorType, port: int) -> Use:
        self.names[name] += 1
        name += "'" * (self.names[name] - 1)  # an argument may be named as a parameter is
        node = Node(name, role, results=(Value(name, type),), port=port, module=name.rpartition(".")[0])
        self.lifted.nodes[node] = self.origin
        self.producer[node.results[0]] = node
        return Use(node.results[0])

    def sink(self, name: str, role: Role, use: Use, port: int) -> None:
        self.names[name] += 1
        self.lifted.nodes[Node(name + "'" * (self.names[name] - 1), role, (use,), port=port)] = self.origin

    def name(self, stem: str) -> str:
        stem = f"{self.origin.module}:{'grad.' if self.origin.backward else ''}{stem}"
        self.names[stem] += 1
        return stem if self.names[stem] == 1 else f"{stem}.{self.names[stem] - 1}"

    def refusal(self, reason: str) -> CaptureError:
        where = f" at {self.origin.line}" if self.origin.line else ""
        return CaptureError(f"the model cannot be compiled{where}: {reason}.")


def _without_row_index(x: Use, indices: Sequence[Use | None], producer: Mapping[Value, Node]) -> Sequence[Use | None]:
    """`x[arange(len(x))[:, None], columns[None]]`, as masks are made, is `x[:, columns]`, which splits by row."""
    match indices:
        case [Use() as rows, Use() as columns] if call := producer[rows.value].call:
            counts = call.op is aten.arange.default and all(view.op is aten.reshape.default for view in rows.views)
            wanted = (x.type.shape[0], *[1] * (columns.type.ndim - 1))
            is_outer = is_same(rows.type.shape, wanted) and is_same(columns.type.shape[:1], (1,))
            if counts and is_outer and columns.type.ndim > 1 and columns.type.dtype == torch.int64:
                return [None, reshape(columns, columns.type.shape[1:])]
    return indices


def _trace(function: Callable[..., Any], call: Call, symbols: Symbols | None) -> fx.GraphModule | None:
    """`function` on the arguments of `call`, as a graph from its operands to its results. None if it declines."""
    declined = False

    def run(*operands: Tensor) -> list[Tensor]:
        nonlocal declined
        args, kwargs = call.bind(operands)
        try:
            value = function(*args, **kwargs)
        except _torch.DATA_DEPENDENT_ERRORS:  # torch's own may index with a tensor of no dims
            value = NotImplemented
        if declined := value is NotImplemented:
            return []
        returns = value if isinstance(value, list | tuple) else [value]
        pairs = [(returns[i], type) for i, type in zip(call.returned, call.results, strict=True)]
        declined = any(x.ndim != type.ndim for x, type in pairs)  # torch's gives attention's weights for its statistics
        return [x.to(type.dtype) for x, type in pairs]

    module = _trace_on(run, call.operands, symbols)
    if declined or any(getattr(node.target, "namespace", "") == "prims" for node in module.graph.nodes):
        return None
    with _torch.clean_slate():
        return functionalize(module)


def _trace_on(function: Callable[..., Any], types: Sequence[TensorType], symbols: Symbols | None) -> fx.GraphModule:
    with _torch.clean_slate():
        with fake_mode(symbols) as mode:
            fakes = [torch.empty(type.shape, dtype=type.dtype, device="cpu") for type in types]
        try:
            return _torch.trace(function, fakes, mode=mode)
        except RuntimeError as error:  # torch's own, as for a size that its tracer has not seen being computed
            if symbols is None:
                raise
            raise CaptureError(f"PyTorch cannot trace an operator's rewrite with symbolic sizes: {error}") from error
