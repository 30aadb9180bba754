"""The code that is emitted for GPUs: every call is well formed, nothing stays on the CPU, and the calls are few."""

import importlib
import math
import operator
from collections import Counter
from itertools import chain
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import autopar_kernels as kernels
from autopar import ops
from autopar.codegen.backend import live
from autopar.codegen.emit import Emitter
from autopar.codegen.peephole.nodes import tensors
from autopar.codegen.transport import Place
from autopar.compiler.tracing import trace
from autopar.frontend.capture import current_mode
from autopar.frontend.structure import Arguments
from autopar.ir.graph import Role
from autopar.ir.hardware import PRESETS
from autopar.ir.layout import local_shape
from autopar.ir.options import Options
from autopar.ops import buckets
from autopar.planner.constraints import Constraints
from autopar.planner.search import search
from tests.models import gpt2, llama, text
from tests.programs import program_of, schedule_of

attention = importlib.import_module("autopar.ops.sdpa")


def test_emitted_graphs_run_on_the_target_device():
    model, options = gpt2(resid_pdrop=0.1), Options(strategy="tp", recompute="full", precision="bf16", backend="eager")
    traced, _ = trace(model, model.forward, Arguments.of((), (), text()), current_mode(options, "cuda", grad=True))
    plan = search(traced, Constraints((2,), PRESETS["h100"], options))
    program = program_of(traced.graph, plan, Place((2,), (1,), ("group",), "cuda"), torch.device("cuda", 0))
    types = {
        node.port: node.results[0].type for node in traced.graph.nodes if node.role in (Role.PARAMETER, Role.INPUT)
    }

    def source(port):
        layout = program.layouts[port] if port < len(program.layouts) else ()
        shape = local_shape(types[port].shape, layout, (2,), (1,))
        return torch.empty(shape, dtype=types[port].dtype, device="cuda:0")

    with FakeTensorMode(), torch.no_grad():
        seed = torch.empty((), dtype=torch.int64, device="cuda:0")
        loss, *kept = program.forward([*map(source, program.reads), *[seed] * len(program.seeds)])
        gradients = program.backward(frozenset())(
            [*map(source, program.rereads), *[seed] * len(program.reseeds), *kept, loss]
        )
        wanted = [source(port) for port in program.gradients]
    assert [(g.shape, g.dtype, g.device) for g in gradients] == [(p.shape, p.dtype, p.device) for p in wanted]
    assert all(tensor.is_cuda for tensor in (loss, *kept))


@pytest.mark.parametrize("kernel", ["flash", "cudnn", "efficient", "plain"])
def test_each_attention_kernel_is_called_as_its_schema_says(kernel):
    with mock.patch.object(attention, "_kernels", return_value=[kernel]):
        q, k = (torch.empty(2, heads, 40, 16, dtype=torch.bfloat16, device="meta") for heads in (4, 2))
        mask = None if kernel in ("flash", "cudnn") else torch.empty(2, 1, 40, 40, dtype=torch.bool, device="meta")
        out, lse = attention.forward(q, k, k, mask, True, 0.25)
        gradients = attention.backward(out, q, k, k, out, lse, mask, True, 0.25)
    assert [tensor.shape for tensor in (out, lse, *gradients)] == [q.shape, q.shape[:3], q.shape, k.shape, k.shape]


def test_the_plain_attention_kernel_matches_the_cpus():
    q, grad, k, v = (torch.randn(2, heads, 6, 4, dtype=torch.float64) for heads in (4, 4, 2, 2))
    mask = (torch.rand(2, 1, 6, 6) < 0.7) | torch.eye(6, dtype=torch.bool)

    def run():
        out, lse = attention.forward(q, k, v, mask, True, 0.5)
        return out, lse, attention.backward(grad, q, k, v, out, lse, mask, True, 0.5)

    with mock.patch.object(attention, "_kernels", return_value=["plain"]):
        plain = run()
    torch.testing.assert_close(plain, run())


def test_a_stock_llama_calls_the_fused_operators_and_has_no_square_mask_or_whole_logits():
    """Large enough that the loss's loop pays: on a tiny model it costs more than a few percent, and is left out."""
    with torch.device("meta"):
        sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "num_key_value_heads": 4}
        model = llama(vocab_size=50000, **sizes)
        batch = dict.fromkeys(("input_ids", "attention_mask", "labels"), torch.empty(8, 3000, dtype=torch.int64))
    options = Options(precision="bf16")
    traced, _ = trace(model, model.forward, Arguments.of((), (), batch), current_mode(options, "cuda", grad=True))
    plan = search(traced, Constraints((1,), PRESETS["h100"], options))
    tasks = Emitter(Place.first((1,), "cuda"), "inductor").emit(schedule_of(traced.graph, plan))
    emitted = [routine.code for task in tasks.values() for routine in task]
    codes = [code for each in emitted for code in (chain(*each.bodies.values()) if hasattr(each, "bodies") else [each])]
    nodes = [node for code in codes for module in code.module.modules() for node in module.graph.nodes]
    assert {node.target for node in nodes} >= {*kernels.REFERENCES, torch.ops.autopar.attention.default}
    shapes = {tuple(tensor.shape) for node in nodes for tensor in tensors(node)}
    assert not [shape for shape in shapes if shape.count(3000) > 1 or math.prod(shape) >= 8 * 3000 * 50000]
    norms = [node for node in nodes if node.target is kernels.norm]
    assert any(node.args[1] is not None for node in norms)  # with the residual add
    assert {node.args[-1] for node in norms} == {torch.bfloat16}  # and with the cast for the matmuls


def calls_of_a_step(layers):
    """How often each target is called by a Llama under FSDP. A fused group is one call, and so is a view."""
    with torch.device("meta"):
        sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "num_key_value_heads": 4}
        model = llama(num_hidden_layers=layers, vocab_size=50257, **sizes)
        batch = dict.fromkeys(("input_ids", "attention_mask", "labels"), torch.empty(16, 2048, dtype=torch.int64))
    options = Options(precision="bf16", strategy="fsdp")
    traced, _ = trace(model, model.forward, Arguments.of((), (), batch), current_mode(options, "cuda", grad=True))
    plan = search(traced, Constraints((8,), PRESETS["h100"], options))
    program = program_of(traced.graph, plan, Place.first((8,), "cuda"), torch.device("cuda", 0))
    steps = (program.forward, program.backward(frozenset()))
    routines = [step.get_submodule(node.target) for step in steps for node in step.graph.find_nodes(op="call_module")]
    bodies = [body for routine in routines for body in chain(*getattr(routine, "bodies", {"": [routine]}).values())]
    nodes = [node for body in bodies for node in body.graph.nodes if node.op in ("call_function", "call_module")]
    return Counter(node.target for node in nodes if node.target not in (operator.getitem, list))


def test_a_llama_layer_under_fsdp_takes_at_most_3_collectives_and_60_calls():
    shallow, deep = calls_of_a_step(2), calls_of_a_step(3)
    layer = deep - shallow
    assert 2 <= layer[buckets.all_gather] + layer[buckets.reduce_scatter] + layer[buckets.all_reduce_] <= 3
    assert not [target for target in layer if "c10d" in str(target)]
    assert layer.total() <= 60
    assert layer[ops.attention] == layer[ops.attention_backward] == 1
    assert deep[kernels.softmax_statistics] == deep[live.add_live_matmul] == 1
    assert (layer[live.live_mm], layer[live.live_matmul]) == (14, 7)
