"""Fake tensors, `make_fx`, functionalization, and what operators and modules say of themselves."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch._decomp import core_aten_decompositions
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.fx import GraphModule
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot, make_fx, track_tensor_tree
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes

from autopar._torch.autograd import without_autocast
from autopar._torch.fake_cache import Fakes
from autopar._torch.fakes import FakeMaker
from autopar._torch.quick_nodes import add_inputs, make_nodes_quickly
from autopar._torch.sizes import SizeEnvironment, environment_of

DATA_DEPENDENT_ERRORS = (DataDependentOutputException, DynamicOutputShapeException, GuardOnDataDependentSymNode)
BAD_VALUES = re.compile(r"out of (range|bounds)|ZeroDivisionError|linalg\.|^(multinomial|ctc_loss|pack_padded)")
"""In the error of an operator that is given a bad index, class, divisor, matrix, probability or length."""
WROTE_TO_LEAF = re.compile("leaf Variable that requires grad is being used in an in-place")
LOOKED_AT_VALUE = re.compile(r"_local_scalar_dense|get value out of a tracing tensor|\.numpy\(\)|\.tolist\(\)")


def fake_mode(environment: SizeEnvironment | None = None) -> FakeTensorMode:
    return Fakes(environment.shapes if environment else None)


@contextlib.contextmanager
def on_fakes(mode: FakeTensorMode) -> Iterator[None]:
    """The meta kernels in C++ would fix a symbolic size to its present value."""
    with mode, enable_python_dispatcher() if environment_of(mode.shape_env) else contextlib.nullcontext():
        yield


def trace(
    function: Callable[..., Any], fakes: Sequence[Any], decompositions: Any = None, mode: FakeTensorMode | None = None
) -> GraphModule:
    """`make_fx`, under the fakes' mode or else `mode`. Symbolic sizes stay in the graph as constants, not as nodes."""
    mode = fakes[0].fake_mode if fakes else mode or fake_mode()
    symbols = list(environment.symbols.values()) if (environment := environment_of(mode.shape_env)) else []
    is_quick = mode.shape_env is None

    def traced(*args: Any) -> Any:
        if is_quick:
            add_inputs(fakes)
            make_nodes_quickly()
        _deny_fx_tracing()
        results = function(*(fakes if is_quick else args[len(symbols) :]))
        contexts.enter_context(_use_lazy_graph_module(True))  # the module's Python code is seldom needed
        return results

    tracer = make_fx(traced, decompositions, tracing_mode="real", _allow_non_fake_inputs=True)
    with on_fakes(mode), contextlib.ExitStack() as contexts:
        module: GraphModule = tracer() if is_quick else tracer(*symbols, *fakes)
    return _with_sizes_inline(module, len(symbols), environment) if environment else module


def _deny_fx_tracing() -> None:
    """Until the running trace ends. A model may leave work out `if is_fx_tracing()`."""
    flags: Any = torch.fx._symbolic_trace
    if hasattr(flags, "_set_is_fx_tracing"):
        flags._set_is_fx_tracing(False)
    else:
        flags._is_fx_tracing_flag = False


def _with_sizes_inline(module: GraphModule, symbols: int, environment: SizeEnvironment) -> GraphModule:
    graph, kinds = torch.fx.Graph(), torch.SymInt | torch.SymFloat | torch.SymBool | int | float
    found: dict[torch.fx.Node, Any] = {}
    for index, node in enumerate(module.graph.nodes):
        value = node.meta.get("val")
        if index < symbols or (node.op == "call_function" and isinstance(value, kinds)):
            found[node] = bool(value) if isinstance(value, torch.SymBool) else value
            environment.symbols.update({value.node.expr: value} if isinstance(value, torch.SymFloat) else {})
        else:
            found[node] = graph.node_copy(node, found.__getitem__)
    return GraphModule(module, graph)


