"""`generate()` of transformers, with its forward passes as planned graphs that share a sharded cache."""
