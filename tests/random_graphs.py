"""Small random models, and random valid plans for them."""

import random
from dataclasses import replace
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import autopar
from autopar.analysis.rules.experts import is_experts
from autopar.analysis.strategies import boundary, read_through, with_ties
from autopar.compiler.planning import Planner
from autopar.compiler.tracing import trace
from autopar.distributed.world import join
from autopar.frontend.captured import Mode
from autopar.frontend.structure import Arguments
from autopar.ir.decisions import Chunking, Copy
from autopar.ir.options import Options
from autopar.planner.candidates import Candidate
from autopar.planner.chunk_growth import loops_around, loops_beside
from autopar.planner.constraints import Constraints
from autopar.planner.describe import describe
from autopar.planner.evaluator import Evaluator
from autopar.schedule.instructions import Convert
from autopar.schedule.loops import Wiring
from autopar.schedule.order import order
from autopar.solver.choices import Chooser
from autopar.solver.restrictions import Restrictions
from autopar.solver.rounds import Solution
from tests.parity import SLOW_CHIPS, assert_same_step, rules_restored

WIDTH = 12


def attend(qkv, heads):
    q, k, v = qkv.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def experts():
    from transformers.models.qwen3_moe import Qwen3MoeConfig, modeling_qwen3_moe

    layer = modeling_qwen3_moe.Qwen3MoeExperts(
        Qwen3MoeConfig(hidden_size=WIDTH, moe_intermediate_size=8, num_experts=4)
    )
    for weight in layer.parameters():
        nn.init.normal_(weight, std=0.3)
    return layer


def route(router, experts, tokens):
    weights, chosen = router(tokens).softmax(-1).topk(2)
    return experts(tokens, chosen, weights)


