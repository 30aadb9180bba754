"""Running collectives beside a device's compute."""

import contextlib
from collections.abc import Iterator

import torch


class SideStream:
    """A stream that starts after the computing one's work so far. A CPU's streams do nothing.

    It waits for that stream before each use, so it never takes memory that a queued kernel still reads.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._stream = self._module.Stream()
        self._computing = self._module.current_stream(device)

    def follow(self) -> None:
        """Take the current stream for the computing one."""
        self._computing = self._module.current_stream(self._device)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._stream.wait_stream(self._computing)
        with self._module.stream(self._stream):
            yield

    def join(self) -> None:
        """Have the computing stream wait for all that this one has been given."""
        self._computing.wait_stream(self._stream)
