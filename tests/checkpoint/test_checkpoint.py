"""Saving, resuming and exporting."""

import copy
import itertools
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import autopar
from autopar.checkpoint import export, folder
from autopar.cli.main import main
from tests.models import Stack, gpt2, llama, text
from tests.parity import SLOW_CHIPS, whole
from tests.runtime.test_loop import with_lora

SAMPLES = Path(__file__).parents[1] / "samples"


def set_up(dropout=0.0, seed=0, **options):
    torch.manual_seed(seed)
    model = Stack(dropout=dropout).double()
    model = autopar.compile(model, backend="eager", hardware=SLOW_CHIPS, **options) if options else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def train(model, optimizer, scheduler, steps=2):
    for _ in range(steps):
        model(torch.randn(12, 8, dtype=torch.float64)).square().mean().backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return {name: whole(tensor).tolist() for name, tensor in model.state_dict().items()}


def saves(path, dropout, **options):
    model, optimizer, scheduler = set_up(dropout, **options)
    for step in (2, 4):
        train(model, optimizer, scheduler)
        autopar.save(path, model, optimizer, scheduler=scheduler, step=step)
    return train(model, optimizer, scheduler)


def resumes(path, dropout, **options):
    model, optimizer, scheduler = set_up(dropout, seed=1, **options)
    assert autopar.load(path, model, optimizer, scheduler=scheduler) == {"step": 4}
    return train(model, optimizer, scheduler)


def assert_close(first, second):
    torch.testing.assert_close(first, second, rtol=1e-9, atol=1e-9)


def test_a_run_continues_bit_for_bit_with_dropout(two, tmp_path):
    assert two.run(saves, tmp_path, 0.3, strategy="auto") == two.run(resumes, tmp_path, 0.3, strategy="auto")
    assert len(list(tmp_path.glob("version-*"))) == 1


def test_a_run_continues_on_other_ranks_and_in_plain_pytorch(two, three, four, tmp_path):
    wanted = two.run(saves, tmp_path, 0, strategy="tp")[0]
    assert_close(resumes(tmp_path, 0), wanted)
    assert_close(resumes(tmp_path, 0, strategy="auto"), wanted)
    assert_close(three.run(resumes, tmp_path, 0, strategy="fsdp")[2], wanted)
    assert_close(four.run(resumes, tmp_path, 0, mesh=(2, 2))[3], wanted)


@pytest.mark.parametrize("version", range(1, folder.FORMAT_VERSION + 1))
def test_a_checkpoint_of_each_format_resumes(version, tmp_path):
    assert_close(resumes(SAMPLES / f"checkpoint-v{version}", 0), saves(tmp_path, 0))


class Warming(torch.optim.Adam):
    """It adds a counter to its `state_dict`, and keeps another in its `state`."""

    count = 0

    def step(self):
        self.count += 1
        self.state["calls"] = self.state.get("calls", torch.zeros(1)) + 1
        self.param_groups[0]["lr"] = 0.01 * self.count + 0.001 * self.state["calls"].item()
        super().step()

    def state_dict(self):
        return super().state_dict() | {"count": self.count}

    def load_state_dict(self, state):
        calls = state["state"].pop("calls")
        super().load_state_dict(state)
        self.count, self.state["calls"] = state["count"], calls


class Wrapping(torch.optim.Optimizer):
    def __init__(self, parameters):
        self.inner = torch.optim.Adam(parameters, 0.01)
        super().__init__(self.inner.param_groups, {})

    def step(self):
        self.inner.step()

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])


def resumes_with(kind, path):
    def start():
        model = set_up(strategy="fsdp")[0]
        return model, kind(model.parameters()), mock.Mock()

    train(*(run := start()))
    autopar.save(path, *run[:2])
    wanted = train(*run)
    autopar.load(path, *(run := start())[:2])
    assert_close(train(*run), wanted)


@pytest.mark.parametrize("kind", [Warming, Wrapping])
def test_all_that_an_optimizer_has_in_its_state_dict_resumes(two, tmp_path, kind):
    two.run(resumes_with, kind, tmp_path)


