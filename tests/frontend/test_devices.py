"""A trace for a GPU runs on CPU fakes, and the model must see the devices that plain PyTorch would show it."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import autopar
from autopar.frontend.capture import capture, current_mode
from autopar.frontend.hints import CallHints
from autopar.frontend.structure import Arguments
from autopar.ir.options import Options
from tests.frontend.test_reach import model, net, rows

GPU, HOST = torch.device("cuda", 0), torch.device("cpu")
LENGTHS = torch.tensor([3, 1, 2, 3, 2, 1])


def traced(forward, device="cuda", grad=False, precision=None, **attributes):
    """The model gets rows on its own device, and lengths on the host."""
    m, mode = model(forward, **attributes), current_mode(Options(precision=precision), device, grad)
    mode = dataclasses.replace(mode, on_host=frozenset([1] if device == "cuda" else []))
    return capture(m, m.forward, Arguments.of(["x", "n"], [rows(0), LENGTHS], {}), mode, CallHints())[0], m


def result_of(captured, m):
    with torch.no_grad():
        return captured.result.fill(captured.module(*m.parameters(), rows(0), LENGTHS.clone()))


def facts(x):
    return x.device, x.is_cuda, x.is_cpu, x.get_device(), x.type().startswith("torch.cuda.")


def test_each_tensor_tells_its_device_and_is_returned_there():
    def forward(m, x, n):
        out, host = net(m, x), torch.ones(4)
        on_gpu = [x, next(m.parameters()).detach(), out, n.cuda(), n.to(x), n.to(0), host.type_as(out)]
        on_gpu.append(host.type(out.type()))
        on_gpu += [torch.ones(2, device=x.device), x.new_zeros(2), out[n - 1], out * host.sum(), n.to(device="cuda")]
        with torch.device(x.device):
            on_gpu.append(torch.ones(2))
        on_host = [n, host, out.cpu(), out.to(torch.device("cpu")), out.to(n), out.type(torch.FloatTensor), n + 1]
        on_host += [torch.from_numpy(np.ones(2)), torch.ones(2, device=n.device), torch.zeros_like(x, device="cpu")]
        return on_host, on_gpu, set(map(facts, on_host)), set(map(facts, on_gpu))

    captured, m = traced(forward)
    on_host, _, *told = result_of(captured, m)
    assert told == [{(HOST, False, True, -1, False)}, {(GPU, True, False, 0, True)}]
    assert captured.fetched == set(range(len(on_host)))


def test_a_size_or_a_number_from_the_gpu_leaves_a_tensor_on_the_host():
    def forward(m, x, n):
        two, top, host = n.cuda()[2], x.max(), torch.ones(4)
        on_host = [torch.arange(two), torch.full((2,), top), host.new_full((2,), top), host.repeat(two)]
        return [y.is_cuda for y in (*on_host, host.new_tensor(x), torch.as_tensor(x), host[0] * top)]

    assert traced(forward)[0].result.fill([]) == [False] * 5 + [True] * 2


def test_a_tensor_that_the_model_puts_on_the_meta_device_is_there():
    m = autopar.compile(model(lambda m, x: (net(m, x), x.to("meta").is_meta)), backend="eager")
    assert m(rows(0))[1]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_move_between_devices_is_a_copy(device):
    def forward(m, x, n):
        fetched, sent = (hidden := m.a(x)).cpu(), n.to(x.device)
        hidden.relu_()
        sent += 1
        return fetched, n * 1

    captured, m = traced(forward, device)
    wanted = (m.a(rows(0)), LENGTHS) if device == "cuda" else (m.a(rows(0)).relu(), LENGTHS + 1)
    torch.testing.assert_close(result_of(captured, m), wanted)


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_a_gpus_tensors_obey_its_autocast_alone(precision):
    def forward(m, x, n):
        found = [m.a(x), torch.ones(2, 2) @ torch.ones(2, 2)]
        for device, enabled in ((x.device.type, x.is_cuda), (x.device.type, False), ("cpu", True), ("cpu", False)):
            with torch.autocast(device, torch.bfloat16, enabled):
                found.append(m.a(x))
        return [y.dtype for y in found]

    outer = torch.bfloat16 if precision else torch.float32
    found = result_of(*traced(forward, precision=precision))
    assert found == [outer, torch.float32, torch.bfloat16, torch.float32, outer, outer]


def test_a_custom_function_sees_the_gpu_in_both_passes():
    class Checked(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            ctx.device = x.device
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            assert facts(grad) == (GPU, True, False, 0, True)
            return grad * torch.full((8,), 2.0, device=ctx.device)

    captured, _ = traced(lambda m, x, n: ((y := Checked.apply(m.a(x))), y.dtype), grad=True, precision="bf16")
    assert captured.result.fill([None])[1] == torch.float32 and not captured.guards


def test_a_gradient_lies_with_its_tensor():
    class Checked(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.device = x.device
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * (2 if grad.device == ctx.device else torch.nan)

    def forward(m, x, n):
        host = Checked.apply(Checked.apply(m.a(x)).cpu()).tanh()
        host.register_hook(lambda grad: grad * (torch.nan if grad.is_cuda else 1))
        (inner,) = torch.autograd.grad(host.square().sum(), host)
        return m.b(host.cuda()), inner.is_cuda

    captured, _ = traced(forward, grad=True)
    assert captured.result.fill([None])[1] is False and not captured.guards and "nan" not in captured.module.code


def test_calls_that_only_a_gpu_can_make_are_traced():
    def forward(m, x, n):
        return torch.histc(n.cuda().int(), 4, 0, 3), torch.mm(x.bfloat16(), x.bfloat16().T, out_dtype=torch.float32)

    captured, m = traced(forward)
    rounded = rows(0).bfloat16().float()
    torch.testing.assert_close(result_of(captured, m), (LENGTHS.bincount().int(), rounded @ rounded.T))
    assert not captured.guards


def scaled_on_both(x, n):
    scale = float(np.asarray(x.cpu()).std() > 0)
    return (x * scale).to(torch.device("cpu")), x * scale, n.is_cuda, x.device


def test_a_plain_function_sees_and_keeps_the_devices():
    def forward(m, x, n):
        *tensors, is_cuda, device = scaled_on_both(m.a(x), n)
        return tensors, [is_cuda, device, *(y.device for y in tensors)]

    captured, _ = traced(forward)
    assert [guard.call.function.name for guard in captured.guards] == ["scaled_on_both"]
    assert captured.result.fill([None, None])[1] == [False, GPU, HOST, GPU] and captured.fetched == {0}


def scan(x, mixes_on):
    state, states = torch.zeros(len(x), device=x.device), []
    for position in range(x.size(1)):
        state = state / 2 + x[:, position]
        states.append(state := state - state.mean() if x.device.type == mixes_on else state)
    return torch.stack(states, 1)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("mixes_on", ["cpu", "cuda"])
def test_a_loop_is_split_only_if_its_branch_for_the_device_keeps_the_rows_apart(device, mixes_on):
    captured, _ = traced(lambda m, x, n: scan(m.a(x), mixes_on), device, grad=True)
    assert any(guard.is_loop for guard in captured.guards) == (device != mixes_on)


def test_a_recurrent_layer_packs_by_lengths_on_the_host():
    def forward(m, x, n):
        m.lstm.flatten_parameters()
        packed = pack_padded_sequence(x[:, None].expand(6, 3, 8), n, batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(m.lstm(packed)[0], batch_first=True)

    captured, _ = traced(forward, lstm=nn.LSTM(8, 8, batch_first=True))
    assert captured.fetched == {1} and not any(guard.call for guard in captured.guards)


def test_a_plan_for_an_absent_gpu_has_the_graph_of_its_branch():
    def asking(m, x):
        is_fast = x.is_cuda and torch.cuda.is_available() and torch.cuda.get_device_capability(x.device) >= (8, 0)
        return net(m.to(x.device), x) if is_fast else m.a(x)

    def graph(forward):
        return autopar.plan(model(forward), 1, example_args=rows(0), hardware="h100").model.fingerprint

    assert graph(asking) == graph(net)
