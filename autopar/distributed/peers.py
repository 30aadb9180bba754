"""Connections from any rank to any other, which a thread answers whatever that rank's script is doing."""

import contextlib
import secrets
import selectors
import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autopar.distributed import sockets
from autopar.ops.raw import bytes_of

Address = tuple[str, int, bytes]
"""A host, a port and the secret that callers must show."""

SENDING = 600.0
"""Seconds in which a caller must take a tensor that it has asked for."""


class Peers:
    """This rank's server, and its calls to the other ranks'. A connection is made when it is first needed."""

    def __init__(self, on_message: Callable[[Any], None]) -> None:
        self.on_request: Callable[[Any], Tensor | None] = lambda _: None
        """Gives a contiguous tensor on the CPU. Like `on_message`, it runs in the server's thread."""
        self._on_message = on_message
        self._addresses: Sequence[Address] = ()
        self._links: dict[tuple[int, bool], socket.socket] = {}
        """By rank, and whether they are for requests. A message never waits behind a request."""
        self._asking, self._telling = threading.Lock(), threading.Lock()

    def start(self, exchange: Callable[[Address], Sequence[Address]]) -> None:
        """Listen, and `exchange` addresses with all ranks."""
        listener, secret = sockets.listen(), sockets.new_secret()
        host, port, *_ = listener.getsockname()
        self._addresses = list(exchange((host, port, secret)))
        threading.Thread(target=self._serve, args=(listener, secret), name="autopar-server", daemon=True).start()

    def ask(self, rank: int, request: object, timeout: float) -> Tensor | None:
        """What `on_request` gives on that rank. Raises OSError if it has ended, or does not answer in time."""
        timer = sockets.within(timeout)
        with self._asking:
            link = self._send(rank, request, True, timer)
            found = None
            if (type := sockets.receive(link, timer)) is not None:
                found = torch.empty(type[0], dtype=type[1], device="cpu")
                sockets.transfer(link, link.recv_into, _bytes(found), timer)
            self._links[rank, True] = link
        return found

    def tell(self, rank: int, message: object) -> None:
        """Have that rank run `on_message`. If it has ended, the next sync says so."""
        with self._telling, contextlib.suppress(OSError):
            self._links[rank, False] = self._send(rank, message, False, sockets.within(sockets.GREETING))

    def _send(self, rank: int, content: object, is_request: bool, timer: sockets.Timer) -> socket.socket:
        """Returns the connection, which the caller puts back once no half of a message can be left in it."""
        link = self._links.pop((rank, is_request), None) or sockets.call(*self._addresses[rank])
        sockets.transfer(link, link.send, sockets.framed((is_request, content)), timer)
        return link

    def _serve(self, listener: socket.socket, secret: bytes) -> None:
        selector = selectors.DefaultSelector()
        selector.register(listener, selectors.EVENT_READ, listener)
        while True:
            for link in (key.data for key, _ in selector.select()):
                if link is listener:
                    with contextlib.suppress(OSError):
                        caller, greeting = sockets.accept(listener)
                        if secrets.compare_digest(greeting, secret):
                            selector.register(caller, selectors.EVENT_READ, caller)
                        else:
                            caller.close()
                    continue
                try:
                    self._answer(link)
                except (OSError, RuntimeError):  # the caller learns of it from the closed connection
                    selector.unregister(link)
                    link.close()

    def _answer(self, link: socket.socket) -> None:
        is_request, content = sockets.receive(link, sockets.within(sockets.GREETING))
        if not is_request:
            self._on_message(content)
            return
        found, timer = self.on_request(content), sockets.within(SENDING)
        type = None if found is None else (tuple(found.shape), found.dtype)
        sockets.transfer(link, link.send, sockets.framed(type), timer)
        if found is not None:
            sockets.transfer(link, link.send, _bytes(found), timer)


def _bytes(x: Tensor) -> memoryview:
    return bytes_of(x).numpy().data if x.numel() else memoryview(b"")
