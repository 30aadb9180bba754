"""Hugging Face's trainers and Accelerate, with a compiled model in place of DDP."""

from autopar.huggingface.accelerator import Accelerator
from autopar.huggingface.loads import ExpertLoads
from autopar.huggingface.trainer import Trainer, adapt

__all__ = ["Accelerator", "ExpertLoads", "Trainer", "adapt"]
