"""What a trace is asked for, and what it gives."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, fx

from autopar.frontend.data_dependent.guards import Guard
from autopar.frontend.devices import HOST
from autopar.frontend.hints import Answer, Key
from autopar.frontend.intermediates import Intermediates
from autopar.frontend.lowerings.autocast import Autocast
from autopar.frontend.python_state.effects import Effect
from autopar.frontend.python_state.reads import Reads
from autopar.frontend.python_state.state import Addresses
from autopar.frontend.routes import Routes
from autopar.frontend.structure import Template
from autopar.frontend.views import View
from autopar.ir.sizes import Symbols


@dataclass(frozen=True)
class Mode:
    """How a call is made, apart from its arguments and the model's state."""

    grad: bool
    autocast: Autocast = field(default_factory=Autocast)
    all_outputs: bool = False
    fuses_loss: bool = True
    device: str = "cpu"
    """The kind of device that the graph is for. The trace itself always runs on CPU fakes."""
    is_decoding: bool = False
    float8: bool = False
    quantize: str | None = None
    """For a model whose frozen weights have yet to be packed, as in `plan`."""
    home: torch.device = HOST
    """Where the model's code finds its parameters. A graph for a GPU may also run on CPUs."""
    on_host: frozenset[int] = frozenset()
    """If that is a GPU, the places of the arguments' tensors that lie on the host."""

    def passed(self, tensors: Sequence[Tensor]) -> "Mode":
        """The same, for a model that really lies at `home` and gets these tensors."""
        if self.home == HOST:
            return self
        return replace(self, on_host=frozenset(place for place, x in enumerate(tensors) if x.is_cpu))

    @property
    def shares_marks(self) -> bool:
        """Whether layers that get one mask share its marks. On a CPU, only a token is quick enough to notice."""
        return self.device == "cuda" or self.is_decoding


@dataclass
class Capture:
    """`module` takes the state's tensors, then the arguments'. It returns the outputs, then each input's gradient."""

    names: list[str]
    parameters: int
    """How many of the inputs, from the first, are parameters."""
    symbols: Symbols | None
    module: fx.GraphModule = field(init=False)
    result: Template = field(init=False)
    blanked: list[str] = field(default_factory=list)
    """Fields of the model's result that are not computed."""
    updates_arguments: bool = False
    """If so, the result is a pair: the model's own, and the `Updates`."""
    shared_result: Template | None = None
    """If the result has objects that others hold too: a template of the outputs and the result, with references."""
    effects: list[Effect] = field(default_factory=list)
    """After the result's tensors, the outputs are those that these store, in order."""
    bases: int = 0
    """How many outputs follow those, only for others to be views of."""
    guards: list[Guard] = field(default_factory=list)
    """By handle, which is the order in which a program comes to them."""
    answers: dict[Key, Answer] = field(default_factory=dict)
    """Those that the trace went on with."""
    routes: Routes | None = None
    reads: Reads = field(init=False)
    addresses: Addresses = field(default_factory=dict)
    """Of the objects in the state that it was traced in."""
    reach: list[frozenset[int]] = field(default_factory=list)
    """For each output, the inputs that get a gradient through it."""
    contiguous: frozenset[int] = frozenset()
    """The inputs whose strides the trace depends on. It takes all to be contiguous."""
    asks_for_grad: bool = False
    """Whether it has found None in the `.grad` of a buffer or an argument that needs no gradient."""
    copied: frozenset[int] = frozenset()
    """The inputs that may change before backward, as autograd would keep only a copy, or what is computed from them."""
    saved: frozenset[int] = frozenset()
    """The inputs that autograd itself would keep for backward, but for buffers that may be quantized weights."""
    read_late: frozenset[int] = frozenset()
    """Of those, the ones that only the model's own backward code reads. It finds the values that they have then."""
    saved_outputs: frozenset[int] = frozenset()
    """The outputs that it would keep."""
    rebound: frozenset[int] = frozenset()
    """The inputs that get other memory through `.data`."""
    fetched: frozenset[int] = frozenset()
    """The outputs that belong on the host."""
    differentiated: list[int] = field(default_factory=list)
    """The inputs whose gradients the forward pass takes. Their hooks would run for that."""
    behind_derivatives: list[int] = field(default_factory=list)
    """The inputs behind what it differentiates. The graph takes none of them to be computed from another."""
    views: dict[int, View] = field(default_factory=dict)
    """The outputs that share memory with an input or another output, by port."""
    orders: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """For the outputs that are transposed in memory, their dims from the outermost."""
    expanded: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """For the outputs that are expanded, the dims along which all entries share their memory."""
    reassignments: list[Effect] = field(default_factory=list)
    """Assignments of the value that was there. Another call may find another, so they join the effects in the end."""
    unfrozen: tuple[int, ...] = ()
    """The arguments that the model makes require grad."""
    intermediates: Intermediates = field(default_factory=Intermediates)
    backward_names: frozenset[str] = frozenset()
    """Those in the model's own code that runs in backward. The graph has what they meant at the end of forward."""
    assignments: frozenset[str] = frozenset()
    """Of constants to Python state, also those that turn out to be lazy set-up."""

    @functools.cached_property
    def last_guard(self) -> Guard | None:
        return next((guard for guard in reversed(self.guards) if not guard.is_loop), None)

    @property
    def stored(self) -> int:
        """How many of the outputs, from the last, the caller does not get."""
        return sum(effect.tensors for effect in self.effects) + self.bases
