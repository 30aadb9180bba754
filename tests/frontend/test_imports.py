"""A module that the forward pass is the first to import."""

import importlib
import sys

import pytest
import torch

from tests.frontend.test_reach import model, net, same, train


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield (tmp_path / "late_tables.py").write_text
    sys.modules.pop("late_tables", None)


def test_its_tensors_are_real(write):
    write("import torch\nSCALES = torch.arange(4.0) + 2\n")
    same(lambda wrap: train(wrap(model(lambda m, x: net(m, x) * importlib.import_module("late_tables").SCALES))))
    assert type(sys.modules["late_tables"].SCALES) is torch.Tensor


def test_the_model_catches_its_failure(write):
    write("raise ImportError('no kernel for this device')\n")

    def forward(m, x):
        try:
            from late_tables import kernel
        except ImportError:
            kernel = torch.tanh
        return kernel(net(m, x))

    same(lambda wrap: train(wrap(model(forward))))
