"""Pass raw Ascend profile buffers to the monitor, which decodes them."""

from __future__ import annotations

import ctypes
import enum
import errno

from . import _native

HOST = 64
"""In place of a device id: the clock of the runtime's own reports."""


class Channel(enum.IntEnum):
    STARS = 1
    HWTS = 2
    HWTS_VECTOR = 3
    TS_TRACK = 4
    STARS_V6 = 5
    TS_TRACK_V6 = 6
    API = 7
    COMPACT = 8
    COMPACT_UNAGING = 9
    ADDITIONAL = 10
    HASH_NAMES = 11
    TYPE_NAMES = 12
    TASK_NAMES = 13


def set_clock(device_id: int, frequency_hz: int, ticks: int, unix_ns: int) -> None:
    """Say that a counter read `ticks` at `unix_ns`. Do so before sending its buffers."""
    clock = _native.Clock(ctypes.sizeof(_native.Clock), device_id, 0, frequency_hz, ticks, unix_ns)
    if _native.device_clock(clock) == -errno.EINVAL:
        raise ValueError(f"a clock needs a device id up to {HOST}, a frequency and a Unix time")


def send(channel: Channel, data: bytes, device_id: int = 0) -> bool:
    """Send bytes, cut anywhere; no bytes end the stream. Returns whether they were taken."""
    data = bytes(data)
    result: int = _native.device_buffer(channel, device_id, data, len(data))
    if result == -errno.EINVAL:
        raise ValueError(f"there is no channel {channel} of device {device_id}")
    return result == 0
