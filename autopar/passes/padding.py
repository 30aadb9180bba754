"""Proving that a token's graph gives the same logits with a cache that has spare slots as with one that has none.

The graph is traced with the number of slots as a symbol. The plain model's tensors are then this graph's with the spare
slots cut off, if no operator takes their number for a value or a position, and every sum over the slots adds zero for
them. For the second part, the proof follows what the spare slots hold:

    mask: 0  ->  bias: the least float  ->  scores: hugely negative  ->  softmax: 0  ->  weights @ values

`window[:, keys - 1 : keys]` fails the first part, and a mean over the keys the second. So does
`values / values.amax(-1)`: it may be NaN in a spare slot, and no weight makes that zero.

The slots' dim needs no propagation, as its size is the symbol. The proof reads the captured FX graph.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

from autopar import _torch, ops
from autopar.analysis.rules import operator_of
from autopar.analysis.rules.pointwise import pointwise
from autopar.frontend.origin import origin
from autopar.ir.graph import leaves
from autopar.ir.sizes import is_symbolic

HIDDEN = -1e4
"""A bias of at most this leaves a slot no weight in a softmax."""
_INDEX, _POSITIVE, _NAN = "index", "positive", "nan"
"""In place of a number: each spare slot holds its own index, some number above zero, or perhaps no finite one."""

_FILLS: dict[str, Any] = dict.fromkeys(("zeros", "new_zeros", "zeros_like"), 0)
_FILLS |= dict.fromkeys(("ones", "new_ones", "ones_like"), 1)
_FILLS |= dict.fromkeys(("empty", "new_empty", "empty_like"))
_FILLS_BY = {"full": "fill_value", "new_full": "fill_value", "full_like": "fill_value", "scalar_tensor": "s"}
_RESHAPES = frozenset("view reshape _unsafe_view unsqueeze squeeze".split())
_MOVES = frozenset("expand permute transpose t alias detach clone lift_fresh_copy contiguous".split())
_PRODUCTS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2)}
"""The positions of the two factors."""
_FINITE = frozenset(
    """_to_copy copy add sub rsub mul neg abs sign round floor ceil trunc clamp clamp_min clamp_max minimum maximum
    where masked_fill sin cos tanh sigmoid relu gelu silu softplus""".split()
)
"""The pointwise operators that are defined for any numbers."""
_BY_ROW = frozenset("native_layer_norm rms_norm rotary gated embedding".split())
_SOFTMAXES = frozenset("_softmax _safe_softmax".split())
_PICKS = frozenset("select split split_with_sizes unbind index_select".split())
_NEUTRAL: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("sum", "any"), lambda x: x == 0),
    **dict.fromkeys(("max", "amax", "logsumexp"), lambda x: x <= HIDDEN),
    "all": bool,
}
"""For a reduction, whether a value leaves it as it is."""


class _Unproved(Exception):
    """A result may depend on how many slots are spare."""


class _Known(NamedTuple):
    """What the proof knows of one tensor."""

    value: Any = None
    """What the spare slots hold, or all elements of a tensor that has no slots. None if that is not known."""
    inner: int = 1
    """Where a reshape has merged the slots with other dims: how many elements of that dim one slot covers."""
    is_mask: bool = False


def reader_of_padding(
    module: fx.GraphModule, slots: Any, masks: Sequence[int], knows_places: Callable[[str], bool]
) -> str | None:
    """The first operator whose result may depend on how many slots are spare, or None if there is none.

    `slots` is the symbolic size. The inputs at the places in `masks` are zero in the spare slots, and one in the
    token's own. Only a source line that `knows_places` may number the slots, or go by their order.
    """
    proof = _Proof(module, slots.node.expr, knows_places)
    inputs = module.graph.find_nodes(op="placeholder")
    proof.known.update((inputs[place], _Known(0, is_mask=True)) for place in masks)
    for node in _live(module.graph):
        try:
            proof.see(node)
        except _Unproved:
            name = getattr(node.target, "__name__", node.op).partition(".")[0]
            line = origin(node).line if "origin" in node.meta else ""
            return f"{name} ({line})" if line else name
    return None


def reads_place(module: fx.GraphModule, place: int, knows_places: Callable[[str], bool]) -> bool:
    """Whether a result depends on the input at `place`, the token's slot, other than by a line that `knows_places`."""
    reached = {module.graph.find_nodes(op="placeholder")[place]}
    for node in module.graph.nodes:
        if not reached.isdisjoint(node.all_input_nodes) and not (
            "origin" in node.meta and knows_places(origin(node).line)
        ):
            reached.add(node)
    return any(node.op == "output" for node in reached)


