"""The initialization of PEFT's adapters, which their layers run in `__init__` and under names of their own."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from torch import nn


def adapters_in(layer: nn.Module) -> list[nn.Module]:
    """The children that hold adapters' weights. The base model's initialization is not for them."""
    return [child for name, child in layer.named_children() if name in getattr(type(layer), "adapter_layer_names", ())]


def adapter_initializers(layer: Any, configs: Mapping[str, Any]) -> Iterator[tuple[nn.Module, Callable[[], None]]]:
    """Each with a module whose weights it fills. There are none for adapters that start from the base's weights."""
    for name, config in configs.items() if hasattr(type(layer), "reset_lora_parameters") else ():
        how = getattr(config, "init_lora_weights", None)
        if how not in (True, False, "gaussian") or name in getattr(layer, "lora_variant", ()):
            continue
        if name in layer.lora_A:
            yield from ((linear, linear.reset_parameters) for linear in (layer.lora_A[name], layer.lora_B[name]))
            yield layer.lora_B[name], partial(layer.reset_lora_parameters, name, how)
        elif name in layer.lora_embedding_A:
            yield layer.lora_embedding_A, partial(layer.reset_lora_parameters, name, how)
