"""The arithmetic of a shared cap: what each model claims, and what that leaves to one of them.

A model's own step has the others' state beside it. Between its forward and its backward pass, other models and the loss
may run too, on top of the activations that it keeps:

    |-- student forward --|-- teacher --|-- loss --|-- student backward --|-- optimizer --|
                          |-------- between -------|
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from autopar.compiler.planning import Room
from autopar.ir.plan import PlanData

UNSEEN_SHARE = 0.1
"""Of the cap: what a model leaves, if it can, for the call of another that has not been planned yet."""


class Squeeze(IntEnum):
    """How far a model has given way to the others."""

    FREE = 0
    SHARDED = 1
    OFFLOADED = 2


@dataclass(frozen=True)
class Needs:
    """The bytes that a model takes on one device."""

    parameters: int = 0
    state: int = 0
    """What else stays between its calls: the optimizer's state, buffers, and the inputs and outputs."""
    gradients: int = 0
    waiting: int = 0
    """All that it holds at the end of a forward pass that has a backward one."""
    peak: int = 0
    """Zero until it has a plan."""

    @staticmethod
    def of(plan: PlanData, outputs: int, trained_share: float) -> "Needs":
        """`trained_share` is the share of the parameters' bytes that get gradients and optimizer state."""
        kinds, phases = plan.predicted.memory, list(plan.predicted.stage_peaks) or [plan.peak_memory]
        phases[last := len(phases) // 2 - 1] -= plan.options.outside.between
        unused = 0 if trained_share else kinds.get("optimizer", 0)
        state = outputs + sum(kinds.get(kind, 0) for kind in ("optimizer", "error feedback", "inputs and buffers"))
        gradients = int(kinds.get("parameters", 0) * trained_share)
        if plan.options.accumulate > 1:
            state, gradients = state + gradients, 0
        waiting = phases[last] if plan.model.grad else 0
        return Needs(kinds.get("parameters", 0), state - unused, gradients, waiting, max(phases) - unused)

    def __or__(self, other: "Needs") -> "Needs":
        return Needs(*map(max, vars(self).values(), vars(other).values()))

    @property
    def resting(self) -> int:
        return self.parameters + self.state

    @property
    def rise(self) -> int:
        """What a call adds to the resting bytes."""
        return max(0, self.peak - self.resting)

    def on_top_of(self, base: "Needs") -> "Needs":
        """Its own, with the state and the peak of a `base` that its plans do not count."""
        waiting, peak = self.waiting and self.waiting + base.state, self.peak and self.peak + base.peak
        return replace(self, state=self.state + base.state, waiting=waiting, peak=peak)

    def with_parameters(self, size: int) -> "Needs":
        """With all but so many bytes of the parameters gone from the device."""
        saved = max(0, self.parameters - size)
        waiting, peak = (max(0, level - saved) for level in (self.waiting, self.peak))
        return replace(self, parameters=self.parameters - saved, waiting=waiting, peak=peak)


@dataclass(frozen=True)
class Claim:
    """What the other models of a device need to know of one."""

    key: Hashable
    """The same on all ranks."""
    name: str
    cap: int | None
    """Its `memory`."""
    needs: Needs
    is_frozen: bool
    least_parameters: Mapping[Squeeze, int]
    """The bytes that would stay on the device, for each way in which it can still give way."""
    inside: frozenset[Hashable]
    """The models that have been called between its forward and backward passes."""
    loss: int
    """The most that the script's own code has added there."""
    lingering: int
    """What that code has left behind for the rest of the step."""
    is_cornered: bool
    """Whether its plan needs more than the others had left, as there is no smaller one."""

    def squeezed(self, level: Squeeze) -> "Claim":
        sizes = [size for each, size in self.least_parameters.items() if each <= level]
        return replace(self, needs=self.needs.with_parameters(min(sizes))) if sizes else self

    def beside(self, other: "Claim") -> int:
        """The bytes that it holds while the `other` runs. Only trained models meet each other's gradients."""
        needs = self.needs
        held = needs.resting + (0 if other.is_frozen else needs.gradients)
        return self.lingering + max(held, needs.waiting if other.key in self.inside else 0)


def room_for(own: Claim, others: Sequence[Claim], cap: int, guesses: bool = False) -> Room:
    """What the others leave of the cap. If it `guesses`, those without a plan get a share too."""
    rises = [x.needs.rise for x in others if x.key in own.inside or x.is_cornered]
    if guesses and not all(x.needs.peak for x in others):
        rises.append(int(UNSEEN_SHARE * cap))
    between = 0 if own.is_frozen and not own.inside else max([own.loss, *rises])
    return Room(cap - own.lingering - sum(x.beside(own) for x in others), max(own.loss, between))


def fits(own: Claim, others: Sequence[Claim], cap: int) -> bool:
    """Whether a model's plans keep to the cap beside the others. One without a plan has nothing to keep to."""
    room, needs = room_for(own, others, cap), own.needs
    return not needs.peak or max(needs.peak, needs.waiting and needs.waiting + room.between) <= room.cap


def least_beside(others: Sequence[Claim], devices: int) -> int:
    """The bytes that the others hold even if they give way as far as they can."""

    def least(claim: Claim) -> int:
        needs = claim.squeezed(Squeeze.OFFLOADED).needs
        if claim.is_frozen or claim.is_cornered or not needs.parameters:
            return needs.resting
        return needs.resting // devices

    return sum(map(least, others))
