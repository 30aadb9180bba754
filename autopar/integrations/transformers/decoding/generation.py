"""Running `generate()`. Its loop stays transformers' own, and only the model's forward passes in it are replaced.

    the prompt   a graph for all lengths; or, if it has images or other state, plain PyTorch, whose cache is taken over
    a token      one graph for each batch size and capacity of the cache, which doubles when it is full

The weights move to the decoder's layouts at the start of a call, and back at its end if the model is being trained.
"""

import contextlib
import copy
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, TextIteratorStreamer, TextStreamer
from transformers.cache_utils import Cache, DynamicCache
from transformers.utils import ModelOutput

from autopar import _torch
from autopar._torch.modes import without_innermost_mode
from autopar.codegen.program import Program
from autopar.errors import CaptureError, PlanError, UsageError
from autopar.frontend.structure import split
from autopar.integrations.transformers.decoding.call import (
    GenerateCall,
    intercepting,
    with_one_clock,
    without_idle_steps,
)
from autopar.integrations.transformers.decoding.decoder import Decoder, self_attention
from autopar.integrations.transformers.decoding.graphs import Graphs, Remainder, TooManyShapes, position
from autopar.integrations.transformers.decoding.own_prompts import Joined, Prompt, can_join
from autopar.integrations.transformers.decoding.proof import Proof
from autopar.integrations.transformers.padding import stretches
from autopar.integrations.transformers.together import generate_together
from autopar.runtime.parameters.gathering import Gathering
from autopar.runtime.runner import Runner

CALM = 2
"""After so many tokens that found the model untouched, it is no longer looked over."""
_TEXT = frozenset(("input_ids", "attention_mask", "position_ids"))
_LIBRARIES = ("torch", "transformers", "peft")
_CRITERIA = "_get_stopping_criteria"
_OTHER_LOOPS = """assistant_model prompt_lookup_num_tokens assistant_early_exit penalty_alpha custom_generate
    cache_implementation prefill_chunk_size output_attentions output_hidden_states token_healing""".split()


class _Unproved(Exception):
    """The graphs are not known to hold for this call, though they may for another."""


