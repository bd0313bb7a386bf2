"""Ends a collective's span when its work completes, with no Python on the backend's threads.

A callback on the work's future would be exact, but it makes gloo's thread wait for the GIL. That
holds up transfers, deadlocks a group's destructor, and aborts a process that is exiting. So a span
ends when the trainer has waited for it, or else when a thread of ours finds it complete.

DDP waits for the last collective of a backward pass at once, so the thread is not woken for that
one, as long as an occasional check shows that the pass does end with it.
"""

from __future__ import annotations

import _thread
import atexit
import os
import sys
from time import monotonic, sleep  # bound now, as the job's tests may mock them
from typing import Any

from _rankscope_hook import attempt

from .. import _native
from . import gloo_threads

_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.001, 0.05
_PAUSE_BY_AGE = 0.05
_PASSES_BETWEEN_CHECKS, _IDLE_PAUSE_S = 31, 1.0
_SLACK_BY_STEP = 0.02  # well below the least slowdown that is a finding
_MAX_WORKS, _MAX_ORPHANS = 512, 8


class _Pending:
    """`storages` are those of its tensors, if only a wait can complete it."""

    __slots__ = ("began_s", "is_polled", "span", "storages", "work")

    def __init__(self, work: Any, span: int, is_polled: bool, storages: tuple[int, ...]) -> None:
        self.work, self.span, self.is_polled, self.storages = work, span, is_polled, storages
        self.began_s = monotonic()


class _Watch:
    def __init__(self) -> None:
        self.pending: dict[int, _Pending] = {}  # by the work's id
        self.launched = 0  # polled works since a backward pass last ended
        self._last_of_pass = 0  # which of them a pass is assumed to end with, if any
        self._unchecked_left = 0
        self._passed_s = monotonic()
        self._polled_s = 0.0  # when the thread last found any pending
        self._wakeup = _thread.allocate_lock()  # held while the thread has nothing to do
        self._looking = _thread.allocate_lock()
        self._has_thread = False

    def add(self, work: Any, span: int, is_polled: bool, storages: tuple[int, ...]) -> None:
        self.pending[id(work)] = _Pending(work, span, is_polled, storages)
        self.launched += is_polled
        if is_polled and not (self._unchecked_left and self.launched == self._last_of_pass):
            self._wake()

    def _wake(self) -> None:
        if not self._has_thread:
            self._has_thread = True
            _thread.start_new_thread(attempt, ("the ends of collectives", self._poll))
        try:  # noqa: SIM105 - this may be every step's path
            self._wakeup.release()
        except RuntimeError:
            pass

    def end_pass(self) -> None:
        """A backward pass has returned, so DDP has waited for its collectives."""
        launched, self.launched = self.launched, 0
        before_s, self._passed_s = self._passed_s, monotonic()
        slack_s = max(_SHORTEST_PAUSE_S, _SLACK_BY_STEP * (self._passed_s - before_s))
        ends_with_it = bool(self.pending) or self._passed_s - self._polled_s < slack_s
        self.end_completed()
        if not launched:
            return
        if self.pending and any(entry.is_polled for entry in list(self.pending.values())):
            self._unchecked_left = 0
            self._wake()
        elif self._unchecked_left and launched == self._last_of_pass:
            self._unchecked_left -= 1
        else:
            self._last_of_pass = launched
            self._unchecked_left = _PASSES_BETWEEN_CHECKS if ends_with_it else 0

    def end(self, key: int) -> None:
        found = self.pending.pop(key, None)
        if found:
            _native.end(found.span)

    def end_completed(self) -> None:
        for key, entry in list(self.pending.items()):
            if entry.work.is_completed():
                self.end(key)

    def end_waited_for(self, storage: int) -> None:
        for key, entry in list(self.pending.items()):
            if storage in entry.storages:
                self.end(key)

    def _discard(self, key: int) -> None:
        """Its end will not be seen. Left open, its span would look like a hang."""
        found = self.pending.pop(key, None)
        if found:
            _native.discard(found.span)

    def trim(self, registered: int) -> None:
        """A work keeps its tensors, so those that nobody is seen to wait for must not pile up.

        PyTorch itself keeps `registered` works, for the waits of functional collectives.
        """
        self.end_completed()
        entries = list(self.pending.items())
        orphans = [k for k, e in entries if e.storages and sys.getrefcount(e.work) <= 2]
        for key in orphans[: -(_MAX_ORPHANS + registered)]:
            self._discard(key)
        # The oldest stay, since a hang is in the first that did not complete.
        for key in list(self.pending)[_MAX_WORKS:]:
            self._discard(key)

    def _poll_once(self) -> float:
        """Ends completed works. Returns the start time of the newest polled one left, or 0."""
        with self._looking:
            if self.pending:
                self.end_completed()
                self._polled_s = monotonic()
            return max((e.began_s for e in list(self.pending.values()) if e.is_polled), default=0)

    def _poll(self) -> None:
        while True:
            # A pass that hangs after its last collective must not seem to hang in it.
            if not self._wakeup.acquire(timeout=_IDLE_PAUSE_S) and not self.pending:
                continue
            pause_s = _SHORTEST_PAUSE_S
            while True:
                # A new work cuts a long pause short.
                if self._wakeup.acquire(timeout=pause_s):
                    sleep(_SHORTEST_PAUSE_S)
                began_s = self._poll_once()
                if not began_s:
                    break
                pause_s = _PAUSE_BY_AGE * (monotonic() - began_s)
                pause_s = min(max(pause_s, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)

    def close(self) -> None:
        """Neither our thread nor gloo's may be inside PyTorch when the interpreter shuts down."""
        if self._looking.acquire(timeout=1):
            attempt("the ends of collectives", self.end_completed)
            self.pending.clear()
        attempt("the ends of collectives", gloo_threads.wait_until_idle)


watch = _Watch()
_inherited: list[_Watch] = []


def _reset_after_fork() -> None:
    """A forked child keeps its parent's works, whose destructors may wait for threads it lacks."""
    global watch
    _inherited.append(watch)
    watch = _Watch()


os.register_at_fork(after_in_child=_reset_after_fork)
atexit.register(lambda: watch.close())
