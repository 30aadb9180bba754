"""The list of passes, and what `AUTOPAR_DUMP` shows of them."""

import pytest
import torch
from torch import nn

import autopar


def model():
    return nn.Sequential(nn.Linear(64, 64, bias=False), nn.ReLU(), nn.Linear(64, 64, bias=False))


def test_each_pass_is_timed_and_its_graph_dumped(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOPAR_DUMP", str(tmp_path / "dumps"))
    autopar.plan(model(), 1, example_args=torch.ones(64, 64), precision="fp8")
    autopar.compile(model(), backend="eager")(torch.ones(4, 64))
    planned, compiled = sorted((tmp_path / "dumps/rank0").iterdir())
    assert (planned.name, compiled.name) == ("000-Sequential", "001-Sequential")

    seconds = dict(line.split() for line in (planned / "seconds.txt").read_text().splitlines())
    assert list(seconds) == ["capture", "lift", "stable_order", "picked_token", "fused_loss", "regions", "float8"]
    assert float(seconds["capture"]) > 0
    graphs = {name: (planned / f"{number}-{name}.txt").read_text() for number, name in enumerate(seconds)}
    assert "aten.relu" in graphs["capture"]
    assert "float8" in graphs["float8"] and "float8" not in graphs["regions"]
    line = "0:mm: float32[4, 64] = aten.mm.default(input, 0.weight.permute[64, 64])"
    assert line in (compiled / "1-lift.txt").read_text().splitlines()


def test_a_dump_that_cannot_be_written_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("AUTOPAR_DUMP", str(tmp_path / "file"))
    with pytest.raises(autopar.UsageError, match="AUTOPAR_DUMP"):
        autopar.plan(model(), 1, example_args=torch.ones(4, 64))
