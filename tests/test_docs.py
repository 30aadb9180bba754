import os
import re
import subprocess
import sys
from pathlib import Path

from tests.models import llama, tokenizer

SET_UP = """
import functools, sys, torch, autopar
autopar.compile = functools.partial(autopar.compile, backend="eager")
source, folder = sys.argv[1:]
torch.manual_seed(0)
batches = [dict.fromkeys(("input_ids", "labels"), torch.randint(3, 53, (4, 8))) for _ in range(4)]
"""
CHECK = """
assert step == 3 and tokens.shape == (1, 8)
assert any(p.grad.any() for name, p in model.named_parameters() if "lora_B" in name)
"""


TEXTS = """
import datasets
texts = datasets.Dataset.from_dict({"text": ["w1 w2 w3"] * 4})
autopar.api.compile = autopar.compile
"""


def run_page(name, set_up, check, folder):
    page = (Path(__file__).parents[1] / "docs" / name).read_text()
    (folder / "script.py").write_text("\n".join([set_up, *re.findall(r"```python\n(.*?)```", page, re.S), check]))
    for part in (llama(num_hidden_layers=1, eos_token_id=None), tokenizer()):
        part.save_pretrained(folder / "source")
    launch = "-m torch.distributed.run --nproc-per-node 2 --standalone --local-addr 127.0.0.1 script.py source ."
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, *launch.split()], cwd=folder, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr


def test_the_training_guide_runs_under_torchrun(tmp_path):
    run_page("training.md", SET_UP, CHECK, tmp_path)
    assert (tmp_path / "later/checkpoint.json").exists()


def test_the_frameworks_recipes_run_under_torchrun(tmp_path):
    run_page("frameworks.md", SET_UP + TEXTS, "assert model.plan and strategy.compiled.plan", tmp_path)
    for pattern in ("sft/checkpoint-1/model.safetensors", "accelerate/optimizer.bin", "**/*.ckpt"):
        assert list(tmp_path.glob(pattern))
