"""The solver finds what people write by hand where that is best, and the optimum where all plans can be listed."""

import itertools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar
from autopar.analysis.strategies import boundary
from autopar.compiler.tracing import trace
from autopar.frontend.captured import Mode
from autopar.frontend.structure import Arguments
from autopar.ir.decisions import Decisions
from autopar.ir.options import Options
from autopar.planner.candidates import Candidate
from autopar.planner.constraints import Constraints
from autopar.planner.evaluator import Evaluator
from autopar.planner.search import search
from autopar.solver.choices import Chooser
from autopar.solver.restrictions import Restrictions
from autopar.solver.rounds import Solution
from tests.models import Lambda, Stack, llama

GPU = autopar.Hardware(
    flops=1e14,
    memory=2**40,
    memory_bandwidth=2e12,
    link_bandwidth=2e11,
    link_latency=1e-6,
    kernel_latency=4e-6,
    overlap=0,
)


def plan_stack(rows, width, mesh=4, depth=4, **options):
    """The loss is inside, so that no output has to be gathered."""
    with torch.device("meta"):
        model = Lambda(lambda m, x: m.stack(x).square().mean(), stack=Stack(width, 4 * width, depth))
        x = torch.empty(*rows, width)
    return autopar.plan(model, mesh, example_args=x, **{"hardware": GPU, "backend": "eager"} | options)


def node(plan, name):
    return next(node for region in plan.regions for node in region.nodes if node.name == name)


def matrices(plan):
    return {entry.layout for entry in plan.parameters.values() if len(entry.shape) == 2}


def calls(plan):
    return {entry.kind: entry.count for entry in plan.predicted.collectives}


def recomputed(plan):
    return [name for region in plan.regions for name in region.recompute]


def test_a_large_batch_gets_ddp():
    plan = plan_stack([2**15], 256, optimizer="sgd")
    assert matrices(plan) == {"R"}
    assert node(plan, "stack.blocks.1.up:addmm").splits == ("m",)
    assert set(calls(plan)) == {"all-reduce"}
    assert not recomputed(plan)


def test_large_optimizer_state_gets_zero():
    """State and gradients are sharded, and each weight is gathered once and held."""
    plan = plan_stack([2**15], 2048)
    assert matrices(plan) == {"S0"}
    assert node(plan, "stack.blocks.1.up:addmm").strategy == "S0 = R x S0 x R"
    assert calls(plan)["all-gather"] == calls(plan)["reduce-scatter"] == 8
    assert "stack.blocks.1.up.weight" in {held.value for held in plan.regions[2].held}


def test_a_cap_turns_zero_into_fsdp():
    roomy = plan_stack([2**15], 2048, depth=8, recompute="none")
    plan = plan_stack([2**15], 2048, depth=8, recompute="none", memory=roomy.peak_memory - 2**29)
    assert node(plan, "stack.blocks.1.up:addmm").splits == ("m",)
    assert "R" not in matrices(plan)
    assert calls(plan)["all-gather"] > calls(roomy)["all-gather"]


def test_large_weights_and_few_rows_get_tensor_parallelism():
    plan = plan_stack([64], 8192)
    assert [node(plan, f"stack.blocks.1.{name}:addmm").splits for name in ("up", "down")] == [("n",), ("k",)]
    assert [plan.parameters[f"stack.blocks.1.{name}.weight"].layout for name in ("up", "down")] == ["S0", "S1"]


def test_tensor_parallelism_splits_the_norms_by_sequence():
    plan = plan_stack([1, 2048], 8192)
    assert node(plan, "stack.blocks.1.up:addmm").splits == ("n",)
    assert node(plan, "stack.blocks.1.norm:native_layer_norm").strategy.startswith("S1 &")
    assert {"all-gather", "reduce-scatter"} <= set(calls(plan))


def test_a_large_vocabulary_is_split_and_its_logits_never_gathered():
    with torch.device("meta"):
        model = Lambda(lambda m, x, y: F.cross_entropy(m.head(x), y), head=nn.Linear(1024, 2**18, bias=False))
        plan = autopar.plan(model, 4, example_args=(torch.empty(512, 1024), torch.empty(512).long()), hardware=GPU)
    assert node(plan, "head:mm").splits == ("n",)
    assert sum(entry.bytes for entry in plan.predicted.collectives) < 2**20


def test_two_axes_mix_data_and_tensor_parallelism():
    """With 4 to 8 times as many rows as features, the weights are less to send than all rows, and more than half."""
    cluster = replace(GPU, devices_per_node=4, network_bandwidth=1e10)
    plan = plan_stack([6 * 8192], 8192, mesh=(2, 4), hardware=cluster, stages=1)
    assert [node(plan, f"stack.blocks.1.{name}:addmm").splits for name in ("up", "down")] == [("m", "n"), ("m", "k")]


