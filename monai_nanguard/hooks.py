"""Patches each torch function at most once, and calls handlers. A handler runs only on the thread that added it."""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial, wraps
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from monai_nanguard import torch_compat
from monai_nanguard.imports import when_imported
from monai_nanguard.patching import Undo
from monai_nanguard.torch_compat import never_compiled, skip_frame_in_compile

_replay_lock = threading.RLock()


def without_compiler() -> AbstractContextManager[Any]:
    """Compiled code runs uncompiled, from this call until the context is left."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


@contextmanager
def replay_settings() -> Iterator[None]:
    """Turn off warnings, compilation and earlier handlers for a replay. Threads take turns, as settings are global."""
    with (
        _replay_lock,
        earlier_handlers_muted(),
        warnings.catch_warnings(),
        without_compiler(),  # A compiled model that meets a dispatch mode would stay eager for good.
        torch.jit.optimized_execution(False),
    ):
        warnings.simplefilter("ignore")
        yield


_patch_lock = threading.RLock()


_UNGUARDED = object()  # The scope of the handlers that hear every thread without a guard.
_EVERY_THREAD, _NOBODY = object(), object()


class _Thread(threading.local):
    """What the patches know of one thread.

    Attributes:
        scope: Marks the handlers that hear this thread.
        is_guarded: Whether `guard_training` covers it.
        bypassed: The patch whose calls go straight to torch for now.
    """

    def __init__(self) -> None:
        self.scope = object()
        self.owner: object = None
        self.is_guarded = False
        self.bypassed: object = None


_thread = _Thread()


def owner() -> object:
    """Return the object that has claimed this thread's calls with `owned_by`, or `None`."""
    return _thread.owner


@contextmanager
def owned_by(owner: object) -> Iterator[None]:
    """Inside, no loop but `owner` looks at this thread's calls, so that nothing is guarded twice."""
    outer, _thread.owner = _thread.owner, owner
    try:
        yield
    finally:
        _thread.owner = outer


@contextmanager
def earlier_handlers_muted() -> Iterator[None]:
    """Mute this thread's existing handlers inside the block. Handlers added inside the block are called."""
    outer, _thread.scope = _thread.scope, object()
    try:
        yield
    finally:
        _thread.scope = outer


@contextmanager
def all_handlers_muted() -> Iterator[None]:
    """Inside, this thread's calls reach no handler, not even one that hears every thread."""
    outer, _thread.scope = _thread.scope, _NOBODY
    try:
        yield
    finally:
        _thread.scope = outer


