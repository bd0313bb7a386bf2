"""Reads the timing events that the device has passed, and records the spans between them."""

from __future__ import annotations

from collections import deque
from time import monotonic_ns  # bound now, as the job's tests may mock it
from typing import Any

from .. import _native
from .device_api import DeviceApi
from .device_clock import DeviceClock
from .slow_calls import SLOW_NS, SlowCallError, SlowCallGuard

OTHER, WAIT, UNWATCHED = b"other", b"wait", b"unwatched"

# A device's queue holds about 1,000 tasks, so no host is further ahead than this.
_MAX_EVENTS = 2048


class Mark:
    """A timing event. On the work's stream it ends a span, which `name` and `untimed` describe."""

    __slots__ = ("earliest_ns", "event", "name", "ns", "queued_ns", "ticks", "untimed")

    def __init__(self, event: Any, stream: Any, name: bytes, untimed: int) -> None:
        self.event, self.name, self.untimed = event, name, untimed
        self.ticks = 0  # in nanoseconds, on the device's clock
        self.ns = 0  # when the device passed it, on the host's clock; 0 until that is known
        self.earliest_ns = monotonic_ns()  # the device had not passed it then
        event.record(stream)
        self.queued_ns = monotonic_ns()


class TimedCollective:
    __slots__ = ("begin", "channel", "end", "fields")

    def __init__(self, fields: tuple[Any, ...], channel: Any) -> None:
        self.fields = fields  # its number, and then the arguments of collective_begin
        self.channel = channel
        self.begin: Mark | None = None
        self.end: Mark | None = None


class Reader:
    """Any thread may add marks and collectives. One at a time may call the rest."""

    def __init__(self, api: DeviceApi) -> None:
        self.marks: deque[Mark] = deque()  # on the work's stream, in order
        self.side_marks: deque[Mark] = deque()
        self.collectives: deque[TimedCollective] = deque()
        self.stream_id = 0
        self.has_no_waits_left = False  # the device is known to be in no collective
        self.read_ns = monotonic_ns()
        self._api = api
        self._clock = DeviceClock()
        self._free: list[Any] = []
        self._event_count = 0
        self._last: Mark | None = None  # that was read. The next is timed from its event.
        self._open_spans: list[int] = []
        self._guard = SlowCallGuard()
        self._was_slow = False
        self._unpassed: Mark | None = (
            None  # the newest, if the device had not passed it at the read
        )

    def take_event(self) -> Any:
        """None if all are in use."""
        if self._free:
            return self._free.pop()
        if self._event_count == _MAX_EVENTS:
            return None
        self._event_count += 1
        return self._api.new_event()

    def _time(self, mark: Mark, earlier: Mark | None) -> bool:
        """Sets its ticks, if the device has passed it."""
        began_ns = monotonic_ns()
        if not mark.event.query():
            mark.earliest_ns = began_ns
            return False
        if earlier:
            mark.ticks = earlier.ticks + int(1e6 * self._api.elapsed_ms(earlier.event, mark.event))
        call_ns = monotonic_ns() - began_ns
        if call_ns < SLOW_NS:
            self._guard.note_quick()
        else:
            self._guard.note_slow(call_ns, bool(self._unpassed and self._unpassed.event.query()))
        return True

    def _record_spans(self, passed: list[Mark]) -> None:
        now_ns = monotonic_ns()
        least_ns = max(mark.earliest_ns - mark.ticks for mark in passed)
        self._clock.update(least_ns, now_ns - passed[-1].ticks, now_ns)
        offset_ns, device_id, last = self._clock.offset_ns, self._api.index, self._last
        for mark in passed:
            mark.ns = mark.ticks + offset_ns
            if last:
                # No span is empty, so that their order is that of their starts.
                mark.ns = max(mark.ns, last.ns + 1)
                lead_ns = max(0, mark.ns - mark.queued_ns)
                _native.stream_span(
                    last.ns, mark.ns, 0, lead_ns, mark.untimed, device_id, self.stream_id, mark.name
                )
                self._free.append(last.event)
            last = mark
        self._last = last

    def _read_marks(self) -> None:
        marks, passed, earlier = self.marks, [], self._last
        try:
            while marks and self._time(marks[0], earlier):
                earlier = marks.popleft()
                passed.append(earlier)
        finally:
            if passed:
                self._record_spans(passed)
        side = self.side_marks
        for _ in range(len(side) if earlier else 0):
            if not self._time(side[0], earlier):
                side.rotate(-1)
                continue
            mark = side.popleft()
            ns = min(mark.ticks + self._clock.offset_ns, monotonic_ns())
            mark.ns = max(ns, mark.earliest_ns)
            self._free.append(mark.event)

    def read(self) -> None:
        last = self._last
        self._guard.begin_read()
        newest = self.marks[-1] if self.marks else None
        self._unpassed = newest if newest and not newest.event.query() else None
        try:
            self._read_marks()
            self._was_slow = False
            if self._last is not last and self._unpassed and not self._unpassed.ns:
                self._guard.note_busy_device()
        except SlowCallError:
            self._was_slow = True
        self.read_ns = monotonic_ns()

    def show(self, name: bytes, untimed: int, busy_since_ns: int, is_blocked: bool = False) -> None:
        """Records the collectives that have ended, and shows the monitor what has not.

        The arguments describe the span after the last mark. The device has not finished what was
        queued by `busy_since_ns`, unless that is 0. With `is_blocked`, this stays true.
        """
        now_ns, spans, collectives = self.read_ns, [], self.collectives
        for _ in range(len(collectives)):
            timed = collectives.popleft()
            start_ns = timed.begin.ns if timed.begin else 0
            if start_ns and timed.end and timed.end.ns:
                _native.timed_collective(start_ns, max(start_ns, timed.end.ns), 0, *timed.fields)
                continue
            if timed.begin or not timed.end:
                collectives.append(timed)
            if start_ns:
                spans.append(_native.timed_collective(start_ns, now_ns, 1, *timed.fields))
        if self.marks:
            mark = self.marks[0]
            name, untimed = mark.name, mark.untimed
            # After a slow call it is not known whether the device has passed the mark.
            busy_since_ns = 0 if self._was_slow else mark.queued_ns
        if self._last:
            start_ns = self._last.ns
            busy_ns = max(0, now_ns - max(start_ns, busy_since_ns)) if busy_since_ns else 0
            if is_blocked:
                now_ns, busy_ns = 0, max(1, now_ns - start_ns)
            untimed = 0 if self.has_no_waits_left else untimed
            ids = self._api.index, self.stream_id
            spans.append(_native.stream_span(start_ns, now_ns, 1, busy_ns, untimed, *ids, name))
        self._replace_open_spans(spans)

    def _replace_open_spans(self, spans: list[int]) -> None:
        earlier, self._open_spans = self._open_spans, spans
        for span in earlier:
            _native.withdraw(span)

    def show_nothing(self) -> None:
        self._replace_open_spans([])

    def show_unwatched(self) -> None:
        """From the last mark on."""
        start_ns = self._last.ns if self._last else monotonic_ns()
        span = _native.stream_span(start_ns, 0, 1, 0, 0, self._api.index, self.stream_id, UNWATCHED)
        self._replace_open_spans([span])
