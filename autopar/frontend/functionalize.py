"""Removing mutation from a traced graph."""

from typing import Any

import torch
from torch import fx

from autopar import _torch
from autopar.frontend.origin import Origin, origin


def is_mutation(node: fx.Node) -> bool:
    return isinstance(node.target, _torch.OpOverload) and _torch.schema(node.target).is_mutable


class _Replay(fx.Interpreter):
    """Runs a graph under a new trace, whose nodes inherit the origins of the old."""

    current = Origin()

    def run_node(self, node: fx.Node) -> Any:
        self.current = origin(node)
        return super().run_node(node)


def functionalize(module: fx.GraphModule) -> fx.GraphModule:
    """The only mutations left are one `copy_` into each input that changes, at the end."""
    if not any(map(is_mutation, module.graph.nodes)):
        return module
    replay = _Replay(module)
    replay.extra_traceback = False

    def run(*inputs: torch.Tensor) -> Any:
        _torch.on_new_node(lambda node: node.meta.update(origin=replay.current))
        return torch.func.functionalize(replay.run)(*inputs)

    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    mode = next(x.fake_mode for node in module.graph.nodes if isinstance(x := node.meta.get("val"), _torch.FakeTensor))
    with torch.no_grad(), _torch.without_autocast(), _torch.enable_python_dispatcher():
        return _torch.trace(run, [x.new_empty_strided(x.shape, x.stride()) for x in inputs], mode=mode)
