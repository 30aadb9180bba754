"""Ranks that are out of step all get an error that says who is where, and none hangs."""

import datetime
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Join

import autopar
from autopar import _torch
from autopar.compiler.planning import Planner
from autopar.distributed import control_group, deputy
from autopar.distributed.world import backend_for
from tests.models import Lambda, Stack
from tests.parity import assert_same_step, pair, whole
from tests.ranks import Ranks

X = torch.linspace(-2, 2, 48).view(6, 8).sin()


def started(**options):
    compiled, plain = pair(Stack(), strategy="fsdp", **options)
    assert_same_step(compiled, plain, X)
    return compiled, plain


def skips_backward(model, _):
    loss = model(X).sum()
    model(X) if dist.get_rank() else loss.backward()


def skips_a_step(model, _):
    dist.get_rank() or torch.optim.SGD(model.parameters(), lr=0).step()
    model(X)


ELSEWHERE = {
    skips_backward: r"rank 0 is running backward at .*test_control_group.py:\d+; rank 1 is calling the model at",
    skips_a_step: "rank 0 is stepping an optimizer",
}


def saves_alone(model, folder):
    model(X) if dist.get_rank() else autopar.save(folder, model)


def other_mesh(*_):
    autopar.compile(Stack(), [(2,), (1, 2)][dist.get_rank()])


def unseeded(*_):
    autopar.compile(Lambda(lambda m, x: x * m.table, table=torch.rand(8) + dist.get_rank()), backend="eager")(X)


def drifts(*_):
    model = autopar.compile(Lambda(lambda m, x: x * m.table, table=torch.rand(8)), backend="eager")
    model(X)
    model.table.add_(dist.get_rank())
    model(X)


ELSEWHERE |= {
    saves_alone: "rank 0 is saving a checkpoint",
    other_mesh: "rank 1 is joining the cpu mesh 1x2",
    unseeded: "tensor table differs between ranks 0 and 1",
    drifts: "tensor table differs between ranks 0 and 1",
}


def told_at_once(fault, folder):
    compiled, plain = started()
    with pytest.raises(autopar.UsageError, match=ELSEWHERE[fault]):
        fault(compiled, folder)
    assert_same_step(compiled, plain, X)


@pytest.mark.parametrize("fault", ELSEWHERE, ids=lambda fault: fault.__name__)
def test_ranks_that_do_different_things_are_told_and_can_go_on(two, fault, tmp_path):
    two.run(told_at_once, fault, tmp_path)


@mock.patch.object(deputy.Deputy, "call_others", mock.Mock())
def validates_alone():
    """As with a backend that does not count its collectives, so that nothing shows the other rank to be elsewhere."""
    model, _ = started(timeout=4)
    if dist.get_rank():
        with pytest.raises(RuntimeError):
            dist.barrier()
        return str(pytest.raises(autopar.AutoparError, model, X).value)
    with mock.patch.object(control_group, "WARN_AFTER", 2), mock.patch.object(control_group.log, "warning") as warning:
        error = pytest.raises(autopar.AutoparError, model, X).value
    assert "rank 1 did not come" in warning.call_args.args[1]
    return str(error)


def runs_out_of_memory():
    model, _ = started(timeout=4)
    if dist.get_rank():
        with mock.patch.object(model._autopar_runner.program, "forward", side_effect=torch.OutOfMemoryError("full")):
            pytest.raises(torch.OutOfMemoryError, model, X)
    return str(pytest.raises(autopar.AutoparError, model, X).value)


def compiles_alone():
    return dist.get_rank() or str(pytest.raises(autopar.AutoparError, autopar.compile, Stack(), timeout=1).value)


def on_new_ranks(function, *args):
    """Giving up ends their connections."""
    ranks = Ranks(2)
    try:
        return ranks.run(function, *args)
    finally:
        ranks.close()


def test_a_rank_that_waits_alone_warns_gives_up_and_wakes_the_other():
    first, second = on_new_ranks(validates_alone)
    assert "rank 1 did not come" in first and "test_control_group.py" in first
    assert "calling the model" in second


def test_a_rank_that_fails_in_a_step_wakes_the_other_from_its_collective():
    assert all("rank 1 is failing with OutOfMemoryError" in error for error in on_new_ranks(runs_out_of_memory))


def test_a_rank_that_compiles_alone_gives_up():
    assert "rank 1 did not come within 1 s" in on_new_ranks(compiles_alone)[0]


