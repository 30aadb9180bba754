"""A compiler that parallelizes PyTorch models."""

from autopar.analysis.rules import register_rule
from autopar.api import compile, plan
from autopar.checkpoint.run import load, save
from autopar.errors import AutoparError, CaptureError, InfeasibleError, PlanError, UsageError
from autopar.ir.hardware import Hardware
from autopar.planning.plan import Plan
from autopar.runtime.cards import default_to_own_card

__version__ = "0.1.0"

__all__ = [
    "AutoparError",
    "CaptureError",
    "Hardware",
    "InfeasibleError",
    "Plan",
    "PlanError",
    "UsageError",
    "compile",
    "load",
    "plan",
    "register_rule",
    "save",
]

default_to_own_card()
