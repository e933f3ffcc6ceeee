"""An incident says only what was shown."""

import gc
import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from monai import transforms as mt
from monai.data import DataLoader, Dataset, MetaTensor, PersistentDataset, list_data_collate
from torch import nn
from torch.distributions import Normal
from torch.optim import SGD

from monai_nanguard import StepGuard, trace_transforms
from monai_nanguard.batches.batch import Arguments, Batch
from monai_nanguard.report.training import write_report
from tests.explain.faults import Apply
from tests.explain.task import Task, cases, mse, small_net
from tests.explain.test_advice import at_step, mark, plus, set_to, unset_bias, when_odd
from tests.support import INF, NAN, warnings_in
from tests.transforms.cases import write_case


def first(task, **changes):
    return replace(task, epochs=1, **changes).train()[0].incidents[0]


def masked(pred, label):
    known = label.isfinite()
    return mse(pred[known], label[known]) + (pred * 0 + 1 - when_odd(label, 1.0)).sqrt().mean()


@pytest.mark.parametrize("value", [NAN, INF])
def test_a_target_whose_nan_the_loss_leaves_out_is_not_blamed(value):
    incident = first(Task(loss=masked, spoil=lambda batch: (mark(batch), set_to("label", value)(batch))))
    assert (incident.cause, incident.origin.op) == ("unstable_op", "SqrtBackward0")


def test_an_input_whose_nan_was_harmless_before_is_blamed_only_where_it_is_not():
    def with_nan(batch):
        set_to("image", NAN)(batch)
        return batch

    cropping = Apply(lambda x: torch.cat([x[..., :1, :].nan_to_num(), x[..., 1:, :]], 2))
    task = Task(network=lambda: nn.Sequential(cropping, small_net()), loss=masked, prepare=with_nan)
    assert first(task, spoil=mark).cause == "unstable_op"
    assert first(task, spoil=set_to("image", NAN, (0, 0, 3, 3))).cause == "bad_input"


def checked(pred, label):
    assert label.isfinite().all(), "bad label"
    return mse(pred, label)


@pytest.mark.parametrize(
    "loss",
    [
        mse,
        checked,
        lambda pred, label: mse(pred, torch.from_numpy(label.numpy() * 1)),
        lambda pred, label: pred.mean() * nn.functional.one_hot(label.long(), 7).sum(),
        lambda pred, label: pred.mean() * label.mean().item(),
    ],
    ids=["directly", "an assertion", "NumPy", "a cast to an index", "a Python number"],
)
def test_a_target_is_blamed_by_whatever_way_its_nan_reaches_the_result(loss):
    guard, _ = Task(loss=loss, spoil=set_to("label", NAN), epochs=4).train()
    assert [(one.cause, one.files, one.origin) for one in guard.incidents] == [("bad_input", ["case_7_1"], None)] * 4
    assert "repeat" in guard.incidents[-1].evidence["experiments"]["replay"]


def test_without_a_replay_a_target_is_named_and_not_blamed():
    incident = first(Task(spoil=set_to("label", NAN), options={"explain": False}))
    assert (incident.cause, incident.files) == ("unknown", ["case_7_1"])
    assert "1 NaN among 64 values of 'label'" in str(incident) and "mask them before the loss" in incident.advice


def test_a_key_of_unknown_use_is_not_simply_filled():
    guard = StepGuard()
    guard(lambda batch: batch["dose"].sum())({"dose": torch.tensor([[1.0, 2.0, NAN]])})
    assert "If 'dose' is a target" in guard.incidents[0].advice


def test_a_bad_moment_is_blamed_and_not_the_weight_that_it_spoiled():
    spoil = at_step(5, lambda net, optimizer: optimizer.state[net[1].weight]["exp_avg_sq"].fill_(NAN))
    assert first(Task(before_step=spoil)).evidence["finding"] == (
        "The optimizer's state is not finite: Adam's exp_avg_sq of 1.weight. Its update carried that into 1.weight."
    )


def test_a_bad_weight_is_from_the_start_or_from_a_load():
    assert "0.bias. It was so at the start of the run" in str(first(Task(network=unset_bias)))
    loaded = first(Task(before_step=at_step(5, lambda net, _: net.load_state_dict(unset_bias().state_dict()))))
    assert "0.bias. No update did that, so it came from a load" in str(loaded) and "start" not in str(loaded)


