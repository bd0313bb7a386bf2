"""Records in which step the loss stopped being finite. No value leaves the process."""

from __future__ import annotations

import atexit
import ctypes
import os
from collections import deque
from typing import Any

from _rankscope_hook import attempt

from .. import _native
from . import devices
from .device_reader import Mark

WHAT = "losses that are not finite"
# A loss that is not finite in so many steps in a row will not recover. A scaler ends no step then.
_DIVERGED_STEPS, _DIVERGED_PASSES = 3, 64
_MAX_PENDING = 64

# By dtype: an integer of its size, and the bits of its exponent, which NaN and infinity all have.
_EXPONENTS = {
    "float32": (ctypes.c_uint32, 0xFF << 23),
    "float64": (ctypes.c_uint64, 0x7FF << 52),
    "float16": (ctypes.c_uint16, 0x1F << 10),
    "bfloat16": (ctypes.c_uint16, 0xFF << 7),
}


class Losses:
    def __init__(self, torch: Any) -> None:
        self._tensor, self._strided = torch.Tensor, torch.strided
        self._hidden = torch._C.DisableTorchFunction
        self._exponents = {getattr(torch, name): bits for name, bits in _EXPONENTS.items()}
        self._pending: deque[tuple[Mark, Any, int]] = deque()  # the mark after a copy, it, its step
        self._inherited: list[object] = []
        self._bad_step: int | None = None  # of the latest that was not finite, until it recovers
        self._run_step = self._run_length = 0  # of those since the latest that was finite
        self._has_diverged = False
        atexit.register(attempt, WHAT, self._read_at_exit)
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        """A child may not call its parent's device, not even to free a copy."""
        self._inherited.append(self._pending)
        self._pending = deque()

    def _is_finite(self, loss: Any) -> bool:
        """Reads its memory, so that no profiler or dispatch mode sees an operator."""
        integer, exponent = self._exponents[loss.dtype]
        try:
            address = loss.data_ptr()
        except RuntimeError:  # it has no storage, as under torch.func
            return True
        return not address or integer.from_address(address).value & exponent != exponent

    def _note_finite(self, step: int) -> None:
        self._run_length = 0
        # In the same step it may be another micro-batch, and the weights are not yet updated.
        if step != self._bad_step:
            self._bad_step, self._has_diverged = None, False
            _native.mark_step(b"finite", b"loss", step)

    def _note_non_finite(self, step: int) -> None:
        if self._bad_step is None:
            _native.mark_step(b"non-finite", b"loss", step)
        if not self._run_length:
            self._run_step = step
        self._bad_step = step
        self._run_length += 1
        lasts = step - self._run_step + 1 >= _DIVERGED_STEPS or self._run_length >= _DIVERGED_PASSES
        if lasts and not self._has_diverged:
            self._has_diverged = True
            _native.mark_step(b"diverged", b"loss", step)

    def _note(self, loss: Any, step: int | None) -> None:
        is_finite = self._is_finite(loss)
        if not is_finite or self._bad_step is not None:
            note = self._note_finite if is_finite else self._note_non_finite
            note(_native.step_number() if step is None else step)

    def _read_copies(self) -> None:
        while self._pending and self._pending[0][0].ns:
            self._note(*self._pending.popleft()[1:])

    def _read_at_exit(self) -> None:
        if self._pending and devices.timeline:
            devices.timeline.read()
            self._read_copies()

    def _copy_from_device(self, timeline: Any, loss: Any) -> Any:
        """The copy is queued behind the loss's own kernels, and is read in a later pass."""
        if not timeline.may_call_device():
            return None
        self._read_copies()
        device = loss.device
        is_timed = device.type == timeline.api.type and (device.index or 0) == timeline.api.index
        if is_timed and len(self._pending) < _MAX_PENDING:
            return loss.detach().to("cpu", non_blocking=True), timeline.last
        return None

    def await_copy(self, copy: Any, earlier: Mark | None) -> None:
        """Once the pass has begun. Its first mark is behind the copy, on the same stream."""
        mark = devices.timeline.last if devices.timeline else None
        if mark and mark is not earlier:
            self._pending.append((mark, copy, _native.step_number()))

    def check(self, loss: Any) -> Any:
        """Takes what a backward pass starts from. Returns the arguments of await_copy, or None."""
        if type(loss) is not self._tensor:
            loss = loss[0] if type(loss) in (list, tuple) and len(loss) == 1 else loss
            loss = getattr(loss, "_local_tensor", loss)
            if type(loss) is not self._tensor:
                return None
        with self._hidden():  # from the job's own TorchFunctionMode
            is_scalar = loss.layout == self._strided and loss.numel() == 1
            if not is_scalar or loss.dtype not in self._exponents:
                return None
            if loss.is_cpu:
                self._note(loss, None)
            elif devices.timeline and devices.timeline.is_on:
                return devices.guarded(self._copy_from_device, devices.timeline, loss)
        return None
