"""Arguments and commands."""

import argparse
import contextlib
import logging
import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import autopar
from autopar.cli.models import load_model
from autopar.errors import AutoparError, UsageError
from autopar.ir.hardware import PRESETS, load_hardware
from autopar.ir.mesh import parse_mesh
from autopar.ir.options import CHOICES, Options
from autopar.ir.report import report_modules


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
    try:
        args.command(args)
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (AutoparError, OSError) as error:
        print(f"autopar: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="autopar", description=autopar.__doc__)
    parser.add_argument("--version", action="version", version=f"autopar {autopar.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    plan = commands.add_parser("plan", help="plan a model for a mesh; needs no GPU and no weights")
    plan.set_defaults(command=_plan)
    plan.add_argument("model", help="a Hugging Face name, folder or config.json; timm:NAME; or file.py:function")
    where = plan.add_mutually_exclusive_group(required=True)
    where.add_argument("--mesh", help="its shape, outermost axis first, such as 8 or 4x8")
    where.add_argument("--devices", type=_positive, metavar="N", help="the number of devices")
    plan.add_argument("--hardware", help=f"{', '.join(PRESETS)} or a JSON file (default: this machine's CPU)")
    plan.add_argument("--batch", type=_positive, metavar="N", help="the global batch (default: one row per device)")
    plan.add_argument(
        "--seq", type=_positive, metavar="N", help="tokens in a row (default: the model's most, up to 2048)"
    )
    plan.add_argument("--memory", help="the cap for one device, such as 70GiB (default: its memory, less a reserve)")
    plan.add_argument("--optimizer", type=_optimizer, help="adamw (default), sgd, or bytes of state per parameter")
    for name in ("precision", "strategy", "recompute", "backend"):
        default = getattr(Options, name) or "the model's"
        plan.add_argument(f"--{name}", choices=list(filter(None, CHOICES[name])), help=f"(default: {default})")
    plan.add_argument("--inference", action="store_true", help="no training will follow")
    plan.add_argument("-o", "--output", type=Path, metavar="PLAN.json", help="save the plan")

    show = commands.add_parser("show", help="print a saved plan")
    show.set_defaults(command=_show)
    show.add_argument("plan", metavar="PLAN.json")
    show.add_argument("--module", metavar="PATTERN", help="list the nodes of these modules, such as '*.layers.0.mlp'")
    return parser


def _plan(args: argparse.Namespace) -> None:
    mesh = parse_mesh(args.devices or args.mesh)
    names = ("memory", "optimizer", "precision", "strategy", "recompute", "backend", "inference")
    options = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    # Mistakes that are quick to find come before the slow work.
    Options.parse(options)
    hardware = None if args.hardware is None else load_hardware(args.hardware)
    if args.output and (args.output.is_dir() or not args.output.parent.is_dir()):
        raise UsageError(
            f"cannot write {args.output}: " + ("it is a folder" if args.output.is_dir() else "no such folder")
        )
    with _progress():
        example = load_model(args.model, args.batch, args.seq, mesh, args.inference)
        plan = autopar.plan(
            example.model, mesh, example_args=example.args, example_kwargs=example.kwargs, hardware=hardware, **options
        )
    if args.output:
        plan.save(args.output)
    print(plan)


def _show(args: argparse.Namespace) -> None:
    plan = autopar.Plan.load(args.plan)
    print(plan if args.module is None else report_modules(plan, args.module))


@contextlib.contextmanager
def _progress() -> Iterator[None]:
    start = time.time()

    class Elapsed(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return f"[{record.created - start:5.1f} s] {record.getMessage()}"

    log, handler = logging.getLogger("autopar"), logging.StreamHandler()
    handler.setFormatter(Elapsed())
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def _positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {2**31 - 1}")
    return int(text)


def _optimizer(text: str) -> str | float:
    with contextlib.suppress(ValueError):
        return float(text)
    return text.lower()
