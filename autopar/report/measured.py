"""`Metrics`: what a model's last steps measured, beside its plan."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from autopar.errors import UsageError
from autopar.files import write_atomically
from autopar.ir.plan import PlanData
from autopar.ir.units import show_bytes, show_seconds
from autopar.report.page import page
from autopar.report.text import printable, table

NOTABLE = 0.1
"""Of a step's time, or of the predicted memory. A smaller loss gets no advice."""
FEW_TRACES = 3
FAR_OFF = 1.5
"""The cost model is good to about this factor."""


@dataclass(frozen=True)
class RegionTime:
    """Seconds a step in one region's forward and backward code on this rank, without waiting."""

    name: str
    seconds: float
    predicted_seconds: float


@dataclass(frozen=True)
class Metrics:
    """Means over the last `steps`. Times are seconds a step, and what is not known yet is None.

    docs/monitoring.md says how each is measured.
    """

    steps: int = 0
    step_time: float | None = None
    predicted_step_time: float | None = None
    tokens_per_second: float | None = None
    predicted_tokens_per_second: float | None = None
    mfu: float | None = None
    predicted_mfu: float | None = None
    peak_memory: int | None = None
    predicted_peak_memory: int | None = None
    waiting_time: float | None = None
    predicted_waiting_time: float | None = None
    time_between_steps: float | None = None
    slowest_rank: int | None = None
    slowest_rank_lag: float | None = None
    """How much longer than the fastest rank it is busy."""
    traces: Mapping[str, int] = field(default_factory=dict)
    """How often the model was traced again, by cause."""
    uncompiled: Mapping[str, int] = field(default_factory=dict)
    """How many calls have run uncompiled, by cause."""
    regions: tuple[RegionTime, ...] = ()
    """If they were asked for."""
    plan: PlanData | None = field(default=None, repr=False)

    def as_dict(self) -> dict[str, float]:
        """Flat numbers for a logger. Those that are not known are left out."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        found = {name: x for name, x in values.items() if isinstance(x, int | float)}
        found |= {"retraces": sum(self.traces.values()), "uncompiled_calls": sum(self.uncompiled.values())}
        found["plain_functions"] = len(self.plan.plain) if self.plan else 0
        for region in self.regions:
            for name, seconds in (("time", region.seconds), ("predicted_time", region.predicted_seconds)):
                key = f"regions/{region.name}/{name}"
                found[key] = found.get(key, 0) + seconds
        return found

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the plan's page, with these figures drawn over it."""
        if self.plan is None:
            raise UsageError("the model has no plan yet")
        regions = [(x.name, x.seconds, x.predicted_seconds) for x in self.regions]
        write_atomically(path, page(self.plan, self._rows(), regions, list(self.advice())))

    def advice(self) -> Iterator[str]:
        """What to change, the most certain first."""
        if sum(self.traces.values()) > FEW_TRACES:
            cause = max(self.traces, key=self.traces.__getitem__)
            yield f"Most new traces were as {cause}. Keep what changes in a tensor, and pad inputs to a few shapes."
        for cause, count in self.uncompiled.items():
            yield f"{count} calls ran uncompiled: {' '.join(cause.split())}"
        if not (self.step_time and self.predicted_step_time and self.plan):
            return
        notable, between, waiting = NOTABLE * self.step_time, self.time_between_steps or 0, self.waiting_time or 0
        if between > notable:
            yield (
                f"{between / self.step_time:.0%} of a step passes before the model is called. If that is the data"
                " loader, give it more `num_workers`, or prepare the data beforehand."
            )
        if (self.slowest_rank_lag or 0) > notable:
            yield (
                f"Rank {self.slowest_rank} is busy for {show_seconds(self.slowest_rank_lag or 0)} a step longer than"
                " the fastest, and the others wait for it. Look at its data, its device and what else runs there."
            )
        elif waiting - (self.predicted_waiting_time or 0) > notable:
            yield "The ranks wait for longer than planned. Measure the links with `autopar profile`, and plan by that."
        for entry in self.plan.plain:
            if entry.seconds > NOTABLE * self.plan.step_time:
                yield f"{entry.name} runs in plain PyTorch, and takes much of the step. Write it as tensor operations."
        if self.step_time - between - waiting > FAR_OFF * self.predicted_step_time:
            yield "The work itself is slower than planned. `autopar.metrics(model, by_region=True)` shows where."
        if (self.peak_memory or 0) > max(self.plan.predicted.memory_cap, (1 + NOTABLE) * self.plan.peak_memory):
            yield "The peak is over the cap. Lower `memory=` by what the script itself keeps on the device."

    def __str__(self) -> str:
        sections = [list(table([f"Over {self.steps} steps", "measured", "predicted"], self._rows()))]
        if self.regions:
            rows = [[x.name, show_seconds(x.seconds), show_seconds(x.predicted_seconds)] for x in self.regions]
            sections.append(list(table(["Regions", "measured", "predicted"], rows)))
        notes = [f"Traced again {count} times, as {cause}." for cause, count in self.traces.items()]
        notes += [f"In plain PyTorch: {x.name}, as {x.reason}." for x in (self.plan.plain if self.plan else ())]
        sections += [notes, list(self.advice())]
        return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)

    def _rows(self) -> list[list[str]]:
        def row(title: str, name: str, show: Callable[[Any], str]) -> list[str]:
            values = getattr(self, name), getattr(self, f"predicted_{name}", None)
            return [title, *("-" if x is None else show(x) for x in values)]

        return [
            row("step time", "step_time", show_seconds),
            row("tokens/s", "tokens_per_second", "{:,.0f}".format),
            row("MFU", "mfu", "{:.1%}".format),
            row("peak memory", "peak_memory", show_bytes),
            row("waiting for other ranks", "waiting_time", show_seconds),
            row("between steps", "time_between_steps", show_seconds),
            row("slowest rank", "slowest_rank", lambda rank: f"{rank} (+{show_seconds(self.slowest_rank_lag or 0)})"),
        ]
