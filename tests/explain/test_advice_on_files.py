"""The advice on NaN in a batch is one instruction, which fits the file, the dataset and the entry point."""

import re

import nibabel as nib
import numpy as np
import pytest
import torch
from ignite.engine import Engine
from monai.data import DataLoader, Dataset, MetaTensor
from monai.transforms import Compose, Lambdad, LoadImaged, NormalizeIntensityd

from monai_nanguard import FillNonFinited, NanGuard, StepGuard, guard_training
from monai_nanguard.incidents.job import read_job
from tests.data.damaged import KEYS, damage, dataset, fit_inline, has_learned, make_network, train_step, write_cases

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def on_an_engine(data):
    network = make_network()
    optimizer = torch.optim.Adam(network.parameters(), 0.1)
    trainer = Engine(lambda engine, batch: train_step(network, optimizer, batch))
    guard = NanGuard(network=network, optimizer=optimizer).attach(trainer)
    trainer.run(DataLoader(data, batch_size=2), max_epochs=4)
    torch.save(network.state_dict(), "best.pt")
    return guard


def unedited(data, step=train_step, **options):
    with guard_training(output_dir="run", **options) as guard:
        fit_inline(DataLoader(data, batch_size=2), step=step)
    return guard


def instructions_in(guard):
    words = re.findall(r"(?i)\b(fill|drop|trace_transforms|LoadImaged)\b", guard.incidents[0].advice)
    return {word.lower() for word in words}


def assert_learns(guard):
    assert not guard.incidents and has_learned("best.pt")


def test_a_file_with_a_few_nan_is_filled():
    cases = write_cases(12)
    damage(cases[5]["image"], "nan")
    assert instructions_in(on_an_engine(dataset(cases))) == {"fill", "loadimaged"}
    load = LoadImaged(KEYS, ensure_channel_first=True)
    assert_learns(on_an_engine(Dataset(cases, Compose([load, FillNonFinited("image"), NormalizeIntensityd("image")]))))


def test_an_unedited_script_is_given_its_option():
    cases = write_cases(12)
    damage(cases[5]["image"], "nan")
    guard = unedited(dataset(cases))
    assert instructions_in(guard) == {"fill"} and "guard_training(fill=True)" in guard.incidents[0].advice
    assert_learns(unedited(dataset(cases), fill=True))


def test_a_file_that_is_mostly_nan_is_dropped():
    cases = write_cases(12)
    damage(cases[5]["image"], "all nan")
    assert instructions_in(on_an_engine(dataset(cases))) == {"drop"}
    assert_learns(on_an_engine(dataset(cases[:5] + cases[6:])))


def test_a_sound_file_is_neither_filled_nor_dropped():
    cases = write_cases(12)
    damage(cases[5]["image"], "blank")

    def standardized(epsilon):
        return dataset(cases, Lambdad("image", lambda image: image / (image.std() + epsilon)))

    assert instructions_in(on_an_engine(standardized(0.0))) == {"trace_transforms"}
    assert_learns(on_an_engine(standardized(1e-6)))


def test_a_dataset_without_a_compose_is_not_sent_to_loadimaged():
    class Files(torch.utils.data.Dataset):
        def __init__(self, cases, mend=lambda image: image):
            self.cases, self.mend = cases, mend

        def __len__(self):
            return len(self.cases)

        def __getitem__(self, index):
            image, label = (nib.load(self.cases[index][key]).get_fdata(dtype="f4")[None] for key in KEYS)
            return {"image": self.mend(image), "label": label}

    cases = write_cases(12)
    damage(cases[5]["image"], "nan")
    guard = unedited(Files(cases))
    assert instructions_in(guard) == {"fill"} and "np.nan_to_num(image)" in guard.incidents[0].advice
    assert_learns(unedited(Files(cases, np.nan_to_num)))


def scaled(how, factor):
    def step(network, optimizer, batch):
        own = factor if "case_04" in batch["image"].meta["filename_or_obj"][0] else 1.0
        image = batch["image"].mul_(own) if how == "in place" else batch["image"] * own
        train_step(network, optimizer, {**batch, "image": image})

    return step


@pytest.mark.parametrize("how", ["in place", "into a copy", "without a loader"])
def test_a_nan_that_the_script_made_is_blamed_on_no_file(how, tmp_path):
    data = dataset(write_cases(12))
    batches = list(DataLoader(data, batch_size=2)) if how == "without a loader" else DataLoader(data, batch_size=2)
    with guard_training(output_dir="run") as guard:
        fit_inline(batches, step=scaled(how, float("nan")))
    assert len(guard.incidents) == 4 and not read_job(tmp_path / "run").files
    assert {(incident.cause, incident.samples) for incident in guard.incidents} == {("unknown", ())}
    assert not instructions_in(guard) and re.search("scale factor|constants", guard.incidents[-1].advice)
    assert_learns(unedited(data, scaled(how, 1.0)))


def test_a_script_that_scales_in_place_still_has_its_damaged_file_named():
    cases = write_cases(12)
    file = damage(cases[5]["image"], "nan")
    guard = unedited(dataset(cases), scaled("in place", 1.0))
    assert [(incident.cause, incident.files) for incident in guard.incidents] == [("bad_input", [file])]


def test_a_nan_constant_singles_out_no_sample_of_a_batch_of_one():
    network, guard = make_network(), StepGuard()
    image = MetaTensor(torch.rand(1, 1, 4, 4), meta={"filename_or_obj": ["sound.nii"]})
    guard(lambda batch: network(batch["image"] * float("nan")).mean())({"image": image})
    assert (guard.incidents[0].cause, guard.incidents[0].samples) == ("unknown", ())
