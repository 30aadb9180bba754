"""Finding an optimizer's state, and what its step needs, by stepping it on stand-ins for the parameters.

The stand-ins are on the meta device. An optimizer that refuses those gets small real ones, whose sizes are scaled up.
"""

import inspect
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.flop_counter import flop_registry

from autopar import _torch
from autopar.errors import UsageError
from autopar.integrations.torchao import steps_plain_tensors
from autopar.ir.options import Outside
from autopar.runtime.parameters.composite import leaves_of, tensors_in
from autopar.runtime.parameters.operators import Kind, facts_of
from autopar.runtime.parameters.optimizers import ELEMENTWISE

STEPS = 2
"""The first makes the state, and may skip work that needs one."""
SMALL = 256
"""The most that a real stand-in has along a dim of a matrix."""
MOST_OPERATORS = 10**4
"""For each stand-in. A loop that waits for values to converge never ends on the meta device."""
COMPILED_COPIES = 2
"""How many float32 copies of a parameter a step that `torch.compile` has fused is taken to hold."""

Maker = Callable[[list[nn.Parameter]], Any]
Kinds = Counter[tuple[tuple[int, ...], torch.dtype]]
"""How many trained parameters there are of each shape and dtype."""


def with_optimizer_measured(options: Mapping[str, Any], model: nn.Module, devices: int) -> dict[str, Any]:
    """The options, with numbers in place of an `optimizer` that is a class, or a function that makes one."""
    if not callable(make := options.get("optimizer")):
        return dict(options)
    kinds = Kinds((tuple(x.shape), x.dtype) for x in model.parameters() if x.requires_grad and x.numel())
    if not kinds:
        return {**options, "optimizer": 0}
    matrices = Kinds({kind: count for kind, count in kinds.items() if len(kind[0]) == 2})
    errors: list[Exception] = []
    for device in ("meta", "cpu"):
        for taken in [kinds, matrices] if matrices and matrices != kinds else [kinds]:
            if trials := list(_trials(make, taken, device, errors)):
                needs = (trial.step_needs(kinds, devices) for trial in trials)
                outside = max(needs, key=lambda x: (x.optimizer_workspace, x.optimizer_copies or 0))
                return {**options, "optimizer": max(x.state_bytes(kinds) for x in trials), "outside": outside}
    raise UsageError(
        f"optimizer= cannot be tried out on stand-ins for the parameters: {type(errors[-1]).__name__}: {errors[-1]}\n"
        "Pass a function that makes it from a list of parameters, or its bytes of state for each element."
    ) from errors[-1]


def _trials(make: Maker, kinds: Kinds, device: str, errors: list[Exception]) -> Iterator["_Trial"]:
    """Those that end well. A step that asks about values on the meta device is tried with either answer."""
    for answer in (True, False):
        try:
            with _torch.clean_slate(), torch.random.fork_rng(devices=[]), torch.compiler.set_stance("force_eager"):
                trial = _Trial(make, kinds, device, answer)
        except UsageError:
            raise
        except Exception as error:
            errors.append(error)
            continue
        yield trial
        if not trial.has_asked:
            return


@dataclass(frozen=True)
class _StandIn:
    parameter: nn.Parameter
    kind: tuple[tuple[int, ...], torch.dtype]
    weight: float
    """The elements that it stands for, over its own."""


class _Trial:
    """Some steps of an optimizer on at most two stand-ins for each kind of parameter."""

    def __init__(self, make: Maker, kinds: Kinds, device: str, answer: bool) -> None:
        stand_ins = list(_stand_ins(kinds, device))
        parameters = [x.parameter for x in stand_ins]
        self._watch = _Watch(parameters, answer)
        with self._watch:
            self._optimizers = _made(make, parameters)
            for _ in range(STEPS):
                self._watch.begin_step()
                for optimizer in self._optimizers:
                    optimizer.step()
        self.has_asked = self._watch.has_asked
        stepped = {x for each in self._optimizers for group in each.param_groups for x in group["params"]}
        self._stand_ins = [x for x in stand_ins if x.parameter in stepped]
        self._scale = _total(self._stand_ins, weighted=True) / max(1, _total(self._stand_ins, weighted=False))

    def state_bytes(self, kinds: Kinds) -> float:
        """For each trained element. Parameters that the optimizer does not take are left to an AdamW."""
        sizes = [self._state_of(x.parameter) for x in self._stand_ins]
        total = sum(size * x.weight for x, size in zip(self._stand_ins, sizes, strict=True))
        total += max(0, self._watch.level - sum(sizes)) * self._scale  # kept elsewhere than in `state`
        taken = {x.kind for x in self._stand_ins}
        total += sum(2 * _bytes(kind) * count for kind, count in kinds.items() if kind not in taken)
        return math.ceil(1000 * total / sum(math.prod(shape) * count for (shape, _), count in kinds.items())) / 1000

    def step_needs(self, kinds: Kinds, devices: int) -> Outside:
        if all(type(each) in ELEMENTWISE for each in self._optimizers) or not self._stand_ins:
            return Outside()
        watch, total = self._watch, _total(self._stand_ins, weighted=True)
        largest = max(self._stand_ins, key=lambda x: _bytes(x.kind))
        whole, growth = _bytes(largest.kind), _bytes(largest.kind) / largest.parameter.nbytes
        temporaries = (watch.peak - watch.level) * (self._scale if watch.has_lists else growth)
        uneven = self._state_of(largest.parameter) * growth + 2 * whole if devices > 1 else 0
        if any(map(steps_plain_tensors, self._optimizers)):
            return Outside(0, 0.0, int(COMPILED_COPIES * 4 * math.prod(largest.kind[0]) + uneven))
        if not watch.needs_wholes:
            return Outside(0, round(temporaries / sum(_bytes(kind) * count for kind, count in kinds.items()), 4))
        visiting = 2 * total / devices if devices > 1 else 0  # parameters and gradients, beside their shards
        flops = (sum(watch.flops[id(x.parameter), wide] * x.weight for x in self._stand_ins) for wide in (False, True))
        return Outside(0, 0.0, int(temporaries + uneven + visiting), tuple(int(x / devices) for x in flops))

    def _state_of(self, parameter: Tensor) -> int:
        tensors = tensors_in([each.state.get(parameter, {}) for each in self._optimizers])
        return sum(inner.nbytes for x in tensors for inner in leaves_of(x) if inner.ndim)


