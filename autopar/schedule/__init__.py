"""What one device does in a step, and in which order. `lower` makes it; the timer and codegen read it."""
