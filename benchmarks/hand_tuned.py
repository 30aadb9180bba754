"""What people write by hand: DDP, FSDP2, and Megatron-style tensor parallelism on plain tensors."""

import shutil
import tempfile
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

_ENTRIES = ("self_attn", "attn", "attention.self", "mlp", "intermediate")
_BY_COLUMN = "q_proj k_proj v_proj query key value c_attn qkv gate_proj up_proj c_fc fc1".split()
_BY_ROW = ("o_proj", "down_proj", "c_proj", "proj", "fc2")


def alone(model: nn.Module, compiled: bool) -> Any:
    return torch.compile(model, dynamic=False) if compiled else model


def by_block(model: Any) -> Any:
    """Each block and the loss under `torch.compile`. transformers then builds no mask that a causal flag stands for."""
    for block in _blocks(model):
        block.compile(dynamic=False)
    if hasattr(model, "loss_function"):
        model.loss_function = torch.compile(model.loss_function, dynamic=False)
    return model


def ddp(model: nn.Module, compiled: bool) -> Any:
    model = DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False)
    return torch.compile(model, dynamic=False) if compiled else model


def fsdp(model: nn.Module, compiled: bool) -> Any:
    """Weights stay gathered between forward and backward, which is the faster setting."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for block in _blocks(by_block(model) if compiled else model):
        fully_shard(block, mesh=mesh, reshard_after_forward=False)
    return fully_shard(model, mesh=mesh, reshard_after_forward=False)


def tensor_parallel(model: nn.Module, compiled: bool) -> Any:
    """Two all-reduces for each block in each direction. An untied output head is split, and its logits gathered."""
    for block in _blocks(model):
        for name, module in list(block.named_modules()):
            parent, _, last = name.rpartition(".")
            if name in _ENTRIES:
                module.register_forward_pre_hook(_enter, with_kwargs=True)
            for size in filter(vars(module).__contains__, ("num_heads", "split_size", "attn_dim")):
                setattr(module, size, getattr(module, size) // dist.get_world_size())
            if last in _BY_ROW or name.endswith("output.dense"):
                setattr(block.get_submodule(parent), last, _Rows(*_matrix(module)))
            elif last in _BY_COLUMN or name == "intermediate.dense":
                fused = 3 if last in ("c_attn", "qkv") else 1
                setattr(block.get_submodule(parent), last, _columns(*_matrix(module), fused))
    if hasattr(model, "lm_head") and not model.config.tie_word_embeddings:
        model.lm_head = _columns(model.lm_head.weight, None, fused=1)
        model.lm_head.register_forward_pre_hook(_enter, with_kwargs=True)
        model.lm_head.register_forward_hook(lambda _module, _args, logits: _Gather.apply(logits))
    return torch.compile(model, dynamic=False) if compiled else model


def expert_parallel(model: Any, compiled: bool, shares_batch: bool = False) -> Any:
    """transformers' own: with FSDP2 and all-to-alls, or with all of the batch on each rank."""
    from transformers.distributed import DistributedConfig

    ranks, folder = dist.get_world_size(), [tempfile.mkdtemp() if dist.get_rank() == 0 else ""]
    dist.broadcast_object_list(folder)
    model.save_pretrained(folder[0])
    dist.barrier()
    others = {"tp_size": ranks, "tp_plan": {}} if shares_batch else {"fsdp_size": ranks}
    model = type(model).from_pretrained(folder[0], distributed_config=DistributedConfig(ep_size=ranks, **others))
    dist.barrier()
    shutil.rmtree(folder[0], ignore_errors=True)
    return torch.compile(model.train(), dynamic=False) if compiled else model.train()


def _blocks(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "mlp") or hasattr(module, "intermediate")]


def _matrix(layer: Any) -> tuple[Tensor, Tensor | None]:
    is_transposed = not isinstance(layer, nn.Linear | nn.Conv2d)  # as GPT-2 stores it
    return layer.weight.T if is_transposed else layer.weight, layer.bias


def _share(tensor: Tensor, dim: int, fused: int = 1) -> nn.Parameter:
    parts = tensor.detach().unflatten(dim, (fused, dist.get_world_size(), -1))
    return nn.Parameter(parts.select(dim + 1, dist.get_rank()).flatten(dim, dim + 1).clone().contiguous())


def _columns(weight: Tensor, bias: Tensor | None, fused: int) -> nn.Module:
    layer = nn.Linear(1, 1, bias=bias is not None) if weight.ndim == 2 else nn.Conv2d(1, 1, 1, bias=bias is not None)
    layer.weight = _share(weight, 0, fused)
    if bias is not None:
        layer.bias = _share(bias, 0, fused)
    return layer


class _Rows(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = _share(weight, 1), bias

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.ndim == 4:
            return _Leave.apply(F.conv2d(x, self.weight)) + self.bias[:, None, None]
        y = _Leave.apply(F.linear(x, self.weight))
        return y if self.bias is None else y + self.bias


def _enter(_module: nn.Module, args: Any, kwargs: Any) -> Any:
    if args:
        return (_Enter.apply(args[0]), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": _Enter.apply(kwargs["hidden_states"])}


def _all_reduce(x: Tensor) -> Tensor:
    return collectives.wait_tensor(collectives.all_reduce(x.contiguous(), "sum", dist.group.WORLD))


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _all_reduce(grad)


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _all_reduce(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        parts = collectives.wait_tensor(collectives.all_gather_tensor(x[None], 0, dist.group.WORLD))
        return parts.movedim(0, -2).flatten(-2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.chunk(dist.get_world_size(), -1)[dist.get_rank()].contiguous()
