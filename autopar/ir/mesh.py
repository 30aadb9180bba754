"""The shape of a mesh of devices. A mesh has axes, outermost first; a tensor has dims."""

import math
import re
from collections.abc import Sequence

from autopar.errors import UsageError

Mesh = tuple[int, ...]

MAX_AXES = 4
"""A pipeline's, and three for each stage."""
MAX_DEVICES = 2**20


def parse_mesh(mesh: int | str | Sequence[int]) -> Mesh:
    """Read 8, (4, 8), "4x8" or "4,8"."""
    sizes: Sequence[object] = [mesh]
    if isinstance(mesh, str):
        parts = [part.strip() for part in re.split("[x,×]", mesh.lower())]
        sizes = [int(part) if re.fullmatch("[0-9]{1,18}", part) else part for part in parts]
    elif isinstance(mesh, Sequence):
        sizes = mesh
    shape = tuple(size for size in sizes if type(size) is int and size > 0)
    if not shape or len(shape) != len(sizes):
        raise UsageError(f"cannot read {mesh!r} as a mesh: give positive whole sizes, such as 8 or 4x8")
    if len(shape) > MAX_AXES:
        raise UsageError(f"mesh {show_mesh(shape)} has {len(shape)} axes; the most is {MAX_AXES}")
    if math.prod(shape) > MAX_DEVICES:
        raise UsageError(f"mesh {show_mesh(shape)} has more than {MAX_DEVICES:,} devices")
    return shape


def stride_of(mesh: Mesh, axis: int) -> int:
    """How far apart in rank the neighbours along `axis` are."""
    return math.prod(mesh[axis + 1 :])


def show_mesh(mesh: Mesh) -> str:
    return "x".join(map(str, mesh))


def of_a_stage(mesh: Mesh, stages: int) -> Mesh:
    return (mesh[1:] or (1,)) if stages > 1 else mesh


def with_stages(mesh: Mesh, stages: int) -> Mesh:
    """The inverse of `of_a_stage`."""
    return mesh if stages == 1 else (stages,) if mesh == (1,) else (stages, *mesh)
