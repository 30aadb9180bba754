"""A few blocks stand for all that are like them, and the step's time and memory come out as for the whole graph."""

import functools
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from autopar.analysis.offloading import feasible, offload_of
from autopar.analysis.regions import repeats
from autopar.codegen.memory.simulator import Simulator
from autopar.compiler.tracing import trace
from autopar.frontend.captured import Mode
from autopar.frontend.structure import Arguments
from autopar.ir.decisions import Copy, Passes, Pipeline
from autopar.ir.options import Options
from autopar.planner.stages import first_readers
from autopar.schedule.lower import lower, lower_abridged
from autopar.schedule.timing import time_step
from autopar.solver.problem import Problem, Twins
from tests.parity import SLOW_CHIPS
from tests.random_graphs import random_decisions

DEPTH = 48


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(8, hidden, bias=False), nn.Linear(hidden, 8, bias=False)

    def forward(self, x, table):
        return x + self.down(self.up(x * table).tanh())


class Deep(nn.Module):
    """All blocks read one table, and their widths go round `hidden`."""

    def __init__(self, hidden):
        super().__init__()
        self.blocks = nn.ModuleList(Block(hidden[index % len(hidden)]) for index in range(DEPTH))

    def forward(self, x, y):
        table = torch.arange(8.0).cos()
        for block in self.blocks:
            x = block(x, table)
        return F.mse_loss(x, y)


@functools.cache
def traced_with(hidden):
    model, inputs = Deep(hidden), {"x": torch.randn(16, 8), "y": torch.randn(16, 8)}
    return trace(model, model.forward, Arguments.of((), (), inputs), Mode(grad=True))[0]


def in_runs(graph, decisions, edge):
    """The decisions, with those of one block for all like it: one before the region `edge`, and another after."""
    runs = [[i for i in group if (i < edge) == side] for group in repeats(graph) for side in (True, False)]
    twins, held, loops = Twins(graph, list(filter(None, runs))), set(), []
    for index, leader in twins.region.items():
        own, theirs = graph.regions[index], graph.regions[leader]
        nodes = dict(zip(theirs.nodes, own.nodes, strict=True))
        values = {a.value: b.value for x, y in nodes.items() for a, b in zip(x.uses, y.uses, strict=True)}
        held |= {Copy(index, values[x.value], x.layout) for x in decisions.held if x.region == leader}
        for loop in (x for x in decisions.chunkings if graph.region_at(x.phase) == leader):
            phase = index if loop.phase == leader else graph.mirror(index)
            loops.append(replace(loop, phase=phase, splits={nodes[x]: s for x, s in loop.splits.items()}))
    return replace(
        decisions,
        strategies={node: decisions.strategies[twin] for node, twin in twins.node.items()},
        recompute=frozenset(node for node, twin in twins.node.items() if twin in decisions.recompute),
        held=frozenset(held),
        chunkings=tuple(loops),
    )


CASES = {
    "two axes": {"mesh": (2, 2)},
    "blocks of two kinds": {"hidden": (16, 32)},
    "accumulation": {"accumulate": 2},
    "nested": {"replays": (range(2, 18), range(19, 36))},
    "offload": {"offload": "all"},
    "nested offload": {"offload": "all", "replays": (range(2, 18), range(19, 36))},
    "microbatches": {"stages": 1, "passes": Passes.KEPT},
    "1f1b with offload": {"stages": 2, "offload": "all"},
    "zero-bubble": {"stages": 2, "schedule": "zero-bubble", "passes": Passes.AGAIN},
}


def case(seed, mesh=(2,), hidden=(16,), accumulate=1, replays=(), offload="none", stages=0, **pipelining):
    traced, pipeline = traced_with(hidden), None
    graph = traced.splitter.graph((4, 4, 4, 4), 4, 0, bool(seed % 2)) if stages else traced.graph
    if stages:
        virtual_stages = tuple(index * stages // len(graph.regions) for index in range(len(graph.regions)))
        owners = {node.name: virtual_stages[region] for node, region in first_readers(graph).items()}
        schedule, passes = pipelining.get("schedule", "1f1b"), pipelining.get("passes", Passes.EARLY)
        pipeline = Pipeline(stages, virtual_stages, owners, schedule, passes)
    offloaded = feasible(offload_of(offload, graph), graph, pipeline)
    offloaded = replace(offloaded, quiet=frozenset(range(60, 75) if offloaded else ()))
    options = Options(backend="eager", accumulate=accumulate)
    problem = Problem(graph, mesh, SLOW_CHIPS, options, {}, pipeline=pipeline, offload=offloaded)
    decisions = in_runs(graph, random_decisions(problem, random.Random(seed)), edge=34)
    return problem, replace(decisions, replays=replays, overlap=not replays)


def check(problem, decisions):
    whole, short = lower(problem.graph, decisions), lower_abridged(problem.graph, decisions)
    assert len(short.graph.regions) < len(whole.graph.regions)
    simulate = Simulator(problem.mesh, problem.options, "cpu", 0)
    assert simulate(short) == simulate(whole)
    expected, found = (time_step(schedule, problem.costs, problem.options) for schedule in (whole, short))
    assert found.kinds == pytest.approx(expected.kinds, rel=1e-9)
    assert {key: sorted(x) for key, x in found.collectives.items()} == {
        key: sorted(x) for key, x in expected.collectives.items()
    }


@pytest.mark.parametrize(("seed", "name"), list(enumerate(CASES)))
def test_an_abridged_schedule_has_the_time_and_memory_of_the_whole(seed, name):
    check(*case(seed, **CASES[name]))


def test_equal_blocks_are_lowered_a_fixed_number_of_times():
    problem, decisions = case(0)
    count = len(lower_abridged(problem.graph, in_runs(problem.graph, decisions, edge=0)).graph.regions)
    assert count <= 12
