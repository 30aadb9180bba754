"""Weights that are stored by an inner digit, as a fused QKV is by head."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.distributed.checkpoint.format_utils import BroadcastingTorchSaveReader, DynamicMetaLoadPlanner
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.tensor import Replicate, distribute_tensor

import autopar
from autopar.codegen.collectives import converted
from autopar.codegen.transport import Place
from autopar.ir.layout import Shard, boxes, replicated, stored
from tests.parity import assert_trains_alike, pair, whole


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out, self.gate_up, self.down = (
            nn.Linear(*sizes) for sizes in ((16, 48), (16, 16), (16, 40), (20, 16))
        )

    def forward(self, x):
        q, k, v = (y.unflatten(-1, (4, 4)).transpose(1, 2) for y in self.qkv(x).chunk(3, -1))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        gate, up = self.gate_up(x).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


def trained():
    torch.manual_seed(0)
    compiled, plain = pair(Fused().double(), strategy="tp", hardware="a100")
    assert_trains_alike(compiled, plain, lambda: {"x": torch.randn(1, 3, 16, dtype=torch.float64)})
    layouts = {name: entry.layout for name, entry in compiled.plan.parameters.items()}
    assert (layouts["qkv.weight"], layouts["gate_up.weight"]) == ("S0/3", "S0/2"), layouts
    calls = [str(node.target) for graph in compiled.graphs for node in graph.graph.nodes]
    assert not [call for call in calls if any(word in call for word in ("all_to_all", "broadcast", "zeros_like"))]
    return compiled, plain


def assert_same_weights(model, plain):
    torch.testing.assert_close({name: whole(x) for name, x in model.state_dict().items()}, dict(plain.state_dict()))


def as_a_script_sees_them(folder):
    compiled, plain = trained()
    weight, wanted = compiled.qkv.weight, plain.qkv.weight.detach()
    own = wanted.view(3, 2, 8, 16)[:, dist.get_rank()].flatten(0, 1)
    torch.testing.assert_close(weight.to_local(), own)
    torch.testing.assert_close(distribute_tensor(wanted, weight.device_mesh, weight.placements).to_local(), own)
    weight.redistribute(placements=[Replicate()]).to_local().square().sum().backward()
    torch.testing.assert_close(weight.grad.full_tensor(), 2 * wanted)
    weight.grad = None
    if dist.get_rank() == 1:
        torch.testing.assert_close(weight.detach().full_tensor(), wanted)
    dist.barrier()

    dcp.save(compiled.state_dict(), checkpoint_id=folder / "torch")
    dcp.load((other := Fused().double()).state_dict(), checkpoint_id=folder / "torch")
    assert_same_weights(other, plain)
    writer = dcp.HuggingFaceStorageWriter(str(folder / "hub"), save_distributed=True, enable_consolidation=True)
    dcp.save(compiled.state_dict(), storage_writer=writer)
    (file,) = (folder / "hub").glob("*.safetensors")
    torch.testing.assert_close(load_file(file), dict(plain.state_dict()))
    with pytest.raises(dcp.CheckpointException, match="cannot fill sharded tensors"):
        dcp.load(
            compiled.state_dict(), storage_reader=BroadcastingTorchSaveReader(file), planner=DynamicMetaLoadPlanner()
        )
    saving = dcp.async_save(compiled.state_dict(), checkpoint_id=folder / "later", process_group=dist.new_group())
    weight.data.zero_()
    saving.result()
    dcp.load(compiled.state_dict(), checkpoint_id=folder / "later")
    assert_same_weights(compiled, plain)
    for broadcasts in (False, True):
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcasts)
        other = Fused().double()
        set_model_state_dict(compiled, copy.deepcopy(other.state_dict()), options=options)
        assert_same_weights(compiled, other)

    autopar.save(folder / "ours", compiled)
    in_runs, _ = pair(Fused().double(), strategy="fsdp", example_args=torch.randn(2, 3, 16, dtype=torch.float64))
    autopar.load(folder / "ours", in_runs)
    assert_same_weights(in_runs, other)
    dcp.load(compiled.state_dict(), checkpoint_id=folder / "torch")
    assert_same_weights(compiled, plain)


def test_they_train_and_are_read_saved_and_loaded_like_any_other(two, tmp_path):
    two.run(as_a_script_sees_them, tmp_path)


@pytest.mark.parametrize("dims", [(Shard(0, 3), None), (Shard(1, 2), Shard(0, 2)), (0, Shard(1, 2)), (0, 0), (1, 0)])
def test_a_device_holds_the_boxes_that_a_conversion_gives_it(dims):
    mesh, x = (2, 3), torch.arange(18 * 12).view(18, 12)
    layout = stored(dims, mesh)
    for coordinate in ((a, b) for a in range(2) for b in range(3)):
        part = converted(x, (18, 12), replicated(mesh), layout, Place(mesh, coordinate, ()))
        found = torch.full_like(part, -1)
        for there, here in boxes((18, 12), layout, mesh, coordinate):
            found[here] = x[there]
        assert torch.equal(found, part)
