"""Small models for the tests."""

import torch
import torch.nn.functional as F
from torch import nn

VOCAB = 53


class Lambda(nn.Module):
    """`function(self, *args)` with the given attributes."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def rotate(x, cos, sin):
    half = x.size(-1) // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin


class Residual(nn.Module):
    def __init__(self, width, hidden, dropout=0.0):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.down(self.dropout(F.gelu(self.up(self.norm(x)))))


class Stack(nn.Module):
    def __init__(self, width=8, hidden=16, depth=2, dropout=0.0):
        super().__init__()
        self.blocks = nn.Sequential(*(Residual(width, hidden, dropout) for _ in range(depth)))

    def forward(self, x):
        return self.blocks(x)


def text(batch=4, length=12):
    """Rows of unequal length, so that ranks hold unequal numbers of labels."""
    ids = torch.randint(3, VOCAB, (batch, length))
    mask = torch.arange(length) < torch.linspace(2, length, batch).flip(0)[:, None] + (batch == 1) * 7
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def llama(**sizes):
    import transformers

    small = {"vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**small | heads | sizes))


def one_layer():
    return llama(num_hidden_layers=1)


def gpt2(**settings):
    import transformers

    small = {"vocab_size": VOCAB, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 16}
    rest = {"bos_token_id": 0, "eos_token_id": 0, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**small | rest | settings))


def tokenizer():
    import tokenizers
    import transformers

    words = ["<pad>", "</s>", "<unk>", *(f"w{i}" for i in range(VOCAB - 3))]
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", eos_token="</s>")
