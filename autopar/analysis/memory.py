"""The peak memory of a step, by following the storages of the emitted graphs."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import fx
from torch.utils import _pytree as pytree

from autopar import _torch
from autopar.ir.options import Options
from autopar.ir.units import show_bytes


@dataclass(frozen=True)
class Footprint:
    stages: tuple[int, ...]
    """The peak bytes of each stage, and last of the optimizer's step."""
    kinds: dict[str, int]
    """What the highest peak is made of."""

    @property
    def peak(self) -> int:
        return max(self.stages)

    def __str__(self) -> str:
        return ", ".join(f"{kind} {show_bytes(size)}" for kind, size in self.kinds.items() if size)


@dataclass(frozen=True)
class Profile:
    """The memory of one emitted stage."""

    levels: tuple[tuple[int, tuple[int, ...]], ...]
    """At each operator: the bytes that the stage has allocated and not freed, and the inputs last read there."""
    outputs: tuple[int, ...]
    """The bytes that each output holds on to."""


def profile(module: fx.GraphModule) -> Profile:
    """`module` is traced: its nodes have fake values."""
    nodes = list(module.graph.nodes)
    inputs = {key: i for i, node in enumerate(module.graph.find_nodes(op="placeholder")) for key in _storages(node)}
    last: dict[Hashable, int] = dict.fromkeys(inputs, 0)
    for position, node in enumerate(nodes):
        last.update((key, position) for other in (*node.all_input_nodes, node) for key in _storages(other))
    live: dict[Hashable, int] = {}
    levels = []
    for position, node in enumerate(nodes[:-1]):
        live.update((key, size) for key, size in _storages(node).items() if key not in inputs)
        freed = tuple(index for key, index in inputs.items() if last[key] == position)
        levels.append((sum(live.values()) + _scratch(node), freed))
        live = {key: size for key, size in live.items() if last[key] > position}
    return Profile(tuple(levels), tuple(sum(_storages(node).values()) for node in nodes[-1].args[0]))


def optimizer_scratch(sizes: Sequence[int], options: Options, device: str) -> list[int]:
    """How many copies of each trained parameter the optimizer's step holds at its peak."""
    if not sizes or not options.optimizer_bytes(4):
        return [0] * len(sizes)
    if device == "cuda":  # the foreach form makes every denominator at once
        return [1] * len(sizes)
    # The plain form makes two temporaries for one parameter while it still holds the last one's denominator.
    worst = max(range(len(sizes)), key=lambda i: 2 * sizes[i] + (sizes[i - 1] if i else 0))
    return [{worst: 2, worst - 1: 1}.get(i, 0) for i in range(len(sizes))]


class Ledger:
    """The tensors that are alive between stages."""

    def __init__(self, state: dict[str, int]) -> None:
        self._state = state
        self._live: dict[Hashable, tuple[str, int]] = {}
        self._peaks: list[int] = []
        self._kinds: dict[str, int] = {}

    def add(self, key: Hashable, kind: str, size: int) -> None:
        self._live[key] = kind, size

    def free(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            self._live.pop(key, None)

    def run(self, profile: Profile, dying: Sequence[Hashable | None]) -> None:
        """`dying` has the key of each input that nothing reads after this stage."""
        kinds = Counter(self._state)
        for kind, size in self._live.values():
            kinds[kind] += size
        peak = kinds.total()
        for allocated, freed in ((0, ()), *profile.levels):
            if (level := kinds.total() + allocated) > max([sum(self._kinds.values())]):
                self._kinds = {**kinds, "temporaries": allocated}
            peak = max(peak, level)
            for kind, size in (self._live.pop(dying[i]) for i in freed if dying[i] in self._live):
                kinds[kind] -= size
        self.free(dying)
        self._peaks.append(peak)

    def footprint(self) -> Footprint:
        return Footprint(tuple(self._peaks), self._kinds)


def _storages(node: fx.Node) -> dict[Hashable, int]:
    if node.target is _torch.collectives.wait_tensor.default:
        return _storages(node.all_input_nodes[0])
    tensors = [leaf for leaf in pytree.tree_leaves(node.meta.get("val")) if isinstance(leaf, torch.Tensor)]
    return {_torch.storage_id(tensor): tensor.untyped_storage().nbytes() for tensor in tensors}


def _scratch(node: fx.Node) -> int:
    """What an operator allocates and frees by itself."""
    return 0
