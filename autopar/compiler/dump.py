"""Timing the passes, and writing the graph after each into the folder that `AUTOPAR_DUMP` names."""

import contextlib
import itertools
import logging
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch.distributed as dist
from torch import fx

from autopar.errors import UsageError
from autopar.files import expanded
from autopar.ir.graph import Graph, Node, Use

log = logging.getLogger("autopar")

AnyGraph = fx.GraphModule | Graph | Iterable[Node]


class PassLog:
    """The record of one trace. Its dumps lie in a folder of its own, such as `rank0/003-LlamaForCausalLM`."""

    def __init__(self, model_name: str) -> None:
        root = os.environ.get("AUTOPAR_DUMP")
        self._folder = _new_folder(expanded(root), model_name) if root else None
        self._numbers, self._start = itertools.count(), time.perf_counter()

    @property
    def is_dumping(self) -> bool:
        return self._folder is not None

    def finished(self, name: str, graph: AnyGraph) -> None:
        """Note that a pass has made `graph`, in the time since the one before it ended."""
        seconds = time.perf_counter() - self._start
        log.debug("%s took %.3f s", name, seconds)
        if self._folder:
            with _explaining_failure():
                (self._folder / f"{next(self._numbers)}-{name}.txt").write_text(_show_graph(graph), encoding="utf-8")
                with open(self._folder / "seconds.txt", "a", encoding="utf-8") as times:
                    times.write(f"{name} {seconds:.3f}\n")
        self._start = time.perf_counter()


def _show_graph(graph: AnyGraph) -> str:
    """One line for each node, so that the graphs before and after a pass can be diffed."""
    if isinstance(graph, fx.GraphModule):
        return f"{graph.graph}\n"
    return "".join(f"{line}\n" for line in (_phases(graph) if isinstance(graph, Graph) else map(_show_node, graph)))


def _phases(graph: Graph) -> Iterator[str]:
    for phase, nodes in enumerate(graph.phases):
        region = graph.region_at(phase)
        yield f"# {graph.regions[region].name}, {'forward' if phase == region else 'backward'}"
        yield from map(_show_node, nodes)


def _show_node(node: Node) -> str:
    operands = [_show_use(use) for use in node.uses]
    if node.call is None:
        return f"{node.name}: {node.type} = {node.role}({', '.join(operands)})"
    args, kwargs = node.call.bind(operands)
    arguments = ", ".join([*map(str, args), *(f"{name}={value}" for name, value in kwargs.items())])
    return f"{node.name}: {' '.join(map(str, node.call.results))} = {node.call.op}({arguments})"


def _show_use(use: Use) -> str:
    return use.value.name + "".join(f".{view.name}{list(view.results[0].shape)}" for view in use.views)


def _new_folder(root: Path, model_name: str) -> Path:
    parent = root / f"rank{dist.get_rank() if dist.is_initialized() else 0}"
    with _explaining_failure():
        parent.mkdir(parents=True, exist_ok=True)
        folder = parent / f"{len(os.listdir(parent)):03}-{model_name}"
        folder.mkdir(exist_ok=True)
    return folder


@contextlib.contextmanager
def _explaining_failure() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"AUTOPAR_DUMP must name a folder that can be written: {error}") from None
