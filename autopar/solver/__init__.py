"""The integer program, which picks each node's sharding and what is recomputed."""
