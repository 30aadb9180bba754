"""Local rewrites of emitted FX graphs, which save calls, copies or memory traffic."""
