"""A trainer that is asked to end saves a checkpoint first."""

import logging
import signal
from collections.abc import Callable
from typing import Any

import transformers

log = logging.getLogger("autopar")


class SaveAndStop(transformers.TrainerCallback):  # type: ignore[misc]
    """Ends the training after the step at which the ranks learn of a signal. It must be the last callback."""

    def __init__(self, take_signal: Callable[[], signal.Signals | None]) -> None:
        self._take_signal, self._has_stopped = take_signal, False

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not (received := self._take_signal()) or control.should_training_stop:
            return
        if state.is_world_process_zero:
            log.warning("autopar: %s has come. Saving step %d, and stopping.", received.name, state.global_step)
        self._has_stopped = control.should_save = control.should_training_stop = True
        control.should_evaluate = False

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """The run is not over, so the trainer must not go back to its best checkpoint, and delete the others."""
        if self._has_stopped:
            control.should_save = control.should_evaluate = False
            state.best_model_checkpoint = None
