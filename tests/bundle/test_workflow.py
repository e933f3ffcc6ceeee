"""GuardedWorkflow on the layouts that published bundles have."""

from pathlib import Path

import pytest
import yaml
from monai.bundle import create_workflow

from monai_nanguard import GuardedWorkflow, NanGuardError, TrainingStopped
from tests.bundle.configs import (
    WORKFLOW,
    blamed,
    checkpoint,
    create,
    flat,
    nested,
    recorded,
    run,
    target,
    write_cases,
    write_config,
)
from tests.support import assert_identical, is_finite, warnings_in

pytestmark = pytest.mark.filterwarnings("ignore:parsing config_file")
SKIPPED = [("skipped", "data/image_2.nii")]


def run_unguarded(layout):
    return run(layout(), "ConfigWorkflow", run_id="run" if layout is nested else "training")


@pytest.mark.parametrize("layout", [nested, flat])
def test_a_nan_file_costs_one_batch_and_is_named_with_the_transform(layout):
    write_cases(bad=[2])
    run_unguarded(layout)
    assert not is_finite(checkpoint())

    workflow = run(layout())
    assert is_finite(checkpoint())
    assert blamed(recorded()) == blamed(workflow.guard.incidents) == SKIPPED
    assert "NormalizeIntensityd (position 2) spread them" in str(recorded()[0])


@pytest.mark.parametrize("layout", [nested, flat])
@pytest.mark.parametrize("fill", [False, True])
def test_a_healthy_run_is_bit_identical_and_quiet(layout, fill, caplog):
    write_cases()
    run_unguarded(layout)
    plain = checkpoint()
    Path("models/m.pt").unlink()
    assert run(layout(), nanguard={"fill": fill}).guard.incident_count == 0
    assert_identical(checkpoint(), plain)
    assert not warnings_in(caplog)


def test_the_evaluator_is_guarded_and_traced():
    write_cases(bad=[7])
    workflow = run(nested())
    assert blamed(recorded()) == [("excluded", "data/image_7.nii")]
    assert "spread them" in str(recorded()[0])
    assert workflow.trainer.state.epoch == 2 and workflow.evaluator.state.best_metric >= 0


def test_an_evaluator_whose_run_is_itself_the_handler():
    write_cases(bad=[7])
    config = nested()
    config["train"]["handlers"] = []
    config["imports"] = ["$from ignite.engine import Events"]
    config["run"].insert(0, "$@train#trainer.add_event_handler(Events.COMPLETED, @validate#evaluator.run, 1)")
    assert blamed(run(config).guard.incidents) == [("excluded", "data/image_7.nii")]


def test_a_trainer_that_is_run_through_its_property():
    write_cases(bad=[2])
    create(nested()).trainer.run()
    assert blamed(recorded()) == SKIPPED


def test_initializing_again_builds_and_guards_afresh():
    write_cases(bad=[2])
    workflow = run(nested())
    workflow.parser["train#trainer#max_epochs"] = 1
    workflow.initialize()
    workflow.run()
    assert blamed(workflow.guard.incidents) == SKIPPED[:1]


def test_a_stop_raises_after_the_final_checkpoint_and_before_the_next_expression():
    write_cases(bad=[2])
    config = nested()
    config["run"].append("$open('exported', 'w').close()")
    with pytest.raises(TrainingStopped, match=r"data/image_2\.nii"):
        run(config, **{"nanguard#policy": "stop"})
    assert is_finite(checkpoint()) and not Path("exported").exists()

    assert run(config, nanguard={"policy": "stop", "raise_on_stop": False}).guard.stopped
    assert Path("exported").exists()


def test_a_custom_trainer_in_scripts_with_the_bundle_in_another_folder():
    write_cases(bad=[2])
    Path("bundle/scripts").mkdir(parents=True)
    Path("bundle/scripts/__init__.py").write_text(
        "from monai.engines import SupervisedTrainer\n"
        "class Trainer(SupervisedTrainer):\n"
        "    def _iteration(self, engine, batch):\n"
        "        return super()._iteration(engine, {**batch, 'image': -batch['image']})\n"
    )
    config = nested()
    config["train"]["trainer"]["_target_"] = "scripts.Trainer"
    config["imports"] = ["$import scripts"]
    config["initialize"].append("$scripts.Trainer")
    create_workflow(WORKFLOW, write_config(config, "bundle/configs/train.json")).run()
    assert blamed(recorded()) == SKIPPED


