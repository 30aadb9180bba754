"""Hugging Face's trainers and Accelerate, with a compiled model in place of DDP."""

from autopar.integrations.transformers.accelerator import Accelerator
from autopar.integrations.transformers.loads import ExpertLoads
from autopar.integrations.transformers.trainer import Trainer, adapt

__all__ = ["Accelerator", "ExpertLoads", "Trainer", "adapt"]
