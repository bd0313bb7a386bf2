"""Says where each thread stands in the Python code. The agent calls this while a trace asks."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from types import FrameType

from . import _native

_MAX_FRAMES = 128
_OWN_FOLDER = os.path.dirname(__file__) + os.sep


def _folded(frame: FrameType | None) -> str:
    frames: list[str] = []
    while frame and len(frames) < _MAX_FRAMES:
        code = frame.f_code
        if not code.co_filename.startswith(_OWN_FOLDER):
            frames.append(f"{code.co_name} ({code.co_filename}:{frame.f_lineno})".replace(";", ":"))
        frame = frame.f_back
    return ";".join(reversed(frames))


def _take() -> None:
    frames = sys._current_frames()
    for thread in threading.enumerate():
        # After a fork, an older Python still has the parent's id for it.
        tid = os.getpid() if thread is threading.main_thread() else thread.native_id
        if tid and thread.ident in frames:
            stack = _folded(frames.pop(thread.ident))
            _native.sample(tid, _native.encode(thread.name), _native.encode(stack))
    frames.clear()  # it holds this very frame, and the cycle would keep the trainer's locals


_callback = _native.Sampler(_take)


def offer() -> None:
    _native.set_sampler(_callback)
    # No thread may enter an interpreter that is being torn down.
    atexit.register(_native.set_sampler, _native.Sampler())
