import errno
import json
import logging
import pickle
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from monai import transforms as mt
from monai.data import CacheDataset, DataLoader, Dataset, IterableDataset, PersistentDataset
from torch.utils.data import DistributedSampler, Subset

from monai_nanguard import BadVolumeError, CheckVolumed, GuardedDataset, NanGuardError, trace_transforms
from tests.transforms.cases import KEYS, write_case, write_cases


def checked():
    return [mt.LoadImaged(KEYS, ensure_channel_first=True), CheckVolumed(KEYS)]


def name(sample):
    return Path(sample["image"].meta["filename_or_obj"]).name


class Numbers:
    """Serves its indices, and fails on those in `bad`."""

    def __init__(self, length, bad):
        self.length, self.bad, self.reads = length, set(bad), []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.reads.append(index)
        if index in self.bad:
            raise BadVolumeError(f"{index}.nii: bad")
        return index


@pytest.mark.parametrize(
    ("transform", "error"),
    [
        (np.linalg.inv, "LinAlgError: Singular matrix"),
        (lambda tile: torch.linalg.cholesky(torch.as_tensor(tile)), "LinAlgError: linalg.cholesky"),
        (lambda tile: torch.distributions.Normal(0, torch.as_tensor(tile).std()).sample(), "ValueError: Expected"),
    ],
)
def test_a_numerical_exception_is_a_bad_sample(transform, error):
    tiles = [{"image": np.eye(3) * (index != 1)} for index in range(3)]
    dataset = GuardedDataset(Dataset(tiles, mt.Compose([mt.Lambdad("image", transform)])))
    assert len(list(dataset)) == 3
    (entry,) = dataset.replacements
    assert entry.reason.startswith("case 1 cannot be transformed: ") and error in entry.reason


def test_a_wrong_shape_in_linear_algebra_is_a_bug():
    with pytest.raises(RuntimeError, match="applying transform"):
        GuardedDataset(Dataset([np.ones((2, 3))] * 2, mt.Lambda(np.linalg.inv)))[0]


def test_it_works_under_a_default_device(device):
    with device:
        dataset = GuardedDataset(Numbers(2, {1}))
        assert list(dataset) == list(deepcopy(dataset)) == [0, 0]
        assert [entry.index for entry in dataset.replacements] == [1]


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        ("nan", ", key 'image': 2 of 1,728 voxels are NaN"),
        ("blank", ", key 'image': it is blank"),
        ("truncated", " cannot be read: EOFError"),
        ("missing", " cannot be read: FileNotFoundError"),
    ],
)
def test_a_bad_case_is_replaced_logged_and_listed(tmp_path, caplog, damage, reason):
    cases = write_cases(tmp_path, [None, damage])
    dataset = GuardedDataset(Dataset(cases, checked()))
    assert [name(sample) for sample in dataset] == ["case_0.nii.gz"] * 2
    (entry,) = dataset.replacements
    assert (entry.index, entry.file, entry.redrawn, entry.replaced, entry.substitute) == (1, cases[1]["image"], 0, 1, 0)
    assert entry.reason.startswith(cases[1]["image"] + reason)
    assert caplog.messages == [f"Replaced case 1 with {cases[0]['image']}: {entry.reason}"]


@pytest.mark.parametrize("reader", [None, "NibabelReader"])
def test_the_reason_names_the_label_if_that_is_the_broken_file(tmp_path, reader):
    cases = write_cases(tmp_path, [None, None])
    Path(cases[0]["label"]).write_text("<html>404</html>")
    dataset = GuardedDataset(Dataset(cases, mt.LoadImaged(KEYS, reader)))
    assert name(dataset[0]) == "case_1.nii.gz"
    assert dataset.replacements[0].reason.startswith(f"{cases[0]['label']} cannot be read")


