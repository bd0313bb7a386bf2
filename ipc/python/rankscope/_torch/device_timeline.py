"""Records timing events on the stream that a trainer's work is on. docs/devices.md has the method.

Events are recorded and read on the trainer's own threads, where a graph capture can be seen. A
thread of ours reads them only while the trainer stands still.
"""

from __future__ import annotations

import _thread
from collections import deque
from time import monotonic_ns, sleep  # bound now, as the job's tests may mock them
from typing import Any

from _rankscope_hook import attempt, warn_of

from .. import _native
from . import group_counters
from .device_api import DeviceApi, stream_is_capturing
from .device_reader import OTHER, UNWATCHED, WAIT, Mark, Reader

# Beyond so many marks in a step, as in a long evaluation, there is one in each interval.
_MAX_MARKS_OF_STEP, _SPARSE_INTERVAL_NS = 1024, 50_000_000
# Within a long step, events are read at the end of a phase, but no more often than this.
_READ_INTERVAL_NS = 100_000_000
# A standstill is at least this long, or so many steps. Both are under half of the hang limit.
_STANDSTILL_NS, _STANDSTILL_STEPS, _FIRST_STANDSTILL_NS = 400_000_000, 2, 4_000_000_000
_POLL_S = 0.2
_MAX_KNOWN_STREAMS = 8
# A device that is less far behind its host has room in its queue.
_BEHIND_NS = 2_000_000


