"""Following a dim by the rules, and what the operators' records say about linearity."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar
from autopar.analysis.propagation import after_views, before_views, splits_keeping, strategy_keeping
from autopar.analysis.rules import table
from autopar.ir.graph import TensorType, Use, Value
from autopar.ir.layout import P, R, Shard
from autopar.passes.editing import call_of
from autopar.passes.views import narrow, permute, reshape
from tests.models import Lambda, Stack
from tests.parity import assert_same_state, pair

aten = torch.ops.aten


def tensor(*shape):
    return Use(Value("x", TensorType(shape, torch.float32)))


def test_a_digit_survives_views_that_keep_it_whole_both_ways():
    views = permute(reshape(tensor(4, 6, 8), (24, 8)), [1, 0]).views
    assert after_views(views, Shard(1), 6) == Shard(1, 4)
    assert before_views(views, Shard(1, 4), 6) == Shard(1)
    assert after_views(views, P, 6) == P

    sliced = narrow(tensor(4, 6, 8), 1, 1, 5).views
    assert after_views(sliced, Shard(0), 4) == Shard(0)
    assert after_views(sliced, Shard(1), 6) is None
    assert before_views(sliced, Shard(1), 5) == R


def test_a_node_passes_a_dim_on_or_sums_over_it_or_mixes_it():
    mm, _ = call_of(aten.mm.default, [tensor(24, 8), tensor(8, 2)], [tensor(24, 2).type])
    assert strategy_keeping(mm, 0, (Shard(0, 4), Shard(1)), (6, 2)).results == ((Shard(0, 4), P),)
    assert list(map(str, splits_keeping(mm, 2, Shard(0, 4), 6))) == ["m/4"]
    assert not splits_keeping(mm, 0, Shard(0), 5)

    softmax, _ = call_of(aten._softmax.default, [tensor(24, 8), 0, False], [tensor(24, 8).type])
    assert not splits_keeping(softmax, 0, Shard(0), 4)


def test_each_linear_form_names_the_arguments_of_an_overload():
    fits = {}
    for op, record in table.OPERATORS.items():
        if record.linear:
            names = set(record.linear.split()) - {"+", "*"}
            fits.setdefault(op.overloadpacket, []).append(names <= {x.name for x in op._schema.arguments})
    assert len(fits) > 50 and not [packet for packet, found in fits.items() if not any(found)]


@torch.library.custom_op("tests::halved", mutates_args=())
def halved(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halved.register_fake(torch.empty_like)
halved.register_autograd(lambda ctx, grad: halved(grad))


@pytest.mark.parametrize(("facts", "is_early"), [({}, False), ({"linear": "x"}, True)])
def test_a_backward_pass_runs_early_only_if_each_operator_is_known_to_be_linear(facts, is_early, replace_rule):
    autopar.register_rule(halved, **facts)(lambda *_: "... -> ...")
    model = Lambda(lambda m, x: halved(m.stack(x)).square().mean(), stack=Stack())
    plan = autopar.plan(model, example_args=torch.randn(4, 8), microbatches=2, hardware="h100")
    assert (plan.pipeline.passes == "early") == is_early


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad.clamp(-1e-3, 1e-3))


def in_chunks(logits, labels):
    return sum(map(F.cross_entropy, logits.chunk(2), labels.chunk(2)))


@pytest.mark.parametrize(
    ("loss", "is_fused"),
    [
        (in_chunks, True),
        (lambda logits, labels: F.cross_entropy(F.gelu(logits), labels), True),
        (lambda logits, labels: F.cross_entropy(Clipped.apply(logits), labels), False),
    ],
)
def test_the_heads_gradients_are_made_in_forward_only_through_linear_operators(loss, is_fused):
    compiled, plain = pair(Lambda(lambda m, x, labels: loss(m.head(x), labels), head=nn.Linear(4, 40)).double())
    x, labels = torch.randn(32, 4).double(), torch.randint(40, (32,))
    for model in (compiled, plain):
        (3 * model(x, labels)).backward()
    assert_same_state(compiled, plain)
    assert any(node.name.endswith(".scaled") for region in compiled.plan.regions for node in region.nodes) == is_fused
