"""Sharing out any optimizer's work on whole matrices, with no knowledge of the optimizer.

Every rank runs the optimizer's own Python, on all parameters. At the first operator that would gather a matrix, the
matrices of its group *visit* their owners, with their gradients and state. An operator whose operands have one owner
then runs there alone: the other ranks only note the results' shapes, and hurry on to their own matrices.

Whatever mixes owners, or reads a value, is gathered as it is outside a step. So a norm across parameters comes out as
it does on one device. After the step the parameters return to their shards, and the state stays with its owner.

The optimizer must run the code that it would on one device. So it sees no `DTensor`, and `torch.compile`, which cannot
trace these tensors, runs its functions as they were written.
"""

import contextlib
import math
import sys
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from autopar import _torch
from autopar._torch.compiled import without_dynamo
from autopar._torch.subclasses import can_swap, is_memory_shared
from autopar.distributed.deputy import Errand
from autopar.distributed.world import World
from autopar.errors import UsageError
from autopar.frontend.lowerings.autocast import map_tensors
from autopar.runtime.parameters.composite import tensors_in
from autopar.runtime.parameters.ledger import Ledger, key_for, meet
from autopar.runtime.parameters.operators import Facts, Kind
from autopar.runtime.parameters.owners.moves import Assignment, OwnerForm, collect, hand_back, in_a_line
from autopar.runtime.parameters.shards import Form, Identity, Share, finish_sums
from autopar.runtime.parameters.tensors import OnMesh, Sharded, Spread, View, disguising, viewed

MOST_TYPES = 2**14
"""Beyond so many known results, as when an operator takes the step's number, they are forgotten."""
_DIVERGED = (
    "in an optimizer's step, the ranks have not written to the same parameters. Each holds a part of every weight, so"
    " all must step alike. An optimizer that shares the matrices out by itself is not needed: autopar does that."
)


class Owned(OnMesh):
    """A result that one rank has. The others do no work, so their dispatch modes, as a FLOP counter, see none."""

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        is_elsewhere = _torch.is_under_dispatch_mode() and any(
            isinstance(x, Owned) and x.share.form.is_elsewhere for x in args
        )
        hiding = _torch.without_dispatch_modes() if is_elsewhere else contextlib.nullcontext()
        with _torch.without_function_modes(), hiding:
            if kwargs and type(kwargs.get("out")) is Tensor:
                _join_operands(kwargs["out"], tensors_in(args))
            return function(*args, **(kwargs or {}))


def _join_operands(buffer: Tensor, operands: Sequence[Tensor]) -> None:
    """Give a plain tensor that an operator is about to fill the owner of its operands, if they have one."""
    forms = [x.share.form for x in operands if isinstance(x, Spread)]
    if not forms or not all(isinstance(x, OwnerForm) and x.stage == forms[0].stage for x in forms):
        return
    if (ledger := Ledger.of(forms[0].world)) and isinstance(ledger.visits, Visits):
        ledger.visits.take_buffer(buffer, cast(OwnerForm, forms[0]))


@dataclass(frozen=True)
class _Visit:
    """A parameter or a gradient that is with its owner."""

    share: Share
    home: Share
    """Its shard, which waits for it."""
    history: int
    """As it left."""


