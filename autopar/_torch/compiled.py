"""Parts of a model that the script has given to `torch.compile`."""

import contextlib
import sys
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def without_dynamo() -> Iterator[None]:
    """Meanwhile they run as they were written, and can be traced."""
    if "torch._dynamo" not in sys.modules:
        yield
        return
    with torch._dynamo.config.patch(error_on_nested_fx_trace=False), torch.compiler.set_stance("force_eager"):
        yield
