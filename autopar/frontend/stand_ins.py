"""The fakes of the model's own tensors, for where it finds the real ones all the same: in a tuple or a closure.

An operator that got the real tensor would make it a constant of the graph, which the script could not replace.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from autopar import _torch
from autopar._torch.operands import replace_real_operands
from autopar.frontend.hints import Escape
from autopar.frontend.python_state.state import State
from autopar.frontend.successors import latest


class StandIns:
    def __init__(self, state: State, inputs: Sequence[Tensor]) -> None:
        """From inside a trace, whose first `inputs` stand for the state's tensors. Its operators then get those."""
        self._fakes = {key: inputs[place] for key, place in state.places.items()}
        with _torch.without_function_modes():
            pairs = zip(state.tensors, state.names, strict=True)
            self._names = {_torch.storage_id(x): name for x, name in pairs if _has_memory(x)}
        replace_real_operands(self._operand)

    def of(self, x: Tensor) -> Tensor:
        """The tensor itself, unless it is one of the model's real ones."""
        return self._fakes.get(id(latest(x)), x)

    def _operand(self, x: Tensor) -> Tensor:
        """Not all come through a torch function: autograd saves them, and TorchScript and `Variable` are in C++."""
        with _torch.without_function_modes():
            if (found := self.of(x)) is x and _has_memory(x) and (name := self._names.get(_torch.storage_id(x))):
                raise Escape(f"it uses the memory of {name} through a tensor that no trace can follow")
        return found


def _has_memory(x: Tensor) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided
