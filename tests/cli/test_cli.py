import contextlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import autopar
from autopar.analysis.rules import Rule
from autopar.cli.main import main
from tests.parity import SLOW_CHIPS, rules_restored

ROOT = Path(__file__).parents[2]
DEMO = f"{ROOT}/examples/demo.py:build"


@pytest.fixture
def config(tmp_path):
    small = json.loads((ROOT / "examples/llama3-8b.json").read_text()) | {"num_hidden_layers": 3}
    (tmp_path / "config.json").write_text(json.dumps(small))
    return tmp_path


def test_plan_then_show(config, capsys):
    saved = str(config / "plan.json")
    assert (
        main(["plan", str(config), *"--mesh 8 --hardware h100 --batch 8 --seq 4096 --precision bf16 -o".split(), saved])
        == 0
    )
    planned = capsys.readouterr()
    assert "solving" in planned.err
    assert len(planned.out.splitlines()) <= 48
    for part in ("Predicted step time", "Predicted peak memory", "model.layers.0  x3", "all-gather", "mlp.up_proj"):
        assert part in planned.out
    for part in ("DDP", "FSDP+TP", "tokens/s", "MFU", "Solver gap"):
        assert part in planned.out
    assert main(["show", saved, "--html", str(config / "plan.html")]) == 0
    assert "Memory over the step" in (config / "plan.html").read_text()
    assert capsys.readouterr().out == planned.out
    assert main(["show", saved, "--module", "*.layers.1.mlp"]) == 0
    listed = capsys.readouterr().out
    assert "model.layers.1.mlp.up_proj:grad.mm" in listed
    assert "self_attn" not in listed
    assert "alternative " in listed
    assert main(["show", saved, "--module", "nothing"]) == 1


@pytest.mark.parametrize(
    ("arguments", "wanted"),
    [
        ([DEMO, "--devices", "2", "--batch", "6", "--seq", "8"], "ids int64[6, 8]"),
        (["timm:test_vit", "--mesh", "2", "--inference"], "inference"),
    ],
)
def test_other_kinds_of_model(arguments, wanted, capsys):
    assert main(["plan", *arguments]) == 0
    assert wanted in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["plan", "missing.json", "--mesh", "2"], "no file or folder"),
        (["plan", "timm:nothing", "--mesh", "2"], "Unknown model"),
        (["plan", DEMO + "x", "--mesh", "2"], "no function"),
        (["plan", DEMO, "--mesh", "2y2"], "as a mesh"),
        (["plan", DEMO, "--mesh", "1", "--memory", "1MB"], "The smallest needs"),
        (["plan", DEMO, "--mesh", "2", "-o", "/no/such/plan.json"], "no such folder"),
        (["show", "missing.json"], "No such file"),
        (["show", __file__], "not a plan"),
    ],
)
def test_a_mistake_gives_a_short_message(arguments, message, capsys):
    assert main(arguments) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_one_rank_of_a_large_plan_runs_alone(capsys):
    assert main(["bench", DEMO, *"--mesh 4x2 --hardware h100 --strategy tp --backend eager --one-rank".split()]) == 0
    time, memory = (line.split() for line in capsys.readouterr().out.splitlines()[-2:])
    assert (time[0], memory[:2]) == ("time", ["peak", "memory"])
    assert float(time[-3]) > 0 and float(memory[-3]) > 0


def profile_then_bench(folder):
    path = f"{folder}/hardware.json"
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["profile", "-o", path]) == 0
        torch.distributed.barrier()
        assert (
            main(["bench", DEMO, "--hardware", path, "--backend", "eager", "--strategy", "fsdp", "--steps", "1"]) == 0
        )
    return output.getvalue()


def test_profile_then_bench(two, tmp_path):
    first, second = two.run(profile_then_bench, tmp_path)
    assert "step time" in first and not second
    links = json.loads((tmp_path / "hardware.json").read_text())["links"]
    assert {link["kind"] for link in links} == {"all-gather", "all-reduce", "reduce-scatter", "all-to-all"}


def checks(is_broken):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output), rules_restored():
        if is_broken:
            backwards = Rule(local=lambda _, table, index, *__: table.flip(0)[index])
            autopar.register_rule(torch.ops.aten.embedding.default)(lambda *_: backwards)
        with mock.patch("autopar.compiler.driver.quick_profile", return_value=SLOW_CHIPS):
            return main(["check", DEMO, "--backend", "eager", "--strategy", "tp"]), output.getvalue()


def test_check_names_the_first_tensor_that_differs(two):
    status, output = two.run(checks, False)[0]
    assert status == 0
    assert "rank 1: " in output and "all-to-all work" in output and "matches plain PyTorch" in output
    for status, output in two.run(checks, True):
        assert status == 1 and "output 0 differs" in output


def test_the_demo_learns_under_torchrun():
    launch = "-m torch.distributed.run --nproc-per-node 2 --standalone --local-addr 127.0.0.1 examples/demo.py"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, *launch.split()], cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    losses = [float(line.split()[-1]) for line in done.stdout.splitlines()]
    assert losses[-1] < losses[0] / 4


SMALL = {"model_type": "llama", "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 64}
FLAGS = ["--mesh", "2", "--hardware", "h100", "--seq", "32"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_people_save_them_give_the_clean_files_result(encoding, tmp_path, capsys):
    config, saved = tmp_path / "config.json", tmp_path / "plan.json"
    config.write_text(json.dumps(SMALL))
    assert main(["plan", str(config), *FLAGS, "-o", str(saved)]) == 0
    clean = capsys.readouterr().out
    config.write_text(json.dumps(SMALL, indent=2), encoding, newline="\r\n")
    saved.write_text(json.dumps(json.loads(saved.read_text()) | {"format_version": 1.0}), encoding)
    for command in (["plan", str(config), *FLAGS], ["show", str(saved)]):
        assert main(command) == 0
        assert capsys.readouterr().out == clean


def test_a_quantized_config_is_not_planned_as_a_dense_one(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(SMALL | {"quantization_config": {"quant_method": "awq"}}))
    assert main(["plan", str(tmp_path), *FLAGS]) == 1
    assert "quantization_config (awq)" in capsys.readouterr().err


def test_a_models_own_code_runs_only_if_it_is_trusted(tmp_path, capsys):
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Own"}
    (tmp_path / "config.json").write_text(json.dumps(SMALL | {"model_type": "own", "auto_map": auto_map}))
    (tmp_path / "own.py").write_text(
        "import transformers\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Own(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    assert main(["plan", str(tmp_path), *FLAGS]) == 1
    assert "--trust-remote-code" in capsys.readouterr().err
    with mock.patch("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules")):
        assert main(["plan", str(tmp_path), *FLAGS, "--trust-remote-code"]) == 0
    assert "Own" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("fields", "wanted"),
    [
        ({"model_type": "t5", "num_layers": 1, "num_decoder_layers": 1, "decoder_start_token_id": 0}, "labels int64"),
        ({"model_type": "whisper", "encoder_layers": 1, "decoder_layers": 1}, "input_features float32[2, 80, 3000]"),
        ({"model_type": "llava", "text_config": SMALL, "vision_config": {"num_hidden_layers": 2}}, "pixel_values"),
    ],
)
def test_it_makes_up_inputs_of_the_models_kind(fields, wanted, tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert main(["plan", str(tmp_path), "--mesh", "1", "--batch", "2", "--hardware", "h100"]) == 0
    assert wanted in capsys.readouterr().out


@pytest.mark.parametrize("flags", ["--seq 2147483647", "--batch 2147483646", "--batch 1048576"])
def test_a_large_batch_is_not_made(config, flags):
    with mock.patch("autopar.cli.main.traced_plan", side_effect=autopar.UsageError) as planning:
        main(["plan", str(config), "--mesh", "2", *flags.split()])
    inputs = planning.call_args.args[3]
    assert inputs["input_ids"].numel() >= 2**31 and all(x.is_meta for x in inputs.values())


def test_check_refuses_what_the_machine_cannot_hold(config, capsys):
    assert main(["check", str(config), "--batch", "2147483646"]) == 1
    assert "runs the model whole" in capsys.readouterr().err
