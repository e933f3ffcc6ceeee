"""A traced pipeline behaves as the original does."""

import pickle
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from monai import transforms as mt
from monai.data import CacheDataset, DataLoader, Dataset, MetaTensor, PersistentDataset
from monai.data.utils import pickle_hashing

from monai_nanguard import BadVolumeError, FillNonFinited, trace_transforms
from monai_nanguard.transforms.tracing import trace_sample
from tests.transforms.cases import KEYS, NAN, write_case, write_cases


def load():
    return mt.LoadImaged(KEYS, ensure_channel_first=True)


def busy_pipeline(lazy):
    steps = [
        load(),
        mt.Spacingd(KEYS, 0.9, lazy=True),
        mt.RandRotated(KEYS, 0.4, prob=0.7, lazy=True),
        mt.ApplyPendingd("label"),
        mt.OneOf([mt.RandZoomd(KEYS, 1.0), mt.Compose([mt.RandFlipd(KEYS, 0.5), mt.RandRotate90d(KEYS, 0.5)])]),
        mt.RandCropByPosNegLabeld(KEYS, "label", (6, 6, 6), num_samples=2),
        mt.SomeOf([mt.RandGaussianNoised("image", 1.0), mt.RandFlipd(KEYS, 1.0, 1)], num_transforms=(1, 2)),
        mt.RandomOrder([mt.RandShiftIntensityd("image", 0.3, prob=1.0), mt.RandRotated(KEYS, 0.2, prob=1.0)]),
        lambda sample: {key: value * 1 for key, value in sample.items()},
    ]
    return mt.Compose(steps, lazy=lazy, overrides={"image": {"mode": "nearest"}})


def assert_same(ours, theirs):
    for key in KEYS:
        assert torch.equal(ours[key], theirs[key])
        assert torch.allclose(ours[key].affine, theirs[key].affine)


@pytest.mark.parametrize("lazy", [False, True, None])
def test_same_samples_and_history_for_the_same_seed(tmp_path, lazy):
    case = write_case(tmp_path, "a")
    original = busy_pipeline(lazy).set_random_state(3)
    traced = trace_transforms(busy_pipeline(lazy).set_random_state(3), action="flag")
    for _ in range(4):
        for ours, theirs in zip(traced(case), original(case), strict=True):
            assert_same(ours, theirs)
            histories = [[op["class"] for op in sample["image"].applied_operations] for sample in (ours, theirs)]
            assert histories[0] == histories[1]


@pytest.mark.parametrize("workers", [0, 1])
def test_loaders_seed_it_as_they_seed_the_original(tmp_path, workers):
    cases = write_cases(tmp_path, [None])
    batches = []
    for compose in (busy_pipeline(False), trace_transforms(busy_pipeline(False))):
        torch.manual_seed(0)
        batches.append(next(iter(DataLoader(Dataset(cases, compose), num_workers=workers, collate_fn=list)))[0][0])
    assert_same(*batches)


@pytest.mark.parametrize("invert_with_traced", [False, True])
def test_either_compose_inverts_it(tmp_path, invert_with_traced):
    case = write_case(tmp_path, "a")
    choice = mt.OneOf([mt.Flipd(KEYS, 0), mt.Rotate90d(KEYS)])
    compose = mt.Compose([load(), mt.Compose([mt.SpatialPadd(KEYS, 16)]), choice, mt.RandomOrder([mt.Flipd(KEYS, 2)])])
    traced = trace_transforms(compose, action="flag")
    sample = traced(case)
    restored = (traced if invert_with_traced else compose).inverse(sample)
    assert_same(restored, load()(case))
    compose = mt.Compose(compose.transforms[:2])
    traced = trace_transforms(compose, action="flag")
    sample = traced(case)
    invert = mt.Invertd("pred", traced if invert_with_traced else compose, "image")
    assert torch.equal(invert({**sample, "pred": sample["image"].clone()})["pred"], load()(case)["image"])


def cached(kind, cases, compose, folder):
    if kind is CacheDataset:
        return CacheDataset(cases, compose, num_workers=2, progress=False)
    return PersistentDataset(cases, compose, folder / "cache")


@pytest.mark.filterwarnings("error:Corrupt cache")
@pytest.mark.parametrize("kind", [CacheDataset, PersistentDataset])
def test_the_story_crosses_the_cache_and_is_told_once(tmp_path, kind):
    cases = write_cases(tmp_path, [None, "nan"])
    steps = [load(), mt.RandFlipd(KEYS), mt.NormalizeIntensityd("image"), mt.SelectItemsd(KEYS)]
    traced = trace_transforms(steps, action="flag")
    stories = [traced(case)["nanguard_trace"] for case in cases]
    assert "LoadImaged (position 0)" in stories[1] and "NormalizeIntensityd (position 2)" in stories[1]
    dataset = cached(kind, cases, traced, tmp_path)
    assert [sample["nanguard_trace"] for sample in dataset] == stories
    for case in cases:
        Path(case["image"]).unlink()
    (batch,) = DataLoader(dataset, batch_size=2)
    assert batch["nanguard_trace"] == stories
    assert list(batch) == [*KEYS, "nanguard_trace"]


