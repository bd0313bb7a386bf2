"""Tell the rankscope monitor what a trainer is doing.

    for batch in batches:
        with rankscope.range("forward", domain="model"):
            ...
        rankscope.step()

Importing registers nothing; the first call does. With no monitor, each call does nothing.
"""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from . import _gc, _native, _program, device
from ._spans import api, collective, range  # noqa: A004 - the API's name for it

__all__ = ["api", "collective", "device", "flush", "group", "mark", "range", "register", "step"]
__all__ += ["ActivityKind", "Monitor"]

if TYPE_CHECKING:
    from .monitor import ActivityKind, Monitor


def __getattr__(name: str) -> Any:
    """Imports the in-process API only for those who use it."""
    if name not in ("ActivityKind", "Monitor"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import monitor

    return getattr(monitor, name)


def _checked(name: str, value: int, bits: int) -> int:
    number = operator.index(value)
    if not 0 <= number < 1 << bits:
        raise ValueError(f"{name} must be from 0 to 2**{bits} - 1, not {number}")
    return number


def register(
    rank: int | None = None,
    job: str | None = None,
    *,
    attempt: int | None = None,
    local_rank: int | None = None,
    world_size: int | None = None,
    device_id: int | None = None,
    timeout: float = 1.0,
) -> bool:
    """Make this process a trainer. What is not given comes from the environment.

    Waits up to `timeout` seconds, and returns whether a monitor answered. If none did, the agent
    goes on looking for one.
    """
    identity = _native.Identity(size=ctypes.sizeof(_native.Identity))
    identity.job = None if job is None else _native.encode(job)
    identity.timeout_ms = _checked("timeout in ms", max(1, round(timeout * 1000)), 32)
    numbers = {  # in the order of the RANKSCOPE_GIVEN_ bits
        "rank": rank,
        "attempt": attempt,
        "local_rank": local_rank,
        "world_size": world_size,
        "device_id": device_id,
    }
    for bit, (name, value) in enumerate(numbers.items()):
        if value is not None:
            setattr(identity, name, _checked(name, value, 31))
            identity.given |= 1 << bit
    answered: bool = _native.register(identity, None) == 0
    _program.registers = True
    _gc.watch()
    return answered


def step(n: int | None = None) -> None:
    """End a step and begin the next, or step `n`.

    Give `n` once after a resume, or anywhere in the loop. A step that the PyTorch hook has just
    begun takes the number and keeps its start.
    """
    if _program.before_step:
        _program.before_step()
    if n is not None:
        _native.step_set(_checked("the step number", n, 63))
        _program.numbers = True
    elif _program.steps or not _program.hook_has_stepped:
        _native.step()
    _program.steps |= n is None
    if not _gc.watching:
        _gc.watch()


def mark(name: str, domain: str = "default") -> None:
    """Record an instant."""
    if not _gc.watching:
        _gc.watch()
    if not _native.idle.value:
        _native.mark(_native.encode(name), _native.encode(domain))


def group(comm_name: str, ranks: Iterable[int], description: str = "") -> bool:
    """Declare a communicator's members: their global ranks, in the order of their ranks within it.

    Once is enough, with or without a monitor. Returns False if it is empty or beyond the limits.
    """
    checked = (_checked("a rank", rank, 31) for rank in ranks)
    return _native.declare_group(_native.encode(comm_name), checked, _native.encode(description))


def flush(timeout: float = 1.0) -> bool:
    """Wait until the monitor has read all that was recorded. Exiting does not need this."""
    result: int = _native.flush(_checked("timeout in ms", round(timeout * 1000), 32))
    return result == 0