def test_a_module_is_told_the_version_of_its_entries(tmp_path):
    """Torch's observers, for one, reset their `eps` if they take the entries for old ones."""
    versions, model = [], torch.nn.BatchNorm1d(4)
    model.register_load_state_dict_pre_hook(lambda _, __, ___, metadata, *rest: versions.append(metadata["version"]))
    autopar.save(tmp_path, model)
    with mock.patch.object(torch.nn.BatchNorm1d, "_version", 3):
        autopar.load(tmp_path, model)
    assert versions == [2]


def through_torchs_own_functions(path, loads, **options):
    model, optimizer, scheduler = set_up(seed=loads, **options)
    if not loads:
        train(model, optimizer, mock.Mock())
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    (dcp.load if loads else dcp.save)(state, checkpoint_id=path)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    torch.manual_seed(5)
    return train(model, optimizer, mock.Mock())


def test_get_state_dict_and_set_state_dict_change_the_plan_and_the_ranks(two, four, tmp_path):
    wanted = two.run(through_torchs_own_functions, tmp_path / "saved", False, strategy="tp")[0]
    assert_close(four.run(through_torchs_own_functions, tmp_path / "saved", True, strategy="fsdp")[0], wanted)
    assert main(["export", str(tmp_path / "saved"), str(tmp_path / "exported")]) == 0
    assert load_file(tmp_path / "exported/model.safetensors").keys() == wanted.keys()


class Crash(BaseException):
    pass


def test_a_save_that_dies_at_any_write_leaves_a_whole_checkpoint(tmp_path):
    model, optimizer, scheduler = set_up()
    first = train(model, optimizer, scheduler)
    autopar.save(tmp_path / "good", model, optimizer, step=0)
    second, found = train(model, optimizer, scheduler), set()
    for point in itertools.count():
        path, calls, fsync = shutil.copytree(tmp_path / "good", tmp_path / str(point)), itertools.count(), os.fsync

        def dying(descriptor, point=point, calls=calls, fsync=fsync):
            if next(calls) == point:
                raise Crash
            fsync(descriptor)

        try:
            with mock.patch("os.fsync", dying):
                autopar.save(path, model, optimizer, step=1)
            break
        except (Crash, autopar.UsageError):
            fresh = set_up(seed=1)
            found.add(step := autopar.load(path, *fresh[:2])["step"])
            assert train(*fresh, steps=0) == (first, second)[step]
            autopar.save(path, model, optimizer, step=1)
            assert len(list(path.glob("version-*"))) == 1
    assert found == {0, 1} and point >= 5


def test_what_does_not_fit_is_named_and_changes_nothing(tmp_path):
    model, optimizer, scheduler = set_up()
    with pytest.raises(autopar.UsageError, match="no checkpoint"):
        autopar.load(tmp_path, model)
    with pytest.raises(autopar.UsageError, match="plain Python data"):
        autopar.save(tmp_path, model, where=tmp_path)
    autopar.save(tmp_path, model)
    before = train(model, optimizer, scheduler)
    with pytest.raises(autopar.UsageError, match=r"blocks.0.up.weight is \[16, 8\] there, and \[4, 8\] here"):
        autopar.load(tmp_path, Stack(hidden=4))
    with pytest.raises(autopar.UsageError, match="no optimizer"):
        autopar.load(tmp_path, model, optimizer)
    assert train(model, optimizer, scheduler, steps=0) == before
    next(tmp_path.glob("*/*.distcp")).write_bytes(b"cut short")
    with pytest.raises(autopar.UsageError, match="damaged"):
        autopar.load(tmp_path, model)


def trains_and_saves(build, path):
    model, batch = autopar.compile(build(), strategy="fsdp", backend="eager", hardware=SLOW_CHIPS), text()
    model(**batch).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    autopar.save(path, model)
    dist.barrier()
    return batch["input_ids"].tolist(), model(input_ids=batch["input_ids"], labels=batch["input_ids"]).loss.item()


