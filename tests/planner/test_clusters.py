"""Choosing the mesh, pins, context parallelism, and meshes of other sizes."""

from dataclasses import replace
from itertools import chain
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Replicate, Shard

import autopar
from autopar.api import traced_plan
from autopar.codegen.transport import Place
from autopar.distributed.profile import affordable_side, profile
from autopar.planner.meshes import shapes
from autopar.solver import restrictions
from tests.models import VOCAB, Lambda, Stack, llama, text
from tests.parity import SLOW_CHIPS, assert_same_step, assert_trains_alike, pair
from tests.planner.test_search import GPU, plan_stack
from tests.programs import program_of
from tests.ranks import Ranks

CLUSTER = replace(GPU, devices_per_node=4, network_bandwidth=1e10)


def test_every_shape_of_up_to_three_axes_is_a_candidate():
    assert set(shapes(12)) == {(12,), (6, 2), (4, 3), (3, 4), (2, 6), (3, 2, 2), (2, 3, 2), (2, 2, 3)}
    assert list(shapes(7)) == [(7,)]


def test_the_mesh_follows_the_nodes():
    chosen, flat = (plan_stack([6 * 8192], 8192, mesh=mesh, hardware=CLUSTER) for mesh in (8, (8,)))
    assert chosen.mesh.shape == (2, 4)
    assert chosen.step_time < 0.95 * flat.step_time
    assert all(chosen.step_time <= entry.step_time for entry in chosen.baselines)


def test_six_devices_are_all_used_when_nothing_divides_by_six():
    plan = plan_stack([3 * 1021], 2048, mesh=6, depth=2, hardware=replace(GPU, flops=1e12))
    assert sorted(plan.mesh.shape) == [2, 3]


def test_an_infeasible_cap_names_a_number_of_devices():
    with pytest.raises(autopar.InfeasibleError, match=r"at least (8|16) devices"):
        plan_stack([64], 2048, mesh=(2,), memory="400MB")


def trains_on_a_chosen_mesh():
    pin = {"*.up.weight": [Replicate(), Shard(0)], "blocks.1.down.weight": "S0,S1"}
    compiled, plain = pair(Stack(), pin=pin)
    assert_trains_alike(compiled, plain, lambda: {"x": torch.randn(4, 8)})
    assert len({parameter.device_mesh for parameter in compiled.parameters()}) == 1
    return compiled.plan.mesh.shape, compiled.blocks[0].up.weight.placements, compiled.blocks[1].down.weight.placements


def test_pins_hold_and_the_parameters_move_to_the_chosen_mesh(four):
    assert four.run(trains_on_a_chosen_mesh)[0] == ((2, 2), (Replicate(), Shard(0)), (Shard(0), Shard(1)))


@pytest.mark.parametrize(
    ("pin", "message"),
    [
        ({"*.missing": "R"}, "matches no parameter"),
        ({"*.up.bias": "S1"}, "has 1 dims"),
        ({"*.up": "R", "*.0.up.weight": "S0"}, "two different layouts"),
        ({"*.up": "P"}, "cannot place"),
        ({"*.up": "R,R"}, "2 axes"),
    ],
)
def test_a_bad_pin_is_refused(pin, message):
    with pytest.raises(autopar.UsageError, match=message):
        autopar.plan(Stack(), 2, example_args=torch.ones(4, 8), pin=pin)


def context_parallel(factor, heads):
    """One long row. Everything but attention is split by token."""

    def broken_by(self, node, strategy):
        (split,) = strategy.splits
        if node.call and "attention" in node.call.name:
            return split is None or split.factor != factor
        return node.name.endswith(":mm") and (split is None or split.factor != "m")

    ids = torch.randint(VOCAB, (1, 64))
    model = llama(hidden_size=16, num_hidden_layers=1, num_attention_heads=heads, num_key_value_heads=heads)
    with mock.patch.object(restrictions.Restrictions, "broken_by", broken_by):
        compiled, plain = pair(model, (torch.distributed.get_world_size(),))
        assert_same_step(compiled, plain, input_ids=ids, labels=ids)
    splits = {node.splits[0] for region in compiled.plan.regions for node in region.nodes if ":attention" in node.name}
    return splits, {entry.kind for entry in compiled.plan.predicted.collectives}


@pytest.mark.parametrize("ranks", ["two", "four"])
def test_context_parallelism(ranks, request):
    ranks = request.getfixturevalue(ranks)
    splits, collectives = ranks.run(context_parallel, "kv", 4)[0]
    assert splits == {"kv"} and "all-to-all" in collectives
    splits, collectives = ranks.run(context_parallel, "query", 1)[0]
    assert splits == {"query"} and "all-gather" in collectives


def trains(mesh):
    compiled, plain = pair(llama(hidden_size=24, num_hidden_layers=1, num_attention_heads=6), mesh)
    assert_same_step(compiled, plain, **text(6, 12))
    return {entry.axis for entry in compiled.plan.predicted.collectives}


def test_parity_on_three_ranks(three):
    assert three.run(trains, (3,))[0] == {0}


def test_parity_on_three_axes():
    ranks = Ranks(8)
    try:
        assert ranks.run(trains, (2, 2, 2))[0] == {0, 1, 2}
    finally:
        ranks.close()


def test_ranks_in_every_row_and_column_of_8x8_issue_the_same_collectives():
    with torch.device("meta"):
        layers = nn.Sequential(nn.Embedding(64, 24), nn.Linear(24, 64))
        model = Lambda(lambda m, ids: F.cross_entropy(m.layers(ids), ids), layers=layers)
        inputs = {"ids": torch.empty(128, dtype=torch.int64)}
    options = {"strategy": "tp", "backend": "eager"}
    plan, traced, *_ = traced_plan(model, (8, 8), None, inputs, replace(SLOW_CHIPS, device="cuda"), None, None, options)

    def collectives(module):
        for node in module.graph.nodes:
            if node.op == "call_module":
                called = module.get_submodule(node.target)
                for body in chain(*called.bodies.values()) if hasattr(called, "bodies") else [called]:
                    yield from collectives(body)
            elif node.args and node.args[-1] in ("outer", "inner"):
                yield node.target, node.args[1:]

    def sequence(rank):
        place = Place((8, 8), divmod(rank, 8), ("outer", "inner"), "cuda")
        program = program_of(traced.graph, plan, place, torch.device("meta"))
        return [*collectives(program.forward), *collectives(program.backward(frozenset()))]

    first = sequence(0)
    assert {"outer", "inner"} <= {args[-1] for _, args in first if args}
    assert all(sequence(rank) == first for rank in (*range(9, 64, 9), 7, 56))


def two_machines():
    with mock.patch("socket.gethostname", return_value=f"machine{torch.distributed.get_rank() // 2}"):
        return profile("cpu", repeats=3)


def test_a_profile_finds_the_topology(four):
    first, *others = four.run(two_machines)
    assert others == [first] * 3
    assert first.devices_per_node == 2 and first.network_bandwidth
    assert {(link.size, link.stride) for link in first.links} == {(2, 1), (2, 2), (4, 1)}


@pytest.mark.parametrize(("flops", "side"), [(5e13, 4096), (1e11, 1024), (1e9, 256)])
def test_a_slow_card_is_profiled_on_small_matrices(flops, side):
    assert affordable_side(lambda n: 2 * n**3 / flops) == side
