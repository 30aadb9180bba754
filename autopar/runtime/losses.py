"""A model's loss that is divided by a count which the script passes, as transformers' `num_items_in_batch` is.

Under DDP that is one rank's share, which scripts and trainers multiply by the number of ranks. A compiled model's loss
is the sum of all shares, so the adapters return their mean.
"""

from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

from torch import Tensor, nn

from autopar.runtime.runner import Runner


def as_share(runner: Runner, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], outputs: Any) -> Any:
    """The `outputs` of this call of a module, with the loss that one rank would have under DDP, on average."""
    inputs = {**dict(zip(runner.entry(module).names, args, strict=False)), **kwargs}
    if runner.is_bypassed or inputs.get("num_items_in_batch") is None or "labels" not in inputs:
        return outputs
    return outputs if (loss := loss_in(outputs)) is None else with_loss(outputs, loss / runner.world.size)


def loss_in(outputs: Any) -> Any:
    """None if a model's outputs have none."""
    if isinstance(outputs, MutableMapping):
        return outputs.get("loss")
    first = outputs[0] if isinstance(outputs, tuple) else outputs
    return first if isinstance(first, Tensor) and not first.ndim else None


def with_loss(outputs: Any, loss: Tensor) -> Any:
    if isinstance(outputs, MutableMapping):
        outputs["loss"] = loss
        return outputs
    return (loss, *outputs[1:]) if isinstance(outputs, tuple) else loss
