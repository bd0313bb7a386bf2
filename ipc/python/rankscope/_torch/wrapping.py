"""Runs our code around a function of PyTorch's, and leaves the function as it was.

Only the function's C entry point changes (see intercept.c). It keeps its identity, code and
attributes, and no frame of ours is on the stack while it runs. So whatever inspects, pickles,
scripts or compiles it, or counts frames for a warning, finds what it would without the hook.

A forwarder takes the place of a function that has no such entry point, and on Python 3.11 of one
whose callers would bypass it.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, Callable

from _rankscope_hook import hidden_from_warnings, when_imported

from .. import _gc, _native

Hook = _native.Hook
NO_RANGE = b""
"""From a hook's `before`: record no range, but call its `after`."""
BYPASSES_ENTRY_POINTS = sys.version_info[:2] == (3, 11)
"""Python 3.11 runs `f(x)` without f's entry point. It uses it for `f(*x)`, and for operators."""


def watch_collections() -> None:
    if not _gc.watching:
        _gc.watch()


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _hide_from_compiler(dynamo: Any) -> None:
    """It would otherwise compile each of our functions that runs after a break in a graph."""
    dynamo.eval_frame.skip_code(_forwarder_code)
    ours = ("rankscope._", "_rankscope_hook")
    for name, module in list(sys.modules.items()):
        if not name.startswith(ours):
            continue
        own = [v for v in vars(module).values() if getattr(v, "__module__", None) == name]
        for value in own + [m for v in own if isinstance(v, type) for m in vars(v).values()]:
            for code in _codes_in(value.__code__) if isinstance(value, FunctionType) else ():
                dynamo.eval_frame.skip_code(code)


def prepare() -> None:
    # A loader's worker is forked inside a phase, and never returns from it.
    os.register_at_fork(after_in_child=_native.leave_phase)
    when_imported("torch._dynamo", "compiled code", _hide_from_compiler)


def _forward_to(original: Any) -> Any:
    def forward(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs)

    return forward


_forwarder_code = hidden_from_warnings(_forward_to(None).__code__)


def _make_forwarder(original: Any) -> Any:
    """A Python function that only calls `original`, and resembles it as far as one can."""
    forwarder = _forward_to(original)
    forwarder.__code__ = _forwarder_code
    functools.update_wrapper(forwarder, original)
    with contextlib.suppress(ValueError):  # an extension's function has none
        forwarder.__signature__ = inspect.signature(original)
    return forwarder


def _register_forwarder(forwarder: Any, original: Any, owner: Any, name: str) -> None:
    """Lets pickle find the forwarder by its name, and TorchScript by its identity."""
    if isinstance(owner, type):
        forwarder.__module__ = owner.__module__
        forwarder.__qualname__ = f"{owner.__qualname__}.{name}"
    builtins = sys.modules.get("torch.jit._builtins")
    if builtins and (operator := builtins._find_builtin(original)):
        builtins._register_builtin(forwarder, operator)


def intercept(function: Callable[..., Any], hook: _native.Hook) -> None:
    if _native.intercept(function, hook) != 0:
        raise RuntimeError(f"cannot intercept {function.__qualname__}")


def intercept_method(descriptor: Any, hook: _native.Hook) -> None:
    """For a method in C. It too stays what it was."""
    if _native.intercept_method(descriptor, hook) != 0:
        raise RuntimeError(f"cannot intercept {descriptor.__qualname__}")


def replace(owners: list[Any], name: str, hook: _native.Hook) -> None:
    """Hooks a function, once. The first owner defines it, and the others have imported it."""
    original = function = getattr(owners[0], name)
    if BYPASSES_ENTRY_POINTS and getattr(original, "__code__", None) == _forwarder_code:
        intercept(original.__wrapped__, hook)  # which may be a copy, from cloudpickle
        return
    if type(function) is not FunctionType:
        function = _make_forwarder(function)
    intercept(function, hook)
    if BYPASSES_ENTRY_POINTS:
        function = _make_forwarder(function)
    if function is not original:
        _register_forwarder(function, original, owners[0], name)
        for owner in owners:
            setattr(owner, name, function)
