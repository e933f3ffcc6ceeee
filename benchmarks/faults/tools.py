"""Each tool, set up as its own docs recommend, and the places that its first report points at."""

import json
import linecache
import re
import warnings
from contextlib import contextmanager
from pathlib import Path

import sherlorch
import torch
from ignite.engine import Events
from ignite.handlers import TerminateOnNan

from benchmarks.peers import RIVAL, guarded_optimizer, keep_buffers_finite
from monai_nanguard import NanGuard
from monai_nanguard.incidents.job import read_job


def line_at(source):
    """The code at `file:line`, which is what a user would go and read."""
    file, _, number = (source or "").rpartition(":")
    return linecache.getline(file, int(number)).strip() if number.isdigit() else ""


class NoGuard:
    """The places in a training script where a tool can go."""

    name = "no guard"
    loss_scale = None
    skips_the_scaler = False  # Whether its docs leave `scaler.update()` out of a skipped step.

    def __init__(self, folder):
        self.folder = Path(folder)
        self.places = []

    def wrap(self, optimizer, network):
        return optimizer

    def attach(self, trainer, networks, optimizers, scaler):
        """Add handlers, before any of the job's."""

    def attach_to_evaluator(self, evaluator):
        """Add handlers, before the checkpoint's."""

    @contextmanager
    def watching(self, network):
        """Is around the forward and the backward pass, and gives a function that is shown their result."""
        yield lambda result: None

    def allows_update(self, network, optimizer, scaler, loss):
        """Is between the backward pass and the update."""
        return True

    def wants_second_run(self):
        """Whether to run the job again from the start, and judge that run."""
        return False

    def first_report(self):
        """One text for each place that the tool pointed at when it first spoke up."""
        return self.places


class Terminate(NoGuard):
    name = "`TerminateOnNan`"

    def attach(self, trainer, networks, optimizers, scaler):
        self.attach_to_evaluator(trainer)

    def attach_to_evaluator(self, evaluator):
        handler = TerminateOnNan()
        handler.logger = Listener(self.places)
        evaluator.add_event_handler(Events.ITERATION_COMPLETED, handler)


class Listener:
    def __init__(self, places):
        self.places = places

    def warning(self, message):
        self.places[:] = self.places or [message]


class Scaler(NoGuard):
    """In float32 too, where it only serves to skip updates. A job that has a scaler keeps its own."""

    name = "`GradScaler`"
    loss_scale = 2.0**16


class ScalerAndBuffers(Scaler):
    """What a careful user writes by hand."""

    name = RIVAL

    def attach(self, trainer, networks, optimizers, scaler):
        keep_buffers_finite(trainer, networks)


class DetectAnomaly(NoGuard):
    name = "`detect_anomaly`"

    @contextmanager
    def watching(self, network):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                with torch.autograd.detect_anomaly():
                    yield lambda result: None
            except RuntimeError as error:
                if "returned nan values" in str(error):
                    # The forward call is in a warning. Its innermost line outside torch is the one that a user reads.
                    frames = re.findall(r'File "(.+)", line (\d+)', "".join(str(one.message) for one in caught))
                    own = [f"{file}:{line}" for file, line in frames if not file.startswith(torch.__path__[0])]
                    self.places = [f"{error} {line_at(own[-1]) if own else ''}"]
                raise


class StabilityGuardSkip(NoGuard):
    name = "stabilityguard, skip"
    action = "skip"

    def wrap(self, optimizer, network):
        return guarded_optimizer(optimizer, network, self.folder, self.action)

    def first_report(self):
        reports = [json.loads(path.read_text()) for path in self.folder.glob("*.json")]
        if not reports:
            return []
        first = min(reports, key=lambda report: report["snapshot"]["step"])
        # Its trigger layer is an arbitrary one of the NaN layers, if there are any, so all of those count.
        layers = {re.sub(r"\.(weight|bias)$", "", layer) for layer in first["nan_layers"]}
        return sorted(layers) or [f"spike in {first['snapshot']['spike_layer']}"]


class StabilityGuardRollback(StabilityGuardSkip):
    name = "stabilityguard, rollback"
    action = "rollback"


class Sherlorch(NoGuard):
    """Capturing stacks is slow. So one run finds the first bad pass, and an identical one traces that pass alone."""

    name = "sherlorch"
    passes = 0
    bad_pass = None

    def wants_second_run(self):
        self.passes = 0
        return self.bad_pass is not None

    @contextmanager
    def watching(self, network):
        self.passes += 1
        tracker = sherlorch.trace(capture_stack=True)

        def note(result):
            if self.bad_pass is None and tracker.has_issue(result):
                self.bad_pass = self.passes

        def diagnose(result):
            culprits = tracker.diagnose(result).culprits
            self.places = sorted({f"{op.op_name} {op.module_path} {line_at(op.location)}" for op in culprits})

        if self.passes == self.bad_pass:
            with tracker:
                tracker.watch(network)
                yield diagnose
        else:
            yield note


class Ours(NoGuard):
    name = "`NanGuard()`"

    def attach(self, trainer, networks, optimizers, scaler):
        self.guard = NanGuard(network=networks, optimizer=optimizers, scaler=scaler, output_dir=self.folder)
        self.guard.attach(trainer)

    def attach_to_evaluator(self, evaluator):
        self.guard.attach(evaluator)

    def first_report(self):
        """Without the advice, which lists several things to try and could hit the origin by chance."""
        reports = [*self.guard.incidents, *self.guard.alerts]
        if not reports:
            return list(map(str, read_job(self.folder).files))
        incident = min(reports, key=lambda report: report.iteration)
        origin = incident.origin
        where = f"{origin.op} {origin.module} {line_at(origin.source)}" if origin else ""
        said = " ".join(incident.evidence.get(key, "") for key in ("symptom", "finding"))
        return [f"{incident.cause}: {said} {where} {' '.join(sample.name or '' for sample in incident.samples)}"]


NAN_TOOLS = (
    NoGuard,
    Terminate,
    Scaler,
    ScalerAndBuffers,
    DetectAnomaly,
    StabilityGuardSkip,
    StabilityGuardRollback,
    Sherlorch,
)
