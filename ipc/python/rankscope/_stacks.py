"""Lets the agent sample each thread's stack while the monitor asks for it; see stacks.c."""

from __future__ import annotations

import atexit
import gc
import os
import sys
import threading

from . import _native


def install_sampler() -> None:
    # In a free-threaded build, other threads change their frames while we read them.
    if "t" in sys.abiflags:
        return
    own_folder = _native.encode(os.path.dirname(__file__) + os.sep)
    _native.set_sampler(_native.sampler(sys, gc, threading, own_folder))
    # No thread may enter an interpreter that is being torn down.
    atexit.register(_native.set_sampler, None)