class _Watch(_torch.TorchDispatchMode):
    """Follows the memory that operators allocate, and notes what kinds of work they do."""

    def __init__(self, parameters: Sequence[Tensor], answer: bool) -> None:
        """A condition on the meta device is taken to be `answer`, and a number to be 1."""
        super().__init__()
        self._answer = answer
        self.level = self.peak = 0
        self.has_lists = self.needs_wholes = self.has_asked = False
        self.flops = Counter[tuple[int, bool]]()
        """Of the latest step, by the id of the parameter that was last read, and by whether they have over 16 bits."""
        self._owners = {id(t.untyped_storage()): id(x) for x in parameters for t in (x, x.grad) if t is not None}
        self._known = weakref.WeakSet(t.untyped_storage() for x in parameters for t in (x, x.grad) if t is not None)
        self._owner, self._left = 0, MOST_OPERATORS * len(parameters)

    def begin_step(self) -> None:
        self.peak = self.level
        self.flops.clear()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (Tensor, nn.Parameter) for kind in types):
            return NotImplemented
        self._left -= 1
        if self._left < 0:
            raise RuntimeError("its step does not end")
        tensors, facts = tensors_in((args, kwargs)), facts_of(op)
        if op.overloadpacket.__name__ == "_local_scalar_dense" and args[0].is_meta:
            self.has_asked = True
            return torch.tensor(self._answer or args[0].dtype != torch.bool, dtype=args[0].dtype, device="cpu").item()
        results = op(*args, **(kwargs or {}))
        self.has_lists |= facts.is_foreach
        self.needs_wholes |= facts.kind is Kind.OTHER and any(x.numel() > 1 for x in tensors)
        self._owner = next(filter(None, (self._owners.get(id(x.untyped_storage())) for x in tensors)), self._owner)
        if count := flop_registry.get(op.overloadpacket):
            self.flops[self._owner, tensors[0].itemsize > 2] += count(*args, **(kwargs or {}), out_val=results)
        for storage in (x.untyped_storage() for x in tensors_in(results) if x.ndim):
            if storage not in self._known:
                self._known.add(storage)
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes()).atexit = False
        return results

    def _change(self, size: int) -> None:
        self.level += size
        self.peak = max(self.peak, self.level)


def _stand_ins(kinds: Kinds, device: str) -> Iterator[_StandIn]:
    for (shape, dtype), count in kinds.items():
        own = shape if device == "meta" or len(shape) < 2 else tuple(min(size, SMALL) for size in shape)
        for _ in range(copies := min(count, 2)):
            parameter = nn.Parameter(torch.randn(own, dtype=dtype, device=device))
            parameter.grad = torch.randn_like(parameter)
            yield _StandIn(parameter, (shape, dtype), count * math.prod(shape) / copies / math.prod(own))


def _made(make: Maker, parameters: list[nn.Parameter]) -> list[Optimizer]:
    """A function may make several, as for matrices and for the rest."""
    rate = inspect.signature(make).parameters.get("lr")
    made = make(list(parameters), **{"lr": 1e-3} if rate and rate.default is rate.empty else {})
    optimizers = list(made) if isinstance(made, list | tuple) else [made]
    if not all(isinstance(each, Optimizer) for each in optimizers):
        raise UsageError(f"optimizer= must make a torch.optim.Optimizer, and has made a {type(made).__name__}")
    if not {x for each in optimizers for group in each.param_groups for x in group["params"]} <= set(parameters):
        raise UsageError("optimizer= must make its optimizer from the parameters that it is passed, and no others")
    return optimizers


def _bytes(kind: tuple[tuple[int, ...], torch.dtype]) -> int:
    return math.prod(kind[0]) * kind[1].itemsize


def _total(stand_ins: Sequence[_StandIn], weighted: bool) -> float:
    return sum(x.parameter.nbytes * (x.weight if weighted else 1) for x in stand_ins)
