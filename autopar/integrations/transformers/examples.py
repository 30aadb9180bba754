"""From a Hugging Face config to its model on the meta device, with inputs of the kinds that its `forward` takes."""

import inspect
import json
import logging
import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from autopar.compiler.tracing import trace
from autopar.errors import CaptureError, UsageError
from autopar.files import read_text
from autopar.frontend.captured import Mode
from autopar.frontend.data_dependent.values import MAX_BYTES
from autopar.frontend.structure import Arguments, split
from autopar.ir.graph import Role

log = logging.getLogger("autopar")

TASKS = """IMAGE_TEXT_TO_TEXT SPEECH_SEQ_2_SEQ CTC SEQ_TO_SEQ_CAUSAL_LM MASKED_LM CAUSAL_LM
    ZERO_SHOT_IMAGE_CLASSIFICATION IMAGE_CLASSIFICATION SEMANTIC_SEGMENTATION VIDEO_CLASSIFICATION AUDIO_CLASSIFICATION
    SEQUENCE_CLASSIFICATION TOKEN_CLASSIFICATION QUESTION_ANSWERING""".split()
"""A config that names no architecture gets the first of these that its type has."""
MAX_TOKENS = 2048
SAMPLES, FRAMES = 160_000, 1000
"""Ten seconds of sound, raw or as a spectrogram."""
PATCHES = 32
"""Along each side of an image, for a model that takes any size."""


@dataclass(frozen=True)
class Sizes:
    batch: int
    seq: int | None = None
    """Tokens in a row; for a model that only listens, samples or frames."""
    images: int | None = None
    """In a row of a vision-language model."""
    patches: int = PATCHES


def read_config(name: str, trusts_code: bool) -> Any:
    path = Path(name) / "config.json" if Path(name).is_dir() else Path(name)
    if not path.is_file() and (Path(name).exists() or name.endswith(".json") or name.startswith((".", "/"))):
        raise UsageError(f"there is no file or folder {path}")
    data = _read_json(path) if path.is_file() else transformers.PreTrainedConfig.get_config_dict(name)[0]
    if "auto_map" in data and data.get("model_type") not in transformers.CONFIG_MAPPING and not trusts_code:
        raise UsageError(f"{name} needs code of its own. Read it, and then pass --trust-remote-code to run it.")
    if not path.is_file() or (trusts_code and "auto_map" in data):
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=trusts_code)
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(data), encoding="ascii")
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def quantization_of(config: Any, name: str) -> tuple[str, Sequence[str]] | None:
    """The `quantize` option that has the sizes of a config's format, and patterns for the modules that stay dense."""
    found = (getattr(part, "quantization_config", None) for part in (config, config.get_text_config()))
    if (given := next(filter(None, found), None)) is None:
        return None
    settings = given if isinstance(given, dict) else {}
    method = str(settings.get("quant_method", "unknown"))
    bits = {"bitsandbytes": 4 if settings.get("load_in_4bit") else 8, "mxfp4": 4, "fp8": 8, "fbgemm_fp8": 8}.get(method)
    if bits is None:
        raise UsageError(
            f"{name} has a quantization_config ({method}) that autopar does not know. It knows bitsandbytes, fp8,"
            " fbgemm_fp8 and mxfp4. To plan the model with --quantize, or dense, remove that field from a copy."
        )
    dense = settings.get("modules_to_not_convert") or settings.get("llm_int8_skip_modules") or ["lm_head"]
    return "nf4" if bits == 4 else "int8", [f"*{pattern}" for pattern in dense]


def _read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(read_text(path))
    except ValueError as error:
        raise UsageError(f"{path} is not JSON: {error}") from None
    if not isinstance(data, dict) or "model_type" not in data:
        raise UsageError(f"{path} is not a model's config: it has no model_type")
    return data


