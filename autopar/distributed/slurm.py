"""What SLURM's variables say about this process, in torchrun's terms."""

import os
import re
import zlib
from dataclasses import dataclass

from autopar.errors import UsageError

_PORTS = range(20000, 29000)
"""Below torchrun's default, and the ports that Linux hands out by itself."""
_SPECIAL_STEPS = 0xFFFFFFF0
"""From this id up, a step is the shell of `sbatch` or `salloc`."""


@dataclass(frozen=True)
class Task:
    """A process that `srun` has started, as one of a step's."""

    rank: int
    size: int
    local_rank: int
    node_rank: int
    tasks_by_node: tuple[int, ...]
    address: str
    port: int

    def variables(self) -> dict[str, str]:
        """Those that torchrun would have set."""
        found = {"RANK": self.rank, "WORLD_SIZE": self.size, "MASTER_ADDR": self.address, "MASTER_PORT": self.port}
        found |= {"LOCAL_RANK": self.local_rank, "LOCAL_WORLD_SIZE": self.tasks_by_node[self.node_rank]}
        found |= {"GROUP_RANK": self.node_rank, "GROUP_WORLD_SIZE": len(self.tasks_by_node)}
        return {name: str(value) for name, value in found.items()}


def join_other_tasks() -> None:
    """In one of several tasks of `srun`, set the variables that torchrun would have.

    Another launcher's `RANK` has the last word, and so has a `WORLD_SIZE` that does not count the tasks.
    """
    if (
        "RANK" not in os.environ
        and (task := own_task())
        and int(os.environ.get("WORLD_SIZE") or task.size) == task.size
    ):
        for name, text in task.variables().items():
            os.environ.setdefault(name, text)


def is_in_step() -> bool:
    """Whether `srun` has started this program. The shell of a job has most of a task's variables too."""
    is_shell = "SLURM_PTY_PORT" in os.environ and os.isatty(0)
    return "SLURM_STEP_NUM_TASKS" in os.environ and _number("SLURM_STEP_ID", 0) < _SPECIAL_STEPS and not is_shell


def allocated_nodes() -> int:
    """How many nodes the job has, or 0 outside a job."""
    return _number("SLURM_JOB_NUM_NODES", _number("SLURM_NNODES", 0))


def own_task() -> Task | None:
    """This process's place, if its step has several tasks."""
    if not is_in_step() or (size := _number("SLURM_STEP_NUM_TASKS")) == 1:
        return None
    rank, node_rank = _number("SLURM_PROCID"), _number("SLURM_NODEID", 0)
    counts = _counts(_text("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE") or str(size))
    if sum(counts) != size or node_rank >= len(counts):
        raise UsageError(f"SLURM's variables give this step {size} tasks, but its nodes {list(counts)}")
    address = _text("MASTER_ADDR") or first_host(_text("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST"))
    step = f"{_text('SLURM_JOB_ID')}.{_text('SLURM_STEP_ID')}"
    port = _number("MASTER_PORT", _PORTS[zlib.crc32(step.encode()) % len(_PORTS)])
    return Task(rank, size, _number("SLURM_LOCALID"), node_rank, counts, address, port)


def first_host(nodes: str) -> str:
    """The first name in a list of nodes: "rack2-n07" in "rack[2,4]-n[07-12],login"."""
    name = re.sub(r"\[(\d+)[\d,-]*\]", r"\1", nodes).partition(",")[0]
    if not re.fullmatch(r"[\w.:-]+", name):
        raise UsageError(f"SLURM's list of nodes, {nodes!r}, names no first node. Set MASTER_ADDR to that one's name.")
    return name


def _counts(text: str) -> tuple[int, ...]:
    """The tasks of each node: (8, 8, 4) for "8(x2),4"."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return tuple(int(count) for count, nodes in runs for _ in range(int(nodes or 1)))


def _text(*names: str) -> str:
    """The first of these variables that is set."""
    return next(filter(None, map(os.environ.get, names)), "")


def _number(name: str, default: int | None = None) -> int:
    if not (text := _text(name)) and default is not None:
        return default
    if not text.isdecimal():
        raise UsageError(f"in a task of `srun`, {name} must be a whole number, not {text!r}")
    return int(text)
