"""Without a GPU: the kernels run under Triton's interpreter, and compile for two generations of card."""

import importlib
import os
from unittest import mock

import pytest
import torch

import autopar
import autopar_kernels as kernels
from autopar.codegen.backend import tuning
from autopar.codegen.transport import Place
from autopar.runtime.world import World
from tests.kernels.cases import cases, check
from tests.models import gpt2, one_layer, text
from tests.parity import assert_same_state, pair
from tests.ranks import Ranks

triton = pytest.importorskip("triton", reason="Triton is built for Linux only")


@pytest.fixture(scope="module")
def interpreter():
    """Triton reads the variable when it is imported, so the kernels run in another process."""
    process = Ranks(1, "spawn")
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        process.run(int)
    yield lambda *args: process.run(*args)[0]
    process.close()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_each_kernel_matches_its_reference_in_float64(interpreter, dtype):
    assert interpreter(check, dtype) == set(map(str, kernels.REFERENCES))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_on_a_gpu(dtype):
    assert check(dtype, "cuda")


def rows_shared_unevenly():
    x, scale = torch.randn(7, 5), torch.rand(7, 1)
    args = (x.cos(), x, None, x[0], None, scale, torch.float32)
    with mock.patch("autopar_kernels.norms.PROGRAMS", 2):
        torch.testing.assert_close(kernels.norm_backward(*args), kernels.REFERENCES[kernels.norm_backward](*args))


def test_a_program_may_take_several_rows(interpreter):
    interpreter(rows_shared_unevenly)


def opcheck():
    for op, args in dict(cases(torch.float32)).items():
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


def test_opcheck(interpreter):
    interpreter(opcheck)


@pytest.mark.parametrize("architecture", [80, 90])
def test_each_kernel_compiles(architecture):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.runtime.jit import JITFunction, mangle_type

    built = {}

    def build(kernel, *args, num_warps=4, **_):
        given = dict(zip(kernel.arg_names, args, strict=True))
        constants = {name: value for name, value in given.items() if name.isupper()}

        def type_of(value):
            return tuple(map(type_of, value)) if isinstance(value, tuple) else mangle_type(value)

        types = {name: "constexpr" if name in constants else type_of(value) for name, value in given.items()}
        target, options = GPUTarget("cuda", architecture, 32), {"num_warps": num_warps}
        built[kernel.fn] = triton.compile(ASTSource(kernel, types, constants), target, options).asm["cubin"]

    with mock.patch.object(JITFunction, "run", build):
        for op, args in dict(cases(torch.bfloat16)).items():
            op(*args)
    assert len(built) == len(kernels.REFERENCES) and all(built.values())


def as_on_a_gpu(build, verdict, precision=None, lengths=(12,)):
    """The code that a GPU would get, on CPU tensors. Inductor's part runs as it was traced."""
    world = World(torch.device("cpu"), Place.first((1,), "cuda"))

    def uncompiled(module, _):
        return lambda inputs: module(*inputs)

    with (
        mock.patch("autopar.api.join", return_value=world),
        mock.patch.multiple(autopar._torch, compile_boxed=uncompiled, bytes_allocated_by=lambda _: 0),
        mock.patch("autopar.runtime.jit.kernels.is_better", lambda *_: verdict),
        mock.patch("torch.compile", lambda function, **_: function),
    ):
        compiled, plain = pair(build(), backend="inductor", precision=precision)
        programs = set()
        for batch in (text(4, length) for length in lengths):
            for model in (compiled, plain):
                model(**batch).loss.backward()
            programs.add(compiled.graphs[0])
    assert len(programs) <= 2
    assert_same_state(compiled, plain, tolerance=0.05 if precision else None)
    return {
        str(node.target) for graph in compiled.graphs for node in graph.graph.nodes if node.target in kernels.REFERENCES
    }


def test_a_llama_trains_through_every_kernel(interpreter):
    assert interpreter(as_on_a_gpu, one_layer, True, "bf16", (12, 9, 10)) == set(map(str, kernels.REFERENCES))


def test_layer_norms_go_through_the_kernels(interpreter):
    assert {str(kernels.norm), str(kernels.norm_backward)} <= interpreter(as_on_a_gpu, gpt2, True)


def test_a_kernel_that_loses_is_replaced():
    assert not as_on_a_gpu(one_layer, False, lengths=(12, 9, 14))


def judged(fault):
    graph = torch.fx.Graph()
    gate, up = graph.placeholder("gate"), graph.placeholder("up")
    call = graph.call_function(kernels.gated, (gate, up, "silu"))
    gate.meta["val"] = up.meta["val"] = call.meta["val"] = torch.empty(3, 8)
    gating = importlib.import_module("autopar_kernels.gating")
    launch, clock = gating.gated, iter([2, 1] * 9 if fault == "slow" else [1, 2] * 9)
    faults = {"wrong": lambda y, gate, up, _: launch(y, gate, up, "tanh"), "broken": lambda *_: 1 / 0}
    with (
        mock.patch.object(gating, "gated", faults.get(fault, launch)),
        mock.patch.object(tuning, "_seconds", lambda *_: next(clock)),
    ):
        return tuning.is_better(call, torch.device("cpu"))


def test_a_kernel_is_used_only_if_right_and_faster(interpreter):
    assert [interpreter(judged, fault) for fault in (None, "slow", "wrong", "broken")] == [True, False, False, False]
