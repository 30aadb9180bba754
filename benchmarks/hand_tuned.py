"""What people write by hand: DDP, FSDP2, and Megatron-style tensor parallelism on plain tensors."""

from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


def alone(model: nn.Module, compiled: bool) -> Any:
    return torch.compile(model, dynamic=False) if compiled else model


def ddp(model: nn.Module, compiled: bool) -> Any:
    model = DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False)
    return torch.compile(model, dynamic=False) if compiled else model


def fsdp(model: nn.Module, compiled: bool) -> Any:
    """Weights stay gathered between forward and backward, which is the faster setting."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for block in _blocks(model):
        if compiled:
            block.compile(dynamic=False)
        fully_shard(block, mesh=mesh, reshard_after_forward=False)
    if compiled and hasattr(model, "loss_function"):
        model.loss_function = torch.compile(model.loss_function, dynamic=False)
    return fully_shard(model, mesh=mesh, reshard_after_forward=False)


def tensor_parallel(model: nn.Module, compiled: bool) -> Any:
    """Two all-reduces for each block in each direction. An untied output head is split, and its logits gathered."""
    for block in _blocks(model):
        attention = getattr(block, "self_attn", None) or block.attn
        for module in (attention, block.mlp):
            module.register_forward_pre_hook(_enter, with_kwargs=True)
            for name, layer in list(module.named_children()):
                if name in ("o_proj", "down_proj", "c_proj", "proj", "fc2"):
                    setattr(module, name, _Rows(*_matrix(layer)))
                elif name in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "c_attn", "c_fc", "qkv", "fc1"):
                    setattr(module, name, _columns(*_matrix(layer), fused=3 if name in ("c_attn", "qkv") else 1))
        for name in filter(vars(attention).__contains__, ("num_heads", "split_size", "attn_dim")):
            setattr(attention, name, getattr(attention, name) // dist.get_world_size())
    if hasattr(model, "lm_head") and not model.config.tie_word_embeddings:
        model.lm_head = _columns(model.lm_head.weight, None, fused=1)
        model.lm_head.register_forward_pre_hook(_enter, with_kwargs=True)
        model.lm_head.register_forward_hook(lambda _module, _args, logits: _Gather.apply(logits))
    return torch.compile(model, dynamic=False) if compiled else model


def _blocks(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if hasattr(module, "mlp")]


def _matrix(layer: Any) -> tuple[Tensor, Tensor | None]:
    return layer.weight if isinstance(layer, nn.Linear) else layer.weight.T, layer.bias  # GPT-2 stores the transpose


def _share(tensor: Tensor, dim: int, fused: int = 1) -> nn.Parameter:
    parts = tensor.detach().unflatten(dim, (fused, dist.get_world_size(), -1))
    return nn.Parameter(parts.select(dim + 1, dist.get_rank()).flatten(dim, dim + 1).clone().contiguous())


def _columns(weight: Tensor, bias: Tensor | None, fused: int) -> nn.Linear:
    layer = nn.Linear(1, 1, bias=bias is not None)
    layer.weight = _share(weight, 0, fused)
    if bias is not None:
        layer.bias = _share(bias, 0, fused)
    return layer


class _Rows(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = _share(weight, 1), bias

    def forward(self, x: Tensor) -> Tensor:
        y = _Leave.apply(F.linear(x, self.weight))
        return y if self.bias is None else y + self.bias


def _enter(_module: nn.Module, args: Any, kwargs: Any) -> Any:
    if args:
        return (_Enter.apply(args[0]), *args[1:]), kwargs
    return args, kwargs | {"hidden_states": _Enter.apply(kwargs["hidden_states"])}


def _all_reduce(x: Tensor) -> Tensor:
    return collectives.wait_tensor(collectives.all_reduce(x, "sum", dist.group.WORLD))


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
