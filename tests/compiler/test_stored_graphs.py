"""Graphs and types on disk: a start finds them, and no edit and no damage gives it another model's graph."""

import base64
import json
import pickle
import zlib
from unittest import mock

import pytest
import torch

import autopar
from autopar import cache
from autopar._torch import fake_cache
from autopar.compiler import tracing
from tests.parity import assert_same_step, pair

MODEL = """
import types

import torch
import torch.nn.functional as F

SCALE = 2.0
CONFIG = types.SimpleNamespace(shift=0.5)


class Identity(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: gradient * 4)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.config = torch.nn.Linear(8, 8), CONFIG

    def forward(self, x):
        return x + self.linear(x * SCALE + self.config.shift).tanh()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.Sequential(*(Block() for _ in range(4)))

    def forward(self, x):
        x = Identity.apply(self.blocks(x))
        sees = torch.ones(3, 3, dtype=torch.bool).tril()
        mask = torch.where(sees, torch.tensor(0.0), torch.tensor(-torch.inf))
        return F.scaled_dot_product_attention(x, x, x, mask)
"""
EDITS = {
    "code": (".tanh()", ".sin()"),
    "global": ("SCALE = 2.0", "SCALE = 3.0"),
    "config": ("shift=0.5", "shift=0.25"),
    "backward": ("gradient * 4", "gradient * 5"),
    "constant's value": ("-torch.inf", "-0.5"),
}


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    for name in ("AUTOPAR_CACHE", "TORCHINDUCTOR_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    return lambda: sorted(tmp_path.glob("TORCHINDUCTOR_CACHE_DIR/autopar-graphs/*.json"))


def model_of(text):
    exec(compile(text, "model.py", "exec"), scope := {"__name__": "model"})
    return scope["Model"]()


def runs_passes(text=MODEL, **options):
    """Train the model for a step beside its plain twin."""
    with mock.patch.object(tracing, "run_passes", wraps=tracing.run_passes) as run_passes:
        assert_same_step(*pair(model_of(text), **options), torch.randn(2, 1, 3, 8))
    return run_passes.called


def test_no_edit_between_two_starts_is_missed():
    assert [runs_passes(), runs_passes()] == [True, False]
    for name, edit in EDITS.items():
        assert runs_passes(MODEL.replace(*edit)), name
    assert runs_passes(recompute="none")
    assert not runs_passes()


def test_a_stored_graph_gives_the_same_plan_and_its_own_lines(entries):
    first, second, moved = (
        autopar.plan(model_of(text), 2, example_args=torch.ones(2, 1, 3, 8), hardware="h100", strategy="ddp")
        for text in (MODEL, MODEL, "\n" + MODEL)
    )
    assert first.regions == second.regions and first.model == second.model == moved.model
    assert len(entries()) == 2


def test_the_types_of_results_are_worked_out_once():
    class Table(dict):
        added = 0

        def __setitem__(self, key, result):
            self.added += key not in self
            super().__setitem__(key, result)

    tables = []
    for _ in range(2):
        with mock.patch.object(fake_cache, "_RESULTS", table := Table()):  # as in a new process
            runs_passes()
        tables.append(table)
    first, second = tables
    assert first.added and not second.added and second.items() <= first.items()


def test_what_no_key_can_stand_for_is_not_stored(entries, replace_rule, monkeypatch):
    assert runs_passes(MODEL.replace("self.blocks(x))", "self.blocks(x) + torch.ops.prims.sin(x))"))
    with monkeypatch.context() as patch:
        patch.setenv("AUTOPAR_CACHE", "")
        assert runs_passes()
    replace_rule(torch.ops.aten.tanh.default, lambda *_, **__: None)
    assert runs_passes()
    assert not entries()


def test_a_damaged_entry_is_made_again_and_runs_no_code(entries, tmp_path):
    class Intruder:
        def __reduce__(self):
            return open, (str(tmp_path / "opened"), "w")

    assert runs_passes()
    (path,) = entries()
    foreign = json.dumps(base64.b64encode(zlib.compress(pickle.dumps(Intruder()))).decode())
    for damaged in (path.read_text()[:-100], cache._sealed(foreign)):
        path.write_text(damaged)
        assert [runs_passes(), runs_passes()] == [True, False]
    assert not (tmp_path / "opened").exists()
