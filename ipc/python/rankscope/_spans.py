"""Context managers for spans. They are classes because `contextmanager` costs a microsecond."""

from __future__ import annotations

from threading import get_ident
from typing import Any

from . import _gc, _native
from ._native import encode


class _Span:
    """One object may be entered again, inside itself or on another thread."""

    __slots__ = ("_open",)
    _open: dict[int, tuple[int, Any]]  # by thread: its innermost span, and the entry before

    def _begin(self) -> int:
        raise NotImplementedError

    def __enter__(self) -> None:
        thread = get_ident()
        self._open[thread] = (self._begin(), self._open.get(thread))
        if not _gc.watching:
            _gc.watch()

    def __exit__(self, kind: object, value: object, traceback: object) -> None:
        thread = get_ident()
        if thread not in self._open:  # a generator that another thread has resumed
            thread = next(iter(self._open))
        span, outer = self._open.pop(thread)
        if outer:
            self._open[thread] = outer
        if span:
            _native.end(span)


class range(_Span):  # noqa: A001, N801 - it reads as a function
    """A named stretch of a thread's time. The domain "dataloader" marks a wait for data."""

    __slots__ = ("_domain", "_name")

    def __init__(self, name: str, domain: str = "default") -> None:
        self._open = {}
        self._name = name
        self._domain = domain

    def _begin(self) -> int:
        if _native.idle.value:
            return 0
        span: int = _native.range_begin(encode(self._name), encode(self._domain))
        return span


class api(_Span):  # noqa: N801
    """A call into a device's runtime."""

    __slots__ = ("_correlation_id", "_name")

    def __init__(self, name: str, correlation_id: int = 0) -> None:
        self._open = {}
        self._name = name
        self._correlation_id = int(correlation_id)

    def _begin(self) -> int:
        if _native.idle.value:
            return 0
        span: int = _native.api_begin(encode(self._name), self._correlation_id)
        return span


class collective(_Span):  # noqa: N801
    """A collective, from the call to its result. Each communicator numbers its own from 0.

    `peer` is the global rank at the other end of a send or receive.
    """

    __slots__ = ("_collective",)

    def __init__(
        self,
        name: str,
        count: int = 0,
        data_type: str = "",
        comm_name: str = "",
        *,
        alg_type: str = "",
        device_id: int = 0,
        stream_id: int = 0,
        correlation_id: int = 0,
        peer: int | None = None,
    ) -> None:
        self._open = {}
        texts = encode(name), encode(data_type), encode(comm_name), encode(alg_type)
        numbers = int(count), int(correlation_id), int(device_id), int(stream_id), False
        self._collective = (*texts, *numbers, _native.NO_PEER if peer is None else int(peer))

    def _begin(self) -> int:
        span: int = _native.collective_begin(*self._collective)
        return span
