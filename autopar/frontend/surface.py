"""What a model may ask of a tensor that only stands in for its own, as a fake or a plain function's operand does.

An operator gives tensors, and the graph records it. Whatever else Python learns from a tensor, or does to one, must be
listed here as the same for the stand-in. If it is not, the call runs uncompiled.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autopar import _torch
from autopar._torch.modes import is_recording
from autopar.frontend.hints import Escape
from autopar.frontend.patched import calls_a_patch
from autopar.ir.graph import leaves

_TYPE = """shape size dim ndim ndimension numel nelement __len__ nbytes dtype type itemsize element_size result_type
    layout names has_names requires_grad is_floating_point is_complex is_signed is_conj is_neg is_same_size
    is_inference is_nested is_quantized is_sparse is_sparse_csr is_mkldnn __dir__ __hash__ device get_device is_cpu
    is_cuda is_meta is_mps is_xpu is_xla is_mtia is_maia is_ipu is_vulkan is_pinned is_distributed
    cudnn_is_acceptable"""
_VALUES = """item tolist numpy equal allclose is_nonzero __bool__ __int__ __index__ __float__ __complex__ __contains__
    __array__ __repr__ __format__ __iter__"""
LAYOUT = frozenset(("stride", "storage_offset", "is_contiguous", "dim_order"))
"""These are right if the real tensor is contiguous."""
_FACTS = frozenset((*_TYPE.split(), *_VALUES.split(), *LAYOUT))
"""Values are either guarded, or not to be had from a fake."""
_HISTORY = frozenset(("grad_fn", "is_leaf", "output_nr", "retains_grad"))
"""Right for a parameter too."""
_OF_RESULTS = frozenset(("grad", "_grad", "_base", "_version", "_is_view", "register_hook", *_HISTORY))
"""Right for a tensor that the call itself has made."""
_WITHOUT_VALUES = frozenset((*_TYPE.split(), *LAYOUT, *_OF_RESULTS, "data", "detach")) - {"type"}
_SETTABLE = frozenset(("data", "requires_grad"))
_LASTING = frozenset(("backward", "retain_grad", "register_post_accumulate_grad_hook", "set_", "share_memory_"))
_INERT = frozenset(("builtins", "torch", "numpy", "autopar"))
"""The packages whose objects, other than functions, have none of the model's code."""


def check_call(func: Any, args: Any, is_given: Callable[[Tensor], bool]) -> None:
    """Before a torch function runs. `is_given` says whether a tensor existed before the call, and so is a stand-in."""
    name = name_of(func)
    if name in _LASTING or (is_assignment(func) and name not in _SETTABLE and not marks_dirty(func, args)):
        raise Escape(f"it uses `{name}`, whose effect on a tensor outlasts the call")
    if name in _OF_RESULTS and is_given(args[0]) and not (name in _HISTORY and isinstance(args[0], nn.Parameter)):
        raise Escape(f"it uses `{name}` of a parameter, buffer or argument")
    if func is torch.fused_moving_avg_obs_fake_quant and any(not x.numel() for x in args[3:4]):
        raise Escape("it gives an observer's statistics their shape")


def check_result(func: Any, args: Any, result: Any) -> None:
    """After it has run."""
    if isinstance(result, Tensor) or result is None or result is NotImplemented:
        return
    if (name := name_of(func)) in _FACTS or name in _OF_RESULTS:
        return
    is_operator = isinstance(func, _torch.OpOverload | _torch.OpOverloadPacket) or any(True for _ in _tensors(result))
    if not is_operator and result != () and any(True for _ in _tensors(args)):
        raise Escape(f"it uses `{name}`, which only a real tensor can answer")


def deep_copy(x: Tensor, memo: dict[Any, Any]) -> Tensor:
    """`Tensor.__deepcopy__`, as an operator. Torch's own copies the storage, which no dispatch mode survives."""
    if x.requires_grad or x.layout != torch.strided or attributes(x):
        raise Escape("it makes a deep copy of a tensor that has more than its values")
    if memo.setdefault((deep_copy, _torch.storage_id(x.detach())), x) is not x:
        raise Escape("it makes a deep copy of tensors that share memory")
    return torch.clone(x)


