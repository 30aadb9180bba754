"""Running one of the script's operators on each rank's part, by the same rules as the model's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autopar.analysis.propagation import layout_after_views, strategy_keeping
from autopar.analysis.rules import find_rule
from autopar.analysis.strategies import read_through
from autopar.codegen.local import read, run
from autopar.distributed.world import World
from autopar.ir.graph import Call, TensorType, Use, Value, map_leaves
from autopar.ir.layout import Layout, by_rows
from autopar.passes.calls import describe_call, with_defaults
from autopar.passes.views import as_views
from autopar.runtime.boundary import to_layout

aten = torch.ops.aten

_LOSS_GRADIENTS = (aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
"""Their decompositions would fill a whole tensor with zeros."""


class Local(NamedTuple):
    part: Tensor
    layout: Layout


class Operation:
    def __init__(self, op: Any, args: Any, kwargs: Any, returns: Sequence[Any]) -> None:
        """`returns` has tensors of the results' types."""
        self.operands: list[Tensor] = []
        self._args, kwargs = map_leaves(with_defaults(op, args, kwargs), self._use)
        self.call, self._uses = describe_call(op, self._args, kwargs, list(returns))
        self._views = as_views(self.call, self._args)

    @property
    def has_rule(self) -> bool:
        return bool(self._views or self.call.op in _LOSS_GRADIENTS or find_rule(self.call))

    def on_parts(self, split: dict[int, Local], world: World) -> list[Local] | None:
        """`split` has the operands that are not whole, by position. None if it takes other ranks' elements."""
        if self._views:
            found = [_viewed(split[0], view, world) for view in self._views] if 0 in split else [None]
            return [each for each in found if each] if all(found) else None
        if self.call.op in _LOSS_GRADIENTS:
            return self._loss_gradient(split, world)
        position, first = next(iter(split.items()))
        strategy = strategy_keeping(self.call, position, first.layout, world.mesh)
        if strategy is None or any(strategy.operands[i] != x.layout for i, x in split.items()):
            return None
        parts = self._parts(split, strategy.operands, world)
        return list(
            map(Local, run(self.call, parts, strategy.operands, strategy.results, world.place), strategy.results)
        )

    def _use(self, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        self.operands.append(item)
        return Use(Value("", TensorType.of(item)))

    def _parts(self, split: dict[int, Local], layouts: Sequence[Layout], world: World) -> list[Tensor]:
        pairs = enumerate(zip(self.operands, layouts, strict=True))
        return [split[i].part if i in split else to_layout(x, layout, world) for i, (x, layout) in pairs]

    def _loss_gradient(self, split: dict[int, Local], world: World) -> list[Local] | None:
        rows, scores = by_rows(world.mesh), self.operands[1]
        if scores.ndim < 2 or any(i > 2 or x.layout != rows for i, x in split.items()):
            return None
        parts = [
            split[i].part if i in split else to_layout(x, rows, world) if i < 3 and x.ndim else x
            for i, x in enumerate(self.operands)
        ]
        return [Local(_called(self.call, parts), rows)]


def _viewed(x: Local, view: Use, world: World) -> Local | None:
    layout = layout_after_views(view.views, x.layout, world.mesh)
    if layout is None or read_through(view.views, layout, world.mesh).root != x.layout:
        return None
    return Local(read(x.part, view, layout, world.place), layout)


def _called(call: Call, operands: Sequence[Tensor]) -> Any:
    args, kwargs = call.bind(operands)
    return call.op(*args, **kwargs)
