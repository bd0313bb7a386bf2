"""Puts a range around a function of PyTorch's, out of torch.compile's sight."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, Callable

from _rankscope_hook import when_imported

from .. import _gc, _native

Function = Callable[..., Any]


class _Thread(threading.local):
    in_phase = False
    """Inside a phase, a module's call is part of it and no forward pass of its own."""
    optimizer: object = None
    """The outermost whose step is running."""


this_thread = _Thread()
is_compiling: Callable[[], bool]
"""True to the compiler, which so reads a wrapper as the plain call that it wraps."""


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _hide_from_compiler(dynamo: Any) -> None:
    """It would otherwise compile each of our functions that runs after a break in a graph."""
    for name, module in list(sys.modules.items()):
        if not name.startswith((__package__, "rankscope._gc", "rankscope._native")):
            continue
        own = [v for v in vars(module).values() if getattr(v, "__module__", None) == name]
        for value in own + [m for v in own if isinstance(v, type) for m in vars(v).values()]:
            for code in _codes_in(value.__code__) if isinstance(value, FunctionType) else ():
                dynamo.eval_frame.skip_code(code)


def _leave_phase() -> None:
    """A loader's worker is forked inside a phase, and never returns from it."""
    vars(this_thread).clear()


def prepare(torch: Any) -> None:
    global is_compiling
    is_compiling = torch.compiler.is_dynamo_compiling
    os.register_at_fork(after_in_child=_leave_phase)
    when_imported("torch._dynamo", "compiled code", _hide_from_compiler)


def run_phase(
    name: bytes,
    domain: bytes,
    function: Function,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    may_hold_phases: bool = False,
) -> Any:
    was_in_phase = this_thread.in_phase
    if not _gc.watching:
        _gc.watch()
    span = _native.range_begin(name, domain)
    try:
        this_thread.in_phase = was_in_phase or not may_hold_phases
        return function(*args, **kwargs)
    finally:
        this_thread.in_phase = was_in_phase
        _native.end(span)


def replace(owners: list[Any], name: str, wrap: Callable[[Function], Function]) -> None:
    """The first owner defines the function, and the others have imported it."""
    original = getattr(owners[0], name)
    wrapper = functools.wraps(original)(wrap(original))
    with contextlib.suppress(ValueError):  # an extension's function has none
        vars(wrapper)["__signature__"] = inspect.signature(original)
    for owner in owners:
        setattr(owner, name, wrapper)
