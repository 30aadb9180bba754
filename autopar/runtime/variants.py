"""Which trace and which program a call gets."""

import functools
import logging
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from autopar.codegen.program import Program
from autopar.errors import AutoparError, CaptureError
from autopar.frontend.capture import Mode
from autopar.frontend.state import State
from autopar.frontend.structure import Arguments
from autopar.ir.graph import Role
from autopar.ir.sizes import Lengths
from autopar.planning import Traced, trace
from autopar.runtime.lengths import Family, History, Shapes, shapes_of
from autopar.runtime.programs import Programs, attempted, remember
from autopar.runtime.rows import Ragged

log = logging.getLogger("autopar")


class Request:
    """One call, as far as a trace depends on it."""

    def __init__(self, arguments: Arguments, mode: Mode, ragged: Ragged | None) -> None:
        self.mode, self.ragged = mode, ragged
        self.example = ragged.largest(arguments) if ragged else arguments
        """What is traced, which has the same shapes on all ranks."""
        self.shapes: tuple[Shapes, ...] = ragged.calls if ragged else (shapes_of(arguments),)
        types = tuple((t.shape[:1], t.ndim, t.dtype, t.requires_grad) for t in self.example.tensors)
        self.kind = (arguments.parts, types, mode, torch.get_default_dtype(), ragged is None)
        """All but the lengths."""
        are_own = ragged.batched if ragged else [False] * len(arguments.tensors)
        pairs = zip(arguments.tensors, are_own, strict=True)
        self.compared = [x for x, is_own in pairs if not is_own and not isinstance(x, DTensor)]
        """The tensors that all ranks must agree on."""


@dataclass(frozen=True)
class Variant:
    traced: Traced
    program: Program | None = None
    """Only a symbolic one, which has `lengths` and a `serial`. The others go by the graph's fingerprint."""
    lengths: Sequence[Lengths] = ()
    serial: int = 0

    @functools.cached_property
    def draws(self) -> bool:
        return any(node.role is Role.SEED for node in self.traced.graph.nodes)


class Variants:
    """`find` and `forget` are a rank's own business. The ranks `complete` a variant together, once they agree on it."""

    def __init__(self, model: nn.Module, programs: Programs) -> None:
        self.state = State(model)
        self._model, self._forward, self._programs = model, model.forward, programs
        self._known: dict[tuple[Hashable, tuple[Shapes, ...]], Variant] = {}
        self._histories: dict[Hashable, History] = {}
        self._reported: set[str] = set()

    def find(self, request: Request) -> Variant:
        if not self.state.is_current():
            self.state = State(self._model)
        key = self._key(request)
        variant = self._known.pop((key, request.shapes), None)
        if variant is None and key in self._histories and (family := self._histories[key].serving(request.shapes)):
            variant = self._member(family, request)
        if variant is None:
            traced, self.state = trace(self._model, self._forward, request.example, request.mode)
            variant = Variant(traced)
            self._report(traced)
        return remember(self._known, (self._key(request), request.shapes), variant)

    def ticket(self, request: Request, variant: Variant) -> int:
        """It differs between ranks if, say, the first has changed the model's config by saving it."""
        history = self._histories.get(self._key(request))
        return (history.serial if history else 0) << 31 | variant.serial

    def forget(self, request: Request) -> None:
        key = self._key(request)
        self._histories.pop(key, None)
        self._known = {at: variant for at, variant in self._known.items() if not (variant.program and at[0] == key)}

    def complete(self, request: Request, variant: Variant) -> tuple[Variant, Program]:
        if not variant.program and (request.ragged or variant.traced not in self._programs):
            variant = remember(self._known, (self._key(request), request.shapes), self._generalized(request, variant))
        for_training = functools.partial(self._for_training, request)
        return variant, variant.program or self._programs.concrete(variant.traced, self.state, for_training)

    def _key(self, request: Request) -> Hashable:
        return self.state.key, request.kind

    def _generalized(self, request: Request, variant: Variant) -> Variant:
        """The variant with a symbolic program, if the lengths have varied and it can have one."""
        programs, traced, shapes, ragged = self._programs, variant.traced, request.shapes, request.ragged
        key, fresh = self._key(request), History(programs.world.size, next(programs.serials))
        history = remember(self._histories, key, self._histories.pop(key, fresh))
        history.note(shapes)
        family, batched = history.admitting(shapes), None
        if ragged:
            batched = ragged.ports(traced, len(self.state.tensors), programs.options)
            programs.settle(traced, self.state, functools.partial(self._for_training, request))
        elif not family and not history.is_worth_a_trace(*shapes):
            return variant
        try:
            if family is None:
                tracer = functools.partial(self._trace, mode=request.mode)
                family = programs.world.together(
                    lambda: attempted(lambda: history.traced(request.example, traced, tracer))
                )
                history.families.append(family)
            if None in map(family.lengths, shapes):
                raise CaptureError("the model does other work at some of these lengths")
            programs.extend(family, history.seen, shapes, self.state, batched)
        except AutoparError as error:
            history.families = [family for family in history.families if family.program]
            if ragged:
                raise ragged.refusal(error) from error
            log.info("this length gets a program of its own: %s", error)
            return variant
        return self._member(family, request)

    def _member(self, family: Family, request: Request) -> Variant:
        own = family.lengths(request.shapes[self._programs.world.rank if request.ragged else 0])
        shared = family.lengths(shapes_of(request.example))
        assert own and shared
        traced = replace(family.viewed(own), inputs=family.viewed(shared).inputs)
        return Variant(traced, family.program, [own], family.serial)

    def _trace(self, arguments: Arguments, mode: Mode) -> Traced:
        return trace(self._model, self._forward, arguments, mode)[0]

    def _for_training(self, request: Request) -> Traced:
        return self._trace(request.example, replace(request.mode, grad=True))

    def _report(self, traced: Traced) -> None:
        if (blanked := set(traced.capture.blanked) - self._reported) and self._programs.world.is_first:
            self._reported |= blanked
            names = ", ".join(sorted(blanked))
            log.warning("autopar: while training, these outputs are None: %s. Pass outputs='all' to get them.", names)
