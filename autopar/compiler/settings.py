"""What `compile` or `plan` was asked for."""

from dataclasses import dataclass, replace

import torch

from autopar.frontend.capture import current_mode
from autopar.frontend.captured import Mode
from autopar.ir.hardware import Hardware
from autopar.ir.mesh import Mesh
from autopar.ir.options import Options
from autopar.ir.pins import Storage
from autopar.planner.plan import Plan


@dataclass(frozen=True)
class Settings:
    """All that the compiler is told about a model, apart from its calls."""

    mesh: Mesh | int
    """A shape, or a number of devices if the planner is to choose the shape."""
    options: Options
    pins: Storage
    hardware: Hardware | None
    """None if it is to be measured."""
    given: Plan | None = None
    """A stored plan. Its own call runs under it, and other calls keep to its layouts."""
    spare: int = 0
    """Bytes that the first plan leaves free if it can, as a later one with its layouts needs them."""
    is_decoding: bool = False
    """Whether the calls are the prompt and the tokens of `generate()`."""
    verify: bool = False
    """Whether each new program is compared with plain PyTorch."""
    tune: bool = False
    """Whether the first plan that trains is timed against its rivals."""

    def mode(self, device: torch.device, grad: bool, target: str) -> Mode:
        """The mode of a call whose tensors are on `device`, under the caller's autocast.

        Its graph is for the kind of device that a given plan is for, or else for `target`.
        """
        kind = self.given.model.device if self.given else target
        return replace(current_mode(self.options, device, grad), device=kind, is_decoding=self.is_decoding)

    def planned_mode(self, device: torch.device, grad: bool, target: str) -> Mode:
        """The same for a plan alone: the model is traced as if it lay on the kind of device that the plan is for."""
        kind = self.given.model.device if self.given else target
        mode = current_mode(self.options, device if device.type == kind else kind, grad, autocast_of=device.type)
        return replace(mode, is_decoding=self.is_decoding)
