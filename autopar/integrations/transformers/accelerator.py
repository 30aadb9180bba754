"""Accelerate's `Accelerator`."""

import contextlib
from collections.abc import Mapping
from typing import Any

import accelerate
from torch import nn

from autopar.integrations.frameworks import compiled_for_framework, ddp_of, unwrapped, wrapped
from autopar.runtime.module import runner_of
from autopar.runtime.takeover import is_meta
from autopar.runtime.whole import whole_parameters


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """`prepare` compiles each model that is to be trained, with the given `options`."""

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
        buffers = {"broadcast_buffers": self.ddp_handler.broadcast_buffers} if self.ddp_handler else {}
        model = compiled_for_framework(model, self._options, ddp_arguments=buffers)
        if ddp_of(model) is None and (runner := runner_of(model)):
            runner.returns_shares = True
        prepared = super().prepare_model(model, False, evaluation_mode=True)  # no DDP
        return prepared if evaluation_mode or ddp_of(model) is None else wrapped(model)

    def unwrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return super().unwrap_model(unwrapped(model), *args, **kwargs)

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        with contextlib.ExitStack() as stack:
            for runner in filter(None, map(runner_of, self._models)):
                stack.enter_context(whole_parameters(runner, keeps=True, writes_back=True))
            super().load_state(*args, **kwargs)
