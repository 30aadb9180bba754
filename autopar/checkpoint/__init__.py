"""Saving and resuming a run, on top of `torch.distributed.checkpoint`, and exporting its weights."""
