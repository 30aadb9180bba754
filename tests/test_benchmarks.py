import os
import subprocess
import sys
from pathlib import Path


def test_the_gpu_benchmark_runs_in_its_cpu_mode():
    script = Path(__file__).parents[1] / "benchmarks/gpu.py"
    done = subprocess.run(
        [sys.executable, script, "--cpu"],
        capture_output=True,
        text=True,
        timeout=600,
        env=os.environ | {"TRITON_INTERPRET": "1"},
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("worst gradient") == 3
    assert "linear and cross entropy" in done.stdout
    assert "(predicted)" in done.stdout
