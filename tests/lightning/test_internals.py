"""The private parts of Lightning that the guard relies on. If this fails after an upgrade, fix internals.py."""

import importlib
import re
from pathlib import Path

import pytest

import monai_nanguard
from monai_nanguard import NanGuardError
from monai_nanguard.lightning import NanGuardCallback, internals
from tests.lightning.test_evaluation import Model, loader_of, trainer_with
from tests.support import actions, warnings_in

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_all_the_parts_are_there(package):
    pl = importlib.import_module(package)
    trainer = pl.Trainer(accelerator="cpu", logger=False)
    internals.require_training(trainer)
    assert all(internals.evaluation_loop(trainer, stage) for stage in ("fit", "validate", "test", "predict"))
    assert internals.save_only_last([], pl.callbacks.ModelCheckpoint())
    assert len(internals.metric_counters(Model().error)) == 3


def test_without_a_part_of_training_fit_is_refused(monkeypatch):
    trainer = trainer_with(NanGuardCallback())
    monkeypatch.delattr(type(trainer.fit_loop), "_should_accumulate")
    with pytest.raises(NanGuardError, match="has no fit_loop._should_accumulate.*Upgrade"):
        trainer.fit(Model(), loader_of())


def test_without_a_part_of_validation_training_is_still_guarded(monkeypatch, caplog):
    monkeypatch.setattr(internals, "EVALUATION_PARTS", ("_renamed",))
    guard = NanGuardCallback()
    trainer_with(guard, max_epochs=1).fit(Model(), loader_of(nan=[5]), loader_of(nan=[5]))
    assert actions(guard) == [(2, "skipped")] and "validation is not guarded" in warnings_in(caplog)[0]


def test_no_other_file_touches_them():
    private = re.compile(r"(fit|epoch|val|predict)_loop|(trainer|module|strategy|metric|callback)\._[a-z]")
    files = (Path(monai_nanguard.__file__).parent / "lightning").glob("*.py")
    assert [file.name for file in files if private.search(file.read_text())] == ["internals.py"]
