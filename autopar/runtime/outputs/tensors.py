"""The tensor that a script gets for an output of which each rank holds some rows.

    logits = model(x)                       each rank has its rows
    scores = logits.log_softmax(-1)         runs on those, as the operator's rule allows
    loss = F.nll_loss(scores, labels)       a small result: the ranks sync, and it becomes a plain tensor
    logits[0]                               needs other ranks' rows: the output is gathered

Each tensor remembers how it was made from outputs, so once those are whole, a rank can make it whole on its own.
"""

import copy
import functools
import weakref
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autopar import _torch
from autopar.codegen.collectives import converted
from autopar.distributed.deputy import Errand
from autopar.distributed.world import World
from autopar.errors import UsageError
from autopar.frontend.lowerings.autocast import map_tensors
from autopar.ir.layout import Shard, by_rows, replicated
from autopar.passes import traced
from autopar.passes.calls import with_defaults
from autopar.passes.rewrites import REWRITES
from autopar.runtime import boundary
from autopar.runtime.checksums import checksum_of
from autopar.runtime.gatherable import Gatherable
from autopar.runtime.outputs.deferred_gather import READING, DeferredGathers, Output
from autopar.runtime.outputs.parts import Local, Operation
from autopar.runtime.parameters.fingerprints import differs, fingerprint
from autopar.runtime.parameters.ledger import meet
from autopar.runtime.parameters.operators import Kind, facts_of
from autopar.runtime.tangents import own_rows

SMALL = 1 / 8
"""A result of at most this share of its output's bytes is made plain at once, so that it keeps no output alive."""


@dataclass(eq=False)
class _Recipe:
    outputs: frozenset[Output]
    checksum: int
    """Equal on ranks that have made the tensor in the same way."""
    make: Callable[[], Any]

    @functools.cached_property
    def whole(self) -> Any:
        return self.make()


