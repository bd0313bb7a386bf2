"""The few calls that timing needs of a device, for each vendor. None of them waits for it."""

from __future__ import annotations

import contextlib
import ctypes
import os
from typing import Any, Callable

# These have classes of their own, in versions of PyTorch that lack the generic ones.
_WITH_OWN_CLASSES = ("cuda", "npu")
# By device type: libraries, and the call in each that exempts a thread from others' captures.
_CAPTURE_MODE_CALLS = {
    "cuda": (
        ("libcuda.so.1", "cuThreadExchangeStreamCaptureMode"),
        ("libamdhip64.so", "hipThreadExchangeStreamCaptureMode"),
    ),
    "npu": (("libascendcl.so", "aclmdlRICaptureThreadExchangeMode"),),
}
_RELAXED_CAPTURE_MODE = 2  # in all three


def _loaded_function(library: str, name: str) -> Any:
    return getattr(ctypes.PyDLL(library, os.RTLD_NOLOAD), name)


def _ascend_elapsed_ms() -> Callable[[Any, Any], float]:
    """torch_npu's own elapsed_time first waits for its task queue to empty."""
    call = _loaded_function("libascendcl.so", "aclrtEventElapsedTime")
    call.argtypes = (ctypes.POINTER(ctypes.c_float), ctypes.c_void_p, ctypes.c_void_p)

    def elapsed_ms(start: Any, end: Any) -> float:
        result = ctypes.c_float()
        if error := call(result, start.npu_event, end.npu_event):
            raise RuntimeError(f"aclrtEventElapsedTime gave the error {error}")
        return result.value

    return elapsed_ms


class DeviceApi:
    """Of one device, which the process already uses."""

    def __init__(self, torch: Any, device: Any) -> None:
        self.index: int = device.index or 0
        self.module = getattr(torch, device.type, None)
        self.type = device.type
        self.record_keeps_gil = device.type != "cuda"
        if device.type in _WITH_OWN_CLASSES:
            module: Any = self.module
            self._event_class, self._event_arguments = module.Event, ()
            self._get_stream, self._set_device = module.current_stream, module.set_device
        else:
            self._event_class, self._event_arguments = torch.Event, (device,)  # type: ignore[assignment]
            self._get_stream = torch.accelerator.current_stream
            self._set_device = torch.accelerator.set_device_index
        self.elapsed_ms: Callable[[Any, Any], float] = self._event_class.elapsed_time
        if device.type == "npu":
            self.elapsed_ms = _ascend_elapsed_ms()
        self.is_capturing: Callable[[], bool] = getattr(
            self.module, "is_current_stream_capturing", self._current_stream_is_capturing
        )

    def new_event(self) -> Any:
        return self._event_class(*self._event_arguments, enable_timing=True)

    def current_stream(self) -> Any:
        return self._get_stream(self.index)

    def _current_stream_is_capturing(self) -> bool:
        return stream_is_capturing(self.current_stream())

    def prepare_thread(self) -> None:
        """For a thread of ours. Its first call would otherwise make a context on device 0."""
        self._set_device(self.index)
        for library, name in _CAPTURE_MODE_CALLS.get(self.type, ()):
            with contextlib.suppress(OSError, AttributeError):
                _loaded_function(library, name)(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE_MODE)))


def stream_is_capturing(stream: Any) -> bool:
    return hasattr(stream, "is_capturing") and bool(stream.is_capturing())
