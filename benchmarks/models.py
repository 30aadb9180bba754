"""Which stock architectures give plain PyTorch's loss, gradients and buffers, each for one step at a small size.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/models.py --write    # the table in docs/guide.md
python benchmarks/models.py mixtral timm:resnet18                                   # some, in one process
"""

import argparse
import re
import sys
from pathlib import Path
from typing import Any

import diffusers
import timm
import torch
import transformers

import autopar
from autopar.cli.check import compare
from autopar.cli.models import Example
from autopar.distributed.world import join
from autopar.integrations.transformers import examples

KINDS = {
    "Decoders": "bloom falcon gemma2 gemma3_text gpt2 gpt_neox granite llama mistral olmo2 opt phi3 qwen2 qwen3",
    "Mixtures of experts": "deepseek_v3 glm4_moe gpt_oss granitemoe mixtral olmoe phimoe qwen3_moe switch_transformers",
    "Hybrid and recurrent": "bamba falcon_h1 jamba lfm2 mamba mamba2 nemotron_h qwen3_5_text qwen3_next",
    "Encoders": "albert bert deberta-v2 distilbert longformer modernbert roberta",
    "Encoder-decoders": "bart longt5 m2m_100 marian t5",
    "Vision": """convnext dinov2 segformer videomae vit timm:convnextv2_atto timm:efficientnet_b0
        timm:mobilenetv3_small_050 timm:resnet18""",
    "Audio": "audio-spectrogram-transformer hubert wav2vec2 wavlm whisper",
    "Vision-language": "clip gemma3 llava paligemma qwen2_5_vl qwen3_vl siglip",
    "Diffusion": "diffusers:DiTTransformer2DModel diffusers:UNet2DConditionModel diffusers:UNet2DModel",
}
SIZES = {
    2: """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers depth
        num_key_value_heads num_experts_per_tok n_group topk_group linear_num_key_heads n_groups mamba_n_groups""",
    4: """num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads num_experts
        num_local_experts n_routed_experts linear_num_value_heads mm_tokens_per_image num_frames""",
    8: """sliding_window attention_window state_size ssm_state_size mamba_d_state chunk_size mamba_chunk_size
        qk_rope_head_dim local_radius mamba_n_heads mamba_num_heads""",
    16: """head_dim d_kv q_lora_rank kv_lora_rank qk_nope_head_dim v_head_dim linear_key_head_dim linear_value_head_dim
        mamba_d_head mamba_head_dim patch_size num_mel_bins max_source_positions num_conv_pos_embeddings""",
    64: """hidden_size d_model n_embd dim embedding_size word_embed_proj_dim projection_dim projection_size
        out_hidden_size pooler_hidden_size image_size max_length decoder_hidden_size""",
    128: """intermediate_size moe_intermediate_size shared_expert_intermediate_size d_ff ffn_dim ffn_hidden_size
        encoder_ffn_dim decoder_ffn_dim hidden_dim mamba_d_ssm moe_shared_expert_intermediate_size vocab_size
        decoder_vocab_size""",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
MIXED = {"layer_types": ["linear_attention", "full_attention"]}
SECTIONS = {"text_config": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}}
SPECIAL: dict[str, dict[str, Any]] = {
    "deepseek_v3": {"first_k_dense_replace": 1, "num_key_value_heads": 4, "head_dim": 8},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "bamba": {"attn_layer_indices": [1]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "qwen3_5_text": MIXED,
    "qwen3_next": MIXED,
    "convnext": {"depths": [1] * 4, "hidden_sizes": [16, 16, 32, 32], "patch_size": 4},
    "qwen2_5_vl": SECTIONS | {"vision_config": {"fullatt_block_indexes": [1]}},
    "qwen3_vl": SECTIONS | {"vision_config": {"deepstack_visual_indexes": [0]}},
}
ROWS = 4
SPLITS_ALL = autopar.Hardware(flops=1e6, memory=2**36, memory_bandwidth=5e4, link_bandwidth=1e15, link_latency=0.0)
"""Links are free, and a byte takes as long as 20 FLOPs, as on an H100 in float32."""
GUIDE = Path(__file__).parents[1] / "docs/guide.md"


def small_fields(config: Any, special: dict[str, Any]) -> dict[str, Any]:
    """What to build a config of this class from. Chance is off, so that two runs can be compared."""
    fields: dict[str, Any] = {"decoder_start_token_id": 0} if config.is_encoder_decoder else {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            fields[name] = {"model_type": value.model_type} | small_fields(value, special.get(name, {}))
        elif name in SMALL and not isinstance(value, list | tuple):
            fields[name] = SMALL[name]
        elif isinstance(value, float) and any(word in name for word in ("drop", "jitter", "_prob")):
            fields[name] = 0.0
        elif name.endswith(("token_id", "token_index")) and value is not None and value not in (0, 1, 2):
            fields[name] = 100 + ("image" in name)
    return special | fields | {name: x for name, x in special.items() if not name.endswith("_config")}


def from_transformers(name: str) -> Example:
    default = transformers.AutoConfig.for_model(name)
    model, task = examples.build(type(default)(**small_fields(default, SPECIAL.get(name, {}))))
    length = 4000 if task == "CTC" else 24 if hasattr(default.get_text_config(), "vocab_size") else None
    sizes = examples.Sizes(ROWS, None if task == "SPEECH_SEQ_2_SEQ" else length, patches=4)
    return Example(model.train(), (), examples.inputs_for(model, task, sizes, has_labels=True))


def from_diffusers(name: str) -> Example:
    x, steps = torch.randn(ROWS, 4, 8, 8), torch.randint(1000, (ROWS,))
    unet = {"in_channels": 4, "block_out_channels": [32, 32], "layers_per_block": 1}
    if name == "DiTTransformer2DModel":  # in training, its embedding of labels always draws
        model = diffusers.DiTTransformer2DModel(4, 16, num_layers=2, sample_size=8).eval()
        return Example(model, (x, steps), {"class_labels": torch.randint(1000, (ROWS,))})
    if name == "UNet2DModel":
        blocks = {"down_block_types": ["DownBlock2D", "AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"] * 2}
        return Example(diffusers.UNet2DModel(**unet, **blocks), (x, steps))
    blocks = {"down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"], "up_block_types": ["UpBlock2D"] * 2}
    model = diffusers.UNet2DConditionModel(**unet, **blocks, cross_attention_dim=16)
    return Example(model, (x, steps, torch.randn(ROWS, 6, 16)))


def example(name: str) -> Example:
    library, _, rest = name.rpartition(":")
    if library == "timm":  # in float32, rounding flips some ReLUs
        return Example(timm.create_model(rest, num_classes=10).double(), [torch.randn(ROWS, 3, 64, 64).double()])
    return from_diffusers(rest) if library == "diffusers" else from_transformers(rest)


def plain_share(plan: autopar.Plan | None) -> str:
    """The predicted share of the step that runs in plain PyTorch. Empty if nothing does."""
    if plan is None:
        return "100%"
    share = sum(entry.seconds for entry in plan.plain) / plan.step_time
    if share >= 0.01:
        return f"{share:.0%}"
    return "<1%" if plan.plain else ""


def table(shares: dict[str, str], failed: list[str]) -> str:
    lines = ["| Kind | All in the graph | With a share in plain PyTorch |", "|---|---|---|"]
    for kind, names in KINDS.items():
        right = [name for name in names.split() if name in shares]
        whole = ", ".join(f"`{name}`" for name in right if not shares[name])
        partly = ", ".join(f"`{name}` {shares[name]}" for name in right if shares[name])
        lines.append(f"| {kind} | {whole} | {partly} |")
    if failed:
        lines.append(f"| Tried, and do not match | {', '.join(f'`{name}`' for name in failed)} | |")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("names", nargs="*", default=[], help="model types of transformers, or timm:NAME")
    which.add_argument("--write", action="store_true", help="try all, and replace the guide's table")
    args, world, shares, failed = parser.parse_args(), join(None, "cpu"), dict[str, str](), list[str]()
    transformers.logging.set_verbosity_error()
    for name in args.names or " ".join(KINDS.values()).split():
        torch.manual_seed(0)
        try:
            options = {"backend": "eager", "optimizer": "sgd", "hardware": SPLITS_ALL}
            verdict, plan = compare(example(name), world, world.mesh, options)
            shares[name] = plain_share(plan)
            verdict += f"; in plain PyTorch: {shares[name] or 'nothing'}"
        except Exception as error:
            verdict = f"{type(error).__name__}: {error}"
            failed.append(name)
        if world.is_first:
            print(f"{name}: {verdict}", flush=True)
    if args.write and world.is_first:
        GUIDE.write_text(re.sub(r"\| Kind \| .*\n(\|.*\n)+", table(shares, failed), GUIDE.read_text()))
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
