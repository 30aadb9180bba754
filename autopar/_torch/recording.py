"""Recording autopar's own code as a graph.

`make_fx` is built for any model: it patches `nn.Module`, follows constants, and makes nodes of sizes. The emitter needs
none of that, and the planner has it write thousands of small graphs.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils._python_dispatch import TorchDispatchMode, autograd_would_have_decomposed

from autopar._torch.fake_cache import call_on_fakes
from autopar._torch.tracing import on_fakes

aten = torch.ops.aten


def graph_module(root: Any, graph: fx.Graph) -> fx.GraphModule:
    """One whose Python code is written only if it is needed."""
    return _LazyGraphModule(root, graph)


class Recording(TorchDispatchMode):
    """Each node has its fake result as `meta["val"]`. Symbolic sizes stay in the graph as constants."""

    def __init__(self, definitions: Mapping[Any, Callable[..., Any]]) -> None:
        """`definitions` stand in for operators, unless they return NotImplemented."""
        super().__init__()
        self._definitions, self._graph = definitions, fx.Graph()
        self._constants: dict[str, Tensor] = {}
        self._nodes: dict[int, tuple[Tensor, fx.Node]] = {}
        """By the id of a tensor, which is kept alive."""

    def run(self, function: Callable[..., Any], fakes: Sequence[Tensor], mode: FakeTensorMode) -> fx.GraphModule:
        """Under the fakes' mode, or `mode` if there are none."""
        for index, x in enumerate(fakes):
            self._bind(self._graph.placeholder(f"arg{index}"), x)
        with on_fakes(fakes[0].fake_mode if fakes else mode), self:  # type: ignore[attr-defined]
            results = function(*fakes)
        self._graph.output(self._argument(results))
        return graph_module(self._constants, self._graph)

    def node_of(self, x: Tensor) -> fx.Node:
        if id(x) not in self._nodes:
            self._constants[name := f"constant{len(self._constants)}"] = x
            self._bind(self._graph.create_node("get_attr", name), x)
        return self._nodes[id(x)][1]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or each operator would pay for leaving Dynamo, which is not running

    def __torch_dispatch__(self, op: OpOverload, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.prim.device.default:
            return getattr(args[0], "fake_device", None) or op(*args, **kwargs)
        if (result := self._replaced(op, args, kwargs)) is not NotImplemented:
            return result
        op = aten.lift_fresh_copy.default if op is aten.lift_fresh.default else op
        result = call_on_fakes(op, args, kwargs)
        if op is aten.detach.default:  # as a constructor calls it
            self._nodes[id(result)] = result, self.node_of(args[0])
        elif result is None or isinstance(result, Tensor | list | tuple):
            given = self._argument(tuple(args)), {name: self._argument(x) for name, x in kwargs.items()}
            self._bind(self._graph.create_node("call_function", op, *given, op.overloadpacket.__name__), result)
        return result

    def _replaced(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """Inside a definition, composite operators arrive whole."""
        result = NotImplemented
        if op in self._definitions:
            with self:
                result = self._definitions[op](*args, **kwargs)
        if result is NotImplemented and op._can_decompose() and autograd_would_have_decomposed(op, args):
            with self:
                result = op.decompose(*args, **kwargs)
        return result

    def _argument(self, item: Any) -> Any:
        if isinstance(item, list | tuple):
            return (list if isinstance(item, list) else tuple)(map(self._argument, item))
        return self.node_of(item) if isinstance(item, Tensor) else item

    def _bind(self, node: fx.Node, value: Any) -> None:
        node.meta["val"] = value
        if isinstance(value, Tensor):
            self._nodes[id(value)] = value, node
        for index, item in enumerate(value if isinstance(value, list | tuple) else ()):
            self._bind(self._graph.call_function(operator.getitem, (node, index)), item)
