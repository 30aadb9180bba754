"""Compiled groups on disk: a start finds them, and no edit and no damage gives it another program's numbers."""

import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from autopar import _torch
from autopar.codegen.backend.stored import compile_once
from tests.parity import assert_same_step, pair

MODEL = """
import types

import torch

SCALE = 2.0
CONFIG = types.SimpleNamespace(shift=0.5)


def helper(x):
    return x.sin()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.config = torch.nn.Linear(8, 8), CONFIG

    def forward(self, x):
        return self.linear(helper(x * SCALE + self.config.shift).abs())
"""
WITH_BACKWARD = """
import torch


class Identity(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: (gradient * {}).sin().abs())


class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(8, 8, bias=False)

    def forward(self, x):
        return Identity.apply(super().forward(x))
"""


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: tmp_path_factory.mktemp(name) for name in ("AUTOPAR_CACHE", "TORCHINDUCTOR_CACHE_DIR")}


@pytest.fixture(autouse=True)
def stored(folders, monkeypatch):
    """Lists the stored groups. There are none at first, but the tests share what Inductor has compiled."""
    for name, folder in folders.items():
        monkeypatch.setenv(name, str(folder))

    def files():
        return sorted(folders["TORCHINDUCTOR_CACHE_DIR"].glob("autopar/*.json"))

    for path in files():
        path.unlink()
    return files


def start(path):
    """Train the file's model for a step beside its plain twin. Returns how many groups went to Inductor."""
    scope = {"__name__": "model"}
    exec(compile(Path(path).read_text(), str(path), "exec"), scope)
    with mock.patch.object(_torch, "compile_boxed", wraps=_torch.compile_boxed) as compile_boxed:
        assert_same_step(*pair(scope["Model"](), backend="inductor"), torch.randn(4, 8))
    return compile_boxed.call_count


def test_another_process_starts_without_the_compiler(tmp_path, folders):
    (path := tmp_path / "model.py").write_text(MODEL)
    assert start(path) == 1
    script = f"""
import sys, torch
from tests.codegen.test_stored import start
torch.set_num_threads({torch.get_num_threads()})
assert start({str(path)!r}) == 0
assert not {{"torch._inductor.compile_fx", "torch._inductor.codecache"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True, timeout=600)
    assert not any("def call" in path.read_text() for path in folders["AUTOPAR_CACHE"].rglob("*.json"))


@pytest.mark.parametrize(
    "edit",
    [(".abs()", ".relu()"), ("SCALE = 2.0", "SCALE = 3.0"), ("shift=0.5", "shift=0.25"), ("x.sin()", "x.cos()")],
    ids=["code", "global", "config", "helper"],
)
def test_an_edit_between_two_starts_is_not_missed(tmp_path, edit):
    counts = []
    for text in (MODEL, MODEL.replace(*edit), MODEL):
        (path := tmp_path / "model.py").write_text(text)
        counts.append(start(path))
    assert counts == [1, 1, 0]


def test_an_edit_to_a_custom_backward_is_not_missed(tmp_path):
    counts = []
    for slope in (2.0, 3.0, 2.0):
        (path := tmp_path / "model.py").write_text(WITH_BACKWARD.format(slope))
        counts.append(start(path))
    assert counts == [1, 1, 0]


def compiles(x):
    """Whether a group goes to Inductor. Its result is right either way."""
    with mock.patch.object(_torch, "compile_boxed", wraps=_torch.compile_boxed) as compile_boxed:
        compiled = compile_once(make_fx(lambda x: [(x * 3).sin()])(x), [x])
    torch.testing.assert_close(compiled([x])[0], (x * 3).sin())
    assert _torch.bytes_allocated_by(compiled) == x.nbytes
    return compile_boxed.called


def test_other_inputs_and_settings_get_other_code():
    x = torch.randn(4, 8)
    assert [compiles(y) for y in (x, x, x.T.contiguous().T, x)] == [True, False, True, False]
    with torch._inductor.config.patch(size_asserts=False):
        assert [compiles(x), compiles(x)] == [True, False]
    with mock.patch("autopar.cache._version", lambda: "another release"):
        assert compiles(x)


def test_what_no_key_can_stand_for_is_not_stored(stored, monkeypatch):
    x = torch.randn(4, 8)
    for setting in ({"post_grad_custom_post_pass": lambda graph: None}, {"fx_graph_cache": False}):
        with torch._inductor.config.patch(setting):
            assert compiles(x)
    compile_once(make_fx(lambda x: [torch.ops.prims.sin(x * 3)])(x), [x])  # not one of ATen's operators
    monkeypatch.setenv("AUTOPAR_CACHE", "")
    assert compiles(x)
    assert not stored()


def test_a_damaged_group_is_compiled_again(stored, folders):
    x = torch.randn(4, 8)
    assert compiles(x)
    (path,) = stored()
    text = path.read_text()
    for damaged in (text[:100], "[]", text.replace("return (buf0,)", "return (buf0 + 1,)")):
        path.write_text(damaged)
        assert [compiles(x), compiles(x)] == [True, False]
    (library,) = (folders["TORCHINDUCTOR_CACHE_DIR"] / x for x in json.loads(text)[1][0]["libraries"].values())
    original = library.rename(library.with_suffix(".aside"))  # it is mapped, and must not be written over
    assert compiles(x)
    path.write_text(text)
    library.write_bytes(original.read_bytes()[:1000])
    assert compiles(x)
    original.replace(library)