def stalls_in_a_step(shares_memory, options):
    """Rank 1 is alive, but does not run its part until rank 0 has left word of giving up."""
    os.environ["AUTOPAR_SHARED_MEMORY"] = str(int(shares_memory))
    compiled, plain = pair(Stack(), **options)
    assert_same_step(compiled, plain, X)
    runner, store = compiled._autopar_runner, _torch.default_store()
    object.__setattr__(runner.world, "timeout", 1.0)  # only now, as compiling takes the ranks unequal times
    if dist.get_rank():
        forward = runner.program.forward
        runner.program.forward = lambda box: (store.wait(["gave up"]), forward(box))[1]
    error = pytest.raises(autopar.AutoparError, lambda: [compiled(X) for _ in range(2)]).value
    store.set("gave up", "")
    assert _torch.timeout_of(dist.group.WORLD).total_seconds() > 1, "the script's group has its own timeout again"
    return str(error)


@pytest.mark.parametrize(
    "case",
    [(True, {"strategy": "fsdp"}), (False, {"strategy": "fsdp"}), (False, {"stages": 2})],
    ids=["shared memory", "gloo", "stages"],
)
def test_the_timeout_bounds_a_wait_inside_a_step(case):
    assert "but rank 1 did not come within 1 s" in on_new_ranks(stalls_in_a_step, *case)[0]


def plans_slowly():
    solve = Planner.solve
    dist.group.WORLD.set_timeout(datetime.timedelta(seconds=3))
    with mock.patch.object(Planner, "solve", lambda *args: (time.sleep(4), solve(*args))[1]):
        started()


def test_planning_may_outlast_the_timeout_of_the_scripts_group():
    on_new_ranks(plans_slowly)


@pytest.mark.parametrize(
    ("default", "backends"),
    [("gloo", [None, None]), ("nccl", ["gloo", None]), ("cpu:gloo,cuda:nccl", [None, "nccl"])],
)
def test_groups_for_gpus_leave_gloo_out(default, backends):
    with mock.patch.object(dist, "get_backend", lambda: default):
        assert [backend_for("cpu"), backend_for("cuda")] == backends


def all_fail():
    compiled, plain = started()
    with mock.patch.object(compiled._autopar_runner.program, "forward", side_effect=torch.OutOfMemoryError("full")):
        pytest.raises(torch.OutOfMemoryError, compiled, X)
    assert_same_step(compiled, plain, X)


def test_ranks_that_all_fail_can_try_again(two):
    two.run(all_fail)


def saves_two_at_once(folder):
    models = [started(), started()]
    for save in [autopar.save_in_background(folder / str(i), model) for i, (model, _) in enumerate(models)]:
        save.result()
    (first, _), (_, second) = models
    autopar.load(folder / "1", first)
    torch.testing.assert_close([whole(p) for p in first.parameters()], list(second.parameters()))


def test_two_models_may_be_saved_in_the_background_at_once(two, tmp_path):
    two.run(saves_two_at_once, tmp_path)


def by_hand(model, _):
    for p in model.parameters():
        p.data = p.data - 0.1 * p.grad


def clipped(model, optimizer):
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    optimizer.param_groups[0]["lr"] *= 0.5


def joins(update, counts, accumulate):
    compiled, plain = pair(Stack(), strategy="fsdp" if accumulate == 1 else "ddp", batch="local", accumulate=accumulate)
    batches, rank = torch.randn(max(counts), len(counts), 3, 8), dist.get_rank()
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9) for model in (compiled, plain)]

    def step(model, optimizer, rows):
        optimizer.zero_grad(set_to_none=update is by_hand)
        for _ in range(accumulate):
            model(rows).square().mean().backward()
        update(model, optimizer)

    with Join([compiled]):
        for rows in batches[: counts[rank], rank]:
            step(compiled, optimizers[0], rows)
    for index, rows in enumerate(batches):
        step(plain, optimizers[1], torch.cat([own for own, count in zip(rows, counts, strict=True) if index < count]))
    torch.testing.assert_close([whole(p) for p in compiled.parameters()], list(plain.parameters()))


@pytest.mark.parametrize(("update", "accumulate"), [(clipped, 1), (by_hand, 1), (clipped, 2)])
def test_under_join_ranks_train_as_one_device_does_on_the_rows_that_are_left(two, update, accumulate):
    two.run(joins, update, (1, 3), accumulate)


def test_three_ranks_join_one_after_another(three):
    three.run(joins, clipped, (3, 1, 2), 1)
