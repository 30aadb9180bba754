"""Under `outputs="auto"`, a model that returns its loss does not return its large tensors too.

A script may test an optional field for None, and skip a term of its loss. So such a field is an `Omitted`, which raises
when it is used. `logits` is not optional, and is None, as it is wherever a loss is fused with the last layer.
"""

import copy
import dataclasses
import operator
from collections.abc import Mapping
from typing import Any, NoReturn

from torch import Tensor

from autopar.errors import UsageError
from autopar.frontend.structure import split
from autopar.integrations.transformers.outputs import is_asked_for

LOGITS = "logits"

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor".split()
_USES = "bool float int index getitem setitem array neg abs invert lt le gt ge".split()


class _NotComputed(UsageError, AttributeError):
    """Code that only looks for tensors in a result, with `hasattr`, passes the field over."""


class Omitted:
    """In place of a field that a call has not computed."""

    def __init__(self, field: str) -> None:
        self._field = field

    def __repr__(self) -> str:
        return f"<{self._field}, which needs outputs='all'>"

    def __reduce__(self) -> Any:
        return Omitted, (self._field,)

    def _refuse(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        raise _NotComputed(
            f"the output `{self._field}` is not computed, as the model returns its loss. Compile it with outputs='all'."
        )

    __getattr__ = _refuse

    @classmethod
    def __torch_function__(cls, _func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        next(x for x in split((args, kwargs), (cls,))[0].references if isinstance(x, cls))._refuse()


for _name in (*_USES, *_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC)):
    setattr(Omitted, f"__{_name}__", Omitted._refuse)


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
    blank = {name: None if name == LOGITS else Omitted(name) for name in large if not is_asked_for(name, fields[name])}
    if dataclasses.is_dataclass(output) and isinstance(output, Mapping):  # its constructor leaves None out of the keys
        return dataclasses.replace(output, **blank), list(blank)
    if isinstance(output, tuple):
        return output._replace(**blank), list(blank)  # type: ignore[attr-defined]
    result = copy.copy(output)
    for name, item in blank.items():
        (operator.setitem if isinstance(result, Mapping) else object.__setattr__)(result, name, item)
    return result, list(blank)
