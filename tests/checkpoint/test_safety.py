"""Checkpoints survive damage, other jobs and training that goes on, and store nothing twice."""

import contextlib
import dataclasses
import fcntl
import io
import json
import os
import pickle
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import autopar
from autopar.checkpoint import folder, manifest, writing
from autopar.checkpoint.run import _snapshot
from autopar.cli.main import main
from autopar.codegen.transport import Place
from autopar.distributed.world import World
from tests.models import Stack, llama
from tests.parity import pair, whole
from tests.ranks import Ranks


def weights(model):
    return {name: whole(x).tolist() for name, x in model.state_dict().items()}


def test_any_flipped_bit_is_refused_and_changes_nothing(tmp_path):
    saved, model, rng = Stack(), Stack(), random.Random(0)
    saved.blocks[0].requires_grad_(False)
    autopar.save(tmp_path, saved, step=1)
    files, before = (
        [path for path in tmp_path.glob("version-1/**/*") if path.is_file() and path.stat().st_size],
        weights(model),
    )
    for path in files * 6:
        data = path.read_bytes()
        at = rng.choice([i for i, byte in enumerate(data) if path.suffix != ".json" or byte > 32])
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :])
        with pytest.raises(autopar.UsageError, match="damaged"):
            autopar.load(tmp_path, model)
        path.write_bytes(data)
    assert weights(model) == before and len(files) == 7
    autopar.load(tmp_path, model)
    assert weights(model) == weights(saved)


def test_an_extra_that_refuses_its_state_leaves_everything_as_it_was(tmp_path):
    autopar.save(tmp_path, Stack(), first=nn.Linear(2, 2), second=nn.Linear(2, 2))
    parts = [Stack(), nn.Linear(2, 2), nn.Linear(3, 3)]
    before = list(map(weights, parts))
    with pytest.raises(RuntimeError, match="size mismatch"):
        autopar.load(tmp_path, parts[0], first=parts[1], second=parts[2])
    assert list(map(weights, parts)) == before


def test_two_jobs_may_save_to_one_folder(tmp_path):
    first, second, model = Stack(), Stack(), Stack()
    is_writing, may_finish, commit = threading.Event(), threading.Event(), folder.commit

    def slowly(draft):
        if not is_writing.is_set():
            is_writing.set()
            assert may_finish.wait(60)
        commit(draft)

    with mock.patch.object(folder, "commit", slowly), ThreadPoolExecutor(1) as pool:
        slow = pool.submit(autopar.save, tmp_path, first)
        assert is_writing.wait(60)
        for _ in range(2):
            autopar.save(tmp_path, second)
        may_finish.set()
        slow.result()
    autopar.load(tmp_path, model)
    assert weights(model) == weights(first) and len(list(tmp_path.glob("version-*"))) == 1


def stores_once(path):
    def build():
        model = llama(num_hidden_layers=1, tie_word_embeddings=True)
        model.model.layers.requires_grad_(False)
        return pair(
            model, strategy="fsdp", example_kwargs=dict.fromkeys(("input_ids", "labels"), torch.ones(2, 4).long())
        )[0]

    def inode(name):
        return next((path / name).glob("version-*/frozen/__0_0.distcp")).stat().st_ino

    model, other = build(), build()
    for name in ("a", "b"):
        autopar.save(path / name, model)
    assert inode("a") == inode("b")
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight.data.mul_(2)
    autopar.save(path / "b", model)
    assert inode("a") != inode("b")
    autopar.load(path / "b", other)
    assert weights(other) == weights(model)
    ties = json.loads(next((path / "b").glob("*/manifest.json")).read_text())["ties"]
    assert ties == {"lm_head.weight": "model.embed_tokens.weight"}
    return weights(model)


def test_tied_and_frozen_weights_are_stored_once(two, tmp_path):
    wanted = two.run(stores_once, tmp_path)[0]
    assert main(["export", str(tmp_path / "b"), str(tmp_path / "exported")]) == 0
    assert weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exported")) == wanted


