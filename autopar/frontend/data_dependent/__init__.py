"""Code whose course depends on tensors' values: guards, rolled loops, and functions that run in plain PyTorch."""
