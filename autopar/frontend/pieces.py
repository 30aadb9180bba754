"""Code that cuts a packed sequence by a tensor of lengths, attends within each piece, and joins the pieces again.

    pieces = torch.split(x, lengths.tolist())
    torch.cat([attend(piece) for piece in pieces])    ->    attend(x, mask=in the same piece)

Pieces are stand-ins that the trace never sees, so the graph has neither their number nor their sizes. A piece that
anything else is done to becomes the slice that it stands for.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autopar import _torch
from autopar.frontend.lessons import Lessons, Retrace
from autopar.ir.sizes import is_same, is_symbolic

_SPLITS = (torch.split, Tensor.split, torch.split_with_sizes, Tensor.split_with_sizes)
_RESHAPES = (Tensor.reshape, Tensor.view, torch.reshape)
_FACTS = (
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "is_cuda")),
    *(Tensor.size, Tensor.dim, Tensor.__len__),
)


@dataclass(frozen=True, eq=False)
class _Cut:
    lengths: Tensor
    sizes: tuple[int, ...]


@dataclass(frozen=True)
class _Piece:
    whole: Tensor
    dim: int
    cut: _Cut
    index: int


class Pieces:
    def __init__(self, lessons: Lessons, call: Callable[..., Any]) -> None:
        """`call(function, args, kwargs)` traces an operator."""
        self._lessons, self._call = lessons, call
        self._cuts: dict[int, tuple[list[int], _Cut]] = {}
        self._pieces: dict[int, tuple[Tensor, _Piece]] = {}
        self._wholes: dict[Hashable, Tensor] = {}

    def note(self, lengths: Tensor, listed: Any) -> None:
        """What `lengths.tolist()` gave."""
        if lengths.ndim == 1 and not lengths.is_floating_point() and not self._lessons.bans_pieces:
            known = (cut for _, cut in self._cuts.values() if cut.lengths is lengths and _same(cut.sizes, listed))
            self._cuts[id(listed)] = listed, next(known, _Cut(lengths, tuple(listed)))

    def real(self, x: Tensor) -> Tensor:
        if id(x) not in self._pieces:
            return x
        piece = self._pieces[id(x)][1]
        if piece.whole.requires_grad and not torch.is_grad_enabled():  # as inside an autograd.Function
            self._lessons.bans_pieces = True
            raise Retrace
        return piece.whole.narrow(piece.dim, sum(piece.cut.sizes[: piece.index]), piece.cut.sizes[piece.index])

    def see(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The call's result, or NotImplemented if it must be traced."""
        if not self._cuts or not args:
            return NotImplemented
        if func in _SPLITS and len(args) > 1 and id(args[1]) in self._cuts:
            return self._split(self.real(args[0]), args[1], args[2] if len(args) > 2 else kwargs.get("dim", 0))
        if func is torch.cat:
            return self._cat(args[0], args[1] if len(args) > 1 else kwargs.get("dim", 0))
        if (piece := self._piece(args[0])) is None:
            return NotImplemented
        if func in _FACTS:
            return func(*args, **kwargs)
        if func is Tensor.contiguous and not kwargs:
            return self._stand_in(replace(piece, whole=self._once(piece, func, piece.whole.contiguous)))
        if func in _RESHAPES and not kwargs and _keeps_shape(args[0], args[1:]):
            return args[0]
        if func in (Tensor.transpose, torch.transpose) and len(args) == 3:
            first, second = (dim % piece.whole.ndim for dim in args[1:])
            whole = self._once(piece, (first, second), lambda: piece.whole.transpose(first, second))
            return self._stand_in(
                replace(piece, whole=whole, dim={first: second, second: first}.get(piece.dim, piece.dim))
            )
        if func is F.scaled_dot_product_attention and len(args) == 3 and kwargs.get("attn_mask") is None:
            return self._attend(list(map(self._piece, args)), kwargs)
        return NotImplemented

    def _piece(self, x: Any) -> _Piece | None:
        return self._pieces[id(x)][1] if id(x) in self._pieces else None

    def _stand_in(self, piece: _Piece) -> Tensor:
        shape = [piece.cut.sizes[piece.index] if d == piece.dim else n for d, n in enumerate(piece.whole.shape)]
        x = _torch.stand_in(piece.whole, shape)
        self._pieces[id(x)] = x, piece
        return x

    def _once(self, piece: _Piece, what: Hashable, work: Callable[[], Tensor]) -> Tensor:
        key = (id(piece.whole), _torch.version(piece.whole), piece.cut, torch.is_grad_enabled(), what)
        if key not in self._wholes:
            self._wholes[key] = work()
        return self._wholes[key]

    def _split(self, x: Tensor, listed: list[int], dim: int) -> Any:
        cut = self._cuts[id(listed)][1]
        if not _same(cut.sizes, listed):
            return NotImplemented
        torch._assert_async(cut.lengths.sum() == x.size(dim), "split: the sizes do not add up to the tensor's")
        return tuple(self._stand_in(_Piece(x, dim % x.ndim, cut, index)) for index in range(len(listed)))

    def _cat(self, tensors: Sequence[Any], dim: int) -> Any:
        if not tensors or (first := self._piece(tensors[0])) is None or dim % first.whole.ndim != first.dim:
            return NotImplemented
        pieces = [self._piece(x) for x in tensors]
        are_all = len(pieces) == len(first.cut.sizes) and all(
            p and p.whole is first.whole and (p.dim, p.cut, p.index) == (first.dim, first.cut, i)
            for i, p in enumerate(pieces)
        )
        return first.whole.clone(memory_format=torch.contiguous_format) if are_all else NotImplemented

    def _attend(self, pieces: list[Any], kwargs: dict[str, Any]) -> Any:
        first = pieces[0]
        if not all(p and (p.whole.ndim, p.dim, p.cut, p.index) == (4, 2, first.cut, first.index) for p in pieces):
            return NotImplemented
        wholes, sizes = [piece.whole for piece in pieces], first.cut.sizes

        def attend() -> Any:
            if not any(map(is_symbolic, (*sizes, wholes[0].size(2)))) and len(set(sizes)) == wholes[0].size(0) == 1:
                rows = [x[0].unflatten(1, (len(sizes), -1)).transpose(0, 1) for x in wholes]
                return self._call(F.scaled_dot_product_attention, rows, kwargs).transpose(0, 1).flatten(1, 2)[None]
            positions = torch.arange(wholes[0].size(2), device="cpu")
            owner = torch.searchsorted(first.cut.lengths.cumsum(0), positions, right=True)
            mask = owner[:, None] == owner
            mask = mask & (positions[:, None] >= positions) if kwargs.get("is_causal") else mask
            return self._call(F.scaled_dot_product_attention, wholes, kwargs | {"attn_mask": mask, "is_causal": False})

        what = (*map(id, wholes), *map(_torch.version, wholes), repr(kwargs))
        return self._stand_in(replace(first, whole=self._once(first, what, attend)))


def _same(sizes: Sequence[int], listed: Sequence[int]) -> bool:
    return len(sizes) == len(listed) and all(a is b or str(a) == str(b) for a, b in zip(sizes, listed, strict=True))


def _keeps_shape(x: Tensor, sizes: Sequence[Any]) -> bool:
    sizes = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes
    if len(sizes) != x.ndim or not all(isinstance(size, int | torch.SymInt) for size in sizes):
        return False
    return is_same(
        [own if type(size) is int and size == -1 else size for size, own in zip(sizes, x.shape, strict=True)], x.shape
    )
