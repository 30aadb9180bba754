"""From a checkpoint to safetensors files, one of them in memory at a time."""

import contextlib
import json
import logging
import math
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp

from autopar.checkpoint import folder, manifest, recipe
from autopar.checkpoint.reading import read_into, read_metadata
from autopar.checkpoint.writing import explained
from autopar.codegen.transport import Place
from autopar.distributed.world import World
from autopar.errors import UsageError
from autopar.files import read_text
from autopar.ops.packing import unpack

log = logging.getLogger("autopar")

FILE_BYTES = 4 * 2**30
COMPANIONS = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model", "*.tiktoken"),
    *("chat_template.*", "*processor_config.json", "generation_config.json"),
)


def export(checkpoint: Path, target: Path) -> None:
    """Write a checkpoint's weights into the folder `target`.

    It is from `save`, or from `torch.distributed.checkpoint.save` with the model's state at the top or under "model".
    """
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"{target} is in the way: export writes to a new or empty folder")
    is_torchs = (checkpoint / ".metadata").exists() and not (checkpoint / manifest.FILE).exists()
    is_version = contextlib.nullcontext((checkpoint, 1 if is_torchs else folder.FORMAT_VERSION))
    with is_version if (checkpoint / ".metadata").exists() else folder.reading(checkpoint) as (version, format):
        listed = manifest.Manifest.read(version, format)
        listed.verify(version, World(torch.device("cpu"), Place.first((1,))))
        with explained(f"the checkpoint {checkpoint} is damaged"):
            stored = dict(_stored([version, version / manifest.FROZEN] if listed.frozen else [version]))
            stored |= {name: stored[first] for name, first in listed.ties.items()}
            rest = torch.load(version / "rest.pt", "cpu", weights_only=True) if listed.frozen else {}
            stored |= {name: stored[name]._replace(packing=how) for name, how in rest.get("quantized", {}).items()}
            record: dict[str, Any] = {"stem": "model", "keys": {name: name for name in stored}, "files": {}}
            if (version / recipe.FILE).exists():
                record = json.loads(read_text(version / recipe.FILE))
        if stored.keys().isdisjoint(record["keys"]) and "tensors" not in record:
            raise UsageError(f"{checkpoint} has no model: save its state_dict at the top, or under the key 'model'")
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
            _write_folder(record, stored, version, draft := Path(scratch, "files"))
            _copy_companions(
                [*_trainers_folder(checkpoint), *record.get("sources", ())], record.get("yields", ()), draft
            )
            os.replace(draft, target)


class _Stored(NamedTuple):
    folder: Path
    key: str
    size: torch.Size
    dtype: torch.dtype
    packing: tuple[str, torch.dtype] | None = None
    """A quantized weight's format, and the dtype that it is exported in."""


def _stored(folders: Sequence[Path]) -> Iterator[tuple[str, _Stored]]:
    """The model's tensors, by name."""
    for source in folders:
        metadata, found = read_metadata(source), defaultdict[tuple[Any, ...], dict[str, _Stored]](dict)
        for key, entry in metadata.state_dict_metadata.items():
            *parents, name = (metadata.planner_data or {}).get(key, (key,))
            if isinstance(entry, dcp.TensorStorageMetadata):
                found[tuple(parents)][str(name)] = _Stored(source, key, entry.size, entry.properties.dtype)
        models = [("model",)] if ("model",) in found else [path for path in found if path[-1:] == ("model",)]
        if len(models) > 1:
            names = " and ".join(".".join(map(str, path)) for path in models)
            raise UsageError(f"{source} has several models, {names}: save the one to export under the key 'model'")
        yield from found[models[0] if models else ()].items()


def _write_folder(record: Mapping[str, Any], stored: Mapping[str, _Stored], version: Path, draft: Path) -> None:
    """Make a folder with what a recipe lists."""
    draft.mkdir()
    wanted = {new: stored[old] for old, new in record["keys"].items() if old in stored}
    stem = Path(record["stem"]).name
    if "tensors" in record:
        shutil.copyfile(version / Path(record["tensors"]).name, draft / f"{stem}.safetensors")
    else:
        _write_weights(wanted, stem, draft)
    for name, text in record["files"].items():
        (draft / Path(name).name).write_text(text, encoding="utf-8")
    for name, inner in record.get("folders", {}).items():
        _write_folder(inner, stored, version, draft / Path(name).name)


def _write_weights(wanted: Mapping[str, _Stored], stem: str, draft: Path) -> None:
    from safetensors.torch import save_file

    groups, files = list(_groups(wanted, stem == "model")), dict[str, str]()
    for number, group in enumerate(groups, 1):
        name = f"{stem}-{number:05}-of-{len(groups):05}.safetensors" if len(groups) > 1 else f"{stem}.safetensors"
        tensors = {key: torch.empty(wanted[key].size, dtype=wanted[key].dtype) for key in group}
        for source in dict.fromkeys(wanted[key].folder for key in group):
            with explained(f"the checkpoint in {source} is damaged"):
                here = {wanted[key].key: x for key, x in tensors.items() if wanted[key].folder == source}
                read_into(here, source)
            for key in (key for key in group if wanted[key].folder == source):
                tensors[key].copy_(here[wanted[key].key])  # of tied names, only one has been read
        tensors = {key: unpack(x, *how) if (how := wanted[key].packing) else x for key, x in tensors.items()}
        save_file(tensors, draft / name, {"format": "pt"})
        files |= dict.fromkeys(group, name)
    if len(groups) > 1:
        (draft / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}, indent=1))


def _trainers_folder(checkpoint: Path) -> list[str]:
    """A Hugging Face trainer saves its tokenizer beside autopar's checkpoint."""
    return [str(checkpoint.parent)] if (checkpoint.parent / "trainer_state.json").exists() else []


def _copy_companions(sources: Sequence[str], replaced: Container[str], draft: Path) -> None:
    """The tokenizer's and the generation's files, from the first source that has a tokenizer."""
    found = [
        [file for pattern in COMPANIONS for file in home.glob(pattern)] for home in filter(None, map(_home, sources))
    ]
    with_tokenizer = (files for files in found if any("token" in file.name for file in files))
    for file in next(with_tokenizer, found[0] if found else []):
        if file.is_file() and (file.name in replaced or not (draft / file.name).exists()):
            shutil.copyfile(file, draft / file.name)


def _home(source: str) -> Path | None:
    if (path := Path(source)).is_absolute() or path.exists():
        return path.parent if path.is_file() else path
    try:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(source, allow_patterns=list(COMPANIONS)))
    except Exception as error:  # the hub has errors of its own
        log.warning("autopar: the export has no tokenizer from %s: %s", source, str(error).partition("\n")[0])
        return None


def _groups(stored: Mapping[str, _Stored], may_split: bool) -> Iterator[list[str]]:
    group: list[str] = []
    total = 0
    for key, entry in stored.items():
        size = math.prod(entry.size) * entry.dtype.itemsize
        if group and may_split and total + size > FILE_BYTES:
            yield group
            group, total = [], 0
        group.append(key)
        total += size
    yield group