@contextlib.contextmanager
def clean_slate() -> Iterator[None]:
    """Leave the caller's modes, autocast and autograd behind, to trace or compile something of our own."""
    with without_dispatch_modes(), without_autocast(), torch.inference_mode(False), torch.no_grad():
        yield


def decomposition(op: OpOverload) -> Callable[..., Any] | None:
    return _core_decompositions().get(op)


@functools.cache
def _core_decompositions() -> dict[Any, Callable[..., Any]]:
    return dict(core_aten_decompositions().materialize())


def is_under_dispatch_mode() -> bool:
    """As while a model is traced."""
    return torch._C._len_torch_dispatch_stack() > 0


def on_new_node(callback: Callable[[torch.fx.Node], None]) -> None:
    """From inside a traced function: call `callback` on each node that the trace adds from now on."""
    tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]
    create = tracer.create_node

    def create_node(*args: Any, **kwargs: Any) -> torch.fx.Node:
        node: torch.fx.Node = create(*args, **kwargs)
        callback(node)
        return node

    tracer.create_node = create_node


def node_of(tensor: torch.Tensor) -> torch.fx.Node:
    """From inside a traced function: the node that computes `tensor`."""
    return get_proxy_slot(tensor, get_proxy_mode().tracer).proxy.node  # type: ignore[union-attr]


def follow(number: torch.SymInt | torch.SymFloat) -> None:
    """From inside a traced function: let operators take a symbol that is newer than the trace."""
    tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]
    track_tensor_tree(number, tracer.create_proxy("call_function", int, (), {}), constant=None, tracer=tracer)


def tracked(fake: torch.Tensor, node: torch.fx.Node) -> torch.Tensor:
    """From inside a traced function: `fake`, as the value of a node that was added by hand."""
    tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]
    return track_tensor_tree(fake, torch.fx.Proxy(node, tracer), constant=None, tracer=tracer)


def constant_on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """From inside a traced function: a CPU fake for a real tensor of any device, which the graph holds where it is."""
    node = get_proxy_mode().tracer.create_arg(tensor)  # type: ignore[union-attr]
    fake = FakeMaker.of(torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)).like(tensor)
    return torch.ops.aten.alias.default(tracked(fake, node))  # type: ignore[no-any-return, arg-type]


@contextlib.contextmanager
def functionalizing() -> Iterator[None]:
    torch._enable_functionalization(reapply_views=True)
    try:
        yield
    finally:
        torch._disable_functionalization()


def to_functional(tensor: torch.Tensor) -> torch.Tensor:
    return torch._to_functional_tensor(tensor)


def from_functional(tensor: torch.Tensor) -> torch.Tensor:
    """Its value now. Any other tensor stays as it is."""
    if not torch._is_functional_tensor(tensor):
        return tensor
    with functionalizing():
        torch._functionalize_sync(tensor)
    return torch._from_functional_tensor(tensor)


@functools.cache
def fake_attributes() -> frozenset[str]:
    """The names under which torch keeps its own data in a fake tensor. `mark_static_address` only advises Dynamo."""
    with clean_slate(), fake_mode():
        own = vars(torch.nn.Parameter(torch.empty(0, device="cpu")))
    return frozenset((*own, *dir(FakeTensor), *FakeTensor.__annotations__, "_dynamo_static_input_type"))


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that autograd takes it to be a view of, if any."""
    return tensor._base


def stand_in(like: Any, shape: Sequence[int]) -> torch.Tensor:
    """A fake tensor that no trace knows of. It is far quicker to make than an operator's result."""
    with without_dispatch_modes():
        return FakeTensor(like.fake_mode, torch.empty(shape, dtype=like.dtype, device="meta"), like.fake_device)


@contextlib.contextmanager
def outside_trace() -> Iterator[None]:
    """From inside a traced function: compute with real tensors meanwhile."""
    with contextlib.ExitStack() as stack:
        for _ in range(torch._C._len_torch_function_stack()):
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        stack.enter_context(without_dispatch_modes())
        stack.enter_context(no_python_dispatcher())
        stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.ADInplaceOrView, False))
        yield