def test_several_files_and_overrides_are_merged_in_order():
    write_cases(bad=[2])
    files = [write_config(nested()), "configs/guard.yaml"]
    section = {"policy": "stop", "output_dir": "$@output_dir + '/nan'", "also_restore": ["@network_def"]}
    Path(files[1]).write_text(yaml.safe_dump({"nanguard": section, "train#trainer#max_epochs": 3}))
    create_workflow(WORKFLOW, files, output_dir="elsewhere", nanguard={"policy": "skip"}).run()
    assert blamed(recorded("elsewhere/nan")) == SKIPPED


def test_without_an_output_dir_incidents_go_to_eval():
    write_cases(bad=[2])
    config = flat()
    del config["output_dir"]
    run(config, bundle_root="root")
    assert blamed(recorded("root/eval")) == SKIPPED


@pytest.mark.parametrize("added", ["in the list", "by an expression"])
def test_a_bundles_own_guard_is_kept_and_its_stop_is_an_error(added, caplog):
    write_cases(bad=[2])
    config = {**flat(), "own": target("monai_nanguard.SafeTerminateOnNan"), "nanguard": {"policy": "skip"}}
    if added == "in the list":
        config["trainer"]["train_handlers"].append("@own")
    else:
        config["training"].insert(1, "$@own.attach(@trainer)")
    with pytest.raises(TrainingStopped, match=r"(?s)bundle's guard stopped.*image_2.*spread them"):
        run(config)
    assert is_finite(checkpoint())
    assert any("do not apply to it: policy" in message for message in warnings_in(caplog))


def test_a_trainer_under_another_id():
    write_cases(bad=[2])
    config = flat()
    config["fit"], config["training"] = config.pop("trainer"), ["$@fit.run()"]
    with pytest.raises(NanGuardError, match="Tried 'train#trainer' and 'trainer'.*--nanguard#trainer ID"):
        create(config)
    with pytest.raises(NanGuardError, match="'optimizer' is a Adam.*StepGuard"):
        run(config, **{"nanguard#trainer": "optimizer"})
    assert blamed(run(config, **{"nanguard#trainer": "fit"}).guard.incidents) == SKIPPED


def test_a_bundle_that_never_runs_its_trainer_is_told_so(caplog):
    assert run({**flat(), "training": ["$1 + 1"]}).guard is None
    assert warnings_in(caplog) == ["The bundle never ran its 'trainer', so nothing was guarded."]


def test_an_error_of_the_bundle_passes_unchanged():
    with pytest.raises(RuntimeError, match="Failed to evaluate ConfigExpression") as raised:
        run({**flat(), "training": ["$1 / 0"]})
    assert isinstance(raised.value.__cause__, ZeroDivisionError)


def test_nothing_to_run_and_no_initialization():
    with pytest.raises(NanGuardError, match="no 'fit' to run.*--run_id"):
        run(flat(), run_id="fit")
    with pytest.raises(NanGuardError, match=r"initialize\(\) before"):
        GuardedWorkflow(write_config(flat())).run()


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("skip", "must be a dictionary"),
        ({"polcy": "skip"}, "no option 'polcy'. Did you mean 'policy'"),
        ({"x": 1}, "It takes trainer, trace, fill, network"),
        ({"policy": "ignore"}, "policy must be one of"),
        ({"trace": "flag"}, "trace must be true or false"),
        ({"fill": "min"}, "fill must be true, false or the arguments"),
        ({"fill": {"replace": 1}}, "Did you mean 'replacement'"),
        ({"fill": {"replacement": "max"}}, "replacement must be a number"),
    ],
)
def test_a_wrong_section_is_refused_before_anything_is_built(section, message):
    with pytest.raises(NanGuardError, match=message):
        create({**nested(), "initialize": ["$1 / 0"], "nanguard": section})
