"""Hugging Face's trainers and Accelerate, with a compiled model in place of DDP, and loading in shards."""

from autopar.integrations.transformers.accelerator import Accelerator
from autopar.integrations.transformers.loads import ExpertLoads
from autopar.integrations.transformers.pretrained import from_pretrained
from autopar.integrations.transformers.trainer import Trainer, adapt

__all__ = ["Accelerator", "ExpertLoads", "Trainer", "adapt", "from_pretrained"]
