"""What GuardedWorkflow adds to a bundle's preprocessing."""

import pytest
import torch
from monai.transforms import Compose, Invertd, LoadImaged

from monai_nanguard import NanGuardError
from tests.bundle.configs import KEYS, blamed, checkpoint, create, flat, nested, recorded, run, target, write_cases
from tests.support import assert_identical, is_finite

pytestmark = pytest.mark.filterwarnings("ignore:parsing config_file")


def steps(compose):
    return [type(step).__name__ for step in compose.transforms]


def test_fill_mends_training_and_validation_and_leaves_the_bundles_compose_alone():
    write_cases(bad=[2, 7])
    workflow = run(nested(), **{"nanguard#fill": "true"})
    assert not recorded() and is_finite(checkpoint()) and workflow.evaluator.state.best_metric > 0
    assert workflow.train_dataset[2]["image_filled"] == 1
    assert "image_filled" not in LoadImaged("image")({"image": "data/image_2.nii"})
    assert "FillNonFinited" not in steps(workflow.train_preprocessing)


@pytest.mark.parametrize("fill", [False, True])
def test_the_random_transforms_keep_their_seed(fill):
    write_cases()
    plain = [sample["image"] for sample in create(nested(), "ConfigWorkflow").train_dataset]
    assert_identical([sample["image"] for sample in create(nested(), nanguard={"fill": fill}).train_dataset], plain)


def test_labels_are_filled_only_when_named():
    write_cases(bad=[2], bad_labels=[2])
    sample = create(nested(), nanguard={"fill": True}).train_dataset[2]
    assert sample["image_filled"] == 1 and "label_filled" not in sample

    workflow = create({**nested(), "random": []}, **{"nanguard#fill#keys": KEYS, "nanguard#fill#replacement": 7})
    assert workflow.train_dataset[2]["label"][0, 1, 2, 3] == 7


def test_a_loader_in_a_nested_compose_is_found():
    write_cases(bad=[2])
    config = nested()
    config["fixed"][0] = target("Compose", transforms=[config["fixed"][0]])
    assert create(config, nanguard={"fill": True}).train_dataset[2]["image_filled"] == 1


def test_the_choices_of_a_one_of_stay_as_they_are():
    write_cases(bad=[2])
    config = nested()
    config["fixed"][0] = target("OneOf", transforms=[config["fixed"][0]])
    workflow = create(config, nanguard={"fill": True})
    assert [type(step) for step in workflow.train_dataset.transform.transforms[0].transforms] == [LoadImaged]
    assert workflow.train_dataset[2]["image_filled"] == 1


def test_an_array_pipeline_is_filled():
    write_cases(bad=[2])
    config = {**flat(), "images": target("Dataset", data=["data/image_2.nii"], transform=target("LoadImage"))}
    workflow = create(config, nanguard={"fill": {"replacement": 7}})
    image = workflow.parser.get_parsed_content("images")[0]
    assert image[1, 2, 3] == 7


def test_a_key_that_nothing_loads_is_refused():
    write_cases()
    with pytest.raises(NanGuardError, match="loads 'img'.*--nanguard#fill#keys KEY"):
        run(flat(), nanguard={"fill": {"keys": "img"}})


def test_a_dataset_that_an_expression_builds_is_traced():
    write_cases(bad=[2])
    run(nested(), **{"train#dataset": "$monai.data.Dataset(@cases[:6], @train#preprocessing)"})
    assert "NormalizeIntensityd (position 2) spread them" in str(recorded()[0])


def test_without_tracing_the_dataset_gets_the_bundles_own_compose():
    write_cases(bad=[2])
    workflow = run(nested(), nanguard={"trace": False})
    assert workflow.train_dataset.transform is workflow.train_preprocessing
    assert blamed(recorded())[0] == ("skipped", "data/image_2.nii") and "Trace" not in str(recorded()[0])


def test_a_bundles_own_tracing_keeps_its_action():
    write_cases(bad=[2, 3], bad_labels=[3])
    traced = target("monai_nanguard.trace_transforms", compose="@train#preprocessing")
    dataset = create(nested(), nanguard={"fill": True}, **{"train#dataset#transform": traced}).train_dataset
    assert dataset[2]["image_filled"] == 1
    with pytest.raises(NanGuardError, match="label_3"):
        dataset[3]


@pytest.mark.parametrize("is_random", [False, True])
@pytest.mark.parametrize("fill", [False, True])
def test_a_persistent_cache_serves_guarded_and_unguarded_runs_alike(fill, is_random):
    def samples(workflow, count, folder, **options):
        cached = target(
            "PersistentDataset", data=f"$@cases[:{count}]", transform="@train#preprocessing", cache_dir=folder
        )
        config = nested() if is_random else {**nested(), "random": []}
        made = create(config, workflow, **{"train#dataset": cached}, **options)
        return list(made.train_dataset)

    write_cases(bad=[2])
    samples("ConfigWorkflow", 3, "warm")
    guarded = samples("monai_nanguard.GuardedWorkflow", 6, "warm", nanguard={"fill": fill})
    assert len({frozenset(sample) for sample in guarded}) == 1 and is_finite(guarded[2]["image"]) == fill
    for warm, cold in zip(samples("ConfigWorkflow", 6, "warm"), samples("ConfigWorkflow", 6, "cold"), strict=True):
        assert warm.keys() == cold.keys() and torch.allclose(warm["image"], cold["image"], equal_nan=True)


def test_a_warm_persistent_cache_still_names_the_file():
    write_cases(bad=[2])
    dataset = target("PersistentDataset", data="$@cases[:6]", transform="@train#preprocessing", cache_dir="cache")
    run(nested(), **{"train#dataset": dataset})
    assert blamed(run(nested(), **{"train#dataset": dataset}).guard.incidents) == [("skipped", "data/image_2.nii")]


def test_the_bundles_compose_still_inverts_a_one_of_after_filling():
    write_cases()
    config = nested()
    config["random"] = [target("OneOf", transforms=[target("Flipd", keys="image", spatial_axis=0)])]
    workflow = create(config, nanguard={"fill": True})
    sample = workflow.train_dataset[0]
    inverted = Invertd("pred", workflow.train_preprocessing, "image")({**sample, "pred": sample["image"].clone()})
    assert sample["image"].applied_operations and not inverted["pred"].applied_operations


class WithMetadata(Compose):
    def __call__(self, image, meta, lazy=None):
        return image[None], meta


def test_a_compose_that_its_dataset_calls_in_a_way_of_its_own_still_works():
    write_cases()
    transform = target(f"{__name__}.WithMetadata")
    options = {"image_only": False, "transform_with_metadata": True}
    images = target("ImageDataset", image_files=["data/image_0.nii"], transform=transform, **options)
    image, _ = create({**flat(), "images": images}).parser.get_parsed_content("images")[0]
    assert image.ndim == 4
