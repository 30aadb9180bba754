"""What `autopar run` and the processes under it tell each other, through the environment."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

_VARIABLE = "AUTOPAR_RUN"


def variables_for(options: Mapping[str, Any], receipt: Path) -> dict[str, str]:
    """The environment that passes these options on. A process that uses them creates the file `receipt`."""
    return {_VARIABLE: json.dumps({"options": options, "receipt": str(receipt)})}


def is_launched() -> bool:
    return bool(os.environ.get(_VARIABLE))


def take_options() -> dict[str, Any]:
    """The launcher's options, as defaults for a model that is about to be compiled."""
    if not is_launched():
        return {}
    given = json.loads(os.environ[_VARIABLE])
    with contextlib.suppress(OSError):
        Path(given["receipt"]).touch()
    return dict(given["options"])


def replace_ddp(kind: type) -> None:
    """Under the launcher, make both of torch's names for its DDP class mean `kind`."""
    if is_launched():
        for module in (torch.nn.parallel, torch.nn.parallel.distributed):
            vars(module)["DistributedDataParallel"] = kind
