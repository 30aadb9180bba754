"""Every private torch API that autopar uses, so that a new torch release breaks one file."""

import contextlib
import datetime
import functools
import math
import re
import warnings
import weakref
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch._decomp import core_aten_decompositions
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot, make_fx, track_tensor_tree
from torch.fx.experimental.sym_node import DynamicInt
from torch.fx.experimental.symbolic_shapes import DimDynamic, GuardOnDataDependentSymNode, ShapeEnv
from torch.fx.experimental.symbolic_shapes import statically_known_true as is_statically_true
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes

__all__ = [
    "DTensorSpec",
    "DynamicInt",
    "FakeTensor",
    "FakeTensorMode",
    "OpOverload",
    "OpOverloadPacket",
    "TorchDispatchMode",
    "enable_python_dispatcher",
    "is_statically_true",
    "without_dispatch_modes",
]

DATA_DEPENDENT_ERRORS = (DataDependentOutputException, DynamicOutputShapeException, GuardOnDataDependentSymNode)
LOOKED_AT_VALUE = re.compile(r"_local_scalar_dense|get value out of a tracing tensor|\.numpy\(\)|\.tolist\(\)")

collectives = torch.ops._c10d_functional

# Tracing


class _Shapes(ShapeEnv):
    """Of two symbols that turn out to be related, the older stays, as a program learns its value first."""

    def _set_replacement(self, a: Any, tgt: Any, msg: str) -> None:
        order = list(self.autopar_environment.symbols)  # type: ignore[attr-defined]
        if (newest := max((a, *tgt.free_symbols), key=order.index)) != a:
            rest = (a - tgt).subs(newest, 0)
            if (slope := (a - tgt - rest) / newest) not in (1, -1):
                return
            a, tgt = newest, -rest * slope
        super()._set_replacement(a, tgt, msg)


class SizeEnvironment:
    """A `ShapeEnv`, which each symbolic size and fake mode made from it leads back to."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.shapes = _Shapes(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False)
        self.shapes.autopar_environment = self  # type: ignore[attr-defined]
        self.symbols: dict[Any, torch.SymInt | torch.SymFloat] = {}
        """By expression. Also each float that a trace has made of them, which a later one could not make again."""
        warnings.filterwarnings("ignore", r"Raw (Sym|_)\w+ value")  # see `trace`

    def new(self, hint: float, is_size: bool) -> Any:
        from torch._dynamo.source import ConstantSource

        create: Any = self.shapes.create_symbol if is_size else self.shapes.create_unspecified_symbol
        symbol = create(hint, ConstantSource(f"length{len(self.symbols)}"), DimDynamic.DYNAMIC)
        self.symbols[symbol] = self.size(symbol, hint)
        return symbol

    def size(self, expression: Any, hint: Any) -> Any:
        if isinstance(hint, float):
            number: Any = self.shapes.create_symfloatnode(expression, hint=hint)
            return self.symbols.setdefault(expression, number)
        return self.shapes.create_symintnode(expression, hint=hint)

    def solve(self, symbols: Container[Any]) -> None:
        """Do without each of these that a guard gives in terms of older ones. Torch does so for simple guards."""
        for guard in (guard for guard in self.guards if guard.is_Equality):
            difference = self.shapes.replace(guard.lhs - guard.rhs)
            newest: Any = max(difference.free_symbols, key=list(self.symbols).index, default=None)
            slope = difference.coeff(newest) if newest in symbols and newest.is_integer else 0
            if slope in (1, -1) and newest not in (rest := difference - slope * newest).free_symbols:
                self.shapes._set_replacement(newest, -rest * slope, "")

    @property
    def guards(self) -> list[Any]:
        """All but that each symbol is at least 2."""
        ranges = [(symbol, limits) for symbol, limits in self.shapes.var_to_range.items() if symbol.is_positive]
        lower = [symbol >= limits.lower for symbol, limits in ranges if limits.lower > 2]
        upper = [symbol <= limits.upper for symbol, limits in ranges if limits.upper < 2**62]
        return [*(guard.expr for guard in self.shapes.guards), *lower, *upper]


def environment_of(shapes: ShapeEnv | None) -> Any:
    return getattr(shapes, "autopar_environment", None)


def fake_mode(environment: SizeEnvironment | None = None) -> FakeTensorMode:
    shapes = environment.shapes if environment else None
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=shapes, static_shapes=True)
    mode.cache_enabled &= not environment  # with symbols, keeping the cache costs more than it saves
    return mode


def trace(
    function: Callable[..., Any], fakes: Sequence[Any], decompositions: Any = None, mode: FakeTensorMode | None = None
) -> GraphModule:
    """`make_fx`, under the fakes' mode or else `mode`. Symbolic sizes stay in the graph as constants, not as nodes."""
    mode = fakes[0].fake_mode if fakes else mode or fake_mode()
    symbols = list(environment.symbols.values()) if (environment := environment_of(mode.shape_env)) else []
    tracer = make_fx(
        lambda *args: function(*args[len(symbols) :]), decompositions, tracing_mode="real", _allow_non_fake_inputs=True
    )
    with mode, enable_python_dispatcher() if environment else contextlib.nullcontext():
        module: GraphModule = tracer(*symbols, *fakes)
    return _with_sizes_inline(module, len(symbols), environment) if environment else module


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


