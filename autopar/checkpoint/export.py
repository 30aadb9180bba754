"""From a checkpoint to safetensors files, one of them in memory at a time."""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from autopar.checkpoint import folder, recipe
from autopar.checkpoint.run import explained
from autopar.errors import UsageError
from autopar.files import read_text

FILE_BYTES = 4 * 2**30


def export(checkpoint: Path, target: Path) -> None:
    """Of `save`, or of `torch.distributed.checkpoint.save` with the model's state at the top or under "model"."""
    from safetensors.torch import save_file

    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"{target} is in the way: export writes to a new or empty folder")
    source = checkpoint if (checkpoint / ".metadata").exists() else folder.current(checkpoint)
    with explained(f"the checkpoint {checkpoint} is damaged"):
        metadata = dcp.FileSystemReader(source).read_metadata()
        stored = {key: entry for key, entry in metadata.state_dict_metadata.items() if hasattr(entry, "size")}
        paths = {key: (metadata.planner_data or {}).get(key, (key,)) for key in stored}
        names = {key: str(path[-1]) for key, path in paths.items() if len(path) == 1 or path[-2] == "model"}
        plan: dict[str, Any] = {"stem": "model", "keys": {name: name for name in names.values()}, "files": {}}
        if (source / recipe.FILE).exists():
            plan = json.loads(read_text(source / recipe.FILE))
    keys: dict[str, str] = {key: plan["keys"][name] for key, name in names.items() if name in plan["keys"]}
    if not keys:
        raise UsageError(f"{checkpoint} has no model: save its state_dict at the top, or under the key 'model'")

    target.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=f".{target.name}.", dir=target.parent)) / "files"
    try:
        draft.mkdir()
        groups = list(_groups({key: stored[key] for key in keys}, plan["stem"] == "model"))
        files: dict[str, str] = {}
        for number, group in enumerate(groups, 1):
            name = plan["stem"] + f"-{number:05}-of-{len(groups):05}" * (len(groups) > 1) + ".safetensors"
            tensors = {key: torch.empty(stored[key].size, dtype=stored[key].properties.dtype) for key in group}  # type: ignore[union-attr]
            with explained(f"the checkpoint {checkpoint} is damaged"):
                dcp.load(tensors, checkpoint_id=source, no_dist=True)
            save_file({keys[key]: tensor for key, tensor in tensors.items()}, draft / name, {"format": "pt"})
            files |= {keys[key]: name for key in group}
        if len(groups) > 1:
            (draft / "model.safetensors.index.json").write_text(
                json.dumps({"metadata": {}, "weight_map": files}, indent=1)
            )
        for name, text in plan["files"].items():
            (draft / Path(name).name).write_text(text, encoding="utf-8")
        os.replace(draft, target)
    finally:
        shutil.rmtree(draft.parent)


def _groups(stored: Mapping[str, Any], may_split: bool) -> Iterator[list[str]]:
    group: list[str] = []
    total = 0
    for key, entry in stored.items():
        size = math.prod(entry.size) * entry.properties.dtype.itemsize
        if group and may_split and total + size > FILE_BYTES:
            yield group
            group, total = [], 0
        group.append(key)
        total += size
    yield group
