"""What has been found so far in the step that is being watched."""

from __future__ import annotations

from torch import Tensor

from monai_nanguard.finite.meter import Meter
from monai_nanguard.ranks.votes import Votes
from monai_nanguard.step.checks import Gradients, OutputCheck
from monai_nanguard.step.context import StepContext
from monai_nanguard.step.symptoms import Kind, Symptom
from monai_nanguard.tensors.fused import Probe, non_finite


class Findings:
    """The judgement at each optimizer and the one at the step's end both add to this.

    Attributes:
        probe: Holds the checks that wait for the next read from the device.
        meter: Measures the step for finite faults, unless they are ignored.
        outputs: The check of the outputs.
        symptoms: What is wrong, apart from the outputs.
        repaired: What was wrong with the gradients, if they were repaired.
        losses: What the step gave to `backward`.
        is_vetoed: Whether an update has been held back, as all later ones of this step then are.
        raised: Whether an exception ended the step.
        ended_window: Whether an update ended an accumulation window of several steps.
        must_veto: Set this to make the step bad although nothing is wrong with it.
        unrecoverable_error: An exception that reported NaN, and that the other ranks could not be told of.
    """

    def __init__(self, context: StepContext, meter: Meter | None) -> None:
        self.context, self._model, self._options = context, context.model, context.options
        self.probe, self.meter = Probe(), meter
        self.outputs = OutputCheck(self.probe, self._options.every_loss)
        self.symptoms: list[Symptom] = []
        self.repaired: Symptom | None = None
        self.losses: list[Tensor] = []
        self.is_vetoed = self.raised = self.ended_window = self.must_veto = False
        self.unrecoverable_error: Exception | None = None

    def read(self) -> None:
        self.probe.read()
        self.outputs.settle()

    def check_gradients(self, gradients: Gradients) -> bool:
        """Note a symptom if the gradients cannot be used. Returns whether they were repaired instead."""
        symptom = gradients.symptom(self._model.name_of)
        if symptom is None:
            return False
        may_repair = self._options.repair_gradients and symptom.kind is Kind.GRADIENTS
        if may_repair and not self.outputs.symptoms() and not non_finite(self.losses):
            gradients.repair()
            if gradients.symptom(self._model.name_of) is None:
                self.repaired = symptom
                return True
        self.symptoms.append(symptom)
        return False

    def is_more_than_spike(self) -> bool:
        return bool(self.symptoms or self.outputs.symptoms()) or self.must_veto

    def is_bad(self) -> bool:
        return self.is_more_than_spike() or self.is_vetoed or (self.meter is not None and self.meter.skips)

    def agree(self, votes: Votes) -> Votes:
        with self.context.passes.vote():
            return self.context.ranks.agree(votes)
