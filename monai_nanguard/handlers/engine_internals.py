"""All use of ignite's private attributes. tests/handlers/test_engine_internals.py holds ignite to this contract."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import ignite
from ignite.engine import Engine, Events

from monai_nanguard.errors import NanGuardError

_SLOT = "_nanguard_session"
_RUNS = ("_internal_run", "_internal_run_legacy")


class Interceptor(Protocol):
    """Takes over an engine's step, its firing of events and its run."""

    def process(self, engine: Engine, batch: Any) -> Any: ...

    def fire(self, event: Any, *args: Any, **kwargs: Any) -> None: ...

    def run(self) -> Any: ...


@cache
def check_contract() -> None:
    """Refuse a version of ignite whose private parts no longer work as this module expects."""
    try:
        seen = _try_out()
    except Exception as error:
        seen = [repr(error)]
    if seen != ["run", "step", "event", "handler"]:
        raise NanGuardError(
            f"The internals of ignite {ignite.__version__} have changed, so its engines cannot be guarded ({seen}). "
            "Upgrade monai-nanguard, or pip install 'pytorch-ignite==0.5.5'."
        )


def _try_out() -> list[str]:
    """Run an engine for one step through an interceptor, and say what that got to see."""
    engine, seen = Engine(lambda engine, batch: None), []
    engine.logger.disabled, was_disabled = True, engine.logger.disabled

    class Trial:
        def process(self, engine: Engine, batch: Any) -> None:
            seen.append("step")

        def fire(self, event: Any, *args: Any, **kwargs: Any) -> None:
            if event == Events.ITERATION_COMPLETED and is_registered(engine, event):
                seen.append("event")
                for handler in handlers(engine, event):
                    handler.call(engine, args, kwargs, filtered=False)

        def run(self) -> Any:
            seen.append("run")
            return run(engine)

    try:
        engine.add_event_handler(Events.ITERATION_COMPLETED(every=2), lambda: seen.append("handler"))
        step_function(engine)
        intercept(engine, Trial())
        engine.run([0])
    finally:
        engine.logger.disabled = was_disabled
    return ["interrupted"] if is_interrupted(engine) else seen


def interceptor_of(engine: Engine) -> Any:
    return vars(engine).get(_SLOT)


def step_function(engine: Engine) -> Callable[[Engine, Any], Any]:
    return engine._process_function


def intercept(engine: Engine, interceptor: Interceptor) -> None:
    """Route the engine through bound methods, which `pickle` and `deepcopy` both follow."""
    runs = dict.fromkeys(_RUNS, interceptor.run)
    vars(engine).update(
        {_SLOT: interceptor, "_process_function": interceptor.process, "_fire_event": interceptor.fire, **runs}
    )


def release(engine: Engine, function: Callable[[Engine, Any], Any]) -> None:
    for name in (_SLOT, "_fire_event", *_RUNS):
        vars(engine).pop(name, None)
    engine._process_function = function


def run(engine: Engine) -> Any:
    """Ignite's own run, to its end or its next interruption."""
    try:
        return getattr(type(engine), _RUNS[not engine.interrupt_resume_enabled])(engine)
    except BaseException:
        forget_run(engine)
        raise


def is_interrupted(engine: Engine) -> bool:
    return engine._internal_run_generator is not None


def forget_run(engine: Engine) -> None:
    """After an exception, ignite would resume the dead run and return at once."""
    engine._internal_run_generator = None


def fire(engine: Engine, event: Any, *args: Any, **kwargs: Any) -> None:
    """Ignite's own firing of an event."""
    type(engine)._fire_event(engine, event, *args, **kwargs)


def is_registered(engine: Engine, event: Any) -> bool:
    return event in engine._allowed_events


@dataclass(frozen=True)
class Handler:
    """One registration of a handler for an event."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def _filtering(self) -> Mapping[str, Any]:
        """The variables of ignite's filtering wrapper, which a profiler may have wrapped again."""
        function: Any = self.function
        while hasattr(function, "_parent") and inspect.isfunction(function):
            variables = inspect.getclosurevars(function).nonlocals
            if "event_filter" in variables:
                return variables
            function = getattr(function, "__wrapped__", None)
        return {}

    @property
    def unfiltered(self) -> Callable[..., Any]:
        return self._filtering.get("handler", self.function)

    @property
    def owner(self) -> Any:
        """The object whose method it is, or else the handler itself."""
        return getattr(inspect.unwrap(self.function), "__self__", self.unfiltered)

    @property
    def filter(self) -> Callable[[Engine, int], bool] | None:
        """The filter of a handler that was added with `every=`, `once=` or `event_filter=`."""
        return self._filtering.get("event_filter")

    def call(self, engine: Engine, args: tuple[Any, ...], kwargs: dict[str, Any], filtered: bool = True) -> None:
        takes_engine = bool(self.args) and (self.args[0] is engine or isinstance(self.args[0], weakref.ref))
        first = (engine,) if takes_engine else ()
        function = self.function if filtered else self.unfiltered
        function(*first, *args, *self.args[takes_engine:], **{**self.kwargs, **kwargs})


def handlers(engine: Engine, event: Any) -> Iterator[Handler]:
    """An event's handlers in order, those added meanwhile included."""
    # Never index the table: an entry for EXCEPTION_RAISED, even an empty one, makes the engine swallow exceptions.
    for entry in engine._event_handlers.get(event, ()):
        yield Handler(*entry)


def all_handlers(engine: Engine) -> list[Handler]:
    return [handler for event in list(engine._event_handlers) for handler in handlers(engine, event)]


def cut_short(engine: Engine, event: Any) -> None:
    """End ignite's own firing of an event after the handler that is running."""
    firing = engine._event_handlers.get(event)
    if firing:
        engine._event_handlers[event] = list(firing)
        firing.clear()


def announcing_signature(announce: Callable[[Engine], None]) -> inspect.Signature:
    """The signature `(engine)`, which tells `announce` of each engine that a handler is being added to.

    `add_event_handler` binds a handler's signature to the engine, to check that it fits. That is the only moment
    before the first iteration at which a handler that is added in this way can learn of its engine.
    """

    class Announcing(inspect.Signature):
        def bind(self, /, *args: Any, **kwargs: Any) -> inspect.BoundArguments:
            bound = super().bind(*args, **kwargs)
            if args and isinstance(args[0], Engine):
                announce(args[0])
            return bound

    return Announcing([inspect.Parameter("engine", inspect.Parameter.POSITIONAL_OR_KEYWORD)])
