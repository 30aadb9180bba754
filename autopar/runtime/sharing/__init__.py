"""How ranks that each run programs of their own (runtime/replica.py) share weights and gradients."""
