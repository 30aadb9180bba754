"""The compiler, from top to bottom."""

import logging
from dataclasses import replace
from typing import Any

from autopar.codegen.backend.flexible import Library
from autopar.codegen.program import Program
from autopar.ir.plan import ModelEntry
from autopar.ir.sizes import Lengths
from autopar.passes.traced import Traced
from autopar.runtime.jit.building import build
from autopar.runtime.jit.kernels import choose_kernels
from autopar.runtime.jit.planner import Planner
from autopar.runtime.jit.request import Request

log = logging.getLogger("autopar")


class Driver:
    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        self._library = Library()
        self._kernels: dict[ModelEntry, set[Any]] = {}
        """For each mode that the model has run in, the Triton kernels that won for its first shape."""

    def compile(self, request: Request, traced: Traced, lengths: Lengths | None) -> Program:
        """This rank's program for a call. All ranks compile together, and if one fails, all raise.

        `traced` is `request.trace()`. If its sizes are symbols, so are the program's, and the plan is for `lengths`.
        """
        plan = self.planner.plan(request, traced.at(lengths), traced.splitter.is_fixed)
        world, mode = self.planner.world, replace(traced.model, fingerprint="")
        will_vary = mode in self._kernels and not request.is_repeated  # a second shape will not be the last
        library = self._library if lengths or will_vary else None
        log.info("emitting the program; its kernels compile when they first run")
        with world.all_or_none():
            tier = self.planner.tier if plan.offload else None
            program = build(plan, traced, world, self.planner.options.backend, lengths, library, tier)
        choose_kernels(program, world, self._kernels.get(mode))
        if lengths is None:
            self._kernels.setdefault(mode, program.linker.kernels_used)
        return program
