"""The chunked recurrences, against loops over single positions."""

from unittest import mock

import pytest
import torch

import autopar
from autopar import _torch
from autopar.analysis.rules import operator_of
from autopar.frontend.data_dependent.meter import Meter
from autopar.ops.scans import libraries, segments, ssd
from autopar.ops.scans.operators import BACKWARDS, RECURRENCES, Scan, delta_rule, ssd_scan
from tests.cards import as_on_a_gpu, winning
from tests.kernels.compiling import compiled_for, spilled_bytes
from tests.models import Lambda
from tests.parity import SLOW_CHIPS
from tests.scans import OPERANDS, delta_by_steps, ssd_by_steps

STEPS = {"ssd": ssd_by_steps, "delta": delta_by_steps, "delta by feature": delta_by_steps}
OPS = {"ssd": ssd_scan, "delta": delta_rule, "delta by feature": delta_rule}


def both_passes(function, tensors, uses_last=True):
    leaves = [None if x is None else x.detach().requires_grad_() for x in tensors]
    results = function(*leaves)[: 1 + uses_last]
    tangents = [torch.linspace(-1, 2, x.numel()).sin().view(x.shape).to(x) for x in results]
    return [*results, *torch.autograd.grad(results, [x for x in leaves if x is not None], tangents)]


def assert_matches(kind, tensors, tolerance, uses_last=True):
    ours = both_passes(lambda *x: Scan.apply(OPS[kind], *x), tensors, uses_last)
    wanted = both_passes(STEPS[kind], [None if x is None else x.double() for x in tensors], uses_last)
    for index, (a, b) in enumerate(zip(ours, wanted, strict=True)):
        limit = tolerance * (10 if a.ndim == 1 else 1)  # A's gradient is a sum of terms that mostly cancel
        assert a.is_contiguous() and a.shape == b.shape and (a - b).norm() <= limit * b.norm(), index


@pytest.mark.parametrize("kind", OPS)
@pytest.mark.parametrize(
    ("length", "groups", "segment", "has_state"),
    [(1, 1, 2**18, True), (7, 6, 2**18, False), (131, 2, 2**18, True), (131, 3, 1, False), (64, 1, 1, True)],
)
def test_both_passes_on_odd_shapes(kind, length, groups, segment, has_state):
    *operands, state = OPERANDS[kind](length=length, groups=groups)
    with mock.patch.dict(segments.SEGMENT_ELEMENTS, cpu=segment):
        assert_matches(kind, [*operands, state if has_state else None], 1e-11, uses_last=has_state)


