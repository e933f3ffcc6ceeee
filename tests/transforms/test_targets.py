"""The transforms and the guard agree on which keys are targets."""

import pytest
import torch

from monai_nanguard import BadVolumeError, CheckVolumed, FillNonFinited, StepGuard
from tests.support import NAN

TARGETS = ["label", "labels", "gt", "lesion_mask", "segLiver", "label2", "boxes", "target_dose"]
OTHERS = ["masked_image", "target_image", "length", "t1"]


@pytest.mark.parametrize("key", TARGETS)
def test_a_target_may_be_blank_and_is_filled_only_with_a_value_that_was_given(key):
    assert not CheckVolumed(key)({key: torch.zeros(1, 4, 4)})[key].any()
    with pytest.raises(ValueError, match=f"target '{key}' with 0.*replacement="):
        FillNonFinited(["image", key])
    assert FillNonFinited(key, replacement=-1)({key: torch.tensor([NAN, 1.0])})[key].tolist() == [-1, 1]


@pytest.mark.parametrize("key", OTHERS)
def test_any_other_key_is_an_image(key):
    with pytest.raises(BadVolumeError, match="blank"):
        CheckVolumed(key)({key: torch.zeros(1, 4, 4)})
    assert FillNonFinited(key)({key: torch.tensor([NAN, 1.0])})[key].tolist() == [0, 1]


def test_label_keys_takes_the_place_of_the_rule():
    sample = {"dose": torch.zeros(1, 4, 4), "gt": torch.zeros(1, 4, 4)}
    checked = CheckVolumed(["dose", "gt"], action="flag", label_keys="dose")(sample)
    assert (checked["dose_issues"], checked["gt_issues"]) == ("", "blank")


@pytest.mark.parametrize("key", TARGETS + OTHERS)
def test_the_guard_finds_an_empty_target_under_the_same_keys(key):
    guard = StepGuard()
    guard(lambda batch: NAN)({"image": torch.rand(1, 1, 4, 4), key: torch.zeros(1, 1, 4, 4)})
    assert guard.incidents[0].evidence["empty_target"] == (key in TARGETS)
