"""The detectors on the signals of real training runs."""

import json

import pytest

from benchmarks.faults.finite.faulty import FAULTY
from benchmarks.faults.finite.healthy import HEALTHY
from monai_nanguard.finite.detectors import Detectors, Signals, Spike
from tests.finite.signals import record

STALLS = {
    "half_dice_overflows": "zero_gradient",
    "dead_units": "dead_layers",
    "only_overflows": "overflows",
    "rate_of_zero": "zero_lr",
}


def nominations(run):
    detectors = Detectors()
    return [(fields["step"], found) for fields in record(run) for found in detectors.observe(Signals(**fields))]


@pytest.mark.parametrize("name", [name for name, fault in FAULTY.items() if fault.cause != "divergence"])
def test_a_fault_is_nominated_by_its_cause_and_its_twin_is_not(name):
    run, twin = FAULTY[name].make(), FAULTY[name].make(faulty=False)
    found = nominations(run)
    assert all(step >= run.fault for step, _ in found)
    step, first = next((step, one) for step, one in found if type(one).__name__.lower() == FAULTY[name].cause)
    if FAULTY[name].cause == "spike":
        assert first.step == run.fault <= step < run.fault + 5
        assert first.sure or run.spoiled
    elif FAULTY[name].cause == "collapse":
        assert first.calm_step < first.since <= step < first.since + 50
    else:
        assert (first.reason, first.since) == (STALLS[name.split("-")[0]], run.fault) and step < 50
    assert nominations(twin) == []
    assert twin.dice() > 0.9


@pytest.mark.parametrize("name", HEALTHY)
def test_the_numbers_of_a_healthy_run_never_show_a_fault(name):
    assert [one for _, one in nominations(HEALTHY[name](steps=300)) if not isinstance(one, Spike) or one.sure] == []


@pytest.mark.parametrize("name", ["mask_of_255-sgd", "hot_voxel-adam", "rate_too_high_for_dice-sgd"])
def test_resuming_at_every_step_from_json_changes_no_nomination(name):
    whole, resumed, count = Detectors(), Detectors(), 0
    for fields in record(FAULTY[name].make()):
        text, resumed = json.dumps(resumed.state_dict(), allow_nan=False), Detectors()
        resumed.load_state_dict(json.loads(text))
        found = whole.observe(Signals(**fields))
        assert resumed.observe(Signals(**fields)) == found
        count += len(found)
    assert count > 0