class SplitTensor(Gatherable):
    """An output, or a result of one, of which this rank has a part. It gives what the whole tensor would."""

    _living: "weakref.WeakValueDictionary[int, SplitTensor]" = weakref.WeakValueDictionary()
    _state: tuple[Local, _Recipe] | Tensor
    _has_aliases = True

    def __new__(cls, like: Tensor, local: Local, recipe: _Recipe) -> "SplitTensor":
        tensor: SplitTensor = _torch.wrapper(cls, like, local.part.device)
        tensor._state, cls._living[id(tensor)] = (local, recipe), tensor
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if torch.is_inference_mode_enabled():
            if facts_of(op).is_composite:  # otherwise autograd has taken it apart
                return op.decompose(*args, **kwargs or {})
            if op.is_view and not args[0].is_inference():  # a view is of its base's kind
                with torch.inference_mode(False), torch.no_grad():
                    return cls.__torch_dispatch__(op, _types, args, kwargs)
        result = _while_split(op, args, kwargs or {})
        return _on_wholes(op, args, kwargs or {}) if result is NotImplemented else result

    def plain(self) -> Tensor:
        """The whole tensor. Gradients flow back through it."""
        return boundary.mapped(self, _whole, lambda grad: grad)

    def data_ptr(self) -> int:
        return _whole(self).data_ptr()

    def untyped_storage(self) -> Any:
        return _whole(self).untyped_storage()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.plain().__dlpack__(*args, **kwargs)

    def before_assignment(self, target: Tensor) -> None:
        """For `target.data = self`, which takes the memory that torch sees."""
        if not isinstance(target, Gatherable):
            _torch.set_data(self, _whole(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _whole(self).detach().requires_grad_(self.requires_grad).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.plain(), memo)

    @property
    def data(self) -> Tensor:
        return _torch.data_of(self)

    @data.setter
    def data(self, new: Tensor) -> None:
        _whole(self)
        _torch.set_data(self, _torch.wrapper(SplitTensor, new, new.device))
        self._state = _whole(new).detach()


def split_output(part: Tensor, order: Sequence[int] | None, world: World, on_gather: Callable[[], None]) -> Tensor:
    """The output of which these are this rank's rows. `on_gather` is called on all ranks if any needs it whole."""
    layout, in_order = by_rows(world.mesh), functools.partial(boundary.in_order, order=order)

    def forward(x: Tensor) -> Tensor:
        is_large = x.nbytes * world.size >= traced.LARGE_OUTPUT
        if not is_large or (output := DeferredGathers.of(world).defer(x, world, on_gather)) is None:
            return in_order(boundary.from_layout(x, layout, world))
        like = torch.empty(x.size(0) * world.size, *x.shape[1:], dtype=x.dtype, device="meta")
        recipe = _Recipe(frozenset([output]), output.serial, lambda: in_order(output.whole.contiguous()))  # type: ignore[union-attr]
        return SplitTensor(in_order(like), Local(in_order(x.detach()), layout), recipe)

    def backward(grad: Tensor) -> Tensor:
        state = _split_state(grad)
        return state[0].part if state and state[0].layout == layout else own_rows(_whole(grad), layout, world)

    return boundary.mapped(part, forward, backward)


def _split_state(x: Tensor) -> tuple[Local, _Recipe] | None:
    """A tensor's part and recipe. None for a plain tensor, and once an output that it comes from is whole."""
    if not isinstance(x, SplitTensor) or isinstance(x._state, Tensor):
        return None
    return x._state if all(output.whole is None for output in x._state[1].outputs) else None


def _whole(x: Tensor) -> Tensor:
    """All split tensors become whole together, as the caller may change one that others were made from."""
    if not isinstance(x, SplitTensor):
        return x
    if not isinstance(x._state, Tensor):
        if waiting := [output for output in x._state[1].outputs if output.whole is None]:
            DeferredGathers.of(waiting[0].world).make_whole(waiting[0].world)
        with _torch.clean_slate():
            for each in list(SplitTensor._living.values()):
                if not isinstance(each._state, Tensor) and all(o.whole is not None for o in each._state[1].outputs):
                    each._state = each._state[1].whole
    assert isinstance(x._state, Tensor)
    return x._state


def _on_wholes(op: Any, args: Any, kwargs: Any) -> Any:
    owners: dict[int, Tensor] = {}

    def whole(x: Tensor) -> Tensor:
        owners[id(found := _whole(x))] = x
        return found

    args, kwargs = map_tensors((args, kwargs), whole)
    result, facts = op(*args, **kwargs), facts_of(op)
    if facts.kind is Kind.RESHAPING and isinstance(owner := owners[id(args[0])], SplitTensor):
        _torch.set_sizes(owner, args[0])
    return map_tensors(result, lambda x: owners.get(id(x), x)) if facts.written else result


def _while_split(op: Any, args: Any, kwargs: Any) -> Any:
    """Run an operator on this rank's parts. It returns NotImplemented if that needs a whole tensor."""
    facts, tensors = facts_of(op), list[Tensor]()
    map_tensors((args, kwargs), tensors.append)  # type: ignore[arg-type]
    states = [state for state in map(_split_state, tensors) if state]
    are_plain = (type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided for x in tensors)
    if not states or len(states) + sum(are_plain) < len(tensors):
        return NotImplemented
    if facts.written:
        return _in_place(op, args, kwargs) if facts.kind is Kind.ELEMENTWISE else NotImplemented
    if facts.kind in (Kind.VIEW, Kind.ALIAS) and isinstance(args[0], SplitTensor):
        args[0]._has_aliases = True
    worlds, device = {output.world for _, recipe in states for output in recipe.outputs}, states[0][0].part.device
    if op.namespace == "aten" and (facts.kind is Kind.FACTORY or op.overloadpacket.__name__.endswith("_like")):
        return op(_meta(args[0]), *args[1:], **kwargs | {"device": kwargs.get("device") or device})
    if facts.is_random or len(worlds) > 1 or kwargs.get("device") not in (None, device):
        return NotImplemented
    try:
        types = op(*map_tensors(args, _meta), **{k: map_tensors(x, _meta) for k, x in kwargs.items() if k != "device"})
    except Exception:  # its shape depends on values, or it is a mistake that the plain operator words best
        return NotImplemented
    returns = list(types) if isinstance(types, list | tuple) else [types]
    if not all(isinstance(x, Tensor) for x in returns):
        return NotImplemented
    if (operation := Operation(op, args, kwargs, returns)).has_rule:
        results = _by_rule(operation, (op, args, kwargs), returns, worlds.pop())
    else:
        results = _decomposed(op, args, kwargs, returns, facts.kind in (Kind.VIEW, Kind.ALIAS))
    if results is None:
        return NotImplemented
    return type(types)(results) if isinstance(types, list | tuple) else results[0]


def _in_place(op: Any, args: Any, kwargs: Any) -> Any:
    """Run an operator that writes to its first operand.

    As gradient formulas do to their temporaries. With no alias to see it, the tensor can take a new part.
    """
    x, pure = args[0], _torch.out_of_place(op)
    if not isinstance(x, SplitTensor) or x._has_aliases or pure is None:
        return NotImplemented
    new = _while_split(pure, args, kwargs)
    if not isinstance(new, SplitTensor) or (new.shape, new.stride(), new.dtype) != (x.shape, x.stride(), x.dtype):
        return NotImplemented
    x._state = new._state
    return x


def _by_rule(operation: Operation, call: Any, returns: Sequence[Tensor], world: World) -> list[Tensor] | None:
    states = {i: state for i, state in enumerate(map(_split_state, operation.operands)) if state}
    if (parts := operation.on_parts({i: local for i, (local, _) in states.items()}, world)) is None:
        return None
    outputs = frozenset[Output]().union(*(recipe.outputs for _, recipe in states.values()))
    small = SMALL * max(output.nbytes for output in outputs)
    others = [x for i, x in enumerate(operation.operands) if i not in states and x.is_cpu]  # a GPU is not waited for
    text = repr((operation.call.text, [recipe.checksum for _, recipe in states.values()], checksum_of(others)))
    made = _Recipe(outputs, zlib.crc32(text.encode()), _repeater(call, small))
    is_view = facts_of(call[0]).kind in (Kind.VIEW, Kind.ALIAS)

    def result(index: int, like: Tensor, local: Local) -> Tensor:
        recipe = _Recipe(outputs, made.checksum + index, lambda: _listed(made.whole)[index])
        x, is_split = (
            SplitTensor(like, local, recipe),
            all(isinstance(p, Shard) or n == 1 for p, n in zip(local.layout, world.mesh, strict=True)),
        )
        x._has_aliases = is_view
        if is_split and (is_view or like.nbytes > small):
            return x
        if _split_state(x) and meet(world, READING, Errand.READ, 1 + recipe.checksum) is not None and _split_state(x):
            whole = converted(local.part, tuple(like.shape), local.layout, replicated(world.mesh), world.place)
            return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=whole.device).copy_(whole)
        return _whole(x)

    return [result(index, *pair) for index, pair in enumerate(zip(returns, parts, strict=True))]


