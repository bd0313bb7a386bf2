"""Turns device timing on once the trainer uses a device, and connects it to PyTorch's calls."""

from __future__ import annotations

import atexit
import ctypes
import gc
import os
from time import monotonic_ns
from types import FunctionType, MethodDescriptorType
from typing import Any, Callable

from _rankscope_hook import attempt, warn

from .. import _native, _program
from . import group_counters
from .device_api import DeviceApi
from .device_reader import OTHER, UNWATCHED
from .device_timeline import Timeline
from .device_waits import Waits
from .wrapping import NO_RANGE, Hook, intercept_method, replace

_WITHOUT_STREAMS = ("cpu", "meta", "xla", "lazy")
# A job on CPUs looks for a device in its first passes, and then in one of so many.
_LOOKS = 256
# A mark before a wait for the device shows that the work up to it kept the device busy.
_SYNCS = ("item", "tolist", "cpu", "__bool__", "__float__", "__int__")
_MAX_SYNC_MARKS = 8  # in a step

timeline: Timeline | None = None
waits: Waits | None = None
_torch: Any = None
_may_start = False
_passes = _passes_at_step = 0
_sync_marks_left = _MAX_SYNC_MARKS
_name_before_collection: bytes | None = None
_inherited: list[object] = []


def guarded(action: Callable[..., Any], *arguments: Any) -> Any:
    """A failure stops the timing, and gives None."""
    try:
        return action(*arguments)
    except Exception as error:
        if timeline:
            timeline.stop(error)
        return None


def address_of(work: Any) -> int:
    """Of its C++ object, which pybind11 keeps after the header, and which outlives the wrapper."""
    return ctypes.c_size_t.from_address(id(work) + object.__basicsize__).value


def note_pass(module: Any, inputs: tuple[Any, ...]) -> None:
    """For a forward pass, or with no module, a backward pass."""
    global _passes
    _passes += 1
    if _may_start and (_passes < _LOOKS or _passes % _LOOKS == 0) and not _native.idle.value:
        attempt("device times", _look_for_device, module, inputs)


def _look_for_device(module: Any, inputs: tuple[Any, ...]) -> None:
    global _may_start
    weight = None if module is None else next(module.parameters(), None)
    with _torch._C.DisableTorchFunction():
        # A tensor that is traced claims a device which the process may not have.
        tensors = (v for v in (weight, *inputs[:1]) if isinstance(v, _torch.Tensor))
        found = [t.device for t in tensors if not hasattr(t, "fake_device")]
    found = [device for device in found if device.type not in _WITHOUT_STREAMS]
    if found:
        _may_start = False
        _start(found[0])


def _start(device: Any) -> None:
    global timeline, waits

    def in_autograd() -> bool:
        return bool(_torch._C._current_graph_task_id() >= 0)

    try:
        api = DeviceApi(_torch, device)
        timeline = Timeline(api, in_autograd)
    except Exception:
        _native.stream_span(monotonic_ns(), 0, 1, 0, 0, device.index or 0, 0, UNWATCHED)
        raise
    waits = Waits(timeline, _torch.autograd.Variable._execution_engine, in_autograd)
    atexit.register(_close)
    _program.before_step = _before_own_step
    gc.callbacks.append(_native.collection_callback(_on_full_collection))
    # Without these hooks a capture could be missed, so a failure stops the timing.
    guarded(_hook_captures, api.module)
    attempt("waits for the device", _hook_syncs, api.module)
    attempt("waits for streams", _hook_stream_waits, api.module)


def _close() -> None:
    if timeline:
        timeline.close()


def begin_backward(arguments: tuple[Any, ...]) -> None:
    note_pass(None, arguments)
    if timeline:
        timeline.enter(b"backward")
        timeline.passes += timeline.is_on_training_thread()


def end_backward() -> None:
    if not (timeline and waits and timeline.is_on_training_thread()):
        return
    timeline.passes = max(0, timeline.passes - 1)
    waits.before_pass_ends()
    waits.end_pass(timeline.leave())


def end_step() -> None:
    global _sync_marks_left, _passes_at_step
    if timeline and waits:
        _sync_marks_left, _passes_at_step = _MAX_SYNC_MARKS, _passes
        waits.end_step()
        timeline.end_step()


def _before_own_step() -> None:
    """The program may only be numbering a step that the hook has just begun."""
    is_numbering = not _program.steps and _program.hook_has_stepped and _passes == _passes_at_step
    if timeline and timeline.is_on_path() and not is_numbering:
        timeline.follow_current_stream()
        timeline.mark(timeline.name)
        end_step()


def _on_full_collection(phase: str) -> None:
    global _name_before_collection
    if not timeline or not timeline.is_on_path():
        return
    if phase == "start":
        name = timeline.name
        timeline.mark(OTHER)
        _name_before_collection = name
    elif _name_before_collection:
        timeline.mark(_name_before_collection)
        _name_before_collection = None


