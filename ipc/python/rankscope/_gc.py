"""Records the garbage collections and the exceptions of a process that has used the agent."""

from __future__ import annotations

import gc
import os

from . import _exceptions, _native

watching = False


def watch() -> None:
    global watching
    watching = True
    _exceptions.watch()
    if _native.on_collection not in gc.callbacks:
        gc.callbacks.append(_native.on_collection)


def _unwatch() -> None:
    """A collection alone must not make a forked worker register."""
    global watching
    watching = False
    if _native.on_collection in gc.callbacks:
        gc.callbacks.remove(_native.on_collection)


os.register_at_fork(after_in_child=_unwatch)
