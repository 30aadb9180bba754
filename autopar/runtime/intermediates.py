"""Giving a script the whole gradient of an output that is also an intermediate.

    logits, feature = model(x)
    feature.register_hook(halve)        or retain_grad(), or autograd.grad(loss, feature)

A program has both as results of one node. So each gets a *link*, and the logits' link leads to the feature's. While
nobody watches the feature, nothing flows there. Otherwise the logits' link works out what the feature gets from it,
uncompiled. Autograd runs the hooks on that, and the feature's link passes on only what they have added, as the
program's own backward pass has the rest.
"""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from autopar import _torch, ops
from autopar.analysis.rules.constructors import hash_positions
from autopar.errors import UsageError
from autopar.frontend.intermediates import Intermediates, ancestors, is_random
from autopar.frontend.lowerings.autocast import map_tensors
from autopar.ir.graph import Graph, map_leaves
from autopar.ops.host import DIRECT, hosted_by, plain
from autopar.runtime.host import Host
from autopar.runtime.outputs.tensors import SplitTensor
from autopar.runtime.parameters.tensors import Spread

aten = torch.ops.aten


@dataclass
class Probe:
    """Computes the gradients of one call's intermediates, whole on every rank."""

    found: Intermediates
    inputs: Mapping[int, Tensor]
    """By place."""
    host: Host
    device: torch.device
    obstacle: str | None
    graph: Graph
    """The program's."""
    seeds: Sequence[Tensor]
    """Empty if the program's draws depend on how it splits the batch."""
    tapes: dict[int, Any] = field(default_factory=dict)
    _versions: list[int] = field(init=False)

    def __post_init__(self) -> None:
        self._versions = list(map(_torch.version, self.inputs.values()))

    def gradients(self, port: int, tangent: Tensor, wanted: Sequence[int]) -> list[Tensor | None]:
        """What these outputs get from that one's gradient."""
        if torch.is_grad_enabled():
            raise UsageError("a compiled model cannot be differentiated twice (create_graph=True)")
        if self.obstacle:
            raise _refusal(self.obstacle)
        results = [self.found.gradients.get(each) for each in wanted]
        needed = ancestors([node for node in results if node is not None])
        nodes = [node for node in self.found.graph.nodes if node in needed]
        last_use = {operand: node for node in nodes for operand in node.all_input_nodes if operand not in results}
        values: dict[fx.Node, Any] = {}
        behind: dict[fx.Node, set[int]] = {}
        """The ports of the tangents that each node follows from."""
        with _torch.without_autocast(), hosted_by(self.host):
            for node in nodes:
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                args, kwargs = map_leaves((args, kwargs), self._resolve)
                is_given = node.target is ops.tangent and args[0] == port
                values[node] = self._whole(tangent) if is_given else self._compute(node, args, kwargs)
                own = {args[0]} if node.target is ops.tangent else set()
                behind[node] = own.union(*(behind[x] for x in node.all_input_nodes))
                if behind[node] and port not in behind[node]:  # autograd would not go there, and 0 * inf is NaN
                    values[node] = map_tensors(values[node], lambda x: x.nan_to_num(0, 0, 0))
                for operand in (x for x in node.all_input_nodes if last_use.get(x) is node):
                    del values[operand]
        return [None if node is None else values[node] for node in results]

    def _compute(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        op: Any = node.target
        if node.op == "placeholder":
            return self._input(node.meta["place"])
        if node.op == "get_attr":
            return self._whole(getattr(self.found.constants, op))
        if op is ops.tangent:
            return torch.zeros(args[1], dtype=args[2], device=self.device)
        if is_random(node):
            return self._draw(node.meta.get("seed"), args[-1])
        if op is plain:
            return [*(self._whole(x) for x in self.tapes[int(args[0])].outcome.results), self.tapes[int(args[0])]]
        if op in DIRECT:
            return DIRECT[op](*args)
        return (torch.reshape if op in (aten.view.default, aten._unsafe_view.default) else op)(*args, **kwargs)

    def _input(self, place: int) -> Tensor:
        if _torch.version(x := self.inputs[place]) != self._versions[list(self.inputs).index(place)]:
            raise _refusal("a tensor that the call has read has changed since")
        return self._whole(x)

    def _draw(self, port: int | None, shape: Any) -> Tensor:
        """The program's own, unless a pass has changed its shape."""
        for node in self.graph.nodes if self.seeds and port is not None else ():
            is_it = node.call and node.call.op in ops.DRAWS and self.graph.producer[node.uses[0].value].port == port
            if is_it and list(map(self._resolve, node.results[0].type.shape)) == list(shape):
                positions = [torch.arange(size, device=self.device) for size in shape]
                return hash_positions(self.seeds[port], tuple(shape), positions)  # type: ignore[index]
        raise _refusal("the call's random numbers cannot be drawn again")

    def _whole(self, x: Tensor) -> Tensor:
        x = x.plain() if isinstance(x, SplitTensor) else x.full_tensor() if isinstance(x, Spread) else x
        return x.detach().to(self.device).contiguous()

    def _resolve(self, item: Any) -> Any:
        if isinstance(item, torch.device):
            return self.device
        return self.host.lengths(item) if self.host.lengths else item


def linked(outputs: Sequence[Tensor], probe: Probe) -> list[Tensor]:
    """The outputs, each leading to those that it is computed from."""
    found, results, links = probe.found, list(outputs), _Links(probe)
    intermediates, probe.tapes = set(found.ports), probe.host.take_tapes()
    for port in sorted(intermediates | found.sources.keys(), key=lambda port: len(found.sources.get(port, ()))):
        if not results[port].requires_grad:
            continue
        sources = [source for source in found.sources.get(port, ()) if source in links.watched]
        results[port] = _Link.apply(links, port, sources, results[port], *(results[source] for source in sources))
        if port in intermediates:
            links.watched[port] = weakref.ref(results[port]), _torch.hook_tables(results[port])
    return results


def edge_past_link(output: Tensor) -> tuple[Any, int]:
    """The node that takes an output's gradient, and as which of its own. A hook there does not count as watching."""
    node: Any = output.grad_fn
    return node.next_functions[0] if _torch.function_class(node) is _Link else (node, output.output_nr)  # type: ignore[no-any-return]


class _Links:
    """What those of one call share."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self.watched: dict[int, tuple[weakref.ref[Tensor], list[Any]]] = {}
        """Each intermediate, and the tables of its hooks, which outlive it."""
        self.sent: dict[tuple[int, int], Tensor] = {}
        """By backward pass and port, what the links have added to an intermediate's gradient."""

    def is_watched(self, port: int) -> bool:
        reference, hooks = self.watched[port]
        x = reference()
        return any(hooks) or (x is not None and (x.retains_grad or _torch.is_wanted_by_grad(x)))


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, links: _Links, port: int, sources: list[int], x: Tensor, *_: Tensor) -> Tensor:
        ctx.links, ctx.port, ctx.sources = links, port, sources
        ctx.set_materialize_grads(False)
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        links, task, found = ctx.links, _torch.backward_number(), dict[int, Tensor | None]()
        if not _torch.backward_retains_graph():
            ctx.links = None
        if grad is not None and links is not None:
            if any(links.is_watched(port) for port in links.probe.found.opaque & links.watched.keys()):
                raise _refusal("the model hooks it too, or makes it in plain PyTorch")
            if (sent := links.sent.pop((task, ctx.port), None)) is not None:
                grad = grad - sent
            if wanted := list(filter(links.is_watched, ctx.sources)):
                found = dict(zip(wanted, links.probe.gradients(ctx.port, grad, wanted), strict=True))
            for port, x in found.items():
                if x is not None:
                    links.sent[task, port] = x + links.sent.get((task, port), 0)
        return None, None, None, grad, *map(found.get, ctx.sources)


def _refusal(reason: str) -> UsageError:
    return UsageError(
        "the script hooks, retains or asks for the gradient of a tensor from which the compiled model computes other"
        f" outputs. That gradient cannot be had here, as {reason}. Call `retain_grad()` on the tensor inside `forward`"
        " or a forward hook, so that the call runs uncompiled."
    )