class Average(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(()))

    def forward(self, x):
        self.level += x.detach().mul(0).log().mean()
        return x


@pytest.mark.parametrize(("explain", "cause"), [(True, "unstable_op"), (False, "corrupt_state")])
def test_a_buffer_that_this_step_spoiled_is_not_said_to_have_been_bad_before(explain, cause):
    incident = first(Task(network=lambda: small_net(Average()), options={"explain": explain}))
    assert incident.cause == cause and "This step's forward pass made 1.level non-finite" in str(incident)


@pytest.mark.parametrize("key", ["image", "label"])
@pytest.mark.parametrize("size", [1, 2])
def test_one_huge_sample_in_a_calm_run_is_no_divergence(key, size):
    task = Task(spoil=set_to(key, 1e25, (0, 0, 0, 0)), size=size)
    incident = first(task)
    assert (incident.cause, incident.files) == ("bad_input", ["case_7_0"])
    assert f"'{key}' reaches 1e+25" in str(incident) and "learning rate" not in incident.advice
    assert first(task, options={"explain": False}).cause == "unknown"


def test_one_huge_loss_that_moved_no_weight_makes_the_next_fault_no_divergence():
    def prepare(batch):
        return {**batch, "label": batch["label"] * (1e4 if "case_6_0" in batch["name"] else 1)}

    assert first(Task(loss=masked, spoil=mark, prepare=prepare)).cause == "unstable_op"


@pytest.mark.parametrize(
    "task", [plus(lambda p, z: z.log()), plus(lambda p, z: z.sqrt()), Task(spoil=set_to("image", NAN, (0, 0, 0, 0)))]
)
def test_batch_norm_on_one_ordinary_sample_is_not_mentioned(task, caplog):
    first(task, network=lambda: small_net(nn.BatchNorm2d(4)), size=1)
    assert "BatchNorm" not in caplog.text


@pytest.mark.parametrize(
    ("term", "op"),
    [
        (lambda zero: torch.linalg.cholesky(zero[:4].view(2, 2)), "linalg_cholesky"),
        (lambda zero: torch.linalg.inv(zero[:4].view(2, 2)), "linalg_inv"),
        (lambda zero: torch.tensor(np.linalg.inv(zero[:4].view(2, 2).detach().numpy())), "inv"),
        (lambda zero: Normal(zero, (zero - 200).exp()).log_prob(zero), "Normal"),
        (lambda zero: Normal(zero / zero, 1.0).log_prob(zero), "div"),
        (lambda zero: torch.linalg.cholesky(zero[:4].view(2, 2) / 0), "div"),
    ],
)
def test_a_numerical_exception_is_a_bad_step_with_its_line(term, op):
    task = Task(loss=lambda p, y: mse(p, y) + (term(p.flatten() * 0).sum() if when_odd(y, 1) else 0), spoil=mark)
    guard, error = task.train()
    assert [incident.iteration for incident in guard.incidents] == list(range(8, 96, 12)) and error < 0.05
    incident = guard.incidents[0]
    assert (incident.cause, incident.origin.op) == ("unstable_op", op)
    assert incident.origin.source == f"{__file__}:{term.__code__.co_firstlineno}"


@pytest.mark.parametrize("term", [lambda z: Normal(z, z - 1).mean, lambda z: torch.linalg.inv(z[:6].view(2, 3))])
def test_a_mistake_in_the_same_functions_is_not_caught(term):
    with pytest.raises((ValueError, RuntimeError), match="scale|square"):
        plus(lambda _, zero: term(zero)).train()


def test_a_stop_and_the_report_lead_with_the_cause_that_dominated(tmp_path, capsys):
    options = {"max_grad_norm": 1e30, "output_dir": tmp_path, "max_rollbacks": 8, "lr_backoff": 0.99}
    guard, _ = Task(optimizer=lambda parameters: SGD(parameters, 3.0), options=options, epochs=30).train()
    stop = guard.incidents[-1]
    assert (stop.action, stop.cause) == ("stopped", "divergence") and "max_grad_norm" not in stop.advice
    write_report(tmp_path, show=True)
    out = capsys.readouterr().out
    assert "rolled back: 8." in out and out.partition("Cause: ")[2].startswith("divergence")


