import torch
from torch import nn

import autopar
from tests.models import Lambda, Stack
from tests.parity import SLOW_CHIPS, assert_same_step, pair


def forward(m, x):
    tables = {kind: m.table(x, kind) for kind in m.kinds}
    return m.stack(x * tables["near"]) * tables["far"]


def model(kinds):
    table = Lambda(lambda _, x, kind: x.cos().sin().cos() if kind == "near" else (x * 2).cos())
    return Lambda(forward, kinds=kinds, table=table, stack=nn.Sequential(nn.Linear(8, 8), Stack()))


def test_the_plan_does_not_depend_on_the_order_of_independent_calls():
    x, orders = torch.randn(4, 8), (["near", "far"], ["far", "near"])
    first, second = (autopar.plan(model(kinds), 2, example_args=x, hardware=SLOW_CHIPS) for kinds in orders)
    assert first.model == second.model
    assert_same_step(*pair(model(orders[1])), x)
