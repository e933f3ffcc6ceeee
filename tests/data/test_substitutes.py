"""Which sample takes a damaged one's place, with every kind of loader, and what a healthy run is spared."""

import logging
import random
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.data import (
    CacheDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    PersistentDataset,
    SmartCacheDataset,
    ThreadDataLoader,
)
from monai.transforms import (
    Compose,
    LoadImaged,
    NormalizeIntensityd,
    RandGaussianNoised,
    RandSpatialCropd,
    RandSpatialCropSamplesd,
    ThresholdIntensityd,
)
from torch.utils.data import SubsetRandomSampler

from monai_nanguard import FillNonFinited, GuardedDataset, NanGuardError, TrainingStopped, guard_training
from tests.data.damaged import (
    KEYS,
    cross_entropy,
    damage,
    dataset,
    fit_inline,
    has_learned,
    make_network,
    names,
    pipeline,
    recorded,
    save,
    shuffled,
    write_cases,
)
from tests.support import assert_identical

pytestmark = [pytest.mark.usefixtures("own_folder"), pytest.mark.filterwarnings("ignore")]

LOADERS = {
    "in order": {"shuffle": False},
    "torch's own": {"kind": torch.utils.data.DataLoader},
    "fork": {"num_workers": 2},
    "persistent spawn": {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"},
    "a thread": {"kind": ThreadDataLoader},
    "thread workers": {"kind": ThreadDataLoader, "num_workers": 1, "use_thread_workers": True},
}


def make_loader(data, kind=DataLoader, **options):
    return kind(data, **{"batch_size": 3, "shuffle": True, **options})


def guarded(*args, options=None, **kwargs):
    with guard_training(output_dir="run", **options or {}) as guard:
        return fit_inline(*args, **kwargs), guard


@pytest.mark.parametrize("loader", LOADERS)
def test_batches_keep_their_number_and_size_and_nan_costs_one_step(loader):
    cases = write_cases(12)
    truncated, with_nan = damage(cases[0]["image"], "truncated"), damage(cases[11]["image"], "nan")
    seen, guard = guarded(make_loader(dataset(cases), **LOADERS[loader]), epochs=6)
    assert list(map(len, seen)) == [3] * 24 and has_learned("best.pt")
    (incident,) = guard.incidents
    assert [(sample.name, sample.dataset_index) for sample in incident.samples] == [(with_nan, 11)]
    found = recorded()
    assert found.pop((truncated, "training", "unreadable", "replaced")) == 6
    assert found.pop((with_nan, "training", "nan", "replaced")) >= 5 and not found


@pytest.mark.parametrize("loader", ["in order", "torch's own", "fork"])
def test_a_healthy_run_has_the_same_samples_and_random_numbers(loader):
    cases = write_cases(8)
    voxels = nib.load(cases[0]["image"]).get_fdata() * (np.arange(8) > 5)  # Most of its crops are blank.
    save(cases[0]["image"], voxels)

    def fit():
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        data = dataset(cases, RandSpatialCropd(KEYS, 3), RandGaussianNoised("label", prob=0.5))
        data.transform.set_random_state(0)
        seen = fit_inline(make_loader(data, **LOADERS[loader]), DataLoader(data))
        return seen, torch.load("best.pt"), torch.rand(1), np.random.rand(), random.random()

    plain = fit()
    with guard_training():
        assert_identical(fit(), plain)


def test_a_substitute_uses_none_of_the_programs_random_numbers():
    class Noisy(Dataset):
        def __getitem__(self, index):
            torch.rand(1), np.random.rand(), random.random()
            return super().__getitem__(index)

    def fit():
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        seen, _ = guarded(make_loader(dataset(cases, kind=Noisy), num_workers=1), epochs=2)
        return seen, (torch.rand(1).item(), np.random.rand(), random.random())

    cases = write_cases(9)
    clean, clean_draws = fit()
    file = damage(cases[4]["image"], "truncated")
    seen, draws = fit()
    assert draws == clean_draws
    assert {old for pair in zip(clean, seen, strict=True) for old, new in zip(*pair, strict=True) if old != new} == {
        file
    }


def test_a_substitute_is_never_a_case_that_the_sampler_holds_out():
    cases = write_cases(40)
    for index in (0, 1):
        damage(cases[index]["image"], "missing")
    seen, _ = guarded(DataLoader(dataset(cases), sampler=SubsetRandomSampler(range(6))), epochs=2)
    assert len(seen) == 12 and {name for batch in seen for name in batch} == {case["image"] for case in cases[2:6]}


def test_a_validation_gets_the_same_substitute_in_each_pass_with_its_own_label():
    cases, passes = write_cases(8, "val"), []
    file = damage(cases[2]["image"], "nan")

    class Listening(DataLoader):
        def __iter__(self):
            passes.append([])
            for batch in super().__iter__():
                assert batch["label"].meta["filename_or_obj"] == [f"mask_{name}" for name in names(batch)]
                passes[-1] += names(batch)
                yield batch

    guarded(shuffled(dataset(write_cases(4))), Listening(dataset(cases), batch_size=2), epochs=3)
    assert passes == passes[:1] * 3 and len(passes[0]) == 8 and file not in passes[0]
    assert recorded() == {(file, "validation", "nan", "replaced"): 3}


def test_a_repaired_file_is_used_in_the_next_epoch():
    cases = write_cases(6)
    sound, loader = Path(cases[2]["image"]).read_bytes(), shuffled(dataset(cases))
    file = damage(cases[2]["image"], "missing")
    with guard_training():
        assert file not in sum(fit_inline(loader, epochs=1), [])
        Path(file).write_bytes(sound)
        assert file in sum(fit_inline(loader, epochs=1), [])


def test_nan_that_the_program_handles_is_no_damage():
    def where_labelled(network, optimizer, batch):
        known = batch["label"].isfinite()
        optimizer.zero_grad()
        cross_entropy(network(batch["image"])[known], batch["label"][known]).backward()
        optimizer.step()

    cases, validation = write_cases(8), write_cases(4, "val")
    for case in (cases[3], validation[1]):
        damage(case["label"], "nan")
    damage(cases[5]["image"], "nan")
    guarded(shuffled(dataset(cases), batch_size=1), DataLoader(dataset(validation)), step=where_labelled)
    assert {name for name, *_ in recorded()} == {cases[5]["image"]}


@pytest.mark.parametrize("share", [1.0, 0.8])
def test_a_bug_that_breaks_most_samples_gives_its_own_error_within_a_few(share):
    loaded = []

    class Buggy(torch.utils.data.Dataset):
        def __len__(self):
            return 10_000

        def __getitem__(self, index):
            loaded.append(index)
            return (
                {"image": torch.rand(1, 4, 4), "label": torch.ones(1, 4, 4)}
                if index % 10 >= 10 * share
                else {}["imgae"]
            )

    with pytest.raises(KeyError, match="imgae"):
        guarded(shuffled(Buggy(), batch_size=4))
    assert len(loaded) < (12 if share == 1 else 40)


def test_damaged_cases_in_a_row_are_not_taken_for_most():
    cases = write_cases(40)
    for case in cases[:8]:
        damage(case["image"], "missing")
    guarded(DataLoader(dataset(cases), batch_size=2), epochs=1)
    assert has_learned("best.pt") and len(recorded()) == 8


@pytest.mark.parametrize("error", [MemoryError(), OSError(28, "No space left on device")])
def test_a_lack_of_memory_or_disk_is_no_fault_of_the_sample(error):
    def fail(sample):
        if "case_03" in sample["image"].meta["filename_or_obj"]:
            raise error
        return sample

    with pytest.raises(RuntimeError, match="applying transform"):
        guarded(shuffled(dataset(write_cases(8), fail)))


def test_an_error_that_only_workers_have_is_not_hidden_by_loading_here():
    def fail_in_worker(sample):
        assert torch.utils.data.get_worker_info() is None
        return sample

    with pytest.raises(RuntimeError, match="worker process"):
        guarded(shuffled(dataset(write_cases(12), fail_in_worker), num_workers=1))


@pytest.mark.parametrize("options", [{"bad_cases": "void"}, {"policy": "stop"}])
def test_void_and_stop_give_no_substitute_and_name_the_file(options):
    cases = write_cases(6)
    file = damage(cases[2]["image"], "truncated")
    with pytest.raises(RuntimeError, match="LoadImaged") as caught:
        guarded(shuffled(dataset(cases), num_workers=1), options=options)
    assert file in caught.value.__notes__[0] and recorded() == {(file, "training", "unreadable", "none"): 1}


def test_a_loader_without_indices_is_mentioned_once(caplog):
    cases = write_cases(6)
    damage(cases[2]["image"], "nan")
    with caplog.at_level(logging.INFO):
        _, guard = guarded(DataLoader(IterableDataset(cases, pipeline())), epochs=3)
    assert guard.incident_count == 3 and caplog.text.count("gets no substitute") == 1


def test_where_most_files_hold_nan_the_advice_is_an_option_that_makes_them_train():
    cases = write_cases(12)
    for case in cases:
        damage(case["image"], "nan")
    with pytest.raises(TrainingStopped, match=r"Most samples hold NaN.*guard_training\(fill=True\)"):
        guarded(shuffled(dataset(cases)))
    for options in ({"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}, {}):
        _, guard = guarded(shuffled(dataset(cases), **options), options={"fill": True})
        assert has_learned("best.pt") and not guard.incidents
    assert recorded() == {(case["image"], "training", "nan", "filled"): 8 for case in cases}
    assert dataset(cases)[0]["image"].isnan().all()


def test_fill_leaves_targets_alone_and_fills_each_channel_before_the_channels_are_in_front():
    voxels = np.stack([np.full((4, 4, 4), 1.0), np.full((4, 4, 4), 9.0)], -1)
    voxels[0, 0, 0] = np.nan
    case = {"image": save("image.nii", voxels), "label": save("seg.nii", voxels)}
    with guard_training(fill={"replacement": "mean", "channel_wise": True}):
        sample = LoadImaged(KEYS)(case)
    assert sample["image"][0, 0, 0].tolist() == [1, 9] and sample["label"].isnan().sum() == 2


@pytest.mark.parametrize("hides", [ThresholdIntensityd("image", -9, cval=-9), FillNonFinited("image", warn_above=1)])
def test_nan_that_was_spread_and_hidden_gets_a_substitute(hides):
    cases = write_cases(8)
    file = damage(cases[3]["image"], "nan")
    seen, _ = guarded(shuffled(dataset(cases, hides, RandSpatialCropSamplesd(KEYS, 6, 2))), epochs=2)
    assert file not in sum(seen, []) and recorded() == {(file, "training", "nan", "replaced"): 2}


def test_a_crop_of_a_nan_background_is_filled_and_trained_on():
    cases = write_cases(4)
    for case in cases:
        save(case["image"], np.where(np.arange(8) < 6, np.nan, nib.load(case["image"]).get_fdata()))
    steps = [
        LoadImaged(KEYS, ensure_channel_first=True),
        RandSpatialCropd(KEYS, 3),
        FillNonFinited("image", warn_above=1),
    ]
    guarded(shuffled(Dataset(cases, steps)))
    assert {action for *_, action in recorded()} <= {"filled", "none"}


def test_a_blank_validation_case_with_a_bad_result_does_not_keep_the_first_model_as_the_best():
    class Standardizing(torch.nn.Conv2d):
        def forward(self, image):
            return super().forward(image / image.std())

    validation, network = write_cases(4, "val"), Standardizing(1, 1, 1)
    network.load_state_dict(make_network().state_dict())
    file = damage(validation[1]["image"], "blank")
    guarded(shuffled(dataset(write_cases(6))), DataLoader(dataset(validation)), network=network, epochs=8)
    assert has_learned("best.pt") and recorded()[file, "validation", "blank", "replaced"] == 7


# The right file


@pytest.mark.parametrize("kind", ["nan", "truncated", "filled"])
def test_of_four_modalities_only_the_damaged_one_is_named(kind):
    files = write_cases(24)
    file = damage(files[4 * 2 + 3]["image"], "nan" if kind == "filled" else kind)
    cases = [
        {"image": [case["image"] for case in files[at : at + 4]], "label": files[at]["label"]} for at in range(0, 24, 4)
    ]
    steps = [
        LoadImaged(KEYS, ensure_channel_first=True),
        *[FillNonFinited("image")] * (kind == "filled"),
        NormalizeIntensityd("image"),
    ]
    _, guard = guarded(shuffled(Dataset(cases, steps), num_workers=1), network=torch.nn.Conv2d(4, 1, 1))
    assert {name for name, *_ in recorded()} | {
        one.name for incident in guard.incidents for one in incident.samples
    } == {file}


@pytest.mark.parametrize("kind", ["torn", "stale"])
def test_the_entry_of_a_persistent_cache_is_named_and_not_its_sound_source(kind):
    cases = write_cases(6)
    sound, data = Path(cases[2]["image"]).read_bytes(), dataset(cases, kind=PersistentDataset, cache_dir="cache")
    if kind == "stale":
        damage(cases[2]["image"], "nan")
    data[2]
    (entry,) = Path("cache").iterdir()
    Path(cases[2]["image"]).write_bytes(sound)
    if kind == "torn":
        entry.write_bytes(entry.read_bytes()[:-100])
    guarded(
        shuffled(
            data,
            collate_fn=lambda samples: {
                k: torch.stack([torch.as_tensor(s[k]).as_subclass(torch.Tensor) for s in samples]) for k in KEYS
            },
        )
    )
    assert {name for name, *_ in recorded()} == {str(entry)}


@pytest.mark.parametrize("kind", ["nan", "truncated"])
def test_a_dataset_of_the_users_names_the_file_from_its_own_lists(kind):
    class Files(torch.utils.data.Dataset):
        def __init__(self, cases):
            self.images, self.masks = [case["image"] for case in cases], [case["label"] for case in cases]

        def __len__(self):
            return len(self.images)

        def __getitem__(self, index):
            image, label = (nib.load(files[index]).get_fdata(dtype="f4")[None] for files in (self.images, self.masks))
            return {"image": image, "label": label}

    cases = write_cases(8)
    file = damage(cases[3]["label"], kind)
    _, guard = guarded(shuffled(Files(cases)))
    assert {name for name, *_ in recorded()} | {
        one.name for incident in guard.incidents for one in incident.samples
    } == {file}


def test_what_a_guarded_dataset_replaces_in_a_worker_is_recorded():
    cases = write_cases(12)
    file = damage(cases[3]["image"], "truncated")
    guarded(shuffled(GuardedDataset(dataset(cases)), num_workers=1), epochs=3)
    assert recorded() == {(file, "training", "unreadable", "replaced"): 3}


@pytest.mark.parametrize("workers", [0, 1])
def test_the_limit_of_a_guarded_dataset_ends_a_training_and_not_a_validation(workers):
    cases = write_cases(10)
    for case in cases[:3]:
        damage(case["image"], "truncated")

    validation = DataLoader(GuardedDataset(dataset(cases)), num_workers=workers)
    guarded(shuffled(dataset(write_cases(12, "sound"))), validation)
    assert has_learned("best.pt")
    with pytest.raises(NanGuardError, match="Too many bad cases: 2 of 10"):
        guarded(shuffled(GuardedDataset(dataset(cases)), num_workers=workers))


# Caches


def test_a_cache_leaves_an_unreadable_file_to_the_loader_and_tells_what_it_filled():
    cases = write_cases(8)
    unreadable, with_nan = damage(cases[0]["image"], "truncated"), damage(cases[5]["image"], "nan")
    steps = Compose([LoadImaged(KEYS, ensure_channel_first=True), FillNonFinited("image")])
    with guard_training(output_dir="run"):
        fit_inline(shuffled(CacheDataset(cases, steps, progress=False)), epochs=5)
    assert has_learned("best.pt")
    assert recorded() == {
        (unreadable, "training", "unreadable", "replaced"): 5,
        (with_nan, "training", "nan", "filled"): 1,
    }


def test_a_smart_cache_goes_on_replacing_past_an_unreadable_file():
    cases = write_cases(8)
    damage(cases[5]["image"], "truncated")
    with guard_training():
        data = dataset(cases, kind=SmartCacheDataset, cache_num=4, replace_rate=0.5, shuffle=False, progress=False)
        for _ in range(3):
            data.update_cache()
            assert len(fit_inline(shuffled(data), epochs=1)) == 2
        data.shutdown()


def test_a_validation_file_that_goes_bad_in_mid_run_gets_a_substitute():
    validation = write_cases(4, "val")
    loaders = shuffled(dataset(write_cases(4))), DataLoader(dataset(validation))
    with guard_training(output_dir="run") as guard:
        fit_inline(*loaders, epochs=2)
        file = damage(validation[1]["image"], "nan")
        fit_inline(*loaders, epochs=2)
    assert recorded() == {(file, "validation", "nan", "replaced"): 2} and not guard.alerts
