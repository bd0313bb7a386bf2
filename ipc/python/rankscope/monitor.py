"""Records this process's trainer, from inside it, with the calls of msMonitor's `Monitor`."""

from __future__ import annotations

import atexit
import ctypes
import errno
import os
import tempfile
import threading
import warnings
from collections.abc import Iterable
from operator import attrgetter
from typing import IO, Any, ClassVar

from . import _export, _gc, _native, _workbook
from ._companion import TIMEOUT_S, Companion
from .activity import CLASSES, LAYERS, Activity, ActivityKind, from_record
from .errors import RankscopeError, RankscopeWarning

__all__ = ["ActivityKind", "Monitor"]

_ERROR_BYTES = 512  # struct rankscope_error


def _warn(lines: Iterable[str]) -> None:
    for line in lines:
        warnings.warn(line, RankscopeWarning, stacklevel=3)


def _connect() -> str | None:
    """Has the agent look for a monitor. Returns why it has none, if a private one would help."""
    error = ctypes.create_string_buffer(_ERROR_BYTES)
    result = _native.reconnect(round(TIMEOUT_S * 1000), error)
    text = error.value.decode(errors="replace")
    if result in (-errno.ETIMEDOUT, -errno.EISCONN):
        raise RankscopeError(text)
    return text if result else None


def _is_from_timing_events(record: dict[str, Any]) -> bool:
    """msMonitor has no such records, and a program would count a phase or a collective twice."""
    if record["kind"] == "Marker":
        return bool(record["sourceKind"] == "Device" and record["domain"] == "stream")
    return "tid" not in record and "asynchronous" in record


class _Recording:
    """A companion process streams records from the monitor into an unnamed temporary file."""

    def __init__(self, kinds: list[ActivityKind], device: str | None) -> None:
        self.kinds = kinds
        self.device = device
        self.problems: list[str] = []
        self.recorder: Companion | None = None
        self.file: IO[bytes] = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - close() does
        try:
            names = dict.fromkeys(CLASSES[kind].__name__ for kind in kinds)
            options = [f"--device={device}"] if device else []
            self.recorder = Companion(*options, "record", *names, output=self.file)
        except BaseException:
            self.file.close()
            raise

    def stop(self) -> list[str]:
        recorder, self.recorder = self.recorder, None
        if not recorder:
            return []
        self.problems = [f"the recording ended early: {line}" for line in recorder.finish()]
        return self.problems

    def read(self) -> tuple[dict[ActivityKind, list[Activity]], list[str]]:
        """The finished spans, and a line for each thing that they lack."""
        result: dict[ActivityKind, list[Activity]] = {kind: [] for kind in self.kinds}
        missing = _export.MissingData()
        if not os.fstat(self.file.fileno()).st_size:
            return result, [] if self.recorder else self.problems or ["the recorder was killed"]
        for record in _export.records(["/dev/stdin"], missing, self.file):
            if record["kind"] not in CLASSES or record.get("unfinished"):
                continue
            if _is_from_timing_events(record):
                continue
            activity = from_record(record)
            for kind in (ActivityKind(record["kind"]), LAYERS.get(record.get("layer", ""))):
                if kind and (kind in result or kind is ActivityKind.Gap):
                    result.setdefault(kind, []).append(activity)
        for activities in result.values():
            activities.sort(key=attrgetter("startNs"))
        notes = [note.replace("/dev/stdin", "the recording") for note in missing.notes]
        if self.recorder:  # its file has no end yet
            notes = [note for note in notes if not note.startswith("the recording is cut short")]
        else:
            notes += self._device_advice(result)
        missing.notes = self.problems + notes
        return result, missing.lines()

    def _device_advice(self, result: dict[ActivityKind, list[Activity]]) -> list[str]:
        """The monitor gives this advice for Kernel, but knows the layers only as API."""
        layers = [kind for kind in self.kinds if kind in LAYERS.values()]
        if self.device or not layers or any(result[kind] for kind in layers):
            return []
        names = ", ".join(kind.name for kind in layers)
        return [f"there is no record of {names}; for a device's records, start with device=True"]

    def close(self) -> None:
        if self.recorder:
            self.recorder.close()
        self.file.close()


class Monitor:
    """There is one for each process: every `Monitor()` is the same object."""

    _instance: ClassVar[Monitor]
    _lock = threading.RLock()  # guards the two below
    _recording: _Recording | None = None
    _private: Companion | None = None

    def __new__(cls) -> Monitor:
        return cls._instance

    def start(
        self, kinds: Iterable[ActivityKind | str], *, device: bool | str | None = None
    ) -> None:
        """Begins a recording in place of the last, with a private monitor if no other runs.

        `device` starts a live Ascend source: True or "auto", "driver" or "mspti".
        """
        if isinstance(device, bool):
            device = "auto" if device else "off"
        listed = [kinds] if isinstance(kinds, str) else kinds
        wanted = list(dict.fromkeys(ActivityKind(kind) for kind in listed))
        if not wanted:
            raise ValueError("name at least one ActivityKind")
        with self._lock:
            if self._recording and self._recording.recorder:
                _warn(["Monitor has been started already, and goes on as it was"])
                return
            if _connect():
                self._start_private()
            _gc.watch()
            before, self._recording = self._recording, _Recording(wanted, device)
            if before:
                before.close()

    def stop(self) -> None:
        """Ends the recording, if there is one, and waits for its last records."""
        with self._lock:
            _warn(self._recording.stop() if self._recording else [])

    def get_result(self) -> dict[ActivityKind, list[Activity]]:
        """Each kind's finished spans, by start. It warns of losses, and adds them as Gap."""
        result, notes = self._read()
        _warn(notes)
        return result

    def save(self, file_path: str | os.PathLike[str]) -> str:
        """Writes the result as a workbook, and returns its path, which ends in ".xlsx"."""
        path = os.fspath(file_path)
        if not os.path.basename(path):
            raise ValueError(f"name a file to write, not {path!r}")
        if not path.lower().endswith(".xlsx"):
            path += ".xlsx"
        result, notes = self._read()
        if not result:
            raise RankscopeError("there is nothing to save; call start() first")
        _workbook.write(path, result, notes)
        _warn(notes)
        return path

    def _read(self) -> tuple[dict[ActivityKind, list[Activity]], list[str]]:
        with self._lock:
            return self._recording.read() if self._recording else ({}, [])

    def _start_private(self) -> None:
        """It stays between recordings, since workers that have found it would not find the next."""
        self._stop_private()
        self._private = Companion("serve")
        os.environ["RANKSCOPE_SOCKET"] = self._private.socket
        if why := _connect():
            raise RankscopeError(why)

    def _stop_private(self) -> None:
        private, self._private = self._private, None
        if private:
            private.finish()

    def _at_exit(self) -> None:
        """The private monitor's files are gone before this process is. The result stays."""
        if self._private:
            self.stop()
            self._stop_private()

    def _after_fork(self) -> None:
        """A child neither ends its parent's recording nor keeps its companions alive."""
        for owned in (self._recording, self._private):
            if owned:
                owned.close()
        self._lock, self._recording, self._private = threading.RLock(), None, None


Monitor._instance = object.__new__(Monitor)
atexit.register(Monitor()._at_exit)
os.register_at_fork(after_in_child=Monitor()._after_fork)
