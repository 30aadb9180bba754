"""Where each traced node came from: its module, its source line, and for backward, its forward node."""

import argparse
import bisect
import contextlib
import functools
import os
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any, Protocol

import mpmath
import sympy
import torch
from torch import fx, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from autopar import _torch

_FOLDERS = (Path(__file__).parents[1], *(Path(str(package.__file__)).parent for package in (torch, sympy, mpmath)))
_MACHINERY = tuple(f"{folder}{os.sep}" for folder in _FOLDERS)
_DISTRIBUTIONS = f"{Path(torch.distributions.__file__).parent}{os.sep}"
NAMESPACES = (SimpleNamespace, argparse.Namespace)
_STANDARD_LIBRARY = sysconfig.get_paths()["stdlib"]


@functools.cache
def is_users(filename: str) -> bool:
    """Whether a file belongs to the model, as opposed to autopar, Python, or torch and its algebra of sizes."""
    standard = filename.startswith(_STANDARD_LIBRARY) and "-packages" not in filename
    return filename in ("<stdin>", "<string>") or not (standard or filename.startswith("<") or is_machinery(filename))


def is_script(filename: str | None) -> bool:
    """Whether it is the user's own, and not a library's."""
    return filename is not None and is_users(filename) and "-packages" not in filename


def is_scripts_class(kind: type) -> bool:
    module = kind.__module__
    return module != "builtins" and is_script(getattr(sys.modules.get(module), "__file__", "<string>"))


def is_scripts_object(item: Any) -> bool:
    return type(item) in NAMESPACES or is_scripts_class(type(item))


@functools.cache
def is_machinery(filename: str) -> bool:
    """Whether it is autopar's, or torch's and its algebra's."""
    return filename.startswith(_MACHINERY)


def is_distributions(filename: str) -> bool:
    """Whether it is of `torch.distributions`, which has settings and registries as any other library does."""
    return filename.startswith(_DISTRIBUTIONS)


@dataclass(frozen=True, eq=False)
class ModuleCall:
    """One call of a submodule. Two calls of one module are not equal."""

    path: str
    kind: type


@dataclass(frozen=True, slots=True)
class Origin:
    """Where in the model a traced node was made."""

    position: int = 0
    """Counts forward nodes. A backward node has the position of the forward node that it differentiates."""
    backward: bool = False
    calls: tuple[ModuleCall, ...] = ()
    """The submodules that were running, outermost first."""
    line: str = ""

    @property
    def module(self) -> str:
        return self.calls[-1].path if self.calls else ""


_NOWHERE = Origin()


def origin(node: fx.Node) -> Origin:
    return node.meta.get("origin", _NOWHERE)  # type: ignore[no-any-return]


class Listener(Protocol):
    """Hears of each call of a submodule, while that is the last of the recorder's `calls`."""

    def enter(self, module: nn.Module, args: Any, /) -> None: ...

    def leave(self, module: nn.Module, result: Any, /) -> None: ...


class Recorder:
    """Stamps the nodes of one trace with their `Origin`."""

    def __init__(self, model: nn.Module) -> None:
        self._paths = {id(module): path for path, module in model.named_modules()}
        """By id, as a module may hash its state."""
        self.calls: tuple[ModuleCall, ...] = ()
        self.position = 0
        """Of the next forward node."""
        self.entered: set[int] = set()
        self._passes = {_torch.backward_number()}
        self._forward: list[Origin] = []
        self._autograd_numbers: list[int] = []
        self._differentiating: int | None = None

    @property
    def derivatives(self) -> int:
        """How many passes of autograd have made nodes during the forward pass."""
        return len(self._passes) - 1

    @contextlib.contextmanager
    def forward(self, listener: Listener) -> Iterator[None]:
        """Record the forward pass. Nodes made afterwards count as backward."""

        def enter(module: nn.Module, args: Any) -> None:
            if id(module) in self._paths:
                self.calls = (*self.calls, ModuleCall(self._paths[id(module)], type(module)))
                listener.enter(module, args)
                self.entered.add(id(module))

        def leave(module: nn.Module, _args: Any, result: Any) -> None:
            if id(module) in self._paths:
                listener.leave(module, result)
                self.calls = self.calls[:-1]

        _torch.on_new_node(self._stamp)
        with register_module_forward_pre_hook(enter), register_module_forward_hook(leave, always_call=True):
            yield
        self._forward.append(Origin(self.position))
        self._differentiating = len(self._forward) - 1

    def _stamp(self, node: fx.Node) -> None:
        if self._differentiating is None:
            self._forward.append(Origin(self.position, False, self.calls, line_of(users_frame())))
            self.position += 1
            self._passes.add(_torch.backward_number())
            self._autograd_numbers.append(_torch.next_autograd_number())
            node.meta["origin"] = self._forward[-1]
            return
        if (number := _torch.running_autograd_number()) is not None:
            self._differentiating = min(self._differentiating, bisect.bisect(self._autograd_numbers, number))
        source = self._forward[self._differentiating]
        node.meta["origin"] = Origin(source.position, True, source.calls, source.line)


def line_of(frame: FrameType | None) -> str:
    """As an `Origin` has it."""
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}" if frame else ""


def users_frame() -> FrameType | None:
    """The innermost frame of the model's own code."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "_run_model":
        if is_users(frame.f_code.co_filename):
            return frame
        frame = frame.f_back
    return None
