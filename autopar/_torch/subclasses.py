"""Tensor subclasses, and the parts of torch that must be told about them."""

import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta


class OnOneRank(Placement):
    """Along an axis, one rank holds the tensor and the others nothing."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        self.rank = rank

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OnOneRank) and other.rank == self.rank

    def __hash__(self) -> int:
        return hash((OnOneRank, self.rank))

    def __repr__(self) -> str:
        return f"OnOneRank({self.rank})"


def dtensor_spec(mesh: DeviceMesh, placements: Sequence[Placement], like: torch.Tensor) -> DTensorSpec:
    stride = torch.empty(like.shape, device="meta").stride()
    return DTensorSpec(mesh, tuple(placements), tensor_meta=TensorMeta(like.shape, stride, like.dtype))


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def wrapper(cls: Any, like: torch.Tensor, device: torch.device) -> Any:
    """An instance of a tensor subclass that has the sizes, strides and dtype of `like`, and no memory.

    C++ code that asks for its memory gets an error, and not a null pointer.
    """
    tensor = torch.Tensor._make_wrapper_subclass(  # type: ignore[attr-defined]
        cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )
    torch._C._set_throw_on_mutable_data_ptr(tensor)  # type: ignore[attr-defined]
    return tensor


def copy_sign_bits(tensor: torch.Tensor, like: torch.Tensor) -> None:
    """Make a `wrapper` a conjugated or negated view, if `like` is one."""
    torch._C._set_conj(tensor, like.is_conj())
    torch._C._set_neg(tensor, like.is_neg())


def with_dispatch(method: Callable[[torch.Tensor], Any]) -> Callable[[torch.Tensor], Any]:
    """A method that `torch.tensor` calls on the items of a list, for which it turns `__torch_dispatch__` off."""

    def dispatching(tensor: torch.Tensor) -> Any:
        excluding, keys = torch._C._SetExcludeDispatchKeyGuard, torch.DispatchKey
        with excluding(keys.Python, False), excluding(keys.PythonTLSSnapshot, False):
            return method(tensor)

    return dispatching


def set_sizes(tensor: torch.Tensor, like: torch.Tensor) -> None:
    """Give a `wrapper` the sizes and strides of another tensor."""
    with torch._C._DisableTorchDispatch(), torch._C._IncludeDispatchKeyGuard(torch.DispatchKey.Meta):
        tensor.as_strided_(like.shape, like.stride(), like.storage_offset())


def allow_foreach(cls: Any) -> None:
    """Let optimizers and clipping take their quick forms on this tensor subclass."""
    from torch.optim.optimizer import _foreach_supported_types as for_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as for_clipping

    for_optimizers.append(cls)
    for_clipping.append(cls)


def honour_dispatch(cls: Any) -> None:
    """Make torch call the `__torch_dispatch__` of this subclass of `DTensor`.

    Before 2.12, C++ applies DTensor's own rules to any instance of it, unless the operator has a rule for the class.
    """
    if torch.__version__ >= "2.12":
        return
    from torch._library.simple_registry import GenericTorchDispatchRuleHolder as Rules

    find, rule = Rules.find, cls.__torch_dispatch__.__func__
    Rules.find = lambda rules, kind: rule if kind is cls else find(rules, kind)  # type: ignore[method-assign, assignment]


def data_of(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor.data`, past any override."""
    return torch._C.TensorBase.data.__get__(tensor)  # type: ignore[attr-defined, no-any-return]


def set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """`tensor.data = data`, past any override."""
    torch._C.TensorBase.data.__set__(tensor, data)  # type: ignore[attr-defined]


@functools.cache
def before_set_data(check: Callable[[torch.Tensor, torch.Tensor], None]) -> torch.library.Library:
    """Call `check(x, y)` at each `x.data = y` in which either is a tensor subclass with its own dispatch.

    So is `y.before_assignment(x)`, if there is one. That lasts as long as the library that is returned, which the
    cache keeps.
    """
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(target: torch.Tensor, data: torch.Tensor) -> Any:
        check(target, data)
        if hasattr(type(data), "before_assignment"):
            data.before_assignment(target)  # type: ignore[attr-defined]
        return op.decompose(target, data)

    library = torch.library.Library("aten", "IMPL")
    library.impl(op, kernel, "PythonTLSSnapshot")
    return library


def step_hooks(optimizer: torch.optim.Optimizer) -> list[Callable[..., Any]]:
    """Those that run before or after its step, with the ones on all optimizers."""
    module = sys.modules[torch.optim.Optimizer.__module__]
    tables = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    tables += module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks  # type: ignore[assignment]
    return [hook for table in tables for hook in table.values()]


def hook_just_before_step(optimizer: torch.optim.Optimizer, hook: Callable[..., Any]) -> None:
    """Make it the last of the hooks before the step. A hook on all optimizers may do so for the step that it is in."""
    hooks: Any = optimizer._optimizer_step_pre_hooks
    hooks[hook] = hooks.pop(hook, hook)


def hook_just_after_step(optimizer: torch.optim.Optimizer, hook: Callable[..., Any]) -> None:
    """Make it the first of those after the step."""
    hooks: Any = optimizer._optimizer_step_post_hooks
    hooks[hook] = hooks.pop(hook, hook)
    while (first := next(iter(hooks))) is not hook:
        hooks[first] = hooks.pop(first)


def after_collecting(optimizer: torch.optim.Optimizer, edit: Callable[[Any, Sequence[list[Any]]], None]) -> None:
    """Torch's optimizers collect a group's parameters, gradients and state in lists, which `edit` may change."""
    collect = type(optimizer)._init_group  # type: ignore[attr-defined]
    reference = weakref.ref(optimizer)

    @torch.compiler.disable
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
    """Give `new` the attributes and gradient hooks of the parameter that it replaces. The hooks' handles stay good."""
    own = ("share", "steps", "_shards_gradients", "_hash", "unread_memory")
    vars(new).update({name: item for name, item in vars(old).items() if name not in own})
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(old, name):
            setattr(new, name, hooks)


def is_loading_state_dict() -> bool:
    """Whether `Module.load_state_dict` is among the callers."""
    code = torch.nn.Module._load_from_state_dict.__code__
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(None))


def has_storage(tensor: torch.Tensor) -> bool:
    """A sparse tensor has none, nor has one that `vmap` wraps."""
    return torch._C._has_storage(tensor)


def is_memory_shared(tensor: torch.Tensor) -> bool:
    """Whether another tensor has the same storage. Python's object for the storage holds it too."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2


def can_swap(tensor: torch.Tensor) -> bool:
    """Whether `torch.utils.swap_tensors` takes it."""
    return tensor._use_count() == 1 and not weakref.getweakrefs(tensor)  # type: ignore[attr-defined]
