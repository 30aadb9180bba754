"""Which plan each variant of a compiled model runs under."""

import contextlib
import logging
import math
from collections.abc import Callable, Collection
from dataclasses import replace

from autopar.analysis.rows import split_by_rows
from autopar.analysis.rules import rule_of
from autopar.errors import CaptureError, InfeasibleError
from autopar.frontend.state import State
from autopar.ir.cache import cached
from autopar.ir.hardware import Hardware
from autopar.ir.layout import local_shape, parse_layout, stored, stored_dims
from autopar.ir.mesh import Mesh
from autopar.ir.options import Options
from autopar.ir.pins import Storage
from autopar.ir.plan import Plan
from autopar.planning import Traced, adapt_plan, complete_plan, make_plan
from autopar.runtime.world import World

log = logging.getLogger("autopar")


class Planner:
    """The first plan lays the parameters out, and the later ones keep to that."""

    def __init__(
        self, world: World, mesh: Mesh | int, hardware: Hardware, options: Options, given: Plan | None, pins: Storage
    ) -> None:
        self._world, self._mesh, self._hardware, self._options, self.given = world, mesh, hardware, options, given
        self._storage, self.is_settled, self._has_run = pins, False, False
        self.first = given
        """The plan that laid the parameters out, or once there is one, the first that trains."""
        self._preferred: Plan | None = None
        self._solved = [given] if given else []
        """On the first rank."""
        if given:
            self._settle(given)

    def prefer(self, plan: Plan | None) -> None:
        """A resumed run goes on with its plan, and so bit for bit, if nothing that the plan depends on has changed."""
        if plan and self._mesh in (plan.mesh.shape, math.prod(plan.mesh.shape)) and plan.options == self._options:
            is_alike = (plan.hardware.name, plan.hardware.memory) == (self._hardware.name, self._hardware.memory)
            self._preferred = plan if is_alike else None

    def plan(self, traced: Traced, state: State, for_training: Callable[[], Traced]) -> Plan:
        """`for_training` traces the same call with gradients."""
        if self.given and self._is_meant_for(self.given, traced):
            self._has_run |= self.given.model.fingerprint == traced.model.fingerprint
            return self.given
        if self.given and self.given.model.grad == traced.model.grad and self._world.is_first:
            inputs = ", ".join(f"{name} {entry}" for name, entry in traced.inputs.items())
            log.warning(
                "the given plan is for other inputs or modes than (%s): planning again, with its parameter layouts",
                inputs,
            )
        plan = Plan.from_json(self._world.from_first(lambda: self._solve(traced, state, for_training).to_json()))
        self._settle(plan)
        self.first = self.first if self.first and (self.first.model.grad or not plan.model.grad) else plan
        return plan

    def plan_by_rows(self, traced: Traced, state: State, batched: Collection[int]) -> Plan:
        """One that splits activations by batch alone. An earlier plan has laid the parameters out."""
        mesh, options = self._mesh, self._options
        assert isinstance(mesh, tuple)
        layouts = {name: stored(dims, mesh) for name, dims in self._storage.items()}
        resident = 0 if traced.model.grad or options.inference else self._optimizer_bytes(state)

        def solve() -> str:
            sharded = split_by_rows(traced.graph, mesh, batched, layouts)
            return complete_plan(traced, sharded, self._hardware, options, resident).to_json()

        return Plan.from_json(self._world.from_first(solve))

    def _settle(self, plan: Plan) -> None:
        self._mesh, self._storage, self.is_settled = plan.mesh.shape, _storage_of(plan), True

    def _is_meant_for(self, plan: Plan, traced: Traced) -> bool:
        """If the graphs differ although the calls do not, the plan is for another model, and binding it says so."""
        same_call = (plan.inputs, plan.model.training, plan.model.grad) == (
            traced.inputs,
            traced.model.training,
            traced.model.grad,
        )
        return plan.model.fingerprint == traced.model.fingerprint or (same_call and not self._has_run)

    def _solve(self, traced: Traced, state: State, for_training: Callable[[], Traced]) -> Plan:
        options, resident, preferred = self._options, 0, self._preferred
        if preferred and preferred.model == traced.model and self._storage.items() <= _storage_of(preferred).items():
            self._solved.append(preferred)
            return preferred
        if not traced.model.grad and not options.inference:
            if not self.is_settled and self._world.control is not None:
                with contextlib.suppress(CaptureError):  # this call may be one that cannot be differentiated
                    self._settle(self._smallest_if_need_be(for_training()))
            resident = self._optimizer_bytes(state)
        for earlier in reversed(self._solved):
            if plan := adapt_plan(earlier, traced, self._hardware, options, resident):
                return plan
        self._solved.append(self._make(traced, options, resident))
        return self._solved[-1]

    def _make(self, traced: Traced, options: Options, resident: int = 0) -> Plan:
        given = (self._mesh, self._hardware, options, self._storage, resident)
        rules = [rule_of(call).factors for call in dict.fromkeys(node.call for node in traced.graph.nodes) if call]
        key = (traced.model, traced.inputs, rules, given)
        return cached("plans", key, lambda: make_plan(traced, *given).to_json(), Plan.from_json)

    def _smallest_if_need_be(self, traced: Traced) -> Plan:
        """An evaluation batch may be larger than any that will be trained on."""
        try:
            return self._make(traced, self._options)
        except InfeasibleError as error:
            return self._make(traced, replace(self._options, memory=error.min_memory))

    def _optimizer_bytes(self, state: State) -> int:
        storage, total = self._storage, 0.0
        mesh = self._mesh if isinstance(self._mesh, tuple) else (self._mesh,)
        for name, parameter in zip(state.names[: state.parameters], state.tensors, strict=False):
            shape = local_shape(tuple(parameter.shape), stored(storage.get(name, ())[: len(mesh)], mesh), mesh)
            total += (
                parameter.requires_grad * math.prod(shape) * self._options.optimizer_bytes(parameter.dtype.itemsize)
            )
        return int(total)


def _storage_of(plan: Plan) -> Storage:
    return {name: stored_dims(parse_layout(entry.layout)) for name, entry in plan.parameters.items()}
