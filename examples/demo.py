"""Train a small transformer to continue arithmetic sequences, inside a memory cap that DDP would not fit.

torchrun --nproc-per-node 2 examples/demo.py
"""

import os

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import autopar

VOCAB, WIDTH, HEADS = 64, 256, 4


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCAB, WIDTH), nn.Embedding(128, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(4)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(ids.size(1), device=ids.device))
        return F.cross_entropy(self.head(self.norm(self.blocks(x))).flatten(0, 1), targets.flatten())


def draw(batch: int, seq: int) -> tuple[Tensor, Tensor]:
    rows = (torch.randint(VOCAB, (batch, 1)) + torch.randint(1, 3, (batch, 1)) * torch.arange(seq + 1)) % VOCAB
    return rows[:, :-1], rows[:, 1:]


def build(batch: int = 16, seq: int = 32) -> tuple[nn.Module, tuple[Tensor, Tensor]]:
    """For `autopar plan examples/demo.py:build`."""
    return Transformer(), draw(batch, seq)


def main() -> None:
    torch.manual_seed(0)  # every rank draws the same batches
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    model = autopar.compile(Transformer(), memory="40MiB" if ranks > 1 else None)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step in range(41):
        loss = model(*draw(16, 32))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 and os.environ.get("RANK", "0") == "0":
            print(f"step {step:2}  loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    main()
