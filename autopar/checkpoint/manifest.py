"""The list of a version's files with their checksums, and of what it stores only once."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from autopar.distributed.world import World
from autopar.errors import UsageError
from autopar.files import read_text, write_atomically

FILE = "manifest.json"
FROZEN = "frozen"
"""The subfolder with the frozen weights. Its files are hard links to the last save's, if the weights are the same."""


@dataclass(frozen=True)
class Manifest:
    """The contents of one version. Format 1 has no manifest, which reads as an empty one."""

    files: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each, by its path in the version."""
    ties: dict[str, str] = field(default_factory=dict)
    """For each name of a tied tensor but the first, the first."""
    frozen: str = ""
    """A digest of the frozen weights as the ranks held them. Empty if there are none."""

    def write(self, version: Path) -> None:
        write_atomically(version / FILE, json.dumps(asdict(self) | {"checksum": self._checksum()}, indent=1) + "\n")

    @staticmethod
    def read(version: Path, format: int) -> "Manifest":
        if format == 1:
            return Manifest()
        try:
            fields = json.loads(read_text(version / FILE))
            checksum = fields.pop("checksum")
            if (manifest := Manifest(**fields))._checksum() != checksum:
                raise ValueError("its checksum is wrong")
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(f"{version / FILE} is damaged: {error}") from None
        return manifest

    def damaged(self, version: Path, world: World, prefix: str = "") -> list[str]:
        """Of the files under `prefix`, those that are missing or changed. The ranks share the reading."""
        found = checksums(version, [name for name in self.files if name.startswith(prefix)], world)
        return [name for name, checksum in found.items() if checksum != self.files[name]]

    def verify(self, version: Path, world: World) -> None:
        for name in self.damaged(version, world):
            raise UsageError(f"the checkpoint {version.parent} is damaged: {version.name}/{name} is missing or changed")

    def _checksum(self) -> str:
        return hashlib.sha256(json.dumps(asdict(self), sort_keys=True).encode()).hexdigest()


def checksums(version: Path, names: Iterable[str], world: World) -> dict[str, str]:
    own = {name: _checksum(version / name) for name in sorted(names)[world.rank :: world.size]}
    return dict(sorted(pair for found in world.gather(own) for pair in found.items()))


def _checksum(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return ""
