"""A trace for a GPU runs on CPU fakes, and must know where plain PyTorch would copy between the two."""

import pytest
import torch

from autopar.frontend.capture import capture
from autopar.frontend.captured import Mode
from autopar.frontend.hints import CallHints
from autopar.frontend.structure import Arguments
from tests.frontend.test_reach import model, net, rows


def traced(forward, device="cuda"):
    m = model(forward)
    return capture(m, m.forward, Arguments.of(["x"], [rows(0)], {}), Mode(False, device=device), CallHints())[0], m


@pytest.mark.parametrize("fetch", [lambda x: x.cpu(), lambda x: x.to("cpu"), lambda x: x.to(device="cpu")])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_tensor_that_is_fetched_from_a_gpu_is_a_copy(fetch, device):
    def forward(m, x):
        return fetch(hidden := m.a(x)), m.b(hidden.relu_())

    captured, m = traced(forward, device)
    with torch.no_grad():
        found, wanted = captured.module(*m.parameters(), rows(0))[0], m.a(rows(0))
    torch.testing.assert_close(found, wanted if device == "cuda" else wanted.relu())


def test_results_lie_where_they_would():
    def forward(m, x):
        host = (out := net(m, x)).cpu()
        on_host = host, host.sum(0) + torch.ones(4), host.mean() * 2
        return *on_host, out * host.mean(), out[host.argmax(1)], host.to(x.device), out.to(x.device.type), host.cuda()

    assert traced(forward)[0].fetched == {0, 1, 2}


def test_a_write_to_an_input_that_was_sent_to_the_gpu_holds_only_for_one_that_was_there():
    assert traced(lambda m, x: net(m, x.to(m.a.weight.device).div_(255)))[0].resident == {4}
    assert not traced(lambda m, x: net(m, x.to(m.a.weight.device) / 255))[0].resident
    assert not traced(lambda m, x: net(m, x.to(torch.float32).div_(255)))[0].resident
