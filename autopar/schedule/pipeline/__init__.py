"""A step with microbatches or stages: the order of its tasks on each stage, and the messages between stages."""
