"""Finds the steps of a loop that has no step function, from the calls that the loop makes, and hands each to a run."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from monai_nanguard.data.loading import delivery_of
from monai_nanguard.explain.replay import NoReplay, ReplayableStep
from monai_nanguard.guard.base import GuardState
from monai_nanguard.guard.policy import LONGEST_PASS
from monai_nanguard.guard.training_run import SHORTEST_FOLD
from monai_nanguard.hooks import owner
from monai_nanguard.loops.arithmetic import Arithmetic
from monai_nanguard.loops.losses import Losses
from monai_nanguard.loops.models import Model, Models
from monai_nanguard.loops.networks import Network, Networks
from monai_nanguard.loops.recording import Batches, Recording
from monai_nanguard.step.step import StepInfo
from monai_nanguard.tensors.fused import device_is_lost
from monai_nanguard.torch_compat import parameters_of


class _Cancelled(BaseException):
    """Ends `Step.watching` for calls that turned out to be no training step."""


def _is_trained_on(batch: Any) -> bool:
    """Whether steps have been made on this batch's loader. Without a loader, whether gradients are recorded."""
    delivery = delivery_of(batch)
    return delivery.history.is_trained_on if delivery else torch.is_grad_enabled()


class OpenStep:
    """A step that has begun and not yet ended. The constructor enters `Step.watching`, and `end` or `cancel` leaves it.

    Attributes:
        began_at: The registry's clock when the step began.
        called: The networks that the step has called.
        source: The id of the iterator that gave its batch, if one did.
        calls_trained: Whether the step has called a network that an optimizer trains.
        is_training: Whether the step has called such a network in training mode and with gradients.
        awaits_update: Whether a scaler has stepped, so that the step goes on until the scaler's update.
        error: What a network raised. The script may have caught it.
        deferred_recording: The step's calls, while the loop does other work and the step waits for the other ranks.
        starts_fold: Whether the step trains reloaded weights with a new optimizer.
    """

    def __init__(self, model: Model, known: StepInfo, models: Models, networks: Networks) -> None:
        self.model, self._models, self._networks = model, models, networks
        self.began_at = networks.registry.clock
        model.catch_up()
        self.losses = Losses()
        self.watch = model.run.begin_step(replace(known, on_veto=self.hide_losses, is_training=self._is_for_training))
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
        """Whether ending the step needs a collective, which a rank must not start alone, as when it validates."""
        return self.did_backward and self.watch.context.ranks.size > 1

    @property
    def was_trial(self) -> bool:
        """Whether the program has only tried its network out, and has loaded or moved it since."""
        return not (self.did_backward or self.watch.updates) and self.model.needs_new_start()

    def _is_for_training(self) -> bool:
        known = self.watch.info
        return self.is_training or not known.is_unedited or _is_trained_on(known.batch)

    def is_of_another(self, model: Model | None) -> bool:
        """Whether the step was given to a model other than `model` only for a frozen network. `None` is a new model."""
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

    def adopt(self, optimizer: Optimizer, is_temporary: Callable[[Optimizer], bool]) -> bool:
        """Guard an optimizer that is about to step. Returns False if it is left alone.

        An optimizer is left alone if the user named others, or if it is temporary and has only bare tensors.
        """
        state, model = self.watch.context.model, self.model
        if optimizer in state.parts.optimizers:
            return True
        has_own_weights = state.is_stepped_by(optimizer)
        if not has_own_weights and self.watch.context.options.optimizers:
            return False
        has_weights = any(isinstance(weight, nn.Parameter) for weight in parameters_of(optimizer))
        if is_temporary(optimizer) and not has_weights and (state.parts.optimizers or self.called):
            return False
        self.starts_fold |= has_own_weights and model.was_reloaded and model.iteration >= SHORTEST_FOLD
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
        """End the step and set `watch.result`. Returns False, with no result, if `error` shows no bad step."""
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
        known = self.watch.info
        if good or known.iteration < min(known.pass_length() or 0, LONGEST_PASS):
            self.losses.replace(good)

    def _part(self) -> int:
        """Return the step's index within its iteration. A GAN's iteration has one step for each optimizer."""
        return len(self.model.stepped) if self.watch.info.continues else 0

    def keep_losses(self) -> None:
        """After the step, keep a good step's losses, or hide the losses of a bad block that called no optimizer."""
        if self.watch.result.is_bad:
            if not (self.watch.info.is_unedited or self.watch.result.updates):  # The block is over.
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
        return text if folder is not None else f"{text} With an output_dir, the guard would have saved last_good.pt."


