"""`autopar run`: torchrun, with autopar in the place of DDP."""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.errors import record

from autopar.distributed import launched, slurm
from autopar.errors import UsageError
from autopar.files import expanded
from autopar.ir.hardware import PRESETS, load_hardware
from autopar.ir.mesh import parse_mesh
from autopar.ir.options import CHOICES, SWITCHES, Options
from autopar.planner.plan import Plan

_SITE = Path(__file__).with_name("site")
_OPTIONS = [field.name for field in fields(Options) if field.name != "decode"]
_PLACES = ("nnodes", "standalone", "rdzv_endpoint", "master_addr")
"""With any of these flags, it is the user who says which nodes there are."""
_UNUSED = (
    "autopar: the script made no DistributedDataParallel and compiled no model, so autopar had no part in this run."
    " Wrap the model in DDP, or if the script is written for one device, add `model = autopar.compile(model)`."
)


def run(arguments: Sequence[str]) -> None:
    """Start the ranks, and wait for them. It raises as torchrun does."""
    args, given = _parsed(arguments)
    options = _options(args)
    is_on_slurm = given.isdisjoint(_PLACES)
    if is_on_slurm and not slurm.is_in_step() and slurm.allocated_nodes() > 1:
        _start_on_each_node(arguments, "nproc_per_node" in given)
    task = slurm.own_task() if is_on_slurm else None
    with tempfile.TemporaryDirectory(prefix="autopar-run-") as folder:
        os.environ.update(launched.variables_for(options, receipt := Path(folder, "used")))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(_SITE), os.environ.get("PYTHONPATH"))))
        if task and max(task.tasks_by_node) > 1:
            if "nproc_per_node" in given or args.run_path:
                raise UsageError("each of these tasks is a rank. To start more, use `srun --ntasks-per-node 1`.")
            _run_as_rank(args, task)
        else:
            _add_defaults(args, given, task)
            record(torchrun.run)(args)
        has_several = task or not _is_one_node(args) or torchrun.determine_local_world_size(args.nproc_per_node) > 1
        if has_several and not receipt.exists():
            print(_UNUSED, file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = torchrun.get_args_parser()
    parser.prog, parser.usage = "autopar run", "autopar run [FLAGS] SCRIPT [ARGUMENTS]"
    parser.description = "Launch a script on all local GPUs, or on SLURM's allocation, with autopar in DDP's place."
    add = parser.add_argument_group("the options of autopar.compile, which docs/guide.md describes").add_argument
    add("--mesh", type=parse_mesh, help="its shape, such as 4x8 (default: the planner's choice)")
    add("--hardware", help=f"{', '.join(PRESETS)} or a JSON file (default: measure it)")
    add("--plan", metavar="PLAN.json")
    add("--pin", action="append", metavar="PATTERN=LAYOUT")
    add("--verify", action="store_true", help="compare each new program with plain PyTorch")
    add("--tune", action="store_true", help="time the best few plans before the first step, and keep the fastest")
    for name in _OPTIONS:
        flag, default = f"--{name.replace('_', '-')}", getattr(Options, name)
        if isinstance(default, bool):
            add(flag, action="store_true", default=None)
        elif isinstance(default, tuple):
            add(flag, action="append", metavar="NAME")
        elif name in CHOICES:
            add(flag, choices=list(filter(None, CHOICES[name])))
        else:
            add(flag, type=str if name == "offload_to" else _number_or_text)
    return parser


def _parsed(arguments: Sequence[str]) -> tuple[argparse.Namespace, set[str]]:
    """The flags, and the names of those that are set, here or by torchrun's variables.

    argparse would take an argument of the script's for an ambiguous flag, so it never sees any.
    """
    parser, stand_in = _parser(), "\0"
    for end in (index + 1 for index, word in enumerate(arguments) if not word.startswith("-")):
        if (args := parser.parse_args([*arguments[:end], stand_in])).training_script != stand_in:
            break
    else:
        parser.parse_args(arguments)
        parser.error("the script is missing")
    args.training_script_args = list(arguments[end:])
    blank = argparse.Namespace(**dict.fromkeys(vars(args)))
    given = {name for name, item in vars(parser.parse_args(arguments[:end], blank)).items() if item is not None}
    return args, given | {name for name in vars(args) if f"PET_{name.upper()}" in os.environ}


def _options(args: argparse.Namespace) -> dict[str, Any]:
    """Those for `compile`, checked before any rank starts. Paths hold also if the script changes its folder."""
    options = {name: item for name in _OPTIONS if (item := getattr(args, name)) is not None}
    Options.parse(options)
    if args.offload_to:
        options["offload_to"] = str(expanded(args.offload_to).absolute())
    if args.hardware:
        load_hardware(args.hardware)
        options["hardware"] = args.hardware if args.hardware in PRESETS else str(expanded(args.hardware).absolute())
    if args.plan:
        Plan.load(args.plan)
        options["plan"] = str(expanded(args.plan).absolute())
    options |= {name: True for name in SWITCHES if getattr(args, name)}
    if args.mesh:
        options["mesh"] = args.mesh
    for pin in args.pin or ():
        pattern, _, layout = pin.rpartition("=")
        if not pattern:
            raise UsageError(f"--pin takes PATTERN=LAYOUT, such as '*.mlp=R,S0', not {pin!r}")
        options.setdefault("pin", {})[pattern] = layout
    return options


def _add_defaults(args: argparse.Namespace, given: set[str], task: slurm.Task | None) -> None:
    """Fill in what the user has left open: a rank for each GPU, and where the nodes meet."""
    defaults: dict[str, Any] = {"nproc_per_node": "gpu" if torch.cuda.is_available() else "1"}
    if hasattr(args, "signals_to_handle"):  # or SIGUSR1 would end torchrun, and leave the ranks running
        defaults["signals_to_handle"] = f"{args.signals_to_handle},SIGUSR1"
    if task:
        defaults |= {"nnodes": str(task.size), "node_rank": task.rank, "rdzv_id": os.environ.get("SLURM_JOB_ID", "0")}
        defaults["rdzv_endpoint"] = f"{task.address}:{args.master_port or task.port}"
    elif _is_one_node(args) and given.isdisjoint(("rdzv_endpoint", "master_addr", "master_port")):
        defaults |= {"standalone": True, "local_addr": "127.0.0.1"}
    vars(args).update({name: item for name, item in defaults.items() if name not in given})
    if args.max_restarts or len(set(args.nnodes.split(":"))) > 1:  # a store that is kept has stale addresses
        os.environ.setdefault("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")


def _is_one_node(args: argparse.Namespace) -> bool:
    return args.nnodes in ("1", "1:1")


def _start_on_each_node(arguments: Sequence[str], starts_own_ranks: bool) -> NoReturn:
    """From a job's shell, become `srun` with this very command."""
    if not (srun := shutil.which("srun")):
        raise UsageError("this job has several nodes, but `srun` is not on the PATH. To stay here, pass --standalone.")
    shape = [f"--ntasks={slurm.allocated_nodes()}", "--ntasks-per-node=1"] if starts_own_ranks else []
    os.execv(srun, [srun, "--kill-on-bad-exit=1", *shape, sys.executable, "-m", "autopar", "run", *arguments])


def _run_as_rank(args: argparse.Namespace, task: slurm.Task) -> None:
    """`srun` has started a task for each rank, so this one only runs the script, and passes signals on."""
    python = [] if args.no_python else [sys.executable, "-u", *(["-m"] if args.module else [])]
    command = [*python, args.training_script, *args.training_script_args]
    script = subprocess.Popen(command, env=task.variables() | os.environ)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda received, _: script.send_signal(received))
    if code := script.wait():
        sys.exit(code if code > 0 else 128 - code)


def _number_or_text(text: str) -> Any:
    with contextlib.suppress(ValueError):
        if type(number := json.loads(text)) in (int, float):
            return number
    return text
