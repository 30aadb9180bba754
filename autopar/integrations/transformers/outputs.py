"""What transformers' outputs tell about the script."""

from typing import Any


def is_asked_for(name: object, item: Any) -> bool:
    """Whether a model's output has this field only because the script has asked for it."""
    return isinstance(item, tuple) and str(name).endswith(("hidden_states", "attentions"))
