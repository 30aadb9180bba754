"""What a forward pass does to the objects that it is passed. A trace has only copies of those."""

import collections
import copy
import dataclasses
import types

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint
from transformers import BatchEncoding
from transformers.utils import ModelOutput

import autopar
from tests.frontend.test_reach import compiled, model, net, rows, same, train


class Cache(collections.UserDict):
    _seen = 0


class Batch(dict):
    _seen = 0


class Sums(dict):
    def __setitem__(self, key, value):
        super().__setitem__(key, self.get(key, 0) + value / 2)


class Pixels(collections.UserDict):
    def __getitem__(self, key):
        return self.data[key] / 2


class LibrarysPixels(Pixels):
    __module__ = "torch"


def counts_in_an_attribute(m, x, batch):
    batch["x"], batch._seen = x + batch._seen, batch._seen + len(x)
    return net(m, batch["x"])


def sets_an_entry(m, x, batch):
    batch["x"] = x
    return net(m, batch["x"])


def reads_an_entry(m, x, batch):
    return net(m, x + batch["x"])


@pytest.mark.parametrize(
    ("forward", "kind"),
    [
        (counts_in_an_attribute, Cache),
        (counts_in_an_attribute, Batch),
        (sets_an_entry, Sums),
        (reads_an_entry, Pixels),
        (reads_an_entry, LibrarysPixels),
    ],
)
def test_a_mapping_has_methods_and_attributes_of_its_own(forward, kind, monkeypatch):
    monkeypatch.setattr(torch, "LibrarysPixels", LibrarysPixels, raising=False)

    def script(wrap):
        batch = kind(x=rows(9))
        return train(wrap(model(forward)), after=lambda *_: batch["x"], draw=lambda step: [rows(step), batch])

    same(script)


def notes_on_an_encoding(m, batch):
    batch.notes = {"y": (y := net(m, batch.x))}
    return y


@pytest.mark.parametrize("forward", [notes_on_an_encoding, lambda m, b: net(m, b.x) * getattr(b, "scale", 1)])
def test_a_tokenizers_batch_has_attributes(forward):
    def script(wrap):
        (batch := BatchEncoding({"x": rows(0)})).scale = 2
        return wrap(model(forward))(batch), getattr(batch, "notes", None)

    same(script, compiles=False)


class Recent(collections.OrderedDict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        self.move_to_end(key)
        if len(self) > 2:
            self.popitem(last=False)


@pytest.mark.parametrize(("kind", "keys"), [(Sums, "aaa"), (Recent, "abca"), (Recent, "ababac")])
def test_the_model_holds_a_dict_with_methods_of_its_own(kind, keys):
    def forward(m, x, key):
        m.table[key] = x
        return net(m, sum(m.table.values()))

    def script(wrap):
        m = wrap(model(forward, table=kind()))
        return train(m, len(keys), after=lambda *_: [*m.table.values()], draw=lambda step: [rows(step), keys[step]])

    same(script)


def test_a_cache_evicts_its_oldest_entry():
    def forward(m, x, key):
        m.table[key] = x
        if len(m.table) > 2:
            del m.table[next(iter(m.table))]
        return net(m, sum(m.table.values()))

    same(lambda wrap: train(wrap(model(forward, table={})), 4, draw=lambda step: [rows(step), "abca"[step]]))


def test_new_keys_keep_their_order():
    def forward(m, x):
        m.table.update(y=net(m, x), rows=len(x))
        return m.table["y"]

    (m := compiled(model(forward, table={})))(rows(0))
    assert list(m.table) == ["y", "rows"]


class Box(collections.namedtuple("Box", "x")):
    def __new__(cls, x):
        return super().__new__(cls, x / 2)


class Halves(list):
    def __init__(self, x):
        self.extend([x])

    def extend(self, items):
        super().extend(x / 2 for x in items)


class Warm(list):
    def __init__(self, x):
        super().__init__([x])
        self.scale = 2

    def __setstate__(self, _):
        self.scale = 1


@pytest.mark.parametrize("kind", [Box, Halves, Warm])
def test_a_class_does_not_build_an_argument_or_a_result_again(kind):
    def script(wrap):
        m = wrap(model(lambda m, box: kind(net(m, box[0]) * getattr(box, "scale", 1))))
        return (result := m(kind(rows(0))))[0], getattr(result, "scale", 1)

    same(script)


@dataclasses.dataclass
class Halved(ModelOutput):
    loss: torch.Tensor = None
    logits: torch.Tensor = None

    def __post_init__(self):
        self.loss = self.loss / 2
        super().__post_init__()


def test_an_output_whose_logits_are_omitted_keeps_the_rest():
    def forward(m, x):
        output = Halved((logits := net(m, x)).mean(), logits)
        output.first, output["last"] = logits[0, 0], logits[-1, -1]
        return output

    same(lambda wrap: ((output := wrap(model(forward))(rows(0))).loss, output.first, output["last"], output[2]))


def test_an_array_is_written_through_a_tensor():
    def script(wrap):
        m = wrap(model(lambda m, array: net(m, torch.from_numpy(array).add_(1))))
        return m(array := np.ones((2, 8), "float32")), array

    same(script, compiles=False)


def test_a_batch_that_is_returned_with_its_loss_is_the_callers():
    def forward(m, batch):
        batch.update(h=(h := net(m, batch["x"])), loss=h.mean())
        return batch

    assert compiled(model(forward))(batch := {"x": rows(0)}) is batch
    assert batch["h"].shape == (6, 4)


@pytest.mark.parametrize("term", [lambda _: 1, lambda x: x.mean()])
def test_a_sum_in_an_argument_grows_again_under_checkpoint(term):
    def forward(m, x, notes):
        def block(x):
            notes["sum"] = notes.get("sum", 0) + term(x)
            return net(m, x)

        return checkpoint(block, x, use_reentrant=False)

    def script(wrap):
        notes = {"sum": 0}
        return train(wrap(model(forward)), 1, after=lambda *_: notes, draw=lambda step: [rows(step), notes])

    same(script, compiles=False)


def test_an_argument_is_changed_through_the_model():
    def forward(m, x, memory):
        m.memory.h = m.memory.h + x
        return net(m, memory.h)

    def script(wrap):
        m = wrap(model(forward, memory=types.SimpleNamespace(h=rows(9))))
        return train(m, draw=lambda step: [rows(step), m.memory])

    same(script, compiles=False)


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, options):
        ctx.options = options
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.options.scale, None


def test_an_argument_changes_before_a_backward_pass_that_reads_it():
    m = compiled(model(lambda m, x, options: Scaled.apply(net(m, x), options)))
    options = types.SimpleNamespace(scale=1.0)
    m(rows(0), copy.copy(options)).sum().backward()
    output, options.scale = m(rows(0), options), 2.0
    with pytest.raises(autopar.UsageError, match="scale has changed between forward and backward"):
        output.sum().backward()
