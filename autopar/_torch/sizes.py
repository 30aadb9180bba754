"""Symbolic sizes."""

import warnings
from collections.abc import Container
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv


class _Shapes(ShapeEnv):
    """Of two symbols that turn out to be related, the older stays, as a program learns its value first."""

    def _set_replacement(self, a: Any, tgt: Any, msg: str) -> None:
        order = list(self.autopar_environment.symbols)  # type: ignore[attr-defined]
        if (newest := max((a, *tgt.free_symbols), key=order.index)) != a:
            rest = (a - tgt).subs(newest, 0)
            if (slope := (a - tgt - rest) / newest) not in (1, -1):
                return
            a, tgt = newest, -rest * slope
        super()._set_replacement(a, tgt, msg)


class SizeEnvironment:
    """A `ShapeEnv`, which each symbolic size and fake mode made from it leads back to."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.shapes = _Shapes(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False)
        self.shapes.autopar_environment = self  # type: ignore[attr-defined]
        self.symbols: dict[Any, torch.SymInt | torch.SymFloat] = {}
        """By expression. Also each float that a trace has made of them, which a later one could not make again."""
        warnings.filterwarnings("ignore", r"Raw (Sym|_)\w+ value")  # see `trace`

    def new(self, hint: float, is_size: bool) -> Any:
        from torch._dynamo.source import ConstantSource

        create: Any = self.shapes.create_symbol if is_size else self.shapes.create_unspecified_symbol
        symbol = create(hint, ConstantSource(f"length{len(self.symbols)}"), DimDynamic.DYNAMIC)
        self.symbols[symbol] = self.size(symbol, hint)
        return symbol

    def size(self, expression: Any, hint: Any) -> Any:
        if isinstance(hint, float):
            number: Any = self.shapes.create_symfloatnode(expression, hint=hint)
            return self.symbols.setdefault(expression, number)
        return self.shapes.create_symintnode(expression, hint=hint)

    def solve(self, symbols: Container[Any]) -> None:
        """Do without each of these that a guard gives in terms of older ones. Torch does so for simple guards."""
        for guard in (guard for guard in self.guards if guard.is_Equality):
            difference = self.shapes.replace(guard.lhs - guard.rhs)
            newest: Any = max(difference.free_symbols, key=list(self.symbols).index, default=None)
            slope = difference.coeff(newest) if newest in symbols and newest.is_integer else 0
            if slope in (1, -1) and newest not in (rest := difference - slope * newest).free_symbols:
                self.shapes._set_replacement(newest, -rest * slope, "")

    @property
    def guards(self) -> list[Any]:
        """All but that each symbol is at least 2."""
        ranges = [(symbol, limits) for symbol, limits in self.shapes.var_to_range.items() if symbol.is_positive]
        lower = [symbol >= limits.lower for symbol, limits in ranges if limits.lower > 2]
        upper = [symbol <= limits.upper for symbol, limits in ranges if limits.upper < 2**62]
        return [*(guard.expr for guard in self.shapes.guards), *lower, *upper]


def environment_of(shapes: ShapeEnv | None) -> Any:
    return getattr(shapes, "autopar_environment", None)
