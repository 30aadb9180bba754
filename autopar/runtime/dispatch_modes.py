"""A `TorchDispatchMode` around a call gets the program's operators, which are not the model's.

One that counts them is meant to see those. One that changes their results would change other things than it means to.
"""

import ast
import functools
import inspect
import re
import textwrap
from collections.abc import Callable
from typing import Any

_IN_PLACE = re.compile(r"[a-z].*_")


@functools.lru_cache(maxsize=64)
def only_watches(dispatch: Callable[..., Any]) -> bool:
    """Whether the source of a `__torch_dispatch__` returns only `func(*args, **kwargs)`, untouched."""
    try:
        method = ast.parse(textwrap.dedent(inspect.getsource(dispatch))).body[0]
        _, func, _, args, kwargs = inspect.signature(dispatch).parameters
    except (OSError, SyntaxError, ValueError):  # it has no source, or other parameters
        return False
    keywords = [kwargs, *(form.format(kwargs) for form in ("{0} or {{}}", "{0} if {0} else {{}}"))]
    calls = {f"{func}(*{args}, **{each})" for each in keywords}
    nodes = list(ast.walk(method))
    values = {id(x): ast.unparse(node.value) for node in nodes if isinstance(node, ast.Assign) for x in node.targets}

    def assigned_to(name: str) -> set[str | None]:
        """The text of each value. None stands for one that is computed in place, unpacked or set by its index."""
        stores = [x for x in nodes if isinstance(x, ast.Name | ast.Subscript) and isinstance(x.ctx, ast.Store)]
        own = [x for x in stores if ast.unparse(x).partition("[")[0] == name]
        return {values.get(id(x)) if isinstance(x, ast.Name) else None for x in own}

    returned = {ast.unparse(x.value) for x in nodes if isinstance(x, ast.Return) and x.value} - {"NotImplemented"}
    results = set[str | None]().union(*(assigned_to(x) or {x} for x in returned))
    changes_operands = assigned_to(func) or assigned_to(args) or assigned_to(kwargs) - {*keywords, "{}"}
    writes = any(isinstance(x, ast.Call) and _IN_PLACE.fullmatch(getattr(x.func, "attr", "")) for x in nodes)
    return results <= calls and not changes_operands and not writes
