"""Models trained by the code that a GPU would get, with real values."""

import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import autopar
import autopar_kernels as kernels
from autopar import ops
from autopar.distributed import gpus
from autopar.frontend.lowerings.autocast import Policy, policy_of
from autopar.ir.hardware import PRESETS, as_configured
from autopar.ops import buckets, matmuls
from tests.cards import as_on_a_gpu, winning
from tests.models import Lambda, Stack, gpt2, llama, one_layer, text
from tests.parity import assert_same_state, assert_same_step, assert_trains_alike, pair


def trains(build, lengths=(12,), kernels_win=True, **options):
    """Returns the names of what the emitted code calls."""
    with as_on_a_gpu(kernels_win), winning("split"):
        compiled, plain = pair(build(), backend="inductor", **options)
        programs = set()
        for batch in (text(4, length) for length in lengths):
            for model in (compiled, plain):
                model(**batch).loss.backward()
            programs.add(compiled.graphs[0])
        assert len(programs) <= 2
        assert_same_state(compiled, plain, tolerance=0.05 if options.get("precision") else None)
    return {str(node.target) for graph in compiled.graphs for node in graph.graph.nodes}


def test_a_llama_trains_through_every_kernel(interpreter):
    assert interpreter(trains, one_layer, (12, 9, 10), precision="bf16") >= set(map(str, kernels.REFERENCES))


def test_layer_norms_go_through_the_kernels(interpreter):
    assert {str(kernels.norm), str(kernels.norm_backward)} <= interpreter(trains, gpt2)


def test_a_kernel_that_loses_is_replaced(interpreter):
    assert interpreter(trains, one_layer, (12, 9, 14), kernels_win=False).isdisjoint(map(str, kernels.REFERENCES))


def grouped():
    return llama(num_hidden_layers=1, num_key_value_heads=1)


def test_grouped_queries_with_padding_and_40_tokens(interpreter):
    assert "aten.as_strided.default" in interpreter(trains, grouped, (40,))


def odd_vocabulary():
    return llama(num_hidden_layers=1, vocab_size=1027)


def splits_the_vocabulary():
    with mock.patch.object(matmuls, "_split", wraps=matmuls._split) as split:
        trains(odd_vocabulary, (64,), precision="bf16")
    return split.called


def test_an_odd_vocabulary_is_split_for_the_tensor_cores(interpreter):
    assert interpreter(splits_the_vocabulary)


def pitches(has_bias, has_loss, kernels_win):
    """Of the operands of each matmul that has the odd size."""

    def forward(m, x, labels):
        logits = m.head(m.first(x))
        return F.cross_entropy(logits, labels) if has_loss else logits

    model = Lambda(forward, first=nn.Linear(32, 32), head=nn.Linear(32, 1027, has_bias))
    with as_on_a_gpu(kernels_win), mock.patch.object(matmuls, "multiply", wraps=matmuls.multiply) as multiply:
        compiled, plain = pair(model, backend="inductor", precision="bf16", hardware="h100")
        inputs = torch.randn(48, 32), torch.randint(1027, (48,))
        for each in (compiled, plain):
            each(*inputs).float().square().sum().backward()
    assert_same_state(compiled, plain, tolerance=0.05)
    assert any("constant_pad_nd" in graph.code for graph in compiled.graphs) == (not has_loss)
    operands = [x for call in multiply.call_args_list for x in call.args[1:3]]
    return [max(x.stride()) for x in operands if 1027 in x.shape]


@pytest.mark.parametrize(
    ("has_bias", "has_loss", "kernels_win"), [(False, True, False), (True, True, True), (False, False, True)]
)
def test_no_matmul_reads_rows_of_an_odd_length(interpreter, has_bias, has_loss, kernels_win):
    """On an H100 such a matmul took eight times as long."""
    assert set(interpreter(pitches, has_bias, has_loss, kernels_win)) == {32, 1088}


