import os
import re
import subprocess
import sys
from pathlib import Path

from tests.models import llama

SET_UP = """
import functools, sys, torch, autopar
autopar.compile = functools.partial(autopar.compile, backend="eager")
source, folder = sys.argv[1:]
torch.manual_seed(0)
batches = [dict.fromkeys(("input_ids", "labels"), torch.randint(3, 53, (4, 8))) for _ in range(4)]
"""
CHECK = """
assert step == 3 and tokens.shape == (1, 8)
assert any(p.full_tensor().any() for name, p in model.named_parameters() if "lora_B" in name)
"""


def test_the_training_guide_runs_under_torchrun(tmp_path):
    page = (Path(__file__).parents[1] / "docs/training.md").read_text()
    (tmp_path / "script.py").write_text("\n".join([SET_UP, *re.findall(r"```python\n(.*?)```", page, re.S), CHECK]))
    llama(num_hidden_layers=1, eos_token_id=None).save_pretrained(tmp_path / "source")
    launch = "-m torch.distributed.run --nproc-per-node 2 --standalone --local-addr 127.0.0.1 script.py source ."
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, *launch.split()], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "trainer/checkpoint-2/adapter_model.safetensors").exists()
