"""Programs that run on a batch's live tokens alone (passes/compact_tokens/), beside the variant that serves any batch.

The host counts the live tokens before a call. Each program is planned for a share of the tokens, so with fewer of them
it can recompute less, or split its work another way. Which one runs depends on nothing but the batch.
"""

import functools
import logging
import math
import weakref
from dataclasses import replace

import sympy

from autopar import ops
from autopar.analysis.rules import rule_of
from autopar.analysis.rules.experts import is_experts
from autopar.analysis.rules.microbatches import is_marker
from autopar.codegen.program import Program
from autopar.compiler.driver import Compiler
from autopar.distributed.world import World
from autopar.errors import InfeasibleError, NeedsStaticShapes, UsageError
from autopar.frontend.python_state.state import State
from autopar.frontend.structure import Arguments
from autopar.ir.decisions import Strategy
from autopar.ir.graph import Node
from autopar.ir.layout import R, Shard, by_rows
from autopar.ir.sizes import Lengths, Symbols, settled
from autopar.passes.compact_tokens.moves import Compaction
from autopar.passes.dead_tokens.proof import Unproved
from autopar.passes.traced import Traced
from autopar.runtime.host_code import HostCode, read
from autopar.runtime.jit.request import Request
from autopar.runtime.jit.variants import Variant, fits
from autopar.runtime.local_batch import LocalBatch
from autopar.runtime.lookahead import Foresight, Lookahead
from autopar.runtime.tenancy.tenant import Outgrown
from autopar.schedule.ragged import check_ragged

log = logging.getLogger("autopar")

SHARES = (1 / 2, 7 / 8)
"""The most live tokens that each program is planned for, as a share of all."""
STEP = 8
"""A device's compact tokens are a multiple of this, as tensor cores need."""
MIN_STEPS = 64
"""A batch needs so many such steps of tokens for each device. With fewer, counting them costs what it saves."""
MAX_LOCAL_TOKENS = 2**18
"""Under `batch="local"`, each host counts as if it had the whole batch. Beyond this, that would hold up its GPU."""
MAX_LOSS = 1.25
"""A program that the cap makes this many times slower than the one for all tokens is not used."""


