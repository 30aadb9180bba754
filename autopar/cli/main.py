"""Arguments and commands."""

import argparse
import contextlib
import io
import os
import sys
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path

import torch
from torch import Tensor

import autopar
from autopar.api import traced_plan
from autopar.checkpoint.export import export
from autopar.cli.bench import bench
from autopar.cli.check import compare, installation
from autopar.cli.models import Wanted, load_model
from autopar.cli.run import run
from autopar.codegen.transport import Place
from autopar.distributed.profile import profile, quick_profile
from autopar.distributed.world import World, join, wanted_mesh
from autopar.errors import AutoparError, UsageError
from autopar.files import expanded, write_atomically
from autopar.frontend.python_state.state import State
from autopar.ir.hardware import PRESETS, Hardware, load_hardware
from autopar.ir.mesh import Mesh, parse_mesh
from autopar.ir.options import CHOICES, Options
from autopar.passes.traced import Traced
from autopar.planner.bind import bind
from autopar.planner.plan import Plan
from autopar.report.page import page
from autopar.report.text import heading, printable, report_modules
from autopar.runtime.progress import progress
from autopar.schedule.listing import listing
from autopar.schedule.lower import lower


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    is_run = [*arguments[:1]] == ["run"]  # it has a parser of its own
    args = argparse.Namespace(command=lambda _: run(arguments[1:])) if is_run else _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names need not be in the terminal's encoding
    try:
        args.command(args)
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (AutoparError, OSError) as error:
        print(*map(printable, f"autopar: {error}".split("\n")), sep="\n", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="autopar", description=autopar.__doc__)
    parser.add_argument("--version", action="version", version=f"autopar {autopar.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    commands.add_parser("run", help="launch a script as torchrun does, with autopar in the place of DDP")

    plan = commands.add_parser("plan", help="plan a model for a mesh; needs no GPU and no weights")
    plan.set_defaults(command=_plan)
    _add_planning_arguments(plan, needs_mesh=True)
    plan.add_argument("-o", "--output", type=expanded, metavar="PLAN.json", help="save the plan")
    plan.add_argument("--listing", action="store_true", help="print the schedule, instruction by instruction, instead")

    show = commands.add_parser("show", help="print a saved plan")
    show.set_defaults(command=_show)
    show.add_argument("plan", metavar="PLAN.json")
    show.add_argument("--module", metavar="PATTERN", help="list the nodes of these modules, such as '*.layers.0.mlp'")
    for command in (plan, show):
        command.add_argument("--html", type=expanded, metavar="PLAN.html", help="write the plan as a page")

    profile = commands.add_parser("profile", help="measure the hardware; run it under torchrun, on all ranks")
    profile.set_defaults(command=_profile)
    profile.add_argument("-o", "--output", type=expanded, metavar="HARDWARE.json", help="(default: print it)")

    bench = commands.add_parser("bench", help="run a plan, and print predicted beside measured time and memory")
    bench.set_defaults(command=_bench)
    _add_planning_arguments(bench, needs_mesh=False)
    bench.add_argument("--plan", metavar="PLAN.json", help="run this plan, and do not solve")
    bench.add_argument("--one-rank", action="store_true", help="run one rank's share here, with pretended collectives")
    bench.add_argument("--steps", type=_positive, default=5, metavar="N", help="how many steps to time (default: 5)")

    check = commands.add_parser(
        "check", help="report versions, devices and collectives; compare a step with plain PyTorch"
    )
    check.set_defaults(command=_check)
    check.add_argument("model", nargs="?", help="as for plan; it is run whole on each rank too, with random weights")
    check.add_argument("--mesh", help="its shape (default: the planner's choice)")
    _add_model_arguments(check)
    for name in ("strategy", "recompute", "backend"):
        check.add_argument(f"--{name}", choices=CHOICES[name], default=getattr(Options, name))

    exporting = commands.add_parser("export", help="write a checkpoint's model as safetensors, for from_pretrained")
    exporting.set_defaults(command=lambda args: export(args.checkpoint, args.folder))
    exporting.add_argument("checkpoint", type=expanded, metavar="CHECKPOINT", help="a folder that autopar.save wrote")
    exporting.add_argument("folder", type=expanded, metavar="FOLDER", help="where to write the model")
    for command in (profile, bench, check):
        command.add_argument("--device", choices=["cpu", "cuda"], help="(default: cuda if there is one)")
    return parser


def _add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--batch", type=_positive, metavar="N", help="the global batch (default: one row per device)")
    add("--seq", type=_positive, metavar="N", help="tokens in a row (default: the model's most, up to 2048)")
    add("--images", type=int, choices=range(65), metavar="N", help="in a vision-language model's row (default: 1)")
    add("--dtype", choices=["float32", "bfloat16", "float16", "config"], help="of the parameters (default: float32)")
    add("--lora", type=_positive, metavar="RANK", help="train only adapters of this rank on the linear layers")
    add("--trust-remote-code", action="store_true", help="run the Python files that come with a Hugging Face model")


def _add_planning_arguments(parser: argparse.ArgumentParser, needs_mesh: bool) -> None:
    add = parser.add_argument
    add("model", help="a Hugging Face name, folder or config.json; timm:NAME; or file.py:function")
    where = parser.add_mutually_exclusive_group(required=needs_mesh)
    where.add_argument("--mesh", help="its shape, outermost axis first, such as 8 or 4x8")
    where.add_argument("--devices", type=_positive, metavar="N", help="the number of devices; the shape is chosen")
    add("--hardware", help=f"{', '.join(PRESETS)} or a JSON file (default: this machine)")
    _add_model_arguments(parser)
    add("--memory", help="the cap for one device, such as 70GiB (default: its memory, less a reserve)")
    add("--optimizer", type=_optimizer, help="adamw (default), sgd, or bytes of state per parameter")
    add("--accumulate", type=int, help="backward passes for each optimizer step")
    add(
        "--microbatches",
        type=_count,
        metavar="N",
        help="the parts that a batch runs in, one after another (default: auto)",
    )
    add("--stages", type=_count, metavar="N", help="of a pipeline along the outermost axis (default: auto)")
    add("--decode", type=_positive, metavar="TOKENS", help="plan generating this many after a prompt of --seq")
    add("--offload-to", metavar="FOLDER", help="on a local disk (default: a GPU's host memory)")
    for name in ("precision", "strategy", "recompute", "schedule", "offload", "quantize", "compress", "backend"):
        default = getattr(Options, name) or ("the model's" if name == "precision" else "none")
        add(f"--{name}", choices=list(filter(None, CHOICES[name])), help=f"(default: {default})")
    add("--timeout", type=float, metavar="SECONDS", help="how long a rank waits for the others to make the same call")
    add("--inference", action="store_true", default=None, help="no training will follow")


def _plan(args: argparse.Namespace) -> None:
    _check_writable(args.output, args.html)
    with progress():
        plan, traced, _, _ = _planned(args, args.devices or parse_mesh(args.mesh), args.hardware, None)
    if args.output:
        plan.save(args.output)
    if args.html:
        write_atomically(args.html, page(plan))
    if args.listing:
        graph = traced.graph_for(plan)
        print(*map(printable, listing(lower(graph, bind(plan, graph))).split("\n")), sep="\n")
    else:
        print(plan)


def _planned(
    args: argparse.Namespace, mesh: Mesh | int, hardware: Hardware | str | None, given: Plan | None
) -> tuple[Plan, Traced, State, list[Tensor]]:
    options = {
        x.name: value
        for x in fields(Options)
        if x.name != "batch" and (value := getattr(args, x.name, None)) is not None
    }
    # Mistakes that are quick to find come before the slow work.
    Options.parse(options)
    shape, hardware = parse_mesh(mesh), None if hardware is None else load_hardware(hardware)
    inference = args.inference or bool(args.decode) or bool(given and given.options.inference)
    example = load_model(args.model, _wanted(args, inference), shape)
    options = ({"quantize": example.quantize} if example.quantize else {}) | options
    return traced_plan(example.model, mesh, example.args, example.kwargs, hardware, given, None, options)


def _wanted(args: argparse.Namespace, inference: bool) -> Wanted:
    quantize = getattr(args, "quantize", None)
    return Wanted(args.batch, args.seq, args.images, args.dtype, inference, args.trust_remote_code, quantize, args.lora)


def _show(args: argparse.Namespace) -> None:
    _check_writable(args.html)
    plan = Plan.load(args.plan)
    if args.html:
        write_atomically(args.html, page(plan))
    print(plan if args.module is None else report_modules(plan, args.module))


def _profile(args: argparse.Namespace) -> None:
    world = join(None, _device_type(args))
    world.from_first(lambda: _check_writable(args.output))
    text = profile(world.device.type).to_json()
    if world.is_first and args.output:
        write_atomically(args.output, text)
    elif world.is_first:
        print(text, end="")


def _bench(args: argparse.Namespace) -> None:
    given = Plan.load(args.plan) if args.plan else None
    if args.decode or (given and given.decode):
        raise UsageError("`bench` makes its inputs up, and so cannot generate. Time `generate()` itself.")
    mesh = args.devices or (parse_mesh(args.mesh) if args.mesh else given.mesh.shape if given else wanted_mesh(None))
    world = join(1 if args.one_rank else mesh, _device_type(args))
    hardware = args.hardware or (given.hardware if given else quick_profile(world))
    with progress() if world.is_first else contextlib.nullcontext():
        if world.process_group is not None and given is None:
            given = Plan.from_json(world.from_first(lambda: _planned(args, mesh, hardware, None)[0].to_json()))
        plan, traced, state, inputs = world.together(lambda: _planned(args, mesh, hardware, given))
        if traced.capture.guards and (
            traced.capture.symbols or not all(g.call is None or g.is_loop for g in traced.capture.guards)
        ):
            raise UsageError("what this model does depends on values, and `bench` makes those up. Time a real step.")
        if args.one_rank:
            world = World(world.device, replace(Place.first(plan.mesh.shape, world.device.type), groups=()))
        table = bench(
            traced,
            state,
            plan,
            inputs,
            world if args.one_rank else join(plan.mesh.shape, world.device.type),
            args.steps,
        )
    if world.is_first:
        print(*map(printable, heading(plan)), table, sep="\n")


def _check(args: argparse.Namespace) -> None:
    world = join(None, _device_type(args))
    say = print if world.is_first else lambda _: None
    for line in installation(world):
        say(line)
    if args.model:
        torch.manual_seed(0)
        example = world.together(lambda: load_model(args.model, _wanted(args, False), world.mesh))
        options = {name: getattr(args, name) for name in ("strategy", "recompute", "backend")}
        say(compare(example, world, args.mesh, options)[0])


def _device_type(args: argparse.Namespace) -> str:
    if args.device == "cuda" and not torch.cuda.is_available():
        raise UsageError("there is no CUDA device")
    return args.device or ("cuda" if torch.cuda.is_available() else "cpu")


def _check_writable(*paths: Path | None) -> None:
    for path in filter(None, paths):
        if path.is_dir() or not path.parent.is_dir():
            raise UsageError(f"cannot write {path}: " + ("it is a folder" if path.is_dir() else "no such folder"))


def _positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {2**31 - 1}")
    return int(text)


def _count(text: str) -> int | str:
    return text if text == "auto" else _positive(text)


def _optimizer(text: str) -> str | float:
    with contextlib.suppress(ValueError):
        return float(text)
    return text.lower()
