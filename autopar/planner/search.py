"""Solving for each promising mesh, pipeline and kind of offload, and keeping the fastest."""

import contextlib
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property

from autopar.analysis.offloading import offload_of
from autopar.analysis.weights import expert_count
from autopar.errors import CannotSplit, UsageError
from autopar.ir.decisions import Offload
from autopar.ir.graph import Graph
from autopar.ir.hardware import Hardware
from autopar.ir.mesh import MAX_AXES, Mesh, of_a_stage, show_mesh
from autopar.ir.options import Options
from autopar.ir.pins import Storage
from autopar.ir.plan import BaselineEntry
from autopar.ir.units import show_bytes
from autopar.passes.traced import Traced
from autopar.planner.baselines import baselines
from autopar.planner.constraints import Settled
from autopar.planner.estimate import Arrangement, Estimator
from autopar.planner.evaluator import Predictor
from autopar.planner.fit import DoesNotFit, Solution, fixed_rates, solve, squeeze
from autopar.planner.meshes import promising
from autopar.planner.offloading import offloaded_solutions, offloading, squeezed

log = logging.getLogger("autopar")

WORTH_SOLVING = 0.85
"""Estimates are hopeful. Once there is a plan, another mesh is solved only if estimated below this share of it."""
WORTH_SPLITTING = 0.96
"""Microbatches or stages that nobody asked for must take at most this share of the time without them."""
NEAR_THE_STATE = 1.03
"""Microbatches cannot lower a peak that is within this factor of the optimizer step's."""
TRIES = 3
"""How many pipelines are solved while none has fitted."""
FINEST = 64
"""The microbatches of the smallest plan, at most."""


class TooLarge(DoesNotFit):
    def __init__(self, failure: DoesNotFit, predictor: Predictor) -> None:
        super().__init__(failure.error, failure.smallest, failure.footprint)
        self.predictor = predictor


