"""Signals and job control under `run`: the job must not be able to tell that `run` is there."""

import fcntl
import os
import pty
import signal
import termios
from collections import Counter
from pathlib import Path

import pytest

from support.faults import TIMEOUT_S
from support.rig import script, select_records, until

pytestmark = pytest.mark.slow

CATCHABLE = sorted(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})
# Each of these cancels another of them that is pending.
JOB_CONTROL = [signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU, signal.SIGCONT]
LAST = signal.SIGRTMAX

# Says which signals it has had, each time that LAST comes.
LISTENER = """
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    say(rankscope.register(timeout=60))
    while hear():
        got = []
        while (number := signal.sigwaitinfo(signal.valid_signals()).si_signo) != signal.SIGRTMAX:
            got.append(number)
        say(got)
    rankscope.mark("finished")
"""


def start(rig, source, **options):
    run = rig.start([rig.command, "run", "-o", "t.pb", "--", *script(source)], **options)
    run.said = run.hear(TIMEOUT_S)
    return run


def received(run):
    """LAST is relayed after everything that was sent before it."""
    run.tell()
    os.kill(run.pid, LAST)
    return run.hear(TIMEOUT_S)


def finish(rig, run):
    run.stdin.close()
    assert run.wait(TIMEOUT_S) == 0
    assert select_records(rig.records("t.pb"), "Marker", name="finished")


def children(process):
    return Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_every_signal_reaches_the_job_once_and_the_trace_goes_on(rig, send):
    run = start(rig, LISTENER)
    others = [number for number in CATCHABLE if number not in (*JOB_CONTROL, LAST)]
    for numbers in (others, *([number] for number in JOB_CONTROL)):
        for number in numbers:
            send(run.pid, number)
        assert sorted(received(run)) == numbers
    finish(rig, run)


@pytest.mark.parametrize("has_cat", [True, False])
def test_real_time_signals_keep_their_count(rig, has_cat):
    run = start(rig, LISTENER, env={} if has_cat else {"PATH": "/nowhere"})
    for send in (os.killpg, os.kill, os.killpg, os.killpg, os.kill):
        send(run.pid, signal.SIGRTMIN)
    assert Counter(received(run)) == {signal.SIGRTMIN: 5}
    finish(rig, run)


def test_the_child_that_detects_group_signals_is_replaced_if_killed(rig):
    run = start(rig, LISTENER)
    detector = until(lambda: children(run)[1:])[0]
    os.kill(int(detector), signal.SIGKILL)
    until(lambda: children(run)[1:] not in ([], [detector]))
    os.killpg(run.pid, signal.SIGRTMIN)
    assert received(run) == [signal.SIGRTMIN]
    finish(rig, run)


def test_the_job_inherits_the_mask_the_dispositions_and_the_cpu_limit(rig):
    def prepare():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2, signal.SIGRTMIN])
        for number in (signal.SIGHUP, signal.SIGCHLD, signal.SIGTSTP, signal.SIGPIPE):
            signal.signal(number, signal.SIG_IGN)

    limit = ["prlimit", "--cpu=100:200"]
    look = ["grep", "-hE", "SigBlk|SigIgn|cpu time", "/proc/self/status", "/proc/self/limits"]
    under_run = rig.call([*limit, rig.command, "run", *look], preexec_fn=prepare)
    assert under_run.stdout == rig.call([*limit, *look], preexec_fn=prepare).stdout


def test_a_signal_that_ends_the_job_does_not_end_the_verdict(rig, bpf):
    with (rig.folder / "log").open("wb") as log:
        run = start(
            rig, "say(rankscope.register(timeout=60)); rankscope.step(); hear()", stderr=log
        )
    # Stopped, `run` finds the job gone and its own signal still pending.
    job = children(run)[0]
    os.kill(run.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, run.pid, os.WSTOPPED)
    os.killpg(run.pid, signal.SIGTERM)
    until(lambda: "zombie" in Path(f"/proc/{job}/status").read_text())
    os.kill(run.pid, signal.SIGCONT)
    assert run.wait(TIMEOUT_S) == 128 + signal.SIGTERM
    assert "DATA " in (rig.folder / "log").read_text()


def test_run_goes_on_while_the_job_alone_is_stopped(rig):
    run = start(rig, LISTENER)
    job = int(children(run)[0])
    os.kill(job, signal.SIGSTOP)
    until(lambda: "stopped" in Path(f"/proc/{job}/status").read_text())
    os.kill(run.pid, signal.SIGCONT)
    assert received(run) == [signal.SIGCONT]
    finish(rig, run)


@pytest.mark.parametrize("how", ["keyboard", "kill"])
def test_a_shell_can_suspend_the_job_and_bring_it_back(rig, how):
    """The script does what a shell with job control does."""
    job = script("say([os.getppid(), os.getpid()]); input(); sys.exit(5)")
    shell = f"""
        import subprocess
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)
        def to_foreground():
            os.setpgid(0, 0)
            os.tcsetpgrp(0, os.getpid())
        argv = {[rig.command, "run", "-o", "t.pb", "--", *job]!r}
        run = subprocess.Popen(argv, preexec_fn=to_foreground)
        say(os.WSTOPSIG(os.waitpid(run.pid, os.WUNTRACED)[1]))
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        say()
        signal.sigwait([signal.SIGUSR1])
        os.{"killpg" if how == "keyboard" else "kill"}(run.pid, signal.SIGCONT)
        say(run.wait())
    """
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "wb", 0) as keyboard, os.fdopen(theirs, "rb", 0) as terminal:
        process = rig.trainer(
            shell, stdin=terminal, preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        )
        run_pid, job_pid = process.hear(TIMEOUT_S)
        if how == "keyboard":
            keyboard.write(b"\x1a")
        else:
            os.kill(run_pid, signal.SIGTSTP)
        assert process.hear() == signal.SIGTSTP
        until(lambda: "stopped" in Path(f"/proc/{job_pid}/status").read_text())
        process.hear()
        process.send_signal(signal.SIGUSR1)
        keyboard.write(b"\n")
        assert process.hear(TIMEOUT_S) == 5