class Generation:
    """The `generate()` of one compiled model, with the graphs that it keeps between calls."""

    def __init__(self, trainer: Runner, model: Any) -> None:
        """`model` is the module whose `generate` does the work, as under an adapter's wrapper."""
        self._trainer, self._model = trainer, model
        self._made: Graphs | None = None
        self._probes: dict[object, Any] = {}
        """For each kind of cache, one that has seen a token, and so shows its sizes."""
        self._refusal = ""
        """Why no call can have graphs."""
        self._proofs = weakref.WeakKeyDictionary[Program, Proof]()
        self._call = GenerateCall()
        self._joined: Joined | None = None
        self._turn, self._is_running = threading.RLock(), False
        ModelOutput()  # the first one changes a table of transformers that traces read

    @property
    def _graphs(self) -> Graphs:
        assert self._made is not None
        return self._made

    def __call__(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """There is one cache, so threads take turns, and a call from inside another is a plain one."""
        kwargs.pop("synced_gpus", None)
        with self._turn:
            if self._is_running:
                return generate(*args, **kwargs)
            if self._trainer.is_alone("generating"):
                return self._trainer.by_itself(generate, *args, **kwargs)
            own = {"streamer": kwargs.pop("streamer")} if "streamer" in kwargs else {}  # one rank may print for all
            self._is_running = True
            try:
                loop = functools.partial(self._on_all_ranks, generate, **own)
                return generate_together(self._trainer, loop, *args, **kwargs)
            finally:
                self._is_running = False

    def _on_all_ranks(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("synced_gpus"):
            return without_idle_steps(self._model, self._generate, generate, *args, **kwargs)
        if self._trainer.world.size == 1 or not hasattr(self._model, _CRITERIA):
            return self._generate(generate, *args, **kwargs)
        with intercepting(self._model, _CRITERIA, functools.partial(with_one_clock, self._trainer.world)):
            return self._generate(generate, *args, **kwargs)

    def _generate(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Run transformers' loop with our forward pass. `synced_gpus` is set if the ranks' arguments differ."""
        given, are_own = [*args, *kwargs.values()], kwargs.get("synced_gpus", False)
        configs = [x for x in (*given, self._model.generation_config) if isinstance(x, GenerationConfig)]

        def setting(name: str) -> Any:
            values = (kwargs.get(name), *(getattr(config, name, None) for config in configs))
            return next((x for x in values if x is not None), None)

        def largest(number: Any) -> Any:
            return max(filter(None, self._trainer.world.gather(number)), default=None) if are_own else number

        if reason := largest(self._obstacle(setting)):
            self._warn(reason)
            return generate(*args, **kwargs)
        self._call = GenerateCall(
            largest(setting("max_new_tokens")), largest(setting("max_length")), _is_alone(self._model, given)
        )
        shows_cache = any(isinstance(x, Cache) for x in given)
        is_observed = shows_cache or len(args) > 1 or kwargs.get("logits_processor") or _is_watched(self._model)
        forward = functools.partial(self._own_forward, largest(setting("num_beams"))) if are_own else self._forward
        with self._ending(), intercepting(self._model, "forward", forward), contextlib.ExitStack() as stack:
            if hasattr(self._model, _CRITERIA) and not is_observed:
                stack.enter_context(intercepting(self._model, _CRITERIA, self._call.watch))
            with self._call.between:
                result = generate(*args, **kwargs)
            self._trainer.world.sync("ending a call of generate()")
            if largest(shows_cache or isinstance(result, ModelOutput)):
                self._hand_back()
                if self._joined:
                    self._joined.hand_back()
        return result

    def _obstacle(self, setting: Callable[[str], Any]) -> str:
        if self._trainer.store.has_offloaded_parameters:
            return "its weights are offloaded"
        asked = (name for name in _OTHER_LOOPS if setting(name) and setting(name) not in ("dynamic", "hybrid"))
        return self._refusal or next((f"{name} is set" for name in asked), "")

    @contextlib.contextmanager
    def _ending(self) -> Iterator[None]:
        """Around a call. Then the cache is given up, and the weights go back before an optimizer can step."""
        try:
            yield
        finally:
            self._call, self._joined = GenerateCall(), None
            if self._made:
                self._graphs.close()
        with _torch.without_dispatch_modes():
            self._trainer.reclaim()

    def _own_forward(self, beams: int | None, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The model's forward pass, where the ranks have prompts of their own."""
        name, cache, inputs = _without_cache(kwargs)
        world, is_first = self._trainer.world, not (self._joined or self._call.is_uncompiled)
        if is_first:
            is_text = name and not args and self._is_text(inputs, cache) and not _is_watched(self._model)
            prompts = world.gather(Prompt.of(inputs, cache) if is_text else None)
            if can_join(prompts) and not stretches(
                self._model, self._call.longest(max(x.length for x in prompts if x))
            ):
                self._joined = Joined(prompts, cache, world, (beams or 1) > 1)
            else:
                self._give_up("the ranks have prompts of their own, which cannot be joined as one batch of text")
        if self._joined is None or cache is not self._joined.own_cache:
            return original(*args, **kwargs)
        inputs, ends = self._joined.inputs(inputs, None if is_first else self._call.ends(inputs["input_ids"]))
        self._call.finish(ends)
        with Gathering():
            output = self._compiled(original, whole := inputs | {name: self._joined.cache})
            if output is None and not is_first:
                output = original(**whole)
        if output is None:  # nothing shows that the padding would go unnoticed
            self._joined = None
            return original(*args, **kwargs)
        return ModelOutput({"logits": self._joined.own(output["logits"]), name: cache})

    def _forward(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        name, cache, inputs = _without_cache(kwargs)
        self._call.between.close()
        if args or not name:
            self._warn("it runs without a cache of transformers")
            return original(*args, **kwargs)
        if cache is self._call.cache and (ids := inputs.get(self._key("input_ids"))) is not None:
            self._call.finish(self._call.ends(ids))
        if (output := self._compiled(original, kwargs)) is None:
            return original(**kwargs)
        if self._call.run and self._trainer.world.size > 1:  # transformers' loop reads no weight, so needs no Gathering
            self._call.between.enter_context(without_innermost_mode())
        return output

    def _compiled(self, original: Callable[..., Any], kwargs: dict[str, Any]) -> ModelOutput | None:
        """The model's forward pass on arguments that all ranks share. None if it has to run in plain PyTorch."""
        call, (name, cache, inputs) = self._call, _without_cache(kwargs)
        is_first, call.cache = call.cache is None, cache if call.cache is None else call.cache
        ids = inputs.get(self._key("input_ids"))
        if cache is call.cache and not call.is_uncompiled:
            try:
                if (kind := type(self_attention(cache))) is not DynamicCache:  # the decoder would not follow its state
                    raise _Unproved(f"its cache is a {kind.__name__}")
                with _torch.without_dispatch_modes(), torch.no_grad():
                    if self._made is None or (is_first and self._graphs.decoder.model_forward != original):
                        self._made = Graphs(self._trainer, Decoder(self._model, original, name))
                    if is_first and self._is_text(inputs, cache) and _can_be_probed(self._model):
                        return self._output(self._prompt(original, name, inputs), name)
                    if not is_first and ids is not None and ids.size(1) == 1:
                        return self._output(self._token(inputs), name)
                reason = "" if is_first else "a step has several tokens"
            except (TooManyShapes, _Unproved) as error:
                reason = str(error)
            except (CaptureError, PlanError) as error:
                reason = self._refusal = str(error).partition("\n")[0].removesuffix(".")
            if reason:
                self._give_up(reason)
        return None

    def _give_up(self, reason: str) -> None:
        """Run uncompiled for the rest of this call."""
        self._warn(reason)
        self._hand_back()
        self._call.is_uncompiled = True

    def _is_text(self, inputs: dict[str, Any], cache: Any) -> bool:
        """Whether the prompt can be a graph: it is tokens alone, and the cache is empty and only of keys and values."""
        tensors = {name for name, x in inputs.items() if split(x)[1]}
        is_simple = cache is self_attention(cache) and all(hasattr(layer, "keys") for layer in cache.layers)
        return "input_ids" in tensors and tensors <= _TEXT and is_simple and not cache.get_seq_length()

    def _prompt(self, original: Callable[..., Any], name: str, inputs: dict[str, Any]) -> Tensor:
        ids, cache = inputs["input_ids"], self._call.cache
        if (probe := self._probes.get(kinds := (self._model.dtype, *map(type, cache.layers)))) is None:
            with _keeping_attributes(self._model):
                original(input_ids=ids[:1, :1], **{name: (probe := copy.deepcopy(cache))}, use_cache=True)
            self._probes[kinds] = probe
        cache.layers += [type(layer)() for layer in probe.layers[len(cache.layers) :]]
        last = {key: x[..., -1:] if key in ("input_ids", "position_ids") else x for key, x in inputs.items()}
        self._open(probe, last, ids.size(1) - 1, inputs)
        if self._joined and self._joined.is_padded:
            at, padded = position(ids.size(1) - 1), self._padded(last, ids.size(1) - 1)
            proof = self._proof(self._graphs.runner.program_for((at,), padded, is_repeated=True), at, padded)
            if not (proof.ignores_left_padding and proof.holds_from(self._joined.shortest + 1)):
                raise _Unproved("the ranks' prompts differ in length, and padding might change its results")
        logits: Tensor = self._graphs.runner(None, **inputs)
        self._graphs.storage.length = ids.size(1)
        return logits

    def _token(self, inputs: dict[str, Any]) -> Tensor:
        call, decoder, storage = self._call, self._graphs.decoder, self._graphs.storage
        if call.is_held and storage.length == decoder.capacity and decoder.slots:
            self._hand_back()
        if not call.is_held:
            self._open(call.cache, inputs, _length(call.cache))
        runner, at, padded = self._graphs.runner, position(storage.length), self._padded(inputs, storage.length)
        if not call.tokens:
            self._prove(runner.program_for((at,), padded, is_repeated=True), at, padded)
        if call.tokens == CALM and all(runner.world.gather(call.is_alone)):
            call.run = runner.bound(CALM, (at,), padded)
        logits: Tensor = (call.run or runner)(at, **padded)
        try:
            self._prove(runner.program, at, padded)
        except (CaptureError, _Unproved) as error:  # the token has changed the cache, so it cannot run again
            self._refusal = str(error)
            raise UsageError(f"the model took another way during generate(), where {error}. Call it again.") from None
        call.tokens += 1
        storage.length += 1
        return logits

    def _prove(self, program: Any, at: Tensor, inputs: dict[str, Any]) -> None:
        """Raises unless the cache's spare slots are known to change nothing, for the rest of this call."""
        if self._graphs.decoder.slots and not self._proof(program, at, inputs).holds_from(
            self._graphs.storage.length + 1
        ):
            raise _Unproved("it branches on the length of its cache")

    def _proof(self, program: Any, at: Tensor, inputs: dict[str, Any]) -> Proof:
        if program not in self._proofs:
            self._proofs[program] = Proof(self._graphs.runner, at, inputs, self._key("attention_mask"))
        return self._proofs[program]

    def _open(self, like: Any, token: dict[str, Any], length: int, prompt: dict[str, Any] | None = None) -> None:
        """Get ready for a token at position `length`, with a cache that is `like` this one."""
        call, batch = self._call, len(token[self._key("input_ids")])
        needed = max(call.total(length + 1), length + 1)
        self._graphs.open(
            Remainder(call.cache, like, batch, length, needed, lambda: self._padded(token, length), prompt)
        )
        call.is_held, call.tokens = True, 0

    def _padded(self, inputs: dict[str, Any], length: int) -> dict[str, Any]:
        """The inputs, with a mask for the whole cache. It hides a finished row's, which attention then skips."""
        key, ids = self._key("attention_mask"), inputs[self._key("input_ids")]
        mask = inputs.get(key, ids.new_ones(len(ids), length + 1))
        if not isinstance(mask, Tensor) or mask.shape != (len(ids), length + 1):
            raise CaptureError("its attention mask is not one row of positions for each prompt")
        if self._call.finished is not None:
            mask = torch.cat([mask[:, :-1] * ~self._call.finished[:, None], mask[:, -1:]], 1)
        decoder = self._graphs.decoder
        return inputs | {key: decoder.token_mask(mask.long(), length + 1)} if decoder.slots else inputs

    def _key(self, name: str) -> str:
        return f"decoder_{name}" if self._model.config.is_encoder_decoder else name

    def _hand_back(self) -> None:
        """Make the call's cache an ordinary one, whole on every rank."""
        if self._call.is_held:
            with _torch.without_dispatch_modes():
                for index in self._graphs.decoder.slots:
                    self_attention(self._call.cache).layers[index] = self._graphs.storage.exported(index)
            self._call.is_held, self._call.run = False, None  # which holds the cache's memory

    def _output(self, logits: Tensor, name: str) -> ModelOutput:
        return ModelOutput({"logits": logits, name: self._call.cache})

    def _warn(self, reason: str) -> None:
        self._trainer.warn_once(f"generate() runs uncompiled, on gathered weights, as {reason}.")


def _is_alone(model: Any, arguments: list[Any]) -> bool:
    """Whether `generate` runs no code of the script's, such as a logits processor, a hook or a streamer of its own."""
    is_stock = type(model).__module__.startswith("transformers.") and not _torch.has_hooks(model)
    items = (x for each in arguments for x in (each if isinstance(each, list | tuple) else [each]))
    others = (x for x in items if not (isinstance(x, Tensor) or type(x) in (TextStreamer, TextIteratorStreamer)))
    return is_stock and not any(callable(x) or hasattr(x, "put") for x in others)


def _can_be_probed(model: Any) -> bool:
    """Whether the extra pass that shows the cache's sizes would run no code of the script's, which might record it."""
    modules = list(model.modules())
    is_stock = all(type(module).__module__.partition(".")[0] in _LIBRARIES for module in modules)
    return is_stock and not any(map(_torch.has_hooks, modules[1:])) and not any(_torch.global_hooks().values())


@contextlib.contextmanager
def _keeping_attributes(model: Any) -> Iterator[None]:
    """Around that extra pass, which would set dynamic rotary frequencies back to those for short rows."""
    tables = [(table, dict(table)) for x in model.modules() for table in (vars(x), *_torch.module_tables(x))]
    try:
        yield
    finally:
        for table, before in tables:
            table.update(before)
            for name in table.keys() - before.keys():
                del table[name]


def _is_watched(model: Any) -> bool:
    """Whether code of the script's may see the rows of a pass, which must then be those of a plain call."""
    return _torch.has_hooks(model) or not _can_be_probed(model)


def _without_cache(kwargs: dict[str, Any]) -> tuple[str, Any, dict[str, Any]]:
    """The name of the cache among a forward pass's arguments, the cache, and the other arguments that are set."""
    name = next((name for name, x in kwargs.items() if isinstance(x, Cache)), "")
    return name, kwargs.get(name), {key: x for key, x in kwargs.items() if key != name and x is not None}


def _length(cache: Any) -> int:
    return int(cache.get_seq_length()) if any(hasattr(layer, "keys") for layer in self_attention(cache).layers) else 0