def _hook_all(owners: tuple[Any, ...], name: str, hook: Hook) -> None:
    """Leaves out a function in C that is no method, since it could only be replaced."""
    for owner in owners:
        function = getattr(owner, name, None)
        if type(function) is MethodDescriptorType:
            intercept_method(function, hook)
        elif type(function) is FunctionType:
            replace([owner], name, hook)


def _before_sync(*args: Any, **kwargs: Any) -> None:
    global _sync_marks_left
    if _sync_marks_left and timeline and timeline.is_on_path():
        _sync_marks_left -= 1
        timeline.mark(timeline.name)


def _hook_syncs(module: Any) -> None:
    has_torch_function = _torch.overrides.has_torch_function_unary

    def before_tensor_sync(tensor: Any) -> None:
        if _sync_marks_left and not has_torch_function(tensor) and not tensor.is_cpu:
            _before_sync()

    for name in _SYNCS:
        _hook_all((_torch.Tensor.__base__,), name, Hook(before_tensor_sync, None, b""))
    owners = (module, getattr(_torch, "accelerator", None), *_classes(module, "Stream"))
    _hook_all(owners, "synchronize", Hook(_before_sync, None, b""))


def _classes(module: Any, name: str) -> tuple[Any, ...]:
    return getattr(module, name, None), getattr(_torch, name, None)


def _before_stream_wait(stream: Any = None, /, *args: Any, **kwargs: Any) -> bytes | None:
    if not (timeline and waits):
        return None
    timeline.remember_stream(stream)
    return NO_RANGE if waits.uses_side_streams and guarded(waits.begin_wait, 0, stream) else None


def _before_event_wait(event: Any = None, /, stream: Any = None) -> bytes | None:
    return _before_stream_wait(stream)


def _after_stream_wait(stream: Any, has_returned: bool) -> None:
    if waits:
        guarded(waits.end_wait, False)


def _hook_stream_waits(module: Any) -> None:
    """FSDP runs its collectives on streams of its own, and the work's stream waits for those."""
    own_event = getattr(module, "Event", None)
    if type(getattr(own_event, "wait", None)) is FunctionType:  # which its streams' waits call
        _hook_all((own_event,), "wait", Hook(_before_event_wait, _after_stream_wait, b""))
    for name in ("wait_event", "wait_stream"):
        hook = Hook(_before_stream_wait, _after_stream_wait, b"")
        _hook_all((getattr(_torch, "Stream", None),), name, hook)


def _before_capture(*args: Any, **kwargs: Any) -> bytes:
    if timeline:
        timeline.begin_capture()
    return NO_RANGE


def _after_capture_begin(graph: Any, has_returned: bool) -> None:
    if not has_returned:
        _after_capture_end(graph, has_returned)


def _after_capture_end(graph: Any, has_returned: bool) -> None:
    if timeline:
        timeline.captures = max(0, timeline.captures - 1)


def _before_replay(*args: Any, **kwargs: Any) -> None:
    global _passes
    if not (timeline and timeline.is_on_path()):
        return
    _passes += 1
    if timeline.name is OTHER:  # and so no phase has chosen the stream
        timeline.follow_current_stream()
    # A graph may hold collectives, which pass no hook.
    if any(not on_cpu for _, on_cpu in list(group_counters.used_groups)):
        timeline.untimed += 1
        timeline.has_replayed = True


def _before_set_stream(stream: Any = None, *args: Any, **kwargs: Any) -> None:
    if timeline:
        timeline.remember_stream(stream)


def _hook_captures(module: Any) -> None:
    modules = (module, getattr(_torch, "accelerator", None))
    values = [value for owner in modules for value in getattr(owner, "__dict__", {}).values()]
    graphs = tuple(v for v in values if isinstance(v, type) and hasattr(v, "capture_begin"))
    _hook_all(graphs, "capture_begin", Hook(_before_capture, _after_capture_begin, b""))
    _hook_all(graphs, "capture_end", Hook(None, _after_capture_end, b""))
    _hook_all(graphs, "replay", Hook(_before_replay, None, b""))
    _hook_all(modules, "set_stream", Hook(_before_set_stream, None, b""))


def _stop_after_fork() -> None:
    """A child may not call its parent's device, not even to free an event."""
    global timeline, waits, _may_start
    _inherited.append((timeline, waits))
    _may_start = _may_start and timeline is None
    timeline = waits = None


def prepare(torch: Any) -> None:
    global _torch, _may_start
    switch = os.environ.get("RANKSCOPE_DEVICE_TIMES", "1").strip()
    if switch not in ("0", "1"):
        warn("device times", f"RANKSCOPE_DEVICE_TIMES must be 1 or 0, not {switch!r}")
    _torch, _may_start = torch, switch == "1"
    os.register_at_fork(after_in_child=_stop_after_fork)
