"""The options of `compile` and `plan`, checked."""

import difflib
import math
import os
from dataclasses import dataclass, field, fields, replace
from typing import Any

from autopar.errors import UsageError
from autopar.ir.hardware import Hardware
from autopar.ir.pins import matches
from autopar.ir.units import parse_bytes

CHOICES: dict[str, tuple[Any, ...]] = {
    "strategy": ("auto", "ddp", "fsdp", "tp", "ep"),
    "recompute": ("auto", "none", "selective", "full"),
    "outputs": ("auto", "all"),
    "precision": (None, "bf16", "fp8"),
    "quantize": (None, "int8", "nf4"),
    "compress": (None, "bf16", "fp8", "powersgd"),
    "backend": ("inductor", "eager"),
    "inference": (False, True),
    "batch": ("global", "local"),
    "schedule": ("auto", "1f1b", "interleaved", "zero-bubble"),
    "offload": ("auto", "none", "optimizer", "parameters", "activations", "all"),
}
SWITCHES = ("verify", "tune")
"""Options of `compile` that a plan does not record."""
MAX_MICROBATCHES = 4096


@dataclass(frozen=True)
class Outside:
    """What a step needs outside the model's graph. autopar finds it out, and a plan records it."""

    between: int = field(default=0, compare=False)
    """Bytes that a loss, or another model's call, adds between the forward and the backward pass."""
    optimizer_copies: float | None = None
    """The temporaries of the optimizer's step, as a multiple of the parameters that it steps. None for AdamW's."""
    optimizer_workspace: int = 0
    """Bytes that the step needs however the parameters are sharded, for work on whole matrices."""
    optimizer_flops: tuple[int, ...] = ()
    """Of that work on one device: in 16-bit matmuls, and in wider ones."""


@dataclass(frozen=True)
class Options:
    """See docs/guide.md for what each means."""

    memory: int | None = None
    optimizer: str | float = "adamw"
    strategy: str = "auto"
    recompute: str = "auto"
    outputs: str = "auto"
    precision: str | None = None
    backend: str = "inductor"
    inference: bool = False
    batch: str = "global"
    unbatched: tuple[str, ...] = ()
    accumulate: int = 1
    timeout: float | None = field(default=None, compare=False)
    microbatches: int | str = "auto"
    stages: int | str = "auto"
    schedule: str = "auto"
    offload: str = "auto"
    quantize: str | None = None
    compress: str | None = None
    decode: int | None = None
    offload_to: str | None = field(default=None, compare=False)
    outside: Outside = Outside()

    def __post_init__(self) -> None:
        if isinstance(self.outside, dict):  # as `asdict` leaves it
            object.__setattr__(self, "outside", Outside(**self.outside))
        if not isinstance(self.outside, Outside):
            raise UsageError("unknown option 'outside'")
        for name, allowed in CHOICES.items():
            if getattr(self, name) not in allowed:
                raise UsageError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {getattr(self, name)!r}")
        if type(self.accumulate) is not int or self.accumulate < 1:
            raise UsageError(f"accumulate must be a whole number from 1 up, not {self.accumulate!r}")
        for name in ("microbatches", "stages"):
            if (n := getattr(self, name)) != "auto" and not (type(n) is int and 1 <= n <= MAX_MICROBATCHES):
                raise UsageError(f"{name} must be 'auto' or a whole number from 1 to {MAX_MICROBATCHES}, not {n!r}")
        if self.schedule != "auto" and self.count_of("stages") == 1:
            raise UsageError(f"schedule={self.schedule!r} is for a pipeline: give `stages` too")
        if not isinstance(self.offload_to, str | os.PathLike | None) or self.offload_to == "":
            raise UsageError(f"offload_to must be the path of a folder, not {self.offload_to!r}")
        object.__setattr__(self, "offload_to", self.offload_to and os.fspath(self.offload_to))
        if self.decode is not None and not (type(self.decode) is int and 0 < self.decode < 2**24):
            raise UsageError(f"decode must be a positive number of new tokens, not {self.decode!r}")
        if self.timeout is not None and not (type(self.timeout) in (int, float) and 0 < self.timeout < 2**31):
            raise UsageError(f"timeout must be a positive number of seconds, not {self.timeout!r}")
        object.__setattr__(self, "timeout", self.timeout and float(self.timeout))
        names = [self.unbatched] if isinstance(self.unbatched, str) else self.unbatched
        if not isinstance(names, list | tuple | set) or not all(isinstance(name, str) for name in names):
            raise UsageError(f"unbatched must be a list of the names of inputs, not {self.unbatched!r}")
        object.__setattr__(self, "unbatched", tuple(sorted(names)))
        sized = isinstance(self.optimizer, int | float) and 0 <= self.optimizer < math.inf
        if not sized and self.optimizer not in ("adamw", "sgd"):
            raise UsageError(
                f"optimizer must be 'adamw', 'sgd', bytes per parameter, an optimizer's class or a function that makes"
                f" one, not {self.optimizer!r}"
            )

    @staticmethod
    def parse(given: dict[str, Any]) -> "Options":
        known = [each.name for each in fields(Options)]
        for name in sorted(given.keys() - set(known)):
            similar = difflib.get_close_matches(
                name, [*known, "pin", "weights", "hardware", "plan", "example_args", "example_kwargs", *SWITCHES], 1
            )
            raise UsageError(f"unknown option {name!r}" + "".join(f"; did you mean {s!r}?" for s in similar))
        sized: dict[str, Any] = {} if given.get("memory") is None else {"memory": parse_bytes(given["memory"])}
        return Options(**given | sized)

    def cap(self, hardware: Hardware) -> int:
        """Bytes for each device."""
        return self.memory or hardware.memory - hardware.reserve

    def sparing(self, spare: int, hardware: Hardware) -> "Options":
        """With a cap that is so many bytes lower."""
        return replace(self, memory=max(1, self.cap(hardware) - spare))

    def count_of(self, name: str) -> int | None:
        """Of "stages" or "microbatches". None if the planner is to choose, which a named strategy rules out."""
        given = getattr(self, name)
        return given if isinstance(given, int) else None if self.strategy == "auto" else 1

    def may_offload(self, device_type: str) -> bool:
        """Whether the planner may offload more than it is told to. Raises if it is told to, and has no place for it."""
        has_place = bool(self.offload_to) or device_type == "cuda"
        if self.offload not in ("auto", "none") and not has_place:
            raise UsageError(f"offload={self.offload!r} on a CPU needs offload_to=, a folder on a local disk")
        return has_place and self.offload == "auto" and (self.strategy == "auto" or bool(self.offload_to))

    def has_own_rows(self, name: str, ndim: int) -> bool:
        """Whether each rank passes its own rows of this input. Scalars, and what `unbatched` names, have none."""
        return self.batch == "local" and ndim > 0 and not any(matches(name, pattern) for pattern in self.unbatched)

    def optimizer_bytes(self, itemsize: int) -> float:
        """Optimizer state for one parameter element of `itemsize` bytes."""
        if isinstance(self.optimizer, str):
            return 2 * itemsize if self.optimizer == "adamw" else 0
        return self.optimizer