class Visits:
    """The owners of one optimizer's matrices. Between `begin` and `finish`, sharded tensors' dispatch asks it first."""

    def __init__(self) -> None:
        self._assignment = Assignment()
        self._needs_wholes: dict[int, bool] = {}
        """By id, for the parameters that have visited."""
        self._types: dict[Hashable, Any] = {}
        """Results on the meta device, by operator and operands."""
        self._optimizer: Optimizer | None = None
        self._as_on_one_device = contextlib.ExitStack()

    @torch.compiler.disable
    def begin(self, optimizer: Optimizer, world: World) -> None:
        ledger = Ledger.of(world)
        assert ledger is not None
        if ledger.visits:
            ledger.visits.finish()
        self._optimizer, self._world, self._ledger, ledger.visits = optimizer, world, ledger, self
        self._visits: dict[Share, _Visit] = {}
        self._away: dict[str, list[Sharded]] = {}
        """The parameters that are visiting, by the name that what is computed from them has."""
        self._homes: dict[int, Form] = {}
        """Their own forms, by id."""
        self._made: list[weakref.ref[Share]] = []
        self._needed: set[str] = set()
        self._asked: set[str] = set()
        self._writes = 0
        self._may_leave = True
        parameters = [x for group in optimizer.param_groups for x in group["params"]]
        held = [*parameters, *(x.grad for x in parameters), *tensors_in(optimizer.state)]
        self._as_on_one_device.enter_context(disguising(held))
        self._as_on_one_device.enter_context(without_dynamo())

    @torch.compiler.disable
    def finish(self) -> None:
        """Return the parameters to their shards. All ranks call it together."""
        optimizer, self._optimizer = self._optimizer, None
        if optimizer is None:
            return
        self._ledger.visits = None
        self._as_on_one_device.close()
        if len(self._types) > MOST_TYPES:
            self._types.clear()
        if self._away:
            with _torch.clean_slate():
                self._return(optimizer)
        self._visits, self._away, self._made = {}, {}, []

    def run(self, op: Any, facts: Facts, args: Any, kwargs: Any, tensors: Sequence[Tensor], written: Any) -> Any:
        """The results of an operator on tensors that one rank owns. NotImplemented for any other."""
        forms = [x.share.form for x in tensors if isinstance(x, Spread)]
        owned = [form for form in forms if isinstance(form, OwnerForm)]
        if not owned:
            return NotImplemented
        if len(owned) < len(forms) and not self._away.get(owned[0].name):  # state that has stayed with its owner
            self._leave(owned[0].name)
            owned = [x.share.form for x in tensors if isinstance(x, Spread) and isinstance(x.share.form, OwnerForm)]
        if any(form.owner != owned[0].owner for form in owned) or (facts.is_foreach and len(args[0]) > 1):
            return NotImplemented
        return self._on_owner(owned[0], op, facts, args, kwargs, tensors, written)

    def run_instead_of_gathering(
        self, op: Any, facts: Facts, args: Any, kwargs: Any, tensors: Sequence[Tensor], written: Any
    ) -> Any:
        """As `run`, for an operator that needs the whole of one parameter's sharded tensors."""
        forms = [x.share.form for x in tensors if isinstance(x, Spread)]
        is_of_one = len({form.name for form in forms}) == 1 and all(len(form.shape) > 1 for form in forms)
        writes_a_shard = op.namespace == "aten" and any(isinstance(x, Spread) for x in written)  # no work to share
        if not is_of_one or facts.is_random or op.namespace == "c10d" or writes_a_shard:
            return NotImplemented
        if not self._away.get(name := forms[0].name):
            self._leave(name)
        if len(parameters := self._away.get(name, [])) != 1:
            return NotImplemented
        self._needed.add(name)
        form = parameters[0].share.form
        if not isinstance(form, OwnerForm) or any(isinstance(x, OwnerForm) and x.owner != form.owner for x in forms):
            return NotImplemented
        return self._on_owner(form, op, facts, args, kwargs, tensors, written)

    def take_buffer(self, buffer: Tensor, beside: OwnerForm) -> None:
        """Turn a plain tensor into one that an owner holds, unless another tensor would have to see its changes."""
        is_ordinary = buffer.device == beside.world.device and buffer.is_contiguous() and not buffer.requires_grad
        if is_ordinary and buffer.numel() and can_swap(buffer) and not (is_memory_shared(buffer) or vars(buffer)):
            torch.utils.swap_tensors(buffer, Owned(self._share(beside, buffer, buffer.data)))

    def reshape(self, x: Tensor, like: Tensor) -> bool:
        """Give a result another shape in place, as `squeeze_` does. Returns whether its elements' order allows that."""
        if not isinstance(x, Owned) or not isinstance(form := x.share.form, OwnerForm):
            return False
        if not like.is_contiguous() or x.share.is_parameter:
            return False
        x.share = self._share(form, like, None if form.is_elsewhere else x.share.local.view(like.shape))
        _torch.set_sizes(x, x.share.like())
        return True

    def _on_owner(
        self, form: OwnerForm, op: Any, facts: Facts, args: Any, kwargs: Any, tensors: Sequence[Tensor], written: Any
    ) -> Any:
        if facts.is_random or op.namespace == "c10d" or kwargs.get("device") not in (None, form.world.device):
            return NotImplemented
        if not all(isinstance(x, Spread) and isinstance(x.share.form, OwnerForm) for x in written):
            return NotImplemented
        if any(isinstance(x, DTensor) and not isinstance(x, Spread) for x in tensors):
            return NotImplemented
        if (likes := self._result_types(op, args, kwargs, written)) is NotImplemented:
            return NotImplemented
        if facts.kind is Kind.OTHER or View in map(type, tensors):
            self._needed.add(form.name)

        wholes = self._operands(tensors)
        results = likes
        if not form.is_elsewhere:
            given = map_tensors((args, kwargs), lambda x: viewed(wholes[x.share], x) if isinstance(x, Spread) else x)
            results = op(*given[0], **given[1])
        for share in (x.share for x in written):
            if share.identity.birth:
                share.identity = Identity(share.identity.birth, hash((share.identity.history, facts.tag)))
            if share.is_parameter:
                self._writes = hash((self._writes, share.identity.birth, facts.tag))
        if written:
            return None if likes is None else written[0] if isinstance(likes, Tensor) else tuple(written)
        found = iter(tensors_in(results))
        return map_tensors(likes, lambda like: Owned(self._share(form, like, next(found))))

    def _operands(self, tensors: Sequence[Tensor]) -> dict[Share, Tensor]:
        """For the owner. What was computed from the shards before the parameter left is gathered."""
        shares = dict.fromkeys(x.share for x in tensors if isinstance(x, Spread))
        wholes = {x: x.local for x in shares if isinstance(x.form, OwnerForm)}
        if others := [x for x in shares if x not in wholes]:
            what = f"gathering {others[0].form.describe()}"
            found = self._ledger.read(others, what, Errand.WRITE, key_for(others, others)).wholes
            wholes |= dict(zip(others, found, strict=True))
        return wholes

    def _result_types(self, op: Any, args: Any, kwargs: Any, written: Sequence[Tensor]) -> Any:
        """The results on the meta device. NotImplemented if they depend on values, or if a tensor would be resized."""
        if (key := (op, _traits(args), tuple(kwargs), _traits(kwargs.values()))) not in self._types:
            likes = {id(x): torch.empty(x.shape, dtype=x.dtype, device="meta") for x in tensors_in((args, kwargs))}
            given = map_tensors((args, kwargs), lambda x: likes[id(x)])
            try:
                results = op(*given[0], **given[1] | ({"device": "meta"} if kwargs.get("device") else {}))
            except (RuntimeError, NotImplementedError):  # the gathered operands give the true result, or error
                results = NotImplemented
            items = results if isinstance(results, list | tuple) else [] if results is None else [results]
            are_tensors = all(isinstance(x, Tensor) and x.is_meta and x.layout == torch.strided for x in items)
            are_written = not written or not items or [*map(id, items)] == [id(likes[id(x)]) for x in written]
            is_resized = any(likes[id(x)].shape != x.shape for x in written)
            self._types[key] = results if are_tensors and are_written and not is_resized else NotImplemented
        return self._types[key]

    def _share(self, beside: OwnerForm, like: Tensor, whole: Tensor | None) -> Share:
        form = (
            beside if beside.shape == like.shape else OwnerForm.of(like.shape, beside.owner, beside.world, beside.name)
        )
        self._made.append(weakref.ref(share := form.share(whole, like.dtype, form.world.device)))
        return share

    def _leave(self, name: str) -> None:
        """Send the parameter with this name to its owner, and the other matrices of its group that may need one."""
        assert self._optimizer is not None
        if name in self._asked or not self._may_leave:
            return
        self._asked.add(name)
        groups = [list(filter(self._can_leave, group["params"])) for group in self._optimizer.param_groups]
        group = next((own for own in groups if any(x.share.form.name == name for x in own)), [])
        parameters = [x for x in group if x.share.form.name == name or self._needs_wholes.get(id(x), True)]
        if not parameters:
            return
        shares = [x.share for parameter in parameters for x in (parameter, parameter.grad)]
        key = hash((key_for(shares, shares), [x.share.form.name for x in parameters].index(name)))
        is_together = meet(self._world, "sharing out an optimizer's matrices", Errand.WRITE, key) is not None
        if not is_together or (line := in_a_line(self._world)) is None:
            self._may_leave = False
            return
        self._line, forms = line, [x.share.form for x in parameters]
        self._assignment.add(parameters, forms, [_cost(form.shape) for form in forms])
        trips: dict[Share, int] = {}
        for parameter in parameters:
            state = (x.share for x in self._state(parameter) if isinstance(x, Sharded))
            for share in (parameter.share, parameter.grad.share, *filter(_can_move, state)):
                trips.setdefault(share, self._assignment[parameter])
            self._homes[id(parameter)] = parameter.share.form
            self._away.setdefault(parameter.share.form.name, []).append(parameter)
        with _torch.clean_slate(), self._world.guarding():
            finish_sums([x for x in trips if x.form.is_partial])
            for share, whole in zip(trips, collect(list(trips.items()), line), strict=True):
                if share in shares:
                    self._visits[share] = _Visit(share, Share(share.held, share.form), share.identity.history)
                form = OwnerForm.of(share.form.shape, trips[share], line, share.form.name)
                share.held, share.form = form.share(whole, share.held.dtype, line.device).held, form

    def _can_leave(self, x: Tensor) -> bool:
        if not (isinstance(x, Sharded) and isinstance(x.grad, Sharded) and x.ndim > 1):
            return False
        return x.share.form.world.control_group is self._world.control_group and all(
            map(_can_move, (x.share, x.grad.share))
        )

    def _state(self, parameter: Tensor) -> list[Tensor]:
        assert self._optimizer is not None
        return tensors_in(self._optimizer.state.get(parameter, {}))

    def _return(self, optimizer: Optimizer) -> None:
        parameters = [x for own in self._away.values() for x in own]
        for parameter in parameters:
            needs = parameter.share.form.name in self._needed or self._needs_wholes.get(id(parameter), False)
            self._needs_wholes[id(parameter)] = needs
        slots = [(x, *slot) for x in parameters if self._needs_wholes[id(x)] for slot in _slots(optimizer.state.get(x))]
        self._world.sync("ending an optimizer's step")
        views = self._world.gather((self._writes, [_is_only_there(holder, key) for _, holder, key in slots]))
        visits = [x for x in self._visits.values() if isinstance(x.share.form, OwnerForm)]
        changed = [x for x in visits if x.share.is_parameter or x.share.identity.history != x.history]
        with self._world.guarding():
            wholes = [None if x.share.form.is_elsewhere else x.share.local for x in changed]
            hand_back([(x.home, x.share.form.owner) for x in changed], wholes, self._line)  # type: ignore[attr-defined]
            for visit in visits:
                visit.share.held, visit.share.form = visit.home.held, visit.home.form
            for parameter in parameters:  # the step may have assigned to `.data` or `.grad`
                state = () if self._needs_wholes[id(parameter)] else tensors_in(optimizer.state.get(parameter, {}))
                for x in (parameter, parameter.grad, *state):
                    if isinstance(x, Sharded) and isinstance(x.share.form, OwnerForm) and x.shape == parameter.shape:
                        x.share.move(self._homes[id(parameter)])
        if any(writes != views[0][0] for writes, _ in views):
            raise UsageError(_DIVERGED)
        for index, (parameter, holder, key) in enumerate(slots):
            x = holder[key]
            if all(flags[index:][:1] == [True] for _, flags in views) and x.device == self._line.device:
                form = OwnerForm.of(x.shape, self._assignment[parameter], self._line, parameter.share.form.name)
                holder[key] = Owned(self._share(form, x, x))
        states = (x.share for p in parameters for x in tensors_in(optimizer.state.get(p, {})) if isinstance(x, Spread))
        made = filter(None, (reference() for reference in self._made))
        self._ledger.name(list(dict.fromkeys([*(x.share for x in changed), *states, *made])))