@pytest.mark.parametrize("kind", [CacheDataset, PersistentDataset])
def test_raising_waits_for_the_end_of_the_pipeline_so_the_cache_gets_built(tmp_path, kind):
    cases = write_cases(tmp_path, ["nan"])
    steps = [load(), mt.RandFlipd(KEYS)]
    dataset = cached(kind, cases, trace_transforms(steps), tmp_path)
    with pytest.raises(BadVolumeError, match="case_0.nii.gz"):
        dataset[0]
    assert cached(kind, cases, trace_transforms([*steps, FillNonFinited("image")]), tmp_path)[0]["image_filled"] == 2


def test_a_cache_filled_without_tracing_is_used_and_still_checked(tmp_path):
    cases = write_cases(tmp_path, ["nan"])
    compose = mt.Compose([load(), mt.RandFlipd(KEYS)])
    plain, traced = (
        PersistentDataset(cases, transform, tmp_path / "cache", hash_transform=pickle_hashing)
        for transform in (compose, trace_transforms(compose, action="flag"))
    )
    assert "nanguard_trace" not in plain[0]
    Path(cases[0]["image"]).unlink()
    story = traced[0]["nanguard_trace"].removeprefix(f"{cases[0]['image']}, ")  # MONAI 1.4 caches the file's name too.
    assert story == "key 'image': the input already holds 2 NaN of 1,728 voxels."


def test_records_include_the_part_that_ran_earlier(tmp_path):
    compose = mt.Compose([load(), mt.RandFlipd(KEYS), mt.NormalizeIntensityd("image")])
    first_part = trace_transforms(compose, action="flag")(write_case(tmp_path, "a", "nan"), end=1)
    (events,) = trace_sample(compose, first_part, start=1).events
    assert [(event.kind, event.before.nan, event.after.nan) for event in events] == [
        ("file", 0, 2),
        ("spread", 2, 1728),
    ]


def test_tracing_again_does_not_double_up(tmp_path):
    case = write_case(tmp_path, "a", "nan")
    once = trace_transforms([load()], action="flag")
    assert (
        trace_transforms(trace_transforms(once), action="flag")(case)["nanguard_trace"] == once(case)["nanguard_trace"]
    )
    nested = trace_transforms([trace_transforms(once)], action="flag")(case)["nanguard_trace"]
    assert nested == once(case)["nanguard_trace"].replace("position 0", "position 0.0")


@pytest.mark.parametrize("clone", [deepcopy, lambda traced: pickle.loads(pickle.dumps(traced)), lambda t: t.flatten()])
def test_copies_still_trace(clone):
    traced = clone(trace_transforms([mt.Compose([mt.Flipd("image"), mt.Flipd("image")])]))
    assert len(traced) == 2
    with pytest.raises(BadVolumeError, match="the input already holds 1 NaN"):
        traced({"image": torch.tensor([[NAN, 1]])})


def test_unpacked_tuples():
    divide = trace_transforms(mt.Compose([lambda a, b: a / b], map_items=False, unpack_items=True))
    assert divide((torch.ones(2), torch.ones(2))).tolist() == [1, 1]
    with pytest.raises(BadVolumeError, match=r"<lambda> \(position 0\) made 2 Inf"):
        divide((torch.ones(2), torch.zeros(2)))


@pytest.mark.skipif(not hasattr(mt.traits, "ReduceTrait"), reason="MONAI has transforms of whole lists from 1.6 on")
def test_transforms_of_whole_lists():
    class Join(mt.traits.ReduceTrait):
        def __call__(self, parts):
            return torch.cat(parts)

    trace = trace_sample([Join()], [torch.ones(1), torch.tensor([NAN])])
    assert trace.samples[0].shape == (2,)
    assert [event.kind for event in trace.events[0]] == ["input"]


def test_a_compose_with_its_own_call_is_run_as_it_is():
    class Twice(mt.Compose):
        calls = 0

        def __call__(self, data, lazy=None):
            self.calls += 1
            return super().__call__(super().__call__(data))

    twice = Twice([torch.log])
    for compose in (twice, mt.Compose([twice])):
        with pytest.raises(BadVolumeError, match=r"Twice \(position 0\) made 1 NaN"):
            trace_transforms(compose)(MetaTensor([0.5, 9]))
    assert twice.calls == 2
