"""Pure forms of other libraries' operators that write to their arguments, as flash-attn's backward does.

lib::backward(Tensor grad, Tensor(a!) dq) -> Tensor
autopar_pure::lib_backward(Tensor grad, Tensor dq) -> (Tensor, Tensor)    the second result is the new dq
"""

import functools
import re
from typing import Any

import torch

from autopar import _torch

_library = torch.library.Library("autopar_pure", "FRAGMENT")


def written_by(op: Any) -> list[Any]:
    """The arguments in an operator's schema that it writes to."""
    return [each for each in _torch.schema(op).arguments if each.alias_info and each.alias_info.is_write]


def pure_form(op: Any) -> Any:
    """The operator's pure form. That is itself if it is pure already, or torch's own, or writes to a list."""
    if not isinstance(op, _torch.OpOverload) or op.namespace in ("aten", "autopar", "c10d", "_c10d_functional"):
        return op
    types = [str(each.type) for each in (*_torch.schema(op).returns, *written_by(op))]
    return _defined(op) if written_by(op) and not any("List" in type for type in types) else op


@functools.cache
def _defined(op: Any) -> Any:
    schema, name = _torch.schema(op), str(op).removesuffix(".default").replace(".", "_")
    arguments = re.sub(r"(?<=Tensor)\(\w+!?\)", "", str(schema).rpartition(" -> ")[0]).partition("(")[2]
    types = [str(each.type).replace("Optional[Tensor]", "Tensor?") for each in (*schema.returns, *written_by(op))]
    _library.define(f"{name}({arguments} -> ({', '.join(types)})")

    def run(*args: Any, **kwargs: Any) -> Any:
        named = _torch.named_arguments(op, args, kwargs)
        copies = {each.name: None if (x := named[each.name]) is None else x.clone() for each in written_by(op)}
        returned = op(**named | copies)
        results = (*([returned] if len(schema.returns) == 1 else returned or ()), *copies.values())
        return results if len(results) > 1 else results[0]

    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"autopar_pure::{name}", run, lib=_library)
    return getattr(torch.ops.autopar_pure, name).default
