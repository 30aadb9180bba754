"""A compiler that parallelizes PyTorch models."""

import importlib
from types import ModuleType

from autopar.analysis.rules import register_rule
from autopar.api import compile, plan
from autopar.checkpoint.run import load, save, save_in_background
from autopar.ddp import DistributedDataParallel
from autopar.distributed.gpus import default_to_own_gpu
from autopar.distributed.launched import replace_ddp
from autopar.distributed.preemption import should_stop
from autopar.distributed.slurm import join_other_tasks
from autopar.errors import (
    AutoparError,
    CaptureError,
    InfeasibleError,
    NonFiniteError,
    PlanError,
    UsageError,
    VerificationError,
)
from autopar.ir.hardware import Hardware
from autopar.monitoring import metrics
from autopar.planner.plan import Plan
from autopar.report.measured import Metrics

__version__ = "0.1.0"

__all__ = [
    "AutoparError",
    "CaptureError",
    "DistributedDataParallel",
    "Hardware",
    "InfeasibleError",
    "Metrics",
    "NonFiniteError",
    "Plan",
    "PlanError",
    "UsageError",
    "VerificationError",
    "compile",
    "load",
    "metrics",
    "plan",
    "register_rule",
    "save",
    "save_in_background",
    "should_stop",
]

join_other_tasks()
default_to_own_gpu()
replace_ddp(DistributedDataParallel)


def __getattr__(name: str) -> ModuleType:
    """The adapters import their frameworks, so each is imported only when it is first used."""
    if name not in ("huggingface", "lightning"):
        raise AttributeError(f"module 'autopar' has no attribute {name!r}")
    return importlib.import_module(f"autopar.{name}")
