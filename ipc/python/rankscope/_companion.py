"""The trainer's end of `rankscope companion`. plugin/cli/companion.c has the protocol."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from typing import IO

from . import _command

TIMEOUT_S = 20.0
_NO_ANSWER = "the monitor did not answer; is it stopped?"


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """A process started meanwhile inherits the mask, and so outlives a signal to the whole job."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Companion:
    """A process that ends with this one, out of reach of its signals and its `wait`."""

    def __init__(self, *arguments: str, output: IO[bytes] | None = None) -> None:
        self._output = output
        self._child: int | None = None
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 - close() does
        self._link, theirs = socket.socketpair()
        starter = None
        try:
            with theirs, signals_blocked():
                streams = {"stdout": output or subprocess.DEVNULL, "stderr": self._stderr}
                starter = _command.start(["companion", *arguments], stdin=theirs, **streams)
            pid, self.socket = self._await_ready()
        except BaseException:
            self.close()
            raise
        finally:
            if starter:
                starter.wait()
        # Process 1 and subreapers adopt orphans, and must reap them.
        with contextlib.suppress(ChildProcessError):
            self._child = None if os.waitpid(pid, os.WNOHANG)[0] else pid

    def _await_ready(self) -> tuple[int, str]:
        self._link.settimeout(TIMEOUT_S)
        line = b""
        with contextlib.suppress(OSError), self._link.makefile("rb") as stream:
            line = stream.readline()
        if not line:
            raise _command.failure(_command.messages(self._stderr), _NO_ANSWER)
        pid, _, path = os.fsdecode(line[:-1]).partition(" ")
        return int(pid), path

    def _written(self) -> int:
        return os.fstat(self._output.fileno()).st_size if self._output else 0

    def _await_end(self) -> bool:
        """Waits for as long as its output grows."""
        written = -1
        while written < (written := self._written()):
            with contextlib.suppress(socket.timeout):
                return not self._link.recv(1)
        return False

    def finish(self) -> list[str]:
        """Shuts it down cleanly, and returns its error messages."""
        try:
            self._link.shutdown(socket.SHUT_WR)
            if not self._await_end():
                return [_NO_ANSWER]
            if self._child:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(self._child, 0)
            return _command.messages(self._stderr)
        except OSError as error:
            return [f"the link to the rankscope command broke: {error}"]
        finally:
            self.close()

    def close(self) -> None:
        """Closes this process's descriptors, which in a forked child disturbs nothing."""
        for descriptor in (self._link, self._stderr):
            with contextlib.suppress(OSError):
                descriptor.close()
