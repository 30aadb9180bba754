"""Running a step with microbatches or stages."""
