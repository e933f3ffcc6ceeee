import nibabel
import numpy as np
import pytest
import torch
from monai.data import MetaTensor, list_data_collate
from monai.transforms import Compose, ConcatItemsd, Lambda, Lambdad, LoadImaged, NormalizeIntensityd, SelectItemsd

from monai_nanguard import StepGuard, trace_transforms
from monai_nanguard.batches.traits import measure
from tests.support import NAN


def cases(**extra):
    """The second has a blank image, the third an empty label."""
    images, labels = torch.rand(3, 1, 4, 4), torch.ones(3, 1, 4, 4)
    images[1], labels[2] = -1000, 0
    return [
        {"image": MetaTensor(image, meta={"filename_or_obj": name}), "label": label, **extra}
        for image, label, name in zip(images, labels, "abc", strict=True)
    ]


def stacked(key):
    return torch.stack([torch.as_tensor(case[key]) for case in cases()]).as_subclass(torch.Tensor)


def boxes():
    return [torch.rand(2, 4), torch.rand(1, 4), torch.rand(0, 4)]


LAYOUTS = {
    "collated": lambda: list_data_collate(cases(image_filled=0, foreground_start_coord=np.zeros(2))),
    "uncollated": cases,
    "uncollated crops": lambda: [cases()[:2], cases()[2:]],
    "meta dictionary": lambda: {
        "label": stacked("label"),
        "image": stacked("image"),
        "image_meta_dict": {"filename_or_obj": list("abc"), "scl_slope": torch.full((3,), NAN)},
    },
    "other keys": lambda: {"t1": stacked("image"), "seg": stacked("label").bool(), "case_id": list("abc")},
    "one-hot": lambda: {
        "image": stacked("image"),
        "label": torch.cat([1 - stacked("label"), stacked("label")], 1),
        "path": list("abc"),
    },
    "tuple": lambda: (stacked("image"), stacked("label").long(), ("a", "b", "c")),
    "numpy": lambda: [stacked("image").numpy().astype(">f4"), stacked("label").numpy().astype("uint16"), list("abc")],
    "boxes in a list": lambda: {"image": stacked("image"), "box": boxes(), "name": list("abc")},
    "images and targets": lambda: ([case["image"] for case in cases()], [{"boxes": box} for box in boxes()]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_samples(layout):
    traits = measure(LAYOUTS[layout]())
    assert (traits.batch.size, traits.blank, traits.empty, traits.non_finite) == (3, (1,), (2,), ())
    assert traits.batch.names() == ["a", "b", "c"]


def test_class_zero_is_no_empty_target_and_one_number_is_no_blank_input():
    traits = measure((torch.ones(3, 1), torch.zeros(3, dtype=torch.long)))
    assert not traits.names()


@pytest.mark.parametrize(
    "batch", [None, 3, "text", {}, [], (), torch.tensor(1.0), torch.empty(0, 2), object(), [[], {}]]
)
def test_a_batch_without_samples_can_still_be_bad(batch):
    guard = StepGuard()
    guard(lambda batch: NAN)(batch)
    assert guard.incidents[0].cause == "unknown"


def test_of_a_cases_several_files_the_bad_one_is_named(tmp_path):
    paths = [str(tmp_path / f"{name}.nii") for name in ("t1", "t2", "flair")]
    for path, value in zip(paths, (1.0, NAN, 1.0), strict=True):
        nibabel.save(nibabel.Nifti1Image(np.array([[[0.0, value], [2.0, 3.0]]] * 2), np.eye(4)), path)
    traced, guard = trace_transforms(Compose([LoadImaged("image")]), action="flag"), StepGuard()
    guard(lambda batch: batch["image"].sum())(list_data_collate([traced({"image": paths})]))
    assert guard.incidents[0].samples[0].name == paths[1]


@pytest.mark.parametrize(
    "image",
    [
        np.flip(np.ones((2, 1, 3)), 1),
        np.ones((2, 3), np.ulonglong),
        np.broadcast_to(np.float32(1), (2, 3)),
        torch.ones(2, 3).to(torch.float8_e5m2),
        torch.ones(2, 3, dtype=torch.uint16),
        torch.ones(2, 3, dtype=torch.complex64),
        torch.ones(2, 0, 3),
        torch.ones(2, 3, device="meta"),
        [0.5] * 20_000,
    ],
    ids=lambda image: str(getattr(image, "dtype", "floats")),
)
def test_odd_inputs_break_neither_a_good_step_nor_an_explanation(image, tmp_path):
    guard = StepGuard(output_dir=tmp_path, save_batch=True)
    step = guard(lambda batch: batch["weight"].log().sum())
    for weight in (1.0, 0.0):
        step({"image": image, "image2": torch.zeros(2, 3), "weight": torch.tensor([1.0, weight])})
    assert [(incident.iteration, incident.cause) for incident in guard.incidents] == [(2, "unstable_op")]


def test_a_step_that_spoils_its_own_batch_is_suspected():
    guard = StepGuard()
    guard(lambda image: image.div_(image.std()).sum())(torch.zeros(2, 3))
    assert "changes its batch in place" in str(guard.incidents[0])


def test_an_incident_quotes_the_trace_of_the_guilty_sample():
    pipeline = Compose([Lambdad("image", lambda image: image.log()), NormalizeIntensityd("image")])
    traced = trace_transforms(pipeline, action="flag")
    guard = StepGuard()
    guard(lambda batch: batch["image"].sum())(list_data_collate([traced(case) for case in cases()]))

    (incident,) = guard.incidents
    assert [(sample.index, sample.name) for sample in incident.samples] == [(1, "b")]
    (story,) = incident.evidence["traces"]
    assert "Lambdad" in story and "Lambdad" in str(incident)


def test_the_trace_of_an_array_pipeline_is_quoted_too():
    traced, guard = trace_transforms(Compose([Lambda(torch.log)]), action="flag"), StepGuard()
    guard(lambda image: image.sum())(list_data_collate([traced(case["image"]) for case in cases()]))
    (story,) = guard.incidents[0].evidence["traces"]
    assert story.startswith("b: ") and "Lambda (position 0) made 16 NaN" in story


def test_after_a_concatenation_the_bad_part_is_named():
    first, second, _ = (case["image"] for case in cases())
    pipeline = Compose([ConcatItemsd(["t1", "t2"], "image"), SelectItemsd("image")])
    sample = trace_transforms(pipeline, action="flag")({"t1": first, "t2": second.log()})
    guard = StepGuard()
    guard(lambda batch: batch["image"].sum())(list_data_collate([sample]))
    assert guard.incidents[0].samples[0].name == "b"
