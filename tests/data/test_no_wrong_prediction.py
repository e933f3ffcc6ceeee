"""No bad prediction and no other patient's prediction is ever written or returned."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from ignite.engine import Engine, Events
from monai.data import DataLoader, ThreadDataLoader
from monai.transforms import SaveImage, ThresholdIntensityd

from monai_nanguard import BadVolumeError, GuardedDataset, NanGuard, TrainingStopped, guard_training
from tests.data.damaged import damage, dataset, fit_inline, make_network, names, shuffled, write_cases

pytestmark = [pytest.mark.usefixtures("own_folder"), pytest.mark.filterwarnings("ignore")]
HIDE = ThresholdIntensityd("image", -9, cval=-9)


def write_scans(kind):
    scans = [{"image": case["image"]} for case in write_cases(6, "scan")]
    return scans, damage(scans[2]["image"], "nan" if kind == "hidden" else kind)


@pytest.mark.parametrize("trains", [False, True], ids=["alone", "after training"])
@pytest.mark.parametrize("kind", ["truncated", "nan", "hidden"])
@pytest.mark.parametrize("way", ["plain", "a thread", "no_grad inside", "GuardedDataset", "scripted forward"])
def test_an_inline_loop_raises_with_the_files_name_before_it_gets_the_prediction(way, kind, trains):
    (scans, file), network, predicted = write_scans(kind), make_network(), []
    data = dataset(scans, *[HIDE] * (kind == "hidden"))
    loader = (ThreadDataLoader if way == "a thread" else DataLoader)(
        GuardedDataset(data) if way == "GuardedDataset" else data
    )
    with pytest.raises(BadVolumeError, match=file), guard_training():
        if trains:
            fit_inline(shuffled(dataset(write_cases(4))), epochs=1, network=network)
        call = torch.jit.script(network.eval()).forward if way == "scripted forward" else network.eval()
        with torch.set_grad_enabled(way == "no_grad inside"):
            for batch in loader:
                with torch.no_grad():
                    call(batch["image"])
                predicted += names(batch)
    assert predicted == [scan["image"] for scan in scans[:2]]


@pytest.mark.parametrize("kind", ["truncated", "nan", "hidden"])
def test_an_engine_gives_the_other_cases_their_outputs_and_then_raises(kind):
    (scans, file), network, written = write_scans(kind), torch.jit.script(make_network()), []
    engine = Engine(torch.no_grad()(lambda engine, batch: network.forward(batch["image"]) > 0))
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: written.extend(names(engine.state.batch)))
    NanGuard().attach(engine, role="inference")
    with pytest.raises(TrainingStopped, match=file):
        engine.run(DataLoader(GuardedDataset(dataset(scans, *[HIDE] * (kind == "hidden"))), batch_size=2))
    assert written == [scan["image"] for scan in scans if scan["image"] != file]


@pytest.mark.parametrize("writer", ["MONAI", "nibabel"])
def test_no_mask_is_written_for_a_substitute(writer):
    cases, network = write_cases(5, "test"), make_network()
    file = damage(cases[2]["image"], "truncated")
    with pytest.raises(BadVolumeError, match=f"(?s){file}.*no image is written"), guard_training():
        fit_inline(shuffled(dataset(write_cases(4))), epochs=1, network=network)
        with torch.no_grad():
            for index, batch in enumerate(DataLoader(dataset(cases))):
                mask = (network(batch["image"])[0] > 0).float()
                if writer == "MONAI":
                    SaveImage(print_log=False)(mask, filename=f"pred_{index}")
                else:
                    nib.save(nib.Nifti1Image(mask.numpy(), np.eye(4)), f"pred_{index}.nii.gz")
    assert sorted(path.name for path in Path().glob("pred_*")) == ["pred_0.nii.gz", "pred_1.nii.gz"]


@pytest.mark.parametrize("has_optimizer", [False, True])
def test_a_script_that_only_evaluates_fails(has_optimizer):
    cases, network = write_cases(5), make_network().eval()
    file = damage(cases[2]["image"], "nan")
    with pytest.raises((BadVolumeError, TrainingStopped), match=file), guard_training(), torch.no_grad():
        _ = has_optimizer and torch.optim.Adam(network.parameters())
        for batch in DataLoader(dataset(cases)):
            assert network(batch["image"]).isfinite().all()


def test_a_bad_prediction_from_a_finite_input_is_only_an_alert_in_a_program_that_trains():
    network, broken = make_network(), make_network().eval()
    broken.weight.data.fill_(torch.inf)
    with guard_training() as guard:
        fit_inline(shuffled(dataset(write_cases(4))), epochs=1, network=network)
        with torch.no_grad():
            for batch in DataLoader(dataset([{"image": "case_00.nii.gz"}])):
                broken(batch["image"])
    assert [alert.evidence["phase"] for alert in guard.alerts] == ["prediction"]


def test_a_job_that_fits_each_case_gets_no_other_case():
    cases, fitted = write_cases(6), []
    file = damage(cases[3]["image"], "truncated")
    with pytest.raises(BadVolumeError, match=file), guard_training():
        for batch in shuffled(dataset(cases), batch_size=1, shuffle=False):
            fitted += fit_inline([batch])[0]
    assert fitted == [case["image"] for case in cases[:3]]


def test_a_look_at_the_first_batch_before_the_optimizer_exists_does_not_end_the_script():
    cases = write_cases(6)
    file = damage(cases[0]["image"], "truncated")
    with guard_training():
        assert file not in names(next(iter(DataLoader(dataset(cases), batch_size=2))))
        with pytest.raises(BadVolumeError, match=file):
            list(DataLoader(dataset(cases), batch_size=2))
        with pytest.raises(BadVolumeError, match=file):
            make_network().eval()(next(iter(DataLoader(dataset(cases))))["image"])