@pytest.mark.parametrize("kind", OPS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("rate", [0.01, 10])
def test_narrow_dtypes_with_slow_and_sudden_decay(kind, dtype, tolerance, rate):
    assert_matches(kind, OPERANDS[kind](length=100, dtype=dtype, rate=rate), tolerance)


def through_the_kernels():
    for sizes in ({"length": 131, "width": 20, "features": 33, "rows": 1}, {"length": 1, "groups": 1, "rows": 1}):
        *operands, state = OPERANDS["ssd"](heads=4, dtype=torch.bfloat16, rate=0.05, **sizes)
        operands[0] = operands[0].transpose(1, 3).contiguous().transpose(1, 3)
        with as_on_a_gpu(), winning("triton"):
            assert_matches("ssd", [*operands, state], 1e-2)
    with mock.patch("autopar.ops.scans.operators.Recurrence.way", return_value=ssd.TRITON):
        assert_matches("ssd", OPERANDS["ssd"](length=70, heads=2, groups=1, dtype=torch.float32), 2e-5)


def test_the_triton_kernels_on_a_pretend_card(interpreter):
    interpreter(through_the_kernels)


def test_the_triton_kernels_compile_for_hopper():
    tensors = OPERANDS["ssd"](length=128, heads=16, width=64, features=128, dtype=torch.bfloat16)
    with compiled_for(90) as built:
        ssd.TRITON.forward(*tensors)
        ssd.TRITON.backward(tensors[0], tensors[-1], *tensors)
    assert len(built) == 3
    for kernel, compiled in built.items():
        assert "wgmma" in compiled.asm["ptx"] and compiled.metadata.shared <= 227 * 1024
        assert spilled_bytes(compiled) <= (512 if kernel.__name__ == "gradients_kernel" else 0)


def mamba_chunk_scan_combined(x, dt, A, B, C, chunk_size, *, initial_states, dt_limit, return_final_states):
    y, last = ssd_by_steps(x.float(), dt.clamp(*dt_limit), A, B.float(), C.float(), initial_states)
    return y.to(x.dtype), last


def chunk_simple_gla(q, k, v, *, g, scale, initial_state, output_final_state):
    state, outputs = initial_state, []
    for q_t, k_t, v_t, g_t in zip(*(x.float().unbind(1) for x in (q, k, v, g)), strict=True):
        state = g_t.exp()[..., None, None] * state + k_t[..., None] * v_t[..., None, :]
        outputs.append((scale * q_t[..., None] * state).sum(-2))
    return torch.stack(outputs, 1).to(v.dtype), state


def chunk_gated_delta_rule(q, k, v, *, g, beta, scale, initial_state, output_final_state):
    y, last = delta_by_steps(v.float(), scale * q.float(), k.float(), g[..., None], beta.float(), initial_state)
    return y.to(v.dtype), last


def chunk_kda(q, k, v, *, g, beta, scale, initial_state, output_final_state):
    y, last = delta_by_steps(v.float(), scale * q.float(), k.float(), g, beta.float(), initial_state)
    return y.to(v.dtype), last


@pytest.mark.parametrize(
    ("kind", "path", "stand_in"),
    [
        ("ssd", "mamba_ssm.ops.triton.ssd_combined", mamba_chunk_scan_combined),
        ("ssd", "fla.ops.simple_gla", chunk_simple_gla),
        ("delta", "fla.ops.gated_delta_rule", chunk_gated_delta_rule),
        ("delta by feature", "fla.ops.kda", chunk_kda),
    ],
)
def test_a_librarys_function_is_used_if_it_agrees(kind, path, stand_in):
    """The stand-ins have the libraries' signatures. `winning` checks that the autotuner finds them right."""
    name, spy = f"{path}.{stand_in.__name__}", mock.Mock(side_effect=stand_in)
    with (
        as_on_a_gpu(),
        winning(name),
        mock.patch.object(libraries, "_function", {name: spy}.get),
        mock.patch.object(ssd, "fits_kernel", return_value=False),
    ):
        assert_matches(kind, OPERANDS[kind](length=9, dtype=torch.bfloat16), 2e-2)
    assert spy.call_args.args[0].size(1) == 9


@pytest.mark.parametrize("kind", OPS)
@pytest.mark.parametrize("length", [128, 320])
def test_scratch_is_what_the_plan_counts(kind, length):
    """Segments have 128 positions."""
    tensors = OPERANDS[kind](length=length, heads=8, width=32, features=16, dtype=torch.float32)
    way, state = RECURRENCES[OPS[kind]].matmuls, tensors[-1]
    passes = {
        OPS[kind]: ((), lambda: segments.forward(way, tensors[:-1], state)),
        BACKWARDS[OPS[kind]]: (
            (tensors[0], None),
            lambda: segments.backward(way, tensors[0], state, tensors[:-1], state),
        ),
    }
    for op, (gradients, run) in passes.items():
        with mock.patch.dict(segments.SEGMENT_ELEMENTS, cpu=2**16):
            with Meter() as meter:
                results = run()
            counted = operator_of(op).scratch("cpu", results, **_torch.named_arguments(op, (*gradients, *tensors), {}))
        assert counted / 2 <= meter.cost.peak - sum(x.nbytes for x in results) <= counted


@pytest.mark.parametrize("kind", ["ssd", "delta"])
def test_the_last_state_gives_no_gradient_to_what_only_reads_it(kind):
    tensors = [x.requires_grad_() for x in OPERANDS[kind]()]
    model = autopar.compile(Lambda(lambda _, *x: Scan.apply(OPS[kind], *x)), backend="eager", hardware=SLOW_CHIPS)
    wanted = STEPS[kind](*tensors)[1]
    for last in (Scan.apply(OPS[kind], *tensors)[1], model(*tensors)[1]):
        found = (
            torch.autograd.grad(x.square().sum(), tensors, retain_graph=True, allow_unused=True) for x in (last, wanted)
        )
        torch.testing.assert_close(*found)
