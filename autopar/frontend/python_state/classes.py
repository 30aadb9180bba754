"""The classes of a trace's stand-ins. A fake's is not `Tensor`, nor a symbol's `int`, and the model must not see it."""

import contextlib
import sys
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from autopar import _torch
from autopar.frontend import surface
from autopar.frontend.origin import is_script
from autopar.frontend.python_state.reads import Namespace, mentions

_NUMBER_OF: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_OF_TENSORS = frozenset(("Tensor", "Parameter"))


class RealClasses(contextlib.ExitStack):
    """Until its exit, `type(x)` and `x.__class__` are those of what `x` stands for, in the code that it has seen."""

    def see(self, code: CodeType, namespace: Namespace) -> None:
        """Before code first runs. A library's counts if it names a tensor's class."""
        found, is_own = mentions(code), is_script(code.co_filename)
        if "type" in found.globals and "type" not in namespace and (is_own or _OF_TENSORS & found.names):
            namespace["type"] = _Type
            self.callback(namespace.pop, "type", None)
        if is_own and "__class__" in code.co_names and "__getattribute__" not in vars(_torch.FakeTensor):
            _torch.FakeTensor.__getattribute__ = _attribute  # type: ignore[method-assign, assignment]
            self.callback(delattr, _torch.FakeTensor, "__getattribute__")


def is_builtin_type_in(table: Any) -> bool:
    """Whether these are globals in which `type` means Python's own, so that `RealClasses` may set it."""
    return isinstance(table, dict) and "__builtins__" in table and table.get("type", _Type) is _Type


def _class_of(item: Any) -> type:
    if issubclass(kind := type(item), _torch.FakeTensor):
        return nn.Parameter if isinstance(item, nn.Parameter) else Tensor
    return _NUMBER_OF.get(kind) or (item.__class__ if surface.is_ours(kind) else kind)


def _attribute(fake: Tensor, name: str) -> Any:
    if name == "__class__" and is_script(sys._getframe(1).f_code.co_filename):
        return _class_of(fake)
    return object.__getattribute__(fake, name)


class _AsType(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not _Type:  # a metaclass that was defined meanwhile
            return super().__call__(*args, **kwargs)
        if len(args) == 1:
            return _Type if (kind := _class_of(args[0])) is type else kind
        name, bases, table = args
        return type(name, bases, {"__module__": sys._getframe(1).f_globals.get("__name__")} | table, **kwargs)

    def __instancecheck__(cls, item: Any) -> bool:
        return isinstance(item, type) if cls is _Type else super().__instancecheck__(item)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, type) if cls is _Type else super().__subclasscheck__(kind)

    def __getitem__(cls, item: Any) -> Any:
        return type[item]


class _Type(type, metaclass=_AsType):
    """In place of `type` among a module's globals."""