def copies_of_the_gradient():
    def forward(m, x):
        return F.scaled_dot_product_attention(*m.qkv(m.first(x)).view(2, 9, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind())

    with as_on_a_gpu():
        compiled, plain = pair(Lambda(forward, first=nn.Linear(8, 8), qkv=nn.Linear(8, 24)), backend="inductor")
        assert_same_step(compiled, plain, torch.randn(2, 9, 8))
    copies = r"permute.default\(cat|\bcat\w*\.permute|_grad_cat(?:, |\.\w+\()\["
    return sum(len(re.findall(copies, graph.code)) for graph in compiled.graphs)


def test_a_fused_projections_gradient_is_put_in_order_once(interpreter):
    assert interpreter(copies_of_the_gradient) == 1


def learns_a_bias():
    def forward(m, x):
        return F.scaled_dot_product_attention(*m.qkv(x).chunk(3, -1), m.bias)

    with as_on_a_gpu():
        compiled, plain = pair(Lambda(forward, qkv=nn.Linear(8, 24), bias=nn.Parameter(torch.randn(2, 9, 9))))
        assert_same_step(compiled, plain, torch.randn(3, 2, 9, 8))
    assert any(node.target is ops.general_attention for graph in compiled.graphs for node in graph.graph.nodes)


def test_a_learned_bias_stays_in_the_fused_kernel(interpreter):
    interpreter(learns_a_bias)


@pytest.mark.parametrize(
    ("build", "options", "collective"),
    [
        (llama, {"strategy": "fsdp", "precision": "bf16"}, buckets.reduce_scatter),
        (one_layer, {"strategy": "ddp"}, buckets.all_reduce_),
        (gpt2, {"strategy": "tp", "recompute": "full"}, buckets.all_gather),
    ],
)
def test_sharded_plans_send_buckets(two_interpreters, build, options, collective):
    assert str(collective) in two_interpreters(trains, build, **options)


def replays():
    """A stand-in for a CUDA graph: it reads and fills the tensors that it was recorded with."""
    count = []

    def record(run):
        results = run()
        return lambda: (count.append(1), [old.copy_(new) for old, new in zip(results, run(), strict=True)]), results

    with as_on_a_gpu(record=record), winning("a CUDA graph"):
        compiled, plain = pair(Stack(), backend="inductor", hardware="h100")
        assert_trains_alike(compiled, plain, lambda: {"x": torch.randn(6, 8)}, steps=5)
        count.clear()
        first, second = torch.randn(2, 6, 8)
        outputs = [(model(first), model(second)) for model in (compiled, plain)]  # the second finds the graph in use
        for a, b in outputs:
            (a * b).sum().backward()
        torch.testing.assert_close(*outputs)
        assert_same_state(compiled, plain)
        assert len(count) == 2
        for model in (compiled, plain):
            model.blocks[0].up.weight.data = model.blocks[0].up.weight.data * 2  # no longer where it was recorded
        assert_same_step(compiled, plain, first)
        assert len(count) == 2
        assert_trains_alike(compiled, plain, lambda: {"x": torch.randn(6, 8)}, steps=4)  # recorded again
        count.clear()
        assert_same_step(compiled, plain, first)
        assert len(count) == 2


def test_a_small_step_is_replayed_only_while_that_is_right(interpreter):
    interpreter(replays)


@pytest.mark.parametrize(
    ("policy", "names"),
    [
        (Policy.NARROW, "linear __matmul__ conv2d einsum scaled_dot_product_attention"),
        (Policy.FLOAT32, "rms_norm layer_norm softmax sum cross_entropy linalg_vector_norm __pow__"),
        (Policy.WIDEST, "addcmul index_put"),
        (Policy.NONE, "add gelu reshape no_such_function"),
    ],
)
def test_autocasts_policy_is_read_from_torch(policy, names):
    reshape = torch.ops.aten.reshape.default
    assert {policy_of(name) for name in names.split()} == {policy}
    assert torch.ops.aten.reshape.default is reshape


def test_the_default_cap_leaves_out_what_others_hold():
    gib, h100 = 2**30, PRESETS["h100"]
    figures = {"mem_get_info": (18 * gib, 80 * gib), "memory_reserved": 2 * gib, "memory_allocated": 2 * gib}
    with mock.patch.multiple(torch.cuda, **{name: mock.Mock(return_value=x) for name, x in figures.items()}):
        fixed = gpus.available_bytes(torch.device("cuda"), own=2 * gib)
        with mock.patch.dict(os.environ, PYTORCH_ALLOC_CONF="expandable_segments:True"):
            assert 17 * gib < fixed < gpus.available_bytes(torch.device("cuda"), own=2 * gib) < 20 * gib
    assert h100.memory - gpus.within(h100, fixed).reserve == fixed


def test_a_rank_counts_on_its_share_of_the_hosts_free_memory(monkeypatch):
    gib = 2**30
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")

    def share(free, own=0):
        with mock.patch("psutil.virtual_memory", return_value=mock.Mock(available=free)):
            return gpus.available_host_bytes(own)

    assert share(400 * gib) == share(401 * gib) == share(320 * gib, own=20 * gib) == 88 * gib


def test_the_cost_model_follows_tf32():
    def seconds():
        with torch.device("meta"):
            model, x = nn.Linear(4096, 4096), torch.empty(4096, 4096)
        return autopar.plan(model, 1, example_args=x, hardware="h100").predicted.time["compute"]

    slow = seconds()
    with mock.patch.object(type(torch.backends.cuda.matmul), "fp32_precision", "tf32", create=True):
        assert as_configured(PRESETS["h100"]).float32_flops > PRESETS["h100"].float32_flops
        assert seconds() < slow / 3


def test_a_rank_takes_its_own_gpu_when_cuda_starts():
    script = """
import torch
from unittest import mock
with mock.patch.object(torch.cuda, "_lazy_call") as queue:
    import autopar
with mock.patch.multiple(torch.cuda, device_count=lambda: 4, set_device=print):
    [call.args[0]() for call in queue.call_args_list if call.args[0].__module__.startswith("autopar")]
"""
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | {"LOCAL_RANK": "3"}, capture_output=True)
    assert done.stdout.split() == [b"cuda:3"], done.stderr
