"""Planning generation: the options that its graphs get, and `plan(decode=)`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn
from transformers.cache_utils import DynamicCache

from autopar.compiler.call import ModelCall
from autopar.compiler.driver import Compiler
from autopar.compiler.settings import Settings
from autopar.errors import InfeasibleError, UsageError
from autopar.frontend.capture import capture
from autopar.frontend.captured import Mode
from autopar.frontend.hints import CallHints
from autopar.frontend.structure import Arguments, positional_names
from autopar.integrations.transformers.decoding.decoder import Decoder, Slots, slots_of
from autopar.ir.graph import Graph
from autopar.ir.hardware import Hardware
from autopar.ir.layout import local_shape, parse_layout
from autopar.ir.options import Options
from autopar.ir.plan import DecodeEntry, PlanData
from autopar.passes.traced import Traced
from autopar.planner.plan import Plan

P = TypeVar("P", bound=PlanData)
T = TypeVar("T")

CONTEXT = 2**30
"""Bytes for CUDA, and as many for NCCL. The rest of the hardware's reserve is for fragmentation, which a cache that is
allocated once does not cause."""


def decoding_options(options: Options, memory: int | None) -> Options:
    """The options for decoding. They leave out what serves training, such as gathering the weights at every use."""
    strategy = options.strategy if options.strategy == "tp" else "auto"
    precision = options.precision and "bf16"
    own = Options(memory, strategy=strategy, precision=precision, backend=options.backend, timeout=options.timeout)
    return replace(own, inference=True, outputs="all", stages=1, microbatches=1, offload="none")


def leaving_room(token: Callable[[int], P], prompt: Callable[[P], T]) -> tuple[P, T]:
    """Plan a token, which decides the layouts, and then a prompt. `token` takes the bytes that it should leave free.

    Whole weights and caches may be fastest for a token, and leave a prompt too little. The token is then planned again
    to leave what the prompt lacked, and at last to be as small as it can be.
    """
    plan, is_first = token(0), True
    while True:
        try:
            return plan, prompt(plan)
        except InfeasibleError as error:
            smaller = token(error.min_memory - plan.peak_memory if is_first else error.min_memory)
            if smaller.peak_memory >= plan.peak_memory:
                raise
        plan, is_first = smaller, False


def plan_decoding(model: Any, inputs: Mapping[str, Any], settings: Settings, hardware: Hardware) -> tuple[Plan, Traced]:
    """The plan of `autopar.plan(decode=)`, whose step is one token, and that token's graph."""
    ids, tokens, asked = inputs.get("input_ids"), settings.options.decode or 0, settings.options
    if ids is None or ids.ndim != 2 or model.config.is_encoder_decoder:
        raise UsageError("decode= plans a decoder's text: pass its prompt as example_kwargs={'input_ids': ...}")
    roomy = hardware.memory - min(hardware.reserve, CONTEXT * (1 if settings.mesh in (1, (1,)) else 2))
    own = Settings(settings.mesh, decoding_options(asked, asked.memory or roomy), {}, hardware, is_decoding=True)
    mode = replace(own.planned_mode(torch.device("cpu"), False, hardware.device), quantize=asked.quantize)
    decoder, (batch, length) = _decoder(model, len(ids), ids.size(1) + tokens, mode, asked), ids.shape
    last = {"logits_to_keep": 1} if "logits_to_keep" in positional_names(model.forward) else {}

    def call(position: torch.Tensor | None, count: int, mask: torch.Tensor) -> ModelCall:
        rows = torch.zeros(batch, count, dtype=torch.long, device="cpu")
        kwargs = {"input_ids": rows, "position_ids": rows.clone(), "attention_mask": mask, "use_cache": True} | last
        arguments = Arguments.of(positional_names(decoder.forward), (position,), kwargs)
        return ModelCall(decoder, decoder.forward, arguments, mode).at_its_bounds()

    mask = torch.ones(batch, length, dtype=torch.long, device="cpu")
    one_token = call(torch.tensor(length, device="cpu"), 1, decoder.token_mask(mask, length))
    whole_prompt, compiler = call(None, length, mask), Compiler.for_planning(own)

    def plan_token(spare: int) -> Plan:
        nonlocal compiler
        compiler = Compiler.for_planning(replace(own, spare=spare))
        return compiler.plan(one_token)

    token, prompt = leaving_room(plan_token, lambda _: compiler.plan(whole_prompt))
    entry = DecodeEntry(prompt.step_time, _cache_bytes(token))
    peak = max(token.predicted, prompt.predicted, key=lambda each: each.peak_memory)
    unread = _attention_seconds(token, one_token.trace().graph) * (tokens / 2) / decoder.capacity
    times = token.predicted.time | {"compute": token.predicted.time["compute"] - unread}
    predicted = replace(
        token.predicted,
        step_time=token.step_time - unread,
        time=times,
        peak_memory=peak.peak_memory,
        memory=peak.memory,
        memory_cap=prompt.predicted.memory_cap,
    )
    return replace(
        token, model=replace(token.model, name=type(model).__name__), options=asked, predicted=predicted, decode=entry
    ), one_token.trace()


def _decoder(model: Any, batch: int, capacity: int, mode: Mode, options: Options) -> Decoder:
    """With a cache on the meta device. A trace shows its sizes, as not every model can run without values."""
    name = "cache" if "cache" in positional_names(model.forward) else "past_key_values"
    decoder = Decoder(model, model.forward, name)
    decoder.capacity, decoder.cache = capacity, DynamicCache(config=model.config)
    if not all(hasattr(layer, "keys") for layer in decoder.cache.layers):
        raise UsageError("decode= plans models whose cache has only keys and values")

    def probe(ids: torch.Tensor) -> tuple[torch.Tensor, dict[int, Slots]]:
        cache = DynamicCache(config=model.config)
        logits = model.forward(input_ids=ids, use_cache=True, **{name: cache}).logits
        return logits, slots_of(cache, model.config, capacity, torch.bfloat16 if options.precision else None)

    one_token = Arguments.of(("ids",), (torch.zeros(batch, 1, dtype=torch.long, device="cpu"),), {})
    result = capture(model, probe, one_token, mode, CallHints(arguments=one_token.tensors))[0].result
    _, decoder.slots = result.fill(one_token.tensors)
    for key, (shape, dtype) in decoder.shapes(batch).items():
        decoder.tensors[key] = nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), False)
    return decoder


def _cache_bytes(plan: Plan) -> int:
    caches = (entry for name, entry in plan.parameters.items() if name.startswith("tensors."))
    return sum(
        math.prod(local_shape(x.shape, parse_layout(x.layout), plan.mesh.shape)) * getattr(torch, x.dtype).itemsize
        for x in caches
    )


def _attention_seconds(plan: Plan, graph: Graph) -> float:
    names = {node.name for node in graph.nodes if node.call and node.call.name.endswith("attention")}
    return sum(node.seconds for region in plan.regions for node in region.nodes if node.name in names)
