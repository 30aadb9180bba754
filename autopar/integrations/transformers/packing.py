"""Calls of transformers' models whose rows hold several documents, or whose lengths differ between the ranks.

Documents are told apart by their `position_ids`. transformers makes a mask of those, which attention reads as marks.
"""

import functools
import inspect
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autopar.errors import UnequalLengths
from autopar.integrations.peft import base_of
from autopar.integrations.transformers.batches import filler_for, pad_id_of, padded_right
from autopar.runtime.runner import Runner

_FOR_KERNELS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
"""The documents' bounds, which a collator adds for kernels such as flash attention's."""
_COUNTING = ("position_ids", "seq_idx")


def call_module(runner: Runner, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """`runner.call`. If the plan cannot have ranks of different lengths, they are padded, and the outputs cropped."""
    kwargs = _without_unread_bounds(module, kwargs)
    try:
        return runner.call(module, args, kwargs)
    except UnequalLengths as refusal:
        model = base_of(module)
        inputs = {**dict(zip(runner.entry(module).names, args, strict=False)), **kwargs}
        if len(inputs) < len(args) + len(kwargs) or not _can_be_padded(model, inputs, refusal.shapes):
            raise
        runner.needs_one_length = refusal.reason
        longest = max(shape[1] for shapes in refusal.shapes for shape in shapes if len(shape) > 1)
    missing = longest - inputs["input_ids"].size(1)
    outputs = runner.call(module, (), _padded(inputs, missing, pad_id_of(model, None)))
    return _cropped(outputs, longest, missing, model)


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


def _is_causal(model: Any) -> bool:
    flags = [module.is_causal for module in model.modules() if "is_causal" in vars(module)]
    return bool(flags) and all(flags) and getattr(model.config, "is_causal", True)


def _can_be_padded(model: Any, inputs: Mapping[str, Any], shapes: Sequence[Sequence[tuple[int, ...]]]) -> bool:
    """Whether more tokens at the rows' ends change nothing for the others. All ranks find the same."""
    if not hasattr(type(model), "base_model_prefix") or model.config.is_encoder_decoder or "input_ids" not in inputs:
        return False
    tables = {name: x for name, x in inputs.items() if isinstance(x, Tensor) and x.ndim > 1}
    are_known = all(
        x.ndim == 2 and (name in _COUNTING or filler_for(name, x, 0) is not None) for name, x in tables.items()
    )
    if not are_known or any(len({shape[1] for shape in own if len(shape) > 1}) > 1 for own in shapes):
        return False

    def is_set(name: str) -> bool:
        found = inputs.get(name, getattr(model.config, name, None))
        return isinstance(found, Tensor) or bool(found)

    if is_set("logits_to_keep") or is_set("output_attentions"):
        return False
    has_pad_id = model.can_generate() or getattr(model.config, "pad_token_id", None) is not None
    # Without a mask, the routers' loss would count the padding.
    is_hidden = "attention_mask" in tables or (_is_causal(model) and not is_set("output_router_logits"))
    return is_hidden and (has_pad_id or not _is_causal(model))


def _padded(inputs: Mapping[str, Any], missing: int, pad_id: int) -> dict[str, Any]:
    """To packed rows, the padding is one more document, whose labels are ignored."""
    padded = dict(inputs)
    for name, x in inputs.items():
        if name == "position_ids" and x is not None:
            padded[name] = torch.cat([x, torch.arange(missing).to(x).expand(len(x), -1)], 1)
        elif name == "seq_idx" and x is not None:
            padded[name] = torch.cat([x, (x[:, -1:] + 1).expand(-1, missing)], 1)
        elif isinstance(x, Tensor) and x.ndim > 1:
            padded[name] = padded_right(x, missing, filler_for(name, x, pad_id) or 0)
    return padded


def _cropped(outputs: Any, length: int, missing: int, model: Any) -> Any:
    """Without the padding's positions. Scores of the next token have one position less than the rows."""
    if isinstance(outputs, Tensor):
        is_pooled = outputs.ndim == 2 and not (model.can_generate() or hasattr(model, "qa_outputs"))
        widths = (getattr(model.config, name, None) for name in ("num_labels", "hidden_size"))
        if outputs.ndim < 2 or outputs.size(1) not in (length, length - 1) or (is_pooled and outputs.size(1) in widths):
            return outputs
        return outputs[:, : outputs.size(1) - missing].contiguous()
    if isinstance(outputs, dict):
        for name, x in list(outputs.items()):
            outputs[name] = _cropped(x, length, missing, model)
    elif isinstance(outputs, tuple | list):
        return type(outputs)(_cropped(x, length, missing, model) for x in outputs)
    elif missing and hasattr(outputs, "crop"):  # a cache
        outputs.crop(-missing)
    return outputs