def goes_on(path):
    (model, _), x = pair(Stack(), strategy="fsdp"), torch.randn(4, 8)
    optimizer, may_write, write = torch.optim.AdamW(model.parameters()), threading.Event(), writing._write_tensors

    def step():
        model(x).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return weights(model)

    before = step()
    with mock.patch.object(writing, "_write_tensors", lambda *args: may_write.wait(60) and write(*args)):
        saving = autopar.save_in_background(path, model, optimizer, step=1)
        after = step()
        assert not saving.done()
        may_write.set()
        assert autopar.load(path, model, optimizer) == {"step": 1}
    assert weights(model) == before and step() == after


def test_a_save_in_the_background_holds_the_state_of_its_call(two, tmp_path):
    two.run(goes_on, tmp_path)


def test_a_failed_save_in_the_background_is_raised_by_the_next(tmp_path):
    (tmp_path / "file").touch()
    autopar.save_in_background(tmp_path / "file/run", model := Stack())
    with pytest.raises(autopar.UsageError, match="cannot save"):
        autopar.save(tmp_path / "run", model)


ENDING = """
import atexit, contextlib, torch, autopar
notes = open("notes", "w")
atexit.register(notes.write, "kept")
with contextlib.suppress(autopar.UsageError):
    autopar.save_in_background("file/run", torch.nn.Linear(2, 2)).result()
autopar.save_in_background("file/run", torch.nn.Linear(2, 2))
"""


def test_a_failed_last_save_fails_the_program_after_its_own_cleanup(tmp_path):
    (tmp_path / "file").touch()
    run = subprocess.run([sys.executable, "-c", ENDING], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert run.returncode == 1 and run.stderr.count("the last checkpoint was not saved") == 1, run.stderr
    assert (tmp_path / "notes").read_text() == "kept"


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@dataclasses.dataclass
class Progress:
    tokens: int


class WithExtraState(nn.Linear):
    def __init__(self, extra):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@pytest.mark.parametrize("place", [".metadata", "frozen/.metadata", "rest.pt", "extra state"])
def test_no_pickle_of_a_checkpoint_runs_code(tmp_path, place):
    run, code = tmp_path / "run", MakesAFolder(tmp_path / "ran")
    saved = WithExtraState(1)
    saved.bias.requires_grad_(False)
    autopar.save(run, saved)
    version = run / "version-1"
    if place == "rest.pt":
        torch.save(code, version / place)
    elif place == "extra state":
        torch.save(code, file := io.BytesIO())
        torch.save(
            torch.load(version / "rest.pt") | {"modules": {"_extra_state": file.getvalue()}}, version / "rest.pt"
        )
    else:
        (version / place).write_bytes(pickle.dumps(code))
    listed = manifest.Manifest.read(version, 2)
    files = {name: manifest._checksum(version / name) for name in listed.files}
    dataclasses.replace(listed, files=files).write(version)
    with pytest.raises(autopar.UsageError, match="damaged"):
        autopar.load(run, WithExtraState(0))
    assert (main(["export", str(run), str(tmp_path / "out")]) == 0) == (place == "extra state")  # it is not exported
    assert not (tmp_path / "ran").exists()


def test_extra_state_may_hold_the_classes_that_the_models_own_has(tmp_path):
    autopar.save(tmp_path, WithExtraState({"progress": Progress(7), "names": ("a", "b")}))
    autopar.load(tmp_path, model := WithExtraState({"progress": Progress(0), "names": ()}))
    assert model.extra == {"progress": Progress(7), "names": ("a", "b")}


@pytest.mark.parametrize(
    ("saved", "fresh"),
    [
        ({"n": 3, "best": 0.5, 1: 7}, {"n": 0}),
        ({"w": torch.ones(3), "a": [{"b": np.arange(2)}, np.float64(2)]}, None),
        (None, {"n": 0}),
        ({}, torch.zeros(2)),
    ],
)
def test_extra_state_comes_back_whatever_the_model_has_now(tmp_path, saved, fresh):
    autopar.save(tmp_path, WithExtraState(saved))
    autopar.load(tmp_path, model := WithExtraState(fresh))
    assert repr(model.extra) == repr(saved)


def test_extra_state_that_torch_has_flattened_comes_back_too(tmp_path):
    """As releases up to 8ec9363 stored it."""
    saved = WithExtraState({"n": 3, "w": torch.ones(3), "a": [{"b": 1}, {"b": 2}]})
    snapshot = _snapshot(saved, None, {}, world := World(torch.device("cpu"), Place.first((1,))))
    rest = torch.load(io.BytesIO(snapshot.files["rest.pt"]))
    del rest["modules"]
    torch.save(rest, file := io.BytesIO())
    old = {"tensors": {"model": saved.state_dict()}, "files": snapshot.files | {"rest.pt": file.getvalue()}}
    writing.write(dataclasses.replace(snapshot, **old), tmp_path, None, world)
    autopar.load(tmp_path, model := WithExtraState({}))
    assert repr(model.extra) == repr(saved.extra)


def test_extra_state_that_could_not_be_loaded_is_refused_when_it_is_saved(tmp_path):
    with pytest.raises(autopar.UsageError, match="_extra_state.*mkdir"):
        autopar.save(tmp_path, WithExtraState(MakesAFolder(tmp_path / "ran")))
    assert not (tmp_path / "ran").exists()


def test_a_process_that_is_forked_during_a_save_keeps_no_lock(tmp_path):
    with folder._locked(tmp_path, fcntl.LOCK_EX):
        inherited = [int(x) for x in os.listdir("/dev/fd") if os.path.realpath(f"/dev/fd/{x}").endswith(".autopar")]
        worker = subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=inherited)
    with worker, folder._locked(tmp_path, fcntl.LOCK_EX | fcntl.LOCK_NB) as is_free:
        assert inherited and is_free


