"""CUDA's rules for streams, on torch's CPU streams, which otherwise do nothing.

Each stream, and the host, knows the set of copies that are certain to be over before whatever it does next. Waiting
passes that knowledge on. Touching memory that an unknown copy may still be using is a race.
"""

import collections
import contextlib
import ctypes
import weakref
from unittest import mock

import torch

from autopar.runtime.offload import host


def span(x):
    return range(x.data_ptr(), x.data_ptr() + x.nbytes)


def overlap(a, b):
    return max(a.start, b.start) < min(a.stop, b.stop)


class Copy:
    """Between the device's memory and pinned memory. It keeps neither alive, and a fetch's result arrives late."""

    def __init__(self, target, source, is_fetch):
        self.is_fetch, self.data = is_fetch, ctypes.string_at(source.data_ptr(), source.nbytes)
        self.pinned, self.device = (span(source), span(target)) if is_fetch else (span(target), span(source))
        ctypes.memmove(target.data_ptr(), b"\xff" * target.nbytes if is_fetch else self.data, target.nbytes)


class Stream:
    def __init__(self, rules):
        self.rules, self.known, self.follows_compute = rules, set(), False

    def wait_stream(self, other):
        self.known |= other.known
        self.follows_compute |= other is self.rules.computing

    def wait_event(self, event):
        if self is self.rules.computing:
            self.rules.finish(event.known)
        self.known |= event.known


class Event:
    def __init__(self, rules):
        self.rules, self.known = rules, set()

    def record(self, stream):
        self.known = set(stream.known)

    def synchronize(self):
        self.rules.host |= self.known
        self.rules.computing.wait_event(self)


class Rules:
    def __init__(self):
        self.races, self.copies, self.host, self.lost = set(), [], set(), set()
        self.current = self.computing = Stream(self)
        self.blocks = []

    def copy(self, target, source):
        stream = self.current
        is_fetch = any(overlap(span(source), block) for block in self.blocks)
        copy = Copy(target, source, is_fetch)
        if not stream.follows_compute:
            self.races.add("a copy may overtake the compute before it")
        for other in set(self.copies) - stream.known - self.host:
            if overlap(other.pinned, copy.pinned) and not (other.is_fetch and is_fetch):
                self.races.add("two copies use the same pinned memory")
        weakref.finalize((target if is_fetch else source).untyped_storage(), self.freed, copy)
        stream.follows_compute = False
        stream.known.add(copy)
        self.copies.append(copy)

    def freed(self, copy):
        if copy not in self.computing.known:
            self.races.add("the device's memory is freed during a copy")
            self.lost.add(copy)

    def finish(self, copies):
        for copy in copies - self.computing.known - self.lost:
            if copy.is_fetch:
                ctypes.memmove(copy.device.start, copy.data, len(copy.data))
            elif ctypes.string_at(copy.device.start, len(copy.data)) != copy.data:
                self.races.add("a tensor changes while it is stashed")

    def touch(self, tensor):
        if any(overlap(copy.pinned, span(tensor)) for copy in set(self.copies) - self.host):
            self.races.add("the host touches memory during a copy")
        return tensor

    @contextlib.contextmanager
    def stream(self, stream):
        self.current = stream
        with mock.patch.object(torch.Tensor, "copy_", lambda target, source, **_: self.copy(target, source)):
            yield
        self.current = self.computing


@contextlib.contextmanager
def stream_rules():
    """For all host tiers meanwhile, also an earlier test's that a sync moves. The result's `races` fills up."""
    rules, flat, start = Rules(), host._Pinned.flat, host.HostMemory._start
    stand_ins = collections.defaultdict(lambda: Stream(rules))

    def started(tier, stream, *args):
        rules.blocks = list(map(span, tier.pool.blocks))
        return start(tier, stand_ins[stream], *args)

    streams = {"Event": lambda: Event(rules), "stream": rules.stream, "current_stream": lambda _: rules.current}
    with (
        mock.patch.multiple(torch.cpu, **streams),
        mock.patch.object(host._Pinned, "flat", lambda *args: rules.touch(flat(*args))),
        mock.patch.object(host.HostMemory, "_start", started),
    ):
        yield rules
