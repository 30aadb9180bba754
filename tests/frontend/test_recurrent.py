"""Torch's recurrent layers stay one operator."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence

import autopar
from autopar.frontend.data_dependent.meter import Meter
from autopar.ops import recurrent as layers
from autopar.ops.recurrent import recurrent, recurrent_backward
from autopar.testing import check_rules
from tests.cards import as_on_a_gpu
from tests.models import Lambda
from tests.parity import assert_same_state, assert_same_step, loss_of, pair

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

LAYERS = {
    "lstm": lambda: nn.LSTM(3, 5, 2, batch_first=True, bidirectional=True),
    "projections": lambda: nn.LSTM(3, 5, 2, batch_first=True, bias=False, proj_size=2),
    "gru": lambda: nn.GRU(3, 5, batch_first=True, bidirectional=True),
    "relu": lambda: nn.RNN(3, 5, 3, batch_first=True, nonlinearity="relu"),
}


def model_of(kind):
    return Lambda(lambda m, x: m.layers(m.first(x)), first=nn.Linear(3, 3), layers=LAYERS[kind]())


def calls(compiled):
    return [node.target for graph in compiled.graphs for node in graph.graph.nodes]


@pytest.mark.parametrize("kind", LAYERS)
def test_both_passes_under_each_split(kind):
    checked = check_rules(model_of(kind).double(), torch.randn(6, 7, 3).double(), meshes=[(2,), (3,)])
    assert {(recurrent, "row"), (recurrent_backward, "row")} <= checked


def test_a_given_state_one_unbatched_sequence_and_frozen_weights():
    model = Lambda(lambda m, x: m.a(x, m.state)[1], a=nn.RNN(3, 4, 2).requires_grad_(False))
    model.state = nn.Parameter(torch.randn(2, 4))
    assert_same_step(*pair(model), torch.randn(5, 3))


def test_the_cell_state_of_one_step_gives_the_projection_no_gradient():
    compiled, plain = pair(Lambda(lambda m, x: m.a(x)[1][1], a=nn.LSTM(3, 4, proj_size=2)))
    assert_same_step(compiled, plain, torch.randn(1, 2, 3))
    assert compiled.a.weight_hr_l0.grad is None


def test_one_program_serves_all_lengths_and_forward_runs_once():
    (compiled, plain), programs = pair(model_of("lstm")), []
    for length in (35, 20, 9, 31):
        with mock.patch.object(layers._Recording, "of", wraps=layers._Recording.of) as runs:
            assert_same_step(compiled, plain, torch.randn(4, length, 3))
        programs.append(compiled.graphs[0])
        assert runs.call_count == 1
    assert programs[1] is programs[2] is programs[3]
    assert calls(compiled).count(recurrent) == calls(compiled).count(recurrent_backward) == 1


def test_a_second_backward_pass_runs_the_layers_again():
    compiled, plain = pair(model_of("gru"))
    x = torch.randn(4, 5, 3)
    for model in (compiled, plain):
        loss = loss_of(model(x))
        loss.backward(retain_graph=True)
        loss.backward()
    assert_same_state(compiled, plain)


def test_dropout_lies_between_the_layers_and_backward_has_its_mask():
    """Each layer passes its input on, so the output is the mask."""
    rnn = nn.RNN(8, 8, 2, nonlinearity="relu", bias=False, dropout=0.25)
    for name, weight in rnn.named_parameters():
        weight.data = torch.eye(8) * ("_ih" in name)
    compiled, x = autopar.compile(rnn, backend="eager"), torch.ones(50, 10, 8, requires_grad=True)
    output, last = compiled(x)
    output.sum().backward()
    torch.testing.assert_close(output.unique(), torch.tensor([0, 4 / 3]))
    torch.testing.assert_close(x.grad, output)
    assert abs(output.mean() - 1) < 0.05 and last[0].eq(1).all() and compiled.eval()(x)[0].eq(1).all()


def packing(m, x, lengths):
    output, last = m.layers(pack_padded_sequence(m.first(x), lengths.cpu(), batch_first=True, enforce_sorted=False))
    return pad_packed_sequence(output, batch_first=True, padding_value=2)[0], last


def packs():
    compiled, plain = pair(Lambda(packing, first=nn.Linear(3, 3), layers=LAYERS["lstm"]()))
    programs = []
    for lengths in ([3, 7, 1, 7], [5, 2, 2, 4], [6, 6, 3, 2], [2, 3, 4, 1]):
        assert_same_step(compiled, plain, torch.randn(4, 7, 3), torch.tensor(lengths))
        programs.append(compiled.graphs[0])
    assert recurrent in calls(compiled) and not compiled.plan.plain and programs[-1] is programs[-2]


def test_packed_sequences_on_two_ranks(two):
    two.run(packs)


def test_a_packed_argument_and_result():
    compiled, plain = pair(LAYERS["gru"]())
    assert_same_step(compiled, plain, pack_sequence([torch.randn(n, 3) for n in (2, 5, 3)], enforce_sorted=False))
    assert recurrent in calls(compiled)


def test_a_packed_result_on_a_card_is_left_to_plain_pytorch():
    with as_on_a_gpu():
        compiled, plain = pair(LAYERS["gru"]())
        assert_same_step(compiled, plain, pack_sequence([torch.randn(n, 3) for n in (5, 3)]))
    assert compiled.plan is None


def test_unsorted_lengths_are_refused_and_total_length_pads():
    def run(m, x, lengths):
        return pad_packed_sequence(m.a(pack_padded_sequence(x, lengths))[0], total_length=6)

    compiled, plain = pair(Lambda(run, a=nn.GRU(3, 2)))
    assert_same_step(compiled, plain, torch.randn(5, 2, 3), torch.tensor([4, 2]))
    with pytest.raises(RuntimeError, match="sorted"):
        compiled(torch.randn(5, 2, 3), torch.tensor([2, 4]))


def sharded(**options):
    compiled, plain = pair(model_of("lstm"), **options)
    assert_same_step(compiled, plain, torch.randn(4, 6, 3))


@pytest.mark.parametrize("options", [{"strategy": "fsdp"}, {"microbatches": 2}, {"recompute": "full"}], ids=str)
def test_the_tape_under_other_plans(two, options):
    two.run(sharded, **options)


def test_an_offloaded_tape_is_made_again(tmp_path):
    def block():
        return Lambda(lambda m, x: m.a(x)[0], a=nn.GRU(64, 64))

    compiled, plain = pair(nn.Sequential(*(block() for _ in range(4))), offload="activations", offload_to=tmp_path)
    assert_same_step(compiled, plain, torch.randn(16, 32, 64))


def test_in_bfloat16_on_a_pretend_card():
    with as_on_a_gpu():
        compiled, plain = pair(model_of("lstm"), backend="inductor", precision="bf16")
        x = torch.randn(4, 6, 3)
        for model in (compiled, plain):
            loss_of(model(x)).backward()
    assert_same_state(compiled, plain, tolerance=0.05)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize(("inputs", "hidden"), [(64, 64), (256, 32), (16, 128)])
def test_the_tape_stands_for_all_that_is_kept(kind, inputs, hidden):
    module, x = kind(inputs, hidden, 2, bidirectional=True), torch.randn(20, 8, inputs)
    states = [torch.zeros(4, 8, hidden)] * (2 if kind is nn.LSTM else 1)
    name = module.mode.lower()
    with torch.no_grad(), Meter() as meter:
        *results, tape = layers._forward(x, None, states, list(module.parameters()), name, True, 2, True, True)
    kept = meter.cost.kept - sum(y.nbytes for y in results)
    assert tape.numel() / 8 <= kept <= tape.numel(), kept / tape.numel()
