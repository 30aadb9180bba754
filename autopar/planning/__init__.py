"""The compiler's front half: `trace` a call, `make_plan` for its graph, and `bind` a plan to a graph."""
