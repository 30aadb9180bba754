"""A repeated block is traced once. The graph must be the very one that tracing every block gives."""

import contextlib
import copy
import logging
import os
import random
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import autopar
from autopar.compiler.tracing import trace
from autopar.frontend.blocks import likeness
from autopar.frontend.capture import current_mode
from autopar.frontend.structure import Arguments
from autopar.ir.options import Options
from tests.frontend import test_random_models

DEPTH, WIDTH, ODD = 6, 4, 3
"""Of six blocks, the first, the template and the last are traced. A sly one is the fourth."""
SETTINGS = {"scale": 1}


def summary(model, kwargs, grad=True, **options):
    """All that the rest of the compiler takes from a trace."""
    mode = current_mode(Options(**options), "cpu", grad)
    traced, state = trace(model, model.forward, Arguments.of([], (), kwargs), mode)
    graph, capture = traced.graph, traced.capture
    return {
        "nodes": [
            (region.name, node.name, node.module, node.line) for region in graph.regions for node in region.nodes
        ],
        "fingerprint": graph.fingerprint,
        "constants": [x.tolist() for x in traced.constants],
        "ports": (traced.used, traced.reach, capture.contiguous, capture.copied),
        "python": (state.names, len(capture.effects), len(capture.guards)),
        "attributes": {type(x): capture.reads.by_class.get(type(x)) for x in model.modules()},
        "decomposed": traced.decomposed,
    }


@pytest.fixture
def repeats(monkeypatch, caplog):
    """A function that checks a model's graph, and returns how many of its blocks were not traced."""

    def check(model, kwargs, **options):
        twin = copy.deepcopy(model)
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "autopar"):
            found = summary(model, kwargs, **options)
        counts = re.findall(r"(\d+) calls of blocks repeat", caplog.text)
        if not counts:
            return 0
        with monkeypatch.context() as patch:
            patch.setattr(likeness, "LEAST_ALIKE", 10**9)
            for part, wanted in summary(twin, kwargs, **options).items():
                assert found[part] == wanted, part
        return int(counts[-1])

    return check


class Block(nn.Module):
    def __init__(self, index, work):
        super().__init__()
        self.index, self.work = index, work
        self.first, self.second = nn.Linear(WIDTH, WIDTH, False), nn.Linear(WIDTH, WIDTH, False)
        self.register_buffer("table", torch.rand(WIDTH))

    def forward(self, x, extra, kept):
        return self.work(self, x, extra, kept)

    def usual(self, x):
        return x + self.second(self.first(x).tanh())

    def odd(self, usual, unusual):
        return unusual if self.index == ODD else usual


class Stack(nn.Module):
    def __init__(self, work, between=lambda x, kept: x, finish=lambda x, kept: x.square().mean()):
        super().__init__()
        self.start, self.blocks = nn.Linear(WIDTH, WIDTH), nn.ModuleList(Block(i, work) for i in range(DEPTH))
        self.between, self.finish = between, finish

    def forward(self, x):
        x, kept, counts = self.start(x), [], [torch.arange(WIDTH) + (i == ODD) for i in range(len(self.blocks))]
        for block, count in zip(self.blocks, counts, strict=True):
            x = self.between(block(x, count, kept), kept)
        return self.finish(x, kept)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Joined(torch.autograd.Function):
    """As a router's loss joins in: only backward knows of `loss`."""

    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.new_ones(())


