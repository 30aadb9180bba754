"""When a call is not even traced: earlier ones could not be, or compiling has cost more than it is likely to gain.

Everything here is counted, never timed, so all ranks come to the same answer.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator

from autopar.errors import NotAGraph, RaisesLate, Uncompilable
from autopar.runtime.jit.request import Request

MAX_DEBT = 12
"""So many compilations may be outstanding."""
CALLS_THAT_REPAY = 16
"""So many compiled calls make up for one."""
FIRST_RETRY = 64
"""Of the calls that were refused for the debt, this one may compile again, and then each power of two."""


class Refusals:
    """Those of one model. Programs that exist already go on serving their calls."""

    def __init__(self) -> None:
        self._calls: Counter[Hashable] = Counter()
        self._causes: dict[Hashable, str] = {}
        """These two are by the kind of call. The rest are by the method and the mode, whatever the arguments."""
        self._for_good: dict[Hashable, str] = {}
        self._debts: defaultdict[Hashable, float] = defaultdict(float)
        self._unpaid: Counter[Hashable] = Counter()

    @contextlib.contextmanager
    def compiling(self, request: Request) -> Iterator[None]:
        """Around an attempt to compile, on all ranks together. Raises Uncompilable if it is not worth making.

        The cause of a failure may pass, so calls 2, 4, 8 and so on try again.
        """
        kind = request.kind
        if request.call_hints.may_give_up and (cause := self._for_good.get(_use(request))):
            raise Uncompilable(cause)
        self._calls[kind] += 1
        if self._calls[kind].bit_count() > 1:
            raise Uncompilable(self._causes[kind])
        calls = self._calls.pop(kind)
        if request.call_hints.may_give_up:
            self._check_debt(_use(request))
        try:
            yield
        except RaisesLate:  # that says nothing of other values
            raise
        except NotAGraph as error:
            self._for_good[_use(request)] = str(error)
            raise
        except Uncompilable as error:
            self._calls[kind], self._causes[kind] = calls, str(error)
            raise
        self._debts[_use(request)] = min(MAX_DEBT, self._debts[_use(request)]) + 1

    def see_served(self, request: Request) -> None:
        """After a call that a program has run to its end."""
        use = _use(request)
        self._debts[use] = max(0, self._debts[use] - 1 / CALLS_THAT_REPAY)

    def _check_debt(self, use: Hashable) -> None:
        if self._debts[use] < MAX_DEBT:
            return
        self._unpaid[use] += 1
        if self._unpaid[use] < FIRST_RETRY or self._unpaid[use].bit_count() > 1:
            raise Uncompilable(f"it has been compiled over {MAX_DEBT} times, and those programs serve few calls")
        self._debts[use] = MAX_DEBT - 1


def _use(request: Request) -> Hashable:
    return request.forward, request.mode
