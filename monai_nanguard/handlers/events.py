"""The events that a guard fires on its engine."""

from ignite.engine import EventEnum


class NanGuardEvents(EventEnum):
    """Fired in place of `ITERATION_COMPLETED`, one for each bad step. `state.batch` is then the bad batch.

    Attach the guard first, since that registers them with the engine.
    """

    STEP_SKIPPED = "nanguard_step_skipped"
    ROLLED_BACK = "nanguard_rolled_back"
    STOPPED = "nanguard_stopped"
