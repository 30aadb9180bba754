"""Which kind of debugging the script asks for. That is looked up at each call, so it may be turned on midway."""

import os
from enum import StrEnum

import torch

from autopar.errors import UsageError


class Debugging(StrEnum):
    OFF = ""
    PLAIN = "plain"
    NAN = "nan"


def debugging() -> Debugging:
    text = os.environ.get("AUTOPAR_DEBUG", "")
    if not text:
        return Debugging.NAN if torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled() else Debugging.OFF
    if text not in list(Debugging):
        raise UsageError(f"AUTOPAR_DEBUG must be 'plain', 'nan' or empty, not {text!r}")
    return Debugging(text)
