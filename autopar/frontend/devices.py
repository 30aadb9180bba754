"""Shows a model's code its tensors on the devices where plain PyTorch would have them.

A trace runs on CPU fakes, and a loop is studied on the meta device. To the model, each tensor lies on its GPU or on the
host all the same:

    if x.is_cuda: ...                          is true, though `x` is a CPU fake
    mask = torch.ones(n, device=x.device)      is made on the CPU, and counts as on the GPU
    kept = hidden.cpu()                        is a copy, and counts as on the host

A program computes all on the GPU, and its results then go where they would be.
"""

import contextlib
import dis
import functools
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from autopar import _torch, ops
from autopar._torch import modes
from autopar.frontend.callers import running
from autopar.frontend.gradients import functions_behind, is_users_function
from autopar.frontend.hints import Escape
from autopar.frontend.lowerings.autocast import Autocast
from autopar.frontend.origin import is_users
from autopar.frontend.patched import past_patches
from autopar.ir.graph import leaves

aten = torch.ops.aten

HOST = torch.device("cpu")

Work = Callable[[Any, Any, Any], Any]
"""Calls a torch function, given its positional and named arguments."""

_FACTS: dict[Any, Callable[[torch.device], Any]] = {
    Tensor.device.__get__: lambda device: device,  # type: ignore[attr-defined]
    Tensor.is_cuda.__get__: lambda device: device.type == "cuda",  # type: ignore[attr-defined]
    Tensor.is_cpu.__get__: lambda device: device.type == "cpu",  # type: ignore[attr-defined]
    Tensor.is_meta.__get__: lambda device: device.type == "meta",  # type: ignore[attr-defined]
    **dict.fromkeys((Tensor.get_device, torch.get_device), lambda device: -1 if device == HOST else device.index),
}
_WITHOUT_DEVICES = frozenset(
    (torch.device, Tensor.size, Tensor.dim, *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "ndim")))
)
_COPIES = (torch.tensor, torch.as_tensor, torch.asarray)
_NAMES = frozenset(("device", "is_cuda", "is_cpu", "get_device"))
_TENSOR_TYPE = re.compile(r"(Float|Double|Half|BFloat16|Long|Int|Short|Char|Byte|Bool)Tensor")
_UNSEEN_MAKERS = (aten.lift_fresh.default, aten.lift_fresh_copy.default, aten.empty.memory_format)
"""Behind `torch.from_numpy` and `torch.Tensor(...)`, which come to no torch function mode, and give host tensors."""


