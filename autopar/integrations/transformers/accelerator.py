"""Accelerate's `Accelerator`."""

import contextlib
import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

import accelerate
from torch import nn

from autopar.api import compiled_for_framework
from autopar.runtime.losses import as_share
from autopar.runtime.module import runner_of
from autopar.runtime.runner import Runner
from autopar.runtime.takeover import is_meta
from autopar.runtime.whole import whole, whole_parameters


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """`prepare` compiles each model that is to be trained, with `batch="local"` and the given `options`."""

    def __init__(self, *args: Any, options: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._options = options or {}

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        if evaluation_mode and runner_of(model) is None:
            return super().prepare_model(model, device_placement, evaluation_mode)
        if (self.device_placement if device_placement is None else device_placement) and not is_meta(model):
            model = model.to(self.device)
        model = compiled_for_framework(model, self._options)
        if not hasattr(model.forward, "returns_shares"):
            model.forward = _returning_shares(model)  # type: ignore[method-assign]
        return super().prepare_model(model, False, evaluation_mode=True)  # no DDP

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """Every rank calls it, and gets the whole."""
        return self._whole(super().get_state_dict(model, unwrap))

    def save(self, obj: Any, f: Any, safe_serialization: bool = False) -> None:
        super().save(self._whole(obj), f, safe_serialization)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """The files are those that Accelerate writes under DDP."""
        optimizers: list[Any] = self._optimizers  # type: ignore[has-type]
        states = [self._whole(optimizer.state_dict()) for optimizer in optimizers]
        self._optimizers = [types.SimpleNamespace(state_dict=state.copy) for state in states]
        try:
            return super().save_state(*args, **kwargs)
        finally:
            self._optimizers = optimizers

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        with contextlib.ExitStack() as stack:
            for runner in self._runners:
                stack.enter_context(whole_parameters(runner, keeps=True, writes_back=True))
            super().load_state(*args, **kwargs)

    @property
    def _runners(self) -> list[Runner]:
        return list(filter(None, map(runner_of, self._models)))

    def _whole(self, tree: Any) -> Any:
        return whole(tree, self._runners[0].world) if self._runners else tree


def _returning_shares(model: Any) -> Callable[..., Any]:
    forward, runner = model.forward, runner_of(model)
    assert runner is not None

    @functools.wraps(forward)
    def with_share(*args: Any, **kwargs: Any) -> Any:
        return as_share(runner, kwargs, forward(*args, **kwargs))

    vars(with_share)["returns_shares"] = True
    return with_share