def test_a_stop_that_was_not_replayed_takes_the_cause_of_the_steps_before_it():
    guard = StepGuard(policy="skip", max_consecutive=30)
    step = guard(lambda x, op: op(x).sum())
    with pytest.raises(Exception, match="Cause: unstable_op. It caused 10 of the 30 bad steps"):
        for op in [torch.log, torch.reciprocal] * 15:
            step(torch.tensor([0.0, 1.0]), op)
    assert guard.incidents[-1].evidence["own_cause"] == "unknown" and "clamp_min" in guard.incidents[-1].advice


def detector_run(count_of):
    """Every fifth batch has no positives. Returns the error at the end."""
    torch.manual_seed(0)
    net, guard = nn.Conv2d(1, 1, 1), StepGuard(finite_faults="ignore", snapshot_every=10**6)
    optimizer, scaler = torch.optim.Adam(net.parameters(), 0.1), torch.amp.GradScaler("cpu", 128.0)

    @guard
    def step(batch):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = (net(batch["image"]).float() - batch["label"]).square().sum() / count_of(batch["label"].sum())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    for number, batch in enumerate(cases(10) * 8):
        box = (batch["label"] - 5) * (number % 5 != 4)
        step({**batch, "image": batch["image"] - (batch["label"] - 5) + box, "label": box})
    return mse(net(batch["image"]), batch["label"] - 5).item()


def test_overflows_on_negatives_are_a_warning_with_files_and_a_fix_that_works(caplog):
    with caplog.at_level(logging.INFO, "monai_nanguard"):
        detector_run(lambda count: count + 5e-3)
        gc.collect()
        (warning,) = warnings_in(caplog)
        assert "scaler overflows had empty targets" in warning and "case_4_0, case_4_1, case_9_0" in warning
        assert "max(count, 1)" in warning
        caplog.clear()
        assert detector_run(lambda count: max(count, 1)) < 0.01
        gc.collect()
        assert not warnings_in(caplog)


def test_a_file_is_named_once_for_its_crops():
    case = {"image": MetaTensor(torch.full((1, 8, 8), NAN), meta={"filename_or_obj": "a.nii"})}
    crops = trace_transforms(mt.RandSpatialCropSamplesd("image", 4, 3), action="flag")(case)
    guard = StepGuard()
    guard(lambda batch: batch["image"].sum())(list_data_collate([crops]))
    text = str(guard.incidents[0])
    assert "Samples: a.nii (samples 0, 1, 2)\n" in text and text.count("Trace:") == 1


def test_an_argument_is_called_by_its_name():
    guard = StepGuard()
    guard(lambda scan, truth: (scan - truth).sum())(torch.rand(1, 3), torch.tensor([[1.0, NAN, 2.0]]))
    assert "values of 'truth'" in str(guard.incidents[0]) and "Do not fill 'truth'" in guard.incidents[0].advice


@pytest.mark.parametrize(
    ("names", "roles"),
    [
        ("a b", "input target"),
        ("x noise y", "input other target"),
        ("label image", "target input"),
        ("image_a image_b", "input input"),
        ("scan weights mask", "input other target"),
    ],
)
def test_the_second_argument_is_the_target_unless_the_names_say_otherwise(names, roles):
    batch = Batch(Arguments((name, torch.rand(2, 3)) for name in names.split()))
    assert [field.role for field in batch.fields] == roles.split()


@pytest.mark.filterwarnings("error:Corrupt cache")
@pytest.mark.parametrize("way", ["persistent cache", "worker"])
def test_the_file_of_a_trace_is_a_value_that_needs_no_metadata(way, tmp_path):
    folder = tmp_path / "St. Mary, key 'image': scans"
    folder.mkdir()
    case = write_case(folder, "a", "nan")
    traced = trace_transforms([mt.LoadImaged("image")], action="flag")
    dataset = Dataset([case], traced) if way == "worker" else PersistentDataset([case], traced, tmp_path / "cache")
    for _ in range(2):
        (batch,) = DataLoader(dataset, num_workers=way == "worker")
        guard = StepGuard()
        guard(lambda batch: batch["image"].sum())(
            {"image": batch["image"].as_subclass(torch.Tensor).clone(), "nanguard_trace": batch["nanguard_trace"]}
        )
        assert guard.incidents[0].samples[0].name == case["image"]
