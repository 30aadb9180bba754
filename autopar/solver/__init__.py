"""From a graph to decisions: how each node is split, and what is recomputed."""
