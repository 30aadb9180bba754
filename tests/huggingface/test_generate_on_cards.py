"""`generate()` by the code that a GPU would get: a token is replayed, and reads only the experts that it chooses."""

import contextlib
import copy
import dataclasses
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers as hf

import autopar
from autopar.ir.hardware import PRESETS
from autopar.ops.experts import few
from autopar.runtime import replay
from tests.cards import as_on_a_gpu, winning
from tests.huggingface.test_generate import SMALL, assert_generates_alike, prompts
from tests.models import Stack, llama, text
from tests.parity import assert_same_step

SLOW_MEMORY = dataclasses.replace(PRESETS["h100"], memory_bandwidth=1e7)


class StandIn:
    """For CUDA graphs: a replay reads and fills the tensors that it was recorded with."""

    def __init__(self):
        self.recorded = self.replayed = 0
        self.alive = weakref.WeakSet()

    def __call__(self, run):
        results, self.recorded = run(), self.recorded + 1

        def replay():
            self.replayed += 1
            for old, new in zip(results, run(), strict=True):
                old.copy_(new)

        self.alive.add(replay)
        return replay, results

    def counts(self, compiled, plain, inputs, **settings):
        """How often one call of 7 tokens records and replays. The prompt gives the first token."""
        self.recorded = self.replayed = 0
        assert_generates_alike(compiled, plain, inputs, return_dict_in_generate=True, output_scores=True, **settings)
        return self.recorded, self.replayed


@contextlib.contextmanager
def on_a_card(plain, **options):
    with (
        as_on_a_gpu(False, graphs := StandIn()),
        winning("a CUDA graph"),
        winning("chosen experts"),
        winning("torch's attention"),  # the interpreter is slow
    ):
        yield autopar.compile(copy.deepcopy(plain), **{"hardware": "h100"} | options), graphs


def cache_bytes(compiled):
    return sum(x.untyped_storage().nbytes() for x in compiled.generate.func._graphs.decoder.tensors.values())


def later_calls():
    plain, inputs = llama(num_hidden_layers=1, eos_token_id=None).eval(), prompts()
    with on_a_card(plain) as (compiled, graphs):
        with torch.inference_mode():
            assert graphs.counts(compiled, plain, inputs)[0] == 1
        for x in compiled.generate.func._graphs.decoder.tensors.values():
            x.fill_(torch.nan)
        assert [graphs.counts(compiled, plain, prompts()) for _ in range(2)] == [(0, 6), (0, 6)]

        one_row = {name: x[:1] for name, x in inputs.items()}
        assert graphs.counts(compiled, plain, one_row)[0] == 1
        assert graphs.counts(compiled, plain, one_row) == (0, 6)

        assert cache_bytes(compiled) > 1000
        other = autopar.compile(Stack(), backend="eager")
        assert cache_bytes(compiled) < 100
        graphs.counts(compiled, plain, one_row)
        assert cache_bytes(compiled) > 1000
        loss = other(torch.randn(6, 8)).sum()
        assert cache_bytes(compiled) < 100
        for then in (loss.backward, other.zero_grad):  # its plan has the whole cap until its step is over
            graphs.counts(compiled, plain, one_row)
            assert cache_bytes(compiled) < 100
            then()


def test_later_calls_replay_every_token_and_the_cache_gives_way_to_other_work(interpreter):
    interpreter(later_calls)


