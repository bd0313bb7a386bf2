"""`rankscope top`, as a plain table and on a terminal."""

import fcntl
import os
import re
import select
import signal
import struct
import termios

import pytest

from support.findings import (
    await_finding,
    findings_in_text,
)
from support.rig import until
from support.synthetic.traces import why

ENTER, LEAVE = "\x1b[?1049h", "\x1b[?1049l"

# Two ranks in step. Rank 1 has a slow loader, and rank 0 waits for it in the collective.
PAIR = """
    import socket
    ends = socket.socketpair()
    rank = 0 if os.fork() else 1
    ends[1 - rank].close()
    assert rankscope.register(rank=rank, job="pair", world_size=2)
    real_time()
    while True:
        with rankscope.range("next", domain="dataloader"):
            time.sleep(0.05 * rank)
        with rankscope.collective("all_reduce", comm_name="dp"):
            ends[rank].send(b"x")
            if not ends[rank].recv(1): hear()
        rankscope.step()
"""
IDLE = """
    for rank in range({count}):
        if not os.fork():
            assert rankscope.register(rank=rank, job={job!r})
            break
    hear()
"""


def rows_of(lines):
    """Each rank's cells by heading, and its `mark`."""
    headings, rows = [], {}
    for line in lines:
        if line.startswith(" RANK"):
            headings = line.split()
        elif headings and re.match(r"[ >+] *\d+ (running|waiting|stopped|exited)", line):
            cells = re.sub(r" (ns|us|ms|s)\b", r"\1", line[1:]).split(maxsplit=len(headings) - 1)
            rows[int(cells[0])] = {"mark": line[0], **dict(zip(headings, cells))}
    return rows


def table(rig, *arguments):
    return rig.cli("top", *arguments).stdout.splitlines()


def start_pair(rig):
    """Returns the pid of rank 1, once there are steps to judge."""
    rig.trainer(PAIR)
    until(lambda: [t["step"] >= 10 for t in rig.ps()] == [True, True], timeout=60)
    return rig.ps()[1]["pid"]


def start_idle(rig, count, job):
    rig.trainer(IDLE.format(count=count, job=job))
    until(lambda: sum(t["job"] == job for t in rig.ps()) == count, timeout=60)


def take_terminal():
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    signal.signal(signal.SIGTSTP, signal.SIG_DFL)  # what started the tests may ignore it


class Terminal:
    """A program with a terminal of its own."""

    def __init__(self, rig, argv, rows=24, columns=80):
        self.master, self.slave = os.openpty()
        self.bytes = b""
        self.resize(rows, columns)
        self.modes = termios.tcgetattr(self.slave)
        self.process = rig.start(
            argv,
            env={"TERM": "xterm"},
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.slave),
            preexec_fn=take_terminal,
        )

    def resize(self, rows, columns):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, keys):
        os.write(self.master, keys.encode())

    def output(self):
        while select.select([self.master], [], [], 0)[0]:
            self.bytes += os.read(self.master, 65536)
        return self.bytes.decode(errors="replace")

    def lines(self):
        """Those of the latest whole picture."""
        picture = ["", *self.output().split("\x1b[H")][-2]
        return re.findall(r"\x1b\[\d+H\x1b\[K\x1b\[\dm(.*?)\x1b\[m", picture)

    def shows(self, text):
        return until(lambda: text in "\n".join(lines := self.lines()) and lines, timeout=60)

    def is_as_it_was(self):
        output = self.output()
        return (
            output.count(ENTER) == output.count(LEAVE) > 0
            and termios.tcgetattr(self.slave) == self.modes
        )


@pytest.fixture
def terminal(rig):
    opened = []

    def start(*arguments, wrapper=(), **size):
        opened.append(Terminal(rig, [*wrapper, rig.command, "top", *arguments], **size))
        return opened[-1]

    yield start
    for each in opened:
        os.close(each.master)
        os.close(each.slave)


@pytest.mark.slow
def test_a_slow_rank_that_stops_and_dies(rig):
    rig.serve(bpf=True)
    slow = start_pair(rig)

    def shown():
        return findings_in_text(rig.cli("top").stdout)

    await_finding(shown, "slow", 1, "dataloader")
    lines = table(rig)
    rows = rows_of(lines)
    assert "\x1b" not in "".join(lines)
    assert rows[1]["mark"] == ">"
    assert int(rows[1]["BUSY"][:-1]) > int(rows[0]["BUSY"][:-1])
    assert int(rows[1]["dataWait"][:-1]) > 0
    assert int(rows[1]["STEP"]) >= 10

    os.kill(slow, signal.SIGSTOP)
    await_finding(shown, "hung", 1, "stopped", earlier=[(1, "dataloader")])
    until(lambda: (row := rows_of(table(rig))[1])["MEAN"][0] == ">" and "stopped" in row)
    assert rows_of(table(rig))[1]["STATE"] == "stopped"

    os.kill(slow, signal.SIGKILL)
    until(lambda: rig.ps()[1]["state"] == "exited")
    await_finding(shown, "hung", 1, "stopped", earlier=[(1, "dataloader")])  # that came first
    row = rows_of(table(rig))[1]
    assert (row["mark"], row["STATE"], row["MEAN"][0].isdigit()) == (">", "exited", True)


