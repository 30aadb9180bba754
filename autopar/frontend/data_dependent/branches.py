"""What a plain function may change on other values than its trial's. The runtime must see that, to undo it."""

from collections.abc import Iterator, Sequence
from types import FunctionType

from torch import Tensor, nn

from autopar.frontend.data_dependent.invocation import Invocation
from autopar.frontend.origin import is_script
from autopar.frontend.python_state.namespaces import ATOMS, NUMBERS
from autopar.frontend.python_state.reads import Reader, Reads, mentions


def count_other_branches(model: nn.Module, reader: Reader, calls: Sequence[Invocation]) -> None:
    """After a trace: count as run the functions that the script's code names, and as read the modules' objects."""
    modules = list(dict.fromkeys(module for call in calls for module in call.modules))
    reads, count = reader.reads(()), 0
    while any(call.runs_script for call in calls) and len(reads.codes) > count:
        for function in _named_functions(reads, modules):
            reader.count_as_run(function)
        reads, count = reader.reads(()), len(reads.codes)
    runs_script = any(call.runs_script for call in calls)
    for module in dict.fromkeys((*modules, *(model.modules() if runs_script else ()))):
        for name in reads.script_names & vars(module).keys():
            if not isinstance(vars(module)[name], (*ATOMS, *NUMBERS, Tensor)):
                reader.count_as_read(module, name)


def _named_functions(reads: Reads, modules: Sequence[nn.Module]) -> Iterator[FunctionType]:
    """Those of the script's that its code names as globals, or that are methods or attributes of these modules."""
    kinds, names = dict.fromkeys(map(type, modules)), sorted(reads.script_names | {"forward"})
    found = [getattr(kind, name, None) for kind in kinds for name in names]
    found += [vars(module).get(name) for module in modules for name in names]
    for code, namespace in zip(reads.codes, reads.namespaces, strict=True):
        if is_script(code.co_filename):
            found += map(namespace.get, mentions(code).globals)
    return (x for x in found if isinstance(x, FunctionType) and is_script(x.__code__.co_filename))
