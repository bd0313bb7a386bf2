"""Ask a monitor for trainers and traces, and read trace files.

    from rankscope import client

    frame = client.trace("t.pb", last=30, ranks=[0, 3]).to_pandas()

A record is a dict with the fields of docs/protocol.md. Nothing here registers this process.
"""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any, Union

from . import _command, _export, _frame
from .errors import NoMonitorError, RankscopeError, RankscopeWarning

__all__ = ["Trace", "read", "trace", "trainers"]
__all__ += ["NoMonitorError", "RankscopeError", "RankscopeWarning"]

Path = Union[str, "os.PathLike[str]"]
Time = Union[float, str, timedelta]
"""Seconds, a timedelta, or text with a unit, such as "500ms"."""


class Trace:
    """Trace files. Each iteration reads them again, and holds one record at a time."""

    def __init__(self, *paths: Path) -> None:
        if not paths:
            raise ValueError("name at least one trace file")
        self.paths = [os.path.abspath(path) for path in paths]
        for path in self.paths:
            os.stat(path)
        self._missing: _export.MissingData | None = None

    def __repr__(self) -> str:
        return f"Trace({', '.join(map(repr, self.paths))})"

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Ends with a RankscopeWarning if records were lost, or the trace has notes."""
        missing = _export.MissingData()
        yield from _export.records(self.paths, missing)
        self._missing = missing
        for line in missing.lines():
            warnings.warn(line, RankscopeWarning, stacklevel=2)

    def _find_missing(self) -> _export.MissingData:
        if self._missing is None:
            missing = _export.MissingData()
            for _ in _export.records(self.paths, missing):
                pass
            self._missing = missing
        return self._missing

    @property
    def notes(self) -> list[str]:
        """What is missing, such as kernel events or a file's end. Reads the files if need be."""
        return list(self._find_missing().notes)

    @property
    def lost(self) -> int:
        """How many records its Gap records stand for. Reads the files if need be."""
        return sum(self._find_missing().lost.values())

    def to_pandas(self, kinds: str | Iterable[str] | None = None) -> Any:
        """A DataFrame of those kinds, or of all, with `notes` and `lost` in its `attrs`."""
        wanted = None if kinds is None else set(_each(kinds))
        frame = _frame.from_records(r for r in self if wanted is None or r["kind"] in wanted)
        frame.attrs.update(notes=self.notes, lost=self.lost)
        return frame


def _each(items: str | Iterable[str]) -> list[str]:
    return [items] if isinstance(items, str) else list(items)


def _time(time: Time | None) -> str | None:
    if time is None or isinstance(time, str):
        return time
    return f"{round((time.total_seconds() if isinstance(time, timedelta) else time) * 1e9)}ns"


def _options(**values: object) -> list[str]:
    return [f"--{name}={value}" for name, value in values.items() if value is not None]


def read(*paths: Path) -> Trace:
    """Opens trace files. A record that several of them hold is read once."""
    return Trace(*paths)


def trainers(socket: Path | None = None) -> list[dict[str, Any]]:
    """The trainers that this user may see, as `rankscope ps --json` gives them."""
    with _command.run(["ps", "--json", *_options(socket=socket and os.fspath(socket))]) as output:
        text = output.read()
    found: list[dict[str, Any]] = json.loads(text)
    return found


def trace(
    path: Path,
    *,
    duration: Time | None = None,
    steps: int | None = None,
    last: Time | None = None,
    job: str | None = None,
    ranks: str | Iterable[int] | None = None,
    kinds: str | Iterable[str] | None = None,
    filters: Mapping[str, str | Iterable[str]] | None = None,
    detail: str | None = None,
    stacks: bool = False,
    device: bool | str | None = None,
    timeout: Time | None = None,
    socket: Path | None = None,
) -> Trace:
    """Writes a trace to `path`, as `rankscope trace` does, and returns when it is complete.

    Give one of `duration`, `steps` and `last`. `filters` maps a kind to a word, or to several.
    `device` starts a live Ascend source: True or "auto", "driver" or "mspti".
    """
    if isinstance(device, bool):
        device = "auto" if device else "off"
    arguments = _options(
        output=os.path.abspath(path),
        duration=_time(duration),
        steps=steps,
        last=_time(last),
        job=job,
        ranks=ranks if ranks is None or isinstance(ranks, str) else ",".join(map(str, ranks)),
        kinds=None if kinds is None else ",".join(_each(kinds)),
        detail=detail,
        device=device,
        timeout=_time(timeout),
        socket=socket and os.fspath(socket),
    )
    for kind, words in (filters or {}).items():
        arguments += ["--filter=" + ":".join((kind, word)) for word in _each(words)]
    if stacks:
        arguments.append("--stacks")
    with _command.run(["trace", *arguments]) as output:
        output.read()
    return Trace(path)
