"""Lightning's trainer, with a compiled model in place of DDP."""

from autopar.integrations.lightning import Strategy

__all__ = ["Strategy"]