def reads_no_values(name: str) -> bool:
    """Whether the function or attribute of this name gives only a fact about a tensor, or an alias of it."""
    return name in _WITHOUT_VALUES


def name_of(func: Any) -> str:
    """Of a function or method, or of the attribute that it gets or sets."""
    name = getattr(func, "__name__", "")
    if name not in ("__get__", "__set__", "__delete__"):
        return name
    return str(getattr(func.__self__, "fget", func.__self__).__name__)


@functools.lru_cache(maxsize=2**12)
def is_torchs(function: Any) -> bool:
    """Or autopar's. Another library's function or operator may read any Python state when it is traced."""
    if isinstance(function, _torch.OpOverload | _torch.OpOverloadPacket):
        return str(function).startswith(("aten.", "prim.", "autopar."))
    descriptor = getattr(function, "__self__", function)
    owner = getattr(descriptor, "__objclass__", None) or getattr(descriptor, "fget", function)
    return str(getattr(owner, "__module__", "")).partition(".")[0] in ("torch", "autopar")


def may_call_back(func: Any, args: Any, kwargs: Any) -> bool:
    """Whether the model's own code may run inside a torch function: a callback, patch, mode, hook or `__index__`."""
    if not is_torchs(func) or calls_a_patch(func) or (is_recording() and _torch.ambient_state() is None):
        return True
    return any(map(_has_code, leaves((args, kwargs))))


def _has_code(item: Any) -> bool:
    if isinstance(item, slice):
        return any(map(_has_code, (item.start, item.stop, item.step)))
    return callable(item) or str(type(item).__module__).partition(".")[0] not in _INERT


def is_assignment(func: Any) -> bool:
    return getattr(func, "__name__", "") in ("__set__", "__delete__")


def marks_dirty(func: Any, args: Any) -> bool:
    """Whether it is autograd that drops a tensor's hooks, as a custom `Function` has called `mark_dirty` on it."""
    return is_assignment(func) and name_of(func) == "_backward_hooks" and args[1] is None


def attributes(tensor: Tensor) -> dict[str, Any]:
    """Those that the script has set, such as `weight.no_decay`, and not those that make a subclass work."""
    kind = type(tensor)
    if isinstance(tensor, _torch.FakeTensor):
        return {name: item for name, item in vars(tensor).items() if name not in _torch.fake_attributes()}
    return {
        name: item
        for name, item in vars(tensor).items()
        if name != "_is_param" and not hasattr(kind, name) and not is_ours(type(item))
    }


def of_subclass(tensor: Tensor) -> set[str]:
    """The names of its subclass and of that one's methods. A fake has none of them."""
    return {name for base in _own_classes(tensor) for name in (base.__name__, *vars(base)) if name[0] != "_"}


def extras(tensor: Tensor) -> set[str]:
    """The names that an argument has, and its fake lacks."""
    return {*attributes(tensor), *of_subclass(tensor)}


def has_own_operators(tensor: Tensor) -> bool:
    """Whether it is of another library's subclass that gives operators a meaning of its own."""
    if not (bases := _own_classes(tensor)):
        return False
    handlers = (vars(base).get(name) for base in bases for name in ("__torch_function__", "__torch_dispatch__"))
    return any(x is not None and x is not nn.Parameter.__torch_function__ for x in handlers)  # that one is turned off


def _own_classes(tensor: Tensor) -> list[type]:
    """Those that are neither torch's nor autopar's. A sharded parameter keeps the ones that it was `declared` with."""
    if (kind := type(tensor)) in (Tensor, nn.Parameter):
        return []
    declared = getattr(kind, "declared", None) if is_ours(kind) else kind
    if declared is None or issubclass(declared, _torch.FakeTensor | DTensor):
        return []
    return [base for base in declared.__mro__ if base not in nn.Parameter.__mro__]


def is_ours(kind: type) -> bool:
    return str(kind.__module__).startswith("autopar.")


def _tensors(item: Any) -> Iterator[Tensor]:
    if isinstance(item, Tensor):
        yield item
    elif isinstance(item, list | tuple | dict):
        for child in item.values() if isinstance(item, dict) else item:
            yield from _tensors(child)