def build(config: Any, trusts_code: bool = False) -> tuple[Any, str | None]:
    """The model that the config names, and its task if it computes a loss."""
    tables = {task: getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in TASKS}
    for auto in getattr(config, "auto_map", {}) if trusts_code else ():
        mapping = getattr(getattr(transformers, auto, None), "_model_mapping", None)
        if task := next((task for task, table in tables.items() if table is mapping), None):
            return getattr(transformers, auto).from_config(config, trust_remote_code=True), task
    found = {task: table[type(config)] for task, table in tables.items() if type(config) in table}
    classes = [(cls, task) for task, item in found.items() for cls in (item if isinstance(item, tuple) else [item])]
    named = [name for name in config.architectures or () if isinstance(getattr(transformers, name, None), type)]
    if config.architectures and not named and classes:
        log.warning("transformers has no %s: planning %s", config.architectures[0], classes[0][0].__name__)
    if named:
        cls = getattr(transformers, named[0])
        return cls(config), next((task for other, task in classes if other is cls), None)
    if not classes:
        return transformers.AutoModel.from_config(config, trust_remote_code=trusts_code), None
    return classes[0][0](config), classes[0][1]


def inputs_for(model: Any, task: str | None, sizes: Sizes, has_labels: bool) -> dict[str, Any]:
    """Made-up inputs for the model. Floats are on the meta device.

    Integers have values, as those may decide what the model does, unless they are too many for the tracer to look at.
    """
    takes, config = inspect.signature(model.forward).parameters, model.config
    sees, hears = "pixel_values" in takes, bool({"input_values", "input_features"} & takes.keys())
    reads = "input_ids" in takes
    if sizes.seq is not None and not (reads or hears):
        raise UsageError("--seq is for text and audio models")
    if sizes.images is not None and not (sees and reads):
        raise UsageError("--images is for vision-language models")
    if not (sees or hears or reads):
        raise UsageError(f"cannot make up inputs for a {config.model_type} model. Give them through file.py:function.")
    images = 1 if sizes.images is None else sizes.images
    inputs = _images(config, takes, sizes.batch * images, sizes.patches) if sees and images else {}
    if hears and not sees:
        inputs |= _sounds(config, takes, sizes.batch, None if reads else sizes.seq)
    if reads:
        inputs = _with_text(model, takes, inputs, sizes, images)
    targets = (
        inputs["input_ids"] if reads else _tokens(config, sizes.batch, _length(config, 4 if task == "CTC" else 128))
    )
    if has_labels and task:
        inputs |= _labels(task, inputs, targets, sizes.batch)
    elif config.is_encoder_decoder:
        inputs["decoder_input_ids"] = targets
    return {name: x for name, x in inputs.items() if name in takes}


def _images(config: Any, takes: Any, count: int, patches: int) -> dict[str, Tensor]:
    vision = getattr(config, "vision_config", config)
    channels = getattr(vision, "num_channels", None) or getattr(vision, "in_channels", 3)
    if "image_grid_thw" in takes:  # all images' patches in one list
        width = channels * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
        grid = _integers([1, patches, patches], count, 3)
        return {"pixel_values": _floats(count * patches**2, width), "image_grid_thw": grid}
    size = getattr(vision, "image_size", 224)
    size = [size] * 2 if isinstance(size, int) else list(size)
    frames = [1] if "pixel_attention_mask" in takes else []
    if hasattr(config, "num_frames"):
        frames = [config.num_frames]
    sizes = {"image_sizes": _integers(size, count, len(size))} if hasattr(config, "spatial_merge_size") else {}
    return {"pixel_values": _floats(count, *frames, channels, *size), **sizes}


def _sounds(config: Any, takes: Any, count: int, length: int | None) -> dict[str, Tensor]:
    audio = getattr(config, "audio_config", None) or getattr(config, "encoder_config", None) or config
    names = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim")
    bins = next((getattr(audio, name) for name in names if hasattr(audio, name)), None)
    if hasattr(audio, "num_mel_bins") and hasattr(audio, "max_source_positions"):  # a fixed window, with time last
        values = _floats(count, bins, frames := 2 * audio.max_source_positions)
    else:
        frames = length or (getattr(audio, "max_length", FRAMES) if bins else SAMPLES)
        values = _floats(count, frames, *([bins] if bins else []))
    mask = _integers(1, count, frames)
    return {"input_values": values, "input_features": values, "feature_attention_mask": mask}


