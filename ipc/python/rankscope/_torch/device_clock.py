"""Puts a device's times on the host's clock, with no synchronisation."""

from __future__ import annotations

# Two crystals differ by less than this.
_MOST_DRIFT = 100e-6
# An idle device passes an event within this time.
_LATENCY_NS = 100_000


class DeviceClock:
    """`offset_ns`, added to a time of the device's, gives the host's.

    The device passes an event after the host has recorded it, and before the host finds it passed.
    The first bound is tight whenever the queue is empty, which is when the offset matters.
    """

    def __init__(self) -> None:
        self.offset_ns = 0
        self._updated_ns = 0

    def update(self, least_ns: int, most_ns: int, now_ns: int) -> None:
        """Takes the bounds on the offset that the events read just now give."""
        drift_ns = int(_MOST_DRIFT * (now_ns - self._updated_ns))
        if not self._updated_ns:
            self.offset_ns = least_ns
        elif self.offset_ns - least_ns < _LATENCY_NS + drift_ns:
            # The queue was empty, so the offset follows the bound, as fast as clocks can drift.
            self.offset_ns -= drift_ns
        self.offset_ns = min(max(self.offset_ns, least_ns), most_ns)
        self._updated_ns = now_ns
