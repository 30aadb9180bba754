"""Fitting the token's graph, the prompt's and their cache under the cap."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.codegen.program import Program
from autopar.compiler.driver import Compiler
from autopar.compiler.settings import Settings
from autopar.errors import AutoparError, CaptureError, InfeasibleError
from autopar.frontend.structure import split
from autopar.integrations.transformers.decoding.decoder import Decoder, slots_of
from autopar.integrations.transformers.decoding.planning import decoding_options, leaving_room
from autopar.integrations.transformers.decoding.storage import CacheStorage
from autopar.ir.plan import PlanData
from autopar.runtime.offload import tier_for
from autopar.runtime.parameters.aliases import with_aliases_whole
from autopar.runtime.repeat import Repeater
from autopar.runtime.replay import suits
from autopar.runtime.runner import Runner

LEAST_CAPACITY = 128
MAX_SHAPES = 8
"""A token's graph is compiled for this many shapes of the cache. Calls with others run in plain PyTorch."""
KEPT_SHARE = 0.1
"""A cache stays between calls only if it takes at most this share of the cap. The script may have other uses for it."""


class TooManyShapes(Exception):
    """The token has been compiled for `MAX_SHAPES` other shapes of the cache."""


@dataclass(frozen=True)
class Remainder:
    """What is left of a call of `generate`."""

    cache: Any
    like: Any
    """A cache of that kind which has seen a token, and so shows its sizes."""
    batch: int
    length: int
    """The position of the next token."""
    needed: int
    """The least capacity."""
    token: Callable[[], Mapping[str, Any]]
    """The next token's inputs, padded to the decoder's capacity."""
    prompt: Mapping[str, Any] | None
    """None if it has run."""


class Graphs:
    """The compiled prompt and tokens of one model. They share a runner, and so their layouts."""

    def __init__(self, trainer: Runner, decoder: Decoder) -> None:
        self._trainer, self.decoder, self.storage = trainer, decoder, CacheStorage(decoder)
        self.runner = self._new_runner()
        self._shapes: set[object] = set()
        self._tight: set[object] = set()
        """Sizes that have no room for a larger cache than they need."""
        self._latest: Program | None = None
        """The token for which the cache was last allocated."""

    def open(self, rest: Remainder) -> None:
        """Compile what is missing, allocate the cache, and move the call's entries into it."""
        runner = self.runner
        if tenant := self._trainer.tenant:
            tenant.take_back(self.storage.release)
        try:
            token = self._fit(rest)
        except InfeasibleError as error:
            self.runner = runner
            message = f"{rest.batch} rows of {rest.needed} tokens cannot be generated: {error}"
            raise InfeasibleError(message, error.min_memory + _held_by(self._trainer)) from None
        self.storage.allocate(token.layouts, self.runner.world)
        self.storage.take_over(rest.cache)
        self._latest = token

    def close(self) -> None:
        """After a call. A CUDA graph reads the cache at one address, so a small one stays until its room is needed.

        A graph with collectives does not outlast the call, as `destroy_process_group` would wait for it for ever.
        """
        self.decoder.drop_state()
        token, tenant, world = self._latest, self._trainer.tenant, self.runner.world
        if world.size > 1:
            self.runner.release_graphs()
        is_replayed = token and world.place.device == "cuda" and world.size == 1 and suits(token)
        if tenant and token and is_replayed and self.storage.nbytes <= KEPT_SHARE * token.plan.predicted.memory_cap:
            tenant.keep_while_idle(self.storage.release)
        else:
            self.storage.release()

    def _fit(self, rest: Remainder) -> Program:
        """Best is a cache with room for later calls, in the layouts so far. Failing that, both are cut to fit."""
        sizes = rest.batch, rest.length, rest.needed
        roomy = max(LEAST_CAPACITY, self.decoder.capacity, 1 << (rest.needed - 1).bit_length())
        with contextlib.suppress(InfeasibleError):
            token = self._token(rest, rest.needed if sizes in self._tight else roomy)
            self._prompt(rest)
            return token
        self._tight.add(sizes)
        self.runner.release_graphs()  # `close` reaches only the new runner's

        def anew(spare: int) -> PlanData:
            self.runner = self._new_runner(spare)
            return self._token(rest, rest.needed).plan

        leaving_room(anew, lambda _: self._prompt(rest))
        return self._token(rest, rest.needed)

    def _token(self, rest: Remainder, capacity: int) -> Program:
        decoder, runner = self.decoder, self.runner
        dtype = torch.bfloat16 if runner.options.precision else None
        decoder.adapt(rest.cache, slots_of(rest.like, decoder.model.config, capacity, dtype), capacity)
        inputs = rest.token()
        shape = rest.batch, capacity, *(x.shape for x in split(inputs.get("encoder_outputs"))[1])
        if shape not in self._shapes and len(self._shapes) == MAX_SHAPES:
            raise TooManyShapes(f"it has compiled {MAX_SHAPES} other shapes of the cache")
        self.storage.declare(rest.batch, runner.world)
        try:
            program = runner.program_for((position(rest.length),), inputs, is_repeated=True)
        except (
            AssertionError,
            ValueError,
        ) as error:  # if it is not about the spare slots, the plain pass raises it again
            if isinstance(error, AutoparError):
                raise
            raise CaptureError(f"its own check fails with a cache of a fixed size: {error}") from error
        self._shapes.add(shape)
        return program

    def _prompt(self, rest: Remainder) -> None:
        if rest.prompt is not None:
            self.runner.program_for((None,), rest.prompt)

    def _new_runner(self, spare: int = 0) -> Repeater:
        trainer, held = self._trainer, _held_by(self._trainer)
        first = trainer.compiler.planner.first
        cap = first.options.cap(first.hardware) if first else trainer.options.memory
        mesh = trainer.world.mesh if trainer.program else trainer.settings.mesh
        options = decoding_options(trainer.options, cap and max(1, cap - held))
        pins = with_aliases_whole({}, self.decoder, mesh)
        settings = Settings(mesh, options, pins, trainer.settings.hardware, spare=spare, is_decoding=True)
        compiler = Compiler(settings, replace(trainer.world, has_own_rows=False), tier_for)
        return Repeater(self.decoder, compiler, is_trained=False)


def position(length: int) -> Tensor:
    return torch.tensor(length, device="cpu")


def _held_by(trainer: Runner) -> int:
    """Bytes that stay between calls: optimizer state, gradients and other models. On all ranks together."""
    plan = trainer.compiler.planner.first
    held = sum(plan.predicted.memory.get(kind, 0) for kind in ("optimizer", "error feedback")) if plan else 0
    held += sum(_torch.local_of(x.grad).nbytes for x in trainer.model.parameters() if x.grad is not None)
    return max(trainer.world.gather(held + (trainer.tenant.held_by_others() if trainer.tenant else 0)))
