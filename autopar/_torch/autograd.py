"""The autograd engine and version counters."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import torch


def next_autograd_number() -> int:
    """Autograd numbers its nodes in the order that the forward pass makes them."""
    return torch.autograd._get_sequence_nr()


def autograd_number(function: Any) -> int:
    """Of a node of the autograd graph. The backward pass runs them from the highest down."""
    return function._sequence_nr()  # type: ignore[no-any-return]


def running_autograd_number() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def running_autograd_node() -> Any:
    return torch._C._current_autograd_node()


def saved_by(node: Any) -> Iterator[torch.Tensor]:
    """The tensors that a node of the autograd graph has saved, less those that it could no longer read."""
    for name in (name for name in dir(type(node)) if name.startswith(("_saved_", "saved_tensors"))):
        with contextlib.suppress(RuntimeError):
            item = getattr(node, name)
            yield from (x for x in (item if isinstance(item, tuple) else (item,)) if isinstance(x, torch.Tensor))


def will_store(node: Any) -> bool:
    """From inside a backward pass: whether this node of a leaf stores its gradient, unlike under `autograd.grad`."""
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # the leaf is among the inputs of `autograd.grad`
        return False


def count_hooks(leaf: torch.Tensor) -> int:
    """On a leaf's gradient, before it is stored and after."""
    return len(leaf._backward_hooks or ()) + len(leaf._post_accumulate_grad_hooks or ())


def count_storing_hooks(leaf: torch.Tensor) -> int:
    """Those that run after a leaf's gradient is stored."""
    return len(leaf._post_accumulate_grad_hooks or ())


def edges_with_hooks(function: Any) -> list[int]:
    """The places among a node's `next_functions` of the leaves' nodes that have hooks.

    Such a node lives only while it is held, so only those that Python holds are looked at.
    """
    edges = (*function.next_functions, (object(), 0))
    *counts, least = [sys.getrefcount(edge[0]) for edge in edges]
    held = ((index, edges[index][0]) for index, count in enumerate(counts) if count > least)
    return [index for index, node in held if hasattr(node, "variable") and any(_tables(node))]


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def backward_number() -> int:
    """From inside a backward pass: a number that no other has."""
    return torch._C._current_graph_task_id()


def hooks_of(tensor: torch.Tensor) -> Any:
    return tensor._backward_hooks


def spare_hooks_none(node: Any) -> None:
    """From now on the hooks of this node's leaf are skipped if it gets no gradient. Autograd would pass them None."""
    hooks = (hooks_of(node.variable) if hasattr(node, "variable") else None) or {}
    for key, hook in hooks.items():
        hooks[key] = hook if isinstance(hook, _UnlessNone) else _UnlessNone(hook)


def spare_storing_hooks_none(node: Any) -> None:
    """From inside a backward pass: the same for the hooks that run once a gradient is stored, in this pass."""
    hooks = node.variable._post_accumulate_grad_hooks if hasattr(node, "variable") else None
    if not (hooks and will_store(node)):
        return
    spared = {}

    def before(gradients: Sequence[torch.Tensor | None]) -> None:
        if gradients[0] is None:
            spared.update(hooks)
            hooks.clear()

    def after(*_: Any) -> None:
        hooks.update(spared)
        for handle in handles:
            handle.remove()

    handles = node.register_prehook(before), node.register_hook(after)


class _UnlessNone:
    def __init__(self, hook: Callable[[torch.Tensor], Any]) -> None:
        functools.update_wrapper(self, hook)
        self._hook = hook

    def __call__(self, gradient: torch.Tensor | None) -> Any:
        return None if gradient is None else self._hook(gradient)


@contextlib.contextmanager
def without_hooks(leaves: Sequence[torch.Tensor]) -> Iterator[None]:
    """Those that `register_hook` has put on their gradients do not run meanwhile."""
    tables = [(hooks, dict(hooks)) for leaf in leaves if (hooks := hooks_of(leaf))]
    for hooks, _ in tables:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, entries in tables:
            hooks.update(entries)


def hook_tables(tensor: torch.Tensor) -> list[Any]:
    """The dicts that will hold any hooks on a computed tensor's gradient, and on the node that takes that."""
    assert tensor.grad_fn is not None
    return _tables(tensor.grad_fn, tensor.register_hook)


def _tables(node: Any, *others: Callable[..., Any]) -> list[Any]:
    handles = [register(lambda *_: None) for register in (*others, node.register_prehook, node.register_hook)]
    tables = [handle.hooks_dict_ref() for handle in handles]
    for handle in handles:
        handle.remove()
    return tables


def is_wanted_by_grad(tensor: torch.Tensor) -> bool:
    """From inside a backward pass: whether `autograd.grad` is to return this tensor's gradient.

    The engine does not tell. On a GPU, the call waits in another thread.
    """
    code = torch.autograd.graph._engine_run_backward.__code__
    calls = (x.f_locals for frame in sys._current_frames().values() for x in _frames(code, frame))
    wanted = (x for call in calls if not call["kwargs"].get("accumulate_grad", True) for x in call["args"][3])
    return any(x is tensor or getattr(x, "node", None) is tensor.grad_fn for x in wanted)


def is_transformed() -> bool:
    """Whether a transform of `torch.func` is running, or forward-mode differentiation."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def is_in_functional_call() -> bool:
    return any(_frames(torch.nn.utils.stateless._functional_call.__code__, sys._getframe()))


def _frames(code: CodeType, frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        if frame.f_code is code:
            yield frame
        frame = frame.f_back


def view_replay() -> contextlib.AbstractContextManager[None]:
    """Differentiate writes to views by replaying the views, not by `as_strided`."""
    return torch.autograd._force_original_view_tracking(True)


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass: call `callback` once it has stored all its gradients."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_retains_graph() -> bool:
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())  # type: ignore[attr-defined]


def without_autocast() -> contextlib.AbstractContextManager[None]:
    return torch._C._DisableAutocast()  # type: ignore[return-value]


@contextlib.contextmanager
def with_autograd() -> Iterator[None]:
    """From inside an operator's kernel, where the dispatcher has left autograd behind: record a graph meanwhile."""
    keys = torch.DispatchKey
    with contextlib.ExitStack() as stack:
        for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.AutogradNestedTensor, keys.ADInplaceOrView):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(torch.enable_grad())
        yield


def version(tensor: torch.Tensor) -> int:
    """Counts the writes to a tensor and its views."""
    with torch._C.DisableTorchFunction():
        return 0 if tensor.is_inference() else tensor._version


def version_kept(tensor: torch.Tensor) -> contextlib.AbstractContextManager[None]:
    with torch._C.DisableTorchFunction():
        return torch.autograd._unsafe_preserve_version_counter(tensor)  # type: ignore[attr-defined, no-any-return]


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory, fake ones included."""
    with torch._C.DisableTorchFunction():
        return int(tensor.untyped_storage()._cdata)