@torch.library.custom_op("test_blocks::scaled", mutates_args=())
def scaled(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


scaled.register_fake(torch.empty_like)
scaled.register_autograd(
    lambda ctx, grad: grad * ctx.scale,
    setup_context=lambda ctx, inputs, output: setattr(ctx, "scale", SETTINGS["scale"]),
)


def under(context):
    def work(m, x, *_):
        with m.odd(contextlib.nullcontext, context)():
            h = m.first(x)
        return x + m.second(h.to(x.dtype))

    return work


def writes_inside(m, x, *_):
    h = m.first(x).clone()
    h[:, :2] *= 2
    return x + m.second(h.relu_())


def keeps(m, x, _, kept):
    kept.append((h := m.first(x)).mean())
    return x + m.second(h)


def updates_a_buffer(m, x, *_):
    if m.index >= ODD:
        m.table.add_(1)
    return m.usual(x) * m.table.clone()


def sets_a_global(m, x, *_):
    SETTINGS["scale"] = m.odd(1, 2)
    result = m.usual(scaled(x))
    SETTINGS["scale"] = 1
    return result


def returns_another(m, x, *_):
    results = m.usual(x), m.usual(x * 2)
    return m.odd(*results)


def catches(m, x, *_):
    try:
        return m.usual(x) * m.odd(2, 3)
    except BaseException:
        return x


REPEATED = {
    "usual": lambda m, x, *_: m.usual(x),
    "dropout": lambda m, x, *_: F.dropout(m.usual(x), 0.1) * torch.rand_like(x),
    "buffer": lambda m, x, *_: m.usual(x * m.table) + m.table.clone(),
    "constant": lambda m, x, *_: m.usual(x) * torch.tensor([1.0, 2.0, 3.0, 4.0]),
    "argument": lambda m, x, count, _: m.usual(x) * count,
    "view": lambda m, x, *_: m.usual(x)[None].tanh().view(x.shape),
    "several results": lambda m, x, *_: m.usual(x) * m.first(x).max(-1, keepdim=True).values.chunk(1)[0],
    "unused layer": lambda m, x, *_: m.first(x) * m.second.weight.detach()[0],
    "no_grad": lambda m, x, *_: m.usual(x) * torch.no_grad()(m.usual)(x),
    "strides": lambda m, x, *_: m.usual(x) * m.table.as_strided((WIDTH,), (0,)),
    "writes inside": writes_inside,
    "keeps": keeps,
}
SLY = {
    "number": lambda m, x, *_: m.usual(x) * m.odd(2, 3),
    "kind of number": lambda m, x, count, _: m.usual(x) + count * m.odd(2, 2.0),
    "sign of zero": lambda m, x, *_: m.usual(x) * m.odd(0.0, -0.0),
    "function": lambda m, x, *_: m.odd(torch.sin, torch.cos)(m.usual(x)),
    "order of operands": lambda m, x, *_: torch.sub(*(x, m.usual(x))[:: m.odd(1, -1)]),
    "one layer twice": lambda m, x, *_: m.odd(m.second, m.first)(m.first(x)),
    "constant": lambda m, x, *_: m.usual(x) * torch.tensor([1.0, 2.0, 3.0, m.odd(4.0, 5.0)]),
    "rate": lambda m, x, *_: F.dropout(m.usual(x), m.index / 10),
    "longer": lambda m, x, *_: m.odd(lambda y: y, torch.sin)(m.usual(x)),
    "shorter": lambda m, x, *_: m.odd(torch.sin, lambda y: y)(m.usual(x)),
    "detached": lambda m, x, *_: m.usual(m.odd(lambda y: y, torch.detach)(x)),
    "Function": lambda m, x, *_: m.usual(m.odd(lambda y: y, Reversed.apply)(x)),
    "Function inside": lambda m, x, *_: m.usual(m.odd(lambda y: y, Reversed.apply)(m.first(x))),
    "Function in all": lambda m, x, *_: m.usual(Reversed.apply(x)),
    "value of an argument": lambda m, x, count, _: m.usual(x) * x[:, count[0]][:, None],
    "size by value": lambda m, x, count, _: m.usual(x) * x[:, count > 1].sum(),
    "no_grad": under(torch.no_grad),
    "autocast": under(lambda: torch.autocast("cpu", torch.bfloat16)),
    "saved tensors": under(lambda: torch.autograd.graph.saved_tensors_hooks(torch.sign, lambda x: x)),
    "buffer": updates_a_buffer,
    "global": sets_a_global,
    "result": returns_another,
    "except": catches,
}


def rows():
    return {"x": torch.randn(3, WIDTH)}


@pytest.mark.parametrize("name", REPEATED)
def test_equal_blocks_are_traced_once(name, repeats):
    assert repeats(Stack(REPEATED[name]), rows()) == DEPTH - 3


@pytest.mark.parametrize("name", SLY)
def test_a_block_that_differs_slyly_is_traced(name, repeats):
    assert repeats(Stack(SLY[name]), rows()) == 0


def collects(x, kept):
    kept.append(x)
    return x


USUAL, ALL = REPEATED["usual"], DEPTH - 3
AROUND = {
    "reads from inside": (keeps, {"finish": lambda x, kept: x.mean() + kept[ODD]}, 0),
    "reads from the template": (keeps, {"finish": lambda x, kept: x.mean() + kept[1]}, 0),
    "returns from inside": (keeps, {"finish": lambda x, kept: (x, kept[ODD])}, 0),
    "joins in backward": (keeps, {"finish": lambda x, kept: Joined.apply(x, kept[ODD]).mean()}, 0),
    "skip from a repeat": (USUAL, {"between": collects, "finish": lambda x, kept: x * kept[ODD]}, ALL),
    "skip around the template": (USUAL, {"between": collects, "finish": lambda x, kept: x + kept[0]}, ALL),
    "all outputs": (USUAL, {"between": collects, "finish": lambda _, kept: kept}, ALL),
    "early exit": (USUAL, {"between": collects, "finish": lambda x, kept: kept[ODD].sum()}, 0),
    "asks for a base": (REPEATED["view"], {"between": lambda x, _: x if x._base is None else x * 2}, 0),
    "in place": (USUAL, {"between": lambda x, _: x.mul_(2)}, 0),
    "derivative": (
        USUAL,
        {"between": collects, "finish": lambda x, kept: torch.autograd.grad(x.sum(), kept[0], create_graph=True)[0]},
        0,
    ),
}


@pytest.mark.parametrize("name", AROUND)
def test_what_crosses_a_blocks_boundary(name, repeats):
    work, around, count = AROUND[name]
    assert repeats(Stack(work, **around), rows()) == count


class Residual(Stack):
    """The sums lie outside the blocks, which also read one tensor that they all give a gradient."""

    def forward(self, x):
        x = memory = self.start(x)
        for block in self.blocks:
            x = x + block(x, memory, None)
        return x.square().mean()


def test_inputs_that_others_read_too(repeats):
    assert repeats(Residual(lambda m, x, memory, _: m.first(x * memory) * x + m.second(memory) * x), rows()) == ALL


CHANGES = {
    "frozen": (lambda blocks: blocks[ODD].first.requires_grad_(False), 2),
    "frozen at first": (lambda blocks: blocks[:2].requires_grad_(False), 2),
    "hook inside": (lambda blocks: blocks[ODD].first.register_forward_hook(lambda _m, _x, y: y * 2), 2),
    "hook on all": (lambda blocks: [x.first.register_forward_hook(lambda _m, _x, y: y * 2) for x in blocks], 3),
    "backward hook": (lambda blocks: [x.register_full_backward_hook(lambda *_: None) for x in blocks], 0),
    "tied inside": (lambda blocks: setattr(blocks[ODD].second, "weight", blocks[ODD].first.weight), 0),
    "tied between repeats": (lambda blocks: setattr(blocks[2].first, "weight", blocks[ODD].first.weight), 3),
    "tied to the template": (lambda blocks: setattr(blocks[1].first, "weight", blocks[0].first.weight), 3),
    "called twice": (lambda blocks: blocks.__setitem__(ODD, blocks[2]), 2),
}


@pytest.mark.parametrize("name", CHANGES)
def test_blocks_that_the_script_has_changed(name, repeats):
    model, (change, count) = Stack(REPEATED["usual"]), CHANGES[name]
    change(model.blocks)
    assert repeats(model, rows()) == count


def test_a_template_between_repeats(repeats):
    model = Stack(REPEATED["usual"])
    model.blocks.extend(Block(i, REPEATED["usual"]) for i in range(DEPTH, 9))
    for index in (3, 5, 7):
        model.blocks[index].work, model.blocks[index].is_gated = REPEATED["view"], True
    assert repeats(model, rows()) == 5


class Skipping(Stack):
    """A sum passes one gradient to both its terms, so the skip's looks just like the template's own."""

    def forward(self, x):
        x, kept = self.start(x), []
        for index, block in enumerate(self.blocks):
            y = block(x, None, kept)
            x = y + self.between(x, kept) if index == 1 else y
        return x.square().mean()


@pytest.mark.parametrize(("skipped", "count"), [(lambda x, _: x, ALL), (lambda _, kept: kept[1], 0)])
def test_a_skip_past_the_template_alone(skipped, count, repeats):
    def work(m, x, _, kept):
        kept.append(m.first(x))
        return m.second(kept[-1])

    assert repeats(Skipping(work, skipped), rows()) == count


def test_a_patch_that_torch_calls_runs_in_every_block(repeats, monkeypatch):
    relu = torch.relu
    monkeypatch.setattr(torch, "relu", lambda x: relu(x) * SETTINGS["scale"])

    def work(m, x, *_):
        SETTINGS["scale"] = m.odd(1, 2)
        result = F.relu(m.usual(x))
        SETTINGS["scale"] = 1
        return result

    assert repeats(Stack(work), rows()) == 0


def test_without_gradients_and_under_autocast(repeats):
    assert repeats(Stack(REPEATED["usual"]), rows(), grad=False) == DEPTH - 3
    assert repeats(Stack(REPEATED["usual"]), rows(), precision="bf16") == DEPTH - 3


def test_a_guard_after_the_blocks(repeats):
    model = Stack(REPEATED["usual"], finish=lambda x, _: x.sin().sum() if x.sum() > 0 else x.cos().sum())
    assert repeats(model, rows()) == DEPTH - 3


def test_repeats_get_their_own_gradients():
    plain = Stack(REPEATED["buffer"]).double()
    model, x = autopar.compile(copy.deepcopy(plain), backend="eager"), torch.randn(3, WIDTH).double()
    for each in (plain, model):
        each(x).backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])


