"""Records the versions and settings that only the process itself knows."""

from __future__ import annotations

import sys
from time import monotonic  # bound now, as the job's tests may mock it

from _rankscope_hook import attempt

from .. import _native

_PACKAGES = (
    *("torch", "torch_npu", "triton", "numpy", "transformers", "accelerate", "datasets"),
    *("lightning", "pytorch_lightning", "deepspeed", "megatron.core", "flash_attn"),
)
# They are repeated for a monitor that has started since.
_PERIOD_SECONDS = 300

_due = 0.0
_detects_anomalies = False


def _put(name: str, value: object) -> None:
    _native.fact(name.encode(), _native.encode(value))


def _put_all() -> None:
    for name in _PACKAGES:
        # Not with getattr(), which makes a lazy module import more.
        if version := getattr(sys.modules.get(name), "__dict__", {}).get("__version__"):
            _put(name, version)
    torch = sys.modules["torch"]
    _put("torch threads", torch.get_num_threads())
    _put("torch deterministic", torch.are_deterministic_algorithms_enabled())
    _put("torch anomaly detection", _detects_anomalies)
    _put("python tracing", sys.gettrace() is not None)
    tracemalloc = sys.modules.get("_tracemalloc")
    _put("python tracemalloc", bool(tracemalloc and tracemalloc.is_tracing()))


def note_anomaly_detection(is_on: bool) -> None:
    """As a backward pass finds it, since it may be on only around the passes."""
    global _detects_anomalies, _due
    if is_on != _detects_anomalies:
        _detects_anomalies, _due = is_on, 0.0


def put_if_due() -> None:
    global _due
    if monotonic() >= _due and not _native.idle.value:
        _due = monotonic() + _PERIOD_SECONDS
        attempt("versions", _put_all)
