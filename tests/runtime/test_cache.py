from unittest import mock

import torch

import autopar
from autopar.compiler import planning
from tests.models import Stack


def solves(**options):
    with mock.patch.object(planning, "search", wraps=planning.search) as search:
        autopar.compile(Stack(), backend="eager", **options)(torch.ones(4, 8))
    return search.call_count


def test_a_plan_is_solved_once(tmp_path, monkeypatch, replace_rule):
    monkeypatch.setenv("AUTOPAR_CACHE", str(tmp_path))
    assert [solves(), solves(), solves(optimizer="sgd"), solves()] == [1, 0, 1, 0]
    for path in tmp_path.rglob("*.json"):
        path.write_text(path.read_text()[:100])
    assert [solves(), solves()] == [1, 0]
    replace_rule(torch.ops.aten.gelu.default, lambda *_, **__: "_ -> _")
    assert solves() == 1


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("AUTOPAR_CACHE", str(tmp_path / "file"))
    assert [solves(), solves()] == [1, 1]
