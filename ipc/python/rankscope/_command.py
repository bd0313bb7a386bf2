"""Runs the `rankscope` command, which keeps nng and its threads out of this process."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from .errors import NoMonitorError, RankscopeError

_PACKAGE = Path(__file__).resolve().parent
IN_WHEEL = _PACKAGE / "_prefix" / "bin" / "rankscope"


def find() -> str:
    """The command that came with this package, else the one on the PATH."""
    places = [IN_WHEEL]
    if _PACKAGE.match("lib/rankscope/python/rankscope"):
        places.append(_PACKAGE.parents[3] / "bin" / "rankscope")
    elif _PACKAGE.match("python/rankscope"):
        places.append(_PACKAGE.parents[1] / "bin" / "rankscope")
    for place in (*places, "rankscope"):
        if found := shutil.which(str(place)):
            return found
    raise RankscopeError(f"the rankscope command is neither beside {_PACKAGE} nor on the PATH")


def start(arguments: Sequence[str], **streams: Any) -> subprocess.Popen[bytes]:
    """In a session of its own, out of reach of Ctrl-C, and without the trainer's preloads."""
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    try:
        return subprocess.Popen(
            [find(), *arguments], env=environment, start_new_session=True, **streams
        )
    except OSError as error:
        raise RankscopeError(f"cannot run the rankscope command: {error}") from error


def messages(stderr: IO[bytes]) -> list[str]:
    """The lines that the command has written to that file."""
    stderr.seek(0)
    lines = stderr.read().splitlines()
    return [line.decode(errors="replace").removeprefix("rankscope: ") for line in lines]


def failure(log: Sequence[str], otherwise: str) -> RankscopeError:
    text = log[-1] if log else otherwise
    return NoMonitorError(text) if text.startswith("no monitor at") else RankscopeError(text)


@contextlib.contextmanager
def run(
    arguments: Sequence[str], log: list[str] | None = None, stdin: IO[bytes] | None = None
) -> Iterator[IO[bytes]]:
    """Yields the command's output, to be read to its end, and then adds its messages to `log`."""
    with tempfile.TemporaryFile() as stderr:
        source = stdin or subprocess.DEVNULL
        with start(arguments, stdin=source, stdout=subprocess.PIPE, stderr=stderr) as process:
            assert process.stdout
            try:
                yield process.stdout
                process.wait()
            except BaseException:
                # As after Ctrl-C, `trace` gets a moment to finish its file.
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(2)
                process.kill()
                raise
        lines = messages(stderr)
    if process.returncode:
        raise failure(lines, f"rankscope {arguments[0]} ended with status {process.returncode}")
    if log is not None:
        log += lines