@pytest.mark.parametrize("seed", range(2))
def test_rows_of_idioms(seed, repeats):
    draws = random.Random(seed)
    usual, unusual = draws.sample(["layer", "checkpoint", "setting", "table", "attribute", "mode", "key"], 2)
    blocks = map(test_random_models.Block, [*[usual] * DEPTH, unusual])
    assert repeats(nn.Sequential(nn.Linear(4, 4), *blocks), {"input": torch.randn(6, 4)}) == DEPTH - 1


OPERATORS = [
    lambda a, b: a + b,
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: a - b.detach(),
    lambda a, b: F.silu(a) * b,
    lambda a, b: a.t().contiguous().t(),
    lambda a, b: a.reshape(-1).view(b.shape),
    lambda a, b: a.clone().mul_(b),
    lambda a, b: torch.cat([a, b]).chunk(2)[1],
    lambda a, b: a.double().float(),
    lambda a, b: a.sum(0).expand_as(b),
]


class Wired(Stack):
    """Blocks of a few random operators. Now and then, the model reads again what has passed between or inside them."""

    def __init__(self, seed):
        draws = random.Random(seed)
        steps = [(draws.choice(OPERATORS), draws.randrange(3 + i), 2 + i, draws.choice((1, -1))) for i in range(3)]

        def work(m, x, other, kept):
            values = [other, x, m.first(x) if seed % 2 else x * m.first.weight[0]]
            for operator, first, second, order in steps:
                values.append(operator(*(values[first], values[second])[::order]))
            kept.append(values[2 + seed % 3])
            return values[-1] if seed % 5 else values[-1] + x

        super().__init__(work)
        self.wires = [
            (draws.randrange(i + 1), draws.choice([None, None, *OPERATORS[:3]]), draws.randrange(i + 1), draws.random())
            for i in range(DEPTH)
        ]

    def forward(self, x):
        between, inside = [self.start(x)], []
        for block, (other, operator, source, chance) in zip(self.blocks, self.wires, strict=True):
            y = block(between[-1], between[other].tanh() if chance > 0.9 or not other else between[other - 1], inside)
            between.append(operator(y, (inside if chance < 0.1 else between)[source]) if operator else y)
        return between[-1].square().mean()


def test_blocks_that_are_wired_at_random(repeats):
    """With `RANDOM_BLOCKS=200` in the environment, it draws that many models."""
    assert sum(repeats(Wired(seed), rows()) for seed in range(int(os.environ.get("RANDOM_BLOCKS", "6"))))


def test_a_stock_model_with_experts_a_window_and_a_cache(repeats):
    config = transformers.MixtralConfig(
        num_hidden_layers=4,
        hidden_size=16,
        intermediate_size=32,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_local_experts=4,
        sliding_window=4,
        attention_dropout=0.1,
        vocab_size=32,
    )
    ids = torch.randint(32, (2, 8))
    batch = {"input_ids": ids, "labels": ids.clone(), "attention_mask": torch.ones_like(ids)}
    assert repeats(transformers.MixtralForCausalLM(config).train(), batch, precision="bf16") == 1