@contextlib.contextmanager
def conversions_seen(see: Callable[[torch.nn.Module, Callable[..., torch.Tensor]], bool]) -> Iterator[None]:
    """`module.to(...)`, `.float()` and their kin do nothing meanwhile, if `see(module, convert)` says so."""
    original = torch.nn.Module._apply

    def apply(module: torch.nn.Module, convert: Any, recurse: bool = True) -> torch.nn.Module:
        return module if see(module, convert) else original(module, convert, recurse)

    torch.nn.Module._apply = apply  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        torch.nn.Module._apply = original  # type: ignore[method-assign]


@contextlib.contextmanager
def lists_seen() -> Iterator[None]:
    """A fake's `tolist` comes to torch function modes meanwhile, in place of reading its elements one by one."""
    original, FakeTensor.tolist = FakeTensor.tolist, torch.Tensor.tolist  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        FakeTensor.tolist = original  # type: ignore[method-assign]


def convert(module: torch.nn.Module, conversion: Callable[..., torch.Tensor]) -> None:
    module._apply(conversion)


def traced_graph() -> tuple[torch.fx.Graph, torch.nn.Module]:
    """From inside a traced function: the graph so far, and the module that holds its constants."""
    tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]
    return tracer.graph, tracer.root


def function_class(grad_fn: object) -> type | None:
    """The `torch.autograd.Function` that a node of the autograd graph comes from, if it is one in Python."""
    return getattr(grad_fn, "_forward_cls", None)


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def named_arguments(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of a call by its name in the schema, defaults included."""
    defaults = {parameter.name: parameter.default_value for parameter in op._schema.arguments}
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def out_of_place(op: OpOverload) -> OpOverload | None:
    """`add.Tensor` for `add_.Tensor`."""
    name = op.overloadpacket.__name__
    packet = getattr(torch.ops.aten, name[:-1], None) if name.endswith("_") else None
    return getattr(packet, op._overloadname, None)


def overload_of(operator: Any) -> Any:
    """The ATen-style operator behind the result of `torch.library.custom_op`; anything else as it is."""
    return getattr(operator, "_opoverload", operator)


def module_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts that hold a module's own parameters and buffers."""
    return module._parameters, module._buffers


def has_hooks(module: torch.nn.Module) -> bool:
    return any((module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks))


def module_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    tables = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return [hook for table in tables for hook in table.values()]


def caches_parametrizations() -> bool:
    return bool(torch.nn.utils.parametrize._cache_enabled)


def global_hooks() -> dict[str, Any]:
    """The tables of the hooks that run around every module's forward and backward."""
    names = vars(torch.nn.modules.module)
    return {name: item for name, item in names.items() if name.startswith(("_global_forward", "_global_backward"))}


@contextlib.contextmanager
def checkpointing_ignored(
    around: Callable[[Sequence[Any]], contextlib.AbstractContextManager[None]], reentrant: Callable[[Any, Any], Any]
) -> Iterator[None]:
    """Make both forms of `torch.utils.checkpoint` plain calls in `around`, even through references taken earlier.

    `around` gets the contexts of a `context_fn`. The reentrant form is `reentrant(function, args)`.
    """

    class Reentrant:
        @staticmethod
        def apply(function: Callable[..., Any], _preserve_rng: bool, *args: Any) -> Any:
            with around(()):
                return reentrant(function, args)

    def non_reentrant(*args: Any, context_fn: Any = None, **_kwargs: Any) -> Iterator[None]:
        context_fn = context_fn or (args[2] if len(args) > 2 and callable(args[2]) else tuple)  # it is third, or named
        with around(context_fn()):
            yield

    names = vars(torch.utils.checkpoint)
    plain: dict[str, Any] = {name: non_reentrant for name in names if "without_reentrant_generator" in name}
    plain["CheckpointFunction"] = Reentrant
    originals = {name: names[name] for name in plain}
    names.update(plain)
    try:
        yield
    finally:
        names.update(originals)