def _live(graph: fx.Graph) -> list[fx.Node]:
    live: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node.is_impure() or not live.isdisjoint(node.users):
            live.add(node)
    return [node for node in graph.nodes if node in live]


class _Proof:
    def __init__(self, module: fx.GraphModule, slots: sympy.Symbol, knows_places: Callable[[str], bool]) -> None:
        self._module, self._slots, self._knows_places = module, slots, knows_places
        self.known: dict[fx.Node, _Known] = {}

    def see(self, node: fx.Node) -> None:
        """Raises `_Unproved`, unless the node commutes with cutting off the spare slots."""
        if node.op == "output":
            _require(not any(map(self._depends, node.all_input_nodes)))
        elif node.op == "get_attr":
            constant = getattr(self._module, str(node.target))
            self.known[node] = _Known(constant.item() if type(constant) is Tensor and constant.numel() == 1 else None)
        elif node.target is operator.getitem:
            self.known[node] = self.known.get(node.all_input_nodes[0], _Known())
        elif isinstance(node.target, _torch.OpOverload) and not is_symbolic(node.meta.get("val")):
            self.known[node] = self._result(node, _torch.named_arguments(node.target, node.args, node.kwargs))
            self._dim(node)

    def _result(self, node: fx.Node, named: dict[str, Any]) -> _Known:
        op: Any = node.target
        first: Any = next(iter(node.args), None)
        name = op.overloadpacket.__name__
        slotted = [x for x in node.all_input_nodes if self._dim(x) is not None]
        numbers = {key for key, item in named.items() if self._has_count(item)}
        if op.namespace not in ("aten", "autopar"):
            name = ""
        if name in _FILLS or name in _FILLS_BY:
            _require(numbers <= {"size"})
            return _Known(_FILLS[name] if name in _FILLS else self._value(named[_FILLS_BY[name]]))
        if name == "arange" and numbers:
            _require(numbers == {"end"} and named.get("step", 1) == 1 and self._is_exact(node))
            self._require_places(node)
            return _Known(_INDEX if named.get("start", 0) == 0 else None)
        if name in _RESHAPES:
            return _Known(self._value(first), self._inner_after_reshape(first, node))
        if name in _MOVES:
            _require(bool(slotted) or not numbers or self._is_exact(node))
            return self.known.get(first, _Known())
        if name == "slice":
            return self._sliced(node, named, numbers)
        _require(not numbers)
        if name == "_assert_tensor_metadata":
            return _Known()
        if name == "_to_copy" and self.known.get(first, _Known()).is_mask:
            return self.known[first]
        inner, *others = {self.known.get(x, _Known()).inner for x in slotted} or {1}
        _require(not others)
        if name == "copy" or (name and operator_of(op).rule is pointwise):
            value, is_defined = self._pointwise(node, name, named), _is_defined(name, named, slotted)
        elif slotted:
            value, is_defined = self._across(node, name, named, slotted), named.get("eps") != 0
        else:
            return _Known()
        may_be_nan = value is None and slotted and (not is_defined or self._has_nan(slotted))
        return _Known(_NAN if may_be_nan and self._dim(node) is not None and _is_floating(node) else value, inner)

    def _across(self, node: fx.Node, name: str, named: dict[str, Any], slotted: Sequence[fx.Node]) -> Any:
        """The value in the spare slots, for an operator that reads more than one element for each of its own."""
        args: Any = node.args
        dim, ndim = self._dim(slotted[0]), slotted[0].meta["val"].ndim
        assert dim is not None
        if node.target in (ops.attention, ops.general_attention):
            terms = [x for x in slotted if x in (named["mask"], named.get("bias"))]
            _require({*slotted} == {named["k"], named["v"], *terms} and not named["causal"])
            _require(self._dim(named["k"]) == self._dim(named["v"]) == 2 and all(self._dim(x) == 3 for x in terms))
            _require(any(self._hides(x, named) for x in terms) and not self._has_nan(slotted))
        elif name in _PRODUCTS:
            factors = [args[place] for place in _PRODUCTS[name]]
            adds_zero = 0 in map(self._value, factors) and not self._has_nan(factors)
            _require(self._dim(factors[0]) != factors[0].meta["val"].ndim - 1 or adds_zero)
        elif name in _BY_ROW:
            _require(
                name == "embedding" and args[0] not in slotted or dim < ndim - len(named.get("normalized_shape", "1"))
            )
        elif name == "index":
            index = args[1][dim] if args[0] in slotted and dim < len(args[1]) else None
            _require(index is None or self._value(index) == _INDEX)
            return self._value(args[0]) if args[0] in slotted else None
        elif name == "cat":
            is_along = named["dim"] % ndim == dim
            _require(not is_along or (list(slotted) == args[0][:1] and slotted[0] not in args[0][1:]))
            first, *others = set(map(self._value, slotted))
            return None if others else first
        elif name in _SOFTMAXES and named["dim"] % ndim == dim:
            _require(_is_hidden(self._value(args[0])))
            return 0
        elif name == "cumsum":
            if dim in _dims(named, ndim):
                self._require_places(node)
                return _POSITIVE if self.known.get(args[0], _Known()).is_mask else None
        elif name == "repeat":
            _require(named["repeats"][dim - ndim] == 1)
        elif name == "constant_pad_nd":
            _require(not any(named["pad"][2 * (ndim - 1 - dim) :][:2]))
        elif name in ("slice_scatter", "select_scatter"):
            _require(dim not in _dims(named, ndim))
        elif dim in _dims(named, ndim):
            _require(name in _NEUTRAL and _is_number(value := self._value(args[0])) and _NEUTRAL[name](value))
        else:
            _require(name in (*_SOFTMAXES, *_PICKS, *_NEUTRAL, "mean") and [args[0]] == slotted)
            return self._value(args[0]) if name in _PICKS else None
        return None

    def _hides(self, term: fx.Node, attention: dict[str, Any]) -> bool:
        """Whether this mask or bias leaves the spare slots no weight."""
        is_fill_hidden = _is_hidden(attention.get("fill", -math.inf))
        if term.meta["val"].dtype == torch.bool:
            return self._value(term) == 0 and is_fill_hidden
        return _is_hidden(self._value(term)) and (is_fill_hidden or attention["replaces"] != "all")

    def _sliced(self, node: fx.Node, named: dict[str, Any], numbers: set[str]) -> _Known:
        x, start = named["self"], named["start"] or 0
        dim = named["dim"] % x.meta["val"].ndim
        if dim == self._dim(x):
            is_whole = (_size(x, dim) - _size(node, dim)).is_zero
            _require(start == 0 and named["step"] == 1 and (is_whole or self._is_exact(node)))
        elif numbers:
            _require(numbers == {"end"} and isinstance(start, int) and start >= 0 and self._is_exact(node))
            self._require_places(node)
        return self.known.get(x, _Known())

    def _pointwise(self, node: fx.Node, name: str, named: dict[str, Any]) -> Any:
        values = {key: self._value(item) for key, item in named.items()}
        first, other = values.get("self"), values.get("other")
        if name == "where" and values["condition"] in (0, 1):
            return first if values["condition"] else other
        if name == "masked_fill" and values["mask"] in (0, 1):
            return values["value"] if values["mask"] else first
        if name == "copy":
            return values["src"] if values["src"] == 0 else None
        if name in ("mul", "bitwise_and", "logical_and") and 0 in (first, other) and _NAN not in (first, other):
            return 0
        if name in ("bitwise_or", "logical_or") and node.meta["val"].dtype == torch.bool and 1 in (first, other):
            return True
        if name in ("add", "sub") and values["alpha"] == 1:
            if _is_hidden(first) and other is None or first == _INDEX and other == 0:
                return first
            if name == "add" and first is None and _is_hidden(other):
                return other
        if name == "eq" and first == _POSITIVE and other == 0:
            return False
        if name == "_to_copy" and first == _INDEX:
            return first if node.meta["val"].dtype == torch.int64 else None
        if not all(_is_number(self._value(x)) for x in node.all_input_nodes) or not isinstance(
            node.meta["val"], Tensor
        ):
            return None
        with _torch.without_dispatch_modes():
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._scalar)
            number = node.target(*args, **kwargs).item()  # type: ignore[operator]
        return _NAN if isinstance(number, float) and not number < math.inf else number

    def _has_nan(self, nodes: Sequence[fx.Node]) -> bool:
        return _NAN in map(self._value, nodes)

    def _require_places(self, node: fx.Node) -> None:
        _require(self._knows_places(origin(node).line))

    def _scalar(self, node: fx.Node) -> Tensor:
        return torch.tensor(self._value(node), device="cpu", dtype=torch.float64).to(node.meta["val"].dtype)

    def _inner_after_reshape(self, x: Any, result: fx.Node) -> int:
        """A reshape must keep the slots apart from the dims before and after them."""
        if (before := self._dim(x)) is None:
            return 1
        after, known = self._dim(result), self.known.get(x, _Known())
        assert after is not None
        inner = sympy.Rational(known.inner * _elements_after(x, before), _elements_after(result, after))
        outer = _size(result, after) / (inner * self._slots)
        is_same = inner == known.inner and _size(x, before) == _size(result, after)
        _require(is_same or (inner.is_Integer and outer.is_Integer))
        return int(inner)

    def _value(self, item: Any) -> Any:
        return self.known.get(item, _Known()).value if isinstance(item, fx.Node) else item

    def _dim(self, node: fx.Node) -> int | None:
        """The dim that has the slots, in a tensor or in the first of several."""
        value = node.meta.get("val")
        value = value[0] if isinstance(value, list | tuple) and value else value
        dims = [d for d, size in enumerate(value.shape) if self._mentions(size)] if isinstance(value, Tensor) else []
        _require(len(dims) < 2)
        return dims[0] if dims else None

    def _is_exact(self, node: fx.Node) -> bool:
        """Whether it has a dim of just the slots."""
        return (dim := self._dim(node)) is not None and _size(node, dim) == self._slots

    def _has_count(self, argument: Any) -> bool:
        return any(self._mentions(x.meta.get("val") if isinstance(x, fx.Node) else x) for x in leaves(argument))

    def _depends(self, node: fx.Node) -> bool:
        return self._dim(node) is not None or self._has_count(node)

    def _mentions(self, number: Any) -> bool:
        is_symbol = isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool)
        return is_symbol and self._slots in number.node.expr.free_symbols


def _require(condition: bool) -> None:
    if not condition:
        raise _Unproved


def _is_defined(name: str, named: dict[str, Any], slotted: Sequence[fx.Node]) -> bool:
    """Whether a pointwise operator stays finite, whatever finite numbers the spare slots hold."""
    if name == "pow":
        return named["exponent"] in (0, 1, 2, 3)
    return named["other"] not in slotted if name == "div" else name in _FINITE


def _is_floating(node: fx.Node) -> bool:
    first = leaves(node.meta["val"])[0]
    return bool(first.is_floating_point() or first.is_complex())


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _is_hidden(value: Any) -> bool:
    return _is_number(value) and value <= HIDDEN


def _dims(named: dict[str, Any], ndim: int) -> set[int]:
    """The dims that an operator works along. All, if it names none."""
    dims = named.get("dim")
    return {dim % ndim for dim in ([dims] if isinstance(dims, int) else dims or range(ndim))}


def _size(node: fx.Node, dim: int) -> sympy.Expr:
    size = node.meta["val"].shape[dim]
    return size.node.expr if is_symbolic(size) else sympy.Integer(size)


def _elements_after(node: fx.Node, dim: int) -> int:
    return int(math.prod(node.meta["val"].shape[dim + 1 :]))
