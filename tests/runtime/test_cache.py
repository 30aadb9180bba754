import json
from dataclasses import replace
from unittest import mock

import torch

import autopar
from autopar import cache
from autopar.analysis.rules.rule import Factor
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


def test_a_key_does_not_depend_on_the_order_of_a_set(tmp_path):
    """That of a set of strings differs from process to process. These two numbers collide, so theirs differs here."""
    first, second = (Factor("m", 4, (), (), anchored=frozenset(order)) for order in ([0, 8], [8, 0]))
    assert repr(first) != repr(second)
    cache.store("kind", [first], "1", tmp_path)
    assert cache.load("kind", [second], json.loads, tmp_path) == 1
    assert cache.load("kind", [replace(first, anchored=frozenset([0]))], json.loads, tmp_path) is None


def test_a_damaged_entry_counts_as_none_even_if_it_parses(tmp_path):
    cache.store("kind", "key", '["right"]', tmp_path)
    assert cache.load("kind", "key", json.loads, tmp_path) == ["right"]
    (path,) = tmp_path.rglob("*.json")
    path.write_text(path.read_text().replace("right", "wrong"))
    assert cache.load("kind", "key", json.loads, tmp_path) is None


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("AUTOPAR_CACHE", str(tmp_path / "file"))
    assert [solves(), solves()] == [1, 1]
