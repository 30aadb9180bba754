"""Kernels that have no public name, and Inductor."""

import contextlib
import math
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import (
    FakeTensorMode,
)
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from autopar._torch.generated import host_instructions
from autopar._torch.tracing import clean_slate, trace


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


def keep_gpu_busy(seconds: float) -> None:
    """For about so long, on the current stream. An emulated GPU lacks the kernel."""
    with contextlib.suppress(torch.AcceleratorError):
        torch.cuda._sleep(int(2e9 * seconds))


def onednn_linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")  # type: ignore[no-any-return]


def bytes_allocated_by(compiled: Any) -> int:
    """By one call of what `compile_boxed` returned, results included."""
    buffers = re.findall(r"empty_strided_\w+\(\(([\d, ]*)\), \([\d, ]*\), torch\.(\w+)", compiled.source_code)
    return sum(
        math.prod(map(int, re.findall(r"\d+", sizes))) * getattr(torch, dtype).itemsize for sizes, dtype in buffers
    )


def after_first_call(compiled: Any) -> Callable[[list[Any]], Sequence[torch.Tensor]]:
    """What `compile_boxed` returned, without the bookkeeping that only its first call needs."""
    return getattr(compiled, "current_callable", compiled)  # type: ignore[no-any-return]


def _keyed_by_vector_width() -> contextlib.AbstractContextManager[None]:
    """Inductor's cache would hand code that was written for AVX2 to an AVX-512 build, which corrupts the heap.

    Asking Inductor for its width would build and load a C++ program for each, which a graph on a GPU has no use for.
    """
    config: Any = torch.compiler.config
    return config.patch(cache_key_tag=f"{config.cache_key_tag} {host_instructions()}")  # type: ignore[no-any-return]


def share_triton_cache() -> None:
    """Inductor would give each GPU a folder of its own, and so compile each kernel once for every rank."""
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

    os.environ["TRITON_CACHE_DIR"] = triton_cache_dir(0)  # the script's own, if it has set one


def _rounding(is_exact: bool) -> contextlib.AbstractContextManager[None]:
    """If it `is_exact`, Inductor rounds to 16 bits after each operator, also what it would compute as an index.

    One of torch 2.11's patterns would drop a cast that is widened again.
    """
    from torch._inductor import config

    exact = {"emulate_precision_casts": True, "constant_and_index_propagation": False, "pattern_matcher": False}
    return config.patch(exact if is_exact else {})  # type: ignore[no-any-return]


def inductor(module: GraphModule, inputs: Sequence[Any], is_exact: bool) -> Any:
    """As a back end for `torch.compile`."""
    from torch._inductor.compile_fx import compile_fx

    with _keyed_by_vector_width(), _rounding(is_exact):
        return compile_fx(module, inputs)


def compile_boxed(module: GraphModule, inputs: Sequence[torch.Tensor]) -> Callable[[list[Any]], Sequence[torch.Tensor]]:
    """Compile for these inputs' strides, as one graph. The result empties the list that it is called with."""
    from torch._guards import TracingContext, tracing
    from torch._inductor.compile_fx import compile_fx_inner
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.virtualized import V

    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)  # the disk cache needs a ShapeEnv
    with clean_slate(), _rounding(module.meta.get("is_exact", False)):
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
