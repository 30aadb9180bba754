import torch

from autopar.ops import autotune


def slow(x):
    return x * 2


def test_the_fastest_way_that_is_right_wins_and_is_remembered_on_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOPAR_CACHE", str(tmp_path))
    monkeypatch.setattr(autotune, "seconds", lambda run, *_: 2 if run.func is slow else 1)
    ways = {"slow": slow, "wrong": lambda x: x, "broken": lambda _: 1 / 0, "quick": lambda x: x + x}
    assert autotune.name_of_fastest("doubling", ways, lambda: [torch.ones(3)]) == "quick"
    monkeypatch.setattr(autotune, "_VERDICTS", {})
    monkeypatch.setattr(autotune, "_ranking", None)
    assert autotune.name_of_fastest("doubling", ways, lambda: [torch.ones(3)]) == "quick"


def test_results_may_differ_by_the_rounding_of_16_bit_arguments():
    x = torch.randn(64, 64)
    assert autotune.agree(x.bfloat16().float(), x, given=[x.bfloat16()])
    assert not autotune.agree(x.bfloat16().float(), x, given=[x])
    assert not autotune.agree(x * 1.05, x, given=[x.bfloat16()])


def test_a_result_that_is_only_rounding_may_differ_as_the_reference_does_from_itself():
    def noisy(x):
        return x, 1e-7 * torch.randn(64)

    ways = {"first": noisy, "alike": noisy, "wrong": lambda x: (x, 1e-5 * torch.randn(64))}
    assert list(autotune._agreeing(ways, [torch.ones(3)])) == ["first", "alike"]