# Each layer maps (batch, length, WIDTH) to the same: its submodules, and a function of them, x, and an earlier value.
LAYERS = {
    "linear": (lambda: [nn.Linear(WIDTH, WIDTH)], lambda m, x, y: m[0](x)),
    "odd mlp": (lambda: [nn.Linear(WIDTH, 7), nn.Linear(7, WIDTH)], lambda m, x, y: m[1](m[0](x).tanh())),
    "attention": (lambda: [nn.Linear(WIDTH, 3 * WIDTH)], lambda m, x, y: attend(m[0](x), 4)),
    "scores": (list, lambda m, x, y: (x @ y.mT / 4).softmax(-1) @ x),
    "layer norm": (lambda: [nn.LayerNorm(WIDTH)], lambda m, x, y: m[0](x)),
    "batch norm": (lambda: [nn.BatchNorm1d(WIDTH)], lambda m, x, y: m[0](x.mT).mT),
    "convolution": (lambda: [nn.Conv1d(WIDTH, WIDTH, 3, padding=1, groups=2)], lambda m, x, y: m[0](x.mT).mT),
    "embedding": (lambda: [nn.Embedding(WIDTH, WIDTH)], lambda m, x, y: x + m[0](torch.arange(x.size(1)) * 5 % WIDTH)),
    "residual": (list, lambda m, x, y: x + y),
    "gate": (list, lambda m, x, y: x * y.sigmoid()),
    "centre": (list, lambda m, x, y: x - y.mean((0, 1)) + x.amax(-1, keepdim=True) / 2),
    "rotate": (list, lambda m, x, y: torch.cat([-x[..., WIDTH // 2 :], y[..., : WIDTH // 2]], -1)),
    "shift": (list, lambda m, x, y: F.pad(x[:, 1:], (0, 0, 0, 1)) + x[:1]),
    "shuffle": (list, lambda m, x, y: x.transpose(0, 1).reshape(x.shape).sin()),
}
MIXING_ROWS = {"batch norm", "centre", "shift", "shuffle"}
SPECIAL_LAYERS = {
    "wide mlp": (  # its gradients are large enough to be compressed
        lambda: [nn.Linear(WIDTH, 72), nn.Linear(72, 72), nn.Linear(72, WIDTH)],
        lambda m, x, y: m[2](m[1](m[0](x)).tanh()),
    ),
    "experts": (lambda: [nn.Linear(WIDTH, 4), experts()], lambda m, x, y: x + route(*m, x.flatten(0, 1)).view_as(x)),
}


class Layer(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.parts = kind, nn.ModuleList((LAYERS | SPECIAL_LAYERS)[kind][0]())

    def forward(self, x, y):
        return (LAYERS | SPECIAL_LAYERS)[self.kind][1](self.parts, x, y)


class RandomModel(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(Layer(kind) for kind, _ in layers)
        self.skips = [skip for _, skip in layers]
        self.head = nn.Linear(WIDTH, 8)

    def forward(self, x, labels):
        values = [x]
        for layer, skip in zip(self.layers, self.skips, strict=True):
            values.append(layer(values[-1], values[skip % len(values)]))
        return F.cross_entropy(self.head(values[-1]).mT, labels), values[len(values) // 2].sum(1)


def random_plan(traced, mesh, seed, experts=()):
    """`experts` has the factors by which layers of experts are split."""
    evaluator = Evaluator.of(traced, Constraints(mesh, SLOW_CHIPS, Options(backend="eager")), Candidate(mesh))
    return describe(evaluator(Solution(random_decisions(evaluator.problem, random.Random(seed), experts))))


def random_decisions(problem, rng, experts=(), nests=None):
    """Any strategy that the options allow for each node, any nodes recomputed, any copies held, any loops, and overlap
    or nested regions."""
    graph, mesh = problem.graph, problem.mesh
    choices = Chooser(problem, Restrictions(problem)).along(range(len(mesh)), {})
    calm = rng.choice([0, 0.8])  # nodes that are not split leave more for loops to cut
    strategies = {node: rng.choice(choices[node][: 1 if rng.random() < calm else None]) for node in graph.nodes}
    for node in graph.nodes:
        if parameter := graph.parameter_of(node):
            strategies[node] = boundary(node, mesh, strategies[parameter].results[0])
        elif experts and is_experts(node):
            strategies[node] = next(x for x in choices[node] if x.factors == experts)
    strategies, share = with_ties(graph, strategies, mesh), rng.random()
    again = frozenset(node for node in graph.nodes if node.call and graph.is_forward(node) and rng.random() < share)
    held = frozenset(
        Copy(graph.region_of(node), use.value, read_through(use.views, layout, mesh).root)
        for node in graph.nodes
        for use, layout in zip(node.uses, strategies[node].operands, strict=True)
        if rng.random() < 0.3
    )
    regions = range(len(graph.regions))
    edges = sorted(rng.sample(regions, 2) if nests else rng.choices(regions, k=rng.choice([0, 0, 2, 4])))
    replays = () if problem.pipeline else tuple(filter(None, map(range, edges[::2], edges[1::2])))
    overlap = not replays and rng.random() < 0.8
    decisions = replace(problem.blank, strategies=strategies, recompute=again, held=held)
    decisions = replace(decisions, overlap=overlap, replays=replays)
    return replace(decisions, chunkings=tuple(random_loops(graph, decisions, rng)))


def random_loops(graph, decisions, rng):
    for phase, steps in enumerate(order(graph, decisions)):
        for _ in range(rng.randrange(3)):
            wiring = Wiring(steps, decisions.mesh)
            anchors = rng.sample(list(wiring.origin), min(3, len(wiring.origin)))
            loops = [loop for anchor in anchors for loop in loops_around(wiring, anchor, decisions.mesh)]
            conversions = [step for step in steps if isinstance(step, Convert)]
            if staggered := bool(conversions) and rng.random() < 0.5:
                beside = loops_beside(wiring, [rng.choice(conversions)], decisions.mesh)
                loops = [(size, stretch_of(members, rng)) for size, members in beside] or loops
            if loops:
                size, members = rng.choice(loops)
                splits = {steps[index].node: strategy.splits[-1] for index, strategy in members.items()}
                yield (chunking := Chunking(phase, size, rng.randrange(1, size), splits, staggered=staggered))
                steps = wiring.enclose(chunking)


def stretch_of(members, rng):
    """Where a staggered loop is cut short at a conversion, it takes that in as one of its ends."""
    first, last = sorted(rng.choices(list(members), k=2))
    return {index: strategy for index, strategy in members.items() if first <= index <= last}


def random_case(layers, seed):
    torch.manual_seed(seed)
    plain, twin = RandomModel(layers).double(), RandomModel(layers).double()
    twin.load_state_dict(plain.state_dict())
    return plain, twin


def random_inputs(*shape):
    inputs = {"x": torch.randn(*shape, WIDTH, dtype=torch.float64), "labels": torch.randint(8, shape)}
    inputs["labels"][0, 1:] = -100
    return inputs


def check_random_plan(layers, shape, mesh, seed, backend="eager", wrong_rule=None):
    """Runs on every rank."""
    (plain, twin), inputs = random_case(layers, seed), random_inputs(*shape)

    def draw():
        traced, _ = trace(twin, twin.forward, Arguments.of((), (), inputs), Mode(grad=True))
        return random_plan(traced, mesh, seed)

    with rules_restored():
        if wrong_rule:
            autopar.register_rule(torch.ops.aten.addmm.default)(lambda *_, **__: wrong_rule)
        compiled = autopar.compile(twin, mesh, plan=join(mesh, "cpu").from_first(draw), backend=backend)
        try:
            assert_same_step(compiled, plain, **inputs)
        finally:
            if dist.is_initialized():
                dist.barrier()


def check_random_lengths(layers, batch, lengths, mesh, seed):
    """Every plan that is asked for is a random one. Returns how many programs the lengths take."""
    plain, twin = random_case(layers, seed)
    compiled, programs = autopar.compile(twin, mesh, backend="eager", hardware=SLOW_CHIPS), set()
    with mock.patch.object(Planner, "solve", lambda _, call, traced, *__: random_plan(traced, mesh, seed)):
        for length in lengths:
            for model in (compiled, plain):
                model.zero_grad()
            assert_same_step(compiled, plain, **random_inputs(batch, length))
            programs.add(compiled.graphs[0])
    return len(programs)
