"""`metrics`."""

from torch import nn

from autopar.errors import UsageError
from autopar.report.measured import Metrics
from autopar.runtime.module import CompiledModule
from autopar.runtime.monitor.summary import summarize


def metrics(model: nn.Module, by_region: bool = False) -> Metrics:
    """What a compiled model's last steps measured, beside its plan.

    It does not communicate or wait for the device, so any rank may call it by itself, as often as it logs.
    """
    if not isinstance(model, CompiledModule):
        raise UsageError(
            f"metrics() takes what `compile` or `DistributedDataParallel` returns, not a {type(model).__name__}"
        )
    runner = model._autopar_runner
    return summarize(runner.recorder, model.plan, runner.world, by_region)
