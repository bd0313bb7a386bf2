"""A range in the domain "profiler" while PyTorch's profiler warms up, records or writes."""

from __future__ import annotations

import os
import weakref
from typing import Any

from _rankscope_hook import attempt

from .. import _native
from .wrapping import NO_RANGE, Hook, replace


class _Marker:
    """One range is open for as long as any profiler runs, or any call works on its results."""

    def __init__(self) -> None:
        self._running: dict[int, weakref.ref[Any]] = {}
        self._calls = 0
        self._span: int | None = None

    def _update(self) -> None:
        is_wanted = self._running or self._calls > 0
        if is_wanted and self._span is None:
            self._span = _native.range_begin(b"torch.profiler", b"profiler")
        elif not is_wanted and self._span is not None:
            span, self._span = self._span, None
            _native.end(span)

    def start(self, profile: Any) -> None:
        key = id(profile)
        # A profiler that fails to start is never stopped.
        self._running[key] = weakref.ref(profile, lambda _: self.stop(key))
        self._update()

    def stop(self, key: int) -> None:
        self._running.pop(key, None)
        self._update()

    def count_calls(self, change: int) -> None:
        self._calls += change
        self._update()

    def reset(self) -> None:
        self._running, self._calls, self._span = {}, 0, None


_marker = _Marker()


def _before_start(profile: Any = None, /, *args: Any, **kwargs: Any) -> bytes:
    attempt("profilers", _marker.start, profile)
    return NO_RANGE


def _after_start(profile: Any, has_returned: bool) -> None:
    if not has_returned:
        _after_stop(profile, has_returned)


def _after_stop(profile: Any, has_returned: bool) -> None:
    attempt("profilers", _marker.stop, id(profile))


def _before_call(*args: Any, **kwargs: Any) -> bytes:
    attempt("profilers", _marker.count_calls, 1)
    return NO_RANGE


def _after_call(profile: Any, has_returned: bool) -> None:
    attempt("profilers", _marker.count_calls, -1)


def hook_profiler(torch: Any) -> None:
    """torch.profiler runs a profile of torch.autograd.profiler for each cycle of its schedule."""
    inner, outer = torch.autograd.profiler.profile, torch.profiler.profile
    os.register_at_fork(after_in_child=_marker.reset)
    replace([inner], "__exit__", Hook(None, _after_stop, b""))
    replace([inner], "_prepare_trace", Hook(_before_start, _after_start, b""))
    works_on_results = Hook(_before_call, _after_call, b"")
    replace([outer], "_trace_ready", works_on_results)
    for name in ("export_chrome_trace", "export_stacks", "key_averages", "events"):
        owner = next(base for base in outer.__mro__ if name in vars(base))
        replace([owner], name, works_on_results)
        if name in vars(inner):
            replace([inner], name, works_on_results)
