"""Running a node on one device's parts of its tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from autopar.analysis.rules import Part, Piece, find_rule
from autopar.analysis.strategies import read_through
from autopar.codegen.collectives import converted
from autopar.codegen.transport import Place
from autopar.errors import UsageError
from autopar.ir.graph import Call, TensorType, Use
from autopar.ir.layout import Layout


def read(x: Tensor, use: Use, layout: Layout, place: Place) -> Tensor:
    """Replay the views of `use` on `x`, which is laid out as they need it, to arrive at `layout`."""
    layouts = read_through(use.views, layout, place.mesh).layouts
    for view, before, after in zip(use.views, layouts, layouts[1:], strict=False):
        (x,) = run(view, [x], [before], [after], place)
    return converted(x, use.type.shape, layouts[-1], layout, place)


def run(
    call: Call, operands: Sequence[Tensor], given: Sequence[Layout], wanted: Sequence[Layout], place: Place
) -> list[Tensor]:
    rule = find_rule(call)
    parts = _parts(call.operands, given, place), _parts(call.results, wanted, place)
    piece = Piece(*parts, place.groups, place.hardware)
    if rule is None or call.op.namespace not in ("aten", "autopar"):
        # Nothing is known of the strides that the operator can take, or of whether its result is a view.
        operands = [x.clone(memory_format=torch.contiguous_format) for x in operands]
    args, kwargs = call.bind(operands)
    value = rule.local(piece, *args, **kwargs) if rule and rule.local else call.op(*args, **kwargs)
    results = [(value if isinstance(value, list | tuple) else [value])[position] for position in call.returned]
    for result, part in zip(results, piece.results, strict=True):
        if result.shape != part.shape:
            raise UsageError(
                f"the rule for {call.op} is wrong: it promises a device a result of shape {list(part.shape)}, but the"
                f" operator gives {list(result.shape)}"
            )
    return [x if x.dtype == type.dtype else x.to(type.dtype) for x, type in zip(results, call.results, strict=True)]


def _parts(types: Sequence[TensorType], layouts: Sequence[Layout], place: Place) -> tuple[Part, ...]:
    pairs = zip(types, layouts, strict=True)
    return tuple(Part(type.shape, layout, place.mesh, place.coordinate, place.window) for type, layout in pairs)
