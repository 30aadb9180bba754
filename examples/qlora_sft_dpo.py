"""Packed SFT with QLoRA, then DPO, then merging and export. It needs trl, peft and bitsandbytes.

The data is Python's language reference. DPO prefers a paragraph's end to the same words in reverse.

torchrun --nproc-per-node 2 examples/qlora_sft_dpo.py
torchrun --nproc-per-node 2 examples/qlora_sft_dpo.py --plain      # TRL under DDP, with a whole model on each rank
"""

import argparse
import pydoc_data.topics

import datasets
import peft
import torch
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import autopar

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--output", default="tuned")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--seq", type=int, default=256)
parser.add_argument("--backend", choices=("inductor", "eager"), default="inductor")
parser.add_argument("--plain", action="store_true", help="leave autopar out")
args = parser.parse_args()

has_gpu = torch.cuda.is_available()
dtype = torch.bfloat16 if has_gpu else torch.float32
settings = {"max_steps": args.steps, "max_length": args.seq, "per_device_train_batch_size": 2, "learning_rate": 2e-4}
settings |= {"use_cpu": not has_gpu, "bf16": has_gpu, "gradient_checkpointing": False, "logging_steps": 1}
settings |= {"pad_to_multiple_of": args.seq, "save_strategy": "no", "disable_tqdm": True}  # one shape, one program


def base_model():
    bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    if args.plain:
        return AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, quantization_config=bits)
    return autopar.huggingface.from_pretrained(AutoModelForCausalLM, args.model, dtype=dtype, quantization_config=bits)


def trained(kind, model, config, rows, **more):
    if not args.plain:
        kind = autopar.huggingface.adapt(kind, strategy="fsdp", backend=args.backend)
    trainer = kind(
        model, args=config, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer, **more
    )
    trainer.train()
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    return trainer.model


tokenizer = AutoTokenizer.from_pretrained(args.model)
paragraphs = [text.split() for topic in pydoc_data.topics.topics.values() for text in topic.split("\n\n")]
paragraphs = [words for words in paragraphs if 12 <= len(words) <= args.seq // 3]
texts = [{"text": " ".join(words)} for words in paragraphs]
pairs = [
    {"prompt": " ".join(words[:6]), "chosen": " " + " ".join(words[6:]), "rejected": " " + " ".join(words[:5:-1])}
    for words in paragraphs
]

sft = trl.SFTConfig(f"{args.output}/sft", packing=True, **settings)
lora = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")
trained(trl.SFTTrainer, base_model(), sft, texts, peft_config=lora)

dpo = trl.DPOConfig(f"{args.output}/dpo", **settings)
model = trained(
    trl.DPOTrainer, peft.PeftModel.from_pretrained(base_model(), sft.output_dir, is_trainable=True), dpo, pairs
)

merged = model.merge_and_unload()
if dpo.should_save:
    merged.save_pretrained(f"{args.output}/merged")
    tokenizer.save_pretrained(f"{args.output}/merged")
dpo.distributed_state.wait_for_everyone()
