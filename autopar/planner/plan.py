"""`autopar.Plan`: a plan that can be saved, loaded and printed."""

import hashlib
import json
import math
import os
from dataclasses import dataclass, replace
from typing import Any

from autopar.errors import PlanError
from autopar.files import read_text, write_atomically
from autopar.ir import records
from autopar.ir.plan import PlanData
from autopar.report.text import report

FORMAT_VERSION = 3
_LEFT_OUT_IF_EMPTY = ("boundary", "plain", "experts", "pipeline", "offload", "compressed", "decode", "unsplit")


@dataclass(frozen=True, repr=False)
class Plan(PlanData):
    """How a model is sharded, recomputed and chunked on a mesh, with its predicted time and memory."""

    @property
    def digest(self) -> str:
        """A short hash of the whole plan."""
        return hashlib.sha256(self.to_json().encode()).hexdigest()[:16]

    def to_json(self) -> str:
        fields = {name: item for name, item in records.encode(self).items() if item or name not in _LEFT_OUT_IF_EMPTY}
        return _dump({"format_version": FORMAT_VERSION, **fields}) + "\n"

    @staticmethod
    def from_json(text: str, source: str = "the plan") -> "Plan":
        """The plan that `text` describes, in any format up to today's. Raises PlanError, which names the `source`."""
        try:
            data = json.loads(text)
            version: Any = data.get("format_version") if isinstance(data, dict) else None
            if type(version) not in (int, float) or not 1 <= version < math.inf or version % 1:
                raise ValueError(
                    "it has no format_version" if version is None else f"its format_version is {version!r}"
                )
            if version > FORMAT_VERSION:
                raise PlanError(
                    f"{source} has format {version}, and this autopar reads up to {FORMAT_VERSION}. Upgrade it."
                )
            plan: Plan = records.decode(Plan, data)
            return plan if version == FORMAT_VERSION else _migrated(plan, data)
        except (ValueError, RecursionError) as error:
            raise PlanError(f"{source} is damaged or is not a plan: {error}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(path, self.to_json())

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Plan":
        try:
            text = read_text(path)
        except (OSError, ValueError) as error:
            raise PlanError(f"cannot read the plan {path}: {getattr(error, 'strerror', None) or error}") from None
        return Plan.from_json(text, str(path))

    def __str__(self) -> str:
        return report(self)

    def __repr__(self) -> str:
        return f"<Plan for {self.model.name} on {self.mesh.shape}: {self.step_time:.3g} s, {self.peak_memory} bytes>"


def _migrated(plan: Plan, data: dict[str, Any]) -> Plan:
    """A plan of format 1 or 2 as one of today's. Those list the tracer's features, for its device and version."""
    if features := records.decode(tuple[str, ...], data["model"].get("features", []), "model.features"):
        model = replace(plan.model, device="cpu" if "live-tokens" in features else "cuda", tracer=2)
    else:
        model = replace(plan.model, device=plan.hardware.device, tracer=1)
    return replace(plan, model=model)


def _dump(item: object, indent: str = "") -> str:
    """JSON with one line for each node or parameter, so that plans diff well."""
    children = item.values() if isinstance(item, dict) else item if isinstance(item, list) else ()
    is_node = isinstance(item, dict) and "alternatives" in item
    if is_node or not any(
        isinstance(c, dict) or (isinstance(c, list) and any(isinstance(x, dict) for x in c)) for c in children
    ):
        return json.dumps(item)
    inner = indent + " "
    if isinstance(item, dict):
        lines, ends = [f"{json.dumps(key)}: {_dump(child, inner)}" for key, child in item.items()], "{}"
    else:
        lines, ends = [_dump(child, inner) for child in children], "[]"
    return f"{ends[0]}\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}{ends[1]}"
