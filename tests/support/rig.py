"""Runs the installed product as a user would: the command, monitors and Python trainers."""

import contextlib
import json
import os
import select
import shutil
import signal
import subprocess
import tempfile
import textwrap
import time
import zlib
from pathlib import Path

from support.needs import need

MS = 1_000_000
# Not the interpreter that runs the tests, which other users may be unable to read.
PYTHON = "/usr/bin/python3"
ALICE, BOB = 61001, 61002
# For a monitor whose records, or whose descriptors, a test counts exactly.
NO_SAMPLES = "--sample-period=0s"

# A trainer's script has these. `say` talks to the test, and `hear` waits for it.
# After `real_time`, a thread that mostly sleeps never waits for a CPU, so that other work on the
# machine adds no finding of its own.
PRELUDE = """\
import json, os, signal, sys, threading, time
import rankscope
def say(value=True): print(json.dumps(value), flush=True)
def hear(): return sys.stdin.readline()
def spin(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until: pass
def real_time(is_on=True):
    policy = os.SCHED_FIFO | os.SCHED_RESET_ON_FORK if is_on else os.SCHED_OTHER
    try: os.sched_setscheduler(0, policy, os.sched_param(int(is_on)))
    except PermissionError: pass
"""
# A script that runs its arguments under the pid that comes first. clone3 can ask for one.
REUSE_PID = """
    import ctypes, struct
    wanted = ctypes.c_int(int(sys.argv[1]))
    fields = [0, 0, 0, 0, signal.SIGCHLD, 0, 0, 0, ctypes.addressof(wanted), 1]
    child = ctypes.CDLL(None).syscall(435, struct.pack("10Q", *fields), 80)
    if not child: os.execv(sys.argv[2], sys.argv[2:])
    assert child == wanted.value
    os.wait()
"""


def until(condition, timeout=10.0):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition did not come true in time"
        time.sleep(0.02)
    return value


def select_records(records, kind, **fields):
    return [
        r for r in records if r["kind"] == kind and all(r.get(k) == v for k, v in fields.items())
    ]


def steps(records, **fields):
    """The numbers of the finished steps."""
    found = select_records(records, "Marker", domain="step", unfinished=None, **fields)
    return [r["id"] for r in found]


def length(record):
    return record["endNs"] - record["startNs"]


def as_user(uid, *groups):
    return {"user": uid, "group": uid, "extra_groups": list(groups)}


def script(source, python=PYTHON):
    return [python, "-c", PRELUDE + textwrap.dedent(source)]


class Process(subprocess.Popen):
    def hear(self, timeout=30):
        assert select.select([self.stdout], [], [], timeout)[0], "the process said nothing"
        line = self.stdout.readline()
        assert line, f"the process ended with status {self.wait()}"
        return json.loads(line)

    def tell(self):
        self.stdin.write(b"\n")

    def kill_group(self):
        """Its children may outlive it. Once it is reaped, a process with its pid is a stranger."""
        if self.poll() is None or not Path(f"/proc/{self.pid}").exists():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)


