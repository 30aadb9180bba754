"""`from_pretrained` without the reading. transformers does all else as usual, on tensors that stay in their files."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping

from autopar.errors import UsageError
from autopar.integrations import bitsandbytes
from autopar.runtime.parameters import scaled_files
from autopar.runtime.parameters.readers import Reader
from autopar.runtime.parameters.unread import Unread
from autopar.runtime.parameters.weights import Weights

log = logging.getLogger("autopar")


def from_pretrained(kind: Any, source: str | os.PathLike[str], *args: Any, **arguments: Any) -> Any:
    """`kind.from_pretrained(source, ...)`, with the weights left in their files until each rank reads its shards.

    The model is on the device that `device_map` names. Otherwise it is on the rank's GPU, if there is one.
    """
    if not callable(getattr(kind, "from_pretrained", None)):
        raise UsageError(f"from_pretrained() first takes a class, such as AutoModelForCausalLM, not {kind!r}")
    with reading_nothing():
        return kind.from_pretrained(source, *args, **arguments)


@contextlib.contextmanager
def reading_nothing() -> Iterator[list[nn.Module]]:
    """Meanwhile every model of transformers is loaded so. Gives the list of those that have been."""
    original, models = vars(PreTrainedModel)["from_pretrained"].__func__, []

    @functools.wraps(original)
    def instead(kind: type, /, *args: Any, device_map: Any = None, **arguments: Any) -> Any:
        device = _device_in(device_map)
        loader = _Loader(PreTrainedModel._load_pretrained_model, arguments.get("key_mapping"))
        with mock.patch.object(PreTrainedModel, "_load_pretrained_model", staticmethod(loader)):
            result = original(kind, *args, device_map={"": device}, **arguments)
        if model := loader.unread:
            bitsandbytes.forget_quantizer(model)
            models.append(model.to(device))
        return result

    with mock.patch.object(PreTrainedModel, "from_pretrained", classmethod(instead)):
        yield models


class _Loader:
    """Stands in for the step at which transformers fills a model from its files. A second call is for an adapter."""

    def __init__(self, original: Callable[..., Any], key_mapping: dict[str, str] | None) -> None:
        self._original, self._key_mapping = original, key_mapping
        self.unread: Any = None
        """The model, if its weights were left in their files."""

    def __call__(self, model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **more: Any) -> Any:
        is_from_files = self.unread is None and state_dict is None and checkpoint_files and load_config.weights_only
        quantizer = load_config.hf_quantizer
        readers = _dense(Weights(model.name_or_path, checkpoint_files), quantizer) if is_from_files else None
        if readers is None:
            return self._original(model, state_dict, checkpoint_files, load_config, **more)
        layers = bitsandbytes.layers_in(model) if quantizer else []
        finishing = [bitsandbytes.ready_for_dense(x, load_config.dtype, quantizer.pre_quantized) for x in layers]
        load_config = replace(load_config, hf_quantizer=None, device_map=None)
        if quantizer:
            load_config = replace(load_config, weight_mapping=get_model_conversion_mapping(model, self._key_mapping))
        tensors = {key: Unread.of(reader) for key, reader in readers.items()}
        found = self._original(model, tensors, checkpoint_files, load_config, **more)
        for x in model.state_dict(keep_vars=True).values():
            if isinstance(x, Unread):
                x.data = x.data.clone()  # several may be views of one stored tensor
        for finish in finishing:
            finish()
        self.unread = model
        return found


def _dense(weights: Weights, quantizer: Any) -> dict[str, Reader] | None:
    """The tensors for a model without its quantizer. None if only that can read them."""
    if quantizer is None:
        return weights.stored
    config = quantizer.quantization_config
    if getattr(config, "load_in_4bit", False):
        return bitsandbytes.expanded(weights.stored)
    if getattr(config, "dequantize", False) and (found := scaled_files.without_codes(weights.stored)):
        return found
    log.warning("autopar: every rank reads all of %s, because of its %s", weights.source, type(config).__name__)
    return None


def _device_in(device_map: Any) -> torch.device:
    """The one device that it names. Where it names several or none, the plan will place the weights."""
    named = set(device_map.values()) if isinstance(device_map, Mapping) else {device_map}
    device = named.pop() if len(named) == 1 else None
    if device in (None, "auto", "balanced", "balanced_low_0", "sequential", "disk"):
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.empty(0, device=device).device
