"""What a release stored still opens, and means the same."""

import json
from pathlib import Path

import pytest

import autopar
from autopar.ir.hardware import load_hardware
from tests.samples.models import INPUTS, Attending, started, train

SAMPLES = Path(__file__).parent / "samples/3443ea9"


def resumed():
    wanted = train(*started(), steps=4)
    model, optimizer = started(plan=SAMPLES / "plan.json")
    assert autopar.load(SAMPLES / "checkpoint", model, optimizer) == {"step": 2}
    assert train(model, optimizer) == pytest.approx(wanted, rel=1e-5)
    assert model.plan == autopar.Plan.load(SAMPLES / "plan.json")


def test_a_run_resumes_under_its_plan(two):
    two.run(resumed)


def test_a_plan_for_gpus_fits_its_model_although_new_plans_have_another_graph():
    old = autopar.plan(Attending(), 2, example_args=INPUTS, plan=SAMPLES / "plan-h100.json")
    new = autopar.plan(Attending(), 2, example_args=INPUTS, hardware="h100", precision="bf16")
    assert old.model.features == () and old.model.fingerprint != new.model.fingerprint


def test_a_hardware_profile_keeps_every_field():
    stored = json.loads((SAMPLES / "hardware.json").read_text())
    assert stored.items() <= json.loads(load_hardware(SAMPLES / "hardware.json").to_json()).items()
