"""What the walk over a model's objects must find, and what a trace must leave alone."""

import pytest
import torch
from torch import nn

from tests.frontend.test_reach import model, net, rows, same, train


def teacher_that_is_passed(wrap):
    teacher = nn.BatchNorm1d(8)
    m = wrap(model(lambda m, x, teacher: net(m, teacher(x))))
    return train(m, 2, after=lambda *_: teacher.state_dict(), draw=lambda step: [rows(step), teacher])


def index_error_that_is_caught(wrap):
    def forward(m, ids):
        try:
            return net(m, m.table(ids))
        except IndexError:
            return net(m, m.table(ids.clamp(max=9)))

    return train(wrap(model(forward, table=nn.Embedding(10, 8))), 2, draw=lambda step: [torch.tensor([1, 9 + step])])


def adjacency_that_is_made_sparse(wrap):
    m = wrap(model(lambda m, x: (x @ x.T).relu().to_sparse() @ net(m, x)))
    return train(m, 2)


@pytest.mark.parametrize("script", [teacher_that_is_passed, index_error_that_is_caught, adjacency_that_is_made_sparse])
def test_a_script_that_may_run_plain_agrees_with_its_twin(script):
    same(script, compiles=False)
