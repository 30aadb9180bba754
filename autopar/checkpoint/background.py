"""A save that runs on a thread of its own, and whose failure cannot go unnoticed."""

import atexit
import ctypes
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future

import torch

from autopar.distributed.control_backend import as_process_group
from autopar.distributed.world import World

log = logging.getLogger("autopar")


class BackgroundSave(Future[None]):
    """A save's future. If it fails and the script never asks for its outcome, the program ends with exit code 1."""

    def __init__(self, write: Callable[[], None], world: World) -> None:
        """`world` is the one that `write` communicates in."""
        super().__init__()
        self.set_running_or_notify_cancel()
        thread = threading.Thread(target=self._run, args=(write, world.device), name="autopar-save", daemon=False)
        if world.control_group:
            as_process_group(world.control_group).outlive(thread)
        thread.start()

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        atexit.unregister(self._fail_the_program)
        return error

    def _run(self, write: Callable[[], None], device: torch.device) -> None:
        try:
            torch.get_device_module(device).set_device(device)  # a new thread starts on GPU 0
            write()
        except BaseException as error:
            log.error("autopar: %s", error)
            atexit.register(self._fail_the_program)
            self.set_exception(error)
        else:
            self.set_result(None)

    def _fail_the_program(self) -> None:
        """Python's exit handlers cannot change the exit code. One of C's can, once Python has cleaned up."""
        log.error("autopar: the last checkpoint was not saved: %s", super().exception())
        libc = ctypes.CDLL(None)
        for function, argument in ((libc["_exit"], 1), (libc["fflush"], None)):  # they run in reverse
            libc["__cxa_atexit"](function, ctypes.c_void_p(argument), None)
