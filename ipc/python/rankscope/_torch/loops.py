"""Infers the steps of a loop that has no optimizer, from what it repeats."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from typing import Callable

from .. import _native, _program

_BATCH = "batch"
# So many repeats make a loop. Set-up also repeats collectives, and a job that has an optimizer may
# only be evaluating before it trains.
_PASS_REPEATS, _COLLECTIVE_REPEATS, _REPEATS_BESIDE_OPTIMIZER = 2, 8, 128
# After so many other calls, the loop is taken to have ended.
_MAX_OTHERS = 512
_MAX_KEYS = 1024


class Loop:
    """A step begins with each batch, or else with each call of one module or of one collective."""

    def __init__(self, end_step: Callable[[], None]) -> None:
        self.is_on = True
        self._end_step = end_step
        self._counts: dict[Hashable, int] = {}
        self._anchor: Hashable = None
        self._thread = 0
        self._others = self._passes_of_batch = 0
        self._has_optimizer = self._has_passes = self._has_batches = self._has_stepped = False

    def _repeat(self, key: Hashable, needed: int) -> None:
        if _program.steps or _program.numbers:
            self.is_on = False
            return
        if self._anchor is None:
            if len(self._counts) == _MAX_KEYS:
                self._counts.clear()
            count = self._counts[key] = self._counts.get(key, 0) + 1
            if count <= (_REPEATS_BESIDE_OPTIMIZER if self._has_optimizer else needed):
                return
            self._anchor, self._thread = key, threading.get_ident()
            self._counts.clear()
        if key == self._anchor and threading.get_ident() == self._thread:
            self._others, self._has_stepped = 0, True
            self._end_step()
        elif self._anchor is not _BATCH:
            self._others += 1
            if self._others > _MAX_OTHERS:
                self._anchor, self._others = None, 0

    def before_batch(self) -> None:
        self._has_batches = True
        if self._passes_of_batch:
            self._passes_of_batch = 0
            self._repeat(_BATCH, 1)

    def before_pass(self, module: object) -> None:
        self._has_passes = True
        self._passes_of_batch += 1
        if self._anchor is not None or not self._has_batches or self._passes_of_batch > _MAX_OTHERS:
            self._repeat(id(module), _PASS_REPEATS)

    def before_collective(self, signature: Hashable) -> None:
        if not self._has_passes and not _native.in_phase():
            self._repeat(signature, _COLLECTIVE_REPEATS)

    def before_backward(self) -> None:
        if self._has_optimizer:
            self.stop()

    def add_optimizer(self) -> None:
        self._has_optimizer = True
        self._take_back_steps()

    def stop(self) -> None:
        self.is_on = False
        self._take_back_steps()

    def _take_back_steps(self) -> None:
        """They were part of the start-up, and the ranks may have had different numbers of them."""
        if self._has_stepped and not (_program.steps or _program.numbers):
            self._end_step()
            _native.step_set(0)
            _native.mark_step(b"training begins", b"loop", 0)
        self._anchor, self._has_stepped = None, False
        self._counts.clear()
