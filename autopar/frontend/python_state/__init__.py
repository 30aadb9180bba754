"""The Python objects that a forward pass reads and writes, and the checks that a trace still holds for them."""
