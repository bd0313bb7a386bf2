"""Finds out whether reading a device's timing events holds the trainer up."""

from __future__ import annotations

import resource
from time import monotonic_ns  # bound now, as the job's tests may mock it

# Reading an event takes microseconds. So many reads in a row that took this long are no chance.
SLOW_NS, _MAX_SLOW = 200_000, 16
# One that took this long, with no preemption, has waited for something.
_BLOCKED_NS, _MAX_BLOCKED = 1_000_000, 3
# That may also be a page fault or a hypervisor, so one such read is forgiven in this time.
_FORGIVEN_NS = 10_000_000_000


class SlowCallError(Exception):
    """The rest of this read must be left for later."""


def _preemptions() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nivcsw


class SlowCallGuard:
    def __init__(self) -> None:
        self._blocked = 0.0
        self._slow = self._slow_ns = self._preemptions = 0

    def begin_read(self) -> None:
        self._preemptions = _preemptions()

    def note_quick(self) -> None:
        self._slow = 0

    def note_slow(self, call_ns: int, has_drained: bool) -> None:
        """`has_drained`: the device's queue emptied during the call.

        Raises TimeoutError if the timing must stop.
        """
        before_ns, self._slow_ns = self._slow_ns, monotonic_ns()
        has_blocked = has_drained or (
            call_ns >= _BLOCKED_NS and _preemptions() == self._preemptions
        )
        self._slow += 1
        self._blocked = max(0, self._blocked - (self._slow_ns - before_ns) / _FORGIVEN_NS)
        self._blocked += has_blocked
        if self._blocked > _MAX_BLOCKED - 1 or self._slow >= _MAX_SLOW:
            raise TimeoutError("reading a timing event is slow, or waits for the device")
        if has_blocked:
            raise SlowCallError

    def note_busy_device(self) -> None:
        """A device that is still busy after its events were read has not been waited for."""
        self._blocked = 0
