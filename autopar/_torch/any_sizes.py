"""A function as Inductor's kernels for any sizes."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.sym_node import DynamicInt
from torch.utils._python_dispatch import _disable_current_modes

from autopar._torch.kernels import inductor

MAX_KEPT = 16

Direct = Callable[[Sequence[Tensor]], list[Tensor]]


class AnySizes:
    """A pure function of tensors and then numbers, which returns a list of tensors.

    Dynamo finds the code that serves a call's sizes, which takes the host longer than a GPU takes to run that. So a
    call with the sizes of an earlier one, as in the next layer, goes straight to that one's code.
    """

    def __init__(self, function: Callable[..., Sequence[Tensor]], is_exact: bool = False) -> None:
        self._is_exact = is_exact
        self._compiled = torch.compile(function, fullgraph=True, backend=self._backend)
        self._direct: dict[Hashable, Direct] = {}
        self._seen: list[tuple[Any, Sequence[Any], Sequence[Any]]] = []
        """During a call: the code that Dynamo has run, its arguments and its results."""

    def __call__(
        self, tensors: Sequence[Tensor], varying: Sequence[list[int]], numbers: Sequence[Any] = (), vary: bool = False
    ) -> Sequence[Tensor]:
        """The `varying` dims of each tensor are symbols, as are the integers if they `vary`, and all that changes."""
        key = *[(x.shape, x.stride(), x.storage_offset(), x.dtype, x.device) for x in tensors], repr(numbers)
        if direct := self._direct.get(key):
            return direct(tensors)
        given = [x.detach() for x in tensors]
        for x, dims in zip(given, varying, strict=True):
            if dims:
                torch._dynamo.maybe_mark_dynamic(x, dims)
        limits = torch._dynamo.config.patch(recompile_limit=2**20, accumulated_recompile_limit=2**20)
        try:
            with limits, _disable_current_modes():
                results = self._compiled(*given, *(DynamicInt(n) if vary and type(n) is int else n for n in numbers))
            if len(self._direct) >= MAX_KEPT:
                del self._direct[next(iter(self._direct))]
            if len(self._seen) == 1 and (direct := _directly(*self._seen[0], given, results)):
                self._direct[key] = direct
        finally:
            self._seen.clear()
        return results

    def _backend(self, module: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        code = inductor(module, inputs, self._is_exact)

        def seen(*args: Any) -> Any:
            self._seen.append((code, args, made := code(*args)))
            return made

        return seen


def _directly(
    code: Any, args: Sequence[Any], made: Sequence[Any], given: Sequence[Tensor], results: Sequence[Tensor]
) -> Direct | None:
    """The same call of `code` on other tensors. None unless Dynamo has only passed tensors on, and added sizes."""
    sources, places = ({id(x): index for index, x in enumerate(items)} for items in (given, made))
    if not all(id(x) in sources for x in args if isinstance(x, Tensor)) or not all(id(x) in places for x in results):
        return None
    arguments = [(sources[id(x)], None) if isinstance(x, Tensor) else (-1, x) for x in args]
    order = [places[id(x)] for x in results]

    def direct(tensors: Sequence[Tensor]) -> list[Tensor]:
        outputs = code(*[size if index < 0 else tensors[index] for index, size in arguments])
        return [outputs[index] for index in order]

    return direct