_MOST_PARTNERS = 8  # More optimizers than this on one batch are separate models, and no GAN.
_MOST_FROZEN_CALLS = 4


class StepFinder:
    """Finds where steps begin and end in one program, or in the blocks of one `StepGuard`.

    A step begins with the first call of a network. In an unedited loop it ends after an optimizer's step, after the
    scaler's update if there is one, or else when the next batch is fetched.

    Attributes:
        step: The step that is open.
        recording: The calls since the last step ended or the last batch was fetched.
        cleared_first: Whether a block has called `zero_grad` before its backward pass.
        arithmetic: The trace of the loop's own torch calls, for a while after a fault that no module explained.
        depth: Above 0 while a module, a loader, a backward pass or the guard is at work.
    """

    def __init__(self, guard: GuardState, is_unedited: bool) -> None:
        self.guard, self.is_unedited = guard, is_unedited
        self.networks, self.batches, self.recording = Networks(), Batches(), Recording()
        self.step: OpenStep | None = None
        self.depth = self._iteration_at_fetch = 0
        self._models = Models(guard, self.networks.registry)
        self._iteration_began = 0  # By the registry's clock.
        self.arithmetic: Arithmetic | None = None
        self.cleared_first = self._has_called_network = False
        self._bad_inputs: list[weakref.ref[Tensor]] = []

    @property
    def is_listening(self) -> bool:
        return not self.depth and owner() in (None, self)

    @property
    def latest(self) -> Model | None:
        return self._models.latest

    def repeats_bad_step(self, args: Any) -> bool:
        """Whether a network is given an input of the last bad step again, as to log the accuracy."""
        return any(arg is known() for known in self._bad_inputs for arg in args if arg is not None)

    def calls_network(self, module: nn.Module, network: Network, args: Any) -> None:
        """Before a network's call, end the open step if it is over, and begin a step if the call is for training."""
        root, given, models = network.root(), self.guard.options.networks, self._models
        if root is None or (given and not any(root in n.modules() or n in root.modules() for n in given)):
            return
        is_training = module.training and torch.is_grad_enabled()
        self._has_called_network |= torch.is_grad_enabled()
        if self.step and self.is_unedited and not self._end_step_if_over(self.step, is_training):
            return
        step = self.step
        is_trained = network.is_trained and (module.training or torch.is_grad_enabled())
        if step is None and self.is_unedited and not (is_trained or (module.training and network.has_buffers)):
            return
        model = models.of(root)
        if model is None:
            if not network.is_trained and self._is_made_for_this_step(root):
                return
            optimizers = self.networks.optimizers_of(root) if network.is_trained else []
            model = self._model_of([root], optimizers, self.is_unedited and self.batches.current is not None)
        if step and is_trained and step.is_of_another(model):
            self._cancel()
            step = self._begin(model or models.new(), [*step.called, root], args)
        step = step or self._begin(model or self._model_without_optimizer([root]), [root], args)
        step.add_network(root)
        step.calls_trained |= is_trained
        step.is_training |= is_trained and is_training

    def may_feed_step(self, network: Network) -> bool:
        """Whether a call that begins no step is worth recording, as a frozen encoder's call on the batch is."""
        is_first = self.recording.module_calls == len(self.recording.frozen) < _MOST_FROZEN_CALLS
        return is_first and not network.is_trained and self.batches.current is not None

    def _is_temporary(self, value: nn.Module | Optimizer) -> bool:
        """Whether a module or optimizer was made in this iteration of the loop."""
        return self.networks.registry.made_at(value) > self._iteration_began

    def _is_made_for_this_step(self, network: nn.Module) -> bool:
        """Whether a module is new in this step and need not be kept, as a slice of a frozen network or a loss is."""
        if not (self.latest and self.latest.iteration and self._is_temporary(network)):
            return False
        return bool(self.step and self.step.calls_trained) or not any(w.requires_grad for w in network.parameters())

    def _is_older(self, model: Model, values: list[Any]) -> bool:
        return all(self.networks.registry.made_at(value) <= model.stepped_at for value in values)

    def _model_of(self, networks: list[nn.Module], optimizers: list[Optimizer], on_same_batch: bool) -> Model | None:
        """Return the model that has these networks or optimizers, or that they join as in a GAN, or `None`."""
        known = [*map(self._models.of_optimizer, optimizers), *map(self._models.of, networks)]
        model, latest = next(filter(None, known), None), self.latest
        if model is None and on_same_batch and latest and latest.stepped and latest.run.context:
            has_room = len(latest.run.context.model.parts.optimizers) < _MOST_PARTNERS
            return latest if has_room and self._is_older(latest, [*networks, *optimizers]) else None
        return model

    def _model_without_optimizer(self, values: list[Any]) -> Model:
        """Return the model that has no optimizer yet, or a new model if any of `values` is newer than its last step."""
        model = self._models.without_optimizer
        return model if model and self._is_older(model, values) else self._models.new()

    def _next_iteration(self) -> None:
        registry, self._has_called_network = self.networks.registry, False
        self._iteration_began = registry.settled = registry.clock

    def _end_step_if_over(self, step: OpenStep, is_training: bool) -> bool:
        """End the open step if a network's call shows that it is over. Returns False if the call is part of no step."""
        if step.watch.is_in_optimizer or step.awaits_update:
            return True
        is_over = not step.has_loader and (step.did_backward or self.recording.is_full)
        is_over |= step.did_backward and not step.watch.context.model.parts.optimizers  # It was updated by hand.
        if step.needs_all_ranks and not is_training and (is_over or step.deferred_recording):
            self._defer(step)
            return False
        if is_over or step.error or step.deferred_recording or step.was_trial:
            self.end_step()
        elif is_training and not step.is_training and not self.guard.last_step_ok:
            step.watch.context.rewind_if_buffers_are_bad()  # The lines after the bad step may have reused its batch.
        return True

    def _defer(self, step: OpenStep) -> None:
        if step.deferred_recording is None:
            step.deferred_recording = self.recording
            step.watch.context.rewind_if_buffers_are_bad()
        self.recording = Recording()

    def calls_backward(self, root: Any, loss: Any) -> bool:
        """Note a backward pass. Returns whether a step had to begin here, since no trained network's call was seen.

        `root` is the tensor that the backward pass starts from, and `loss` is that tensor before loss scaling.
        """
        step = self.step
        if step is None or not (step.calls_trained or step.did_backward or step.watch.is_in_optimizer):
            optimizer, weights = self.networks.behind(root)
            by_hand = [] if optimizer else [network for network in self.networks.holding(weights) if network.training]
            self._turn_to(optimizer, self.networks.note_trained(by_hand), self.batches.current is not None)
        assert self.step is not None
        self.step.did_backward = True
        self.step.losses.add_root(loss)
        if self.step is not step:
            self.step.model.hides_forward = not self._has_called_network
        return self.step is not step

    def _turn_to(self, optimizer: Optimizer | None, networks: list[nn.Module], on_same_batch: bool) -> None:
        """Make sure that a step is open for the model that has `optimizer`, or else `networks`."""
        step, options, optimizers = self.step, self.guard.options, [optimizer] if optimizer else []
        if options.networks or options.optimizers or not (optimizer or networks):
            if step is None:
                self.begin_unseen_step()
            return
        networks = self.networks.trained_by(optimizer) if optimizer else networks
        model = self._model_of(networks, optimizers, on_same_batch and self.is_unedited)
        if step and (model is step.model or (model is None and not step.model.iteration)):
            for network in networks:
                step.add_network(network)
            return
        if step:
            self._cancel()
        self._begin(model or self._model_without_optimizer([*networks, *optimizers]), networks, (), optimizers)

    def calls_optimizer(self, optimizer: Optimizer, has_closure: bool) -> None:
        """Before `optimizer.step`, begin a step if none was seen, and guard the optimizer."""
        latest, step = self.latest, self.step
        follows_another = latest and latest.stepped and optimizer not in latest.stepped and not has_closure
        if step is None and latest and follows_another and self._is_older(latest, [optimizer]):
            self.begin_unseen_step()  # It uses the gradients of the step before.
        is_unseen = self.step is None or (has_closure and not (self.step.called or self.step.watch.is_in_optimizer))
        if is_unseen:  # `torch.func` makes gradients with no call that can be seen.
            has_gradients = any(weight.grad is not None for weight in parameters_of(optimizer))
            if self.is_unedited and not (has_closure or has_gradients):
                return
            self._turn_to(optimizer, [], on_same_batch=True)
        step = self.step
        assert step is not None
        if step.watch.is_in_optimizer or not step.adopt(optimizer, self._is_temporary):
            return
        model = step.model
        self._models.add_optimizer(model, optimizer)
        if self.is_unedited and not step.watch.updates and model.stepped and optimizer not in model.stepped:
            step.watch.info = replace(step.watch.info, iteration=model.iteration, continues=True)
            step.watch.must_veto |= model.run.action is not None

    def starts_iteration(self, source: Any) -> None:
        """End the open step before a fetch from `source`. The end is deferred if other ranks may not take part."""
        step = self.step
        if step and step.needs_all_ranks and step.source != id(source):
            self._defer(step)
        else:
            self.end_step()
            self.recording = Recording()
            if latest := self.latest:
                latest.stepped = []
                latest.run.clean_up_after_bad_step()
                if latest.iteration != self._iteration_at_fetch:
                    self._iteration_at_fetch = latest.iteration
                    self.batches.note_step()
        self.batches.before_fetch(source)

    def fetched(self, batch: Any) -> None:
        self.batches.add(batch)
        self._next_iteration()
        self._trace_if_wanted()

    def begin_if_hidden(self) -> None:
        """Begin a step now if its network calls may be hidden in compiled code, or would come too late."""
        may_hide = not self.is_unedited and bool(self.guard.options.networks)
        if self.step is None and ((self.latest.hides_forward if self.latest else may_hide) or self._needs_screen()):
            self.begin_unseen_step()

    def _needs_screen(self) -> bool:
        """Whether the batch has a NaN label, which the loop may make one-hot before it calls a network."""
        batch = self.batches.current
        if context := self.latest and self.latest.run.context:
            may_fail = context.model.parts.is_on_device or (self.is_unedited and _is_trained_on(batch))
        else:
            may_fail = not self.is_unedited and torch.accelerator.is_available()
        return may_fail and torch.is_grad_enabled() and self.batches.has_bad_target()

    def begin_unseen_step(self) -> OpenStep:
        return self._begin(self.latest or self._models.new(), [], ())

    def _begin(
        self, model: Model, networks: list[nn.Module], args: Any, optimizers: Sequence[Optimizer] = ()
    ) -> OpenStep:
        self._models.turn_to(model)
        if model.run.context is None:
            model.found.networks = list(networks)
            model.found.optimizers = [*optimizers] or [o for one in networks for o in self.networks.optimizers_of(one)]
        batch = self.batches.current
        known = StepInfo(
            args if batch is None else batch, model.iteration + 1, has_output=False, is_unedited=self.is_unedited
        )
        if not self.is_unedited:  # An unedited step may end only after Accelerate has counted the next one.
            known = replace(
                known, ends_window=lambda: self.networks.ends_window(model.run.prepare().model.parts.optimizers)
            )
        elif batch is not None:
            known = self._with_place_in_pass(known, model)
        step = self.step = OpenStep(model, known, self._models, self.networks)
        if self.cleared_first:
            step.watch.context.accumulation.note_cleared_first()
        step.has_loader, step.source = batch is not None, None if batch is None else self.batches.source
        for network in networks:
            step.add_network(network)
        return step

    def _with_place_in_pass(self, known: StepInfo, model: Model) -> StepInfo:
        """Add `pass_length` and `repeats_batch` to `known`. A loop may make many steps on one batch, as on patches."""
        batches, is_new = self.batches, model.last_batch != self.batches.count
        steps_per_batch = (model.iteration + 1) / (model.batches + is_new)
        # A model that is fitted to one batch alone has no other to show that the fault is the batch's.
        repeats = not is_new and model.batches > 1 and model.run.action is not None
        return replace(known, pass_length=lambda: batches.pass_length() * steps_per_batch, repeats_batch=repeats)

    def _cancel(self) -> None:
        step, self.step = self.step, None
        assert step is not None
        step.cancel()

    def end_step(self, error: BaseException | None = None, ends_program: bool = False) -> bool:
        """End the open step and act on its result. Returns whether the step's exception, if any, showed a bad step."""
        step = self.step
        if step is None:
            return False
        watch, run, error = step.watch, step.model.run, error or step.error
        is_step = step.did_backward or watch.updates or (step.is_training and (run.is_alone or error))
        self.depth += 1
        try:
            if self.is_unedited and (step.was_trial or not is_step):
                self._cancel()
                if not step.was_trial:
                    watch.context.rewind_if_buffers_are_bad()
                return False
            self.step = None
            if self.arithmetic:
                self.arithmetic.stop()
            if not step.end(error, ends_program) and error:
                run.recover(watch.info, error)
                return False
            self._hand_to_run(step, ends_program and error is not None)
            return error is not None
        except BaseException as failure:
            run.recover(watch.info, failure)
            raise
        finally:
            self.recording, step.error = Recording(), None
            self.depth -= 1

    def _hand_to_run(self, step: OpenStep, is_fatal: bool) -> None:
        """Hand an ended step and its replay to the `TrainingRun`. Raises `TrainingStopped` to end the program."""
        model, watch, run = step.model, step.watch, step.model.run
        again: ReplayableStep | NoReplay = NoReplay.NOT_RECORDED
        recording = step.deferred_recording or self.recording
        if watch.result.fault:
            inputs = recording.inputs()
            self._bad_inputs = list(map(weakref.ref, inputs))
            if (self.is_unedited or self.batches.current is None) and not step.deferred_recording:
                batch = self.batches.behind(inputs)
                own = inputs[0] if len(inputs) == 1 else tuple(inputs)
                watch.blame_batch(own if batch is None else batch, batch is None, self.batches.was_changed(batch))
            elif self.batches.was_changed(watch.result.batch):
                watch.blame_batch(watch.result.batch, is_from_loop=False, was_changed=True)
            again = recording.again(watch.result.batch)
            if isinstance(again, ReplayableStep) and watch.raised:  # The lines that raised may be the loop's own.
                again = replace(again, is_whole=False)
        step.keep_losses()
        optimizers = [update.optimizer for update in watch.result.updates]
        model.stepped = model.stepped + optimizers if watch.info.continues else optimizers
        self._next_iteration()
        model.iteration, model.stepped_at = watch.info.iteration, step.began_at
        if step.has_loader and model.last_batch != self.batches.count:
            model.batches, model.last_batch = model.batches + 1, self.batches.count
        if optimizers or watch.result.fault:
            run.announce()
        if is_fatal:
            run.stop_after(watch.result, again, "the script raised an exception", advice=step.how_to_survive())
            return
        count, fixes = self.guard.log.incident_count, len(self.guard.log.fixes)
        run.end_step(watch, again)
        model.counters = self.guard.counters
        if optimizers:
            model.has_trained, model.was_reloaded = True, False
        model.note_weights()
        if self.arithmetic and not self.arithmetic.count_step():
            self.arithmetic = None
        if len(self.guard.log.fixes) > fixes:
            self.arithmetic = None
        elif self.guard.log.incident_count > count and isinstance(again, ReplayableStep) and self.guard.options.explain:
            incident = run.latest_incident
            is_unexplained = incident and incident.cause == "unknown" and not again.is_whole
            # A fault that only the trace has shown would be unknown again without the trace.
            needs_trace = self.arithmetic and incident and (incident.origin or incident.cause == "unknown")
            self.arithmetic = Arithmetic() if is_unexplained or needs_trace else None
        must_raise = run.stop and not run.is_held
        if must_raise or step.starts_fold:
            self._models.drop(model, is_done=step.starts_fold)
        if must_raise and run.stop:
            raise run.stop
        if self.is_unedited and not step.has_loader:
            self._trace_if_wanted()

    def _trace_if_wanted(self) -> None:
        if self.arithmetic:
            self.arithmetic.start(self.latest, lambda: self.recording if self.is_listening else None)

    def on_fatal_error(self, error: BaseException) -> None:
        """Handle an exception that ends the program: record a bad step, or else try to save the model."""
        latest = self.latest
        if latest and self.step is None and self.has_lost_device():
            latest.run.recover(StepInfo(self.batches.current, latest.iteration + 1), error)
        elif not self.end_step(error, ends_program=True) and latest:
            latest.run.recorder.note_death(error)
            if isinstance(error, Exception):
                latest.run.save_after_error(latest.iteration)

    def has_lost_device(self) -> bool:
        context = self.latest.run.context if self.latest else None
        return context is not None and device_is_lost(context.model.parts.devices)

    def leave_block(self) -> None:
        """Cancel any open step, and forget the batches and recorded calls, however the block ended."""
        if step := self.step:
            self._cancel()
            with suppress(RuntimeError):
                step.watch.context.restore_after_error()
        if self.arithmetic:
            self.arithmetic.stop()
        self.batches, self.recording, self.cleared_first = Batches(), Recording(), False

    def close(self) -> None:
        self.leave_block()
        if latest := self.latest:
            with suppress(RuntimeError):  # The device may be lost.
                latest.run.clean_up_after_bad_step()
        self._models.close()
