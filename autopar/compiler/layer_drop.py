"""Proving that a drawn branch only skips a layer, as frontend/data_dependent/skips.py needs."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace

from autopar.errors import CaptureError
from autopar.frontend.captured import Capture
from autopar.frontend.hints import Site, Skip, TraceHints
from autopar.frontend.python_state.state import State
from autopar.ir.graph import Role, Value
from autopar.ir.sizes import hint
from autopar.passes.lift import lift

Attempt = Callable[[TraceHints], Capture]


def settle_skips(captured: Capture, state: State, hints: TraceHints, attempt: Attempt) -> bool:
    """Decide which drawn branches only skip a layer. Returns whether the model must be traced again for that."""
    branches = Counter(guard.key[0] for guard in captured.guards if guard.is_drawn)
    new = [site for site, count in branches.items() if count > 1 and site not in hints.skips]
    gated = {guard.key[0]: skip for guard in captured.guards if guard.skip and (skip := hints.skips[guard.key[0]])}
    if not (new or gated):
        return False
    work, is_stale = (state.key, _work(captured)), False
    hints.latest |= captured.answers  # the trials must take the other branches as this trace has
    for site in new:
        hints.skips[site] = _proved(site, False, hints, attempt) or _proved(site, True, hints, attempt)
    for site, skip in gated.items():
        found = skip if skip.checked in (None, work) else _proved(site, skip.runs, hints, attempt)
        hints.skips[site] = found and replace(found, checked=work)
        is_stale |= found is None or found.idle != skip.idle
    return is_stale or any(hints.skips[site] for site in new)


def _work(captured: Capture) -> Hashable:
    """A key that is equal for traces that differ only in sizes. A proof holds for no other, nor in another state."""
    steps = tuple((x.target, *(arg for arg in x.args if type(arg) is float)) for x in captured.module.graph.nodes)
    return steps, tuple(captured.reach), captured.result.data, len(captured.effects)


def _proved(site: Site, runs: bool, hints: TraceHints, attempt: Attempt) -> Skip | None:
    def traced(parity: int, pretends: bool) -> Capture:
        trial = hints.copy()
        trial.skips[site] = Skip(runs, parity=parity, pretends=pretends)
        return attempt(trial)

    idle = set[str]()
    for parity in (0, 1):
        try:
            pretended, real = traced(parity, True), traced(parity, False)
        except CaptureError:
            return None
        if _meaning(pretended) != _meaning(real) or not _read(real) <= _read(pretended):
            return None
        reached = frozenset[int]().union(*real.reach)
        idle.update(name for place, name in enumerate(real.names[: real.parameters]) if place not in reached)
    return Skip(runs, frozenset(idle))


def _read(captured: Capture) -> set[Hashable]:
    """What only a real skip reads would not be watched, as the program's trace skips nothing."""
    reads = captured.reads
    return {*reads.codes, *reads.attributes, *reads.touched, *reads.variables}


def _meaning(captured: Capture) -> Hashable:
    """A key that is equal for traces that compute and return the same, whatever their nodes are called."""
    lifted, hashes, results = lift(captured), dict[Value, int](), []
    for node in lifted.nodes:  # each trace has symbols of its own, so their values are compared
        uses = tuple((hashes[use.value], tuple(view.at(hint) for view in use.views)) for use in node.uses)
        call, types = node.call and node.call.at(hint), [x.type.at(hint) for x in node.results]
        is_named = node.role is Role.TANGENT or (node.port >= 0 and node.name in captured.names)
        own = hash((call, node.name if is_named else node.role, uses, *types))
        hashes.update((value, hash((own, index))) for index, value in enumerate(node.results))
        is_same = (
            node.role is Role.UPDATE and node.name == f"{node.uses[0].value.name}.update" and not node.uses[0].views
        )
        if node.call is None and not node.results and not is_same:
            results.append((node.name, uses))
    return frozenset(results), captured.result.data, len(captured.effects), captured.assignments