def test_overlap_makes_sharded_data_parallelism_the_best():
    cluster = replace(GPU, devices_per_node=4, network_bandwidth=1e10, overlap=0.8)
    plan = plan_stack([8 * 8192], 8192, mesh=(2, 4), hardware=cluster, stages=1)
    assert node(plan, "stack.blocks.1.up:addmm").splits == ("m", "m/2")
    assert plan.predicted.time["communication"] < 0.6 * sum(entry.seconds for entry in plan.predicted.collectives)


def test_regions_nest_when_the_blocks_inputs_alone_are_too_much():
    def plan(**options):
        return plan_stack([4096], 64, mesh=1, depth=24, optimizer="sgd", microbatches=1, **options)

    with pytest.raises(autopar.InfeasibleError) as caught:
        plan(memory=1)
    inputs, least = 24 * 4096 * 64 * 4, caught.value.min_memory
    tight, roomier = plan(memory=least), plan(memory=inputs * 9 // 10)
    assert tight.predicted.memory["activations"] < 0.4 * inputs
    assert sum(r.replay for r in tight.regions) > sum(r.replay for r in roomier.regions) > 0
    assert tight.step_time > roomier.step_time
    assert "Nested runs" in str(tight)


def test_one_long_row_splits_attention_by_head():
    with torch.device("meta"):
        model = llama(hidden_size=512, intermediate_size=1024, num_attention_heads=8)
        ids = torch.empty(1, 2048).long()
    plan = autopar.plan(model, 4, example_kwargs={"input_ids": ids, "labels": ids}, hardware=replace(GPU, flops=1e12))
    assert node(plan, "model.layers.1.self_attn:attention").splits == ("head",)  # there are only two KV heads


def test_time_falls_as_the_cap_rises_and_blocks_differ():
    with pytest.raises(autopar.InfeasibleError) as caught:
        plan_stack([4096], 256, mesh=1, depth=8, memory=1)
    low, high = caught.value.min_memory, plan_stack([4096], 256, mesh=1, depth=8).peak_memory
    caps = [low + (high - low) * step // 5 for step in range(6)]
    plans = [plan_stack([4096], 256, mesh=1, depth=8, memory=cap) for cap in caps]
    assert low < 0.4 * high
    assert all(plan.peak_memory <= cap for plan, cap in zip(plans, caps, strict=True))
    assert all(tight.step_time > roomy.step_time for tight, roomy in itertools.pairwise(plans))
    assert len({len(region.recompute) for region in plans[3].regions[1:-1]}) > 1


def test_min_memory_does_not_depend_on_the_hardwares_speed():
    found = set()
    for hardware in (GPU, replace(GPU, flops=1e9, link_latency=1.0)):
        with pytest.raises(autopar.InfeasibleError) as caught:
            plan_stack([64], 64, hardware=hardware, memory=1)
        found.add(caught.value.min_memory)
    assert len(found) == 1


@pytest.mark.parametrize(
    ("policy", "wanted"),
    [("none", []), ("selective", ["gelu", "layer_norm"]), ("full", ["addmm", "gelu", "layer_norm"])],
)
def test_recompute_policies(policy, wanted):
    names = [name for name in recomputed(plan_stack([64], 64, mesh=1, recompute=policy)) if ".blocks.1" in name]
    assert sorted(name.partition(":")[2].removeprefix("native_") for name in names) == wanted


SMALL_MODELS = {
    "matmul": lambda m, x: (x @ m.w).sum(),
    "relu": lambda m, x: (x @ m.w).relu(),
}


def every_plan(traced, constraints):
    """Every choice of a strategy for each node."""
    evaluator = Evaluator.of(traced, constraints, Candidate(constraints.mesh))
    graph, mesh, problem = traced.graph, constraints.mesh, evaluator.problem
    choices = Chooser(problem, Restrictions(problem)).along(range(len(mesh)), {})
    free = [node for node in graph.nodes if not graph.parameter_of(node)]
    for picked in itertools.product(*(choices[node] for node in free)):
        strategies = dict(zip(free, picked, strict=True))
        for node in graph.nodes:
            if parameter := graph.parameter_of(node):
                strategies[node] = boundary(node, mesh, strategies[parameter].results[0])
        yield evaluator(Solution(Decisions(mesh, strategies, overlap=True)))


@pytest.mark.parametrize("name", SMALL_MODELS)
@pytest.mark.parametrize(("rows", "inner", "columns"), [(4096, 64, 64), (8, 4096, 2048), (1024, 8192, 16), (4, 4, 4)])
def test_the_solver_matches_exhaustive_search(name, rows, inner, columns):
    with torch.device("meta"):
        model, x = Lambda(SMALL_MODELS[name], w=nn.Parameter(torch.empty(inner, columns))), torch.empty(rows, inner)
    traced, _ = trace(model, model.forward, Arguments.of(["x"], [x], {}), Mode(grad=True))
    constraints = Constraints((2,), replace(GPU, flops=1e12), Options(backend="eager"))
    times = [plan.seconds for plan in every_plan(traced, constraints)]
    assert max(times) > 1.2 * min(times)
    assert search(traced, constraints).step_time == pytest.approx(min(times), rel=1e-3)