def _decomposed(op: Any, args: Any, kwargs: Any, returns: Sequence[Tensor], is_view: bool) -> list[Tensor] | None:
    spellings = [(REWRITES.get(op), with_defaults(op, args, kwargs))]
    spellings += [(function, (args, kwargs)) for function in (op.decompose, _torch.decomposition(op))]
    for function, (positional, named) in spellings:
        if function and (found := function(*positional, **named)) is not NotImplemented:
            is_new = function != op.decompose and not is_view
            results = [
                x if x.dtype == like.dtype else x.to(like.dtype)
                for x, like in zip(_listed(found), returns, strict=True)
            ]
            return [x.clone() if is_new and isinstance(x, SplitTensor) else x for x in results]
    return None


def _repeater(call: Any, small: float) -> Callable[[], Any]:
    """Runs the operator again on whole tensors. It keeps no rank's parts alive."""

    def source(x: Tensor) -> Any:
        if state := _split_state(x):
            return state[1]
        if x.nbytes <= small:
            return _Recipe(frozenset(), 0, x.clone().detach)
        return _Recipe(frozenset(), 0, functools.partial(_unchanged, x, _torch.version(x), fingerprint(_sample(x))))

    def whole(item: Any) -> Any:
        if type(item) in (list, tuple):
            return type(item)(map(whole, item))
        return item.whole if isinstance(item, _Recipe) else item

    op, positional, named = map_tensors(call, source)
    return lambda: op(*whole(positional), **{name: whole(item) for name, item in named.items()})


def _sample(x: Tensor) -> Tensor:
    """The elements to compare, for writes that no version counts, as through NumPy. Of a GPU's tensor, a few."""
    return x if x.is_cpu else x.detach()[tuple(slice(None, None, max(1, size // 8)) for size in x.shape)]


def _unchanged(x: Tensor, version: int, earlier: Tensor) -> Tensor:
    if _torch.version(x) != version or differs(_sample(x), earlier):
        raise UsageError(
            "a tensor has been changed in place since it was combined with an output that stays sharded, and the"
            " result is now needed whole. Clone that tensor first, or compile with outputs='all'."
        )
    return x.detach()


def _listed(result: Any) -> Sequence[Tensor]:
    return result if isinstance(result, list | tuple) else [result]


def _meta(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
