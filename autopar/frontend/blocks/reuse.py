"""Which calls of a model's blocks are traced, and which only repeat an earlier one.

A *template* is a call that is traced as usual, while its transcript is written. A *repeat* is a later call whose Python
runs against that transcript, and which leaves one marker in the graph for each pass. That blocks look alike only says
where to try. The proof is the transcript, and the checks that nothing crosses a call's boundary but its inputs, its
output and their gradients. If any of it fails, the model is traced again without repeats of that class.
"""

import contextlib
import functools
import logging
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn
from torch.utils.hooks import RemovableHandle

from autopar import _torch
from autopar.frontend.blocks import boundary, expansion
from autopar.frontend.blocks.boundary import BlockCall, Leak, Template
from autopar.frontend.blocks.likeness import likely_repeats
from autopar.frontend.blocks.transcript import Follower, Unrepeatable, Writer, is_dense
from autopar.frontend.data_dependent.guards import Guards
from autopar.frontend.functionalize import storages
from autopar.frontend.hints import Retrace
from autopar.frontend.origin import ModuleCall, Recorder, origin
from autopar.frontend.python_state.reads import Reader

log = logging.getLogger("autopar")

_DEVICE = torch.ops.prim.device.default
"""Autograd calls it from C++ code in which an exception would end the process."""


@dataclass
class _Running:
    module: nn.Module
    key: Hashable
    transcriber: Writer | Follower
    start: int
    stacks: list[tuple[ModuleCall, ...]]
    before: fx.Node
    """The last node before it."""
    progress: Hashable
    """`Blocks._progress` after the last step."""
    meta: Tensor | None = None
    """Under a repeat's output."""


