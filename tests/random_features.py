"""Random valid plans with pipelines, microbatches, offload, compression, accumulation and nesting, in any mixture."""

import contextlib
import copy
import math
import random
import tempfile
from dataclasses import replace
from unittest import mock

import torch

import autopar
from autopar.analysis.offloading import feasible, offload_of
from autopar.distributed.world import join
from autopar.ir.decisions import Offload
from autopar.ir.mesh import of_a_stage
from autopar.planner.candidates import Candidate
from autopar.planner.describe import describe
from autopar.planner.evaluator import Evaluator
from autopar.solver.rounds import Solution
from tests.parity import SLOW_CHIPS, assert_same_state, loss_of
from tests.random_graphs import LAYERS, MIXING_ROWS, RandomModel, random_decisions, random_inputs
from tests.streams import stream_rules

SCHEDULES = ("1f1b", "interleaved", "zero-bubble")
OFFLOADS = ("optimizer", "parameters", "activations", "all")
ROUNDING = {None: None, "bf16": 0.02, "fp8": 0.15, "powersgd": 0.02}
"""Of a gradient's norm. PowerSGD's rank is above that of the wide layer's gradient, so it loses only what bf16 does."""


def draw_options(rng, mesh, fixed):
    stages = fixed.get("stages", rng.choice([1, mesh[0]]))
    devices = math.prod(mesh) // stages
    return {
        "stages": stages,
        "microbatches": rng.choice([1, 2, 3, 4] if stages > 1 else [1, 1, 2, 3]),
        "schedule": rng.choice(SCHEDULES) if stages > 1 else "auto",
        "strategy": rng.choice(["auto", "auto", "ddp", "fsdp", "tp", "ep"]) if devices > 1 else "auto",
        "offload": rng.choice(["none", "none", *OFFLOADS]),
        "compress": rng.choice([None, None, None, "bf16", "fp8", "powersgd"]) if devices > 1 else None,
        "accumulate": rng.choice([1, 1, 2]),
    } | fixed


def draw_model(rng, options):
    """With skip connections, and sometimes a frozen layer or one that is used twice."""
    is_split = options["stages"] * options["microbatches"] > 1
    kinds = rng.choices(sorted(LAYERS.keys() - (MIXING_ROWS if is_split else set())), k=rng.randrange(1, 4))
    kinds += ["linear"] * (options["stages"] * 2 - 1)
    kinds += ["wide mlp"] * bool(options["compress"]) + ["experts"] * (options["strategy"] == "ep")
    rng.shuffle(kinds)
    model = RandomModel([(kind, rng.randrange(6)) for kind in kinds])
    if rng.random() < 0.3:
        model.layers.append(rng.choice(model.layers))
        model.skips.append(0)
    if rng.random() < 0.3 and (layer := rng.choice(model.layers)).kind != "wide mlp":
        layer.requires_grad_(False)
    return model if options["compress"] or options["strategy"] == "ep" else model.double()


def draw_plan(rng, nests, traced, constraints, *_):
    """In place of the planner's search."""
    mesh, options = constraints.mesh, constraints.options
    stages, count = options.stages, options.microbatches
    schedule, depth = options.schedule if stages > 1 else "1f1b", 1 + (options.schedule == "interleaved")
    candidate = Candidate(of_a_stage(mesh, stages))
    if stages * count > 1:
        candidate = Candidate(candidate.mesh, stages, count, schedule, depth, rng.random() < 0.5, rng.random() < 0.5)

    def virtual_stages(graph, *_):
        cuts = rng.sample(range(1, len(graph.regions)), stages * depth - 1)
        return tuple(sum(cut <= region for cut in cuts) for region in range(len(graph.regions)))

    with mock.patch("autopar.planner.evaluator.balanced_stages", virtual_stages):
        evaluator = Evaluator.of(traced, constraints, candidate)
    graph, share = evaluator.problem.graph, rng.choice([0.6, 1])

    def some(items, share=share):
        return frozenset([x for x in sorted(items) if rng.random() < share] or sorted(items)[:1])

    most = offload_of(options.offload, graph)
    parameters = some(most.parameters)
    quiet = some(range(len(graph.phases)), rng.choice([0, 0.5]))
    offload = Offload(some(most.optimizer) | parameters, parameters, some(most.activations), quiet)
    problem = replace(evaluator.problem, offload=feasible(offload, graph, evaluator.problem.pipeline))
    return describe(evaluator.with_problem(problem)(Solution(random_decisions(problem, rng, nests=nests))))


def check_random_features(mesh, seed, nests=False, **fixed):
    """Train for two steps beside plain PyTorch, on every rank. Returns the plan. What is not `fixed` is drawn."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    options = draw_options(rng, mesh, fixed)
    plain = draw_model(rng, options)
    shape, dtype = (rng.randrange(max(2, options["microbatches"]), 7), rng.choice([3, 4])), plain.head.weight.dtype
    used = rng.choice([slice(1), slice(1), slice(1, 2), slice(2)])
    in_a_folder, returns_loss, differentiates_x, evaluates = (rng.random() < p for p in (0.5, 0.7, 0.3, 0.3))
    if not returns_loss:
        plain.register_forward_hook(lambda _, __, outputs: (outputs[0][None], outputs[1]))

    def draw_inputs():
        inputs = random_inputs(*shape)
        return inputs | {"x": inputs["x"].to(dtype).requires_grad_(differentiates_x)}

    hardware = replace(SLOW_CHIPS, link_bandwidth=1e7, device="cpu" if in_a_folder else "cuda")
    twin, example = copy.deepcopy(plain), draw_inputs()
    with contextlib.ExitStack() as stack:
        rules = stack.enter_context(stream_rules())
        folder = {"offload_to": stack.enter_context(tempfile.TemporaryDirectory())} if in_a_folder else {}
        given = options | folder | {"backend": "eager", "optimizer": 8}

        def planned():
            with mock.patch("autopar.compiler.planning.search", lambda *args, **_: draw_plan(rng, nests, *args)):
                return autopar.plan(twin, mesh, example_kwargs=example, hardware=hardware, **given).to_json()

        plan = autopar.Plan.from_json(join(mesh, "cpu").from_first(planned))
        compiled = autopar.compile(twin, mesh, plan=plan, hardware=hardware, **folder)
        optimizers = [torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9) for model in (compiled, plain)]
        for _ in range(2):
            for _ in range(options["accumulate"]):
                assert_same_pass(compiled, plain, draw_inputs(), used, exact=not options["compress"])
            assert_same_state(compiled, plain, ROUNDING[options["compress"]])
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        assert compiled.plan == plan
        if evaluates and not options["compress"]:  # the planner must keep to the random plan's layouts
            with torch.no_grad():
                torch.testing.assert_close(compiled.eval()(**example), plain.eval()(**example))
        assert not rules.races
    return plan


def assert_same_pass(compiled, plain, inputs, used, exact):
    found = []
    for model in (compiled, plain):
        own = copy.deepcopy(inputs)
        outputs = model(**own)
        loss_of(outputs[used] if outputs[used][0].requires_grad else outputs).backward()
        found.append((outputs, own["x"].grad))
    torch.testing.assert_close(*found, **{} if exact else {"rtol": 0.02, "atol": 0.02})
