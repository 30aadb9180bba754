"""What a plan must satisfy. With a graph, it is all that the search is given."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from autopar.ir.decisions import Offload
from autopar.ir.hardware import Hardware
from autopar.ir.layout import parse_layout, stored_dims
from autopar.ir.mesh import Mesh
from autopar.ir.options import Options
from autopar.ir.pins import Storage
from autopar.ir.plan import PlanData


@dataclass(frozen=True)
class Commitments:
    """Where a model's first plan has put its state. Later plans keep to that, as the state is there already."""

    stages: int = 1
    owners: Mapping[str, int] = field(default_factory=dict)
    """The stage that holds each parameter."""
    schedule: str = "1f1b"
    least_regions: int = 0
    offloaded_state: tuple[str, ...] = ()
    """The parameters whose optimizer state is offloaded."""
    offloaded_parameters: tuple[str, ...] = ()

    @staticmethod
    def of(plan: PlanData) -> "Commitments":
        found = Commitments()
        if plan.offload:
            found = replace(found, offloaded_state=plan.offload.optimizer, offloaded_parameters=plan.offload.parameters)
        if (entry := plan.pipeline) and plan.stages > 1:
            found = replace(
                found,
                stages=plan.stages,
                owners=entry.homes,
                schedule=entry.schedule,
                least_regions=entry.least_regions,
            )
        return found

    @property
    def offload(self) -> Offload:
        return Offload(frozenset(self.offloaded_state), frozenset(self.offloaded_parameters))


@dataclass(frozen=True)
class Constraints:
    """The devices, the user's options, and what earlier plans of the same model have fixed."""

    mesh: Mesh | int
    """Given a number of devices, the search picks the shape."""
    hardware: Hardware
    options: Options
    storage: Storage = field(default_factory=dict)
    """The parameters whose layouts are fixed."""
    resident: int = 0
    """Bytes of optimizer state that stay on the device during a call that trains nothing."""
    committed: Commitments | None = None
    """None for a model's first plan."""

    @property
    def devices(self) -> int:
        return self.mesh if isinstance(self.mesh, int) else math.prod(self.mesh)

    @property
    def cap(self) -> int:
        """Bytes for each device."""
        return self.options.cap(self.hardware)

    def with_options(self, **changes: object) -> "Constraints":
        return replace(self, options=replace(self.options, **changes))  # type: ignore[arg-type]

    def after(self, plan: PlanData) -> "Constraints":
        """The constraints on the plans that follow `plan`."""
        storage = {name: stored_dims(parse_layout(entry.layout)) for name, entry in plan.parameters.items()}
        return replace(self, mesh=plan.mesh.shape, storage=storage, committed=Commitments.of(plan))
