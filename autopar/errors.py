"""Every error that autopar raises on purpose."""


class AutoparError(Exception):
    """Base class of autopar's errors."""


class UsageError(AutoparError, ValueError):
    """An argument is wrong, or a compiled model is used in a way that cannot give the right result."""


class CaptureError(AutoparError):
    """The model cannot be traced into one graph."""


class Uncompilable(CaptureError):
    """No graph can stand for a call. Where its options allow, a compiled model runs that call in plain PyTorch."""


class KeepsAlive(Uncompilable):
    """A trace would keep an object alive that the model holds only weakly."""


class RaisesLate(Uncompilable):
    """The model raises on this call's values, after it has changed something. The cause is the model's own error."""


class NotAGraph(Uncompilable):
    """So much of the model goes by values that tracing it would cost far more than it gains. It is not tried again."""


class NonFiniteError(AutoparError, RuntimeError):
    """Under `AUTOPAR_DEBUG=nan` or `detect_anomaly()`: a pass has made a NaN or an infinity."""


class VerificationError(AutoparError):
    """Under `verify=True`: a program's results are not plain PyTorch's."""


class PlanError(AutoparError):
    """A plan is damaged, from a newer format, or for another model or mesh."""


class NeedsStaticShapes(PlanError):
    """No one plan holds for all values of a graph's symbolic sizes. The call is then compiled for its own sizes."""


class InfeasibleError(AutoparError):
    """No plan fits the memory cap. `min_memory` is a cap, in bytes, that one does fit."""

    def __init__(self, message: str, min_memory: int) -> None:
        super().__init__(message, min_memory)
        self.min_memory = min_memory

    def __str__(self) -> str:
        return str(self.args[0])


class CannotSplit(UsageError):
    """A call cannot run as microbatches, or as the stages of a pipeline."""


class UnequalLengths(UsageError):
    """A call cannot run with the ranks at lengths of their own."""

    reason: str
    shapes: tuple[tuple[tuple[int, ...], ...], ...]
    """Those of the call's tensors at each rank's lengths."""
