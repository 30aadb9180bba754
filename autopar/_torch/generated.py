"""Inductor's generated code, in a form that loads without its compiler.

A hit in Inductor's own cache imports the compiler, reads all of torch's and Triton's files for a checksum, and traces
the graph again for its key. For the small graphs that autopar compiles, that is nearly all of a warm start.
"""

import ast
import functools
import hashlib
import importlib.util
import json
import os
import platform
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

Boxed = Callable[[list[Any]], Sequence[Tensor]]

_COMPILER = ("_inductor", "_decomp", "_refs", "_prims", "_prims_common")
"""The folders of torch whose code decides what is generated."""
_PASSES = """pre_grad_custom_pass joint_custom_pre_pass joint_custom_post_pass post_grad_custom_pre_pass
    post_grad_custom_post_pass _pre_fusion_custom_pass""".split()
"""The settings that hold a script's code, and that Inductor does not list with the others."""
_NEEDS_THE_COMPILER = re.compile(r"torch\.ops\.(?!aten\b)|torch\._inductor\b")


@dataclass(frozen=True)
class Generated:
    """A compiled graph, as text and file names."""

    source: str
    """Python that defines `call`. It has Triton's kernels inside it."""
    libraries: Mapping[str, str]
    """The file of each C++ kernel within Inductor's folder, by its name in the source."""
    aligned: Sequence[int]
    """The inputs that must be copied if their address is not aligned."""

    def load(self) -> "Loaded":
        scope: dict[str, Any] = {name: _kernel(folder() / file) for name, file in self.libraries.items()}
        exec(compile(self.source, "<inductor>", "exec"), scope)
        if not self.aligned:
            return Loaded(scope["call"], self.source)
        from torch._inductor.utils import align_inputs_from_check_idxs

        return Loaded(align_inputs_from_check_idxs(scope["call"], self.aligned, set()), self.source)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Loaded:
    """It serves as what `compile_boxed` returns does."""

    current_callable: Boxed
    source_code: str

    def __call__(self, inputs: list[Any]) -> Sequence[Tensor]:
        return self.current_callable(inputs)


def folder() -> Path:
    """Inductor's cache."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir())


def circumstances(device: torch.device) -> str | None:
    """All that generated code depends on, besides the graph and its inputs' types.

    None if Inductor's caches are off, or if its settings hold code, which no key can stand for.
    """
    from torch._inductor import config

    if config.force_disable_caches or not config.fx_graph_cache or any(getattr(config, x, None) for x in _PASSES):
        return None
    matmul = torch.backends.cuda.matmul
    try:
        settings = json.dumps(config.save_config_portable(ignore_private_configs=False), sort_keys=True)
    except (TypeError, RuntimeError):
        return None
    variables = [x for x in sorted(os.environ) if x.startswith(("TORCHINDUCTOR_", "ATEN_")) and "_CACHE_DIR" not in x]
    facts = (
        settings,
        [(name, os.environ[name]) for name in variables],
        torch.compiler.config.cache_key_tag,
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.utils.deterministic.fill_uninitialized_memory,  # type: ignore[attr-defined]
        matmul.fp32_precision,
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_bf16_reduced_precision_reduction,
        _installation(),
        _processor(device),
    )
    return repr(facts)


@functools.cache
def _installation() -> str:
    """Files go by their sizes and times. Reading them would take as long as all the rest."""
    root = Path(torch.__file__).parent
    files = (path.stat() for name in _COMPILER for path in sorted((root / name).rglob("*.py")))
    facts = [torch.version.git_version, platform.python_version(), [(x.st_size, x.st_mtime_ns) for x in files]]
    return hashlib.sha256(repr(facts).encode()).hexdigest()


@functools.cache
def host_instructions() -> object:
    """Those that the processor has, and the widest that torch may use."""
    info = Path("/proc/cpuinfo")
    flags = re.findall(r"^(?:flags|Features)\s*:(.*)", info.read_text(), re.MULTILINE) if info.exists() else []
    return platform.machine(), flags[:1] or platform.node(), torch.backends.cpu.get_cpu_capability()


@functools.cache
def _processor(device: torch.device) -> object:
    """C++ is compiled for the very instructions that the host has, also for a graph on a GPU."""
    host = host_instructions()
    if device.type != "cuda":
        return host
    import triton

    gpu = torch.cuda.get_device_properties(device)
    return host, gpu.name, gpu.major, gpu.minor, gpu.multi_processor_count, triton.__version__


def generated_by(compiled: Any) -> Generated | None:
    """The code behind a result of `compile_boxed`. None unless that is all that the result consists of."""
    from torch._inductor.output_code import CompiledFxGraph

    if not isinstance(compiled, CompiledFxGraph) or compiled.constants or compiled.mutated_inputs:
        return None
    call: Any = compiled.current_callable
    is_aligning = getattr(call, "__qualname__", "").startswith("align_inputs_from_check_idxs.")
    scope = {} if is_aligning else getattr(call, "__globals__", {})
    if not is_aligning and scope.get("call") != call:  # Inductor has wrapped it, as in a CUDA graph
        return None
    statements, libraries = ast.parse(compiled.source_code).body, {}
    for statement in list(statements):
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(_, "cpp_pybinding"))) if name in scope:
                libraries[name] = os.path.relpath(scope[name].__self__.__file__, folder())
                statements.remove(statement)
    statements = _needed_for_call(statements)
    attributes = (x for statement in statements for x in ast.walk(statement) if isinstance(x, ast.Attribute))
    if any(_NEEDS_THE_COMPILER.match(ast.unparse(x)) for x in attributes):
        return None
    source = ast.unparse(ast.Module(statements, []))
    return Generated(source, libraries, list(compiled.inputs_to_check) if is_aligning else [])


def _needed_for_call(statements: Sequence[ast.stmt]) -> list[ast.stmt]:
    """Leave out the imports and definitions that `call` does not lead to, and the module's own benchmark."""
    needed: set[str] = {"call"}
    kept: list[ast.stmt] = []
    while True:
        found = [x for x in statements if (names := _serves(x)) is None or not needed.isdisjoint(names)]
        if len(found) == len(kept):
            return kept
        kept = found
        needed.update(name for statement in kept for name in _names(statement))


def _serves(statement: ast.stmt) -> list[str] | None:
    """The names for whose sake a statement is there. None if that is not known."""
    match statement:
        case ast.Import(names) | ast.ImportFrom(_, names):
            return [x.asname or x.name.partition(".")[0] for x in names]
        case ast.Assign([ast.Name(name)]) | ast.FunctionDef(name) | ast.ClassDef(name) | ast.Delete([ast.Name(name)]):
            return [name]
        case ast.Expr(ast.Call(ast.Attribute(ast.Name("async_compile"), "wait"))):
            return ["async_compile"]
        case ast.If(ast.Compare(ast.Name("__name__"))):
            return []
    return None


def _names(statement: ast.stmt) -> Iterator[str]:
    return (x.id for x in ast.walk(statement) if isinstance(x, ast.Name))


@functools.cache
def _kernel(path: Path) -> Callable[..., None]:
    """The library finds a tensor's address through a function whose own address it takes from the environment."""
    guards: Any = torch._C._dynamo.guards
    os.environ["_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"] = str(guards._torchinductor_pyobject_tensor_data_ptr)
    spec: Any = importlib.util.spec_from_file_location(f"{path.name.partition('.')[0]}.kernel", path)
    return importlib.util.module_from_spec(spec).kernel  # type: ignore[no-any-return]
