"""Sample from a language model and train it on its best samples, in turns. Here the best repeat themselves least.

torchrun --nproc-per-node 2 examples/sample_and_train.py HuggingFaceTB/SmolLM2-135M
python examples/sample_and_train.py HuggingFaceTB/SmolLM2-135M --plain      # the same without autopar
"""

import argparse
import os

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import autopar

PROMPTS = ["The sea is", "A compiler is", "In winter we", "Good bread needs"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=24, help="to add to each prompt")
    parser.add_argument("--sample", action="store_true", help="draw the tokens; the default is greedy")
    parser.add_argument("--plain", action="store_true", help="leave autopar out")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    prompts = tokenizer(PROMPTS, padding=True, return_tensors="pt").to(device)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    if not args.plain:
        model = autopar.compile(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    for step in range(args.steps):
        ids = model.generate(**prompts, max_new_tokens=args.tokens, eos_token_id=None, do_sample=args.sample)
        rewards = torch.tensor([len(row.unique()) for row in ids[:, -args.tokens :]])
        best = rewards.argsort(descending=True, stable=True)[:2]
        mask = torch.nn.functional.pad(prompts.attention_mask, (0, args.tokens), value=1)
        labels = torch.nn.functional.pad(ids[:, -args.tokens :], (prompts.input_ids.size(1), 0), value=-100)
        loss = model(input_ids=ids[best], attention_mask=mask[best], labels=labels[best]).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if os.environ.get("RANK", "0") == "0":
            print(f"step {step}  reward {rewards.float().mean():5.2f}  loss {loss.item():.6f}", flush=True)


if __name__ == "__main__":
    main()
