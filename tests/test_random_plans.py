"""Any valid plan, not only a good one, gives plain PyTorch's numbers."""

import os

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.random_graphs import LAYERS, check_random_lengths, check_random_plan

layers = st.lists(st.tuples(st.sampled_from(sorted(LAYERS)), st.integers(0, 5)), min_size=1, max_size=5)
shapes = st.tuples(st.integers(1, 4), st.sampled_from([3, 4, 8]))
seeds = st.integers(0, 2**16)


def examples(count):
    count *= int(os.environ.get("RANDOM_PLANS", 1))
    return settings(max_examples=count, deadline=None, derandomize=True, database=None, phases=[Phase.generate])


@examples(6)
@given(layers, shapes, seeds)
def test_on_one_device(layers, shape, seed):
    check_random_plan(layers, shape, (1,), seed)


@examples(5)
@given(layers, shapes, seeds)
def test_on_two_ranks(two, layers, shape, seed):
    two.run(check_random_plan, layers, shape, (2,), seed)


@examples(3)
@given(layers, shapes, st.sampled_from([(2, 2), (4,), (2, 1, 2)]), seeds)
def test_on_four_ranks(four, layers, shape, mesh, seed):
    four.run(check_random_plan, layers, shape, mesh, seed)


@examples(2)
@given(layers, st.integers(2, 4), st.sampled_from([(9, 14, 5, 21, 12), (48, 32, 64, 80, 112)]), seeds)
def test_at_other_lengths(two, layers, batch, lengths, seed):
    assert two.run(check_random_lengths, layers[:3], batch, lengths, (2,), seed)[0] < len(lengths)


def test_through_inductor(two):
    two.run(check_random_plan, [("attention", 0), ("odd mlp", 0), ("gate", 1)], (2, 4), (2,), 1, "inductor")


def test_a_wrong_rule_is_caught(two):
    bias_on_every_rank = "n, m k, k n -> m n"
    with pytest.raises(AssertionError, match="not close"):
        for seed in range(10):
            two.run(check_random_plan, [("linear", 0)] * 3, (2, 4), (2,), seed, wrong_rule=bias_on_every_rank)