def global_hooks() -> dict[str, Any]:
    """The tables of the hooks that run around every module's forward and backward."""
    names = vars(torch.nn.modules.module)
    return {name: item for name, item in names.items() if name.startswith(("_global_forward", "_global_backward"))}


@contextlib.contextmanager
def checkpointing_ignored() -> Iterator[None]:
    """Make both forms of `torch.utils.checkpoint` plain calls, even through references taken earlier."""

    class Reentrant:
        @staticmethod
        def apply(function: Callable[..., Any], _preserve_rng: bool, *args: Any) -> Any:
            return function(*args)

    def non_reentrant(*_args: Any, **_kwargs: Any) -> Iterator[None]:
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


# Autograd


def next_autograd_number() -> int:
    """Autograd numbers its nodes in the order that the forward pass makes them."""
    return torch.autograd._get_sequence_nr()


def running_autograd_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def view_replay() -> contextlib.AbstractContextManager[None]:
    """Differentiate writes to views by replaying the views, not by `as_strided`."""
    return torch.autograd._force_original_view_tracking(True)


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass: call `callback` once it has stored all its gradients."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_retains_graph() -> bool:
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())  # type: ignore[attr-defined]


def without_autocast() -> contextlib.AbstractContextManager[None]:
    return torch._C._DisableAutocast()  # type: ignore[return-value]


def version(tensor: torch.Tensor) -> int:
    """Counts the writes to a tensor and its views."""
    return 0 if tensor.is_inference() else tensor._version


def version_kept(tensor: torch.Tensor) -> contextlib.AbstractContextManager[None]:
    return torch.autograd._unsafe_preserve_version_counter(tensor)  # type: ignore[attr-defined, no-any-return]


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory, fake ones included."""
    return int(tensor.untyped_storage()._cdata)


# Tensor subclasses


def dtensor_spec(mesh: DeviceMesh, placements: Sequence[Placement], like: torch.Tensor) -> DTensorSpec:
    stride = torch.empty(like.shape, device="meta").stride()
    return DTensorSpec(mesh, tuple(placements), tensor_meta=TensorMeta(like.shape, stride, like.dtype))


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def wrapper(cls: Any, like: torch.Tensor, device: torch.device) -> Any:
    """An instance of a tensor subclass that has the sizes, strides and dtype of `like`, and no memory."""
    return torch.Tensor._make_wrapper_subclass(  # type: ignore[attr-defined]
        cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )


def refuse_pointers(tensor: torch.Tensor) -> None:
    """C++ code that asks a `wrapper` for its memory gets an error, and not a null pointer."""
    torch._C._set_throw_on_mutable_data_ptr(tensor)  # type: ignore[attr-defined]


def set_sizes(tensor: torch.Tensor, like: torch.Tensor) -> None:
    """Give a `wrapper` the sizes and strides of another tensor."""
    with torch._C._DisableTorchDispatch(), torch._C._IncludeDispatchKeyGuard(torch.DispatchKey.Meta):
        tensor.as_strided_(like.shape, like.stride(), 0)


def allow_foreach(cls: Any) -> None:
    """Let optimizers and clipping take their quick forms on this tensor subclass."""
    from torch.optim.optimizer import _foreach_supported_types as for_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as for_clipping

    for_optimizers.append(cls)
    for_clipping.append(cls)


def data_of(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor.data`, past any override."""
    return torch._C.TensorBase.data.__get__(tensor)  # type: ignore[attr-defined, no-any-return]


def set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """`tensor.data = data`, past any override."""
    torch._C.TensorBase.data.__set__(tensor, data)  # type: ignore[attr-defined]


_ATEN = torch.library.Library("aten", "IMPL")


def before_set_data(check: Callable[[torch.Tensor, torch.Tensor], None]) -> None:
    """Call `check(x, y)` at each `x.data = y` in which either is a tensor subclass with its own dispatch."""
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(target: torch.Tensor, data: torch.Tensor) -> Any:
        check(target, data)
        return op.decompose(target, data)

    _ATEN.impl(op, kernel, "PythonTLSSnapshot")


def after_collecting(optimizer: torch.optim.Optimizer, edit: Callable[[Any, Sequence[list[Any]]], None]) -> None:
    """Torch's optimizers collect a group's parameters, gradients and state in lists, which `edit` may change."""
    collect = type(optimizer)._init_group  # type: ignore[attr-defined]
    reference = weakref.ref(optimizer)

    def collect_and_edit(group: Any, *lists: list[Any]) -> Any:
        result = collect(reference(), group, *lists)
        edit(group, lists)
        return result

    optimizer._init_group = collect_and_edit  # type: ignore[attr-defined]


