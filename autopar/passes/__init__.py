"""Functions from a graph to a graph. `lift` makes the first one from the captured FX graph."""
