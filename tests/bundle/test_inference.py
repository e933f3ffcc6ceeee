"""Unedited inference and evaluation configs."""

from pathlib import Path

import pytest
import torch

from monai_nanguard import TrainingStopped
from tests.bundle.configs import blamed, create, flat, nested, recorded, run, target, write_cases
from tests.support import warnings_in


def inference(run_id="run"):
    """As in the model zoo, the postprocessing inverts the preprocessing."""
    config = {key: flat()[key] for key in ("bundle_root", "output_dir", "cases", "network_def", "network")}
    load = target("LoadImaged", keys="image", ensure_channel_first=True)
    steps = [
        target("Invertd", keys="pred", transform="@preprocessing", orig_keys="image"),
        target("AsDiscreted", keys="pred", threshold=0),
        target("SaveImaged", keys="pred", output_dir="@output_dir", separate_folder=False, print_log=False),
    ]
    return {
        **config,
        "preprocessing": target("Compose", transforms=[load, target("SpatialPadd", keys="image", spatial_size=12)]),
        "dataset": target("Dataset", data="$[{'image': case['image']} for case in @cases]", transform="@preprocessing"),
        "evaluator": target(
            "SupervisedEvaluator",
            device="cpu",
            val_data_loader=target("DataLoader", dataset="@dataset", batch_size=2),
            network="@network",
            postprocessing=target("Compose", transforms=steps),
        ),
        "initialize": ["$monai.utils.set_determinism(seed=1)"],
        run_id: ["$@evaluator.run()"],
    }


def masks(folder="out"):
    return {file.name: file.read_bytes()[10:] for file in Path(folder).glob("*.nii.gz")}


@pytest.mark.parametrize("run_id", ["run", "evaluating"])
def test_all_other_masks_are_written_and_then_it_raises(run_id):
    write_cases()
    run(inference(), "monai.bundle.ConfigWorkflow", output_dir="plain")
    write_cases(bad=[2])
    with pytest.raises(TrainingStopped, match="1 of 8 cases got no output: data/image_2.nii"):
        run(inference(run_id))
    assert masks() == {name: mask for name, mask in masks("plain").items() if not name.startswith("image_2")}
    assert len(masks()) == 7 and blamed(recorded()) == [("skipped", "data/image_2.nii")]


@pytest.mark.parametrize("option", [{"fill": True}, {"raise_on_stop": False}])
def test_it_can_be_told_to_fill_or_not_to_raise(option):
    write_cases(bad=[2])
    run(inference(), nanguard=option)
    assert len(masks()) == 7 + ("fill" in option)


def test_a_void_evaluation_raises_unless_the_case_is_excluded(caplog):
    write_cases(bad=[7])
    config = {**nested(), "run": ["$@validate#evaluator.run()"]}
    with pytest.raises(TrainingStopped, match='(?s)image_7.nii.*bad_cases="exclude"'):
        run(config, **{"nanguard#bad_cases": "void"})
    workflow = run(config)
    assert workflow.parser.get_parsed_content("validate#evaluator").state.metrics["nanguard_excluded"] == 1
    assert not any("never ran" in warning for warning in warnings_in(caplog))


def test_the_section_takes_the_newer_options():
    write_cases(bad=[2])
    config = {**flat(), "heard": "$[]"}
    config["loader"]["dataset"]["data"] = "$[{**case, 'who': f'patient {i}'} for i, case in enumerate(@cases[:6])]"
    workflow = create(config, nanguard={"policy": "stop", "name_key": "who", "on_incident": "$@heard.append"})
    with pytest.raises(TrainingStopped):
        workflow.run()
    assert blamed(workflow.parser.get_parsed_content("heard")) == [("stopped", "patient 2")]
    assert workflow.guard.metrics["lr_factor"] == 1 and torch.load("out/last_good.pt", weights_only=True)["networks"]
