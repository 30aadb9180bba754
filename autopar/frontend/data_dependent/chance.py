"""The host's random generators: Python's, NumPy's and torch's."""

import contextlib
import pickle
import random
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from autopar import _torch
from autopar.frontend.callers import Function

_PYTHON = "random uniform gauss normalvariate betavariate expovariate randint randrange choice choices sample shuffle"
DRAWS = (
    *(Function(f"random.{name}", None, ((vars(random), name),)) for name in _PYTHON.split()),
    *(
        Function(f"numpy.random.{name}", None, ((vars(np.random), name),))
        for name in np.random.mtrand.__all__
        if name.islower() and not name.endswith(("seed", "state", "generator"))
    ),
)
STATES = (
    *(Function(name, None, ((vars(random), name),)) for name in ("getstate", "setstate")),
    *(Function(name, None, ((vars(np.random), name),)) for name in ("get_state", "set_state")),
)
UNLIKELY_SEED = 3_141_592_653
"""For a trace. If the model seeds a generator itself, the state then differs."""


@dataclass(frozen=True)
class Chance:
    """Their states."""

    host: bytes
    tensors: tuple[bytes, ...]
    device: torch.device

    @staticmethod
    def now(device: torch.device) -> "Chance":
        with _torch.without_dispatch_modes():
            states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
            return Chance(host_state(), tuple(x.numpy().tobytes() for x in states), device)

    @property
    def checksum(self) -> int:
        return zlib.crc32(b"".join([self.host, *self.tensors]))

    def restore(self, device: torch.device | None = None) -> None:
        python, numpy = pickle.loads(self.host)
        random.setstate(python)
        np.random.set_state(numpy)
        with _torch.without_dispatch_modes():
            cpu, *gpu = (torch.frombuffer(bytearray(state), dtype=torch.uint8) for state in self.tensors)
            torch.set_rng_state(cpu)
            for state in gpu:
                torch.cuda.set_rng_state(state, device or self.device)


def host_state() -> bytes:
    state: Any = np.random.get_state()
    return pickle.dumps((random.getstate(), (state[0], state[1].tolist(), *state[2:])))


@contextlib.contextmanager
def undone(device: torch.device, seed: int = 0) -> Iterator[Chance]:
    """Meanwhile the generators draw the same on every rank. Gives the state that they start from."""
    before = Chance.now(device)
    try:
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        yield Chance.now(device)
    finally:
        before.restore()
