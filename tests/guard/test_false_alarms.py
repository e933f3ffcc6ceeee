"""What is legitimate must not be an incident, and what is not ours to catch must pass."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import SGD

from monai_nanguard import StepGuard
from tests.support import INF, NAN, is_finite, make_batches, make_net, make_step, state_of


@dataclass
class Result:
    value: object


ONE = torch.ones(2)


@pytest.mark.parametrize(
    "output",
    [
        None,
        "nan",
        1e39,
        10**400,
        np.ones(3),
        np.array(["a"]),
        torch.full((4,), 3e38),
        torch.full((4,), 6e4, dtype=torch.float16),
        torch.empty(0),
        torch.ones(2, dtype=torch.complex64),
        torch.eye(2).to_sparse(),
        {"loss": 1.0, "label": ONE * NAN, "dice": NAN},
        [{"pred": ONE, "label": ONE * NAN}, {"pred": ONE, "label": ONE}],
        {"image": ONE, "image_meta_dict": {"scl_slope": ONE * NAN}},
    ],
    ids=lambda output: type(output).__name__,
)
def test_legitimate_outputs(output):
    guard = StepGuard()
    assert guard(lambda: output)() is output
    assert guard.last_step_ok


@pytest.mark.parametrize(
    "output",
    [
        NAN,
        -INF,
        np.float32("nan"),
        np.array([1.0, INF]),
        torch.tensor([INF, -INF]),
        (ONE * NAN).bfloat16(),
        (1.0, [ONE, {"deep": ONE * NAN}]),
        Result(ONE * INF),
        {"loss": {"dice": NAN}},
        {"loss": 1.0, "pred": [ONE, ONE * INF]},
        {"g_loss": 1.0, "d_loss": NAN},
    ],
    ids=lambda output: type(output).__name__,
)
def test_bad_outputs(output):
    guard = StepGuard()
    assert guard(lambda: output)() is None
    assert guard.incident_count == 1


def test_output_transform_chooses_what_is_checked():
    step = StepGuard(output_transform=lambda output: output[0])(lambda *values: values)
    assert step(1.0, INF) == (1.0, INF)
    assert step(NAN, 1.0) is None


class Masked(nn.Linear):
    def __init__(self, cached):
        super().__init__(4, 4)
        self.register_buffer("mask", None if cached else self.build())

    def build(self):
        return torch.tensor([0, 0, 0, -INF])

    def forward(self, x):
        if self.mask is None:
            self.mask = self.build()
        return (super().forward(x) + self.mask).softmax(-1).mul(x).sum(1, keepdim=True)


@pytest.mark.parametrize("cached", [False, True])
def test_a_mask_buffer_is_no_fault(cached):
    net = Masked(cached)
    guard = StepGuard(snapshot_every=1)
    step = guard(make_step(net, SGD(net.parameters(), 0.01)))
    assert all(step(batch) is not None for batch in make_batches(4))
    assert guard.incident_count == 0


def test_huge_finite_weights_are_no_fault():
    net = make_net()
    net.unused = nn.ParameterList([torch.full((9,), 1e30)])
    net.forward = lambda x: net[4](net[0](x))
    assert StepGuard()(make_step(net, SGD(net.parameters(), 0.01)))(make_batches(1)[0]) is not None


def failing_step(net, error):
    def step(batch):
        net(batch[0])
        raise error

    return step


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("shapes cannot be multiplied"),
        ValueError("inference needs information on the nanometres"),
        ValueError("weight must lie in [0, inf)"),
        RuntimeError("infinite loop"),
        RuntimeError("cannot open /data/nan/case.nii or inf.txt"),
        KeyError("nan"),
        KeyboardInterrupt(),
    ],
    ids=repr,
)
def test_other_exceptions_pass_through_unchanged(error):
    guard = StepGuard()
    with pytest.raises(type(error)) as raised:
        guard(failing_step(make_net(), error))(make_batches(1)[0])
    assert raised.value is error
    assert guard.incident_count == 0


@pytest.mark.parametrize(
    "message",
    ["cls_logits is NaN or Inf.", "cannot convert float infinity to integer", "The total norm is non-finite, so"],
)
def test_a_raise_that_reports_non_finite_values_is_a_bad_step(message):
    guard = StepGuard()
    assert guard(failing_step(make_net(), ValueError(message)))(make_batches(1)[0]) is None
    assert "raised ValueError" in guard.incidents[0].evidence["symptom"]


def raises_in_two_lines(x: torch.Tensor) -> torch.Tensor:
    if x.log().isnan().any():
        raise ValueError("The logits hold NaN.\nHint: lower the rate.")
    return x


def asserts(x: torch.Tensor) -> torch.Tensor:
    assert not x.log().isnan().any(), "The logits hold NaN."
    return x


def calls_a_refusing_operator(x: torch.Tensor) -> torch.Tensor:
    return torch.multinomial(x.log(), 1)


@pytest.mark.parametrize("function", [raises_in_two_lines, asserts, calls_a_refusing_operator])
def test_a_scripted_raise_is_read_and_told_as_the_plain_one_is(function):
    plain, scripted = StepGuard(), StepGuard()
    assert plain(function)(-ONE) is None and scripted(torch.jit.script(function))(-ONE) is None
    assert scripted.incidents[0].evidence["symptom"] == plain.incidents[0].evidence["symptom"]
    assert scripted.incidents[0].origin.op == plain.incidents[0].origin.op == "log"


def test_cross_entropy_of_values_out_of_range_is_a_real_bug():
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        StepGuard()(nn.functional.binary_cross_entropy)(ONE * 2, ONE)


def test_any_raise_on_a_nan_batch_is_a_bad_step():
    net = make_net()
    assert StepGuard()(failing_step(net, IndexError("out of range")))(make_batches(1, {1})[0]) is None
    assert is_finite(state_of(net))


def test_an_interrupt_leaves_no_poisoned_buffers_for_a_checkpoint():
    net = make_net()
    with pytest.raises(KeyboardInterrupt):
        StepGuard()(failing_step(net, KeyboardInterrupt()))(make_batches(1, {1})[0])
    assert is_finite(state_of(net))


def test_labels_that_always_hold_nan_explain_nothing():
    net = make_net()

    def loss_function(pred, label):
        known = ~label.isnan()
        if label[1] > 50:
            raise RuntimeError("a real bug")
        return (pred[known] * label[known]).abs().sum().sqrt()

    guard = StepGuard()
    step = guard(make_step(net, SGD(net.parameters(), 0.01), loss_function))
    x, y = make_batches(1)[0]
    y[0] = NAN
    assert step((x, y)) is not None
    assert step((x, y * 0)) is None
    assert guard.incidents[0].cause == "unstable_op"
    with pytest.raises(RuntimeError, match="a real bug"):
        step((x, y + 100))
