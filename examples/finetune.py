"""Fine-tune a pretrained language model on a text file. One line differs from the single-device script.

On a GPU it computes in bf16.

torchrun --nproc-per-node 2 examples/finetune.py HuggingFaceTB/SmolLM2-135M
python examples/finetune.py HuggingFaceTB/SmolLM2-135M --plain      # the same without autopar
torchrun --nproc-per-node 2 examples/finetune.py --lora 8 --quantize nf4      # QLoRA; needs peft
"""

import argparse
import os
import pydoc_data.topics
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import autopar


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--text", type=Path, help="default: the language reference that comes with Python")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--seq", type=int, default=128)
    parser.add_argument("--lora", type=int, metavar="RANK", help="train only adapters of this rank")
    parser.add_argument("--quantize", choices=("int8", "nf4"), help="the frozen weights, under --lora")
    parser.add_argument("--plain", action="store_true", help="leave autopar out")
    args = parser.parse_args()

    text = args.text.read_text(encoding="utf-8") if args.text else "\n".join(pydoc_data.topics.topics.values())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
    if len(tokens) < args.seq:
        parser.error(f"the text has {len(tokens)} tokens, and a row takes {args.seq}")
    rows = tokens.unfold(0, args.seq, args.seq)

    config = AutoConfig.from_pretrained(args.model)
    dropouts = [name for name in config.to_dict() if name.endswith(("pdrop", "dropout"))]
    config.update(dict.fromkeys(dropouts, 0.0))  # so that runs compare
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(args.model, config=config, dtype=torch.float32).to(device).train()
    if args.lora:
        import peft

        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=args.lora, target_modules="all-linear"))
    if not args.plain:
        model = autopar.compile(model, quantize=args.quantize)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4 if args.lora else 5e-5)

    sampler = torch.Generator().manual_seed(0)  # every rank passes the same whole batch
    for step in range(args.steps):
        ids = rows[torch.randint(len(rows), (args.batch,), generator=sampler)].to(device)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if os.environ.get("RANK", "0") == "0":
            print(f"step {step:2}  loss {loss.item():.6f}", flush=True)


if __name__ == "__main__":
    main()
