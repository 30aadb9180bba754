"""A step with microbatches or stages: its tasks, their order on each stage, and the messages between stages."""
