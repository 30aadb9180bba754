"""What a model's first plan decides for its later ones, beside the parameters' layouts."""

from dataclasses import dataclass, field, replace

from autopar.planner.plan import Plan


@dataclass(frozen=True)
class Settled:
    stages: int = 1
    homes: dict[str, int] = field(default_factory=dict)
    schedule: str = "1f1b"
    least_regions: int = 0
    optimizer: tuple[str, ...] = ()
    parameters: tuple[str, ...] = ()
    """These two as in `Offload`."""

    @staticmethod
    def by(plan: Plan) -> "Settled":
        found = Settled(optimizer=away.optimizer, parameters=away.parameters) if (away := plan.offload) else Settled()
        if (entry := plan.pipeline) is None or plan.stages == 1:
            return found
        return replace(
            found, stages=plan.stages, homes=entry.homes, schedule=entry.schedule, least_regions=entry.least_regions
        )
