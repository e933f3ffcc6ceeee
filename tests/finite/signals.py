"""Measures the signals of a run's steps in the plainest way, without a guard."""

import math

import torch


class Meter:
    """`measure(number, batch)` does one step, and gives the fields of its `Signals`."""

    def __init__(self, run):
        self.run, self.gradients = run, {}
        for index, optimizer in enumerate(run.optimizers):
            optimizer.register_step_pre_hook(lambda *_, index=index: self.before_update(index))
        self.weights = list(run.network.parameters())
        self.variances = {name: value for name, value in run.network.named_buffers() if name.endswith("running_var")}

    def before_update(self, index):
        gradients = [one.grad for one in self.run.optimizers[index].param_groups[0]["params"] if one.grad is not None]
        norms = torch.stack(torch._foreach_norm(gradients)).tolist()
        self.gradients[f"optimizer {index}"] = math.hypot(*norms)
        self.tensors, self.zeros = self.tensors + len(norms), self.zeros + norms.count(0)

    def flat_weights(self):
        return torch.cat([one.detach().flatten() for one in self.weights])

    def measure(self, number, batch):
        run, before, scale = self.run, self.flat_weights(), self.run.scaler.get_scale()
        self.gradients, self.tensors, self.zeros = {}, 0, 0
        loss = float(run.step(batch))
        group = run.optimizer.param_groups[0]
        return {
            "step": number,
            "loss": loss,
            "gradients": self.gradients,
            "update": float((self.flat_weights() - before).norm() / before.norm()) if self.gradients else None,
            "variances": {name: float(value.norm()) for name, value in self.variances.items()},
            "lr": group["lr"],
            "scheduled": "initial_lr" in group,
            "overflow": run.scaler.get_scale() < scale,
            "loss_scale": scale if run.scaler.is_enabled() else None,
            "tensors": self.tensors,
            "zero_tensors": self.zeros,
            "empty_target": not batch["label"].any(),
        }


def record(run):
    meter = Meter(run)
    for number in range(1, run.steps + 1):
        run.prepare(number)
        yield meter.measure(number, run.batch(number))
