"""Explaining a bad step on a device: its memory, and the work that a replay cannot see."""

import ctypes
import gc
import threading

import pytest
import torch
from monai.losses import DiceCELoss
from torch import nn

from monai_nanguard import StepGuard
from tests.explain.faults import Apply
from tests.support import INF, NAN

mse = nn.functional.mse_loss


def batch_of(side=8):
    image = torch.rand(2, 1, side, side, generator=torch.Generator().manual_seed(0))
    return {"image": image, "label": image.round(), "name": ["a", "b"]}


def guarded(net, device, loss=mse, amp=False):
    net.to(device)
    optimizer, guard = torch.optim.Adam(net.parameters()), StepGuard()
    scaler = torch.amp.GradScaler(device.type, 8.0, enabled=amp)

    @guard
    def step(batch):
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16, enabled=amp):
            value = loss(net(batch["image"].to(device)), batch["label"].to(device))
        scaler.scale(value).backward()
        scaler.step(optimizer)
        scaler.update()
        return value.item()

    return step, guard


def only_incident(*arguments, batch=None):
    step, guard = guarded(*arguments)
    step(batch or batch_of())
    (incident,) = guard.incidents
    return incident


def failing():
    return Apply(lambda x: (x * 0).log() * 0)


class CopyByPointer(torch.autograd.Function):
    """Fills a new tensor unseen, as a Triton kernel does."""

    @staticmethod
    def forward(context, x):
        out = torch.empty_like(x)
        ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
        return out

    @staticmethod
    def backward(context, gradient):
        return gradient


@pytest.mark.parametrize("order", [1, -1], ids=["after the fault", "before it"])
def test_a_kernel_that_writes_by_pointer_is_not_blamed(device, order):
    if device.type == "cuda":
        pytest.skip("The host cannot write to this device's memory.")
    layers = [failing(), Apply(CopyByPointer.apply)][::order]
    incident = only_incident(nn.Sequential(nn.Conv2d(1, 1, 1), *layers), device)
    assert (incident.cause, incident.origin.op) == ("unstable_op", "log")


class OnAThread(nn.Sequential):
    def forward(self, x):
        results = []
        worker = threading.Thread(target=lambda: results.append(nn.Sequential.forward(self, x)))
        worker.start()
        worker.join()
        return results[0] + 0


def test_work_on_another_thread_gets_no_origin_and_its_advice_finds_one(device):
    incident = only_incident(OnAThread(nn.Conv2d(1, 1, 1), failing()), device)
    assert (incident.cause, incident.origin) == ("unknown", None) and "the step's own thread" in incident.advice
    assert only_incident(nn.Sequential(nn.Conv2d(1, 1, 1), failing()), device).origin.op == "log"


class TwoReplicas(nn.DataParallel):
    """Runs torch's own threads, for which torch would otherwise need two GPUs."""

    def forward(self, x):
        self.device_ids = [0, 0]
        return torch.cat(self.parallel_apply([self.module] * 2, [(part,) for part in x.chunk(2)], [{}, {}]))


def test_the_replicas_of_data_parallel_are_replayed_in_turn(counters, device):
    threads = []
    net = nn.Sequential(nn.Conv2d(1, 1, 1), Apply(lambda x: threads.append(threading.current_thread()) or x), failing())
    incident = only_incident(TwoReplicas(net), device)
    assert (incident.origin.op, incident.origin.module) == ("log", "module.2")
    assert [thread is threading.current_thread() for thread in threads] == [False, False, True, True]


@torch.library.custom_op("nanguard_tests::padded_attention", mutates_args=())
def padded_attention(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """As CUDA's memory-efficient kernel, it pads its logsumexp with Inf."""
    return x * 1, nn.functional.pad(x.flatten(1).logsumexp(1), (0, 30), value=INF)


@torch.library.custom_op("nanguard_tests::padded_attention_backward", mutates_args=())
def padded_attention_backward(gradient: torch.Tensor, logsumexp: torch.Tensor) -> torch.Tensor:
    return gradient * 1


padded_attention.register_autograd(
    lambda context, gradient, _: padded_attention_backward(gradient, *context.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1]),
)


def test_the_padded_logsumexp_of_fused_attention_is_no_origin(device):
    net = nn.Sequential(nn.Conv2d(1, 1, 1), Apply(lambda x: padded_attention(x)[0]))
    incident = only_incident(net, device, lambda pred, label: mse(pred, label) + (pred * 0).sqrt().sum())
    assert incident.origin.op == "SqrtBackward0"


@pytest.mark.parametrize(
    "loss",
    [DiceCELoss(to_onehot_y=True, softmax=True), lambda p, y: nn.BCELoss()(p[:, :1].sigmoid(), y)],
    ids=["one_hot", "binary_cross_entropy"],
)
def test_the_replay_of_a_nan_label_reaches_no_kernel_that_asserts(counters, device, loss):
    batch = batch_of()
    batch["label"][1, 0, 0, 0] = NAN
    incident = only_incident(nn.Conv2d(1, 2, 1), device, loss, batch=batch)
    assert (incident.cause, incident.files, counters.dead) == ("bad_input", ["b"], 0)


@pytest.mark.parametrize(
    ("cause", "amp", "spoil", "term"),
    [
        ("precision", True, None, lambda pred: (pred.abs() + 1) * 1e3 * 1e3),
        ("unstable_op", True, None, lambda pred: (pred * 0).log()),
        ("unstable_op", False, None, lambda pred: (pred * 0).sqrt()),
        ("blank_input", False, lambda batch: batch["image"][1].zero_(), None),
        ("bad_input", False, lambda batch: batch["label"][1, 0, 0].fill_(NAN), None),
        ("bad_input", False, lambda batch: batch["image"][1, 0, 0].fill_(1e30), None),
    ],
)
def test_explaining_needs_at_most_a_fifth_more_memory_than_a_healthy_step(counters, device, cause, amp, spoil, term):
    torch.manual_seed(0)
    terms = [lambda pred: pred]
    layers = [layer for _ in range(8) for layer in (nn.ReLU(), nn.Conv2d(8, 8, 1))]
    check = Apply(lambda x: x + 0 / x.flatten(1).amax(1).view(-1, 1, 1, 1))
    net = nn.Sequential(check, nn.Conv2d(1, 8, 3, padding=1), *layers, nn.Conv2d(8, 1, 1))
    step, guard = guarded(net, device, lambda pred, label: mse(terms[-1](pred).float(), label), amp)
    for _ in range(2):
        step(batch_of(64))
    healthy, batch = counters.peak, batch_of(64)
    spoil(batch) if spoil else terms.append(term)
    gc.collect()
    counters.reset()
    step(batch)
    assert [incident.cause for incident in guard.incidents] == [cause]
    assert counters.peak <= 1.2 * healthy, counters.peak / healthy
