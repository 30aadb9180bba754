"""A Lightning strategy that compiles the `LightningModule`, in place of wrapping it in DDP."""

import contextlib
import inspect
import logging
import operator
import signal
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor, nn
from torch.optim import Optimizer

from autopar import _torch
from autopar.distributed.preemption import listening
from autopar.integrations.frameworks import compiled_for_framework, ddp_of, figures_to_log
from autopar.integrations.transformers.packing import call_module
from autopar.runtime.losses import as_share
from autopar.runtime.module import original
from autopar.runtime.runner import Runner
from autopar.runtime.takeover import is_meta
from autopar.runtime.whole import whole

log = logging.getLogger("autopar")

_LAUNCHING = inspect.signature(DDPStrategy).parameters.keys() - {"timeout", "kwargs"}


class Strategy(DDPStrategy):
    """A strategy that takes the options of `autopar.compile`, and `DDPStrategy`'s own, such as `start_method`.

    What is compiled is the module's `forward`, and its one submodule with parameters if it has only one. Anything else
    that a step calls runs uncompiled, on gathered weights.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**{name: item for name, item in options.items() if name in _LAUNCHING})
        self._options = {name: item for name, item in options.items() if name not in _LAUNCHING}
        self._routes: list[_Routed] = []
        self._training: contextlib.ExitStack | None = None
        self.compiled: Any = None
        """The compiled module, with its `plan`."""

    @property
    def _runner(self) -> Runner:
        return self.compiled._autopar_runner  # type: ignore[no-any-return]

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None and isinstance(self.model, LightningModule)
        self.accelerator.setup(trainer)
        if trainer.state.fn == TrainerFn.FITTING and self._layer_sync:
            self.model = self._layer_sync.apply(self.model)
        self.precision_plugin.convert_module(self.model)
        if not is_meta(self.model):
            self.model_to_device()
        if self.compiled is None or original(self.model) is not self._runner.model:
            self.compiled = compiled_for_framework(self.model, self._options)
        if ddp := ddp_of(self.compiled):  # Lightning starts each run from the first rank's state
            ddp.broadcast_state(ddp.shares_buffers or trainer.state.fn != TrainerFn.FITTING)
            if self._ddp_comm_hook:
                ddp.register_comm_hook(self._ddp_comm_state, self._ddp_comm_hook)
        runner = ddp.runner if ddp else self._runner
        self._routes += [_Routed(runner, module) for module in _entries(self._runner.model)]
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._prepare_step()
        self._log_figures()
        return super().training_step(*args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        self._prepare_step()
        return super().validation_step(*args, **kwargs)

    def _log_figures(self) -> None:
        assert self.lightning_module is not None
        trainer: Any = self.lightning_module.trainer
        if trainer.loggers and trainer._logger_connector.should_update_logs and self.is_global_zero:
            for logger in trainer.loggers:
                logger.log_metrics(figures_to_log(self.compiled), trainer.fit_loop.epoch_loop._batches_that_stepped)

    def _prepare_step(self) -> None:
        """While it fits, Lightning makes each step one call of DDP. A `backward()` inside that does not sync."""
        module, ddp = self.lightning_module, ddp_of(self.compiled)
        assert module is not None
        if ddp and module.trainer.state.fn == TrainerFn.FITTING:
            with contextlib.nullcontext() if module.automatic_optimization else ddp.no_sync():
                ddp.prepare_call()
            with ddp.no_sync():
                ddp.prepare_backward()

    def pre_backward(self, closure_loss: Tensor) -> None:
        """Before each of Lightning's own backward passes, of which a manual step may have several."""
        if ddp := ddp_of(self.compiled):
            ddp.prepare_backward()

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with ddp.no_sync() if (ddp := ddp_of(self.compiled)) else contextlib.nullcontext():
            yield

    def on_train_start(self) -> None:
        """Take the place of Lightning's signal handlers, which communicate and save wherever a rank happens to be."""
        super().on_train_start()
        assert self.lightning_module is not None
        trainer: Any = self.lightning_module.trainer
        self._training = contextlib.ExitStack()
        take_signal = self._training.enter_context(listening(trainer._signal_connector._original_handlers))
        # A parent that has spawned the ranks would wait for their results, unless they fail.
        trainer.callbacks.append(callback := _SaveAndStop(take_signal, int(self._start_method != "popen")))
        self._training.callback(lambda: trainer.callbacks.remove(callback))

    def teardown(self) -> None:
        if self._training:
            self._training.close()
            self._training = None
        while self._routes:
            self._routes.pop().remove()
        super().teardown()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return whole(super().lightning_module_state_dict(), self._runner.world, self.is_global_zero)  # type: ignore[no-any-return]

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return whole(super().optimizer_state(optimizer), self._runner.world, self.is_global_zero)  # type: ignore[no-any-return]


class _SaveAndStop(Callback):
    """After the step at which the ranks learn of a signal, saves the checkpoint that `ckpt_path="hpc"` names."""

    def __init__(self, take_signal: Callable[[], signal.Signals | None], exit_code: int) -> None:
        self._take_signal, self._exit_code = take_signal, exit_code

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if trainer.fit_loop._should_accumulate() or not (received := self._take_signal()):
            return
        if trainer.is_global_zero:
            log.warning("autopar: %s has come. Saving step %d, and stopping.", received.name, trainer.global_step)
        cluster = trainer.strategy.cluster_environment
        if isinstance(cluster, SLURMEnvironment) and cluster.auto_requeue and received == cluster.requeue_signal:
            trainer._signal_connector._slurm_sigusr_handler_fn(received, None)  # it saves, and requeues the job
        else:
            trainer.save_checkpoint(trainer._checkpoint_connector.hpc_save_path(trainer.default_root_dir))
        raise SIGTERMException(self._exit_code)


def _entries(module: nn.Module) -> list[nn.Module]:
    networks = [child for child in module.children() if next(child.parameters(), None) is not None]
    has_one = len(networks) == 1 and type(networks[0]).forward is not nn.Module.forward
    return [module, *networks] if has_one else [module]


class _Routed:
    """Takes the place of a module's `forward`, which then runs as a compiled program, unless it is being traced."""

    def __init__(self, runner: Runner, module: nn.Module) -> None:
        self._runner, self._module, self._own = runner, module, vars(module).get("forward")
        self.__wrapped__: Callable[..., Any] = module.forward
        self._is_running = False
        module.forward = self  # type: ignore[method-assign]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_running or _torch.is_under_dispatch_mode() or self._runner.is_bypassed:
            return self.__wrapped__(*args, **kwargs)
        self._is_running = True
        try:
            call = self._runner, self._module, args, kwargs
            return as_share(*call, call_module(*call))
        finally:
            self._is_running = False

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle of the module gets its plain `forward`."""
        return operator.getitem, ((self.__wrapped__,), 0)

    def remove(self) -> None:
        del self._module.forward
        if self._own:
            vars(self._module)["forward"] = self._own
