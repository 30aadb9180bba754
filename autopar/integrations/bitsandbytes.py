"""bitsandbytes' 4-bit layers. Each becomes a linear layer whose weight is packed with the same codes and scales."""

import copy
import functools
import json
import math
import re
import sys
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autopar.frontend.origin import is_script
from autopar.frontend.quantization import Codec
from autopar.integrations.peft import forget_bitsandbytes
from autopar.ir.layout import Shape
from autopar.ops.packing import FORMATS, assemble
from autopar.runtime.parameters.readers import Part, Reader, all_of
from autopar.runtime.parameters.unread import Unread, reader_of

_STATE = re.compile(r"(.*)\.quant_state\.bitsandbytes__[nf][fp]4")
"""The key of a stored weight's description."""
_BLOCK = 64
"""What bitsandbytes quantizes with."""


class Linear4bit(nn.Linear):
    """Takes the place of bitsandbytes' layer of this name, and computes in the same dtype."""

    compute_dtype: torch.dtype | None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """To a script's `isinstance` it is bitsandbytes' layer, as QLoRA scripts find LoRA's targets so.

        Libraries see the true class, since they would go on to read bitsandbytes' codes from the weight.
        """
        library = sys.modules.get("bitsandbytes")
        return library.nn.Linear4bit if library and is_script(sys._getframe(1).f_code.co_filename) else type(self)

    @__class__.setter
    def __class__(self, kind: type) -> None:
        vars(object)["__class__"].__set__(self, kind)

    def forward(self, x: Tensor) -> Tensor:
        dtype = self.compute_dtype or x.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        return F.linear(x.to(dtype), self.weight.to(dtype), bias).to(x.dtype)


def layers_in(model: nn.Module) -> list[Any]:
    """bitsandbytes' 4-bit layers. One with a `forward` of its own is left to run as it is."""
    if (library := sys.modules.get("bitsandbytes")) is None:
        return []
    kind = library.nn.Linear4bit
    return [x for x in model.modules() if isinstance(x, kind) and type(x).forward is kind.forward]


def take_over_codes(model: nn.Module) -> None:
    """Replace the 4-bit layers of a model that has its weights."""
    layers = layers_in(model)
    for layer in layers:
        layer.state_dict()  # this undoes the layout that its kernel for CPUs may have given the codes
        weight = layer.weight
        if state := weight.quant_state:
            stored = functools.partial(_as_they_are, weight.data, state)
            reader = _Codes(stored, tuple(state.shape), state.dtype, state.quant_type, state.blocksize)
        else:
            reader = _quantizing(reader_of(weight.data), weight.quant_type, weight.compress_statistics)
        _make_plain(layer, Unread.of(reader, weight.device))
    if layers:
        forget_bitsandbytes(model)
        forget_quantizer(model)


def with_codes_taken_over(model: nn.Module) -> nn.Module:
    """As `take_over_codes`, but on a copy that shares the model's tensors, if there is anything to take over."""
    if layers_in(model):
        model = copy.deepcopy(model, {id(x): x for x in chain(model.parameters(), model.buffers())})
        take_over_codes(model)
    return model


def ready_for_dense(layer: Any, dtype: torch.dtype, is_stored_in_4_bits: bool) -> Callable[[], None]:
    """Make a 4-bit layer on the meta device take a dense weight. Returns what to call once it has got one."""
    quant_type, is_nested = layer.weight.quant_type, layer.weight.compress_statistics
    is_transposed = not is_stored_in_4_bits and _conv1d_of(layer)
    shape = (layer.in_features, layer.out_features) if is_transposed else (layer.out_features, layer.in_features)
    layer.weight = nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"))

    def quantize() -> None:
        weight = layer.weight.detach().T if is_transposed else layer.weight.detach()
        if not weight.is_meta and not is_stored_in_4_bits:
            weight = Unread.of(_quantizing(reader_of(weight), quant_type, is_nested), weight.device)
        _make_plain(layer, weight)
        layer.weight._is_hf_initialized = not weight.is_meta

    return quantize


def forget_quantizer(model: nn.Module) -> None:
    """Have transformers take the weights for dense ones, as it must when it saves them."""
    for module in model.modules():
        for name in ("hf_quantizer", "is_quantized", "quantization_method"):
            vars(module).pop(name, None)
        for name in ("quantization_config", "_is_quantized"):
            getattr(vars(module).get("config"), "__dict__", {}).pop(name, None)
        if conversions := vars(module).get("_weight_conversions"):
            conversions[:] = [x for x in conversions if "quant" not in repr(x.source_patterns)]


