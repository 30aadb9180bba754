"""Padding a call's rows behind the script's back, where that is known to change nothing.

A mask is not enough: a convolution, a pooling or a softmax over the positions may read the padding all the same.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autopar import _torch
from autopar.integrations.peft import base_of
from autopar.integrations.transformers.batches import filler_for, padded_right

_LIBRARIES = frozenset(("torch", "transformers", "peft", "bitsandbytes", "torchao", "autopar"))
_HEADS = tuple(
    """Model ForCausalLM ForConditionalGeneration ForMaskedLM ForSequenceClassification ForTokenClassification
    ForQuestionAnswering""".split()
)
_MASKED = frozenset(
    """albert bert bloom camembert data2vec-text deberta deberta-v2 distilbert electra ernie esm eurobert falcon_mamba
    gemma3_text longformer mamba mamba2 megatron-bert modernbert mpnet mpt nomic_bert rembert roberta
    roberta-prelayernorm roformer xglm xlm-roberta xlm-roberta-xl""".split()
)
"""Besides those with causal attention, the model types in which no token reads one that the mask hides."""
_COUNTING = ("position_ids", "seq_idx")


def can_be_padded(module: nn.Module, inputs: Mapping[str, Any], shapes: Sequence[Sequence[tuple[int, ...]]]) -> bool:
    """Whether more tokens at the rows' ends change nothing for the others. All ranks find the same."""
    model: Any = base_of(module)
    if not (type(model).__name__.endswith(_HEADS) and hasattr(type(model), "base_model_prefix") and _is_stock(module)):
        return False
    tables = {name: x for name, x in inputs.items() if isinstance(x, Tensor) and x.ndim > 1}
    are_known = all(
        x.ndim == 2 and (name in _COUNTING or filler_for(name, x, 0) is not None) for name, x in tables.items()
    )
    lengths = [{shape[1] for shape in own if len(shape) > 1} for own in shapes]
    if model.config.is_encoder_decoder or "input_ids" not in tables or not are_known or max(map(len, lengths)) > 1:
        return False

    def is_set(name: str) -> bool:
        found = inputs.get(name, getattr(model.config, name, None))
        return isinstance(found, Tensor) or bool(found)

    if any(map(is_set, ("logits_to_keep", "output_attentions", "start_positions"))):
        return False
    flags = [x.is_causal for x in model.get_decoder().modules() if "is_causal" in vars(x)]
    is_decoder = bool(flags) and all(flags)
    has_pad_id = model.can_generate() or getattr(model.config, "pad_token_id", None) is not None
    if stretches(model, max(map(max, lengths))) or (is_decoder and not has_pad_id):
        return False
    if "attention_mask" in tables:
        return is_decoder or model.config.model_type in _MASKED
    # A model that also takes images may let a prefix see ahead, and a routers' loss would count the padding.
    is_causal = (
        is_decoder and getattr(model.config, "is_causal", True) and not model.config.sub_configs.get("text_config")
    )
    return is_causal and not is_set("output_router_logits")


def _is_stock(module: nn.Module) -> bool:
    """Whether no code of the script's sees the rows, and no adapter adds tokens. Its own hooks get cropped outputs."""
    _, *inner = modules = list(module.modules())
    code = [*map(type, modules), *(hook for x in inner for hook in _torch.module_hooks(x))]
    has_prompt = any(config.is_prompt_learning for config in getattr(module, "peft_config", {}).values())
    return not has_prompt and all(str(getattr(x, "__module__", "")).partition(".")[0] in _LIBRARIES for x in code)


def stretches(model: Any, length: float) -> bool:
    """Whether the rotary frequencies of all rows would follow the longest, at so many positions."""
    for module in (x for x in model.modules() if hasattr(x, "rope_type") and hasattr(x, "config")):
        kinds, config = module.rope_type, module.config
        for layer, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
            if "dynamic" in kind and length > config.max_position_embeddings:
                return True
            if kind == "longrope":
                settings = config.rope_parameters[layer] if layer else config.rope_parameters
                if length > settings.get("original_max_position_embeddings", config.max_position_embeddings):
                    return True
    return False


def padded_inputs(inputs: Mapping[str, Any], missing: int, pad_id: int) -> dict[str, Any]:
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


def cropped(outputs: Any, missing: int, model: Any) -> Any:
    """Without the padding's positions."""
    if isinstance(outputs, Tensor):
        is_pooled = outputs.ndim == 2 and not (model.can_generate() or hasattr(model, "qa_outputs"))
        return outputs if outputs.ndim < 2 or is_pooled else outputs[:, : outputs.size(1) - missing].contiguous()
    if isinstance(outputs, dict):
        for name, x in list(outputs.items()):
            outputs[name] = cropped(x, missing, model)
    elif isinstance(outputs, tuple | list):
        return type(outputs)(cropped(x, missing, model) for x in outputs)
    elif missing and hasattr(outputs, "crop"):  # a cache
        outputs.crop(-missing)
    return outputs
