"""Without a GPU: the kernels run under Triton's interpreter, and compile for two generations of card."""

import importlib
import os
from unittest import mock

import pytest
import torch

import autopar
import autopar_kernels as kernels
from autopar.codegen.backend.cuda import tuning
from autopar.ops import autotune, tiles
from autopar.ops.scans import ssd
from tests.kernels.cases import cases, check, choose, decode, multiply, route
from tests.kernels.compiling import compiled_for, spilled_bytes
from tests.scans import OPERANDS

triton = pytest.importorskip("triton", reason="Triton is built for Linux only")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_each_kernel_matches_its_reference_in_float64(interpreter, dtype):
    assert interpreter(check, dtype) == set(map(str, kernels.REFERENCES))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_permute_unpermute_and_combine(interpreter, dtype):
    torch.testing.assert_close(*interpreter(route, dtype))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3)], ids=str)
def test_decoding_attention(interpreter, dtype, tolerance):
    torch.testing.assert_close(*interpreter(decode, dtype), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_only_the_chosen_experts_are_read(interpreter, dtype):
    torch.testing.assert_close(*interpreter(choose, dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_few_rows_times_several_weights(interpreter, dtype):
    torch.testing.assert_close(*interpreter(multiply, dtype))


def rows_shared_unevenly():
    x, scale = torch.randn(7, 5), torch.rand(7, 1)
    args = (x.cos(), x, None, x[0], None, scale, torch.float32)
    with mock.patch.multiple("autopar_kernels.norms", PROGRAMS=6, TILE=16):
        torch.testing.assert_close(kernels.norm_backward(*args), kernels.REFERENCES[kernels.norm_backward](*args))


def test_a_program_may_take_several_rows(interpreter):
    interpreter(rows_shared_unevenly)


def opcheck():
    for op, args in dict(cases(torch.float32)).items():
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


def test_opcheck(interpreter):
    interpreter(opcheck)


@pytest.mark.parametrize("architecture", [80, 90, 100])
def test_each_kernel_compiles(architecture):
    with compiled_for(architecture) as built:
        for op, args in dict(cases(torch.bfloat16)).items():
            op(*args)
        form = tiles.Form(torch.bfloat16, 64, 2, True, True, True, True, True, "all", False)
        tiles._BOTH_PASSES["tiles"](*tiles._sample(torch.device("cpu"), form))
        route(torch.bfloat16)
        decode(torch.bfloat16)
        choose(torch.bfloat16)
        multiply(torch.bfloat16)
    assert len(built) == len(kernels.REFERENCES) + 9 and all(x.asm["cubin"] for x in built.values())


def test_the_scans_kernels_compile_for_blackwell():
    tensors = OPERANDS["ssd"](length=128, heads=16, width=64, features=128, dtype=torch.bfloat16)
    with compiled_for(100) as built:
        ssd.TRITON.forward(*tensors)
        ssd.TRITON.backward(tensors[0], tensors[-1], *tensors)
    assert len(built) == 3 and all(x.asm["cubin"] and x.metadata.shared <= 227 * 1024 for x in built.values())


@pytest.mark.parametrize("width", [128, 256])
def test_attention_uses_hoppers_matrix_instructions_and_keeps_to_its_registers(width):
    """At 128, the keys' tiling spills 32 bytes. On an H100 it takes 550 us, and the best that spills nothing 678."""
    grad, q, k, v, scoring = tiles._sample(torch.device("cpu"), tiles.Form(torch.bfloat16, width, 1, causal=True))
    launches, compile = [], triton.compile

    def kept(*args):
        launches.append(compile(*args))
        return launches[-1]

    with (
        compiled_for(90),
        mock.patch("triton.compile", kept),
        mock.patch("autopar_kernels.attention._is_hopper", lambda _: True),
    ):
        tiles.backward(grad, q, k, v, tiles.forward(q, k, v, scoring), scoring, False)
    assert len(launches) == (4 if width == 256 else 3)
    for compiled in launches:
        assert "wgmma" in compiled.asm["ptx"] and "mma.sync" not in compiled.asm["ptx"]
        assert compiled.metadata.shared <= 227 * 1024
        assert spilled_bytes(compiled) <= (32 if (width, compiled.name) == (128, "keys_kernel") else 0)


def judged(fault):
    graph = torch.fx.Graph()
    gate, up = graph.placeholder("gate"), graph.placeholder("up")
    call = graph.call_function(kernels.gated, (gate, up, "silu"))
    with autopar._torch.fake_mode():
        gate.meta["val"] = up.meta["val"] = call.meta["val"] = torch.empty(3, 8)
    gating = importlib.import_module("autopar_kernels.gating")
    launch = gating.gated

    def seconds(run, *_):
        is_kernel = run.func.__name__ == "run"
        return 2 if is_kernel == (fault == "slow") else 1

    faults = {"wrong": lambda y, gate, up, _: launch(y, gate, up, "tanh"), "broken": lambda *_: 1 / 0}
    with (
        mock.patch.object(gating, "gated", faults.get(fault, launch)),
        mock.patch.object(autotune, "seconds", seconds),
        mock.patch.dict(os.environ, AUTOPAR_CACHE=""),
    ):
        return tuning.is_better(call, torch.device("cpu"))


def test_a_kernel_is_used_only_if_right_and_faster(interpreter):
    assert [interpreter(judged, fault) for fault in (None, "slow", "wrong", "broken")] == [True, False, False, False]
