"""Infers steps from optimizer calls: one step for each round of all the optimizers."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any

from _rankscope_hook import attempt

from .. import _native, _program
from . import devices, facts
from .loops import Loop
from .wrapping import Hook, replace, watch_collections

# On one batch, a critic may be trained several times before its generator is.
_MAX_REPEATS = 16


class Counter:
    """A step ends when every regular optimizer has run.

    An optimizer is regular until a round passes without it, which shows when the next batch is
    fetched or another runs twice. So one that runs only now and then adds no steps.
    """

    def __init__(self) -> None:
        self._alive: dict[int, weakref.ref[Any]] = {}
        self._regular: set[int] = set()
        self._ran: set[int] = set()
        self._thread = 0
        self._repeats_left = 0

    def add(self, optimizer: Any) -> None:
        self._drop_collected()
        self._alive[id(optimizer)] = weakref.ref(optimizer)
        self._regular.add(id(optimizer))

    def _drop_collected(self) -> None:
        for key in [key for key, alive in self._alive.items() if alive() is None]:
            del self._alive[key]
            self._regular.discard(key)
            self._ran.discard(key)

    def drop(self, optimizer: Any) -> None:
        """For an optimizer that runs inside another."""
        self._regular.discard(id(optimizer))

    def before_batch(self) -> None:
        if self._ran & self._regular and threading.get_ident() == self._thread:
            self._end_short_round()
        self._repeats_left = 0

    def after_batch(self) -> None:
        self._repeats_left = _MAX_REPEATS

    def before_run(self, optimizer: Any) -> None:
        if id(optimizer) not in self._ran:
            return
        if self._repeats_left:
            self._repeats_left -= 1
        else:
            self._end_short_round()

    def after_run(self, optimizer: Any) -> None:
        self._thread = threading.get_ident()
        self._ran.add(id(optimizer))
        if len(self._ran) >= len(self._regular) and self._regular <= self._ran:
            self._end()

    def _end_short_round(self) -> None:
        self._regular = self._ran & self._regular or set(self._ran)
        self._end()

    def _end(self) -> None:
        self._ran.clear()
        self._repeats_left = 0
        _end_step()


def _end_step() -> None:
    facts.put_if_due()
    if not _program.steps:
        _program.hook_has_stepped = True
        _native.step_inferred()
        devices.end_step()


counter, loop = Counter(), Loop(_end_step)
synced_modules: set[int] = set()
"""The DDP modules whose forward pass, since an optimizer ran, has prepared to average gradients."""


class _Thread(threading.local):
    optimizer: object = None
    """The outermost whose step is running."""


_this_thread = _Thread()


def _before_step(optimizer: Any = None, /, *args: Any, **kwargs: Any) -> bytes | None:
    outer = _this_thread.optimizer
    if outer is not None:
        if outer is not optimizer:
            counter.drop(optimizer)
        return None
    watch_collections()
    if loop.is_on:
        loop.stop()
    synced_modules.clear()
    counter.before_run(optimizer)
    _this_thread.optimizer = optimizer
    if devices.timeline:
        devices.timeline.enter(b"optimizer")
    return b"optimizer"


def _after_step(optimizer: Any, has_returned: bool) -> None:
    _this_thread.optimizer = None
    if devices.timeline:
        devices.timeline.leave()
    if has_returned:
        counter.after_run(optimizer)


# Lightning and LBFGS run the forward and backward passes inside, as a closure.
_STEP = Hook(_before_step, _after_step, b"phase", may_hold_phases=True)


def _follow(optimizer: Any) -> None:
    replace([type(optimizer)], "step", _STEP)
    counter.add(optimizer)
    loop.add_optimizer()


def hook_optimizers(torch: Any) -> None:
    """PyTorch's own hooks would be compiled with the step, and are not called after an error."""

    def after_patch(optimizer: Any, has_returned: bool) -> None:
        if has_returned:
            attempt("steps", _follow, optimizer)

    # A loader's worker may be forked inside a step, and never returns from it.
    os.register_at_fork(after_in_child=lambda: vars(_this_thread).clear())
    replace([torch.optim.Optimizer], "_patch_step_function", Hook(None, after_patch, b""))
