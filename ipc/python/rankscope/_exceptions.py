"""Records the exceptions that end a thread, that clean-up code runs for, or that are printed.

The last kind covers all that catch an exception only to report it: multiprocessing, a loader's
workers, and a script that logs it and exits.
"""

from __future__ import annotations

import atexit
import sys
import threading
from time import monotonic  # bound now, as the job's tests may mock it
from types import ModuleType
from typing import Any

from _rankscope_hook import attempt, when_imported

from . import _native

# A job that logs an exception in every step gets so many recorded at once, and then one a second.
_BURST = 16
_MAX_CONTEXTS = 16
# Programs catch these to choose what to do next.
_EXPECTED = (StopIteration, GeneratorExit, SystemExit, ImportError, AttributeError)

_is_watching = False
_paid_until = 0.0


def _stack_of(error: BaseException) -> bytes:
    frames = []
    link = error.__traceback__
    while link:
        code = link.tb_frame.f_code
        if "/rankscope/_" not in code.co_filename:
            frames.append(f"{code.co_name} ({code.co_filename}:{link.tb_lineno})".replace(";", ":"))
        link = link.tb_next
    return _native.encode(";".join(frames))


def _first_of(error: BaseException) -> BaseException:
    """An error in clean-up code hides the one that came up through the calls before it."""
    for _ in range(_MAX_CONTEXTS):
        earlier = error.__context__
        if earlier is None or error.__suppress_context__ or isinstance(earlier, _EXPECTED):
            break
        if not (earlier.__traceback__ and earlier.__traceback__.tb_next):
            break
        error = earlier
    return error


def _put(error: BaseException, source: bytes) -> None:
    error = _first_of(error)
    try:
        message = str(error)
    except Exception:
        message = ""
    kind = _native.encode(type(error).__name__)
    _native.exception(kind, _native.encode(message[:1024]), source, _stack_of(error))


def record(error: object, source: bytes) -> None:
    global _paid_until
    if not isinstance(error, BaseException) or _native.idle.value:
        return
    if source != b"uncaught":
        now = monotonic()
        if _paid_until > now + _BURST:
            return
        _paid_until = max(_paid_until, now) + 1
    attempt("exceptions", _put, error, source)


def _hook_printing(traceback: ModuleType) -> None:
    def before(self: Any = None, kind: Any = None, error: Any = None, *a: Any, **kw: Any) -> None:
        if kw.get("_seen") is None:  # which is given for the exceptions behind the first
            record(error, b"logged")

    _native.intercept(traceback.TracebackException.__init__, _native.Hook(before, None, b""))


def _record_last() -> None:
    """For a program whose own sys.excepthook does not call the one before it."""
    record(getattr(sys, "last_value", None), b"uncaught")


def watch() -> None:
    global _is_watching
    if _is_watching:
        return
    _is_watching = True
    print_error, print_thread_error = sys.excepthook, threading.excepthook

    def on_error(kind: Any, error: Any, traceback: Any) -> None:
        atexit.unregister(_record_last)
        record(error, b"uncaught")
        print_error(kind, error, traceback)

    def on_thread_error(arguments: Any) -> None:
        record(arguments.exc_value, b"uncaught")
        print_thread_error(arguments)

    sys.excepthook, threading.excepthook = on_error, on_thread_error
    atexit.register(_record_last)
    when_imported("traceback", "exceptions", _hook_printing)
