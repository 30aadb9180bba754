"""The weights that transformers ties when it builds a model. One that a script has tied, it loads by each name."""

from typing import Any


def tied_on_loading(model: Any) -> dict[str, str] | None:
    """By name, the weight that `from_pretrained` ties each to. None if the model is not one of transformers'."""
    if not hasattr(type(model), "get_expanded_tied_weights_keys"):
        return None
    return dict(model.get_expanded_tied_weights_keys(all_submodels=True))
