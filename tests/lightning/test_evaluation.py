"""Lightning's validate, test and predict, and the validations of fit."""

import math

import lightning.pytorch as pl
import pytest
import torch
from monai.metrics import MSEMetric
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanAbsoluteError, MeanSquaredError, MetricCollection, SpearmanCorrCoef

from monai_nanguard import TrainingStopped, guard_training
from monai_nanguard.incidents.files import read_runs
from monai_nanguard.lightning import NanGuardCallback
from tests.handlers.volumes import apart_from, blamed, make_loader, make_segmenter, write_cases
from tests.support import NAN, actions, make_batches, make_net

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
mse = nn.functional.mse_loss


class Model(pl.LightningModule):
    """Its validation hides NaN behind a threshold, returns nothing, and collects results in all the usual ways."""

    def __init__(self):
        super().__init__()
        self.net, self.error, self.monai_error, self.collected = make_net(), MeanAbsoluteError(), MSEMetric(), []

    def training_step(self, batch, index):
        loss = mse(self.net(batch[0]), batch[1])
        self.log("train", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, index, dataloader_idx=0):
        pred = (self.net(batch[0]) > 0).float()
        self.error.update(pred, batch[1])
        self.monai_error(pred, batch[1])
        self.collected.append(pred)
        self.log_dict({"val_loss": mse(pred, batch[1]), "dice": NAN if index == 0 else 1.0})

    def on_validation_epoch_end(self):
        count = float(len(torch.cat(self.collected)))
        self.log_dict({"mae": self.error.compute(), "mse": self.monai_error.aggregate(), "count": count})
        self.error.reset(), self.monai_error.reset(), self.collected.clear()

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    def predict_step(self, batch, index):
        return (self.net(batch[0]) > 0).float()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.01)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"}}