def test_a_wide_screen_has_each_ranks_phases(rig, terminal):
    rig.serve(bpf=True)
    rig.trainer("""
        assert rankscope.register(rank=0)
        real_time()
        while True:
            for name, ms in (("forward", 10), ("backward", 40), ("optimizer", 5)):
                with rankscope.range(name, domain="phase"):
                    time.sleep(ms / 1000)
            rankscope.step()
    """)
    until(lambda: [t["step"] >= 10 for t in rig.ps()] == [True], timeout=60)
    row = rows_of(terminal(columns=140).shows("FWD"))[0]
    shares = [int(row[heading][:-1]) for heading in ("OPT", "FWD", "BWD")]
    assert shares == sorted(set(shares)) and not row["LOAD"][0].isdigit()


def test_the_command_in_the_advice_for_a_stopped_rank_resumes_it(rig):
    rig.serve(bpf=True)
    os.kill(start_pair(rig), signal.SIGSTOP)
    [finding] = until(lambda: [f for f in why(rig)["findings"] if f["verdict"] == "hung"])
    [command] = re.findall("`(.*?)`", finding["advice"])
    assert rig.ps()[1]["state"] == "stopped"
    rig.call(["sh", "-c", command])
    until(lambda: rig.ps()[1]["state"] != "stopped")


def test_lost_records_are_counted(rig):
    monitor = rig.serve()
    trainer = rig.trainer("""
        say(rankscope.register(rank=0))
        hear()
        for _ in range(60_000):
            with rankscope.range("x" * 100): pass
        say()
        hear()
        rankscope.step()
        hear()
    """)
    assert trainer.hear()
    monitor.send_signal(signal.SIGSTOP)
    trainer.tell()
    trainer.hear(timeout=60)
    monitor.send_signal(signal.SIGCONT)
    trainer.tell()
    until(
        lambda: (t := rig.ps()[0])["lost"] and rows_of(table(rig))[0].get("LOST") == str(t["lost"])
    )


def test_many_ranks_fit_the_terminal(rig, terminal):
    rig.serve(bpf=True)
    start_idle(rig, 12, "界" * 20 + "\x1b[2J")
    os.kill(rig.ps()[9]["pid"], signal.SIGSTOP)
    until(lambda: rig.ps()[9]["state"] == "stopped")
    top = terminal("--interval", "1h", rows=12, columns=43)
    lines = top.shows("hidden")
    rows = rows_of(lines)
    assert len(lines) == 12
    assert max(map(len, lines)) <= 43
    assert lines[1] == "job " + "界" * 19 + "~"
    assert next(iter(rows)) == 9
    assert {row["mark"] for rank, row in rows.items() if rank != 9} == {" "}
    assert lines[-1].startswith(f"{12 - len(rows)} more rank(s) hidden")

    top.resize(40, 120)
    assert list(rows_of(top.shows("界\\x1b[2J"))) == list(range(12))
    assert "\x1b[2J" not in top.output()


def test_jobs_share_the_terminal(rig, terminal):
    rig.serve()
    for job in "abc":
        start_idle(rig, 1, job)
    assert [line[:6] for line in table(rig) if line[:3] == "job"] == ["job a:", "job b:", "job c:"]
    assert [line[:6] for line in table(rig, "--job", "b") if line[:3] == "job"] == ["job b:"]
    assert terminal(rows=12).shows("hidden")[-1].startswith("2 more job(s) hidden")
    assert "see `rankscope ps`" in rig.error("top", "--job", "d")


@pytest.mark.parametrize(("keys", "status"), [("q", 0), ("\x03", 0), (None, -signal.SIGTERM)])
def test_it_quits_and_restores_the_terminal(rig, terminal, keys, status):
    monitor = rig.serve()
    top = terminal("--interval", "50ms")
    top.shows("No trainer")
    assert termios.tcgetattr(top.slave) != top.modes
    monitor.send_signal(signal.SIGSTOP)
    top.type(keys) if keys else top.process.terminate()
    assert top.process.wait(timeout=30) == status
    until(top.is_as_it_was)


def test_ctrl_z_gives_the_terminal_back_until_fg(rig, terminal):
    rig.serve()
    top = terminal(wrapper=["bash", "-mc", '"$@"; echo paused; read; fg', "bash"])
    top.shows("No trainer")
    top.type("\x1a")
    until(lambda: "paused" in top.output())
    assert top.is_as_it_was()
    top.type("\n")
    until(lambda: "No trainer" in top.output().partition("paused")[2].partition(ENTER)[2])
    top.type("q")
    assert top.process.wait(timeout=30) == 0
    until(top.is_as_it_was)


@pytest.mark.slow
def test_it_outlives_the_monitor(rig, terminal):
    assert "rankscope serve" in rig.error("top")
    monitor = rig.serve()
    start_idle(rig, 1, "steady")
    top = terminal("--interval", "100ms")
    top.shows("job steady")
    monitor.kill()
    monitor.wait()
    assert not rows_of(top.shows("Trying again"))
    rig.serve()
    assert list(rows_of(top.shows("job steady"))) == [0]


def test_once_on_a_terminal_is_plain(rig, terminal):
    rig.serve()
    top = terminal("--once")
    assert top.process.wait(timeout=30) == 0
    until(lambda: top.output() == "No trainer that you may see is registered.\r\n")
