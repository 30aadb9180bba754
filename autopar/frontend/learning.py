"""A trace that came to its end may still be one that cannot last. It then leaves a hint for the next."""

from collections.abc import Sequence

from torch import fx

from autopar import _torch
from autopar.frontend.callers import MODEL, Function
from autopar.frontend.captured import Capture
from autopar.frontend.data_dependent import chance
from autopar.frontend.data_dependent.guards import Guards
from autopar.frontend.hints import Escape, Reason, Retrace
from autopar.frontend.lowerings.ranges import unread_lookups


def learn_from(
    module: fx.GraphModule,
    captured: Capture,
    guards: Guards,
    failure: tuple[Exception, Sequence[Function]] | None,
    before: chance.Chance,
    has_dynamic_inputs: bool,
) -> None:
    """Raises Retrace or Escape unless the trace can be kept. `failure` is an error that the model has caught."""
    hints, symbols = guards.hints, captured.symbols
    if failure and hints.run_plain(failure[1], Reason.VALUES):
        raise Retrace from failure[0]
    if (after := chance.Chance.now(before.device)).tensors != before.tensors:
        raise Escape("it sets the state of torch's random generator")
    has_drawn = after.host != before.host
    if has_drawn and not hints.uses_host_chance:
        hints.uses_host_chance = True
        raise Retrace
    if has_drawn and hints.run_plain([MODEL], Reason.CHANCE):
        raise Retrace
    constants = (getattr(module, str(node.target)) for node in module.graph.find_nodes(op="get_attr", sort=False))
    if not hints.bans_pieces and any(isinstance(x, _torch.FakeTensor) for x in constants):
        hints.bans_pieces = hints.bans_chunks = True
        raise Retrace
    stored = (effect.change for effect in captured.effects if effect.is_number)
    counters = {(id(c.container), c.key): c.container for c in stored if isinstance(c.container, dict)}
    if counters.keys() - hints.counters.keys() and not has_dynamic_inputs:
        hints.counters |= counters
        raise Retrace
    for guard in guards.found if symbols else ():
        is_pinned = any(symbols and symbols.is_pinned(symbol) for symbol in guard.floats)
        if is_pinned and hints.run_plain(guard.callers, Reason.VALUES):
            raise Retrace


def learn_unread_lookups(graph: fx.Graph, guards: Guards) -> None:
    """Raises Retrace if the finished graph drops one of the script's lookups, whose indices nothing checks."""
    if guards.lookups and (lines := unread_lookups(graph) & guards.lookups - guards.hints.unread):
        guards.hints.unread |= lines
        raise Retrace
