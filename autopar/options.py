"""The keyword options of `compile` and `plan`, with their types, for editors. docs/guide.md describes each."""

import os
from collections.abc import Callable, Sequence
from typing import Literal, TypedDict

from torch.optim import Optimizer


class CompileOptions(TypedDict, total=False):
    memory: int | float | str | None
    """The cap on one device's peak, as bytes or text such as "70GiB". The default is the device's, less a reserve."""
    optimizer: Literal["adamw", "sgd"] | float | Callable[..., Optimizer]
    """Whose state to leave room for: a name, bytes for each parameter, or what makes the optimizer."""
    precision: Literal["bf16", "fp8"] | None
    """Mixed precision, with float32 parameters."""
    batch: Literal["global", "local"]
    """Whether each rank passes the whole batch, or its own rows."""
    unbatched: str | Sequence[str]
    """Under `batch="local"`, the inputs that have no rows."""
    accumulate: int
    """Backward passes for each step of the optimizer."""
    outputs: Literal["auto", "all"]
    """Under "auto", a model that returns a loss to train on returns None for its larger tensors."""
    inference: bool
    """Whether no training will follow."""
    strategy: Literal["auto", "ddp", "fsdp", "tp", "ep"]
    """Restricts the search to one kind of parallelism."""
    recompute: Literal["auto", "none", "selective", "full"]
    microbatches: int | Literal["auto"]
    stages: int | Literal["auto"]
    schedule: Literal["auto", "1f1b", "interleaved", "zero-bubble"]
    offload: Literal["auto", "none", "optimizer", "parameters", "activations", "all"]
    offload_to: str | os.PathLike[str] | None
    """A folder on a local disk. The default is a GPU's host memory."""
    quantize: Literal["int8", "nf4"] | None
    """The format of frozen weights."""
    compress: Literal["bf16", "fp8", "powersgd"] | None
    """How gradients travel."""
    backend: Literal["inductor", "eager"]
    timeout: float | None
    """Seconds that a rank waits for the others."""
    verify: bool
    """Whether each new program is compared with plain PyTorch."""
    tune: bool
    """Whether the best few plans are timed before the first step, and the fastest is kept."""


class PlanOptions(CompileOptions, total=False):
    decode: int | None
    """Plans generating this many tokens."""
