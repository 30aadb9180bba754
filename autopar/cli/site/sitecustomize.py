"""`autopar run` puts this folder on PYTHONPATH, so Python runs this file in each rank and in each of its children.

It has autopar imported right after torch, and autopar then takes the place of torch's DDP class. The script itself
starts as it would under torchrun, and a process that never imports torch is left alone.
"""

import functools
import importlib
import importlib.util
import os
import sys
from typing import Any


class _AfterTorch:
    """A finder that leaves the search for torch to the others, and adds a step to its loading."""

    def find_spec(self, name: str, *_: Any) -> Any:
        if name != "torch" or "torch" in sys.modules:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)
        if spec is not None:
            spec.loader.exec_module = functools.partial(_load_both, spec.loader.exec_module)
        return spec


def _load_both(load_torch: Any, module: Any) -> None:
    load_torch(module)
    if "autopar" in sys.modules or importlib.util.find_spec("autopar"):
        importlib.import_module("autopar")
    else:
        print(f"autopar: {sys.executable} cannot import autopar, so its DDP is torch's.", file=sys.stderr)


def _run_the_hidden_one() -> None:
    """Run the `sitecustomize` that Python would have found without this folder, which leaves the path."""
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    own = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    else:
        sys.modules[__name__] = own


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterTorch())
    _run_the_hidden_one()
