"""Calls of transformers' models whose rows hold several documents, or whose lengths differ between the ranks.

Documents are told apart by their `position_ids`. transformers makes a mask of those, which attention reads as marks.
"""

import functools
import inspect
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from autopar.errors import UnequalLengths
from autopar.integrations.peft import base_of
from autopar.integrations.transformers.batches import pad_id_of
from autopar.integrations.transformers.padding import can_be_padded, cropped, padded_inputs
from autopar.runtime.runner import Runner

_FOR_KERNELS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
"""The documents' bounds, which a collator adds for kernels such as flash attention's."""


def call_module(runner: Runner, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`runner.call`. If the plan cannot have ranks of different lengths, they are padded, and the outputs cropped."""
    kwargs = _without_unread_bounds(module, kwargs)
    try:
        return runner.call(module, args, kwargs)
    except UnequalLengths as refusal:
        inputs = {**dict(zip(runner.entry(module).names, args, strict=False)), **kwargs}
        if len(inputs) < len(args) + len(kwargs) or not can_be_padded(module, inputs, refusal.shapes):
            raise
        runner.needs_one_length = refusal.reason
        longest = max(shape[1] for shapes in refusal.shapes for shape in shapes if len(shape) > 1)
    model, missing = base_of(module), longest - inputs["input_ids"].size(1)
    outputs = runner.call(module, (), padded_inputs(inputs, missing, pad_id_of(model, None)))
    return cropped(outputs, missing, model)


def _without_unread_bounds(model: nn.Module, kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
    """The arguments, less the documents' bounds if the model ignores those.

    They have no rows to split by, and the longest document's length would cost a trace for each value.
    """
    if not any(name in kwargs for name in _FOR_KERNELS) or not _is_stock(base := base_of(model)):
        return kwargs
    pretrained: list[Any] = [module for module in base.modules() if hasattr(type(module), "base_model_prefix")]
    if any(module.config._attn_implementation not in ("sdpa", "eager", "flex_attention") for module in pretrained):
        return kwargs
    read = set[str]().union(*(_bounds_read_in(type(module).__module__) for module in pretrained))
    return {name: x for name, x in kwargs.items() if name not in _FOR_KERNELS or name in read}


def _is_stock(model: nn.Module) -> bool:
    return type(model).__module__.startswith("transformers.models.")


@functools.cache
def _bounds_read_in(module: str) -> set[str]:
    """Those that a model's file looks up among its arguments, as for a layer of linear attention."""
    try:
        source = inspect.getsource(sys.modules[module])
    except (OSError, TypeError):
        return set(_FOR_KERNELS)
    return {name for name in _FOR_KERNELS if f'"{name}"' in source or not module.startswith("transformers.")}
