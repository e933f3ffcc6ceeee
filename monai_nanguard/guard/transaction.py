"""One step as a transaction: run it, judge it at each optimizer and at its end, and say what happened."""

from __future__ import annotations

import math
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from monai_nanguard.explain.batch import Batch, batch_versions, is_small
from monai_nanguard.explain.experiments import last_line
from monai_nanguard.explain.traits import Measurement
from monai_nanguard.guard.gate import Gate, Ruling, noting_losses
from monai_nanguard.guard.gradients import Gradients
from monai_nanguard.guard.outputs import OutputWatch, reports_non_finite
from monai_nanguard.guard.parts import parameters_of
from monai_nanguard.guard.scaling import current_scale
from monai_nanguard.guard.scene import Scene
from monai_nanguard.guard.step import Step, Verdict
from monai_nanguard.incidents.records import some
from monai_nanguard.tensors.fused import Numbers, Probe, confirmed, non_finite, non_finite_kinds


class Transaction:
    """Judges one step. It reads from the device once per optimizer step, and once at the end.

    Attributes:
        open_gradients: The gradients that no gate has seen, as in the middle of an accumulation window.
        open_overflow: Whether those overflowed under a scaler.
    """

    def __init__(self, scene: Scene, step: Step, abort: bool = False) -> None:
        self._scene, self._parts, self._step = scene, scene.parts, step
        self._abort = abort
        self._probe = Probe()
        self._outputs = OutputWatch(self._probe)
        self._losses: list[Tensor] = []
        self._vetoed = False
        self.verdict = Verdict()
        self.open_gradients: Gradients | None = None
        self.open_overflow = False

    def observe(self) -> None:
        """Look at the outputs so far, before something such as postprocessing changes them."""
        self._outputs.observe(self._step.peek())

    def run(self, lr_factor: float) -> None:
        """Do the step. An exception passes through unless it is the sign of a bad step."""
        verdict, options = self.verdict, self._scene.options
        gate = Gate(self._parts, self._judge, lr_factor, self._adopt if self._parts.training else None)
        versions = batch_versions(self._step.batch)
        try:
            with gate.installed(), ExitStack() as stack:
                if options.repair_gradients:
                    stack.enter_context(noting_losses(self._losses))
                for scaler in self._parts.scalers:
                    stack.enter_context(noting_losses(self._losses, scaler, "scale"))
                verdict.output = self._step.call()
        except Exception as error:
            self._read()
            known = self._vetoed or self._outputs.faults
            if not (known or reports_non_finite(error) or self._scene.bad_fields(self._step.batch)):
                raise
            verdict.error = error
            verdict.symptoms.append(f"the step raised {type(error).__name__}: {last_line(error).rstrip('.')}")
        else:
            self._outputs.observe((options.output_transform or self._step.judged)(verdict.output))
        verdict.updated = gate.updated
        verdict.changed_batch = versions != batch_versions(self._step.batch)

    def _adopt(self, optimizer: Optimizer) -> bool:
        return self._scene.adopt(optimizer, self.verdict.reached)

    def _read(self) -> None:
        self._probe.read()
        self._outputs.settle()

    def _judge(self, optimizer: Optimizer, loss: Any, refused: bool) -> Ruling:
        verdict = self.verdict
        verdict.reached.append(optimizer)
        dropped = self._scene.windows.close(optimizer)
        if self._vetoed:
            return Ruling.VETO
        self.observe()
        if self._scene.options.output_transform is None:
            self._outputs.observe({"loss": loss})
        gradients = Gradients(() if refused else parameters_of(optimizer), self._probe)
        # A scaler hands a fused optimizer the scaled gradients, with these two.
        found_inf, scale = (self._copy(getattr(optimizer, name, None)) for name in ("found_inf", "grad_scale"))
        self._read()
        overflow = refused or bool(found_inf and found_inf.values[0])
        if not overflow:
            if scale:
                gradients.allow_for_scale(scale.values[0])
            gradients = self._check(gradients)
        bad = bool(verdict.symptoms or self._outputs.faults) or self._abort
        bad, overflow, dropped = self._scene.ranks.any(bad, overflow, dropped, after_backward=True)
        if bad or overflow or (verdict.repaired and verdict.failed_gate is None):
            verdict.failed_gate = len(verdict.reached) - 1
        self._vetoed = bad
        verdict.dropped |= dropped
        verdict.overflow |= overflow
        if bad or dropped:
            return Ruling.VETO
        if overflow:
            return Ruling.OVERFLOW
        verdict.grad_norm = max(verdict.grad_norm or 0.0, gradients.norm())
        if self._scene.options.max_grad_norm is not None:
            gradients.clip(self._scene.options.max_grad_norm)
        return Ruling.GO

    def _copy(self, tensor: object) -> Numbers | None:
        return self._probe.copy(tensor) if isinstance(tensor, Tensor) else None

    def _check(self, gradients: Gradients) -> Gradients:
        """Note a symptom if the gradients cannot be used, and cannot be repaired."""
        verdict = self.verdict
        if gradients.are_usable():
            return gradients
        bad = gradients.non_finite()
        verdict.bad_gradients += bad
        if bad and self._scene.options.repair_gradients and not self._outputs.faults and not non_finite(self._losses):
            gradients = gradients.repaired()
            if gradients.are_usable():
                verdict.repaired = True
                return gradients
        if bad:
            verdict.symptoms.append("the gradients are not finite")
        else:
            verdict.huge_gradient = gradients.largest()
            verdict.symptoms.append("the gradient norm overflows")
        return gradients

    def unreached(self) -> list[Optimizer]:
        return [optimizer for optimizer in self._parts.optimizers if optimizer not in self.verdict.reached]

    def conclude(self, check_weights: bool, measure_batch: bool) -> None:
        """Check the output, the weights, the buffers and the open gradients. The verdict is then this rank's."""
        verdict, parts, probe = self.verdict, self._parts, self._probe
        parts.refresh()
        weights = parts.weights if check_weights else []
        buffers = parts.checked_buffers()
        weight_norms, buffer_norms = probe.norms(weights), probe.norms(list(buffers.values()))
        if parts.training and verdict.error is None:
            unseen = [p for optimizer in self.unreached() for p in parameters_of(optimizer)]
            self.open_gradients = Gradients(unseen if parts.optimizers else parts.weights, probe)
        scales = [numbers for scaler in parts.scalers if (numbers := self._copy(current_scale(scaler)))]
        wanted = measure_batch or verdict.overflow
        measurement = Measurement(Batch(self._step.batch), probe) if wanted and is_small(self._step.batch) else None
        self._read()

        verdict.traits = measurement.traits() if measurement else None
        verdict.loss = self._outputs.loss
        verdict.loss_scale = min((scale.values[0] for scale in scales), default=None)
        verdict.weight_norm = weight_norms.norm() if weights else None
        verdict.bad_weights = confirmed(weights, weight_norms)
        if self.open_gradients and not self._vetoed:
            if parts.scalers and not math.isfinite(self.open_gradients.norm()):
                self.open_overflow = True
            elif not parts.scalers:
                self._check(self.open_gradients)
        verdict.symptoms[:0] = self._outputs.symptoms()
        self._check_overflow()
        self._check_buffers(buffers, buffer_norms)
        if verdict.bad_weights:
            verdict.symptoms.append(
                f"the weights are not finite ({some(list(map(parts.name_of, verdict.bad_weights)), 1)})"
            )
        verdict.bad = bool(verdict.symptoms) or self._vetoed or self._abort

    def _check_overflow(self) -> None:
        """An overflow is routine if the loss that was scaled is finite, and the scale can still come down."""
        verdict = self.verdict
        if not (verdict.overflow or self.open_overflow):
            return
        if non_finite(self._losses):
            verdict.symptoms = verdict.symptoms or ["the loss is not finite"]
        elif verdict.overflow and verdict.loss_scale is not None and verdict.loss_scale < 1:
            verdict.symptoms.append("the gradients are not finite even at the lowest loss scale")
            verdict.bad_gradients = self._parts.weights
        else:
            # Such an output, a gradient norm say, stays bad until the scale is allowed to fall.
            verdict.shows_overflow = bool(verdict.overflow and verdict.symptoms and self._losses and not self._vetoed)

    def _check_buffers(self, buffers: dict[int, Tensor], norms: Numbers) -> None:
        slots, names = list(buffers), []
        for slot in (slots[index] for index in norms.suspects()):
            kinds = non_finite_kinds(buffers[slot])
            statistic = self._parts.slots[slot][1].startswith("running_")
            if kinds == "Inf" and not statistic and self._scene.before.is_new(slot, buffers[slot]):
                self._parts.allow(slot)
            elif kinds:
                names.append(self._parts.name_of_slot(slot))
        if names:
            self.verdict.symptoms.append(f"buffers are not finite ({some(names, 1)})")
