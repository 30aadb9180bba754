"""The stack of dispatch modes."""

from torch.utils._python_dispatch import _pop_mode_temporarily as without_innermost_mode

__all__ = ["without_innermost_mode"]
