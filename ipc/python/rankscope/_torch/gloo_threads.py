"""Lets gloo's threads free their finished works before the interpreter shuts down.

The hook gives each tensor of a collective a Python object, DDP's buckets included. Freeing such a
tensor takes the GIL, and a thread of gloo's that is waiting for the GIL when the shutdown begins
aborts the process.
"""

from __future__ import annotations

import contextlib
import os
from time import monotonic, sleep  # bound now, as the job's tests may mock them

_NAME_IN_STAT = b" (pt_gloo_runloop) "
_PAUSE_S, _TIMEOUT_S = 0.001, 1.0


def _is_any_busy() -> bool:
    """Each read releases the GIL, so a thread that was asleep waiting for it shows as running."""
    with contextlib.suppress(OSError):  # /proc may be absent
        for tid in os.listdir("/proc/self/task"):
            with contextlib.suppress(OSError), open(f"/proc/self/task/{tid}/stat", "rb") as file:
                state = file.read().partition(_NAME_IN_STAT)[2][:1]
                if state in (b"R", b"D"):
                    return True
    return False


def wait_until_idle() -> None:
    deadline_s = monotonic() + _TIMEOUT_S
    while _is_any_busy() and monotonic() < deadline_s:
        sleep(_PAUSE_S)
