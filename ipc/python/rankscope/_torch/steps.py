"""Makes one step of each round of the optimizers, however many there are."""

from __future__ import annotations

import operator
import threading
import weakref
from typing import Any

from _rankscope_hook import attempt

from .. import _native, _program
from . import wrapping
from .wrapping import Function, replace, run_phase, this_thread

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
        self._forget_the_dead()
        self._alive[id(optimizer)] = weakref.ref(optimizer)
        self._regular.add(id(optimizer))

    def _forget_the_dead(self) -> None:
        for key in [key for key, alive in self._alive.items() if alive() is None]:
            del self._alive[key]
            self._regular.discard(key)
            self._ran.discard(key)

    def drop(self, optimizer: Any) -> None:
        """It runs inside another."""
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
        if not _program.steps:
            _program.hook_has_stepped = True
            _native.step()


counter = Counter()


def _wrap_step(original: Function) -> Function:
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        if wrapping.is_compiling():
            return original(self, *args, **kwargs)
        outer = this_thread.optimizer
        if outer is not None:
            if outer is not self:
                counter.drop(self)
            return original(self, *args, **kwargs)
        counter.before_run(self)
        try:
            this_thread.optimizer = self
            # Lightning and LBFGS run the forward and backward passes inside, as a closure.
            result = run_phase(b"optimizer", b"phase", original, (self, *args), kwargs, True)
        finally:
            this_thread.optimizer = None
        counter.after_run(self)
        return result

    return step


class _LeftOutOfPickles:
    """Holds our `step` in a class that cloudpickle copies by value, as Ray and submitit have it."""

    def __init__(self, step: Function) -> None:
        self._step = step

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._step.__get__(instance, owner)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.itemgetter(0), ((vars(self._step)["__wrapped__"],),)


def _follow(optimizer: Any) -> None:
    kind = type(optimizer)
    if getattr(kind.step, "__globals__", None) is not globals():
        replace([kind], "step", _wrap_step)
        if kind.__module__ == "__main__" or "<locals>" in kind.__qualname__:
            kind.step = _LeftOutOfPickles(kind.step)
    counter.add(optimizer)


def hook_optimizers(torch: Any) -> None:
    """PyTorch's own hooks would be compiled with the step, and are not called after an error."""

    def wrap_patch(original: Function) -> Function:
        def patch(self: Any) -> None:
            original(self)
            attempt("steps", _follow, self)

        return patch

    replace([torch.optim.Optimizer], "_patch_step_function", wrap_patch)
