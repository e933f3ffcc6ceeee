"""A step of a loop, from the call that began it until the call that ends it."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from monai_nanguard.guard.policy import LONGEST_PASS
from monai_nanguard.loops.losses import Losses
from monai_nanguard.loops.models import Model, Models
from monai_nanguard.loops.networks import Networks
from monai_nanguard.loops.recording import Recording
from monai_nanguard.step.step import StepInfo
from monai_nanguard.torch_compat import parameters_of

_SHORTEST_FOLD = 20  # Meta-learning reloads its weights and makes a new optimizer every few steps.


class _Cancelled(BaseException):
    """Ends the watch over calls that turned out to be no training step."""


class OpenStep:
    """Watches from when it is made.

    Attributes:
        began_at: The registry's clock when it began.
        called: The networks that it has called.
        source: The id of the iterator that gave its batch, if one did.
        calls_trained: Whether it has called a network that an optimizer trains.
        is_training: Whether it has done so in training mode and with gradients.
        awaits_update: Whether a scaler has stepped, so that the step goes on until the scaler's update.
        error: What a network raised. The script may have caught it.
        deferred_recording: Its calls, once the loop has turned to other work and the step must wait for the other ranks.
        starts_fold: Whether it trains reloaded weights with a new optimizer.
    """

    def __init__(self, model: Model, known: StepInfo, models: Models, networks: Networks) -> None:
        self.model, self._models, self._networks = model, models, networks
        self.began_at = networks.registry.clock
        model.catch_up()
        self.losses = Losses()
        self.watch = model.run.begin_step(replace(known, on_veto=self.hide_losses))
        self._watching = self.watch.watching()
        self._watching.__enter__()
        model.note_weights()
        self.called: list[nn.Module] = []
        self.source: int | None = None
        self.has_loader = self.is_training = self.calls_trained = self.did_backward = self.awaits_update = False
        self.last_loss: Tensor | None = None
        self.error: Exception | None = None
        self.deferred_recording: Recording | None = None
        self.starts_fold = False

    @property
    def needs_all_ranks(self) -> bool:
        """Whether its end is a collective, which must not happen where one rank goes on alone, as to validate."""
        return self.did_backward and self.watch.context.ranks.size > 1

    @property
    def was_trial(self) -> bool:
        """Whether the program has only tried its network out, and has loaded or moved it since."""
        return not (self.did_backward or self.watch.updates) and self.model.needs_new_start()

    def is_of_another(self, model: Model | None) -> bool:
        """Whether it began as another model's, with a frozen network that several may share. `None` is a new model."""
        is_settled = self.calls_trained or self.did_backward or self.model is model
        return not is_settled and bool(model or self.watch.context.model.parts.optimizers)

    def add_network(self, network: nn.Module) -> None:
        if network in self.called:
            return
        self.called.append(network)
        self._models.add_network(self.model, network)
        context = self.watch.context
        if network not in context.model.parts.networks and not context.options.networks:
            context.add_network(network, [] if context.options.optimizers else self._networks.optimizers_of(network))
            self.model.note_weights()

    def adopt(self, optimizer: Optimizer, is_temporary: bool) -> bool:
        """Guard an optimizer that is about to step. Returns False if it is left alone.

        That is one which the iteration has made for bare tensors of its own, as for adversarial noise.
        """
        state, model = self.watch.context.model, self.model
        if optimizer in state.parts.optimizers:
            return True
        has_own_weights = state.is_stepped_by(optimizer)
        if not has_own_weights and self.watch.context.options.optimizers:
            return False
        has_weights = any(isinstance(weight, nn.Parameter) for weight in parameters_of(optimizer))
        if is_temporary and not has_weights and (state.parts.optimizers or self.called):
            return False
        self.starts_fold |= has_own_weights and model.was_reloaded and model.iteration >= _SHORTEST_FOLD
        networks = self._networks.trained_by(optimizer)
        for network in networks:
            self.add_network(network)
        if not networks and self._networks.registry.made_at(optimizer) > model.began_at:
            # A program may make one for each case, beside a network that stays.
            state.parts.optimizers = [other for other in state.parts.optimizers if other is not model.late_optimizer]
            model.late_optimizer = optimizer
        if optimizer not in state.parts.optimizers:
            state.add_optimizer(optimizer, [*model.stepped, *(update.optimizer for update in self.watch.updates)])
        return True

    def end(self, error: BaseException | None, ends_program: bool) -> bool:
        """Returns False if the exception is no sign of a bad step. Otherwise `watch` has its result."""
        if not self.did_backward and self.last_loss is not None:
            self.watch.observe({"loss": self.last_loss})
        self.watch.ends_program = ends_program
        kind, traceback = (type(error), error.__traceback__) if error else (None, None)
        return bool(self._watching.__exit__(kind, error, traceback)) or error is None

    def hide_losses(self) -> None:
        """Let the lines after a skipped update read the losses of the same part of the last good step.

        Before the first good step they read 0, which leaves a sum as it is. That needs a loader: the guard then gives
        up at the end of a pass that had no good step, so such a sum is never taken for a model's loss.
        """
        good = self.model.good_losses.get(self._part(), [])
        known = self.watch.step
        if good or known.iteration < min(known.pass_length() or 0, LONGEST_PASS):
            self.losses.replace(good)

    def _part(self) -> int:
        """Its place among the steps of one iteration, as of a GAN's two optimizers."""
        return len(self.model.stepped) if self.watch.step.continues else 0

    def keep_losses(self) -> None:
        """Once it has ended."""
        if self.watch.result.is_bad:
            if not (self.watch.step.is_unedited or self.watch.result.updates):  # The block is over.
                self.hide_losses()
        elif self.losses.values:
            self.model.good_losses[self._part()] = self.losses.values

    def cancel(self) -> None:
        with suppress(_Cancelled):
            self._watching.__exit__(_Cancelled, _Cancelled(), None)
        self.watch.release()
        self.model.run.cancel_step()

    def how_to_survive(self) -> str:
        """Advice for an exception that ends an unedited script."""
        folder = self.watch.context.options.output_dir
        text = (
            "To survive this exception, make `guard = StepGuard("
            f"{'' if folder is None else f'output_dir={str(folder)!r}'})` before the loop, and put the lines of the "
            "step in `with guard.step(batch):`."
        )
        if self.did_backward and torch.is_anomaly_enabled():
            text += " Or remove set_detect_anomaly(True), which raises where the guard would skip."
        return text if folder is not None else f"{text} With an output_dir, the guard would have saved last_good.pt."
