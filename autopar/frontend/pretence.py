"""Setting a trace up so that a GPU's model finds its tensors where devices.py says."""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor, nn

from autopar.frontend import absent_gpu
from autopar.frontend.callers import Function, replaced
from autopar.frontend.captured import Mode
from autopar.frontend.devices import HOST, Devices, shown_by_fakes
from autopar.frontend.python_state.state import State
from autopar.frontend.structure import Arguments


def real_device(state: State, arguments: Arguments, mode: Mode) -> torch.device:
    """Where real tensors can be computed with. In a plan alone, that need not be where the model seems to be."""
    is_on_gpu = any(x.is_cuda for x in chain(state.tensors, arguments.tensors))
    return mode.home if is_on_gpu else HOST


def devices_of(inputs: Sequence[Tensor], state: State, arguments: Arguments, mode: Mode) -> Devices:
    """The places of a trace's `inputs`. A model that is only planned for a GPU is taken to have them all there."""
    devices, is_real = Devices(mode.home, HOST, is_traced=True), real_device(state, arguments, mode) != HOST
    on_host = {len(state.tensors) + place for place in mode.on_host}
    on_host |= {i for i, x in enumerate(state.tensors) if is_real and i >= state.parameters and x.is_cpu}
    for place, x in chain(enumerate(inputs), enumerate(state.tensors)):
        devices.place(x, HOST if place in on_host else mode.home)
    return devices


@contextlib.contextmanager
def pretending(home: torch.device) -> Iterator[None]:
    """Meanwhile, torch answers as it would to a model that lies at `home`."""
    with contextlib.ExitStack() as stack:
        if home != HOST:
            flatten = Function("flatten_parameters", None, ((nn.RNNBase, "flatten_parameters"),))
            stack.enter_context(replaced([flatten], lambda *_: None))  # it lays the weights out for cuDNN
            stack.enter_context(shown_by_fakes())
            if not torch.cuda.is_available():
                stack.enter_context(absent_gpu.as_if_present())
        yield