def trainer_with(*callbacks, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    saves = any(isinstance(callback, pl.callbacks.ModelCheckpoint) for callback in callbacks)
    return pl.Trainer(**{**quiet, **options}, callbacks=list(callbacks), enable_checkpointing=saves)


def loader_of(nan=(), nan_labels=(), leave_out=(), size=24, **options):
    images, labels = make_batches(1, size=size)[0]
    images[list(nan), 0], labels[list(nan_labels)] = NAN, NAN
    kept = [index for index in range(size) if index not in leave_out]
    return DataLoader(TensorDataset(images[kept], labels[kept]), **{"batch_size": 4, **options})


def scores(results):
    return {name: pytest.approx(value) for name, value in results.items() if not name.startswith("dice")}


@pytest.mark.parametrize("stage", ["validate", "test"])
def test_a_hidden_nan_voids_the_scores(stage):
    guard = NanGuardCallback(bad_cases="void")
    trainer = trainer_with(guard)
    (results,) = getattr(trainer, stage)(Model(), loader_of(nan=[5]), verbose=False)
    assert set(results) == {"val_loss", "dice", "mae", "mse", "count"}
    assert all(map(math.isnan, [*results.values(), *trainer.callback_metrics.values()]))
    assert actions(guard) == [(2, "voided")]


@pytest.mark.parametrize("stage", ["validate", "test"])
@pytest.mark.parametrize("damage", [{}, {"nan": [0, 9]}, {"nan_labels": [0, 9]}])
def test_the_scores_are_those_of_the_other_cases(stage, damage):
    guard = NanGuardCallback(bad_cases="exclude")
    (results,) = getattr(trainer_with(guard), stage)(Model(), loader_of(**damage), verbose=False)
    (expected,) = getattr(trainer_with(), stage)(Model(), loader_of(leave_out=[0, 9] if damage else ()), verbose=False)
    assert results.pop("nanguard_excluded", 0) == guard.incident_count == 2 * bool(damage)
    assert scores(results) == {name: value for name, value in expected.items() if name != "dice"}


def test_a_fault_in_the_second_loader_voids_the_first_one_too():
    results = trainer_with(NanGuardCallback(bad_cases="void")).validate(
        Model(), [loader_of(), loader_of(nan=[1])], verbose=False
    )
    assert math.isnan(results[0]["val_loss/dataloader_idx_0"])


def test_a_truncated_file_is_left_out_of_the_sanity_check_and_of_each_validation(tmp_path):
    class Segmenter(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = make_segmenter()

        def training_step(self, batch):
            return mse(self.net(batch["image"])[:, :1], batch["label"])

        def validation_step(self, batch):
            self.log("val", self.training_step(batch).item(), batch_size=len(batch["image"]))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def score(cases, *callbacks):
        trainer = trainer_with(*callbacks, max_epochs=2)
        trainer.fit(Segmenter(), make_loader(cases[-2:]), make_loader(cases, batch_size=2))
        return trainer.callback_metrics["val"].item()

    cases, guard = write_cases(tmp_path, 6, truncated=[0]), NanGuardCallback(bad_cases="exclude")
    assert score(cases, guard) == pytest.approx(score(apart_from(cases, {0})))
    assert blamed(guard) == [("excluded", "image_0.nii.gz")]


@pytest.mark.parametrize("nan", [range(5, 18), range(24)])
@pytest.mark.parametrize("bad_cases", ["void", "exclude"])
def test_only_what_monitors_a_void_validation_is_passed_over(nan, bad_cases, tmp_path):
    savers = {
        name: pl.callbacks.ModelCheckpoint(tmp_path / name, monitor=monitor, save_last=name == "best")
        for name, monitor in {"best": "mae", "train": "train", "plain": None}.items()
    }
    guard, model = NanGuardCallback(max_consecutive=2, bad_cases=bad_cases), Model()
    trainer = trainer_with(*savers.values(), pl.callbacks.EarlyStopping("val_loss"), guard, max_epochs=3)
    with pytest.raises(TrainingStopped, match="iteration 18: no validation counted"):
        trainer.fit(model, loader_of(), loader_of(nan=nan))

    assert trainer.current_epoch == 3 and [i.action for i in guard.incidents] == ["voided"] * 3
    assert [file.name for file in (tmp_path / "best").iterdir()] == ["last.ckpt"]
    for file in (savers["best"].last_model_path, savers["train"].best_model_path, savers["plain"].best_model_path):
        assert torch.load(file, weights_only=False)["global_step"] == 18
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.01


def test_the_next_good_validation_is_monitored_again(tmp_path):
    class Changing(Model):
        def val_dataloader(self):
            return loader_of(nan=[5] if self.current_epoch != 1 else ())

    saver, guard = pl.callbacks.ModelCheckpoint(tmp_path, monitor="mae"), NanGuardCallback(policy="stop")
    trainer = trainer_with(saver, guard, max_epochs=3, reload_dataloaders_every_n_epochs=1)
    trainer.fit(Changing(), loader_of())
    assert trainer.current_epoch == 3 and saver.best_model_path.endswith("epoch=1-step=12.ckpt")
    assert "_save_topk_checkpoint" not in vars(saver)


@pytest.mark.parametrize("interval", ["batch", "epoch"])
@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_writer_gets_the_other_predictions_with_their_indices(interval, batch_size):
    class Writer(pl.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, indices, *_):
            written.update(zip(indices, prediction.flatten().tolist(), strict=True))

        def write_on_epoch_end(self, trainer, module, predictions, indices):
            for pair in zip(predictions, indices[0], strict=True):
                self.write_on_batch_end(trainer, module, *pair)

    written, guard = {}, NanGuardCallback(raise_on_stop=True)
    with pytest.raises(TrainingStopped, match="2 of 24 cases got no output"):
        trainer_with(Writer(interval), guard).predict(Model(), loader_of(nan=[5, 23], batch_size=batch_size))
    expected = torch.cat(trainer_with().predict(Model(), loader_of())).flatten().tolist()
    assert written == {index: value for index, value in enumerate(expected) if index not in (5, 23)}


def test_the_policy_stop_ends_a_prediction():
    guard = NanGuardCallback(policy="stop")
    assert len(trainer_with(guard).predict(Model(), loader_of(nan=[9]))) == 2 and guard.stopped


def test_a_failure_of_the_model_is_explained():
    model, guard = Model(), NanGuardCallback(bad_cases="exclude")
    model.net[1].running_var.fill_(0), setattr(model.net[1], "eps", 1e-45)
    model.net[1].weight.data.fill_(1e30)
    trainer_with(guard).validate(model, loader_of(), verbose=False)
    (incident,) = guard.incidents
    assert incident.action == "voided" and incident.origin.module.endswith("net.1")


def test_torchmetrics_forget_a_bad_training_step():
    class Measured(Model):
        def __init__(self):
            super().__init__()
            self.metrics = MetricCollection([MeanSquaredError(), MeanAbsoluteError(), SpearmanCorrCoef()])

        def training_step(self, batch, index):
            pred = self.net(batch[0])
            self.metrics(pred.detach().flatten(), batch[1].flatten())
            self.error.update(pred.detach(), batch[1])
            return mse(pred, batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    def measured(loader, *callbacks):
        model = Measured()
        trainer_with(*callbacks, max_epochs=1, limit_val_batches=0).fit(model, loader)
        return model.metrics.compute(), model.error.compute(), model.error.update_count

    batches = DataLoader(list(loader_of(nan=[0, 9])), batch_size=None)  # Whole batches get no substitute.
    assert measured(batches, NanGuardCallback()) == measured(loader_of(leave_out=[0, 1, 2, 3, 8, 9, 10, 11]))


@pytest.mark.parametrize("stage", ["fit", "sanity", "validate", "predict"])
def test_the_records_say_what_a_run_died_of(stage, tmp_path):
    class Dying(Model):
        def validation_step(self, *args):
            raise RuntimeError("no anchors")

        predict_step = validation_step

    trainer = trainer_with(NanGuardCallback(output_dir=tmp_path), num_sanity_val_steps=int(stage == "sanity"))
    with pytest.raises(RuntimeError, match="no anchors"):
        if stage in ("fit", "sanity"):
            trainer.fit(Dying(), loader_of(), loader_of())
        getattr(trainer, stage)(Dying(), loader_of())
    assert [run.tally.died_of for run in read_runs(tmp_path)] == ["RuntimeError: no anchors"]


def test_guard_training_guards_a_trainer_that_knows_nothing_of_it():
    with guard_training() as guard:
        (results,) = trainer_with().validate(Model(), loader_of(nan=[3]), verbose=False)
    assert results["count"] == 23 and actions(guard) == [(1, "excluded")]


def test_the_newer_options_apply(tmp_path):
    class Named(Model):
        def training_step(self, batch, index):
            return super().training_step((batch["x"], batch["y"]), index)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    heard, data = [], [{"x": x, "y": y, "who": list("abcdef")} for x, y in make_batches(2, {1, 2})]
    options = {"output_dir": tmp_path, "name_key": "who", "on_incident": heard.append, "raise_on_stop": False}
    guard = NanGuardCallback(**options)
    trainer_with(guard, max_epochs=1, limit_val_batches=0).fit(Named(), DataLoader(data, batch_size=None))
    assert heard == guard.incidents and blamed(guard) == [("skipped", "b"), ("stopped", "b")]
    assert guard.metrics == {"skipped": 1, "rolled_back": 0, "alerts": 0, "lr_factor": 1}
    Named().load_state_dict(torch.load(tmp_path / "last_good.pt", weights_only=True)["networks"][0])


class Counting(Model):
    def on_validation_epoch_start(self):
        self.cases, self.total, self.by_name = 0, torch.zeros(()), {"all": []}

    def validation_step(self, batch, index):
        errors = (self.net(batch[0]) - batch[1]).abs()
        self.cases += len(errors)
        self.total += errors.sum()
        self.by_name["all"].append(errors)
        self.by_name.setdefault("later", []).append(errors)
        return errors.mean()

    def on_validation_epoch_end(self):
        self.log_dict({name: torch.cat(errors).mean() for name, errors in self.by_name.items()})
        self.log_dict({"cases": float(self.cases), "total": self.total})


@pytest.mark.parametrize("case", [1, 9])
def test_an_excluded_case_is_taken_out_of_sums_and_dictionaries(case):
    guarded = trainer_with(NanGuardCallback(bad_cases="exclude"))
    (results,) = guarded.validate(Counting(), loader_of(nan_labels=[case]), verbose=False)
    (expected,) = trainer_with().validate(Counting(), loader_of(leave_out=[case]), verbose=False)
    assert results == {**scores(expected), "nanguard_excluded": 1}
