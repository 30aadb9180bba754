"""TCP connections between the ranks' hosts. A caller shows a secret first, and only then is anything unpickled."""

import contextlib
import functools
import os
import pickle
import secrets
import select
import socket
import time
from collections.abc import Callable
from typing import Any

import psutil

from autopar.errors import AutoparError

Timer = Callable[[], float]
"""Gives the seconds to wait before it is asked again, or raises `TimeoutError`."""

SPIN = 2e-3
"""Seconds that a rank polls before it sleeps, as waking a core takes longer than most waits."""
GREETING = 10.0
"""Seconds in which a connection must be made, and must show that it is a rank's."""
INTERFACE_ADVICE = "Set GLOO_SOCKET_IFNAME to the network interface that joins the nodes, such as eth0, on every node."
_HEADER, _SECRET = 8, 32


def listen() -> socket.socket:
    """A listener on the network that joins the ranks."""
    family, host = _own_address()
    return socket.create_server((host, 0), family=family)


def new_secret() -> bytes:
    return secrets.token_hex(_SECRET // 2).encode()


def call(host: str, port: int, secret: bytes) -> socket.socket:
    """Connect to a listener, and greet it."""
    link = socket.create_connection((host, port), GREETING)
    _configure(link)
    link.sendall(secret)
    return link


def accept(listener: socket.socket) -> tuple[socket.socket, bytes]:
    """The next caller, and its first bytes, which are a secret if it is a rank."""
    caller = listener.accept()[0]
    with contextlib.suppress(OSError):
        _configure(caller)
        return caller, bytes(_read(caller, _SECRET, within(GREETING)))
    return caller, b""


def framed(message: object) -> memoryview:
    """The bytes from which `receive` gives the message."""
    data = pickle.dumps(message)
    return memoryview(len(data).to_bytes(_HEADER, "little") + data)


def receive(link: socket.socket, timer: Timer) -> Any:
    size = int.from_bytes(_read(link, _HEADER, timer), "little")
    return pickle.loads(_read(link, size, timer))


def transfer(link: socket.socket, move: Callable[[memoryview], int], rest: memoryview, timer: Timer) -> None:
    """Send or fill a whole buffer. `move` is the link's `send` or `recv_into`."""
    while rest:
        link.settimeout(timer())
        with contextlib.suppress(TimeoutError):
            if not (count := move(rest)):
                raise ConnectionError("a neighbour has given up")
            rest = rest[count:]


def await_events(poll: "select.poll", seconds: float) -> list[tuple[int, int]]:
    """The first events within so many seconds, if any. It polls for a while before it sleeps."""
    end = time.monotonic() + SPIN
    while not (events := poll.poll(0)) and time.monotonic() < end:
        os.sched_yield()
    return events or poll.poll(min(1000 * seconds, 2**31 - 1))


def within(seconds: float) -> Timer:
    """A timer that runs out so many seconds from now."""
    return functools.partial(_until, time.monotonic() + seconds)


def _configure(link: socket.socket) -> None:
    """Send at once. A machine that is lost closes nothing, so fail when its kernel has been silent for 90 s."""
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}.items():
        if hasattr(socket, name):
            link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _read(link: socket.socket, size: int, timer: Timer) -> bytearray:
    transfer(link, link.recv_into, memoryview(data := bytearray(size)), timer)
    return data


def _until(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return left


def _own_address() -> tuple[socket.AddressFamily, str]:
    """The address to listen on.

    By gloo's rule: that of the interface GLOO_SOCKET_IFNAME, or else of the host's name, or else the loopback.
    """
    if name := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        found = [(entry.family, entry.address) for entry in psutil.net_if_addrs().get(name, ())]
        for address in sorted(x for x in found if x[0] in (socket.AF_INET, socket.AF_INET6)):
            return address
        raise AutoparError(f"this node has no network interface {name!r} with an address. {INTERFACE_ADVICE}")
    with contextlib.suppress(OSError):
        for family, *_, (host, *_) in socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM):
            with contextlib.suppress(OSError), socket.create_server((host, 0), family=family):
                return family, str(host)
    return socket.AF_INET, "127.0.0.1"
