"""How `torch.save` and `torch.jit.save` write a tensor, for one that must first be gathered."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch


class _LateStorage(torch.UntypedStorage):
    """On the meta device. `torch.save` asks a storage for its `cpu()` just before it writes it, and then drops that."""

    read: Callable[[], torch.Tensor]

    def cpu(self) -> torch.UntypedStorage:
        whole = self.read().contiguous()
        is_exact = whole.untyped_storage().nbytes() == whole.nbytes
        return (whole if is_exact else whole.clone()).untyped_storage()


def is_saving(frame: FrameType) -> bool:
    """Whether it is `torch.save`'s frame, which is about to write a zip file."""
    return frame.f_code is torch.serialization._save.__code__


def saved_late(like: torch.Tensor, read: Callable[[], torch.Tensor]) -> tuple[Any, ...]:
    """For `__reduce_ex__` under `torch.save`: a tensor on the CPU, which is `read` only when its bytes are written."""
    storage = _LateStorage(like.numel() * like.itemsize, device="meta")
    storage.read = read
    typed: Any = torch.storage.TypedStorage(wrap_storage=storage, dtype=like.dtype, _internal=True)
    typed._fake_device = torch.device("cpu")
    strides = torch.empty(like.shape, device="meta").stride()
    return torch._utils._rebuild_tensor_v2, (typed, 0, tuple(like.shape), strides, like.requires_grad, OrderedDict())


def saved_as_parameter(data: torch.Tensor, requires_grad: bool) -> tuple[Any, ...]:
    """For `__reduce_ex__`: a parameter with this data."""
    return torch._utils._rebuild_parameter, (data, requires_grad, OrderedDict())


def has_typed_storage(dtype: torch.dtype) -> bool:
    """Newer dtypes, such as float8, are saved in another way."""
    return dtype not in torch.storage._new_dtypes()


def around_script_saves(replaced: Callable[[list[Any]], list[Any]]) -> None:
    """While a TorchScript module is saved, the attributes of all its submodules are `replaced`."""

    def replacing(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(module: Any, *args: Any, **kwargs: Any) -> Any:
            listed = torch._C._jit_debug_module_iterators  # type: ignore[attr-defined]
            found = [(x._c, *pair) for x in module.modules() for pair in listed(x._c)["named_attributes"]]
            found = [entry for entry in found if isinstance(entry[2], torch.Tensor | list | tuple | dict)]
            with contextlib.ExitStack() as stack:
                for (owner, name, old), new in zip(found, replaced([old for *_, old in found]), strict=True):
                    if new is not old:
                        owner.setattr(name, new)
                        stack.callback(owner.setattr, name, old)
                return method(module, *args, **kwargs)

        return wrapper

    for kind in (torch.jit.ScriptModule, torch.jit.RecursiveScriptModule):
        for name in {"save", "save_to_buffer", "_save_for_lite_interpreter"} & vars(kind).keys():
            setattr(kind, name, replacing(getattr(kind, name)))


def around_staging(stage: Callable[[torch.Tensor], torch.Tensor | None]) -> None:
    """`async_save` takes `stage(x)` as its copy of a tensor on the host, unless that is None."""
    from torch.distributed.checkpoint._state_dict_stager import StateDictStager

    original = StateDictStager._offload_tensor

    def offload(stager: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return original(stager, x, *args, **kwargs) if (staged := stage(x)) is None else staged

    StateDictStager._offload_tensor = offload  # type: ignore[method-assign, assignment]


def loads_in_its_own_way(module: torch.nn.Module) -> bool:
    """Whether it sees its entries of a `state_dict` before they are copied. Batch norm only fills in an old one's."""
    usual = (torch.nn.Module._load_from_state_dict, torch.nn.BatchNorm1d._load_from_state_dict)
    return bool(module._load_state_dict_pre_hooks) or type(module)._load_from_state_dict not in usual
