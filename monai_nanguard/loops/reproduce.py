"""`replay_incident`: a saved step is run again under a guard's own checks, so that it gets the same diagnosis."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from monai_nanguard import hooks
from monai_nanguard.batches.batch import Arguments
from monai_nanguard.errors import ArgumentError, ArgumentTypeError, NanGuardError
from monai_nanguard.explain.explainer import Explainer, RunFacts
from monai_nanguard.explain.facts import History
from monai_nanguard.explain.replay import Replay, ReplayableStep
from monai_nanguard.explain.stop_at_origin import at_users_line, error_at_origin
from monai_nanguard.finite.detectors import Trend
from monai_nanguard.guard.base import Guard
from monai_nanguard.hooks import owned_by
from monai_nanguard.incidents.recorder import IncidentLog
from monai_nanguard.incidents.records import Incident
from monai_nanguard.logs import logger
from monai_nanguard.loops.restoring import SavedState, read_state
from monai_nanguard.loops.step_guard import StepGuard
from monai_nanguard.patching import set_until, undoing
from monai_nanguard.state.discovery import DiscoveredObjects, discover
from monai_nanguard.state.step_start import RandomState
from monai_nanguard.step.context import StepContext
from monai_nanguard.step.result import StepResult
from monai_nanguard.step.step import Step, StepInfo, StepRequests
from monai_nanguard.tensors.nests import shallow_copy


def replay_incident(
    path: str | os.PathLike[str],
    step: Any,
    *,
    network: nn.Module | Iterable[nn.Module],
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    scaler: GradScaler | Iterable[GradScaler] | None = None,
    raise_at_origin: bool = False,
) -> Incident:
    """Run a step again from the state that `save_state=True` saved before it, and explain it anew.

    Afterwards the network, the optimizer and the scaler hold the saved state, so that you can look at the weights
    that failed. The random number generators are left as they were. If the file does not fit, nothing is changed.

    Args:
        path: The incident's `evidence["state_file"]`, within the guard's `output_dir`.
        step: Your step function, guarded or not, or your ignite or MONAI engine. No handler of an engine is called.
        network: One or several, built as in that run. Their weights do not matter.
        optimizer: One or several. If left out, they are found in `step`.
        scaler: One or several `GradScaler`s. If left out, they are found in `step`.
        raise_at_origin: Raises from the operator at fault, so that a debugger stops at its line. For a fault in the
            backward pass, that is the line of the forward operation.

    Returns:
        An incident with the action `"replayed"`. Its cause is `"transient"` if the step is finite now.

    Raises:
        NanGuardError: If the file is damaged, is of a newer format or does not fit; or for `raise_at_origin`.

    Example:
        >>> incident = replay_incident("runs/spleen/states/iteration4711.pt", step, network=model)
        >>> print(incident.cause, incident.origin)
    """
    options = StepGuard(network=network, optimizer=optimizer, scaler=scaler)._state.options
    if not options.networks:
        raise ArgumentError("replay_incident needs the network that the saved weights go into, as network=.")
    content = read_state(path)
    again, search = (_of_engine if hasattr(step, "add_event_handler") else _of_function)(step, content)
    context = StepContext(options, search, is_training=bool(content["optimizers"]))
    parts = context.model.parts
    with ExitStack() as stack:
        stack.callback(context.close)
        try:
            saved = SavedState(content, parts, options.networks, path)
            saved.check()
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            if isinstance(error, NanGuardError):
                raise
            raise NanGuardError(f"{path} was edited, or no guard wrote it ({error!r}).") from error
        stack.callback(RandomState(parts.devices, parts.generators).restore)
        stack.callback(saved.load)
        saved.load()
        context = StepContext(options, search, context.model.is_training)  # It looks at the weights when it is made.
        stack.callback(context.close)
        context.batches.harmless, context.batches.usual_peaks = set(content["harmless"]), content["usual_peaks"]
        stack.enter_context(owned_by(context))
        stack.enter_context(torch.set_grad_enabled(content["grad_enabled"]))
        for dtype in content["autocast"][-1:]:  # A region that was open around the whole step.
            stack.enter_context(
                torch.autocast(parts.devices[0].type if parts.devices else "cpu", getattr(torch, dtype))
            )
        stack.enter_context(torch.jit.optimized_execution(False))  # An optimized graph hides its operators' names.
        explainer = Explainer(IncidentLog(), save_batch=False, save_state=True)
        explainer.before_step(context.model.parts)
        result = _watched(context, saved, again)
        incident = _explained(explainer, result, again, content)
        if raise_at_origin and result.fault:
            _raise_at_origin(incident, result, saved, again)
        return incident


def _watched(context: StepContext, saved: SavedState, again: ReplayableStep) -> StepResult:
    content, batch = saved.content, saved.batch()
    step = StepInfo(shallow_copy(batch), content["iteration"], content["epoch"], again.peek)
    watch = Step(context, step, StepRequests(lr_factor=content["lr_factor"], check_moments=True))
    with watch.watching():
        watch.observe(again.run(batch))
    return watch.result


def _explained(explainer: Explainer, result: StepResult, again: ReplayableStep, content: dict[str, Any]) -> Incident:
    if result.fault is None:
        devices = {device.type for device in result.start.parts.devices}
        advice = (
            "If you have changed the step, that fixed it. If not, the fault needs something that is not in the file"
        )
        if devices != set(content["devices"]):
            advice += f", such as the kernels and random numbers of the device {content['devices'][0]!r}"
        evidence = {"symptom": "the step is finite", "finding": "It does not fail from the saved state."}
        return Incident(
            result.iteration,
            result.epoch,
            0,
            "replayed",
            result.update_applied,
            "transient",
            None,
            (),
            evidence,
            f"{advice}.",
        )
    result = replace(result, fault=replace(result.fault, changed_batch=content["changed_batch"]))
    run_facts = RunFacts("", 1, Trend(), lr_factor=content["lr_factor"], history=History(**content["history"]))
    incident = explainer.explain(result, again, run_facts).incident
    names = content["names"]  # The guard's `name_key` is not known here.
    samples = tuple(
        replace(one, name=one.name or names[one.index]) for one in incident.samples if one.index < len(names)
    )
    return replace(incident, action="replayed", samples=samples)


def _raise_at_origin(incident: Incident, result: StepResult, saved: SavedState, again: ReplayableStep) -> None:
    saved.load()
    if incident.origin and incident.origin.phase == "optimizer":

        def stop(optimizer: Optimizer, *_: Any) -> None:
            if incident.origin and type(optimizer).__name__ == incident.origin.op:
                raise NanGuardError(str(incident))

        try:
            with undoing() as undo:
                hooks.before_any_optimizer(undo, stop)
                again.run(saved.batch())
        except NanGuardError as error:
            raise at_users_line(error, str(incident)) from None
    elif found := error_at_origin(Replay(result, again), saved.batch(), result.start.parts.networks, str(incident)):
        raise found
    logger.warning(f"No operator is at fault ({incident.cause}), so there is no line to stop at.")


def _of_function(function: Any, content: dict[str, Any]) -> tuple[ReplayableStep, Callable[[], DiscoveredObjects]]:
    if not callable(function):
        raise ArgumentTypeError(f"step must be your step function or your engine, got {type(function).__name__}.")
    code = getattr(function, "__code__", None)
    if code and code.co_filename == inspect.getfile(StepGuard):  # Its guard must not count this step.
        function = function.__wrapped__

    def takes(*args: Any, **kwargs: Any) -> bool:
        try:
            inspect.signature(function).bind(*args, **kwargs)
        except TypeError:
            return False
        return True

    def run(batch: Any) -> Any:
        if isinstance(batch, Arguments):
            if takes(**batch):
                return function(**batch)
            batch = tuple(batch.values())
        if takes(batch):
            return function(batch)
        if isinstance(batch, list | tuple) and takes(*batch):
            return function(*batch)
        raise ArgumentTypeError(
            f"step{inspect.signature(function)} cannot be called with the saved batch alone. Give it its other "
            "arguments with functools.partial or a lambda."
        )

    return ReplayableStep(run), partial(discover, function, opaque=(Guard,))


def _of_engine(engine: Any, content: dict[str, Any]) -> tuple[ReplayableStep, Callable[[], DiscoveredObjects]]:
    from monai_nanguard.handlers import engine_internals, roles  # Here, since they import ignite.

    guard = engine_internals.interceptor_of(engine)
    function = guard._function if guard else engine_internals.step_function(engine)
    state = type(engine.state)(**{**vars(engine.state), "iteration": content["iteration"], "epoch": content["epoch"]})

    def peek() -> Any:
        return state.output if isinstance(state.output, Mapping) and roles.is_monai(engine) else None

    def run(batch: Any) -> Any:
        state.batch, state.output = batch, None
        with undoing() as undo:
            set_until(undo, engine, "state", state)
            set_until(undo, engine, "fire_event", lambda *args, **kwargs: None)
            return function(engine, batch)

    return ReplayableStep(run, peek), partial(roles.search, engine, function)
