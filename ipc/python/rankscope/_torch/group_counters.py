"""Asks the backends' Flight Recorders whether a device may be in a collective."""

from __future__ import annotations

import json
import sys
from typing import Any

# By device type: the module and the function that dump its backend's recorder.
_DUMPS = {
    "cuda": ("torch._C._distributed_c10d", "_dump_nccl_trace_json"),
    "npu": ("torch_npu._C._distributed_c10d", "_dump_hccl_trace_json"),
}
_SHARED_DUMP = "torch._C._distributed_c10d", "_dump_fr_trace_json"  # which has gloo's groups too

used_groups: set[tuple[str, bool]] = set()
"""Each group that has had a collective, and whether that was on the CPU."""


def _statuses(module: str, function: str) -> list[Any]:
    dump = getattr(sys.modules.get(module), function, None)
    # Without the entries, it queries no event.
    return list(json.loads(dump(False)).get("pg_status", {}).values()) if dump else []


def _is_idle(status: dict[str, Any]) -> bool:
    """`last_started` is -1 unless the job has turned on its backend's own timing."""
    started = int(status.get("last_started_collective", -1))
    begun = started if started > 0 else int(status["last_enqueued_collective"])
    return begun == int(status["last_completed_collective"])


def all_are_idle(device_type: str) -> bool:
    """False if a group that was used has no counters."""
    statuses = _statuses(*_DUMPS.get(device_type, _SHARED_DUMP))
    used = [name for name, on_cpu in list(used_groups) if not (on_cpu and device_type in _DUMPS)]
    if not statuses or len(statuses) < len(used):
        return False
    return all(map(_is_idle, statuses))