def test_a_blank_crop_is_drawn_again_from_the_same_case(caplog):
    image = torch.zeros(1, 16, 4)
    image[:, 8:] = torch.rand(1, 8, 4)
    compose = mt.Compose([mt.RandSpatialCropd("image", 4), CheckVolumed("image")]).set_random_state(0)
    dataset = GuardedDataset(Dataset([{"image": image}], compose), redraws=20)
    with caplog.at_level(logging.DEBUG, "monai_nanguard"):
        assert all(dataset[0]["image"].any() for _ in range(20))
    (entry,) = dataset.replacements
    assert (entry.replaced, entry.substitute) == (0, None)
    assert entry.redrawn > 1
    assert [record.levelname for record in caplog.records] == ["INFO"] + ["DEBUG"] * (entry.redrawn - 1)


def test_a_case_gets_its_redraws_before_another_is_taken():
    numbers = Numbers(50, [7])
    substitute = GuardedDataset(numbers, redraws=2)[7]
    assert numbers.reads == [7, 7, 7, substitute]


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_replacements_in_workers_are_seen_by_the_parent(tmp_path, context):
    cases = write_cases(tmp_path, [None, "nan", None, "truncated", None, None])
    dataset = GuardedDataset(Dataset(cases, checked()), max_bad_fraction=0.4)
    alone = deepcopy(dataset)
    loader = DataLoader(
        dataset, batch_size=2, num_workers=2 if context == "fork" else 1, multiprocessing_context=context
    )
    served = torch.cat([batch["image"] for batch in loader])
    assert torch.equal(served, torch.stack([sample["image"] for sample in alone]))
    assert [entry.index for entry in dataset.replacements] == [1, 3]
    assert dataset.replacements == alone.replacements


def test_the_limit_counts_across_workers_and_its_message_comes_out():
    batches = iter(DataLoader(GuardedDataset(Numbers(100, range(10))), batch_size=5, num_workers=2))
    with pytest.raises(NanGuardError, match=r"Too many bad cases: 10 of 100.*0.05.\n  0.nii: bad"):
        list(batches)
    batches._shutdown_workers()  # Left to the garbage collector, this takes five seconds for each worker.


def train_one_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    dataset = GuardedDataset(Numbers(12, [0, 2]), max_bad_fraction=0.2)
    served = []
    for batch in DataLoader(dataset, batch_size=2, sampler=DistributedSampler(dataset, shuffle=False)):
        dist.all_reduce(torch.ones(1))
        served += batch.tolist()
    (folder / f"{rank}.json").write_text(json.dumps(served))
    dist.destroy_process_group()


def test_ranks_stay_in_step_when_one_has_all_the_bad_cases(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.start_processes(train_one_rank, (tmp_path,), nprocs=2, start_method="fork")
    alone = list(GuardedDataset(Numbers(12, [0, 2]), max_bad_fraction=0.2))
    assert [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)] == [alone[::2], alone[1::2]]


@pytest.mark.parametrize(
    "build",
    [
        lambda cases, folder: CacheDataset(cases, checked(), runtime_cache=True),
        lambda cases, folder: CacheDataset(cases, trace_transforms([checked()[0], mt.RandFlipd(KEYS)])),
        lambda cases, folder: PersistentDataset(cases, checked(), folder),
        lambda cases, folder: PersistentDataset(cases, [checked()[0], mt.RandFlipd(KEYS), checked()[1]], folder),
        lambda cases, folder: Subset(Dataset(cases, checked()), [0, 1]),
    ],
)
def test_over_caches_and_subsets(tmp_path, build):
    cases = write_cases(tmp_path, [None, "nan"])
    dataset = GuardedDataset(build(cases, tmp_path / "cache"))
    for _ in range(2):
        assert all(batch["image"].isfinite().all() for batch in DataLoader(dataset))
    (entry,) = dataset.replacements
    assert (entry.file, entry.replaced) == (cases[1]["image"], 2)
    assert entry.reason.startswith(f"{entry.file}, key 'image'")


def test_substitutes_follow_the_seed_and_leave_global_randomness_alone():
    def served(seed):
        return list(GuardedDataset(Numbers(200, range(8)), seed=seed))

    before = pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist()
    assert served(0) == served(0) != served(1)
    assert len(set(served(0)[:8])) > 4
    assert before == (pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist())


