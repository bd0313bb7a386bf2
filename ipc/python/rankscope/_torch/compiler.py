"""A range for each time that torch.compile compiles."""

from __future__ import annotations

from typing import Any

from .. import _native
from .wrapping import Hook, replace

_spans: list[int] = []


def _begin(*args: Any, **kwargs: Any) -> None:
    _spans.append(_native.range_begin(b"compile", b"compile"))


def _end(*args: Any, **kwargs: Any) -> None:
    if _spans:
        _native.end(_spans.pop())


def hook_compiler(dynamo: Any) -> None:
    """A callback that was only registered would be lost at torch.compiler.reset()."""
    handler = dynamo.callback.CompilationCallbackHandler
    replace([handler], "run_start_callbacks", Hook(_begin, None, b""))
    replace([handler], "run_end_callbacks", Hook(_end, None, b""))