class Compactor:
    """Looks ahead at each call of one model, and picks the program that runs it."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._known = weakref.WeakKeyDictionary[Program, tuple[Lookahead, _Alternatives]]()

    def see(self, variant: Variant, request: Request, state: State, arguments: Arguments) -> tuple[Variant, Foresight]:
        """The variant, perhaps with a compact program, and what to feed it."""
        given = variant.traced.ports([*state.tensors, *arguments.tensors])
        world, local = self._compiler.world, request.batch
        if variant.counts or (local and not _is_even(local, world)):
            return variant, Foresight(given)
        if variant.program not in self._known:
            lookahead = Lookahead(variant.traced, variant.program)
            self._known[variant.program] = lookahead, _Alternatives(variant, lookahead, self._compiler)
        lookahead, alternatives = self._known[variant.program]
        counts = alternatives.may_serve(variant, is_local=local is not None)
        if local is None:
            seen = lookahead.see(given, variant.lengths, world, counts)
        else:
            places = {len(state.tensors) + index for index, has_rows in enumerate(local.has_rows) if has_rows}
            own = frozenset(port for port, place in enumerate(variant.traced.used) if place in places)
            seen = lookahead.see_own(given, own, variant.lengths, world) if counts else Foresight(given)
        return alternatives.choose(variant, seen, request, state) if counts else (variant, seen)


class _Alternatives:
    """The compact programs beside one program. All ranks use them together."""

    def __init__(self, variant: Variant, lookahead: Lookahead, compiler: Compiler) -> None:
        self._compiler, planned = compiler, variant.planned or (lambda size: size)
        plan, splits = variant.program.plan, lookahead.splits(planned)
        self._turns, self._groups = plan.microbatches, plan.microbatches * splits
        self._tokens, self._most = lookahead.tokens, planned(lookahead.tokens) // self._groups
        self._step = STEP * (math.prod(plan.stage_mesh) // splits)
        self._is_possible = self._most >= MIN_STEPS * self._step and _suits(variant, compiler)
        self._graph: _Graph | None = None
        self._programs: dict[int, _Program | None] = {}
        """By the number of steps that each is planned for."""

    def may_serve(self, variant: Variant, is_local: bool) -> bool:
        """A step that gains from a CUDA graph is bound by its calls, which compact tokens would make again.

        If the batch `is_local`, a rank can count only a group that is its own rows.
        """
        is_own = self._turns == 1 and self._groups == self._compiler.world.size
        if is_local and not (is_own and self._groups * self._most <= MAX_LOCAL_TOKENS):
            return False
        return self._is_possible and (variant.replay is None or variant.replay.is_useless)

    def choose(self, variant: Variant, seen: Foresight, request: Request, state: State) -> tuple[Variant, Foresight]:
        """The variant with a compact program, and that one's mirrors; or else both as they are."""
        world, given = self._compiler.world, variant.lengths
        if world.largest(int(seen.live > SHARES[-1]))[0] or (graph := self._graph or self._trace(variant)) is None:
            return variant, seen
        at = functools.partial(graph.lengths, given)
        counts = graph.count(seen, at(2)) or [at(2)(self._tokens)]
        steps = [max(2, -(-count // self._step)) for count in counts]
        (most,) = world.largest(max(steps))
        if most * self._step * self._groups > SHARES[-1] * at(2)(self._tokens):
            return variant, seen
        bound = next((bound for bound in graph.bounds if most <= bound), graph.bounds[-1])
        if bound not in self._programs:
            self._programs[bound] = self._compile(variant, request.rewritten(graph.traced, state), graph, bound)
        if (found := self._programs[bound]) is None:
            return variant, seen
        has_own_width = found.has_own_width and len(steps) == world.size
        is_uneven = not has_own_width and sum(steps) < SHARES[-1] * len(steps) * most
        lengths = at(steps[world.rank] if has_own_width else most)
        if world.largest(int(is_uneven or not found.serves(lengths)))[0]:
            return variant, seen
        compact = replace(variant, program=found.program, lengths=lengths, planned=found.planned, replay=None)
        return compact, found.lookahead.with_mirrors(seen, lengths, world)

    def _trace(self, variant: Variant) -> "_Graph | None":
        symbols = variant.traced.capture.symbols or Symbols()
        taken = {int(x) for x in variant.planned.unknowns.values()} if variant.planned else set[int]()
        bounds = [_prime_from(int(share * self._most / self._step), taken) for share in SHARES]
        steps = symbols.new_optional(bounds[-1])

        def trace() -> _Graph | None:
            try:
                traced = variant.traced.compacted(Compaction(self._groups, settled(self._step * steps)))
            except Unproved:
                log.info("the live tokens cannot be compacted, so each matmul leaves the others out by itself")
                return None
            return _Graph(traced, symbols, symbols.symbol(steps), bounds)

        self._graph = self._compiler.world.together(trace)
        self._is_possible = self._graph is not None
        return self._graph

    def _compile(self, variant: Variant, request: Request, graph: "_Graph", bound: int) -> "_Program | None":
        log.info("compiling a program for up to %d live tokens", bound * self._step * self._groups)
        planned, whole = graph.lengths(variant.planned, bound), variant.program
        try:
            program = self._compiler.compile(request, planned)
        except (InfeasibleError, NeedsStaticShapes, Outgrown) as refusal:
            log.info("the live tokens are not compacted: %s", refusal)
            return None
        ours, theirs = ((x.layouts, x.fetched, x.offloaded_state) for x in (program, whole))
        if ours != theirs or program.plan.step_time > MAX_LOSS * whole.plan.step_time:
            log.info("the live tokens are not compacted: that would move the parameters, or be slower")
            return None
        return _Program(program, planned, graph)


class _Graph:
    """A compact trace. Its width is a multiple of `steps`, whose `bounds` the programs are planned for."""

    def __init__(self, traced: Traced, symbols: Symbols, steps: sympy.Symbol, bounds: list[int]) -> None:
        self.traced, self.symbols, self.steps, self.bounds = traced, symbols, steps, bounds
        self._live = next(node.uses[0] for node in traced.graph.nodes if is_marker(node, ops.live_first))
        self._code = HostCode(traced.graph, [self._live.value])

    def lengths(self, others: Lengths | None, steps: int) -> Lengths:
        return (others or Lengths(self.symbols, {})).given({self.steps: steps})

    def count(self, seen: Foresight, lengths: Lengths) -> list[int] | None:
        """The live tokens of each group, by the very nodes that the program runs."""
        groups = self._live.type.shape[0]
        if seen.repeated and self._code.rows_in(self._live.value, seen.repeated, groups) not in (R, Shard(0)):
            return None
        values = self._code.run(seen.on_host, lengths)
        return read(values, self._live, lengths).sum((1, 2)).tolist() if values else None


class _Program:
    def __init__(self, program: Program, planned: Lengths, graph: _Graph) -> None:
        self.program, self.planned, self.lookahead = program, planned, Lookahead(graph.traced, program)
        self.has_own_width = _allows_own_widths(program, graph.steps)

    def serves(self, lengths: Lengths) -> bool:
        return lengths.symbols.admits(lengths) and fits(self.program, self.planned, lengths)


def _is_even(local: LocalBatch, world: World) -> bool:
    """Whether all ranks have a batch of one shape. Under `Join`, some may have none."""
    is_joined = world.control_group is not None and world.control_group.mirror is not None
    return not (is_joined or local.is_ragged) and len(set(local.counts)) == 1


def _suits(variant: Variant, compiler: Compiler) -> bool:
    """A given plan is kept to. Each microbatch must be as many groups as the others."""
    traced, settings, pipeline = variant.traced, compiler.settings, variant.program.plan.pipeline
    has_late_sizes = traced.capture.symbols and traced.capture.symbols.late
    has_unequal_rows = pipeline and len(set(pipeline.rows)) > 1
    return not (settings.given or settings.is_decoding or has_unequal_rows or has_late_sizes)


def _allows_own_widths(program: Program, steps: sympy.Symbol) -> bool:
    """Whether each rank has one group, and nothing of its width reaches another."""
    schedule = program.schedule
    node = next(node for node in schedule.graph.nodes if is_marker(node, ops.live_first))
    if program.plan.pipeline or any(_communicates(*pair) for pair in schedule.decisions.strategies.items()):
        return False
    try:
        check_ragged(schedule, sympy.Dummy(), frozenset([steps]))
    except UsageError:
        return False
    return schedule.decisions.strategies[node].results[0] == by_rows(schedule.decisions.mesh)


def _communicates(node: Node, strategy: Strategy) -> bool:
    """Whether a node may send something itself, as experts and ring attention do."""
    if node.call is None:
        return False
    factors = rule_of(node.call).by_name
    is_ring = any(factors[name].communicates for name in strategy.factors if name)
    return is_ring or (is_experts(node) and not set(strategy.factors) <= {"token", None})


def _prime_from(least: int, taken: set[int]) -> int:
    """A prime keeps the solver from splits that would work only by luck, as in dynamic_shapes.py."""
    found = sympy.nextprime(max(least, 11) - 1)
    while found in taken:
        found = sympy.nextprime(found)
    return int(found)
