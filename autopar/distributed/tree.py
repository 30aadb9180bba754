"""The connections between the ranks' hosts: a binary tree of TCP sockets, so a rank has three at most.

    0 -+- 1 -+- 2        An item from every rank goes up, combined on the way, and the result comes down again.
       |     +- 3        Each subtree is a range of ranks, so neighbours' equal items can merge into one run
       +- 4 -+- 5        (`ByRank`). While the ranks agree, a message then has the size of one item, however
             +- 6        many ranks there are.

gloo cannot do this job: a group connects each rank to every other, and a receive that times out closes them all.
"""

import contextlib
import datetime
import itertools
import json
import select
import socket
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

from autopar.distributed import sockets
from autopar.distributed.sockets import INTERFACE_ADVICE, Timer
from autopar.errors import AutoparError

T = TypeVar("T")
U = TypeVar("U")

Runs = list[tuple[int, T]]


class ByRank(Sequence[T]):
    """An item for each rank, stored as runs: how many ranks in a row have which item."""

    def __init__(self, runs: Iterable[tuple[int, T]]) -> None:
        self.runs: Runs[T] = []
        for count, item in runs:
            if self.runs and self.runs[-1][1] == item:
                count += self.runs.pop()[0]
            self.runs.append((count, item))

    @property
    def differs(self) -> bool:
        return len(self.runs) > 1

    @property
    def distinct(self) -> set[T]:
        return {item for _, item in self.runs}

    def map(self, function: Callable[[T], U]) -> "ByRank[U]":
        return ByRank((count, function(item)) for count, item in self.runs)

    def spans(self) -> Iterator[tuple[range, T]]:
        """Each run's ranks and item."""
        start = 0
        for count, item in self.runs:
            yield range(start, start + count), item
            start += count

    def __len__(self) -> int:
        return sum(count for count, _ in self.runs)

    def __getitem__(self, rank: Any) -> Any:
        rank = range(len(self))[rank]
        return next(item for ranks, item in self.spans() if rank in ranks)

    def __iter__(self) -> Iterator[T]:
        return itertools.chain.from_iterable(itertools.repeat(item, count) for count, item in self.runs)


def merged(parts: Iterable[Runs[T]]) -> Runs[T]:
    """The runs of several ranges of ranks that follow each other."""
    return ByRank(itertools.chain.from_iterable(parts)).runs


def subtrees(rank: int, size: int) -> list[range]:
    """The ranks under each child of `rank`. The first of each range is the child."""
    own = range(size)
    while True:
        middle = 1 + len(own) // 2
        halves = [half for half in (own[1:middle], own[middle:]) if half]
        if own[0] == rank:
            return halves
        own = next(half for half in halves if rank in half)


def parent_of(rank: int, size: int) -> int | None:
    """None for the first rank."""
    above, own = None, 0
    while own != rank:
        above, own = own, next(ranks[0] for ranks in subtrees(own, size) if rank in ranks)
    return above


