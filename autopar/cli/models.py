"""From the MODEL of a command to a module and example inputs. No weights are fetched and no remote code is run."""

import importlib
import inspect
import logging
import math
import runpy
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autopar.errors import AutoparError, UsageError
from autopar.ir.mesh import Mesh

log = logging.getLogger("autopar")

_TASKS = ("SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION")


@dataclass(frozen=True)
class Example:
    model: nn.Module
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)


def load_model(name: str, batch: int | None, seq: int | None, mesh: Mesh, inference: bool) -> Example:
    log.info("building %s", name)
    file, _, function = name.rpartition(":")
    try:
        if file.endswith(".py"):
            example = _from_function(Path(file), function, {"batch": batch, "seq": seq})
        elif name.endswith(".py"):
            raise UsageError(f"name the function that returns the model and its inputs: {name}:function")
        elif file == "timm":
            example = _from_timm(function, batch or math.prod(mesh), seq)
        else:
            example = _from_transformers(name, batch or math.prod(mesh), seq, inference)
    except AutoparError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise UsageError(f"cannot build {name}: {type(error).__name__}: {reason}") from error
    if inference:
        example.model.eval()
    return example


def _from_function(file: Path, name: str, sizes: dict[str, int | None]) -> Example:
    if not file.is_file():
        raise UsageError(f"there is no file {file}")
    sys.path.insert(0, str(file.resolve().parent))
    function = runpy.run_path(str(file)).get(name)
    if not callable(function):
        raise UsageError(f"{file} has no function {name!r}")
    given = {key: size for key, size in sizes.items() if size is not None}
    for key in given.keys() - inspect.signature(function).parameters.keys():
        raise UsageError(f"--{key} needs {name}() to take an argument called {key}")
    match function(**given):
        case (nn.Module() as model, Mapping() as kwargs):
            return Example(model, (), kwargs)
        case (nn.Module() as model, tuple() | list() as args):
            return Example(model, args)
        case (nn.Module() as model, tuple() | list() as args, Mapping() as kwargs):
            return Example(model, args, kwargs)
        case (nn.Module() as model, *args) if args:
            return Example(model, args)
    raise UsageError(f"{name}() must return a model and its inputs: a tensor, a tuple or a dict")


def _from_timm(name: str, batch: int, seq: int | None) -> Example:
    timm = _extra("timm")
    if seq is not None:
        raise UsageError("--seq is for text models")
    try:
        with torch.device("meta"):
            model = timm.create_model(name)
    except NotImplementedError:  # it computes with its tensors while it is built
        model = timm.create_model(name)
    return Example(model, [torch.empty(batch, *model.pretrained_cfg["input_size"], device="meta")])


def _from_transformers(name: str, batch: int, seq: int | None, inference: bool) -> Example:
    if not Path(name).exists() and (name.endswith(".json") or name.startswith((".", "/"))):
        raise UsageError(f"there is no file or folder {name}")
    transformers = _extra("transformers")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    tables = {task: getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in _TASKS}
    found = {task: table[type(config)] for task, table in tables.items() if type(config) in table}
    classes = [(task, cls) for task, item in found.items() for cls in (item if isinstance(item, tuple) else [item])]
    if not classes:
        raise UsageError(f"cannot make up inputs for a {config.model_type} model. Give them through file.py:function.")
    task, cls = min(classes, key=lambda pair: pair[1].__name__ not in (config.architectures or ()))
    with torch.device("meta"):
        model = cls(config).float().train()
        if task == "IMAGE_CLASSIFICATION":
            if seq is not None:
                raise UsageError("--seq is for text models")
            size = getattr(config, "image_size", 224)
            pixels = torch.empty(batch, config.num_channels, *((size, size) if isinstance(size, int) else size))
            inputs = {"pixel_values": pixels, "labels": torch.empty(batch, dtype=torch.int64)}
        else:
            ids = torch.empty(
                batch, seq or min(getattr(config, "max_position_embeddings", 512), 2048), dtype=torch.int64
            )
            inputs = {"input_ids": ids, "labels": ids}
    if inference:
        labels = inputs.pop("labels")
        inputs |= {"decoder_input_ids": labels} if task == "SEQ_TO_SEQ_CAUSAL_LM" else {}
    return Example(model, (), inputs)


def _extra(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError:
        raise UsageError(f"this model needs {package}: pip install 'autopar[{package}]'") from None
