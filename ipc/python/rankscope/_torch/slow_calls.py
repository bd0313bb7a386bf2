"""Finds out whether reading a device's timing events holds the trainer up."""

from __future__ import annotations

import resource

# Reading an event takes microseconds. A read that took this long has waited for the device,
_BLOCKED_NS, _MAX_BLOCKED = 1_000_000, 3
# and so many in a row that took this long are no chance.
_SLOW_NS, _MAX_SLOW = 100_000, 16
# A call may also be held up by a page fault or a hypervisor, so one is forgiven in so many reads.
_READS_TO_FORGIVE = 64


class SlowCallError(Exception):
    """The rest of this read must be left for later."""


def _preemptions() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nivcsw


class SlowCallGuard:
    def __init__(self) -> None:
        self._blocked = 0.0
        self._slow = self._preemptions = 0

    def begin_read(self) -> None:
        self._preemptions = _preemptions()

    def check(self, call_ns: int) -> None:
        """Raises TimeoutError if the timing must stop."""
        if call_ns < _SLOW_NS:
            self._slow = 0
            return
        self._slow += 1
        if call_ns >= _BLOCKED_NS:
            self._blocked += _preemptions() == self._preemptions
        if self._blocked > _MAX_BLOCKED - 1 or self._slow >= _MAX_SLOW:
            raise TimeoutError("reading a timing event is slow, or waits for the device")
        if call_ns >= _BLOCKED_NS:
            raise SlowCallError

    def end_read(self, was_device_busy: bool) -> None:
        """Quick calls beside a busy device prove that they do not wait for it."""
        self._blocked = 0 if was_device_busy else max(0, self._blocked - 1 / _READS_TO_FORGIVE)
