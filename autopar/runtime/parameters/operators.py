"""What kind of work an ATen operator is, for a tensor of which each rank holds a part."""

import functools
import zlib
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import torch

from autopar import _torch

aten = torch.ops.aten


class Kind(Enum):
    ALIAS = auto()  # the same tensor under another name
    VIEW = auto()
    ELEMENTWISE = auto()  # each rank can work on its own part
    REDUCTION = auto()  # of all elements, by reducing the ranks' results in the same way
    FACTORY = auto()  # `x.new_zeros` and its kin, which do not read x
    RESHAPING = auto()  # changes a tensor's shape or memory in place
    OTHER = auto()


@dataclass(frozen=True)
class Facts:
    kind: Kind
    written: tuple[str, ...]
    """The names of the arguments that it writes to."""
    is_foreach: bool
    """Whether it takes lists, and works on their first items, then their second, and so on."""
    is_linear: bool
    """Whether it may run on partial sums, if all its tensors are such."""
    is_random: bool
    overwrites: bool
    """Whether it sets all of its first argument without reading it."""
    is_factory: bool
    """Whether it takes only the shape of its tensor, as `zeros_like` does."""
    is_composite: bool
    """Whether it is made of other operators, and has no kernel of its own."""
    tag: int
    """A checksum of its name."""


_ELEMENTWISE = frozenset(
    """_to_copy clone copy zero fill zeros_like ones_like empty_like full_like _amp_foreach_non_finite_check_and_unscale
    _fused_adam _fused_adamw _fused_sgd _fused_adagrad""".split()
)
_REDUCTIONS = frozenset(
    (
        *(aten.sum.default, aten.max.default, aten.min.default, aten.any.default, aten.all.default),
        *(aten.linalg_vector_norm.default, aten._foreach_norm.Scalar),
    )
)
_OVERWRITING = frozenset(("copy", "zero", "fill", "normal", "uniform", "_foreach_zero"))
BATCH_NORMS = frozenset((aten.native_batch_norm.default, aten.cudnn_batch_norm.default, aten.miopen_batch_norm.default))
_LINEAR = (aten.add.Tensor, aten.add_.Tensor, aten.copy_.default, aten.clone.default, aten.zero_.default)


@functools.cache
def facts_of(op: Any) -> Facts:
    arguments, name = _torch.schema(op).arguments, op.overloadpacket.__name__.removesuffix("_")
    written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
    if op.namespace == "c10d":  # its schemas do not say what it writes to
        written = [arguments[0].name]
    is_foreach = name.startswith(("_foreach", "_amp_foreach")) or (name.startswith("_fused") and name in _ELEMENTWISE)
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    kind, overwrites = Kind.OTHER if is_random else _kind(op, name), name in _OVERWRITING and bool(written)
    if is_foreach and "out" in written:  # only lists among the positional arguments are taken apart
        kind, is_foreach, overwrites = Kind.OTHER, False, False
    is_factory, tag = name.endswith("_like"), zlib.crc32(str(op).encode())
    is_composite = op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
    return Facts(kind, tuple(written), is_foreach, op in _LINEAR, is_random, overwrites, is_factory, is_composite, tag)


def with_statistics(op: Any, facts: Facts, args: Any, kwargs: Any) -> Facts:
    """The facts of one call. The schemas of batch norm do not say that training writes to the running statistics."""
    if op in BATCH_NORMS and _torch.named_arguments(op, args, kwargs)["training"]:
        return replace(facts, written=("running_mean", "running_var"))
    return facts


def column_of(argument: Any, index: int) -> Any:
    """Of a foreach operator's argument, what applies to the tensors at one index."""
    is_list = isinstance(argument, list) or (isinstance(argument, torch.Tensor) and argument.ndim == 1 < len(argument))
    return argument[index : index + 1] if is_list else argument


def _kind(op: Any, name: str) -> Kind:
    if op in (aten.detach.default, aten.alias.default):
        return Kind.ALIAS
    if torch.Tag.inplace_view in op.tags:
        return Kind.RESHAPING
    if op.is_view or op is aten._unsafe_view.default:
        return Kind.VIEW
    if op in _REDUCTIONS:
        return Kind.REDUCTION
    if op.namespace != "aten":
        return Kind.OTHER
    if name.startswith("new_"):
        return Kind.FACTORY
    return (
        Kind.ELEMENTWISE
        if _is_elementwise(name.removeprefix("_foreach_")) and op is not aten.equal.default
        else Kind.OTHER
    )


def _is_elementwise(name: str) -> bool:
    """An in-place or foreach form may lack the tag that the plain form has."""
    if name in _ELEMENTWISE or name == "where":
        return True
    packet = getattr(aten, name, None)
    overloads = [getattr(packet, x) for x in packet.overloads()] if isinstance(packet, _torch.OpOverloadPacket) else []
    has_dim = any(a.name == "dim" for op in overloads for a in _torch.schema(op).arguments)  # as `max` has
    return any(torch.Tag.pointwise in op.tags for op in overloads) and not has_dim