class _Patch:
    """One function of a class or module, routed through handlers."""

    def __init__(self, owner: Any, name: str) -> None:
        self.handlers: tuple[tuple[object, Callable[..., Any]], ...] = ()
        self.owner, self.name = owner, name
        self.original = original = vars(owner)[name]

        @skip_frame_in_compile
        def routed(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or _thread.bypassed is self or is_compiling():
                return original(*args, **kwargs)
            call, scope = original, _thread.scope
            for own, handler in self.handlers:
                if own is scope or (own is _EVERY_THREAD and scope is not _NOBODY):
                    call = partial(handler, call)
            return call(*args, **kwargs)

        self.routed = wraps(original)(routed)

    def install(self) -> None:
        if vars(self.owner)[self.name] is self.original:
            setattr(self.owner, self.name, self.routed)

    def uninstall(self) -> None:
        """Without handlers the wrapper only passes calls on, so it stays if another wraps it or may be tracing it."""
        # The garbage collector can end a guard at any time, and the compiler fails if a function changes under it.
        if vars(self.owner)[self.name] is self.routed and not torch_compat.is_compiler_busy():
            setattr(self.owner, self.name, self.original)


class _OptimizerHook:
    """torch's hook before or after the step of any optimizer. `register` names the function that adds it."""

    def __init__(self, register: str) -> None:
        self._register = register
        self.handlers: tuple[tuple[object, Callable[..., Any]], ...] = ()
        self._handle: Any = None
        self._has_other_callers = self._is_running = False

    @never_compiled
    def _hook(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        own = [handler for scope, handler in self.handlers if scope is _thread.scope]
        self._has_other_callers |= not own and threading.active_count() > 1
        if not (_thread.is_guarded or _thread.owner):
            own += [handler for scope, handler in self.handlers if scope is _UNGUARDED]
        was_running, self._is_running = self._is_running, True
        try:
            for handler in own:
                args, kwargs = handler(optimizer, args, kwargs) or (args, kwargs)
        finally:
            self._is_running = was_running
        return args, kwargs

    def install(self) -> None:
        if self._handle is None:
            self._handle = getattr(sys.modules["torch.optim.optimizer"], self._register)(self._hook)

    def uninstall(self) -> None:
        # Removing a hook while a thread is inside it would raise in that thread.
        if self._handle is not None and not (self._has_other_callers or self._is_running):
            self._handle.remove()
            self._handle = None


_patches: dict[tuple[Any, str], _Patch] = {}
_pre_hook = _OptimizerHook("register_optimizer_step_pre_hook")
_post_hook = _OptimizerHook("register_optimizer_step_post_hook")


def _add_handler(
    undo: list[Undo],
    patch: _Patch | _OptimizerHook,
    handler: Callable[..., Any],
    scope: object = None,
    innermost: bool = False,
) -> None:
    entry = (scope or _thread.scope, handler)

    def remove() -> None:
        with _patch_lock:
            patch.handlers = tuple(other for other in patch.handlers if other is not entry)
            if not patch.handlers:
                patch.uninstall()

    undo.append(remove)
    if _thread.bypassed is patch:
        end_bypass()
    patch.handlers = (entry, *patch.handlers) if innermost else (*patch.handlers, entry)
    patch.install()


def intercept(
    undo: list[Undo],
    owner: Any,
    name: str,
    handler: Callable[..., Any],
    on_all_threads: bool = False,
    innermost: bool = False,
) -> None:
    """Until `undo` is run, this thread's calls of `owner.name(...)` become `handler(original, ...)`.

    A later handler is called before an earlier one, unless it is `innermost`.
    """
    with _patch_lock:
        patch = _patches.get((owner, name))
        # The same wrapper is used again where it can be, since a new one would make torch.compile start over.
        if patch is None or not (patch.handlers or vars(owner)[name] in (patch.original, patch.routed)):
            patch = _patches[owner, name] = _Patch(owner, name)
        _add_handler(undo, patch, handler, _EVERY_THREAD if on_all_threads else None, innermost)


@skip_frame_in_compile
def bypass(owner: Any, name: str) -> None:
    """For the only handler of a function: skip it in the calls inside its own, until `end_bypass` or a new handler."""
    patch = _patches[owner, name]
    _thread.bypassed = patch if len(patch.handlers) == 1 else None


@skip_frame_in_compile
def end_bypass() -> None:
    _thread.bypassed = None


def intercept_when_imported(undo: list[Undo], module: str, kind: str, name: str, handler: Callable[..., Any]) -> None:
    """`intercept` for a method of a class whose module the program may import later, or never."""

    def install(imported: Any) -> None:
        if name in vars(getattr(imported, kind, object)):
            intercept(undo, getattr(imported, kind), name, handler)

    when_imported(undo, module, install)


def before_any_optimizer(undo: list[Undo], handler: Callable[[Any, Any, Any], Any]) -> None:
    """Until `undo` is run, `handler` is a step pre-hook of every optimizer that this thread steps."""
    with _patch_lock:
        _add_handler(undo, _pre_hook, handler)


def before_unguarded_optimizer(undo: list[Undo], handler: Callable[[Any, Any, Any], None]) -> None:
    """Mark this thread as guarded. Until `undo` is run, `handler` is a step pre-hook on the threads that are not."""
    _thread.is_guarded = True
    with _patch_lock:
        _add_handler(undo, _pre_hook, handler, _UNGUARDED)


def after_any_optimizer(undo: list[Undo], handler: Callable[[Any, Any, Any], None]) -> None:
    """Like `before_any_optimizer`, for a post-hook. The handler runs after the optimizer's own hooks."""
    with _patch_lock:
        _add_handler(undo, _post_hook, handler)


def with_own_method(kind: Any, name: str) -> set[type]:
    """The class and those of its subclasses that define the method."""
    below = (with_own_method(subclass, name) for subclass in kind.__subclasses__())
    return ({kind} if name in vars(kind) else set()).union(*below)


_INNER_OPTIMIZERS = ("optimizer", "_optimizer", "base_optimizer")


def hookable(optimizer: Any) -> torch.optim.Optimizer | None:
    """Return the torch optimizer that steps: `optimizer`, the optimizer in a wrapper such as Lookahead, or `None`."""
    for _ in range(4):
        attributes = getattr(optimizer, "__dict__", {})
        inner = next((attributes[key] for key in _INNER_OPTIMIZERS if key in attributes), None)
        if inner is None and isinstance(optimizer, torch.optim.Optimizer):
            if torch_compat.has_step_hooks(optimizer):
                return optimizer
            inner = next((value for value in attributes.values() if isinstance(value, torch.optim.Optimizer)), None)
        optimizer = inner
    return None