class Rig:
    """One test's folder, socket and processes."""

    def __init__(self, prefix, folder):
        self.prefix = prefix
        self.folder = folder
        self.command = str(prefix / "bin" / "rankscope")
        self.socket = str(folder / "monitor.sock")
        self.env = {
            "PATH": "/usr/bin:/bin:/usr/sbin:/sbin",
            "RANKSCOPE_SOCKET": self.socket,
            "PYTHONPATH": str(prefix / "lib" / "rankscope" / "python"),
            "PYTHONDONTWRITEBYTECODE": "1",
        }
        # In place of /var/lib and the home folders. Like them, it is outside the socket's folder.
        self.state = Path(tempfile.mkdtemp(prefix="rs-state-", dir="/tmp"))
        self.state.chmod(0o1777)
        self.processes = []
        self.monitors = []
        self.files = 0

    def path(self, suffix=".pb"):
        self.files += 1
        return self.folder / f"{self.files}{suffix}"

    def state_home(self, uid=None):
        """The XDG_STATE_HOME of that user's processes."""
        return self.state / str(os.geteuid() if uid is None else uid)

    def state_folder(self, uid=None):
        """Where that user's monitor on the rig's socket has its `incidents` and its `spool`."""
        checksum = zlib.crc32((os.uname().nodename + self.socket).encode())
        return self.state_home(uid) / "rankscope" / f"{Path(self.socket).name}-{checksum:08x}"

    def start(self, argv, env=None, **options):
        options.setdefault("stdin", subprocess.PIPE)
        options.setdefault("stdout", subprocess.PIPE)
        state = {"XDG_STATE_HOME": str(self.state_home(options.get("user")))}
        process = Process(
            [a if isinstance(a, bytes) else str(a) for a in argv],
            env={**state, **self.env, **(env or {})},
            cwd=self.folder,
            bufsize=0,
            start_new_session=True,
            **options,
        )
        self.processes.append(process)
        return process

    def trainer(self, source, wrapper=(), **options):
        return self.start([*wrapper, *script(source)], **options)

    def call(self, argv, status=0, timeout=120, **options):
        process = self.start(argv, stderr=subprocess.PIPE, **options)
        out, err = process.communicate(timeout=timeout)
        result = subprocess.CompletedProcess(argv, process.returncode, out.decode(), err.decode())
        assert status is None or result.returncode == status, result.stderr
        return result

    def cli(self, *arguments, **options):
        return self.call([self.command, *arguments], **options)

    def error(self, *arguments, **options):
        """The one line of a command that must fail."""
        lines = self.cli(*arguments, status=2, **options).stderr.splitlines()
        assert len(lines) == 1, lines
        return lines[0]

    def serve(self, *arguments, bpf=False, wrapper=(), **options):
        """The triggers, and without `bpf` the probes, are off unless arguments say otherwise."""
        log = self.path(".log")
        defaults = ["--triggers", "off", *([] if bpf else ["--bpf", "off"])]
        argv = [*wrapper, self.command, "serve", *defaults, *arguments]
        with log.open("wb") as stream:
            monitor = self.start(argv, stderr=stream, **options)
        monitor.log = log.read_text
        until(lambda: "listening on" in monitor.log() or monitor.poll() is not None)
        assert monitor.poll() is None, monitor.log()
        self.monitors.append(monitor)
        need(not bpf or "no kernel events" not in monitor.log(), "the right to use BPF")
        return monitor

    def ps(self, **options):
        return json.loads(self.cli("ps", "--json", **options).stdout)

    def records(self, *paths):
        lines = self.cli("export", *paths, "--format", "jsonl").stdout.split("\n")
        return [json.loads(line) for line in lines if line]

    def trace(self, *arguments, **options):
        path = self.path()
        self.cli("trace", *arguments, "-o", path, **options)
        return self.records(path)

    def start_trace(self, *arguments, **options):
        """Returns once the window is open. Its `finish()` gives the records."""
        path = self.path()
        argv = [self.command, "trace", *arguments, "-o", path]
        process = self.start(argv, stderr=subprocess.PIPE, **options)
        until(lambda: path.exists() or process.poll() is not None)

        def finish(interrupt=False):
            if interrupt:
                process.send_signal(signal.SIGINT)
            process.said = process.communicate(timeout=60)[1].decode()
            assert process.returncode == 0, process.said
            return self.records(path)

        process.finish = finish
        process.path = path
        return process

    def run(self, argv, *arguments, **options):
        """`rankscope run`. The result has the trace's `path` and `records`."""
        path = self.path()
        result = self.cli("run", "-o", path, *arguments, "--", *argv, **options)
        result.path = path
        result.records = self.records(path)
        return result

    def close(self):
        """Every monitor must end in good order, which is when a sanitizer reports leaks."""
        running = [m for m in self.monitors if m.poll() is None]
        crashed = [m for m in self.monitors if m.poll() not in (None, 0, -signal.SIGKILL)]
        try:
            for monitor in running:
                monitor.send_signal(signal.SIGCONT)
                monitor.terminate()
                assert monitor.wait(timeout=30) == 0, monitor.log()
            assert not crashed, crashed[0].log()
        finally:
            for process in self.processes:
                process.kill_group()
                process.wait()
                for stream in (process.stdin, process.stdout, process.stderr):
                    if stream:
                        stream.close()
            shutil.rmtree(self.state, ignore_errors=True)


def descriptors(process):
    return len(list(Path(f"/proc/{process.pid}/fd").iterdir()))
