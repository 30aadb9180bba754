import torch

from autopar.ops import choice


def slow(x):
    return x * 2


def test_the_fastest_way_that_is_right_wins_and_is_remembered_on_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOPAR_CACHE", str(tmp_path))
    monkeypatch.setattr(choice, "seconds", lambda run, *_: 2 if run.func is slow else 1)
    ways = {"slow": slow, "wrong": lambda x: x, "broken": lambda _: 1 / 0, "quick": lambda x: x + x}
    assert choice.name_of_fastest("doubling", ways, lambda: [torch.ones(3)]) == "quick"
    monkeypatch.setattr(choice, "_VERDICTS", {})
    monkeypatch.setattr(choice, "_ranking", None)
    assert choice.name_of_fastest("doubling", ways, lambda: [torch.ones(3)]) == "quick"


def test_results_may_differ_by_the_rounding_of_16_bit_arguments():
    x = torch.randn(64, 64)
    assert choice.agree(x.bfloat16().float(), x, given=[x.bfloat16()])
    assert not choice.agree(x.bfloat16().float(), x, given=[x])
    assert not choice.agree(x * 1.05, x, given=[x.bfloat16()])
