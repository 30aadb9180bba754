"""An optimizer's `state_dict` as a checkpoint holds it: each parameter's tensors under its name, so they stay sharded.

Whatever else the optimizer puts there, such as a counter or the state of one that it wraps, is stored whole.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from autopar.errors import UsageError
from autopar.runtime.parameters.composite import flattened, unflattened


def names_by_group(model: nn.Module, optimizer: Optimizer) -> list[list[str]]:
    """The names of the optimizer's parameters in the model."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    if any(parameter not in names for group in optimizer.param_groups for parameter in group["params"]):
        raise UsageError("the optimizer has a parameter that is not the model's")
    return [[names[parameter] for parameter in group["params"]] for group in optimizer.param_groups]


def taken_apart(model: nn.Module, optimizer: Optimizer) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tensors of each parameter, and the entries for the checkpoint's other data."""
    groups, packed = names_by_group(model, optimizer), optimizer.state_dict()
    if not _has_torchs_form(packed, groups):
        return {}, {"state": {}, "groups": [{"params": names} for names in groups], "whole optimizer": packed}
    pairs = list(zip(packed["param_groups"], groups, strict=True))
    names = {key: name for group, own in pairs for key, name in zip(group["params"], own, strict=True)}
    state = {names[key]: flattened(x) for key, x in packed["state"].items() if key in names and isinstance(x, Mapping)}
    others = {key: x for key, x in packed["state"].items() if names.get(key) not in state}
    return {name: {key: x for key, x in entry.items() if isinstance(x, Tensor)} for name, entry in state.items()}, {
        "state": {name: {key: _unless_tensor(x) for key, x in entry.items()} for name, entry in state.items()},
        "groups": [group | {"params": own} for group, own in pairs],
        "keys": {name: key for key, name in names.items()},
        "optimizer": {key: x for key, x in packed.items() if key != "param_groups"} | {"state": others},
    }


def put_together(state: Mapping[str, Any], rest: Mapping[str, Any]) -> Any:
    """The `state_dict`, from each parameter's `state` and the checkpoint's other data."""
    if "whole optimizer" in rest:
        return rest["whole optimizer"]
    keys, others = rest.get("keys", {}), rest.get("optimizer", {"state": {}})
    groups = [group | {"params": [keys.get(name, name) for name in group["params"]]} for group in rest["groups"]]
    own = {
        keys.get(name, name): unflattened(entry, lambda x, first: x.to(first.device)) for name, entry in state.items()
    }
    return others | {"state": own | others["state"], "param_groups": groups}


def _has_torchs_form(packed: Any, groups: Sequence[Sequence[str]]) -> bool:
    if not (isinstance(packed, dict) and isinstance(packed.get("state"), dict)):
        return False
    return [len(group.get("params", ())) for group in packed.get("param_groups", ())] == list(map(len, groups))


def _unless_tensor(item: Any) -> Any:
    return None if isinstance(item, Tensor) else item