def prepend_hook(tensor: torch.Tensor, hook: Callable[..., Any]) -> None:
    """A gradient hook that runs before the others, and also if the tensor is frozen now and trained later."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return
    was = tensor.requires_grad
    tensor.requires_grad_().register_hook(torch.utils.hooks.unserializable_hook(hook))
    tensor.requires_grad_(was)
    hooks: Any = tensor._backward_hooks
    for key in list(hooks)[:-1]:
        hooks[key] = hooks.pop(key)


def move_attributes(old: torch.Tensor, new: torch.Tensor) -> None:
    """Give `new` the attributes and gradient hooks of the parameter that it replaces."""
    vars(new).update(
        {name: item for name, item in vars(old).items() if name not in ("share", "steps", "_shards_gradients")}
    )
    for hook in (old._backward_hooks or {}).values():
        new.register_hook(hook)
    for hook in (old._post_accumulate_grad_hooks or {}).values():
        new.register_post_accumulate_grad_hook(hook)


def backend_name(group: torch.distributed.ProcessGroup, device_type: str) -> str:
    """Of the library that carries this kind of tensor in the group, such as "gloo" or "nccl"."""
    return str(group._get_backend(torch.device(device_type)).name())


def default_store() -> torch.distributed.Store:
    return torch.distributed.distributed_c10d._get_default_store()


def group_named(name: str) -> torch.distributed.ProcessGroup:
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def register_group(name: str, group: torch.distributed.ProcessGroup) -> None:
    """So that functional collectives find it."""
    torch._C._distributed_c10d._register_process_group(name, group)  # type: ignore[arg-type]


def finished_work(result: Any) -> Any:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future)


def disconnect(group: torch.distributed.ProcessGroup) -> None:
    """Close a group's gloo connections, which it does when a receive times out. NCCL's cannot be closed from here."""
    with contextlib.suppress(RuntimeError):
        backend: Any = group._get_backend(torch.device("cpu"))
        never = backend.recv([torch.zeros(1, device="cpu")], (group.rank() + 1) % group.size(), 2**20)
        never.wait(datetime.timedelta(milliseconds=1))


def timeout_of(group: torch.distributed.ProcessGroup) -> datetime.timedelta:
    return group._get_backend(group._device_types[0]).options._timeout  # type: ignore[no-any-return]


# Kernels


def has_cuda_autocast(op: OpOverload) -> bool:
    """Some overloads exist only for TorchScript, and the dispatcher does not know them."""
    name = op.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, "AutocastCUDA")


def copy_each(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def add_to_each(tensors: Sequence[torch.Tensor], amount: float) -> None:
    torch._foreach_add_(list(tensors), amount)


def when_cuda_starts(callback: Callable[[], object]) -> None:
    torch.cuda._lazy_call(callback)


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")  # type: ignore[no-any-return]


# Inductor


def recompilations(limit: int) -> contextlib.AbstractContextManager[None]:
    from torch._dynamo import config

    return config.patch(recompile_limit=limit, accumulated_recompile_limit=limit)  # type: ignore[no-any-return]


def with_dynamic_dims(tensor: torch.Tensor, dims: list[int]) -> torch.Tensor:
    if dims:
        torch._dynamo.maybe_mark_dynamic(tensor, dims)
    return tensor


def bytes_allocated_by(compiled: Any) -> int:
    """By one call of what `compile_boxed` returned, results included."""
    buffers = re.findall(r"empty_strided_\w+\(\(([\d, ]*)\), \([\d, ]*\), torch\.(\w+)", compiled.source_code)
    return sum(
        math.prod(map(int, re.findall(r"\d+", sizes))) * getattr(torch, dtype).itemsize for sizes, dtype in buffers
    )


def _keyed_by_vector_width() -> contextlib.AbstractContextManager[None]:
    """Inductor's cache would hand code that was written for AVX2 to an AVX-512 build, which corrupts the heap."""
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    config: Any = torch.compiler.config
    return config.patch(cache_key_tag=f"{config.cache_key_tag} {pick_vec_isa()}")  # type: ignore[no-any-return]


def inductor(module: GraphModule, inputs: Sequence[Any]) -> Any:
    """As a back end for `torch.compile`."""
    from torch._inductor.compile_fx import compile_fx

    with _keyed_by_vector_width():
        return compile_fx(module, inputs)


def compile_boxed(module: GraphModule, inputs: Sequence[torch.Tensor]) -> Callable[[list[Any]], Sequence[torch.Tensor]]:
    """Compile for these inputs' strides, as one graph. The result empties the list that it is called with."""
    from torch._guards import TracingContext, tracing
    from torch._inductor.compile_fx import compile_fx_inner
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.virtualized import V

    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)  # the disk cache needs a ShapeEnv
    with clean_slate():
        with mode:
            fakes = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for t in inputs]
        with enable_python_dispatcher():
            lowered = trace(module, fakes, select_decomp_table())
        lowered.graph.eliminate_dead_code()
        lowered.recompile()
        output = lowered.graph.output_node()  # so that they keep the strides that they were traced with
        output.meta["user_visible_output_idxs"] = list(range(len(output.args[0])))  # type: ignore[arg-type]
        with V.set_fake_mode(mode), tracing(TracingContext(mode)), _keyed_by_vector_width():
            return compile_fx_inner(lowered, fakes)