class Tree:
    """One rank's node. On each connection one message goes up, then one comes down, and so on.

    Its methods raise `OSError` if the time is up or a neighbour has closed. After that it must be closed too.
    """

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.messages = self.bytes = 0
        """What this rank has sent."""
        self._subtrees = subtrees(rank, size)
        self._parent: socket.socket | None = None
        self._children: list[socket.socket] = []
        self._sockets: dict[int, socket.socket] = {}
        self._poll = select.poll()
        weakref.finalize(self, _close_all, self._sockets).atexit = False

    def connect(self, store: dist.Store, timeout: float) -> None:
        """A parent leaves its address in the `store` for each child, with a secret by which it knows that child."""
        timer, expected = sockets.within(timeout), [sockets.new_secret() for _ in self._subtrees]
        found: dict[bytes, socket.socket] = {}
        with sockets.listen() as listener:
            for ranks, secret in zip(self._subtrees, expected, strict=True):
                store.set(str(ranks[0]), json.dumps([*listener.getsockname()[:2], secret.decode()]))
            if self.rank:
                self._parent = self._adopt(_call_parent(store, str(self.rank), timeout))
            while len(found) < len(expected):
                listener.settimeout(timer())
                caller, secret = sockets.accept(listener)
                if secret in expected:
                    found[secret] = self._adopt(caller)
                else:
                    caller.close()
        self._children = [found[secret] for secret in expected]

    def all_reduce(self, item: T, combine: Callable[[list[T]], T], timer: Timer) -> T:
        """The combination of every rank's item. `combine` gets parts of it in the order of their ranks."""
        found = self._up(item, combine, timer)
        if self._parent:
            (found,) = self._receive([self._parent], timer)
        self._send(self._children, found, timer)
        return found

    def all_gather(self, item: T, timer: Timer) -> ByRank[T]:
        """Every rank's item. `==` must work on them."""
        return ByRank(self.all_reduce([(1, item)], merged, timer))

    def gather(self, item: T, timer: Timer) -> list[T]:
        """Every rank's item on the first rank, and nothing on the others."""
        found = self._up([(1, item)], merged, timer)
        if self._parent:
            self._receive([self._parent], timer)
        self._send(self._children, None, timer)
        return [] if self._parent else list(ByRank(found))

    def scatter(self, items: Sequence[T], timer: Timer) -> T:
        """This rank's one of the first rank's `items`."""
        self._up(None, lambda _: None, timer)
        if self._parent:
            (items,) = self._receive([self._parent], timer)
        for child, ranks in zip(self._children, self._subtrees, strict=True):
            self._send([child], items[ranks.start - self.rank : ranks.stop - self.rank], timer)
        return items[0]

    def close(self) -> None:
        """Wakes the neighbours, also if a forked process, such as a data loader's, holds the sockets too."""
        for link in self._sockets.values():
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def _adopt(self, link: socket.socket) -> socket.socket:
        self._sockets[link.fileno()] = link
        self._poll.register(link, select.POLLIN)
        return link

    def _up(self, item: T, combine: Callable[[list[T]], T], timer: Timer) -> T:
        """The combination of this rank's subtree, which its parent gets too."""
        found = combine([item, *self._receive(self._children, timer)])
        if self._poll.poll(0):
            raise ConnectionError("a neighbour has given up")
        if self._parent:
            self._send([self._parent], found, timer)
        return found

    def _send(self, links: Sequence[socket.socket], message: object, timer: Timer) -> None:
        data = sockets.framed(message if links else None)
        for link in links:
            sockets.transfer(link, link.send, data, timer)
            self.messages += 1
            self.bytes += len(data)

    def _receive(self, links: Sequence[socket.socket], timer: Timer) -> list[Any]:
        """A message from each. All other neighbours are silent meanwhile, so one that stirs has closed."""
        found: dict[socket.socket, Any] = {}
        while len(found) < len(links):
            ready = [self._sockets[number] for number, _ in sockets.await_events(self._poll, timer())]
            due = [link for link in ready if link in links and link not in found]
            if ready and not due:
                raise ConnectionError("a neighbour has given up")
            for link in due:
                found[link] = sockets.receive(link, timer)
        return [found[link] for link in links]


def _call_parent(store: dist.Store, key: str, timeout: float) -> socket.socket:
    try:
        store.wait([key], datetime.timedelta(seconds=timeout))
    except RuntimeError as error:
        raise TimeoutError from error
    host, port, secret = json.loads(store.get(key))
    store.delete_key(key)  # the store may outlive this process group, and serve another
    try:
        return sockets.call(host, port, secret.encode())
    except OSError as error:
        raise AutoparError(
            f"rank {key} cannot reach another at {host} ({error}), which has ended or listens on the wrong network."
            f" {INTERFACE_ADVICE}"
        ) from error


def _close_all(links: dict[int, socket.socket]) -> None:
    for link in links.values():
        link.close()
