"""MONAI's iterable datasets that cut patches from another dataset, as in a 2D training on 3D volumes."""

import pytest
import torch
from ignite.engine import create_supervised_evaluator
from ignite.metrics import Loss
from monai.data import CacheDataset, DataLoader, GridPatchDataset, PatchDataset, PatchIterd, ShuffleBuffer
from monai.transforms import RandGaussianNoised, RandSpatialCropSamplesd, SaveImage
from monai.utils import first, set_determinism

from monai_nanguard import BadVolumeError, GuardedDataset, NanGuard, guard_training
from tests.data.damaged import (
    KEYS,
    cross_entropy,
    damage,
    dataset,
    fit_inline,
    has_learned,
    make_network,
    names,
    recorded,
    write_cases,
)
from tests.support import assert_identical

pytestmark = [pytest.mark.usefixtures("own_folder"), pytest.mark.filterwarnings("ignore")]


def patches(volumes):
    return PatchDataset(volumes, RandSpatialCropSamplesd(KEYS, 6, 4).set_random_state(0), samples_per_image=4)


STREAMS = {
    "patches": patches,
    "grid": lambda volumes: GridPatchDataset(volumes, PatchIterd(KEYS, (4, 4)), with_coordinates=False),
    "shuffled patches": lambda volumes: ShuffleBuffer(patches(volumes), buffer_size=30),
}
WORKERS = {
    "none": {},
    "fork": {"num_workers": 2},
    "persistent spawn": {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"},
}
SETUPS = [*((stream, "none") for stream in STREAMS), ("patches", "fork"), ("shuffled patches", "persistent spawn")]


def loader(volumes, stream="patches", workers="none"):
    return DataLoader(STREAMS[stream](volumes), batch_size=8, **WORKERS[workers])


def replaced():
    return {(name, use) for name, use, _, action in recorded() if action == "replaced"}


@pytest.mark.parametrize(("stream", "workers"), SETUPS)
def test_a_truncated_volume_costs_only_itself(stream, workers):
    cases = write_cases(12)
    truncated = damage(cases[0]["image"], "truncated")
    with guard_training(output_dir="run") as guard:
        seen = fit_inline(loader(dataset(cases), stream, workers))
    assert has_learned("best.pt") and not guard.incidents and sum(map(len, seen)) == 12 * 4 * 4
    assert replaced() == {(truncated, "training")}


@pytest.mark.parametrize("workers", ["none", "fork"])
def test_a_nan_volume_whose_patches_are_in_most_batches_spoils_one_epoch_at_most(workers):
    cases = write_cases(12)
    with_nan = damage(cases[5]["image"], "nan")
    with guard_training(output_dir="run") as guard:
        fit_inline(loader(dataset(cases), "shuffled patches", workers), epochs=6)
    assert has_learned("best.pt") and guard.incidents and all(one.iteration <= 6 for one in guard.incidents)
    assert replaced() == {(with_nan, "training")}


@pytest.mark.parametrize("kind", ["truncated", "nan"])
def test_a_damaged_validation_volume_does_not_cost_the_best_checkpoint(kind):
    validation = write_cases(4, "val")
    damaged = damage(validation[1]["image"], kind)
    with guard_training(output_dir="run"):
        fit_inline(loader(dataset(write_cases(12))), loader(dataset(validation), "grid"))
    assert has_learned("best.pt") and replaced() == {(damaged, "validation")}


def test_an_evaluator_gets_a_score_in_spite_of_a_truncated_volume():
    cases = write_cases(4)
    truncated = damage(cases[1]["image"], "truncated")
    evaluator = create_supervised_evaluator(
        make_network(), {"loss": Loss(cross_entropy)}, prepare_batch=lambda batch, **_: [batch[key] for key in KEYS]
    )
    NanGuard(output_dir="run").attach(evaluator)
    assert evaluator.run(loader(dataset(cases))).metrics["loss"] > 0
    assert replaced() == {(truncated, "validation")}


def test_a_script_may_cache_the_volumes_and_look_at_a_batch_before_it_has_an_optimizer():
    cases = write_cases(12)
    damage(cases[0]["image"], "truncated")
    with guard_training():
        training = loader(dataset(cases, kind=CacheDataset, progress=False), "shuffled patches")
        first(training)
        fit_inline(training)
    assert has_learned("best.pt")


@pytest.mark.parametrize(("stream", "workers"), SETUPS[:-1])
def test_a_healthy_run_is_bit_identical_and_keeps_its_dataset(stream, workers):
    cases = write_cases(6)

    def run():
        set_determinism(0)
        volumes = dataset(cases, RandGaussianNoised("image", 0.5))
        training, network = loader(volumes, stream, workers), make_network()
        seen = fit_inline(training, loader(dataset(cases)), epochs=2, network=network)
        inner = training.dataset.data
        assert getattr(inner, "data", None) is volumes or inner is volumes
        set_determinism(None)
        return seen, network.state_dict()

    plain = run()
    with guard_training():
        guarded = run()
    assert guarded[0] == plain[0]
    assert_identical(guarded[1], plain[1])


@pytest.mark.parametrize("wrap", [lambda volumes: volumes, GuardedDataset], ids=["plain", "GuardedDataset"])
@pytest.mark.parametrize("workers", ["none", "fork"])
def test_an_inference_never_gets_the_patches_of_another_patient(workers, wrap):
    cases, network, seen = write_cases(6), make_network(), []
    truncated = damage(cases[4]["image"], "truncated")
    with pytest.raises(BadVolumeError, match=f"{truncated} cannot be read"), guard_training(), torch.no_grad():
        for batch in loader(wrap(dataset(cases)), workers=workers):
            network(batch["image"])
            seen += names(batch)
    assert seen and all(seen.count(name) <= 4 for name in seen)


def test_no_image_is_written_once_a_validation_has_a_substitute():
    validation, save = write_cases(4, "val"), SaveImage(print_log=False)
    damage(validation[0]["image"], "truncated")
    with guard_training():
        fit_inline(loader(dataset(write_cases(6))), epochs=1)
        with torch.no_grad():
            for batch in DataLoader(patches(dataset(validation)), batch_size=1):
                with pytest.raises(BadVolumeError, match="Another case took its place"):
                    save(batch["image"][0])


def test_a_wrong_folder_gives_the_programs_own_error():
    cases = [dict.fromkeys(KEYS, f"nowhere/{index}.nii.gz") for index in range(100)]
    with pytest.raises(RuntimeError, match="applying transform") as raised, guard_training():
        fit_inline(loader(dataset(cases)))
    assert "nowhere/0.nii.gz" in raised.value.__notes__[0]


def test_a_persistent_worker_gives_no_substitute_after_its_guard_has_closed():
    cases = write_cases(6)
    training = DataLoader(patches(dataset(cases)), batch_size=4, num_workers=1, persistent_workers=True)
    with guard_training():
        fit_inline(training, epochs=1)
    truncated = damage(cases[3]["image"], "truncated")
    with pytest.raises(BadVolumeError, match=truncated):
        list(training)