def _can_move(share: Share) -> bool:
    return not (isinstance(share.form, OwnerForm) or share.tier or share.alias or share.is_disputed)


def _traits(items: Iterable[Any]) -> Hashable:
    """Of an operator's arguments, all that its results' shapes and dtypes depend on."""

    def trait(x: Any) -> object:
        if isinstance(x, Tensor):
            return x.shape, x.dtype
        if isinstance(x, list | tuple):
            return _traits(x)
        return type(x), x if isinstance(x, int | str | torch.dtype) else None

    return tuple(map(trait, items))


def _cost(shape: Sequence[int]) -> float:
    """Of multiplying a matrix by its transpose."""
    rows, columns = shape[0], math.prod(shape[1:])
    return rows * columns * min(rows, columns)


def _slots(holder: Any) -> Iterator[tuple[Any, Any]]:
    """The places in nested dicts and lists that hold a plain matrix or vector, as a preconditioner is at first."""
    keys = list(holder) if isinstance(holder, dict) else range(len(holder)) if isinstance(holder, list) else ()
    for key in keys:
        if type(holder[key]) is Tensor and holder[key].ndim:
            yield holder, key
        else:
            yield from _slots(holder[key])


def _is_only_there(holder: Any, key: Any) -> bool:
    """Whether nothing else holds the tensor or its memory, and it has no attributes, so another may replace it."""
    alone = {0: torch.empty(0)}
    is_held = sys.getrefcount(holder[key]) != sys.getrefcount(alone[0])
    return not (is_held or is_memory_shared(holder[key]) or vars(holder[key]))
