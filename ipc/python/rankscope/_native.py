"""The C agent, through ctypes. Loading it registers nothing."""

from __future__ import annotations

import array
import ctypes
import os
from collections.abc import Iterable
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p, py_object
from typing import Any


class Identity(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("job", c_char_p),
        ("given", c_uint32),
        ("rank", c_uint32),
        ("attempt", c_uint32),
        ("local_rank", c_uint32),
        ("world_size", c_uint32),
        ("device_id", c_uint32),
        ("timeout_ms", c_uint32),
    )


class Clock(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("device_id", c_uint32),
        ("pid", c_uint32),
        ("frequency_hz", c_uint64),
        ("ticks", c_uint64),
        ("unix_ns", ctypes.c_int64),
    )


class Hook(ctypes.Structure):
    """The struct of intercept.c."""

    _fields_ = (
        ("before", py_object),
        ("after", py_object),
        ("domain", py_object),
        ("only_outside_phases", ctypes.c_bool),
        ("may_hold_phases", ctypes.c_bool),
    )


_FOLDER = os.path.dirname(__file__)
_SONAME = "librankscope-agent.so.1"

# A process has one agent, so one that its C code has already loaded is used instead of ours.
try:
    _releasing_gil = ctypes.CDLL(_SONAME, os.RTLD_NOLOAD)
except OSError:
    _releasing_gil = ctypes.CDLL(os.path.join(_FOLDER, "librankscope-agent.so"))
# The other calls keep the GIL: letting it go would cost more than they do, and could hand the
# interpreter to another thread for a whole switch interval.
_holding_gil = ctypes.PyDLL(_SONAME)
_calls = ctypes.PyDLL(os.path.join(_FOLDER, "librankscope-python.so"))


def _bind(library: ctypes.CDLL, name: str, result: Any, *arguments: Any) -> Any:
    function = library[f"rankscope_{name}"]
    function.restype = result
    function.argtypes = arguments
    return function


register = _bind(_releasing_gil, "register", c_int, POINTER(Identity), c_char_p)
reconnect = _bind(_releasing_gil, "reconnect", c_int, c_uint32, c_char_p)
flush = _bind(_releasing_gil, "flush", c_int, c_uint32)
register_if_trainer = _bind(_releasing_gil, "register_if_trainer", ctypes.c_bool)
discard = _bind(_holding_gil, "discard", None, c_uint64)
_group = _bind(_holding_gil, "group", c_int, c_char_p, c_void_p, c_size_t, c_char_p)
step_set = _bind(_holding_gil, "step_set", None, c_uint64)
api_begin = _bind(_holding_gil, "api_begin", c_uint64, c_char_p, c_uint64)
mark = _bind(_holding_gil, "mark", None, c_char_p, c_char_p)
mark_step = _bind(_holding_gil, "mark_step", None, c_char_p, c_char_p, c_uint64)
step_number = _bind(_holding_gil, "step_number", c_uint64)
exception = _bind(_holding_gil, "exception", None, c_char_p, c_char_p, c_char_p, c_char_p)
fact = _bind(_holding_gil, "fact", None, c_char_p, c_char_p)
device_clock = _bind(_holding_gil, "device_clock", c_int, POINTER(Clock))
device_buffer = _bind(_holding_gil, "device_buffer", c_int, c_int, c_uint32, c_char_p, c_size_t)
intercept = _bind(_calls, "python_intercept", c_int, py_object, POINTER(Hook))
intercept_method = _bind(_calls, "python_intercept_method", c_int, py_object, POINTER(Hook))
collection_callback = _bind(_calls, "python_collection_callback", py_object, py_object)
leave_phase = _bind(_calls, "python_leave_phase", None)
_built_ins = list(map(_bind(_calls, "python_function", py_object, c_size_t), range(11)))
step, step_inferred, range_begin, collective_begin, end, on_collection, in_phase = _built_ins[:7]
collective_count, timed_collective, stream_span, withdraw = _built_ins[7:]
idle = c_int.in_dll(_holding_gil, "rankscope_idle")
NO_PEER = -1


def encode(text: object) -> bytes:
    """Any name as bytes. Nothing that a trainer calls its work may raise an error here."""
    return str(text).replace("\0", "\ufffd").encode("utf-8", "replace")


def declare_group(comm_name: bytes, ranks: Iterable[int], description: bytes) -> bool:
    numbers = array.array("I", iter(ranks))
    result: int = _group(comm_name, *numbers.buffer_info(), description)
    return result == 0
