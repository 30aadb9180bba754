"""What a model can read that lies in no Python object: the clock, files, entropy, and torch's random state."""

import builtins
import functools
import inspect
import io
import json
import os
import queue
import random
import sys
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any

import torch
from torch.overrides import has_torch_function, has_torch_function_unary, has_torch_function_variadic

from autopar.frontend.hints import Escape
from autopar.frontend.origin import is_machinery, is_script, is_users
from autopar.frontend.python_state.standard import HARMLESS, PURE, READERS, THIN, package_of
from autopar.garbage import is_collecting
from autopar.ir.graph import leaves
from autopar.ir.sizes import is_symbolic

_RANDOM_STATE = frozenset(
    id(inspect.unwrap(getattr(library, name)).__code__)
    for library in (torch.random, torch.cuda.random)
    for name in ("get_rng_state", "set_rng_state", "manual_seed", "seed", "initial_seed")
)
"""A program draws from one seed for each call, and knows nothing of these."""
_KNOWN = frozenset(
    """builtins collections torch numpy re array decimal datetime functools weakref _thread _contextvars _random
    _struct _hashlib""".split()
)
_OF_ANY_FILE = frozenset(("flush", "close", "__enter__", "__exit__", "isatty"))
_CHANNELS = frozenset(("sqlite3", "socket", "_socket", "ssl", "_ssl", "_queue"))
"""Through these packages' objects, or a queue to its thread, a library such as an experiment tracker sends data."""
_PUT = queue.Queue.put.__code__
_OVERRIDE_TESTS = (has_torch_function, has_torch_function_unary, has_torch_function_variadic)
"""They are true of any tensor in a trace, which runs under a torch function mode."""
_GET_VARIABLE = type(os.environ).__getitem__.__code__
_MEMORY = """memory_allocated max_memory_allocated memory_reserved max_memory_reserved memory_stats memory_summary
    mem_get_info reset_peak_memory_stats"""
_UNSEEN = {
    id(type(os.environ).__iter__.__code__): "lists the environment",
    id(inspect.unwrap(torch.save).__code__): "writes a file, through `torch.save`",
    **{
        id(inspect.unwrap(getattr(torch.cuda, name)).__code__): f"asks about the GPU's memory, through `{name}`"
        for name in _MEMORY.split()
    },
    id(torch.cuda.Event.record.__code__): "records a CUDA event",
}
"""By the id of their code, functions that read or change what no watch covers."""
_DISPATCH = functools.singledispatch(len).__code__  # type: ignore[attr-defined]
_ENCODE, _HASH = json.JSONEncoder.iterencode.__code__, torch.Tensor.__hash__.__code__
WATCHED = {*_RANDOM_STATE, *_UNSEEN}
WATCHED |= set(map(id, (_DISPATCH, _PUT, random.Random.seed.__code__, _GET_VARIABLE, _ENCODE, _HASH)))
"""The ids of the code whose calls `see_call` and the three functions after it are told of."""
_BOOKKEEPERS = ("importlib", "_frozen_importlib", "logging", "linecache", "warnings", "threading", "tqdm")
_CONSOLES = ("rich", "loguru")
"""They buffer or queue the script's text, so by the time that they write it, it is too late to stop them."""


def see_first_call(frame: FrameType) -> None:
    """Of a function outside torch and Python's library."""
    library = _module_of(frame).partition(".")[0]
    if library in _CONSOLES and frame.f_back and is_script(frame.f_back.f_code.co_filename):
        raise Escape(f"it writes through {library}")


def is_unlisted(frame: FrameType) -> bool:
    """Whether this is a function of Python's library that the script may not call. Finalizers are not its calls."""
    module, name = package_of(_module_of(frame)), frame.f_code.co_name
    is_listed = module in PURE or module in THIN or (module, name) in HARMLESS or name in ("__del__", "<module>")
    is_pythons = _module_of(frame).partition(".")[0] in sys.stdlib_module_names
    return is_pythons and not is_listed and not is_users(frame.f_code.co_filename)


def see_unlisted(frame: FrameType) -> None:
    """Of a call of such a function."""
    caller = frame.f_back
    while caller and package_of(_module_of(caller)) == "contextlib":
        caller = caller.f_back
    if caller and is_script(caller.f_code.co_filename) and not is_collecting():
        raise Escape(f"it calls `{_module_of(frame)}.{frame.f_code.co_qualname}`, which a graph cannot stand for")


def see_call(frame: FrameType) -> None:
    """Of a Python function."""
    code = frame.f_code
    if id(code) in _RANDOM_STATE and not _module_of(frame.f_back).startswith("autopar."):
        raise Escape(f"it uses the state of torch's random generator, through `{code.co_name}`")
    if id(code) in _UNSEEN and _is_for_script(frame.f_back):
        raise Escape(f"it {_UNSEEN[id(code)]}")
    if code is _PUT and _loads_for_script(frame):
        raise Escape("it sends data through a queue")
    if code is _DISPATCH and any(isinstance(x, torch.nn.Parameter) for x in frame.f_locals["args"][:1]):
        raise Escape("it dispatches on a parameter's class")
    if code is random.Random.seed.__code__ and frame.f_locals["a"] is None and _is_for_script(frame):
        raise Escape("it makes a random generator without a seed")


