"""Judges a guarded run by the same code with no guard, which never sees the windows that hold a fault.

Weights, buffers, optimizers, scaler, scheduler and the EMA of the weights must be equal after every healthy window and
at the end. Nothing is compared with a tolerance. What a skip is documented not to restore, `Run.pass_over` does to the
unguarded job too, going by the plan alone and never by what the guard did.
"""

import traceback
from dataclasses import dataclass
from unittest.mock import patch

import torch
from torch.utils.data import DataLoader

from monai_nanguard.cures.recurrence import Recurrence
from tests.soak.adapters import ADAPTERS
from tests.soak.job import BAD_LOSS, NAN, RAISING, SHAPE, Job, dropout_mask, make_batches
from tests.soak.plans import faults_of, steps_of


@dataclass(frozen=True)
class Mismatch:
    kind: str
    detail: str


def state_of(job):
    """By (kind, name), as Python numbers: they hold every bit but the sign of a zero, and NaN equals nothing."""
    weights = dict(job.module.named_parameters())
    state = {("weights", name): value for name, value in weights.items()}
    state |= {("buffers", name): value for name, value in job.module.named_buffers()}
    for number, optimizer in enumerate(job.optimizers):
        for name, weight in weights.items():
            for key, value in optimizer.state.get(weight, {}).items():
                state["optimizer state", f"{key} of {name} in optimizer {number}"] = value
    if job.scaler:
        state["scaler", "state_dict"] = job.scaler.state_dict()
    if job.scheduler:
        state["scheduler", "count and rate"] = job.scheduler.last_epoch, job.optimizers[0].param_groups[0]["lr"]
    for name, average in job.ema.items():
        # The average of a buffer takes in the bad step's statistics. Any earlier finite copy may replace it.
        state["EMA", name] = average if name in weights else f"finite: {bool(average.isfinite().all())}"
    return {key: value.tolist() if isinstance(value, torch.Tensor) else value for key, value in state.items()}


class Run:
    """A job that goes through a plan. It is also the job's dataset, and so gets a turn between any two steps.

    Attributes:
        states: The state after each healthy window, by iteration.
    """

    def __init__(self, setup, plan, seed):
        self.setup, self.plan, self.adapter = setup, plan, ADAPTERS[setup.adapter]
        self.job, self.guard, self.states = Job(setup, seed), None, {}
        steps = steps_of(plan)
        self._waiting = zip(steps, make_batches(seed, steps), strict=True)
        self._previous, self._length, self._sees_faults = None, 0, False

    def with_guard(self):
        self._sees_faults = True
        # The faults come so densely that a cure would keep their windows. tests/cures judges runs with cures.
        with patch.object(Recurrence, "may_search", return_value=False):
            self._train(len(self.plan[0]), len(self.plan) + self.setup.ends_in_error, self._make_guard)
        self._finish()

    def without_guard(self):
        lengths = [sum(not step.dropped for step in epoch) for epoch in self.plan]
        # Frameworks want epochs of one length, and a short window must stay the last of its epoch.
        for length in filter(None, lengths if self.setup.short_window else [sum(lengths)]):
            self._train(length, 1, lambda make: None)
        self._finish()

    def _train(self, length, epochs, guarded):
        self._length = length
        self.adapter.run(self.job, DataLoader(self, batch_size=None, generator=torch.Generator()), epochs, guarded)

    def _make_guard(self, make):
        job, setup = self.job, self.setup
        options = {"policy": setup.policy, "snapshot_every": setup.snapshot_every, "explain": setup.explain}
        if setup.named:
            options |= {"network": job.network, "optimizer": job.optimizers, "scaler": job.scaler}
        # A rollback would take back healthy windows too.
        self.guard = make(max_consecutive=1000, also_restore=list(job.ema.values()), **options)
        return self.guard

    def __len__(self):
        return self._length

    def __getitem__(self, index):
        job = self.job
        self._note_state()
        for step, batch in self._waiting:
            if step.dropped and not self._sees_faults:
                self.pass_over(step)
                continue
            job.opens_window, job.closes_window = job.closes_window, step.closes_window
            job.work, job.batch, self._previous = step.work, batch, step
            return batch
        self._finish()
        return {"label": torch.full(SHAPE, NAN)}

    def _note_state(self):
        step, self._previous = self._previous, None
        if step and step.closes_window and not step.dropped:
            self.states[step.iteration] = state_of(self.job)

    def _finish(self):
        self._note_state()
        for step, _ in () if self._sees_faults else self._waiting:
            self.pass_over(step)
        self.states[len(steps_of(self.plan))] = state_of(self.job)

    def pass_over(self, step):
        """Do what stays of a step in a dropped window: its random numbers, and moves of the scheduler and the EMA."""
        setup = self.setup
        if setup.dropout:
            dropout_mask(setup.device)
        if not step.closes_window or step.work != "train":
            return
        cut_off = step.fault in RAISING or (setup.early_return and step.fault in BAD_LOSS)
        reached = step.fault is None if setup.schedule_outside else not cut_off
        if reached or self.adapter.owns_scheduler:
            self.job.step_scheduler()
        if reached:
            self.job.update_ema()


def judge(setup, plan, seed):
    """The first way in which the guarded run is wrong, or `None`."""
    if setup.compile != "none":
        torch.compiler.reset()  # After a few models, torch would give up compiling this code.
    expected = Run(setup, plan, seed)
    expected.without_guard()
    actual, error = Run(setup, plan, seed), None
    try:
        actual.with_guard()
    except Exception as raised:
        error = raised
    return (
        compare_states(expected.states, actual.states, plan)
        or compare_endings(setup, error, plan, actual.states)
        or compare_incidents(actual.guard, plan)
    )


def compare_states(expected, actual, plan):
    last_equal = 0
    for iteration, state in actual.items():
        wanted = expected[iteration]
        if state != wanted:
            key = next(key for key in {**wanted, **state} if state.get(key) != wanted.get(key))
            since = "".join(describe(step) for step in steps_of(plan)[last_equal:iteration])
            values = f"{key[1]} is {state.get(key)!s:.70}, not {wanted.get(key)!s:.70}"
            return Mismatch(f"wrong {key[0]}", f"after iteration {iteration}, {values}\nsteps since equal:{since}")
        last_equal = iteration
    return None


def describe(step):
    work = "" if step.work == "train" else f"({step.work})"
    return f" {step.iteration}:{step.fault or 'ok'}{work}" + (" |" if step.closes_window else "")


def compare_endings(setup, error, plan, states):
    if error is None:
        return Mismatch("swallowed KeyError", "the last batch has no image") if setup.ends_in_error else None
    if setup.ends_in_error and isinstance(error, KeyError) and len(steps_of(plan)) in states:
        return None
    return Mismatch(f"raised {type(error).__name__}", "".join(traceback.format_exception(error, limit=-3)).rstrip())


def compare_incidents(guard, plan):
    wanted = [(step.iteration, "skipped", False) for step in faults_of(plan)]
    found = [(incident.iteration, incident.action, incident.update_applied) for incident in guard.incidents]
    if found == wanted and guard.incident_count == len(wanted):
        return None
    missing = "".join(describe(step) for step in faults_of(plan) if (step.iteration, "skipped", False) not in found)
    extra = [item for item in found if item not in wanted]
    counts = f"{guard.incident_count} for {len(wanted)} faults"
    return Mismatch("wrong incidents", f"{counts}; missing:{missing or ' none'}; extra: {extra or 'none'}")
