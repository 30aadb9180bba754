"""What a release stored still opens, and means the same."""

import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import autopar
from autopar.checkpoint.export import export
from autopar.ir.hardware import load_hardware
from tests.models import Stack
from tests.samples.models import INPUTS, Attending, Tower, started, started_in_stages, train

SAMPLES, FORMAT_2 = (Path(__file__).parent / "samples" / commit for commit in ("3443ea9", "8ec9363"))


def resumed(samples):
    wanted = train(*started(), steps=4)
    model, optimizer = started(plan=samples / "plan.json")
    assert autopar.load(samples / "checkpoint", model, optimizer) == {"step": 2}
    assert train(model, optimizer) == pytest.approx(wanted, rel=1e-5)
    stored = autopar.Plan.load(samples / "plan.json")
    assert (model.plan.mesh, model.plan.parameters) == (stored.mesh, stored.parameters)
    assert (model.plan == stored) == (samples == FORMAT_2)  # the older has no live tokens in its graph


@pytest.mark.parametrize("samples", [SAMPLES, FORMAT_2], ids=lambda path: path.name)
def test_a_run_resumes_under_its_plan(two, samples):
    two.run(resumed, samples)


def resumed_in_stages(folder):
    model, optimizer, scheduler = started_in_stages(folder)
    train(model, optimizer)
    scheduler.step()
    wanted = train(model, optimizer)
    model, optimizer, scheduler = started_in_stages(folder, plan=FORMAT_2 / "plan-stages.json")
    assert autopar.load(FORMAT_2 / "checkpoint-stages", model, optimizer, scheduler=scheduler) == {"step": 2}
    assert scheduler.last_epoch == 1
    assert train(model, optimizer) == pytest.approx(wanted, rel=1e-5)
    assert model.plan.stages == 2 and model.plan.offload.parameters


def test_an_offloaded_pipeline_resumes_under_its_plan(two, tmp_path):
    two.run(resumed_in_stages, tmp_path)


def test_a_checkpoint_of_stages_exports_what_plain_training_gives(tmp_path):
    plain = Tower()
    train(plain, torch.optim.AdamW(plain.blocks.parameters(), lr=0.01))
    export(FORMAT_2 / "checkpoint-stages", tmp_path / "out")
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), dict(plain.state_dict()))


def test_a_plan_for_offloaded_stages_on_gpus_fits_its_model():
    plan = autopar.plan(Tower(), (2, 2), example_args=INPUTS, plan=FORMAT_2 / "plan-h100.json")
    assert (plan.stages, plan.options.schedule) == (2, "zero-bubble") and plan.offload.activations


@pytest.mark.parametrize(
    "path", sorted(SAMPLES.parent.glob("*/**/plan*.json")), ids=lambda x: f"{x.parent.name}/{x.name}"
)
def test_a_stored_plan_opens_whole(path):
    def has(new, old):
        if isinstance(old, dict):
            assert not old.keys() - new.keys()
            return all(has(new[key], item) for key, item in old.items())
        return len(new) == len(old) and all(map(has, new, old)) if isinstance(old, list) else new == old

    stored, plan = json.loads(path.read_text()), autopar.Plan.load(path)
    features, _ = stored["model"].pop("features", None), stored.pop("format_version")
    assert has(json.loads(plan.to_json()), stored)
    assert plan.model.device == ("cuda" if "h100" in path.name else "cpu")
    assert plan.model.tracer == (2 if features else 1)
    assert autopar.Plan.from_json(plan.to_json()).model.tracer == plan.model.tracer


def test_a_plan_of_an_older_tracer_keeps_its_layouts_on_todays_graph():
    old = autopar.Plan.load(SAMPLES / "plan-h100.json")
    new = autopar.plan(Attending(), 2, example_args=INPUTS, plan=old)
    today = autopar.plan(Attending(), 2, example_args=INPUTS, hardware="h100", precision="bf16", recompute="none")
    assert old.model.fingerprint != new.model.fingerprint == today.model.fingerprint
    assert (new.mesh, new.parameters, new.hardware) == (old.mesh, old.parameters, old.hardware)


def test_a_plan_of_an_older_tracer_is_transferred_with_its_stages_and_offload():
    """The embedding's mask is a node that the stored graph is made to lack."""
    text = (FORMAT_2 / "plan-h100.json").read_text().replace('":mul"', '":multiply"')
    old = autopar.Plan.from_json(text)
    old = replace(old, model=replace(old.model, tracer=1, fingerprint="older"))
    with mock.patch("autopar.compiler.planning.search", side_effect=AssertionError("it solved")):
        new = autopar.plan(Tower(), (2, 2), example_args=INPUTS, plan=old)
    assert ":mul" in {x.name for x in new.regions[0].nodes} - {x.name for x in old.regions[0].nodes}
    assert (new.mesh, new.parameters, new.pipeline.homes) == (old.mesh, old.parameters, old.pipeline.homes)
    assert replace(new.offload, host_memory=0) == replace(old.offload, host_memory=0)


def test_a_plan_of_an_older_tracer_is_refused_for_another_model():
    class Other(Attending):
        pass

    with pytest.raises(autopar.PlanError, match="another model"):
        autopar.plan(Other(), 2, example_args=INPUTS, plan=SAMPLES / "plan-h100.json")
    with pytest.raises(autopar.PlanError, match="blocks.0.dropout:uniform is missing in the plan"):
        autopar.plan(Stack(dropout=0.5), 2, example_args=torch.ones(4, 8), plan=SAMPLES.parent / "plan-v1.json")


def test_a_hardware_profile_keeps_every_field():
    stored = json.loads((SAMPLES / "hardware.json").read_text())
    assert stored.items() <= json.loads(load_hardware(SAMPLES / "hardware.json").to_json()).items()
