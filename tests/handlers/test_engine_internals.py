"""The private parts of ignite that the handlers rely on. If this fails after an upgrade, fix engine_internals.py."""

import re
from pathlib import Path

import pytest
from ignite.engine import Engine, Events

import monai_nanguard
from monai_nanguard import NanGuard
from monai_nanguard.handlers import engine_internals as internals


def everything_seen(guarded, legacy):
    """Each handler call of a run that uses filters, arguments, changes to the table and an early end of an epoch."""
    engine, calls = Engine(lambda engine, batch: float(batch)), []
    engine.interrupt_resume_enabled = not legacy

    def note(engine, *args, **kwargs):
        calls.append((engine.last_event_name.name, engine.state.iteration, engine.state.output, args, kwargs))

    for event in set(Events) - {Events.EXCEPTION_RAISED}:
        engine.add_event_handler(event, note, "given", key=1)
    engine.add_event_handler(Events.ITERATION_COMPLETED(every=2), lambda word: calls.append(word), "no engine")
    late = (Events.ITERATION_COMPLETED, note, "late")
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=1), lambda: engine.add_event_handler(*late))
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=4), lambda: engine.terminate_epoch())
    guarded and NanGuard().attach(engine)
    engine.run([1, 2, 3], max_epochs=3)
    return calls


@pytest.mark.parametrize("legacy", [False, True])
def test_a_guarded_engine_calls_its_handlers_as_ignite_does(legacy):
    assert everything_seen(True, legacy) == everything_seen(False, legacy)


def test_a_registration_shows_its_filter_and_owner():
    engine, items = Engine(lambda engine, batch: None), []

    class Owner:
        def method(self):
            items.append(1)

    owner = Owner()
    engine.add_event_handler(Events.ITERATION_COMPLETED(every=3), owner.method)
    (handler,) = internals.handlers(engine, Events.ITERATION_COMPLETED)
    assert handler.owner is owner
    assert [handler.filter(engine, iteration) for iteration in (2, 3)] == [False, True]
    engine.state.iteration = 2
    handler.call(engine, (), {})
    handler.call(engine, (), {}, filtered=False)
    assert items == [1]


def test_add_event_handler_shows_the_engine_to_the_signature():
    engine, told = Engine(lambda engine, batch: None), []

    def handler(engine):
        pass

    handler.__signature__ = internals.announcing_signature(told.append)
    engine.add_event_handler(Events.COMPLETED, handler)
    assert told == [engine]


def test_looking_at_handlers_does_not_make_the_engine_swallow_exceptions():
    engine = Engine(lambda engine, batch: 1 / 0)
    assert list(internals.handlers(engine, Events.EXCEPTION_RAISED)) == []
    with pytest.raises(ZeroDivisionError):
        engine.run([1])


def test_no_other_file_touches_them():
    private = re.compile(r"_process_function|_fire_event|_event_handlers|_internal_run|_allowed_events")
    files = Path(monai_nanguard.__file__).parent.rglob("*.py")
    assert [file.name for file in files if private.search(file.read_text())] == ["engine_internals.py"]


@pytest.mark.parametrize("renamed", ["_fire_event", "_internal_run"])
def test_an_ignite_whose_internals_have_changed_is_refused(renamed, monkeypatch):
    """As if ignite called the method under another name, so that the guard's stand-in is never reached."""
    method = getattr(Engine, renamed)
    monkeypatch.setattr(Engine, renamed, property(lambda engine: method.__get__(engine)))
    internals.check_contract.cache_clear()
    with pytest.raises(monai_nanguard.NanGuardError, match="internals of ignite .* have changed.*pip install"):
        NanGuard().attach(Engine(lambda engine, batch: None))
