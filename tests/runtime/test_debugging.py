"""`AUTOPAR_DEBUG`, `detect_anomaly` and `verify=True` name the module that is to blame, and change no result."""

import copy
import math
import os
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import autopar
from tests.ddp_twins import HARDWARE
from tests.models import Lambda, llama, text
from tests.parity import SLOW_CHIPS, assert_same_state, assert_same_step, pair, rules_restored, whole


def debug(mode):
    return mock.patch.dict(os.environ, AUTOPAR_DEBUG=mode)


class Block(nn.Module):
    """Its gain is a buffer, so all blocks are equal to the compiler. A negative input then breaks one of them."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.register_buffer("gain", torch.tensor(0.0))

    def forward(self, x, key):
        root = (x.sigmoid() * (1 + self.gain * key)).sqrt()
        return x + self.linear(root).masked_fill(torch.arange(8) > 5, -math.inf).softmax(-1)


ROOT_LINE = Block.forward.__code__.co_firstlineno + 1


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(4))

    def forward(self, x, key):
        for block in self.blocks:
            x = block(x, key)
        return x.square().mean()


def first_bad_value(gain, is_anomaly=False, **options):
    """Only the last row has a key, so the root is of a negative number there, or of zero."""
    compiled, plain = pair(Tower().double(), **options)
    x, key = torch.randn(8, 8, dtype=torch.float64), (torch.arange(8) == 7).double()[:, None]
    with torch.autograd.set_detect_anomaly(True) if is_anomaly else debug("nan"):
        assert_same_step(compiled, plain, x, key)
        compiled.blocks[2].gain.fill_(gain)
        with pytest.raises(autopar.NonFiniteError) as caught:
            compiled(x, key).backward()
    return str(caught.value)


@pytest.mark.parametrize("options", [{"strategy": "fsdp", "recompute": "full"}, {"stages": 2, "microbatches": 4}])
@pytest.mark.parametrize(("gain", "which"), [(-2, "forward"), (-1, "backward")])
def test_a_bad_value_is_named_with_its_line_pass_and_rank(two, options, gain, which):
    for message in two.run(first_bad_value, gain, **options):
        assert re.search(rf"rank 1: `\w+` makes it in the {which} pass of blocks.2, at \w+.py:{ROOT_LINE}\.", message)


def test_anomaly_detection_does_the_same():
    assert "`sqrt` makes it in the forward pass of blocks.2" in first_bad_value(-2, is_anomaly=True)


@pytest.mark.parametrize(("culprit", "words"), [("weight", "parameter f.weight"), ("x", "input"), ("loss", "script's")])
def test_a_bad_value_from_outside_is_named(culprit, words):
    compiled = pair(Lambda(lambda m, x: m.f(x).tanh(), f=nn.Linear(2, 2)))[0]
    tensors = {"weight": compiled.f.weight.detach(), "x": torch.ones(3, 2), "loss": torch.ones(1, 1)}
    tensors[culprit][0, 0] = math.nan
    with debug("nan"), pytest.raises(autopar.NonFiniteError, match=words):
        (compiled(tensors["x"]) * tensors["loss"]).sum().backward()


def test_an_unknown_mode_is_refused():
    with debug("on"), pytest.raises(autopar.UsageError, match="AUTOPAR_DEBUG must be"):
        pair(nn.Linear(2, 2))[0](torch.ones(2))


def plainly(batch):
    seen = []

    def forward(m, x):
        seen.append(x.sum().item())
        return (h := m.norm(m.f(x))).square().mean(), h

    torch.manual_seed(0)
    plain, x = Lambda(forward, f=nn.Linear(8, 8), norm=nn.BatchNorm1d(8)).double(), torch.randn(5, 8).double()
    compiled = autopar.compile(copy.deepcopy(plain), batch=batch, memory="1GiB", hardware=HARDWARE)
    rows = slice(None) if batch == "global" else [slice(2), slice(2, 5)][dist.get_rank()]
    with debug("plain"):
        loss, h = compiled(x[rows])
        (loss + h.exp().sum() * (1 if batch == "global" else 2)).backward()
    wanted, all_rows = plain(x)
    (wanted + all_rows.exp().sum()).backward()
    torch.testing.assert_close((loss, h), (wanted, all_rows[rows]))
    assert_same_state(compiled, plain)
    assert seen[0] == seen[1] and len(seen) == 2 and compiled.plan is None
    assert compiled.f.weight.to_local().numel() == 32


@pytest.mark.parametrize("batch", ["global", "local"])
def test_plain_mode_runs_the_models_own_python_on_sharded_parameters(two, batch):
    two.run(plainly, batch)


@torch.library.custom_op("test_debugging::running_sum", mutates_args=())
def running_sum(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(0)


running_sum.register_fake(torch.empty_like)
running_sum.register_autograd(lambda _, grad: grad.flip(0).cumsum(0).flip(0))


def with_a_wrong_rule(batch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), Lambda(lambda _, x: running_sum(x)), nn.Linear(8, 8))
    compiled = autopar.compile(model, verify=True, strategy="ddp", batch=batch, backend="eager", hardware=SLOW_CHIPS)
    with rules_restored(), pytest.raises(autopar.VerificationError, match=r"to differ is 1, at .* rule of .*running"):
        autopar.register_rule(torch.ops.test_debugging.running_sum.default)(lambda *_: "rows d -> rows d")
        compiled(torch.randn(4, 8))


@pytest.mark.parametrize("batch", ["global", "local"])
def test_verify_names_the_module_of_a_wrong_rule(two, batch):
    two.run(with_a_wrong_rule, batch)


def trained(wrap, **options):
    def forward(m, x):
        m.calls.append(x.sum())
        return m.b(m.drop(m.norm(m.a(x)))).square().mean()

    torch.manual_seed(0)
    layers = {"a": nn.Linear(8, 8), "norm": nn.BatchNorm1d(8), "b": nn.Linear(8, 8)}
    model = Lambda(forward, **layers, drop=nn.Dropout(options.pop("dropout", 0.0)), calls=[])
    compiled = getattr(autopar, wrap)(model, backend="eager", hardware=HARDWARE, **options)
    optimizer = torch.optim.SGD(compiled.parameters(), 0.1)
    for _ in range(2):
        compiled(torch.randn(4, 8)).backward()
        optimizer.step(), optimizer.zero_grad()
    return {name: whole(x) for name, x in model.state_dict().items()}, model.calls, torch.rand(1), model.training


def verifying_changes_nothing(wrap, options):
    with mock.patch("logging.Logger.info") as info:
        found = trained(wrap, verify=True, **options)
    assert str(info.call_args_list).count("matches plain PyTorch") == 1
    torch.testing.assert_close(found, trained(wrap, **options), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        ("compile", {"strategy": "fsdp", "dropout": 0.5}),
        ("compile", {"batch": "local", "accumulate": 2, "precision": "bf16"}),
        ("DistributedDataParallel", {"strategy": "fsdp"}),
    ],
)
def test_verify_leaves_the_run_as_it_would_have_been(two, wrap, options):
    two.run(verifying_changes_nothing, wrap, options)


def test_verify_puts_back_what_forward_changes_only_in_eval_mode(caplog):
    def forward(m, x):
        if not m.training:
            m.f.weight.detach().mul_(0.5)
        return m.drop(m.f(x)).square().mean()

    compiled, plain = pair(Lambda(forward, f=nn.Linear(8, 8), drop=nn.Dropout(0.5)), verify=True)
    with caplog.at_level("INFO", "autopar"):
        compiled(torch.randn(4, 8))
    assert "matches plain PyTorch" in caplog.text and torch.equal(whole(compiled.f.weight), plain.f.weight)


def a_language_model():
    compiled, plain = pair(llama(), verify=True, strategy="tp")
    with debug("nan"):
        assert_same_step(compiled, plain, **text())


def test_a_healthy_language_model_passes_both(two):
    two.run(a_language_model)
