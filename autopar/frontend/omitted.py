"""Under `outputs="auto"`, a model that returns its loss does not return its large tensors too.

A script may test an optional field for None, and skip a term of its loss. So such a field is an `Omitted`, which raises
when it is used. `logits` is not optional, and is None, as it is wherever a loss is fused with the last layer.
"""

import copy
import dataclasses
import operator
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from autopar.errors import UsageError
from autopar.frontend.origin import is_script
from autopar.frontend.raw_copies import raw_entries, with_items
from autopar.frontend.structure import split
from autopar.integrations.transformers.outputs import is_asked_for

LOGITS = "logits"

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor".split()
_USES = "bool float int index len getitem setitem array neg abs invert eq ne lt le gt ge".split()
_COPIES = ("detach", "clone", "cpu", "to", "float")


class _NotComputed(UsageError, AttributeError):
    """Code that only looks for tensors in a result, with `hasattr`, passes the field over."""


class Omitted:
    """In place of a field that a call has not computed. A script can tell it from a scalar, and pass it around."""

    def __init__(self, field: str, kind: type, attributes: frozenset[str], ndim: int | None) -> None:
        """`attributes` are those that the field would have, and a tensor has not. Only a tensor has an `ndim`."""
        self._field, self._kind, self._attributes, self._ndim = field, kind, attributes, ndim

    @staticmethod
    def of(field: str, item: Any) -> "Omitted":
        if isinstance(item, Tensor):
            return Omitted(field, Tensor, frozenset(), item.ndim)
        return Omitted(field, type(item), frozenset(dir(item)).difference(dir(Tensor)), None)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks for this. A script that sums the tensors of a result must not pass one over."""
        frame = sys._getframe(1)
        frame = frame.f_back or frame if frame.f_code is torch.is_tensor.__code__ else frame
        return self._kind if is_script(frame.f_code.co_filename) else Omitted

    def __repr__(self) -> str:
        return f"<{self._field}, which needs outputs='all'>"

    def __reduce__(self) -> Any:
        return Omitted, (self._field, self._kind, self._attributes, self._ndim)

    @property
    def _reason(self) -> str:
        return (
            f"the output `{self._field}` is not computed, as the model returns its loss. Compile it with outputs='all'."
        )

    def _refuse(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        raise UsageError(self._reason)

    def __getattr__(self, name: str) -> Any:
        if self._ndim is not None and name in ("ndim", "dim"):
            return self._ndim if name == "ndim" else lambda: self._ndim
        if self._ndim is not None and name in _COPIES:
            return lambda *_args, **_kwargs: self
        raise (UsageError if name in self._attributes and not name.startswith("_") else _NotComputed)(self._reason)

    @classmethod
    def __torch_function__(cls, _func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        next(x for x in split((args, kwargs), (cls,))[0].references if isinstance(x, cls))._refuse()


for _name in (*_USES, *_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC)):
    setattr(Omitted, f"__{_name}__", Omitted._refuse)


def _blanked(output: dict[str, Any], blank: dict[str, Any]) -> Any:
    """Of a dict that is a dataclass. As in its constructor a None loses its key, unless `output[1]` would move on."""
    entries = raw_entries(output) | blank
    kept = {name: item for name, item in entries.items() if item is not None}
    has_moved = any(name not in blank and name != old for name, old in zip(kept, entries, strict=False))
    return with_items(output, entries if has_moved else kept, vars(output) | blank)


def scalars_only(output: Any) -> tuple[Any, list[str]]:
    """If `output` has a scalar `loss` to differentiate, omit the fields that hold larger tensors, and name them."""
    if isinstance(output, Mapping):
        fields = dict(output)
    elif isinstance(output, tuple) and hasattr(output, "_asdict"):
        fields = output._asdict()
    elif dataclasses.is_dataclass(output):
        fields = {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    else:
        fields = {} if isinstance(output, Tensor) else getattr(output, "__dict__", {})
    loss = fields.get("loss")
    if not (isinstance(loss, Tensor) and loss.ndim == 0 and loss.requires_grad):
        return output, []
    large = (name for name, item in fields.items() if any(tensor.ndim for tensor in split(item)[1]))
    blank = {
        name: None if name == LOGITS else Omitted.of(name, fields[name])
        for name in large
        if not is_asked_for(name, fields[name])
    }
    if dataclasses.is_dataclass(output) and isinstance(output, Mapping):
        is_dict = isinstance(output, dict)
        return _blanked(output, blank) if is_dict else dataclasses.replace(output, **blank), list(blank)
    if isinstance(output, tuple):
        return output._replace(**blank), list(blank)  # type: ignore[attr-defined]
    result = copy.copy(output)
    for name, item in blank.items():
        (operator.setitem if isinstance(result, Mapping) else object.__setattr__)(result, name, item)
    return result, list(blank)