class Timeline:
    """A call that fails, or that waits for the device, stops it for good."""

    def __init__(self, api: DeviceApi, in_autograd: Any) -> None:
        self.api, self.reader = api, Reader(api)
        self.stream = api.current_stream()
        self.name = OTHER  # of the span in progress
        self.untimed = 0  # the waits in it that were not timed
        self.last: Mark | None = None
        self.captures = 0  # that are known to have begun, on any thread
        self._known_streams: deque[Any] = deque(maxlen=_MAX_KNOWN_STREAMS)
        self.has_replayed = False  # a graph, whose collectives no backend counts
        self.is_on = True
        self.passes = 0  # backward passes in progress
        self._in_autograd = in_autograd
        self._owner = _thread.get_ident()
        self._outer_names: list[bytes] = []
        self._marks_left = _MAX_MARKS_OF_STEP
        self._is_marking = self._has_lapsed = self._saw_capture = False
        self._stepped_ns = self._active_ns = 0
        self._steps_ns: deque[int] = deque(maxlen=3)  # the last lengths; one may be a long pause
        self._probe: Mark | None = None
        self._reading = _thread.allocate_lock()
        _thread.start_new_thread(self._watch, ())

    def stop(self, error: Exception) -> None:
        if self.is_on:
            self.is_on = False
            warn_of("device times", error)
            self.reader.show_unwatched()

    def is_on_training_thread(self) -> bool:
        return _thread.get_ident() == self._owner

    def is_on_path(self) -> bool:
        """Whether this is the training thread, or one that runs its backward pass."""
        return _thread.get_ident() == self._owner or (self.passes > 0 and self._in_autograd())

    def begin_capture(self) -> None:
        """Lets a call of our thread's end first."""
        self.captures += 1
        if self._reading.acquire(timeout=0.1):
            self._reading.release()

    def may_call_device(self) -> bool:
        self._saw_capture = bool(self.captures) or self.api.is_capturing()
        return not self._saw_capture

    def _record(self, stream: Any, name: bytes, untimed: int) -> Mark | None:
        event = None if _native.idle.value else self.reader.take_event()
        if event is None:
            return None
        if not (
            self.api.record_keeps_gil and self._may_fill_queue() and self._reading.acquire(False)
        ):
            return Mark(event, stream, name, untimed)
        # While a record waits for room in the queue with the GIL, our thread cannot look.
        try:
            self.reader.read()
            self.reader.show(name, untimed, 0, is_blocked=True)
            mark = Mark(event, stream, name, untimed)
            self.reader.show(name, untimed, 0)
        finally:
            self._reading.release()
        return mark

    def _may_fill_queue(self) -> bool:
        try:
            since_ns = self.reader.marks[0].queued_ns
        except IndexError:
            since_ns = self._active_ns
        return monotonic_ns() - since_ns > _BEHIND_NS

    def mark(self, following: bytes, untimed_before: int = 0) -> Mark | None:
        """Ends the span in progress, and begins one with that name."""
        if self._is_marking or not self.is_on:  # as in a garbage collection that we caused
            return None
        name, self.name = self.name, following
        if self._marks_left <= 0 and monotonic_ns() < self._active_ns + _SPARSE_INTERVAL_NS:
            self.untimed += 1
            return None
        self._is_marking = True
        try:
            if not self.may_call_device():
                return None
            if self._has_lapsed:
                name = UNWATCHED
            elif name is WAIT and self.untimed:
                name = OTHER
            mark = self._record(self.stream, name, self.untimed + untimed_before)
            self._has_lapsed = mark is None
            if mark:
                self.reader.marks.append(mark)
                self.last, self.untimed, self._active_ns = mark, 0, mark.queued_ns
                self._marks_left -= 1
            return mark
        except Exception as error:
            self.stop(error)
            return None
        finally:
            self._is_marking = False

    def mark_side(self, stream: Any) -> Mark | None:
        """On another stream than the work's."""
        if self._marks_left <= 0 or not self.may_call_device():
            return None
        mark = self._record(stream, OTHER, 0)
        if mark:
            self.reader.side_marks.append(mark)
            self._marks_left -= 1
        return mark

    def follow_current_stream(self) -> None:
        try:
            if self.is_on and self.may_call_device():
                self.stream = self.api.current_stream()
                self.reader.stream_id = self.stream.stream_id
        except Exception as error:
            self.stop(error)

    def enter(self, name: bytes) -> None:
        """A phase begins, or with OTHER, a time in which the host launches nothing."""
        if _thread.get_ident() != self._owner:
            if name not in (b"backward", b"optimizer") or self._in_autograd() or self.passes:
                return
            self._owner, self._outer_names = _thread.get_ident(), []
        self._outer_names.append(self.name)
        if name is not OTHER:
            self.follow_current_stream()
        self.mark(name)

    def leave(self) -> Mark | None:
        if _thread.get_ident() != self._owner:
            return None
        mark = self.mark(self._outer_names.pop() if self._outer_names else OTHER)
        if monotonic_ns() > self.reader.read_ns + _READ_INTERVAL_NS:
            self.read()
        return mark

    def end_step(self) -> None:
        now_ns = monotonic_ns()
        self.read()
        if self._stepped_ns:
            self._steps_ns.append(now_ns - self._stepped_ns)
        self._stepped_ns = now_ns
        self._marks_left = _MAX_MARKS_OF_STEP

    def read(self) -> None:
        if not self.is_on or not self._reading.acquire(False):
            return
        try:
            if self.may_call_device():
                self.reader.read()
                self.reader.show(self.name, self.untimed, 0)
        except Exception as error:
            self.stop(error)
        finally:
            self._reading.release()

    def remember_stream(self, stream: Any) -> None:
        """So that a graph capture on it is seen from other threads."""
        if stream is not None and stream not in self._known_streams:
            self._known_streams.append(stream)

    def _stands_still(self) -> bool:
        limit_ns = _FIRST_STANDSTILL_NS
        if self._steps_ns:
            limit_ns = max(_STANDSTILL_NS, _STANDSTILL_STEPS * min(self._steps_ns))
        return monotonic_ns() - self._active_ns > limit_ns

    def _any_capture(self) -> bool:
        if self.captures or self._saw_capture or self.api.is_capturing():
            return True
        return any(map(stream_is_capturing, (self.stream, *self._known_streams)))

    def _probe_stream(self) -> int:
        """For what was launched after the last mark. Returns since when the device has had it."""
        probe = self._probe
        if probe and probe.earliest_ns > self._active_ns and not probe.event.query():
            return probe.queued_ns
        self.reader.show(self.name, self.untimed, 0, is_blocked=True)
        event = probe.event if probe else self.api.new_event()
        self._probe = Mark(event, self.stream, OTHER, 0)
        return 0

    def _look(self) -> None:
        self.reader.read()
        busy_since_ns = 0 if self.reader.marks else self._probe_stream()
        if (busy_since_ns or self.reader.marks) and not self.has_replayed:
            attempt("the groups' counters", self._ask_groups)
        self.reader.show(UNWATCHED if self._has_lapsed else self.name, self.untimed, busy_since_ns)
        self.reader.has_no_waits_left = False

    def _ask_groups(self) -> None:
        self.reader.has_no_waits_left = group_counters.all_are_idle(self.api.type)

    def _watch(self) -> None:
        is_prepared = False
        while self.is_on:
            sleep(_POLL_S)
            if _native.idle.value or not self._stands_still() or not self._reading.acquire(False):
                continue
            try:
                if not is_prepared and not (self.captures or self._saw_capture):
                    self.api.prepare_thread()
                    is_prepared = True
                if is_prepared and self.is_on and not self._any_capture():
                    self._look()
            except Exception as error:
                self.stop(error)
            finally:
                self._reading.release()

    def close(self) -> None:
        """Our thread may not be inside PyTorch when the interpreter shuts down."""
        is_stuck = self._stands_still()
        if not is_stuck:
            self.read()
        if self._reading.acquire(timeout=1) and self.is_on and not is_stuck:
            self.reader.show_nothing()
        self.is_on = False
