"""Short programs of torch's operators as JSON data, so that an operator can take one as an argument.

A program has a number of `inputs`, then `steps`, each an operator's name with its arguments, and `results`. An argument
`{"value": i}` is the i-th of the inputs and the steps' results.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

Program = dict[str, Any]


def step(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], refer: Callable[[Any], Any]) -> list[Any]:
    """A call of an aten operator, or of `getitem`. `refer` encodes a tensor, and returns other items as they are."""

    def encoded(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return list(map(encoded, item))
        if isinstance(item, torch.dtype):
            return {"dtype": str(item).removeprefix("torch.")}
        return {"device": None} if isinstance(item, torch.device) else refer(item)

    named = {key: encoded(x) for key, x in kwargs.items() if key not in ("layout", "pin_memory", "memory_format")}
    return ["getitem" if op is operator.getitem else str(op).removeprefix("aten."), encoded(args), named]


def function_of(program: Program) -> Callable[..., Sequence[Tensor]]:
    """The program as a function. New tensors go to its first input's device."""
    graph = fx.Graph()
    values = [graph.placeholder(f"x{index}") for index in range(program["inputs"])]

    def decoded(item: Any) -> Any:
        match item:
            case [*items]:
                return list(map(decoded, items))
            case {"value": index}:
                return values[index]
            case {"dtype": name}:
                return getattr(torch, name)
            case {"device": _}:
                return graph.call_function(getattr, (values[0], "device"))
        return item

    for name, args, kwargs in program["steps"]:
        op: Any = operator.getitem if name == "getitem" else functools.reduce(getattr, name.split("."), torch.ops.aten)
        values.append(graph.call_function(op, tuple(decoded(args)), {key: decoded(x) for key, x in kwargs.items()}))
    graph.output(decoded(program["results"]))
    return fx.GraphModule({}, graph).forward
