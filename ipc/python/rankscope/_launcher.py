"""The `rankscope` that pip puts on the PATH. It execs the real command."""

from __future__ import annotations

import os
import signal
import sys

from ._command import IN_WHEEL


def main() -> None:
    # Python ignores these two, and so would the command, and a job under `run`.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(IN_WHEEL, [str(IN_WHEEL), *sys.argv[1:]])
    except OSError as error:
        print(f"rankscope: cannot run {IN_WHEEL}: {error.strerror}; reinstall", file=sys.stderr)
        sys.exit(2)