def test_a_healthy_dataset_gives_the_same_batches_as_without_it(tmp_path):
    cases = write_cases(tmp_path, [None] * 3)

    def epoch(wrap):
        torch.manual_seed(0)
        dataset = wrap(Dataset(cases, [*checked(), mt.RandSpatialCropd(KEYS, 4)]))
        return torch.cat([batch["image"] for batch in DataLoader(dataset, shuffle=True)])

    assert torch.equal(epoch(GuardedDataset), epoch(lambda dataset: dataset))


@pytest.mark.parametrize(("length", "share", "limit"), [(10, 0.05, 2), (100, 0.05, 10), (1000, 0.05, 64), (50, 0, 1)])
def test_the_limit_also_when_the_bad_cases_come_first(length, share, limit):
    assert len(list(GuardedDataset(Numbers(length, range(limit - 1)), max_bad_fraction=share))) == length
    with pytest.raises(NanGuardError, match=f"{limit} of {length:,} have failed"):
        list(GuardedDataset(Numbers(length, range(limit)), max_bad_fraction=share))


def test_a_large_dataset_that_is_all_bad_fails_at_once():
    numbers = Numbers(100_000, range(100_000))
    dataset = GuardedDataset(numbers)
    with pytest.raises(NanGuardError, match="Too many bad cases"):
        dataset[0]
    assert len(set(numbers.reads)) == 8
    assert {entry.reason for entry in dataset.replacements} == {f"{index}.nii: bad" for index in numbers.reads}


def test_with_no_limit_it_still_ends_when_nothing_is_left():
    with pytest.raises(NanGuardError, match="3 of 3"):
        GuardedDataset(Numbers(3, range(3)), max_bad_fraction=1)[0]


def test_bad_luck_does_not_add_up_over_the_epochs():
    numbers = Numbers(20, [])
    dataset = GuardedDataset(numbers)
    for unlucky in range(20):
        numbers.bad = {unlucky}
        assert unlucky not in list(dataset)
    assert len(dataset.replacements) == 20


@pytest.mark.parametrize("error", [KeyError("lbl"), MemoryError(), OSError(errno.ENOSPC, "full"), RuntimeError("bug")])
def test_other_exceptions_pass_through(error):
    def fail(sample):
        raise error

    dataset = GuardedDataset(Dataset([1, 2], fail))
    with pytest.raises(RuntimeError, match="applying transform") as caught:
        dataset[0]
    assert caught.value.__cause__ is error
    assert dataset.replacements == []


def test_loading_what_is_no_path_is_a_bug_and_not_a_bad_case():
    with pytest.raises(RuntimeError, match="applying transform"):
        GuardedDataset(Dataset([{"image": 5}] * 2, mt.LoadImaged("image")))[0]


def test_indexing_and_attributes_are_those_of_a_monai_dataset():
    dataset = GuardedDataset(Numbers(30, [29]))
    assert dataset[-1] == dataset[np.int64(29)] == dataset[28:][1] == dataset[[29]][0] != 29
    assert dataset.bad == {29}
    with pytest.raises(IndexError):
        dataset[30]
    dataset.dataset.length = 40
    assert dataset[39] == 39


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (IterableDataset([1]), {}, "length and an index, got a IterableDataset"),
        (DataLoader([1]), {}, "got a DataLoader"),
        ([1], {"max_bad_fraction": 5}, "from 0 to 1, got 5"),
        ([1], {"redraws": -1}, "redraws must be"),
        ([1], {"seed": None}, "seed must be"),
    ],
)
def test_wrong_arguments_are_refused_at_once(dataset, options, message):
    with pytest.raises(NanGuardError, match=message):
        GuardedDataset(dataset, **options)


@pytest.mark.parametrize("damage", ["truncated", "missing"])
def test_of_several_files_under_one_key_the_unreadable_one_is_named(tmp_path, damage):
    good, bad = write_case(tmp_path, "good")["image"], write_case(tmp_path, "bad", damage)["image"]
    dataset = GuardedDataset(Dataset([{"image": [good, bad, good]}, {"image": good}], mt.LoadImaged("image")))
    dataset[0]
    assert dataset.replacements[0].reason.startswith(f"{bad} cannot be read")
