"""From the MODEL of a command to a module and example inputs. No weights are fetched."""

import copy
import importlib
import inspect
import logging
import math
import os
import runpy
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from autopar.errors import AutoparError, UsageError
from autopar.frontend.lowerings.autocast import map_tensors
from autopar.frontend.quantization import codecs_of
from autopar.integrations.peft import with_lora
from autopar.ir.mesh import Mesh
from autopar.ir.pins import matches

log = logging.getLogger("autopar")


@dataclass(frozen=True)
class Example:
    """A model, with the inputs of one call."""

    model: nn.Module
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    quantize: str | None = None
    """The option that its config calls for."""


@dataclass(frozen=True)
class Wanted:
    """What the command's flags say about the model."""

    batch: int | None = None
    seq: int | None = None
    images: int | None = None
    dtype: str | None = None
    inference: bool = False
    trust_remote_code: bool = False
    quantize: str | None = None
    lora: int | None = None


def load_model(name: str, wanted: Wanted, mesh: Mesh) -> Example:
    log.info("building %s", name := os.path.expanduser(name))
    (file, _, function), batch = name.rpartition(":"), wanted.batch or math.prod(mesh)
    if (file.endswith(".py") or file == "timm") and (wanted.dtype or wanted.lora or wanted.images is not None):
        raise UsageError("--dtype, --lora and --images are for Hugging Face models")
    try:
        if file.endswith(".py"):
            example = _from_function(Path(file), function, {"batch": wanted.batch, "seq": wanted.seq})
        elif name.endswith(".py"):
            raise UsageError(f"name the function that returns the model and its inputs: {name}:function")
        elif file == "timm":
            example = _from_timm(function, batch, wanted.seq)
        else:
            example = _from_transformers(name, wanted, batch)
    except AutoparError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:300]
        raise UsageError(f"cannot build {name}: {type(error).__name__}: {reason}") from error
    if wanted.inference:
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


def _from_transformers(name: str, wanted: Wanted, batch: int) -> Example:
    _extra("transformers")
    from autopar.integrations.transformers import examples  # it imports transformers

    config = examples.read_config(name, wanted.trust_remote_code)
    quantize, dense = examples.quantization_of(config, name) or (wanted.quantize, ["lm_head"])
    stored = getattr(config, "dtype", None) or torch.float32
    dtype = stored if wanted.dtype == "config" else getattr(torch, wanted.dtype or "float32")
    if wanted.dtype is None and stored != dtype:
        log.warning("planning float32 parameters, though the config has %s. To plan those: --dtype config", stored)
    with torch.device("meta"):
        model, task = examples.build(config, wanted.trust_remote_code)
    sizes = examples.Sizes(batch, wanted.seq, wanted.images)
    inputs = examples.inputs_for(model.float().train(), task, sizes, not wanted.inference)
    model = model.to(dtype)
    if quantize:
        for key in codecs_of(copy.deepcopy(model).requires_grad_(False), quantize):
            model.get_parameter(key).requires_grad_(any(matches(key, pattern) for pattern in dense))
    if wanted.lora:
        _extra("peft")
        with torch.device("meta"):
            model = with_lora(model, wanted.lora)
    inputs = map_tensors(inputs, lambda x: x.to(dtype) if x.is_floating_point() else x)
    return Example(model, (), inputs, quantize)


def _extra(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError:
        raise UsageError(f"this model needs {package}: pip install 'autopar[{package}]'") from None