def _with_text(model: Any, takes: Any, media: dict[str, Tensor], sizes: Sizes, images: int) -> dict[str, Tensor]:
    """Each row starts with the tokens that stand for its images or its sound."""
    config = model.config
    ids = _tokens(config, sizes.batch, sizes.seq or _length(config, MAX_TOKENS))
    kind = "image" if "pixel_values" in media else "audio"
    if not media or (token := getattr(config, f"{kind}_token_id", None)) is None:
        return media | {"input_ids": ids}
    try:
        count = (
            images * _image_tokens(model, takes, sizes.patches)
            if kind == "image"
            else media["feature_attention_mask"].size(1) // 4
        )
    except CaptureError as error:  # some default configs have a vision tower that does not fit the rest
        if sizes.images is not None:
            raise
        log.warning("planning for text alone, as this config cannot take an image: %s", str(error).splitlines()[-1])
        return {"input_ids": ids} | {name: torch.zeros_like(ids) for name in takes if name.endswith("token_type_ids")}
    if count >= ids.size(1):
        raise UsageError(f"a row's {kind} takes {count} tokens, so --seq must be larger than that")
    ids[:, :count] = token
    return (
        media | {"input_ids": ids} | {name: (ids == token).long() for name in takes if name.endswith("token_type_ids")}
    )


def _image_tokens(model: Any, takes: Any, patches: int) -> int:
    """How many tokens one image becomes."""
    arguments = Arguments.of((), (), _images(model.config, takes, 1, patches))
    traced = trace(model, model.get_image_features, arguments, Mode(grad=False))[0].planned
    outputs = {node.port: node.type.shape for node in traced.graph.nodes if node.role is Role.OUTPUT}
    result = traced.capture.result.fill([_floats(*outputs[port]) for port in sorted(outputs)])
    pooled = split(getattr(result, "pooler_output", result))[1]
    if pooled[0].size(-1) != (width := model.get_input_embeddings().weight.size(1)):
        raise CaptureError(f"its vision tower is {pooled[0].size(-1)} wide, and its text model {width}")
    return sum(math.prod(x.shape[:-1]) for x in pooled)


def _labels(task: str, inputs: dict[str, Tensor], targets: Tensor, rows: int) -> dict[str, Any]:
    if task.startswith("ZERO_SHOT"):
        return {"return_loss": True}
    if task == "QUESTION_ANSWERING":
        return {name: _integers(0, rows) for name in ("start_positions", "end_positions")}
    if task == "SEMANTIC_SEGMENTATION":
        return {"labels": _integers(0, rows, *inputs["pixel_values"].shape[-2:])}
    if task.endswith("CLASSIFICATION"):
        return {"labels": _integers(0, *(targets.shape if task.startswith("TOKEN") else [rows]))}
    return {"labels": targets}


def _length(config: Any, most: int) -> int:
    text = config.get_text_config(decoder=True)
    return min(getattr(text, "max_position_embeddings", None) or getattr(text, "max_target_positions", 512), most)


def _tokens(config: Any, rows: int, length: int) -> Tensor:
    """Random low tokens, which stand for no image or sound."""
    most = min(getattr(config.get_text_config(decoder=True), "vocab_size", None) or 32, 32)
    return _integers(0, rows, length).random_(min(3, most - 1), most, generator=torch.Generator().manual_seed(0))


def _integers(value: int | list[int], *shape: int) -> Tensor:
    device = "meta" if math.prod(shape) * torch.int64.itemsize > MAX_BYTES else "cpu"
    return torch.tensor(value, device=device).expand(shape).contiguous()


def _floats(*shape: Any) -> Tensor:
    return torch.empty(shape, device="meta")