def with_merged_matmuls(precision):
    """For each kernel of a short prompt and a token, the dtypes of the weights that it reads."""
    from autopar_kernels import linears

    torch.manual_seed(0)
    plain, ids = (
        hf.Qwen2ForCausalLM(hf.Qwen2Config(**SMALL | {"num_hidden_layers": 1})).eval(),
        torch.arange(3, 9)[None],
    )
    for parameter in plain.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    settings = {"max_new_tokens": 2, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    with (
        on_a_card(plain, precision=precision) as (compiled, _),
        winning("one kernel for all"),
        mock.patch("autopar.codegen.backend.cuda.linears.LEAST", 1),
        mock.patch.object(linears, "times_each", side_effect=linears.times_each) as kernel,
    ):
        compiled.generate(ids, **settings)
        kernel.reset_mock()
        found = compiled.generate(ids, **settings)
    wanted = plain(found.sequences[:, :-1]).logits[:, -1]
    assert (found.logits[-1] - wanted).norm() < (0.03 if precision else 1e-5) * wanted.norm()
    return [[weight.dtype for weight in call.args[1]] for call in kernel.call_args_list]


@pytest.mark.parametrize(("precision", "counts"), [(None, [3, 2]), ("bf16", [3, 1, 2, 1, 1])])
def test_a_tokens_matmuls_share_a_kernel_that_reads_the_weights_as_they_are(interpreter, precision, counts):
    assert interpreter(with_merged_matmuls, precision) == [[torch.float32] * count for count in counts] * 2


def with_experts():
    plain = hf.MixtralForCausalLM(hf.MixtralConfig(**SMALL | {"num_hidden_layers": 1}, num_local_experts=4)).eval()
    for parameter in plain.parameters():
        parameter.data.add_(0.3 * torch.randn_like(parameter))
    with on_a_card(plain) as (compiled, graphs), mock.patch.object(few, "forward", side_effect=few.forward) as forward:
        assert graphs.counts(compiled, plain, inputs := prompts())[0] == 1
        forward.reset_mock()
        assert graphs.counts(compiled, plain, inputs) == (0, 6)
        assert forward.call_count >= 6
        forward.reset_mock()
        assert_same_step(compiled, plain, **text(1, 2))  # backward finds nothing kept
        assert forward.called


def test_a_token_of_a_mixture_of_experts_is_replayed(interpreter):
    interpreter(with_experts)


def on_two_cards():
    plain = hf.MixtralForCausalLM(hf.MixtralConfig(**SMALL | {"num_hidden_layers": 1}, num_local_experts=4)).eval()
    for parameter in plain.parameters():
        parameter.data.add_(0.3 * torch.randn_like(parameter))
    inputs = {"input_ids": torch.arange(3, 9)[None]}
    with on_a_card(plain, strategy="tp", hardware=SLOW_MEMORY) as (compiled, graphs):
        assert graphs.counts(compiled, plain, inputs) == (1, 5)  # after two tokens, and once more for a check
        assert compiled.generate.func._graphs.runner.program.plan.experts[0].splits == ("inner",)
        for _ in range(2):
            assert not graphs.alive, "destroy_process_group would wait for it"
            assert graphs.counts(compiled, plain, inputs) == (1, 6)

        def move_on_one_rank(ids, scores):
            if ids.size(1) == 9 and dist.get_rank():
                compiled.lm_head.weight.share.held = compiled.lm_head.weight.share.held.clone()
            return scores

        assert graphs.counts(compiled, plain, inputs, logits_processor=[move_on_one_rank]) == (2, 4)

        def fail_on_one_rank(run):
            recording = graphs(run)
            if dist.get_rank():
                raise RuntimeError
            return recording

        with mock.patch.object(replay, "record", fail_on_one_rank):
            assert graphs.counts(compiled, plain, inputs) == (1, 0)


def test_on_several_cards_all_ranks_replay_a_token_or_none_does(two_interpreters):
    two_interpreters(on_two_cards)


def test_every_card_reads_a_part_of_each_chosen_expert_and_all_of_the_router():
    with torch.device("meta"):  # in float32, transformers' own experts cannot run there
        model = hf.MixtralForCausalLM(hf.MixtralConfig(num_hidden_layers=1)).eval()
    ids = torch.zeros(1, 4, dtype=torch.long)
    plan = autopar.plan(model, (4,), example_kwargs={"input_ids": ids}, hardware="a100", strategy="tp", decode=4)
    layouts = {name.rpartition("mlp.")[2]: entry.layout for name, entry in plan.parameters.items() if "mlp." in name}
    assert layouts == {"gate.weight": "R", "experts.gate_up_proj": "S1/2", "experts.down_proj": "S2"}
    assert (plan.experts[0].splits, plan.experts[0].bytes) == (("inner",), 0)


def test_a_tokens_time_counts_only_the_chosen_experts():
    def seconds(experts, choices):
        sizes = {"num_hidden_layers": 1, "hidden_size": 1024, "intermediate_size": 2**14}
        with torch.device("meta"):
            config = hf.MixtralConfig(**SMALL | sizes, num_local_experts=experts, num_experts_per_tok=choices)
            model = hf.MixtralForCausalLM(config).bfloat16().eval()
        hardware, ids = dataclasses.replace(PRESETS["a100"], kernel_latency=0), torch.zeros(1, 4, dtype=torch.long)
        return autopar.plan(model, 1, example_kwargs={"input_ids": ids}, hardware=hardware, decode=4).step_time

    one_expert = 3 * 1024 * 2**14 * 2 / PRESETS["a100"].memory_bandwidth
    assert [seconds(16, 2), seconds(8, 4)] == pytest.approx([2 * one_expert, 4 * one_expert], rel=0.02)


def test_a_token_is_planned_without_room_for_a_copy_of_the_cache():
    model, ids = llama(num_hidden_layers=1, num_key_value_heads=4).eval(), torch.zeros(64, 2, dtype=torch.long)
    plan = autopar.plan(model, 1, example_kwargs={"input_ids": ids}, hardware="a100", decode=4094)
    assert plan.predicted.memory["temporaries"] < plan.decode.cache_bytes / 4