class Contest:
    """Keeps the fastest of the solutions, which may be for different meshes and pipelines."""

    def __init__(
        self,
        traced: Traced,
        mesh: Mesh | int,
        hardware: Hardware,
        options: Options,
        storage: Storage,
        resident: int,
        settled: Settled | None,
    ) -> None:
        self._traced, self._mesh, self._hardware, self._options = traced, mesh, hardware, options
        self._storage, self._resident, self._settled = storage, resident, settled
        self._devices = mesh if isinstance(mesh, int) else math.prod(mesh)
        self._stages, self._count = _stages(mesh, options, storage, settled), options.count_of("microbatches")
        """None where the planner chooses."""
        self.cap = options.cap(hardware)
        self._may_offload = options.may_offload(hardware.device)
        self._host_excess = 0
        """The bytes that the least offloading plan would put in the host's memory, if they are too many."""
        self.best: tuple[Predictor, Solution] | None = None
        self.seconds, self.unsplit = math.inf, ""
        self._predictor, self._shapes = cache(self._new_predictor), cache(self._find_shapes)
        if (self._count or 1) > 1:
            self._count = self._possible(self._count or 1)
        self.may_be_plain = (self._stages or 1) == (self._count or 1) == 1

    def enter(self, predictor: Predictor, solution: Solution | None, share: float = 1) -> None:
        """It wins if it takes less than this `share` of the best time."""
        host = predictor.footprint(solution.decisions).host if solution and solution.decisions.offload else 0
        if host > predictor.problem.hardware.host_memory:
            self._host_excess = min(self._host_excess or host, host)
        elif solution and (seconds := predictor.timing(solution.decisions).total) < share * self.seconds:
            self.best, self.seconds = (predictor, solution), seconds

    def try_meshes(self) -> None:
        predictors = [self._predictor(Arrangement(shape)) for shape in self._shapes(1)[0]]
        for each in (
            sorted(predictors, key=lambda x: x.search.estimate(self.cap)) if len(predictors) > 1 else predictors
        ):
            if not self.best or each.search.estimate(self.cap) < WORTH_SOLVING * self.seconds:
                self.enter(each, solve(each.search, self.cap))

    def try_baselines(self, compares: bool) -> tuple[BaselineEntry, ...]:
        """The search takes several axes one at a time, and can end behind what people write by hand."""
        options, may_adopt = self._options, self._devices > 4 and not self._storage
        is_free = self.may_be_plain and options.strategy == options.recompute == "auto"
        is_free &= options.offload in ("auto", "none") and not (self._settled and self._settled.optimizer)
        if not is_free or not (may_adopt or (compares and self._devices > 1)):
            return ()
        is_plain = self.best and not (self.best[0].problem.pipeline or self.best[0].problem.offload)
        search = (self.best[0] if self.best and is_plain else self._predictor(Arrangement(self._shapes(1)[1]))).search
        by_hand = list(baselines(search.problem, self.cap, search.simulate))
        for entry, theirs in by_hand if may_adopt else ():
            if theirs and (entry.step_time or 0) < self.seconds and self._mesh in (entry.mesh, self._devices):
                self.enter(predictor := self._predictor(Arrangement(entry.mesh)), predictor.fitted(theirs))
        return tuple(entry for entry, _ in by_hand if compares)

    def try_pipelines(self, is_due: bool) -> None:
        """Microbatches alone are tried only where the cap costs time. Each kind is solved once, if that fits."""
        is_cramped = (
            not self.best or self.seconds * WORTH_SPLITTING > self.best[0].search.fastest.timing.total
            if is_due
            else False
        )
        wanted = [n for n in self._stage_counts() if is_due and (n > 1 or (self._count != 1 and is_cramped))]
        done, failures = set[bool](), 0
        for way in self._ways(wanted):
            is_hopeless = self.best and self._estimator.seconds(way) > WORTH_SPLITTING * self.seconds * (
                WORTH_SOLVING if way.stages > 1 else 1
            )
            if way.is_plain or is_hopeless or (way.stages > 1) in done or failures == TRIES:
                continue
            with self._unless_refused(way):
                log.info("trying %d stages and %d microbatches", way.stages, way.microbatches)
                solution = solve((predictor := self._predictor(way)).search, self.cap)
                self.enter(predictor, solution, WORTH_SPLITTING if self.may_be_plain else 1)
                done.update([way.stages > 1] * bool(solution or self.best))
            failures += not self.best

    def try_hard(self) -> None:
        """Unless there is a solution: from the smallest plans, and then with offload. Raises TooLarge."""
        if self.best:
            return
        ways = list(self._frugal_ways())
        with self._unless_refused(way := min(ways, key=lambda way: not way.is_plain)):
            resident = self._predictor(way)
        state, host = resident.problem.least_state, resident.problem.hardware.host_memory
        offloads = self._may_offload and state - self.cap < host
        failures = [] if offloads and self.cap < state else self._squeeze(ways)
        if not self.best and failures and offloads:
            smallest = min(failures, key=lambda failure: failure.footprint.peak)
            if smallest.footprint.peak - self.cap > host:  # the host cannot take the difference
                raise smallest
        for predictor, solution in offloaded_solutions(resident) if offloads and not self.best else ():
            self.enter(predictor, solution)
        if offloads and not (self.best or self._host_excess):
            try:
                self.enter(*squeezed(resident))
            except DoesNotFit as failure:
                failures += [TooLarge(failure, offloading(resident, "all"))] * (failure.footprint.host <= host)
        if not self.best and self._host_excess and not offloads:
            need, room = show_bytes(self._host_excess), show_bytes(host)
            raise UsageError(
                f"offload={self._options.offload!r} needs {need} of host memory for each device, and there are {room}"
            )
        if not self.best and offloads and self.cap < state and not any(x.footprint.peak < state for x in failures):
            failures += self._squeeze(ways)
        if not self.best:
            raise min(failures, key=lambda failure: failure.footprint.peak)

    def _squeeze(self, ways: Sequence[Arrangement]) -> list[TooLarge]:
        """With and without microbatches, until one fits."""
        failures: list[TooLarge] = []
        for way in ways:
            floor = failures and failures[0].footprint
            if floor and floor.peak <= NEAR_THE_STATE * floor.phases[-1]:
                break
            with self._unless_refused(way):
                predictor = self._predictor(way)
                try:
                    is_new = way.is_plain and way.mesh not in self._shapes(1)[0]
                    found = solve(predictor.search, self.cap) if is_new else None
                    self.enter(predictor, found or squeeze(predictor.search, self.cap))
                    break
                except DoesNotFit as failure:
                    failures.append(TooLarge(failure, predictor))
                if not way.is_plain and self.cap < predictor.problem.least_state:
                    break  # it came first as it is likely to be smaller, and the cap is out of reach anyway
        return failures

    def _frugal_ways(self) -> Iterator[Arrangement]:
        """The same on every machine. Where activations outweigh the state, microbatches come first."""
        stages, rows = self._stages or 1, self._traced.splitter.rows
        mesh = self._shapes(stages)[1]
        finest = rows // math.gcd(rows, math.prod(mesh))
        count = self._count or self._possible(
            max(n for n in range(1, FINEST + 1) if finest % n == 0 or n == FINEST < finest)
        )
        asked = self._schedule
        schedule = "1f1b" if asked == "auto" or stages == 1 else asked
        trains = self._traced.model.grad and count > 1
        split = Arrangement(mesh, stages, count, schedule, 2 if schedule == "interleaved" else 1, keeps=not trains)
        if not self.may_be_plain or count == 1:
            yield Arrangement(mesh) if split.is_plain else split
            return
        is_first = (
            count > 2
            and self._estimator.activations > self._predictor(Arrangement(mesh)).problem.least_state * self._devices
        )
        yield from (split, Arrangement(mesh)) if is_first else (Arrangement(mesh), split)

    def _stage_counts(self) -> Sequence[int]:
        if self._stages:
            return [self._stages]
        first = self._options.schedule == "auto"
        counts = range(2, min(self._devices, len(self._traced.graph.regions) // 2 + 1) + 1)
        return [1] * first + [
            n for n in counts if self._devices % n == 0 and self._mesh in (self._devices, *self._outer(n))
        ]

    def _outer(self, stages: int) -> list[Mesh]:
        return [self._mesh] if isinstance(self._mesh, tuple) and self._mesh[0] == stages else []

    def _ways(self, stage_counts: Sequence[int]) -> list[Arrangement]:
        if not stage_counts:
            return []
        meshes = []
        for stages in stage_counts:
            with contextlib.suppress(*[UsageError] * (stages != self._stages)):
                is_known = stages == 1 and self.best
                meshes.append(
                    (stages, self.best[0].problem.mesh if self.best and is_known else self._shapes(stages)[0][0])
                )
        ways = self._estimator.ranked(meshes, [self._count] if self._count else None)
        is_worth_a_proof = ways and (not self.best or self._estimator.seconds(ways[0]) < WORTH_SPLITTING * self.seconds)
        if is_worth_a_proof and not self._count and self._possible(2) == 1:
            return self._estimator.ranked(meshes, [1])
        return ways

    def _possible(self, count: int) -> int:
        """`count`, or as many microbatches as there can be. Raises if the user has asked for them."""
        splitter, is_asked = self._traced.splitter, self._count and not self._settled
        count = count if is_asked else min(count, splitter.rows)
        try:
            splitter.check(count) if count > 1 else None
        except CannotSplit as error:
            if is_asked:
                raise CannotSplit(f"the call cannot run as {count} microbatches: {error}") from None
            self.unsplit, count = str(error), 1
        return count

    @contextlib.contextmanager
    def _unless_refused(self, way: Arrangement) -> Iterator[None]:
        try:
            yield
        except CannotSplit as error:
            if way.stages == self._stages and way.stages > 1:
                raise CannotSplit(f"the call cannot run as {way.stages} stages: {error}") from None
            self.unsplit = str(error)

    @property
    def _schedule(self) -> str:
        return self._settled.schedule if self._settled and self._settled.stages > 1 else self._options.schedule

    @cached_property
    def _estimator(self) -> Estimator:
        options = replace(self._options, schedule=self._schedule, stages=2)
        problem = Predictor(self._traced, (self._devices,), self._hardware, options).problem
        return Estimator(problem, self.cap, self._traced.splitter.rows, self._traced.has_its_loss)

    def _find_shapes(self, stages: int) -> tuple[list[Mesh], Mesh]:
        mesh = self._mesh // stages if isinstance(self._mesh, int) else of_a_stage(self._mesh, stages)
        return _shapes(self._traced.graph, mesh, self._hardware, self._storage, self._options)

    def _new_predictor(self, way: Arrangement) -> Predictor:
        predictor, settled = self._arranged(way), self._settled or Settled()
        earlier = Offload(frozenset(settled.optimizer), frozenset(settled.parameters))
        return predictor.offloading(earlier | offload_of(self._options.offload, predictor.problem.graph))

    def _arranged(self, way: Arrangement) -> Predictor:
        predictor = Predictor(self._traced, way.mesh, self._hardware, self._options, self._storage, self._resident)
        if way.is_plain:
            return predictor
        if not self._settled:
            return predictor.arrange(way, None, way.stages * way.depth if way.stages > 1 else 0)
        with contextlib.suppress(CannotSplit):
            return predictor.arrange(way, self._settled.homes, self._settled.least_regions)
        return predictor.arrange(way, self._settled.homes, 0)  # as for the call of a small submodule


def _stages(mesh: Mesh | int, options: Options, storage: Storage, settled: Settled | None) -> int | None:
    """None if the planner is to choose. It does not where ranks may pass rows of different lengths."""
    if settled:
        return settled.stages
    stages, devices = options.count_of("stages"), mesh if isinstance(mesh, int) else math.prod(mesh)
    if stages is None and isinstance(mesh, tuple) and (len(mesh) == MAX_AXES or options.schedule != "auto"):
        stages = mesh[0]
    if stages and stages > 1 and (devices % stages if isinstance(mesh, int) else mesh[0] != stages):
        shown = f"{mesh} devices" if isinstance(mesh, int) else f"the mesh {show_mesh(mesh)}"
        raise UsageError(f"stages={stages} needs an outermost axis of that size, which {shown} cannot have")
    if options.schedule != "auto" and (stages or devices) == 1:
        raise UsageError(f"schedule={options.schedule!r} is for a pipeline, which needs several devices")
    is_bound = storage or options.batch == "local" or devices == 1
    return stages or (None if not is_bound else 1 if options.schedule == "auto" else devices)


def _shapes(
    graph: Graph, mesh: Mesh | int, hardware: Hardware, storage: Storage, options: Options
) -> tuple[list[Mesh], Mesh]:
    """The mesh shapes to try, and one to fall back on if none fits the cap, which is the same on every machine."""
    axes, experts = next(map(len, storage.values()), None), expert_count(graph) if options.strategy == "ep" else 0
    if options.strategy == "ep" and not experts and not storage:
        raise UsageError("strategy='ep' needs a layer of routed experts that it can split, and this model has none")

    def is_allowed(shape: Mesh) -> bool:
        return axes in (None, len(shape)) and experts % shape[-1] == 0

    if isinstance(mesh, int):
        shapes, fixed = (promising(graph, mesh, rates, is_allowed) for rates in (hardware, fixed_rates(hardware)))
    else:
        shapes = fixed = [mesh] * is_allowed(mesh)
    if not shapes and experts % (mesh if isinstance(mesh, int) else mesh[-1]):
        raise UsageError(f"strategy='ep' needs a last axis that divides the {experts} experts, and the mesh is {mesh}")
    if not shapes:
        raise UsageError(f"the pins have placements for {axes} axes, and the mesh {mesh} cannot have that many")
    return shapes, fixed[0]