def variable_read_by(frame: FrameType) -> str | None:
    """The environment variable that this call of a Python function reads for the model, if any."""
    if frame.f_code is not _GET_VARIABLE or not isinstance(name := frame.f_locals["key"], str):
        return None
    asker = next(_askers(frame), None)
    return name if asker and is_users(asker.f_code.co_filename) else None


def encodes_a_symbol(frame: FrameType) -> bool:
    """Whether this call turns a symbol into JSON. The encoder would hand it to `default`, as it would no number."""
    return frame.f_code is _ENCODE and any(map(is_symbolic, leaves(frame.f_locals["o"])))


def hashes_a_tensor(frame: FrameType) -> bool:
    """Whether the script makes this call by using a tensor, other than a parameter, as a key."""
    if frame.f_code is not _HASH or isinstance(frame.f_locals["self"], torch.nn.Parameter):
        return False
    return _is_for_script(frame.f_back)


def profiler(on_read: Callable[[], None]) -> Callable[[FrameType, str, Any], None]:
    """For `sys.setprofile`, which sees the calls of C functions. `on_read` hears of those to the clock and to files."""

    def see(frame: FrameType, event: str, function: Any) -> None:
        if event != "c_call" or (function is not builtins.open and is_machinery(frame.f_code.co_filename)):
            return
        if is_collecting():
            return
        owner = function.__self__
        if isinstance(owner, torch.Generator) and is_users(frame.f_code.co_filename):
            raise Escape(f"it uses the state of a random generator, through `{function.__name__}`")
        if isinstance(owner, io.IOBase) and function.__name__.startswith("write") and _loads_for_script(frame):
            raise Escape(f"it writes to a file or a stream, through `{frame.f_code.co_qualname}`")
        if type(owner).__module__ in _CHANNELS and _loads_for_script(frame):
            raise Escape(f"it sends or fetches data, through `{function.__qualname__}`")
        if not _is_known(owner, function.__name__) and _is_for_script(frame):
            if isinstance(owner, io.IOBase):
                raise Escape(f"it uses a file, through `{function.__name__}`")
            raise Escape(f"it calls `{function.__qualname__}` on an object whose state only C code knows")
        if function in _OVERRIDE_TESTS and is_script(frame.f_code.co_filename) and not _hands_over(frame):
            raise Escape("it asks whether a tensor overrides torch's functions")
        if type(owner) is ModuleType and _asks_the_system(frame, owner.__name__, function.__name__):
            if (owner.__name__, function.__name__) not in READERS:
                raise Escape(f"it calls `{owner.__name__}.{function.__name__}`, which a graph cannot stand for")
            on_read()
        if function is builtins.open and _loads_for_script(frame):
            on_read()
        if function.__qualname__.endswith((".now", ".today")) and _is_for_script(frame):
            on_read()

    return see


def _asks_the_system(frame: FrameType, module: str, name: str) -> bool:
    """Of a call of a module's C function: whether that is Python's, is not known to be harmless, and is for the script.

    Pure modules look at frames and the like for their own ends, which counts only if they turn to the system.
    """
    package = package_of(module)
    if package in PURE or (package, name) in HARMLESS or module not in sys.stdlib_module_names:
        return False
    if package == "io" or (package != "posix" and package_of(_module_of(frame)) in PURE):
        return False
    return _is_for_script(frame)


def _hands_over(frame: FrameType) -> bool:
    """Whether the code only passes its call to the override, as torch's own functions do."""
    return "handle_torch_function" in frame.f_code.co_names


def _is_known(owner: object, method: str) -> bool:
    """Whether an object is watched or cannot change, or the method does not touch its contents."""
    if owner is None or isinstance(owner, type | ModuleType):
        return True
    if method == "locked":  # the one thing that a lock tells
        return False
    kind = next((base for base in reversed(type(owner).__mro__) if method in vars(base)), type(owner))
    return kind.__module__.partition(".")[0] in _KNOWN or (isinstance(owner, io.IOBase) and method in _OF_ANY_FILE)


def _is_for_script(frame: FrameType | None) -> bool:
    """Whether the script's own code asks, perhaps through Python's library. Other libraries ask as they load."""
    asker = next(_askers(frame), None)
    return asker is not None and is_script(asker.f_code.co_filename)


def _loads_for_script(frame: FrameType) -> bool:
    """Whether it is inside a library's function that the script has called, such as `np.load`, and not a layer."""
    for asker in _askers(frame):
        if is_script(asker.f_code.co_filename):
            return True
        if is_machinery(asker.f_code.co_filename) and _module_of(asker) != "torch.serialization":
            break
    return False


def _askers(frame: FrameType | None) -> Iterator[FrameType]:
    """The frames outside Python's library, innermost first, up to one that only imports or logs."""
    while frame and not _only_keeps_books(frame):
        if is_users(frame.f_code.co_filename) or is_machinery(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def _only_keeps_books(frame: FrameType) -> bool:
    """A progress bar does, but not the script's text that `tqdm.write` puts above it."""
    is_bookkeeper = _module_of(frame).startswith(_BOOKKEEPERS) and frame.f_code.co_qualname != "tqdm.write"
    return is_bookkeeper or frame.f_code.co_name == "<module>"


def _module_of(frame: FrameType | None) -> str:
    return str(frame.f_globals.get("__name__", "")) if frame else ""
