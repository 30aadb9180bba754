"""Stock models with a batch each. All are float32, without dropout, and trained with AdamW."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Workload:
    build: Callable[[], nn.Module]
    draw: Callable[[], Batch]


class Classifier(nn.Module):
    """An image model together with its loss, called as a Hugging Face model is."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": F.cross_entropy(self.model(images), labels)}


def tokens(vocab: int, batch: int, seq: int) -> Callable[[], Batch]:
    return lambda: dict.fromkeys(("input_ids", "labels"), torch.randint(vocab, (batch, seq)))


def images(batch: int, size: int) -> Callable[[], Batch]:
    return lambda: {"images": torch.randn(batch, 3, size, size), "labels": torch.randint(1000, (batch,))}


def llama(hidden: int, layers: int, vocab: int, batch: int, seq: int, heads: int = 8) -> Workload:
    config = transformers.LlamaConfig(
        hidden_size=hidden,
        intermediate_size=hidden * 7 // 2,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 2,
        vocab_size=vocab,
        max_position_embeddings=seq,
    )
    return Workload(lambda: transformers.LlamaForCausalLM(config), tokens(vocab, batch, seq))


def qwen_moe(hidden: int, layers: int, vocab: int, batch: int, seq: int, experts: int, choices: int) -> Workload:
    """In the proportions of Qwen3-30B-A3B."""
    config = transformers.Qwen3MoeConfig(
        hidden_size=hidden,
        moe_intermediate_size=hidden * 3 // 8,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=2,
        num_experts=experts,
        num_experts_per_tok=choices,
        vocab_size=vocab,
    )
    return Workload(lambda: transformers.Qwen3MoeForCausalLM(config), tokens(vocab, batch, seq))


def skewed(workload: Workload) -> Workload:
    """A mixture of experts whose routers favour the first quarter of them, by doubling their logits."""

    def build() -> nn.Module:
        model = workload.build()
        for name, weight in model.named_parameters():
            if name.endswith("mlp.gate.weight"):
                weight.detach()[: len(weight) // 4].mul_(2)
        return model

    return Workload(build, workload.draw)


def gpt_oss(hidden: int, layers: int, vocab: int, batch: int, seq: int) -> Workload:
    """Its attention has sinks, and in every other layer a window of 128."""
    sizes = {"hidden_size": hidden, "intermediate_size": hidden, "num_hidden_layers": layers, "vocab_size": vocab}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": hidden // 8}
    config = transformers.GptOssConfig(**sizes, **heads, num_local_experts=8, num_experts_per_tok=2, use_cache=False)
    return Workload(lambda: transformers.GptOssForCausalLM(config), tokens(vocab, batch, seq))


def gptj(hidden: int, layers: int, vocab: int, batch: int, seq: int) -> Workload:
    """With its attention written out."""
    sizes = {"n_embd": hidden, "n_layer": layers, "n_head": 8, "rotary_dim": hidden // 16, "n_positions": seq}
    settings = {"bos_token_id": 0, "eos_token_id": 0, "use_cache": False, "attn_implementation": "eager"}
    config = transformers.GPTJConfig(**sizes, **settings, vocab_size=vocab)
    return Workload(lambda: transformers.GPTJForCausalLM(config), tokens(vocab, batch, seq))


def mamba2(hidden: int, layers: int, vocab: int, batch: int, seq: int) -> Workload:
    """With the released models' head size, state size, chunks and single group."""
    sizes = {"hidden_size": hidden, "num_hidden_layers": layers, "num_heads": hidden // 32, "vocab_size": vocab}
    config = transformers.Mamba2Config(**sizes, n_groups=1, use_cache=False)
    return Workload(lambda: transformers.Mamba2ForCausalLM(config), tokens(vocab, batch, seq))


def padded(workload: Workload) -> Workload:
    """Every other row is half padding, as in fine-tuning."""

    def draw() -> Batch:
        ids = workload.draw()["input_ids"]
        mask = torch.ones_like(ids)
        mask[1::2, ids.size(1) // 2 :] = 0
        return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}

    return Workload(workload.build, draw)


def lopsided(workload: Workload) -> Workload:
    """Half of the batch is padding, and its long rows all come first, as when the data is sorted by length."""

    def draw() -> Batch:
        ids = workload.draw()["input_ids"]
        rows, length = ids.shape
        shares = torch.cat([torch.linspace(1, 0.84, rows // 2), torch.full((rows - rows // 2,), 0.08)])
        mask = (torch.arange(length) < length * shares[:, None]).long()
        return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}

    return Workload(workload.build, draw)


def gpt2(hidden: int, layers: int, vocab: int, batch: int, seq: int, heads: int = 8) -> Workload:
    sizes = {"n_embd": hidden, "n_layer": layers, "n_head": heads, "vocab_size": vocab, "n_positions": seq}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    return Workload(lambda: transformers.GPT2LMHeadModel(config), tokens(vocab, batch, seq))


def vit(hidden: int, layers: int, batch: int, size: int = 224) -> Workload:
    import timm

    sizes = {"embed_dim": hidden, "depth": layers, "num_heads": hidden // 64, "img_size": size}
    return Workload(lambda: Classifier(timm.create_model("vit_small_patch16_224", **sizes)), images(batch, size))


def t5(hidden: int, layers: int, vocab: int, batch: int, seq: int) -> Workload:
    sizes = {"d_model": hidden, "d_kv": hidden // 8, "d_ff": 4 * hidden, "num_layers": layers, "vocab_size": vocab}
    config = transformers.T5Config(**sizes, num_heads=8, dropout_rate=0, decoder_start_token_id=0)
    return Workload(lambda: transformers.T5ForConditionalGeneration(config), tokens(vocab, batch, seq))


def bert(hidden: int, layers: int, vocab: int, batch: int, seq: int, heads: int = 8) -> Workload:
    """A masked language model: 15% of the tokens have a label."""
    sizes = {"hidden_size": hidden, "intermediate_size": 4 * hidden, "num_hidden_layers": layers, "vocab_size": vocab}
    config = transformers.BertConfig(
        **sizes, num_attention_heads=heads, hidden_dropout_prob=0, attention_probs_dropout_prob=0
    )

    def draw() -> Batch:
        ids = torch.randint(vocab, (batch, seq))
        labelled = torch.rand(batch, seq).argsort(-1) < 0.15 * seq
        return {"input_ids": ids, "labels": ids.masked_fill(~labelled, -100)}

    return Workload(lambda: transformers.BertForMaskedLM(config), draw)


def convnext(batch: int, size: int, name: str = "convnext_atto") -> Workload:
    import timm

    return Workload(lambda: Classifier(timm.create_model(name)), images(batch, size))


def resnet(batch: int, size: int) -> Workload:
    import torchvision

    return Workload(lambda: Classifier(torchvision.models.resnet18()), images(batch, size))


def trainer(
    model: Callable[..., dict[str, Tensor]], parameters: nn.Module, batch: Batch, fused: bool | None = None
) -> Callable[[], Tensor]:
    """One whole training step."""
    optimizer = torch.optim.AdamW(parameters.parameters(), lr=1e-4, fused=fused)

    def step() -> Tensor:
        loss = model(**batch)["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step
