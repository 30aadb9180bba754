"""Under `checkpoint`, torch runs a function again in backward, and a trace does not.

That comes to the same only if the second run would leave everything as the first did.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from autopar import _torch
from autopar.frontend.data_dependent import chance
from autopar.frontend.data_dependent.guards import Guards
from autopar.frontend.hints import Escape
from autopar.frontend.origin import is_machinery
from autopar.frontend.python_state.effects import matters
from autopar.frontend.python_state.messages import Messages
from autopar.frontend.python_state.namespaces import LIBRARY
from autopar.frontend.results import Given
from autopar.frontend.watch import APPENDED, CONTENTS, Change, Watch


@contextlib.contextmanager
def same_if_run_again(
    watch: Watch, given: Given, guards: Guards, messages: Messages, contexts: Sequence[Any]
) -> Iterator[None]:
    """Around the function. `contexts` are those that its `context_fn` gives."""
    if not all(map(_only_picks_what_is_kept, contexts)):
        raise Escape("it gives `checkpoint` a context of its own")
    before = {(id(change.container), change.key): change.new for change in (*watch.changes(), *given.changes())}
    writes, lines, draws = guards.values.writes_to_state(), len(messages.lines), chance.host_state()
    counters, calls = _counts(guards), len(guards.found)
    yield
    has_drawn = any(guard.call and guard.call.function in chance.DRAWS for guard in guards.found[calls:])
    has_counted = any(new is not old for new, old in zip(_counts(guards), counters, strict=True))
    changes = (change for change in watch.changes() if matters(change) and not change.path.startswith(LIBRARY))

    def old(change: Change) -> Any:
        return before.get((id(change.container), change.key), change.old)

    growing = [x.name for x in changes if _builds_on(x, old(x))]
    growing += [x.name for x in given.changes() if _builds_on(x, old(x)) or _may_count(x.new, old(x))]
    for what, is_done in {
        "updates a buffer or a counter": has_counted or guards.values.writes_to_state() > writes,
        "prints or logs": len(messages.lines) > lines,
        "draws on the host": has_drawn or chance.host_state() != draws,
        **{f"adds to {name}": True for name in growing},
    }.items():
        if is_done:
            raise Escape(f"it {what} under `checkpoint`, which does that again in backward")


def _may_count(new: Any, old: Any) -> bool:
    """For an argument's entry. One that is new may have started from a default."""
    return type(new) in (int, float) and new is not old


def _counts(guards: Guards) -> list[Any]:
    return [table.get(name) for (_, name), table in guards.hints.counters.items()]


def _only_picks_what_is_kept(context: Any) -> bool:
    """As torch's selective checkpointing does."""
    code = getattr(getattr(type(context), "__torch_dispatch__", None), "__code__", None)
    return isinstance(context, contextlib.nullcontext) or (code is not None and is_machinery(code.co_filename))


def _builds_on(change: Change, old: Any) -> bool:
    """Whether the new value may come from the `old` one, as a sum's does."""
    if change.key is APPENDED or change.key is CONTENTS:
        return len(change.new) > len(old) or (change.key is APPENDED and old is change.old)
    if change.new is old or not isinstance(change.new, _torch.FakeTensor):
        return False
    if not isinstance(old, _torch.FakeTensor):
        return isinstance(old, int | float)
    stack, seen = [_torch.node_of(change.new)], set()
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            stack += node.all_input_nodes
    return _torch.node_of(old) in seen