class Blocks:
    """The templates and repeats of one attempt at a trace."""

    def __init__(
        self, model: nn.Module, inputs: Sequence[Tensor], recorder: Recorder, guards: Guards, reader: Reader
    ) -> None:
        """From inside the trace, whose `inputs` these are."""
        self._recorder, self._guards, self._paused = recorder, guards, reader.paused
        self._hints = hints = guards.hints
        is_possible = not (guards.symbols or hints.skips or hints.bans_patterns)
        self._likeness = likely_repeats(model, hints.distinct_blocks) if is_possible else {}
        self._builder = _torch.GraphBuilder()
        self._maker = self._builder.fake_maker()
        self._given = {_torch.storage_id(x) for x in inputs} if self._likeness else set()
        self._templates: dict[Hashable, Template | None] = {}
        self._repeats: list[tuple[Template, BlockCall]] = []
        self._stand_ins: dict[int, tuple[Tensor, type]] = {}
        """Those of repeats that have ended. Python may keep them, as a cache does, but not compute with them."""
        self._running: _Running | None = None
        self._unrepeated: dict[type, str] = {}
        """Why a call of a class has made no template."""
        self._has_failed = False

    @property
    def _used(self) -> list[Template]:
        return [template for template in self._templates.values() if template and template.repeats]

    # While the model runs

    def enter(self, module: nn.Module, args: Sequence[Any]) -> None:
        """A module's call begins."""
        if self._running:
            self._running.stacks.append(self._recorder.calls)
            self._mark("enter")
        elif self._likeness.get(module) and args and isinstance(args[0], _torch.FakeTensor):
            with self._paused(), _torch.without_function_modes():
                self._begin(module, args)

    def leave(self, module: nn.Module, result: Any) -> None:
        """A module's call ends. If it has raised, there is no result."""
        if self._running and len(self._recorder.calls) > len(self._running.stacks[0]):
            self._mark("leave")
        elif self._running:
            output = result[0] if type(result) in (tuple, list) and result else result
            with self._paused(), _torch.without_function_modes():
                self._end(self._running, output if isinstance(output, _torch.FakeTensor) else None)

    def call(self, work: Callable[..., Any], function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A torch function's result. Except in a repeat, `work(function, args, kwargs)` traces it."""
        if function is _DEVICE and (self._running or id(args[0]) in self._stand_ins):
            return function(*args)
        if (running := self._running) is None:
            return work(function, args, kwargs)
        if isinstance(writer := running.transcriber, Follower):
            try:
                return writer.answer(function, args, kwargs)
            except Unrepeatable as reason:
                self._give_up(type(running.module), str(reason))
        self._running, last, reads = None, self._builder.last_node(), self._guards.reads
        try:  # the template ends here unless all goes well
            self._check_progress(running)
            call = writer.before(function, args, kwargs)
        except Unrepeatable as reason:
            self._unrepeated[type(running.module)] = str(reason)
            return work(function, args, kwargs)
        result = work(function, args, kwargs)
        try:
            if self._guards.reads != reads:
                raise Unrepeatable("it reads a tensor's values")
            writer.after(call, result, self._builder.last_node() is not last)
            self._running, running.progress = running, self._progress()
        except Unrepeatable as reason:
            self._unrepeated[type(running.module)] = str(reason)
        return result

    def interrupt(self, reason: str) -> None:
        """Something happens that no transcript holds."""
        running, self._running = self._running, None
        if running and isinstance(running.transcriber, Follower):
            self._give_up(type(running.module), reason)

    @contextlib.contextmanager
    def outside_trace(self) -> Iterator[None]:
        """Compute with real tensors meanwhile. What autograd records of that is no part of a block."""
        running = self._running
        is_in_step = running and running.progress == self._progress()
        with _torch.outside_trace():
            yield
        if running and is_in_step:
            running.progress = self._progress()

    def check_use(self, x: Tensor) -> None:
        if id(x) in self._stand_ins:
            self._give_up(self._stand_ins[id(x)][1], "a tensor from inside it is used outside")

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        """An error inside a repeat may be the stand-ins' fault, so it does not count."""
        try:
            yield
        finally:
            self.interrupt("it raises")
            if self._has_failed:
                raise Retrace

    def _give_up(self, kind: type, reason: str) -> NoReturn:
        self._hints.distinct_blocks[kind] = reason
        self._has_failed, self._running = True, None
        raise Retrace

    def _mark(self, event: str) -> None:
        assert self._running
        try:
            self._running.transcriber.mark(event)
        except Unrepeatable as reason:
            self.interrupt(str(reason))

    def _progress(self) -> Hashable:
        """Changes with any operator, and with any `autograd.Function`, which torch function modes do not see."""
        return self._builder.last_node(), _torch.next_autograd_number()

    def _check_progress(self, running: _Running) -> None:
        if self._progress() != running.progress:
            raise Unrepeatable("it runs an autograd.Function, or an operator that is no torch function")

    def _describe_input(self, x: Tensor) -> tuple[fx.Node, object]:
        with _torch.without_function_modes():
            if (node := self._builder.node_of(x)) is None or not is_dense(x):
                raise Unrepeatable("it reads a constant, or a tensor that is not the trace's own")
            layout = (x.shape, x.stride(), x.storage_offset(), x.dtype, x.is_inference())
            role = (x.requires_grad, x.is_leaf, isinstance(x, nn.Parameter), _torch.storage_id(x) in self._given)
            return node, (layout, role, self._builder.known_values(x))

    def _begin(self, module: nn.Module, args: Sequence[Any]) -> None:
        tensors = [x for x in args if isinstance(x, Tensor)]
        if id(module) in self._recorder.entered or not _torch.ambient_state():
            return
        key = (self._likeness[module], tuple((x.shape, x.stride(), x.dtype, x.requires_grad) for x in tensors))
        transcriber: Writer | Follower
        if key not in self._templates:
            self._templates[key], transcriber, meta = None, Writer(self._describe_input), None
        elif template := self._templates[key]:
            meta = self._maker.meta(*template.output_type)
            transcriber = Follower(self._describe_input, template.steps, self._maker, template.output_slot, meta)
        else:
            return
        start, stacks = self._recorder.position, [self._recorder.calls]
        self._running = _Running(
            module, key, transcriber, start, stacks, self._builder.last_node(), self._progress(), meta
        )

    def _end(self, running: _Running, output: Tensor | None) -> None:
        try:
            running.transcriber.mark("end")
            self._check_progress(running)
            if output is None:
                raise Unrepeatable("its first result is no tensor")
            if isinstance(running.transcriber, Writer):
                self._templates[running.key] = self._template(running, running.transcriber, output)
            else:
                self._repeat(running, running.transcriber, output)
        except Unrepeatable as reason:
            self._unrepeated[type(running.module)] = str(reason)
            self.interrupt(str(reason))
        self._running = None

    def _template(self, running: _Running, writer: Writer, output: Tensor) -> Template:
        inputs, slot, node = writer.inputs, writer.slot_of(output), self._builder.node_of(output)
        given = {_torch.storage_id(x) for x, _ in inputs}
        if slot is None or node is None or _torch.storage_id(output) in given or output.storage_offset():
            raise Unrepeatable("its output is not its own")
        if boundary.written_after(running.before) & {*given, _torch.storage_id(output)}:
            raise Unrepeatable("it writes to one of its inputs or to its output")
        if not (output.is_floating_point() and any(isinstance(x, nn.Parameter) for x, _ in inputs)):
            raise Unrepeatable("its output has values that Python could read")
        call = BlockCall(type(running.module), running.start, running.stacks, inputs, output, node)
        output_type, positions = (output.shape, output.stride(), output.dtype), self._recorder.position - running.start
        ports, edges = boundary.find_ports(output, [x for x, _ in inputs])
        entry = (output.grad_fn, output.output_nr)
        return Template(call, writer.steps, slot, output_type, positions, entry, ports, edges)

    def _repeat(self, running: _Running, follower: Follower, output: Tensor) -> None:
        """Turn the output's stand-in into a tensor of the trace."""
        template = self._templates[running.key]
        assert template is not None and running.meta is not None
        if follower.slot_of(output) != template.output_slot:
            raise Unrepeatable("it returns another tensor than an earlier block")
        index, inputs, meta = len(self._repeats), follower.inputs, running.meta

        def forward() -> Tensor:
            node = self._builder.add(expansion.repeated_forward, index, [node for _, node in inputs])
            node.meta["val"] = self._maker.over(meta)
            self._builder.bind(output.requires_grad_(False), node)
            return output

        with torch.enable_grad():
            _Repeat.apply(
                forward,
                weakref.WeakMethod(self._repeat_backward),
                index,
                *(inputs[port.input][0] for port in template.ports),
            )
        call = BlockCall(type(running.module), running.start, running.stacks, inputs, output, self._builder.last_node())
        self._recorder.position = running.start + template.positions
        self._stand_ins.update((id(x), (x, call.kind)) for x in follower.stand_ins if x is not output)
        self._repeats.append((template, call))
        template.repeats.append(call)

    def _repeat_backward(self, index: int, gradient: Tensor | None) -> list[Tensor]:
        """The gradient at each port. Its strides are a guess: they only decide between views and copies further on."""
        template, call = self._repeats[index]
        with self._paused(), _torch.without_function_modes():
            call.gradient = None if gradient is None else self._builder.node_of(gradient)
            if gradient is None or call.gradient is None or self._guards.is_open:
                self._give_up(call.kind, "it is differentiated in the forward pass, or gets a constant gradient")
            marker, gradients = self._builder.add(expansion.repeated_backward, index, call.gradient), []
            for position, port in enumerate(template.ports):
                x = call.inputs[port.input][0]
                is_passed_on = port.function.name() == "AddBackward0" and x.shape == gradient.shape
                node = marker.graph.call_function(operator.getitem, (marker, position))
                node.meta["origin"], call.gradients[position] = origin(marker), node
                gradients.append(self._value_of(node, gradient if is_passed_on else x, x.dtype))
            return gradients

    def _watch_gradients(self, template: Template) -> Iterator[RemovableHandle]:
        """Hooks that note the gradient which enters a template, and mark those that leave it."""
        call, indices = template.call, defaultdict[Any, list[int]](list)

        def enter(gradients: Sequence[Tensor | None]) -> None:
            if (gradient := gradients[template.entry[1]]) is not None:
                call.gradient = self._builder.node_of(gradient)

        def leave(indices: Sequence[int], results: Sequence[Tensor | None], _given: Any) -> tuple[Tensor | None, ...]:
            marked = list(results)
            with self._paused(), _torch.without_function_modes():
                for index in indices:
                    x = marked[place := template.ports[index].index]
                    if x is not None and is_dense(x) and (source := self._builder.node_of(x)):
                        call.gradients[index] = self._builder.add(expansion.port, index, source)
                        marked[place] = self._value_of(call.gradients[index], x, x.dtype)
            return tuple(marked)

        for index, port in enumerate(template.ports):
            indices[port.function].append(index)
        for function, own in indices.items():
            yield function.register_hook(functools.partial(leave, own))
        if template.ports:
            yield template.entry[0].register_prehook(enter)

    def _value_of(self, marker: fx.Node, like: Tensor, dtype: torch.dtype) -> Tensor:
        """A new tensor with these sizes and strides, as the marker's result."""
        meta = self._maker.meta(like.shape, like.stride(), dtype)
        marker.meta["val"], x = self._maker.over(meta), self._maker.over(meta)
        self._builder.bind(x, marker)
        return x

    # Once the forward pass is over

    @contextlib.contextmanager
    def backward(self, outputs: Sequence[Tensor]) -> Iterator[None]:
        """Around the backward pass from these outputs."""
        reads = self._guards.reads
        with self._checking():
            boundary.check_readers(self._used, outputs, self.check_use)
        hooks = [hook for template in self._used for hook in self._watch_gradients(template)]
        try:
            yield
        except Exception:
            if self._repeats:  # a guess of strides may be at fault; if not, the next trace raises again
                self._give_up(self._repeats[0][1].kind, "the backward pass raises")
            raise
        finally:
            for hook in hooks:
                hook.remove()
        with self._checking():
            for template in self._used:
                if self._guards.reads != reads:
                    raise Leak(template.call, "the backward pass reads a tensor's values")
                boundary.check_gradients(template)

    def close(self, module: fx.GraphModule) -> None:
        """Before the traced graph is functionalized."""
        if self._repeats:
            with self._checking():
                boundary.check_graph(module, self._used)
            expansion.mark_templates(module.graph, self._used)

    def with_repeats(self, found: set[int]) -> set[int]:
        """These storages, and for each that is a template's input, those of the same input of its repeats."""
        more = set[int]()
        for template in self._used:
            for index, (_, node) in enumerate(template.call.inputs):
                if storages(node) & found:
                    more.update(*(storages(call.inputs[index][1]) for call in template.repeats))
        return found | more

    def expand(self, module: fx.GraphModule) -> None:
        """Once the graph is functionalized: replace the markers by copies of the templates' nodes."""
        if self._repeats:
            with self._checking():
                expansion.expand(module, self._used, self._repeats)

    def report(self) -> None:
        """Log what was repeated. Inside the trace, a handler's output would count as the model's."""
        if self._repeats:
            log.debug("%d calls of blocks repeat %d that were traced", len(self._repeats), len(self._used))
        for kind, reason in (self._unrepeated | self._hints.distinct_blocks).items():
            log.debug("a %s cannot be repeated: %s", kind.__name__, reason)

    @contextlib.contextmanager
    def _checking(self) -> Iterator[None]:
        try:
            yield
        except Leak as leak:
            self._give_up(leak.call.kind, leak.reason)


class _Repeat(torch.autograd.Function):
    """It holds `backward` weakly. A cycle through autograd's graph is never collected, and would keep the model."""

    @staticmethod
    def forward(ctx: Any, forward: Callable[[], Tensor], backward: Callable[[], Any], index: int, *_: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.backward, ctx.index = backward, index
        return forward()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        return None, None, None, *ctx.backward()(ctx.index, gradient)
