"""The compiler, from top to bottom."""

import logging
from dataclasses import replace
from typing import Any

from autopar.codegen.backend.flexible import Library
from autopar.codegen.emit import emit
from autopar.codegen.program import Program, link
from autopar.ir.plan import ModelEntry
from autopar.ir.sizes import Lengths
from autopar.planning.bind import bind
from autopar.planning.tracing import Traced
from autopar.runtime.jit.kernels import choose_kernels
from autopar.runtime.jit.planner import Planner
from autopar.runtime.jit.request import Request
from autopar.schedule.lower import lower
from autopar.schedule.ragged import check_ragged
from autopar.schedule.verify import verify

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
        plan = self.planner.plan(request, traced.at(lengths))
        world, mode = self.planner.world, replace(traced.model, fingerprint="")
        library = self._library if lengths or mode in self._kernels else None  # a second shape will not be the last
        log.info("emitting the program; its kernels compile when they first run")
        with world.all_or_none():
            decisions = bind(plan, traced.graph, lengths)
            schedule = verify(lower(traced.graph, decisions))
            if rows := traced.own_rows:
                check_ragged(schedule, rows.whole, rows.lengths | {rows.own})
            code = emit(schedule, world.place, self.planner.options.backend)
            program = link(code, plan, world.device, library)
        choose_kernels(program, world, self._kernels.get(mode))
        if lengths is None:
            self._kernels.setdefault(mode, program.linker.kernels_used)
        return program
