import json
import os
import subprocess
import sys
from pathlib import Path


def test_the_gpu_benchmark_runs_in_its_cpu_mode(tmp_path):
    script = Path(__file__).parents[1] / "benchmarks/gpu.py"
    done = subprocess.run(
        [sys.executable, script, "--cpu", "-o", tmp_path / "results"],
        capture_output=True,
        text=True,
        timeout=600,
        env=os.environ | {"TRITON_INTERPRET": "1"},
    )
    assert done.returncode == 0, done.stderr
    results = [json.loads(line) for line in (tmp_path / "results").read_text().splitlines()]
    assert sum("worst_gradient" in result for result in results) == 6
    assert {"linear and cross entropy", "llama-1b, predicted", "attention, causal"} <= {
        result["name"] for result in results
    }
