"""What a model makes of numbers that are symbols in its trace, and the lines that it prints."""

import collections
import contextlib
import functools
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn

import autopar
from tests.frontend.test_reach import compiled, model, net, rows, same, train
from tests.parity import SLOW_CHIPS


class ByTask(nn.Linear):
    """Its methods are named like a logger's, and like torch's assertions."""

    SCALES = {f"task{number}": number for number in range(2, 6)}

    def error(self, name):
        return self.SCALES.get(name, 1)

    def _check_task(self, name, found):
        found.append(self.error(name))


class ByResult(ByTask):
    def forward(self, x, task):
        return super().forward(x) * self.error(f"task{task.item()}")


class ByEffect(ByTask):
    def forward(self, x, task):
        self._check_task(f"task{task.item()}", found := [])
        return super().forward(x) * found[0]


@pytest.mark.parametrize("kind", [ByResult, ByEffect])
def test_a_text_that_only_looks_like_a_message_has_the_true_number(kind):
    same(lambda wrap: train(wrap(kind(8, 4)), draw=lambda step: [rows(step), torch.tensor(step + 2)]))


def test_the_models_error_has_the_number():
    def forward(m, x):
        if (mean := x.mean().item()) > 5:
            raise ValueError(f"the mean is {mean}")
        return net(m, x)

    train(m := compiled(model(forward)), 2)
    with pytest.raises(ValueError, match=r"the mean is 7\.0"):
        m(torch.full((6, 8), 7.0))


def test_a_comparison_of_a_length_is_a_key():
    def forward(m, x):
        m.counts[x.size(1) > 8] += 1
        return net(m, x)

    def script(wrap):
        m = wrap(model(forward, counts=collections.Counter()))
        return train(m, after=lambda m, _: dict(m.counts), draw=lambda step: [rows(step, 2, (6, 9, 10)[step], 8)])

    same(script)


class Loud(nn.Linear):
    def forward(self, x):
        state = x[:, 0]
        for position in range(x.size(1)):
            state = super().forward(state + x[:, position]).tanh()
        print("scanned")
        return state


def peak_of(x):
    print("peak")
    with io.StringIO() as file:
        print("elsewhere", file=file)
    return float(x.numpy().max())


@functools.cache
def warn_once(_model):
    print("once")


@pytest.mark.parametrize(
    ("forward", "lines"),
    [
        (lambda m, x: m.scan(x), ["scanned"] * 3),
        (lambda m, x: net(m, x) * (2 if peak_of(x) > 10 else 1), ["peak"] * 3),
        (lambda m, x: warn_once(m) or net(m, x), ["once"]),
    ],
)
def test_a_line_comes_out_as_often_as_in_plain_pytorch(forward, lines, capsys):
    train(compiled(model(forward, scan=Loud(8, 8))), draw=lambda step: [rows(step, 2, 9, 8) * 10**step])
    assert capsys.readouterr().out.split() == lines


def written(path, text):
    with open(path, "a") as file:
        file.write(text)


def printed(path, text):
    with open(path, "a") as file:
        print(text, file=file, end="")


class Spikes(nn.Module):
    def forward(self, x):
        if x.numpy().max() > 20 and self.is_first:
            printed(self.path, "spike") if self.prints else written(self.path, "spike")
        return x


def notes_a_spike(path, prints=False, **options):
    """The first rank does, on a branch that the first call does not take, and a later guard then fails."""
    spikes = Spikes()
    spikes.path, spikes.prints, spikes.is_first = str(path), prints, not dist.is_initialized() or dist.get_rank() == 0
    m = model(lambda m, x: net(m, m.spikes(x)) / (50 if x.max() > 20 else 1), spikes=spikes)
    m = autopar.compile(m, backend="eager", hardware=SLOW_CHIPS, **options)
    with pytest.raises(autopar.CaptureError, match="would then happen twice") if options else contextlib.nullcontext():
        train(m, 2, draw=lambda step: [rows(step) * 50**step])


@pytest.mark.parametrize("prints", [False, True])
@pytest.mark.parametrize("options", [{}, {"memory": "1GiB"}])
def test_a_rare_branch_of_a_plain_function_appends_to_a_file_once(prints, options, tmp_path):
    notes_a_spike(path := tmp_path / "log", prints, **options)
    assert path.read_text() == "spike"


def test_one_rank_alone_appends_to_a_file_once(two, tmp_path):
    two.run(notes_a_spike, path := tmp_path / "log")
    assert path.read_text() == "spike"