def expanded(stored: Mapping[str, Reader]) -> dict[str, Reader]:
    """A checkpoint's tensors, with one dense weight for the codes, scales and description of each that is in 4 bits."""
    found = dict(stored)
    for description, key in [(match[0], match[1]) for match in map(_STATE.fullmatch, stored) if match]:
        names = (f"{key}.{name}" for name in ("absmax", "quant_map", "nested_absmax", "nested_quant_map"))
        state = {name: found.pop(name) for name in (description, *names) if name in found}
        facts = json.loads(bytes(_whole(state[description], "cpu").tolist()))
        kind = (tuple(facts["shape"]), getattr(torch, facts["dtype"]), facts["quant_type"], facts["blocksize"])
        found[key] = _Codes(functools.partial(_from_files, stored[key], state), *kind)
    return found


class _Codes(Reader):
    """The matrix that bitsandbytes' codes stand for. `quantized` gives those and their `QuantState`, on a device.

    The scales are kept in float32, also if bitsandbytes has quantized them in turn.
    """

    def __init__(
        self,
        quantized: Callable[[torch.device], tuple[Tensor, Any]],
        shape: Shape,
        dtype: torch.dtype,
        quant_type: str,
        run: int,
    ) -> None:
        self._quantized, self.shape, self.dtype = quantized, shape, dtype
        block = FORMATS[format := f"bnb_{quant_type}"].block_of(math.gcd(shape[-1], run))
        self.codec = Codec(format, block, dtype) if block else None

    def read(self, part: Part, into: Tensor) -> None:
        from bitsandbytes.functional import dequantize_4bit

        into.copy_(dequantize_4bit(*self._quantized(into.device)).reshape(self.shape)[part])

    def packed(self, part: Part, codec: Codec, device: torch.device) -> Tensor:
        from bitsandbytes.functional import dequantize_blockwise

        data, state = self._quantized(device)
        scales = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
        (rows, columns), blocks = self.shape, self.shape[1] // codec.block
        scales = scales.repeat_interleave(state.blocksize // codec.block)[: rows * blocks].view(rows, blocks, 1)
        pairs = data.flatten().view(torch.uint8).view(rows, columns // 2)[part[0]]
        codes = torch.stack([pairs >> 4, pairs & 15], -1).view(len(pairs), blocks, codec.block)
        return assemble(codes, scales[part[0]], codec.format).to(device)


def _quantizing(dense: Reader, quant_type: str, is_nested: bool) -> _Codes:
    """Each rank quantizes the whole matrix, as nested scales depend on all of it."""

    def quantized(device: torch.device) -> tuple[Tensor, Any]:
        from bitsandbytes.functional import quantize_4bit

        how = {"blocksize": _BLOCK, "compress_statistics": is_nested, "quant_type": quant_type}
        return quantize_4bit(_whole(dense, device), **how)  # type: ignore[no-any-return]

    return _Codes(quantized, dense.shape, dense.dtype, quant_type, _BLOCK)


def _from_files(codes: Reader, state: Mapping[str, Reader], device: torch.device) -> tuple[Tensor, Any]:
    from bitsandbytes.functional import QuantState

    return _whole(codes, device), QuantState.from_dict({key: _whole(x, "cpu") for key, x in state.items()}, device)


def _as_they_are(codes: Tensor, state: Any, _device: torch.device) -> tuple[Tensor, Any]:
    return codes, state


def _whole(reader: Reader, device: torch.device | str) -> Tensor:
    return reader.new(all_of(reader.shape), device)


def _make_plain(layer: Any, weight: Tensor) -> None:
    """GPT-2's `Conv1D` becomes one again, as its files need. Its weight is transposed, and so cannot stay packed."""
    if kind := _conv1d_of(layer):
        layer.nf, layer.nx, weight = layer.out_features, layer.in_features, weight.T.contiguous()
    layer.__class__ = kind or Linear4bit
    layer.weight = nn.Parameter(weight, requires_grad=False)
    del layer.quant_state


def _conv1d_of(layer: nn.Module) -> type | None:
    """The class, if transformers has put the layer in the place of such a one."""
    kind = vars(layer).get("source_cls", nn.Linear)
    return None if issubclass(kind, nn.Linear) else kind
