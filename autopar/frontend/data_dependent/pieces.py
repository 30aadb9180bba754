"""Code that cuts a tensor into pieces, does the same to each, and joins them again.

    pieces = torch.split(x, lengths.tolist())
    torch.cat([attend(piece) for piece in pieces])    ->    attend(x, mask=in the same piece)
    torch.cat([(2 * piece).sum(1) for piece in x.split(64)])    ->    (2 * x).sum(1)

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
from autopar.frontend.data_dependent.loops import MAX_TURNS
from autopar.frontend.hints import Retrace, TraceHints
from autopar.frontend.lowerings.autocast import map_tensors
from autopar.ir.sizes import hint, is_same, is_symbolic, surely

_SPLITS = (torch.split, Tensor.split, torch.split_with_sizes, Tensor.split_with_sizes)
_RESHAPES = (Tensor.reshape, Tensor.view, torch.reshape)
_ELEMENTWISE = (
    *(getattr(owner, name) for owner in (torch, Tensor) for name in "add sub mul div exp square tanh sigmoid".split()),
    *(getattr(Tensor, name) for name in "to float __add__ __radd__ __sub__ __mul__ __rmul__ __truediv__".split()),
)
_FACTS = (
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "ndim")),
    *(Tensor.size, Tensor.dim, Tensor.__len__),
)


@dataclass(frozen=True, eq=False)
class _Cut:
    lengths: Tensor | None
    """None if the pieces have a fixed size."""
    sizes: tuple[int, ...]
    version: int = 0
    """Of the lengths, when they were listed."""

    @property
    def is_stale(self) -> bool:
        return self.lengths is not None and _torch.version(self.lengths) != self.version


@dataclass(frozen=True)
class _Piece:
    whole: Tensor
    dim: int
    cut: _Cut
    index: int
    is_copy: bool = False
    """Whether it may have memory of its own, which a slice of the whole would not."""


class Pieces:
    def __init__(self, hints: TraceHints, call: Callable[..., Any]) -> None:
        """`call(function, args, kwargs)` traces an operator. Chunks are many pieces of a fixed size."""
        self._hints, self._call, self._takes_chunks = hints, call, not hints.bans_chunks
        self._chunks: dict[str, _Cut] = {}
        self._cuts: dict[int, tuple[list[int], _Cut]] = {}
        self._pieces: dict[int, tuple[Tensor, _Piece, Hashable]] = {}
        """By id, each stand-in with its piece, and the `_circumstances` in which it was made."""
        self._wholes: dict[Hashable, Tensor] = {}
        self._read: list[Any] = []
        """Kept alive, as keys have their ids."""

    def note(self, lengths: Tensor, listed: Any) -> None:
        """What `lengths.tolist()` gave."""
        if lengths.ndim == 1 and not lengths.is_floating_point() and not self._hints.bans_pieces:
            known = (cut for _, cut in self._cuts.values() if cut.lengths is lengths and _same(cut.sizes, listed))
            self._cuts[id(listed)] = listed, next(known, _Cut(lengths, tuple(listed), _torch.version(lengths)))

    def real(self, x: Tensor) -> Tensor:
        if id(x) not in self._pieces:
            return x
        piece = self._pieces[id(x)][1]
        if piece.cut.lengths is None:  # it may be a true loop, which `LoopFinder` must see
            self._hints.bans_chunks = True
            raise Retrace
        if piece.is_copy or self._piece(x) is None:
            self._hints.bans_pieces = True
            raise Retrace
        return piece.whole.narrow(piece.dim, sum(piece.cut.sizes[: piece.index]), piece.cut.sizes[piece.index])

    def see(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The call's result, or NotImplemented if it must be traced."""
        if kwargs.get("out") is not None:
            return NotImplemented
        if self._takes_chunks and func in _SPLITS and len(args) > 1 and isinstance(args[1], int):
            return self._chunked(args[0], args[1], args[2] if len(args) > 2 else kwargs.get("dim", 0))
        if not (self._cuts or self._chunks) or not args:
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
            return self._stand_in(replace(piece, whole=self._once(piece, func, piece.whole.contiguous), is_copy=True))
        if func in _RESHAPES and not kwargs and _keeps_shape(args[0], args[1:]):
            return args[0]
        if func in (Tensor.transpose, torch.transpose) and len(args) == 3:
            first, second = (dim % piece.whole.ndim for dim in args[1:])
            whole = self._once(piece, (first, second), lambda: piece.whole.transpose(first, second))
            return self._stand_in(
                replace(piece, whole=whole, dim={first: second, second: first}.get(piece.dim, piece.dim))
            )
        if piece.cut.lengths is None:
            return self._by_rows(piece, func, args, kwargs)
        if func is F.scaled_dot_product_attention and len(args) == 3 and kwargs.get("attn_mask") is None:
            return self._attend(list(map(self._piece, args)), kwargs)
        return NotImplemented

    def _piece(self, x: Any) -> _Piece | None:
        """None also if its whole can no longer stand in for it."""
        _, piece, circumstances = self._pieces.get(id(x), (None, None, None))
        return piece if piece and circumstances == _circumstances(piece.whole) else None

    def _stand_in(self, piece: _Piece) -> Tensor:
        shape = [piece.cut.sizes[piece.index] if d == piece.dim else n for d, n in enumerate(piece.whole.shape)]
        x = _torch.stand_in(piece.whole, shape)
        self._pieces[id(x)] = x, piece, _circumstances(piece.whole)
        return x

    def _once(self, piece: _Piece, what: Hashable, work: Callable[[], Tensor]) -> Tensor:
        key = (id(piece.whole), _torch.version(piece.whole), piece.cut, torch.is_grad_enabled(), what)
        if key not in self._wholes:
            self._wholes[key] = work()
        return self._wholes[key]

    def _split(self, x: Tensor, listed: list[int], dim: int) -> Any:
        cut = self._cuts[id(listed)][1]
        if cut.lengths is None or cut.is_stale or not _same(cut.sizes, listed):
            return NotImplemented
        torch._assert_async(cut.lengths.sum() == x.size(dim), "split: the sizes do not add up to the tensor's")
        return tuple(self._stand_in(_Piece(x, dim % x.ndim, cut, index)) for index in range(len(listed)))

    def _chunked(self, x: Tensor, size: int, dim: int) -> Any:
        is_whole = isinstance(x, _torch.FakeTensor) and id(x) not in self._pieces
        if not is_whole or not 0 < MAX_TURNS * size < hint(x.size(dim)):
            return NotImplemented
        count = int((x.size(dim) - 1) // size)
        sizes = (*[size] * count, x.size(dim) - size * count)
        cut = self._chunks.setdefault(repr(sizes), _Cut(None, sizes))
        return tuple(self._stand_in(_Piece(x, dim % x.ndim, cut, index)) for index in range(len(sizes)))

    def _by_rows(self, piece: _Piece, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """An operator that keeps the cut dim's indices apart runs once, on the whole."""
        name, ndim = getattr(func, "__name__", ""), piece.whole.ndim
        given, dim = (*args[1:], *kwargs.values()), piece.dim
        if name in ("sum", "mean", "unsqueeze") and len(given) == 1 and type(given[0]) is int:
            is_added = name == "unsqueeze"
            if (other := given[0] % (ndim + is_added)) == dim and not is_added:
                return NotImplemented
            dim += (1 if is_added else -1) * (other <= dim)
        elif func in _ELEMENTWISE and all(self._lines_up(x, piece) for x in given):
            dim += max(x.ndim for x in (piece.whole, *given) if isinstance(x, Tensor)) - ndim
        else:
            return NotImplemented
        wholes = map_tensors((list(args), kwargs), lambda x: p.whole if (p := self._piece(x)) else x)
        key = (func, repr(map_tensors(wholes, lambda x: (id(x), _torch.version(x)))), torch.is_autocast_enabled("cpu"))  # type: ignore[arg-type, return-value]
        self._read.append(wholes)
        return self._stand_in(replace(piece, whole=self._once(piece, key, lambda: self._call(func, *wholes)), dim=dim))

    def _lines_up(self, x: Any, piece: _Piece) -> bool:
        """Whether it is the same piece of another tensor, or the same for all pieces."""
        back = piece.dim - piece.whole.ndim
        if id(x) in self._pieces:
            other = self._piece(x)
            return other is not None and (other.cut, other.index, other.dim - x.ndim) == (piece.cut, piece.index, back)
        return not isinstance(x, Tensor) or x.ndim < -back or surely(x.size(back) == 1)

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
        if (first := pieces[0]).cut.is_stale:
            return NotImplemented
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
        return self._stand_in(replace(first, whole=self._once(first, what, attend), is_copy=False))


def _circumstances(whole: Tensor) -> Hashable:
    """They change if it is written to or detached, and with the grad mode, as inside an `autograd.Function`."""
    return _torch.version(whole), whole.requires_grad, torch.is_grad_enabled()


def _same(sizes: Sequence[int], listed: Sequence[int]) -> bool:
    return len(sizes) == len(listed) and all(a is b or str(a) == str(b) for a, b in zip(sizes, listed, strict=True))


def _keeps_shape(x: Tensor, sizes: Sequence[Any]) -> bool:
    sizes = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes
    if len(sizes) != x.ndim or not all(isinstance(size, int | torch.SymInt) for size in sizes):
        return False
    return is_same(
        [own if type(size) is int and size == -1 else size for size, own in zip(sizes, x.shape, strict=True)], x.shape
    )