class Devices:
    """For one run of a model's code. Its parameters seem to lie at `home`, while all its tensors lie on `actual`."""

    def __init__(self, home: torch.device, actual: torch.device, is_traced: bool = False) -> None:
        self.home, self._actual, self._is_traced = home, actual, is_traced
        self._is_pretence = is_traced or home.type != actual.type
        self._places = weakref.WeakKeyDictionary[torch.UntypedStorage, torch.device]()
        self._host_edges: set[tuple[Any, int]] = set()
        """Of a trace's tensors on the host: each one's node in autograd, and which of that node's results it is."""
        self._prepared: set[Any] = set()
        self.target = home
        """Where the running torch function would compute."""

    @property
    def is_shown(self) -> bool:
        """False while torch works out an operator's fake result, for which it must know the truth."""
        return not self._is_traced or modes.is_recording()

    def of(self, x: Tensor) -> torch.device:
        """Where the model finds this tensor."""
        is_fake = isinstance(x, _torch.FakeTensor)
        if not (self._is_pretence or is_fake):
            with _torch.without_function_modes():
                return x.device
        if self.home == HOST:
            return HOST
        with _torch.without_function_modes():
            if (storage := _storage(x)) is None or not (place := self._places.get(storage)):
                is_on_host = modes.maker_of(x) in _UNSEEN_MAKERS if is_fake else x.is_cpu and self._is_traced
                place = self._settle(x, HOST if is_on_host else self.home)
            if place == HOST and self._is_traced and x.grad_fn is not None:
                self._host_edges.add((x.grad_fn, x.output_nr))
        return place

    def is_on_host(self, x: Tensor) -> bool:
        """Whether it lies apart from a model that is on a GPU."""
        return self.home != HOST and self.of(x) == HOST

    def place(self, x: Tensor, device: torch.device) -> None:
        """Have a tensor, and all that share its memory, count as on this device."""
        if self.home != HOST and (storage := _storage(x)) is not None:
            self._places[storage] = device

    def _settle(self, x: Tensor, device: torch.device) -> torch.device:
        """The same, unless its memory has a place already. Returns that place."""
        storage = _storage(x)
        return device if storage is None else self._places.setdefault(storage, device)

    def fetched(self, x: Tensor) -> Tensor:
        """A tensor that is to lie on the host, for one that the program has given."""
        if not self._is_pretence:
            return x.cpu()
        self.place(x, HOST)
        return x

    def differentiate(self, grad: Callable[..., Any], outputs: Sequence[Any], inputs: Sequence[Any]) -> Any:
        """The result of `grad()`. Each gradient that it gives, or hands to a custom `backward`, lies with its tensor.

        Torch's own formulas come to no torch function mode, so what they compute would count as on the GPU.
        """
        if self.home == HOST or not self._is_traced:
            return grad()
        for node in functions_behind([x for x in outputs if isinstance(x, Tensor)]):
            if is_users_function(node) and node not in self._prepared:
                self._prepared.add(node)
                node.register_prehook(functools.partial(self._place_gradients, node))
        pairs = zip(grad(), inputs, strict=True)
        return tuple(self._moved(y, self.of(x)) if isinstance(x, Tensor) else y for y, x in pairs)

    def _place_gradients(self, node: Any, gradients: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        places = (HOST if (node, number) in self._host_edges else self.home for number in range(len(gradients)))
        return tuple(map(self._moved, gradients, places))

    def _moved(self, x: Tensor | None, device: torch.device) -> Tensor | None:
        if x is not None and self.of(x) != device:
            self.place(x := x.clone(), device)
        return x

    def call(self, work: Work, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of a torch function that the model calls. `work` calls it on the actual device."""
        if func in _WITHOUT_DEVICES or not self.is_shown:
            return work(func, args, kwargs)
        if func in _FACTS:
            return _FACTS[func](self.of(args[0]))
        if func is Tensor.type and _second(args, kwargs, "dtype") is None:
            return _type_name(args[0].dtype, self.of(args[0]))
        if func is Tensor.register_hook and self._is_traced and self.home != HOST:
            work(func, (args[0], functools.partial(self._moved, device=self.of(args[0]))), {})
        if self._is_pretence and self.home != self._actual:
            _check_override(func)
        default = modes.default_device()
        default = None if default == self._actual and self._is_pretence else default
        given, call = self._translated(func, args, kwargs)
        outer, self.target = self.target, self._target(given, func, args, kwargs, default)
        try:
            if not self._is_pretence:
                return work(func, args, kwargs)
            with self._actual if default else contextlib.nullcontext():
                return self._placed(work, work(*call), is_moved=given is not None)
        finally:
            self.target = outer

    def _translated(self, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[torch.device | None, Any]:
        """The device that a call asks for, if any, and the same call for the actual device."""
        if func in (Tensor.cuda, Tensor.cpu):
            layout = {name: x for name, x in kwargs.items() if name == "memory_format"}
            return self.home if func is Tensor.cuda else HOST, (Tensor.to, (args[0], self._actual), layout)
        if func is Tensor.type and not isinstance(kind := _second(args, kwargs, "dtype"), torch.dtype):
            name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
            dtype = torch.get_default_dtype() if name == "torch.Tensor" else getattr(torch, name.split(".")[-1]).dtype
            return self.home if ".cuda." in name else HOST, (Tensor.to, (args[0], dtype), {})
        if kwargs.get("device") is not None:
            return self._meant_by(kwargs["device"]), (func, args, kwargs | {"device": self._actual})
        if func in (Tensor.to, Tensor.type_as):
            other = _second(args, kwargs, "tensor" if func is Tensor.to else "other")
            if isinstance(other, Tensor):
                return self.of(other), (func, args, kwargs)
            if isinstance(other, str | int | torch.device):
                return self._meant_by(other), (func, (args[0], self._actual, *args[2:]), kwargs)
        return None, (func, args, kwargs)

    def _meant_by(self, device: str | int | torch.device) -> torch.device:
        """Each rank has one GPU, so any that the model names is that one.

        That includes the meta device if it has only kept that from when it was built there.
        """
        if self._is_traced and str(device) == "meta" and any("meta" in x.f_code.co_consts for x in running()[:1]):
            raise Escape("it makes a tensor on the meta device")
        return HOST if str(device).startswith("cpu") else self.home

    def _target(
        self, given: torch.device | None, func: Any, args: Any, kwargs: Any, default: torch.device | None
    ) -> torch.device:
        """An operator with an operand on the GPU runs there: a scalar or an index may lie on the host."""
        if self.home == HOST:
            return HOST
        places = [self.of(x) for x in _operands(func, args, kwargs) if isinstance(x, Tensor)]
        if given:
            return given
        if not places:
            return self.home if func is ops.tangent else self._meant_by(default or HOST)
        return self.home if self.home in places else HOST

    def _placed(self, work: Work, result: Any, is_moved: bool) -> Any:
        """A move to another device is a copy, though the trace has only one."""
        if self.home == HOST:
            return result
        if is_moved and isinstance(result, Tensor) and self._settle(result, self.target) != self.target:
            result = work(Tensor.clone, (result,), {})
        for x in leaves(result):
            if isinstance(x, Tensor):
                self._settle(x, self.target)
        return result


class Showing(TorchFunctionMode):
    """The mode under which a model's code sees its `devices`, and has autocast's policy applied by hand."""

    def __init__(self, devices: Devices, autocast: Autocast) -> None:
        super().__init__()
        self.devices, self._autocast = devices, autocast

    @property
    def autocast(self) -> Autocast:
        """That of the running torch function. A GPU's leaves the host's work alone."""
        return self._autocast if self.devices.target == self.devices.home else Autocast()

    @past_patches
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad:
            with self:  # for the model's own code in backward
                grad = functools.partial(modes.without_overrides(func), *args, **kwargs or {})
                return self.devices.differentiate(grad, *args[:2])
        if not self.devices.is_shown:
            return func(*args, **kwargs or {})
        return self.devices.call(lambda *call: self.autocast.call(*call), func, args, kwargs or {})


@contextlib.contextmanager
def shown_by_fakes() -> Iterator[None]:
    """Meanwhile a fake's `device`, which comes to no torch function mode, answers as a `Showing` one would."""
    original = vars(_torch.FakeTensor)["device"]

    def device(fake: Tensor) -> Any:
        for mode in modes.function_modes():
            if isinstance(mode, Showing) and mode.devices.is_shown:
                return mode.devices.of(fake)
        return original.fget(fake)

    _torch.FakeTensor.device = property(device, original.fset)  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        _torch.FakeTensor.device = original  # type: ignore[method-assign]


def tests_tensor_types(code: CodeType) -> bool:
    """Whether it asks `isinstance(x, torch.cuda.FloatTensor)` or the like, which only a real tensor can answer."""
    if "isinstance" not in code.co_names or not any(map(_TENSOR_TYPE.fullmatch, code.co_names)):
        return False
    is_inside = False
    for each in dis.get_instructions(code):
        is_inside = each.argval == "isinstance" or (is_inside and each.opname != "CALL")
        if is_inside and _TENSOR_TYPE.fullmatch(str(each.argval)):
            return True
    return False


def _operands(func: Any, args: Any, kwargs: dict[str, Any]) -> Sequence[Any]:
    """The arguments that decide where a torch function runs. A tensor that is only a size or a number does not."""
    first = args[:1] or tuple(kwargs.values())[:1]
    if modes.is_constructor(func):
        return first if func in _COPIES else ()
    return leaves(first if args and _follows_first(getattr(func, "__name__", "")) else (args, kwargs))


@functools.cache
def _follows_first(name: str) -> bool:
    """Whether a function's result lies with its first argument, wherever the others do."""
    if name in ("__getitem__", "new_tensor", "reshape_as"):
        return True
    packet = getattr(aten, name, None) if name.isidentifier() and not name.startswith("__") else None
    overloads = [getattr(packet, x) for x in packet.overloads()] if isinstance(packet, _torch.OpOverloadPacket) else []
    later = (x for op in overloads for x in _torch.schema(op).arguments[1:] if not x.is_out)
    return bool(overloads) and not any("Tensor" in str(x.type) for x in later)


def _second(args: Any, kwargs: dict[str, Any], name: str) -> Any:
    return args[1] if len(args) > 1 else kwargs.get(name)


def _storage(x: Tensor) -> torch.UntypedStorage | None:
    with _torch.without_function_modes():
        is_dense = type(x) in (_torch.FakeTensor, Tensor, torch.nn.Parameter) and x.layout == torch.strided
        return x.untyped_storage() if is_dense else None


def _type_name(dtype: torch.dtype, device: torch.device) -> str:
    with _torch.without_function_modes(), _torch.without_dispatch_modes():
        name = torch.empty(0, dtype=dtype, device=HOST).type()
    return name if device == HOST else name.replace("torch.", "torch.cuda.")


def _check_override(func: Any) -> None:
    """A function that hands itself to the modes runs outside them, where it would see the actual device."""
    if type(func) is FunctionType and is_users(func.__code__.co_filename) and _NAMES & {*func.__code__.co_names}:
        raise Escape(f"`{func.__name__}` asks for a device, and hands itself to `__torch_function__`")