def test_a_failed_save_gives_its_room_back(tmp_path):
    autopar.save(tmp_path, model := Stack())
    full = OSError("No space left on device")
    with mock.patch.object(writing, "_write_files", side_effect=full), pytest.raises(autopar.UsageError, match="space"):
        autopar.save(tmp_path, model)
    assert [path.name for path in tmp_path.glob("version-*")] == ["version-1"]
    autopar.load(tmp_path, model)


def saves_and_leaves(folder):
    model, write = pair(Stack())[0], writing._write_tensors
    with mock.patch.object(writing, "_write_tensors", lambda *args: (time.sleep(0.5), write(*args))):
        save = autopar.save_in_background(folder, model)
        torch.distributed.destroy_process_group()
        save.result()


def test_destroying_the_process_group_waits_for_a_save(tmp_path):
    with contextlib.closing(Ranks(2)) as ranks:
        ranks.run(saves_and_leaves, tmp_path)
    autopar.load(tmp_path, Stack())


def saves_while_one_is_stuck(folder):
    model, stuck = pair(Stack(), timeout=2)[0], threading.Event()
    if torch.distributed.get_rank():
        with mock.patch.object(writing, "_write_tensors", lambda *_: stuck.wait()):
            autopar.save_in_background(folder, model)
            return stuck.wait(1)
    save = autopar.save_in_background(folder, model)
    with pytest.raises(autopar.AutoparError, match="did not come"):
        model(torch.randn(2, 8))
    return bool(save.exception(60))


def test_a_save_does_not_outlast_a_run_that_has_given_up(tmp_path):
    with contextlib.closing(Ranks(2)) as ranks:
        assert ranks.run(saves_while_one_is_stuck, tmp_path)[0]


def test_the_export_takes_the_sources_tokenizer_and_generation_config(tmp_path):
    source = llama(num_hidden_layers=1)
    source.generation_config.update(do_sample=True, temperature=0.5)
    source.save_pretrained(tmp_path / "source")
    (tmp_path / "source/tokenizer.json").write_text("{}")
    with torch.device("meta"):
        model = llama(num_hidden_layers=1)
    autopar.save(tmp_path / "run", autopar.compile(model, weights=tmp_path / "source"))
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "exported")]) == 0
    assert (tmp_path / "exported/tokenizer.json").read_text() == "{}"
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "exported").temperature == 0.5