@pytest.mark.parametrize("build", [gpt2, with_lora])
def test_from_pretrained_opens_an_export(two, tmp_path, build):
    import peft

    ids, loss = two.run(trains_and_saves, build, tmp_path / "run")[0]
    with mock.patch.object(export, "FILE_BYTES", 30_000):
        assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 1  # nothing is overwritten
    if build is with_lora:
        torch.manual_seed(0)
        model = peft.PeftModel.from_pretrained(llama(), tmp_path / "out")
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert model(input_ids=torch.tensor(ids), labels=torch.tensor(ids)).loss.item() == pytest.approx(loss, rel=1e-5)


def with_state_of_its_own(path):
    def built():
        layers = torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.BatchNorm1d(4)
        options = {"broadcast_buffers": False, "backend": "eager", "hardware": SLOW_CHIPS, "strategy": "fsdp"}
        return autopar.DistributedDataParallel(torch.nn.Sequential(*layers), **options)

    model, rank = built(), dist.get_rank()
    model.module(torch.randn(8, 4) * (1 + rank))
    autopar.save(path, model, average=copy.deepcopy(model), loader={"epoch": 3, "row": rank})
    assert autopar.load(path, resumed := built(), average=(average := built())) == {"loader": {"epoch": 3, "row": rank}}
    wanted = {name: x.tolist() for name, x in model.state_dict().items()}
    assert [{name: x.tolist() for name, x in each.state_dict().items()} for each in (resumed, average)] == [wanted] * 2
    return wanted


def test_each_rank_gets_its_own_buffers_and_extras_back_and_other_readers_the_firsts(two, tmp_path):
    first, second = two.run(with_state_of_its_own, tmp_path / "run")
    export.export(tmp_path / "run", tmp_path / "out")
    exported = load_file(tmp_path / "out" / "model.safetensors")
    assert {name: x.tolist() for name, x in exported.items()} == first != second


def test_a_module_that_takes_a_loaded_buffer_gets_it_as_it_was_saved(tmp_path):
    first, second = (torch.nn.Linear(2, 2) for _ in range(2))
    first.register_buffer("scale", torch.tensor([0.5]))
    second.register_buffer("scale", torch.tensor([0]))
    second.register_load_state_dict_pre_hook(lambda m, state, *_: setattr(m, "scale", state["scale"].clone()))
    autopar.save(tmp_path, first)
    autopar.load(tmp_path, second)
    torch.testing.assert_close(second.scale, first.scale)


def resumes_unusual_buffers(path):
    def fresh(size):
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.ao.quantization.PerChannelMinMaxObserver())
        model.register_buffer("edges", (size * torch.eye(4)).to_sparse())
        model.register_buffer("corner", torch.full((1, 4), size)[:, 0])
        return autopar.compile(model, backend="eager")

    (first := fresh(1.0))[1](torch.randn(3, 4))
    autopar.save(path, first)
    autopar.load(path, second := fresh(2.0))
    torch.testing.assert_close(dict(second.named_buffers()), dict(first.named_buffers()))


@pytest.mark.filterwarnings("ignore")
def test_buffers_may_be_sparse_or_strided_and_may_have_grown(two, tmp_path):
    two.run(resumes_unusual_buffers, tmp_path / "run")


def test_a_shape_that_a_module_refuses_changes_nothing(tmp_path):
    def fresh(size):
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Identity())
        model[1].register_buffer("scale", torch.rand(1))
        model[1].register_buffer("table", torch.rand(size))
        model[1].register_load_state_dict_pre_hook(lambda *_: None)
        return autopar.compile(model, backend="eager")

    autopar.save(tmp_path, fresh(2))
    before = copy.deepcopy((model := fresh(3)).state_dict())
    with pytest.raises(autopar.UsageError, match="size mismatch for table"):
        autopar.load(tmp_path, model)
    torch.testing.assert_close(model.state_dict(), before)
