"""With no option set, each entry point ends with its own best checkpoint, whatever is wrong with one file."""

import json
from pathlib import Path

import pytest
import torch
from monai.data import DataLoader, Dataset
from monai.engines import SupervisedEvaluator, SupervisedTrainer
from monai.handlers import CheckpointSaver, MeanDice, ValidationHandler, from_engine
from monai.transforms import AsDiscreted

from monai_nanguard import GuardedWorkflow, NanGuard, StepGuard, guard_training
from tests.data.damaged import (
    KEYS,
    cross_entropy,
    damage,
    dataset,
    fit_inline,
    has_learned,
    make_network,
    shuffled,
    train_step,
    write_cases,
)
from tests.test_docs import blocks_of

pytestmark = [pytest.mark.usefixtures("own_folder"), pytest.mark.filterwarnings("ignore")]


def script(training, validation):
    with guard_training(output_dir="run"):
        fit_inline(shuffled(dataset(training)), DataLoader(dataset(validation)))


def step_function(training, validation):
    fit_inline(
        shuffled(dataset(training)), DataLoader(dataset(validation)), step=StepGuard(output_dir="run")(train_step)
    )


def engine(training, validation, guard=None, dataset=dataset):
    network, guard = make_network(), guard or NanGuard(output_dir="run")
    evaluator = SupervisedEvaluator(
        "cpu",
        DataLoader(dataset(validation)),
        network,
        postprocessing=AsDiscreted("pred", threshold=0.0),
        key_val_metric={"dice": MeanDice(output_transform=from_engine(["pred", "label"]))},
        val_handlers=[
            guard,
            CheckpointSaver(".", {"net": network}, save_key_metric=True, key_metric_filename="best.pt"),
        ],
    )
    optimizer, handlers = torch.optim.Adam(network.parameters(), 0.1), [guard, ValidationHandler(1, evaluator)]
    SupervisedTrainer(
        "cpu", 4, shuffled(dataset(training)), network, optimizer, cross_entropy, train_handlers=handlers
    ).run()


def lightning_trainer(training, validation):
    import lightning

    from monai_nanguard.lightning import NanGuardCallback

    class Segmenter(lightning.LightningModule):
        def training_step(self, batch):
            return cross_entropy(self.network(batch["image"]), batch["label"])

        def validation_step(self, batch):
            self.log("val_loss", self.training_step(batch).item(), batch_size=1)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

    module, best = Segmenter(), lightning.pytorch.callbacks.ModelCheckpoint(".", "best", monitor="val_loss")
    module.network, best.FILE_EXTENSION = make_network(), ".pt"
    quiet = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=4, callbacks=[best, NanGuardCallback(output_dir="run")], **quiet)
    trainer.fit(module, shuffled(dataset(training)), DataLoader(dataset(validation)))


def bundle(training, validation):
    def target(name, **arguments):
        return {"_target_": name, **arguments}

    def loader(cases, **options):
        return target(
            "DataLoader", dataset=target("CacheDataset", data=cases, transform="@steps", progress=False), **options
        )

    saver = target(
        "CheckpointSaver",
        save_dir=".",
        save_dict={"net": "@network"},
        save_key_metric=True,
        key_metric_filename="best.pt",
    )
    config = {
        "output_dir": "run",
        "network": target("tests.data.damaged.make_network"),
        "steps": [
            target("LoadImaged", keys=KEYS, ensure_channel_first=True),
            target("NormalizeIntensityd", keys="image"),
        ],
        "evaluator": target(
            "SupervisedEvaluator",
            device="cpu",
            network="@network",
            val_data_loader=loader(validation),
            postprocessing=target("AsDiscreted", keys="pred", threshold=0.0),
            key_val_metric={
                "dice": target("MeanDice", output_transform="$monai.handlers.from_engine(['pred', 'label'])")
            },
            val_handlers=[saver],
        ),
        "trainer": target(
            "SupervisedTrainer",
            device="cpu",
            max_epochs=4,
            network="@network",
            train_data_loader=loader(training, batch_size=2, shuffle=True),
            optimizer=target("torch.optim.Adam", params="$@network.parameters()", lr=0.1),
            loss_function=target("torch.nn.BCEWithLogitsLoss"),
            train_handlers=[target("ValidationHandler", validator="@evaluator", interval=1)],
        ),
        "run": ["$@trainer.run()"],
    }
    Path("config.json").write_text(json.dumps(config))
    Path("metadata.json").write_text("{}")
    workflow = GuardedWorkflow("config.json", logging_file=False)
    workflow.initialize()
    workflow.run()


@pytest.mark.parametrize("kind", ["truncated", "missing", "nan", "blank"])
@pytest.mark.parametrize("fit", [script, step_function, engine, lightning_trainer, bundle])
def test_the_best_checkpoint_is_there_and_both_files_are_named(fit, kind):
    training, validation = write_cases(12), write_cases(4, "val")
    files = damage(training[5]["image"], kind), damage(validation[0]["image"], kind)
    fit(training, validation)
    assert has_learned("best.pt")
    records = "".join(file.read_text() for file in Path("run").glob("*.jsonl"))
    assert all(file in records for file in files)


@pytest.mark.parametrize("fit", [script, engine, lightning_trainer])
def test_a_validation_label_with_nan_does_not_cost_the_best_checkpoint(fit):
    validation = write_cases(4, "val")
    file = damage(validation[3]["label"], "nan")
    fit(write_cases(12), validation)
    assert has_learned("best.pt") and file in "".join(one.read_text() for one in Path("run").glob("*.jsonl"))


@pytest.mark.parametrize("use", [0, 1], ids=["training", "validation"])
@pytest.mark.parametrize("fit", [script, step_function, engine, lightning_trainer, bundle])
def test_a_wrong_folder_gives_the_programs_own_error(fit, use):
    cases = [write_cases(12), write_cases(12, "val")]
    cases[use] = [{**case, "image": f"elsewhere/{case['image']}"} for case in cases[use]]
    with pytest.raises(RuntimeError) as caught:
        fit(*cases)
    assert "FileNotFoundError" in str(caught.getrepr(style="line", chain=True).chain)


@pytest.mark.parametrize("kind", ["truncated", "missing", "nan", "all nan", "blank"])
def test_the_first_example_of_the_readme_as_it_is_printed(kind):
    readme, printed = Path(__file__).parents[2] / "README.md", {}
    exec(blocks_of(readme)[0], printed)
    training, validation = write_cases(12), write_cases(4, "val")
    damage(training[5]["image"], kind), damage(validation[0]["image"], kind)
    engine(training, validation, printed["guard"], lambda cases: Dataset(cases, printed["preprocessing"]))
    assert has_learned("best.pt")
