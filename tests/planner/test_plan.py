"""Plans as files."""

import json
import os
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from unittest import mock

import pytest
import torch

import autopar
from autopar.ir.hardware import PROFILE_VERSION, load_hardware
from autopar.ir.mesh import parse_mesh
from autopar.ir.units import parse_bytes
from autopar.planner.plan import FORMAT_VERSION
from autopar.report.page import page
from tests.models import Lambda, Stack
from tests.parity import SLOW_CHIPS, assert_same_step, pair

SAMPLES = Path(__file__).parents[1] / "samples"
X = torch.ones(4, 8)


def make(model=None, mesh=2):
    options = {"hardware": SLOW_CHIPS, "strategy": "fsdp", "recompute": "selective"}
    return autopar.plan(model or Stack(), mesh, example_args=X, **options)


@pytest.fixture(scope="module")
def plan():
    return make()


def test_a_plan_round_trips_and_repeats_to_the_byte(plan, tmp_path):
    plan.save(tmp_path / "a.json")
    make().save(tmp_path / "b.json")
    assert (tmp_path / "a.json").read_bytes() == (tmp_path / "b.json").read_bytes()
    loaded = autopar.Plan.load(tmp_path / "a.json")
    assert (loaded, str(loaded)) == (plan, str(plan))
    data = json.loads((tmp_path / "a.json").read_text())
    assert (data["format_version"], data["mesh"]["shape"]) == (FORMAT_VERSION, [2])
    assert (data["predicted"]["step_time"], data["predicted"]["peak_memory"]) == (plan.step_time, plan.peak_memory)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_other_encodings_and_key_orders_load_the_same(plan, tmp_path, encoding):
    text = json.dumps(json.loads(plan.to_json()), sort_keys=True, indent=2).replace("\n", "\r\n")
    (tmp_path / "plan.json").write_bytes(text.encode(encoding))
    assert autopar.Plan.load(tmp_path / "plan.json").to_json() == plan.to_json()


def test_a_failed_save_leaves_the_old_file(plan, tmp_path):
    (tmp_path / "plan.json").write_text("old")
    with mock.patch("os.fsync", side_effect=OSError(28, "disk full")), pytest.raises(OSError, match="plan.json"):
        plan.save(tmp_path / "plan.json")
    assert (os.listdir(tmp_path), (tmp_path / "plan.json").read_text()) == (["plan.json"], "old")


def trains_without_solving(path):
    with mock.patch("autopar.solver.linear.optimize", side_effect=AssertionError("it solved")):
        compiled, plain = pair(Stack(), plan=path)
        assert_same_step(compiled, plain, torch.randn(4, 8))
    assert compiled.plan == autopar.Plan.load(path)
    layouts = [p.placements for p in compiled.parameters()]
    assert_same_step(compiled, plain, torch.randn(3, 8))  # another shape is solved for, in the same layouts
    assert [p.placements for p in compiled.parameters()] == layouts


def test_a_saved_plan_trains_without_solving(two, plan, tmp_path):
    plan.save(tmp_path / "plan.json")
    two.run(trains_without_solving, tmp_path / "plan.json")


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_plan_of_each_format_still_trains(two, version):
    two.run(trains_without_solving, SAMPLES / f"plan-v{version}.json")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 3', '"format_version": 99', "format 99"),
        ('"format_version": 3', '"version": 3', "no format_version"),
        ('"device": "cpu", "tracer"', '"device": "tpu", "tracer"', "model.device"),
        ('"regions"', '"rogions"', "regions is missing"),
        ('"shape": [2]', '"shape": [0]', "mesh"),
        ('"like": 0', '"like": "x"', r"regions\[0\].like"),
        ('"layout": "S0"', '"layout": "Q"', "not a layout"),
        ('"layout": "S0"', '"layout": "S7"', "no valid strategy"),
        ('"splits": ["m"]', '"splits": ["k/5"]', "no valid strategy"),
        ("}\n", "", "damaged"),
    ],
)
def test_a_damaged_plan_is_refused(plan, tmp_path, old, new, message):
    assert old in plan.to_json()
    (tmp_path / "plan.json").write_text(plan.to_json().replace(old, new))
    with pytest.raises(autopar.PlanError, match=message):
        autopar.plan(Stack(), 2, example_args=X, plan=tmp_path / "plan.json")


def test_a_plan_for_something_else_names_the_difference(plan):
    with pytest.raises(autopar.PlanError, match="mesh 2, not 2x2"):
        autopar.plan(Stack(), (2, 2), example_args=X, plan=plan)
    with pytest.raises(autopar.PlanError, match=r"blocks.0.up.weight is float32\[16, 8\] in the plan"):
        autopar.plan(Stack(hidden=32), 2, example_args=X, plan=plan)
    with pytest.raises(autopar.PlanError, match="blocks.0.dropout:uniform is missing in the plan"):
        autopar.compile(Stack(dropout=0.5), plan=make(mesh=1))(X)


def test_names_cannot_steer_the_terminal():
    model = Lambda(lambda m, x: next(m.children())(x))
    model.add_module("\x1b[2J", torch.nn.Linear(8, 8))
    assert "\\x1b[2J" in str(make(model))


def test_the_page_keeps_names_as_text():
    model = Lambda(lambda m, x: next(m.children())(x))
    model.add_module('</summary><script>alert("x")</script>', torch.nn.Linear(8, 8))
    tags, text = [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        text.append,
    )
    parser.feed(page(plan := make(model)))
    assert '</summary><script>alert("x")</script>' in text
    assert not [tag for tag, attributes in tags if tag in ("script", "link") or {"src", "href"} & attributes.keys()]
    assert sum(tag == "rect" for tag, _ in tags) == 2 * len(plan.regions) + 1


def test_a_hardware_profile_of_each_format_loads(tmp_path):
    for version in range(1, PROFILE_VERSION + 1):
        text = (SAMPLES / f"hardware-v{version}.json").read_text()
        (tmp_path / "saved.json").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
        hardware = load_hardware(tmp_path / "saved.json")
        assert hardware.measured("all-reduce", (2,), 0).bandwidth == json.loads(text)["links"][1]["bandwidth"]
        assert autopar.Hardware.from_json(hardware.to_json()) == hardware


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2', "format 2"),
        ('"flops"', '"flop"', "'flop' is unknown"),
        ('"overlap": 0.2', '"overlap": NaN', "overlap cannot be nan"),
        ('"size": 2', '"size": "2"', r"links\[0\].size"),
        ("\n}", "", "does not describe hardware"),
    ],
)
def test_a_damaged_profile_is_refused(tmp_path, old, new, message):
    (tmp_path / "hardware.json").write_text((SAMPLES / "hardware-v1.json").read_text().replace(old, new))
    with pytest.raises(autopar.UsageError, match=message):
        load_hardware(tmp_path / "hardware.json")


def test_hardware_may_give_bytes_as_a_float():
    plan = autopar.plan(Stack(), 1, example_args=X, hardware=replace(SLOW_CHIPS, memory=80e9))
    assert autopar.Plan.from_json(plan.to_json()) == plan


def test_sizes_and_meshes_as_people_type_them():
    assert {parse_bytes(text) for text in ("70GiB", "70 gib", 70 * 2**30)} == {70 * 2**30}
    assert parse_bytes("1.5 GB") == 1_500_000_000
    assert {parse_mesh(text) for text in ("8x4", "8X4", "8, 4", [8, 4])} == {(8, 4)}
