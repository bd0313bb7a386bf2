"""The control socket with stock clients, and the pitfalls of nng and protobuf-c."""

import signal
import socket
import struct
import subprocess
import time
from pathlib import Path

import pynng
import pytest

from support.faults import pause
from support.needs import ROOT, need_program
from support.rig import script, steps, until
from support.wire import GREETING, connect, read_to_end

STEPPER = (
    "say(rankscope.register(rank=2, job='demo'))\nwhile True: time.sleep(0.01); rankscope.step()"
)


@pytest.fixture
def ask(rig, pb):
    """Sends a request, as bytes or as fields, through one stock REQ socket."""
    with pynng.Req0(recv_timeout=10_000, send_timeout=10_000) as req:

        def ask(raw=None, **fields):
            if not req.dialers:
                req.dial(f"ipc://{rig.socket}", block=True)
            req.send(pb.control.Request(**fields).SerializeToString() if raw is None else raw)
            return pb.control.Response.FromString(req.recv())

        yield ask


@pytest.mark.slow
def test_a_stock_client_that_resends_to_a_stopped_monitor_loses_no_page(rig, pb):
    monitor = rig.serve()
    rig.call(script("for n in range(20_000): rankscope.mark(f'{n:0100}')"))
    with pynng.Req0(dial=f"ipc://{rig.socket}", resend_time=100, recv_timeout=60_000) as req:

        def reply():
            return pb.control.Response.FromString(req.recv())

        req.send(pb.control.Request(start_trace={"last_ns": 10**12}).SerializeToString())
        read = pb.control.Request(read_trace={"trace_id": reply().trace_started.trace_id})
        pause(monitor)
        req.send(read.SerializeToString())
        time.sleep(1.5)
        monitor.send_signal(signal.SIGCONT)
        pages = [reply().trace_page]
        while not pages[-1].last:
            req.send(read.SerializeToString())
            pages.append(reply().trace_page)
    chunks = pb.trace.Trace.FromString(b"".join(page.data for page in pages)).chunks
    assert len(pages) > 1
    assert sum(len(chunk.activities) for chunk in chunks) == pages[-1].records


def memory_kib(process, field):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field))


def test_a_stock_client_requests_a_trace_and_protoc_reads_it(rig, pb, ask):
    rig.serve()
    rig.trainer(STEPPER).hear()
    started = ask(start_trace={"steps": 3, "kinds": ["Marker"], "request_id": 5}).trace_started
    assert ask(start_trace={"steps": 3, "request_id": 5}).trace_started == started
    data = b""
    while True:
        page = ask(read_trace={"trace_id": started.trace_id}).trace_page
        pb.trace.Trace.FromString(page.data)
        data += page.data
        if page.last:
            break

    trace = pb.trace.Trace.FromString(data)
    assert (trace.format_version, trace.HasField("end")) == (1, True)
    assert {(c.trainer.job, c.trainer.rank) for c in trace.chunks} == {("demo", 2)}
    found = [
        (c.strings[a.marker.domain], a.marker.id, c.anchor.unix_ns + a.start_ns)
        for c in trace.chunks
        for a in c.activities
    ]
    path = rig.path()
    path.write_bytes(data)
    assert found == [(r["domain"], r["id"], r["startNs"]) for r in rig.records(path)]
    assert len(steps(rig.records(path))) == 3
    assert abs(found[0][2] - time.time_ns()) < 60e9

    protoc = [
        need_program("protoc"),
        "-Iproto",
        "--decode",
        "rankscope.v1.Trace",
        "proto/trace.proto",
    ]
    text = subprocess.run(protoc, cwd=ROOT, input=data, capture_output=True, check=True).stdout
    assert b'job: "demo"' in text
    assert text.count(b"marker {") == len(found)


def test_the_client_in_the_docs_works(rig, pb):
    rig.serve()
    rig.trainer(STEPPER).hear()
    source = (ROOT / "docs/protocol.md").read_text().split("```python\n")[1].split("```")[0]
    python = [ROOT / "build/venv/bin/python", "-c", source]
    said = rig.call(python, env={"PYTHONPATH": str(Path(pb.trace.__file__).parent)}).stdout
    assert [line.split()[:3] for line in said.splitlines()] == [["demo", "2", "step"]] * 3


def test_a_large_trace_comes_in_pages(rig, pb, ask):
    rig.serve()
    rig.call(
        script(
            "for n in range(200_000): rankscope.mark(f'name {n}'); n % 20000 or rankscope.flush(9)"
        )
    )
    started = ask(
        start_trace={
            "last_ns": 100 * 10**9,
            "kinds": ["Marker"],
            "filters": [{"kind": "Marker", "word": "name"}],
        }
    )
    pages = []
    while not (pages and pages[-1].last):
        pages.append(ask(read_trace={"trace_id": started.trace_started.trace_id}).trace_page)
    assert len(pages) > 4
    assert max(len(page.data) for page in pages) < 2 << 20
    assert (pages[-1].records, pages[-1].lost) == (200_000, 0)


def test_a_malformed_request_gets_an_error_and_the_monitor_goes_on(rig, pb, ask):
    rig.serve()
    code = pb.control.Error.Code.Value
    for answer, expected, words in [
        (ask(b"\xff\xff\xff"), "BAD_REQUEST", "not a rankscope.v1.Request"),
        (ask(b""), "BAD_REQUEST", "names no call"),
        (ask(b"\x9a\x06\x00"), "BAD_REQUEST", "names no call"),
        (ask(b"\x22\xe0\xd4\x03" + b"\x42\x00" * 30000), "BAD_REQUEST", "not a rankscope"),
        (ask(b"\0" * (2 << 20)), "LIMIT", "64 KiB"),
        (ask(start_trace={}), "BAD_REQUEST", "no window"),
        (ask(start_trace={"duration_ns": 0}), "BAD_REQUEST", "more than nothing"),
        (ask(start_trace={"last_ns": 2**64 - 1}), "BAD_REQUEST", "at most a year"),
        (ask(start_trace={"last_ns": 1, "full_detail": True}), "BAD_REQUEST", "full detail"),
        (ask(start_trace={"last_ns": 1, "kinds": ["Kernal"]}), "BAD_REQUEST", '"Kernal"'),
        (ask(start_trace={"last_ns": 1, "job": "j" * 256}), "BAD_REQUEST", "255 bytes"),
        (ask(start_trace={"steps": 1}), "NOT_FOUND", "no running trainer"),
        (ask(read_trace={"trace_id": 99}), "NOT_FOUND", "no such trace"),
        (ask(register_trainer={"job": "j" * 256}), "BAD_REQUEST", "255 bytes"),
        (ask(register_trainer={"ring_fd": 9999}), "BAD_REQUEST", "not open"),
        (ask(register_trainer={"ring_fd": 0}), "BAD_REQUEST", "sealed"),
    ]:
        assert answer.error.code == code(expected), answer
        assert words in answer.error.message
    assert ask(get_status={}).status.trainers == 0
    for _ in range(32):
        assert ask(start_trace={"until_stopped": True}).HasField("trace_started")
    assert ask(start_trace={"until_stopped": True}).error.code == code("LIMIT")


def test_a_trace_belongs_to_its_connection(rig, pb, ask):
    rig.serve()
    started = ask(start_trace={"until_stopped": True}).trace_started
    with pynng.Req0(dial=f"ipc://{rig.socket}", recv_timeout=10_000) as other:
        other.send(
            pb.control.Request(read_trace={"trace_id": started.trace_id}).SerializeToString()
        )
        assert pb.control.Response.FromString(other.recv()).HasField("error")
    assert ask(stop_trace={"trace_id": started.trace_id}).HasField("done")
    assert ask(read_trace={"trace_id": started.trace_id}).trace_page.last


@pytest.mark.parametrize(
    "sent",
    [
        b"\0SP\0\0\x10\0\0",
        GREETING + b"\1" + struct.pack(">Q", 1 << 30),
        GREETING + b"\2" + bytes(8),
        GREETING + b"\1" + struct.pack(">Q", 2) + b"\x80\0",
        GREETING + b"\1" + struct.pack(">Q", 64) + bytes(64),
    ],
    ids=["another protocol", "a gibibyte", "no head", "no id", "too many hops"],
)
def test_bytes_that_cannot_be_answered_end_only_their_connection(rig, sent):
    monitor = rig.serve()
    rig.ps()
    before = memory_kib(monitor, "VmPeak")
    with connect(rig) as peer:
        peer.send(sent)
        assert read_to_end(peer) == b"\0SP\0\0\x31\0\0"
    assert memory_kib(monitor, "VmPeak") - before < 512 << 10
    assert rig.ps() == []


def test_a_client_waits_out_a_full_backlog(rig):
    monitor = rig.serve()
    monitor.send_signal(signal.SIGSTOP)
    with pytest.raises(BlockingIOError):
        for _ in range(1000):
            with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as peer:
                peer.connect(rig.socket)
    ps = rig.start([rig.command, "ps", "--json"])
    time.sleep(0.5)
    monitor.send_signal(signal.SIGCONT)
    assert ps.hear() == []


def test_a_client_is_told_when_its_monitor_dies_and_does_not_ask_the_next(rig):
    monitor = rig.serve()
    trace = rig.start_trace("--duration", "60s")
    until(lambda: trace.path.stat().st_size)
    monitor.kill()
    monitor.wait()
    rig.serve()
    assert trace.wait(timeout=20) == 2
    assert b"is cut short" in trace.stderr.read()
    assert "cut short" in rig.cli("export", trace.path, "--format", "jsonl").stderr


@pytest.mark.slow
def test_a_stopped_monitor_is_a_time_out_and_not_a_hang(rig):
    rig.serve().send_signal(signal.SIGSTOP)
    assert "does not answer" in rig.cli("doctor").stdout


def test_the_socket_path_is_checked_before_anything_is_removed(rig):
    path = Path(rig.socket)
    path.write_text("precious")
    assert "is not a socket" in rig.error("serve")
    assert path.read_text() == "precious"
    path.unlink()
    assert "too long" in rig.error("serve", "--socket", "/tmp/" + "x" * 110)
    assert "too long" in rig.error("ps", "--socket", "/tmp/" + "x" * 110)
    with socket.socket(socket.AF_UNIX) as stranger:
        stranger.bind(rig.socket)
        stranger.listen()
        assert "another program is listening" in rig.error("serve")

    monitor = rig.serve(umask=0o077)
    assert path.stat().st_mode & 0o777 == 0o666
    assert "already running" in rig.error("serve")
    assert rig.ps() == []
    monitor.terminate()
    assert monitor.wait() == 0
    assert not list(rig.folder.glob("monitor.sock*"))
    assert "no monitor at" in rig.error("ps")


@pytest.mark.slow
def test_a_message_from_dynolog_that_comes_too_late_is_refused(rig, ask):
    rig.serve()
    before_ns = time.time_ns() - 10**9
    process = rig.start(["cat"])
    polled_ns = time.time_ns()

    def refusal(unix_ns, config=""):
        poll = {"pid": process.pid, "unix_ns": unix_ns, "config": config.encode()}
        return ask(dynolog_poll=poll).error.message

    assert refusal(polled_ns) == ""
    assert "has ended" in refusal(before_ns)  # that was an earlier process with this pid
    assert "ten minutes old" in refusal(-(2**63))
    start_ms = polled_ns // 10**6 + 1150  # early enough for Kineto
    until(lambda: time.time_ns() > start_ms * 10**6)
    config = f"ACTIVITIES_WARMUP_PERIOD_SECS=0\nPROFILE_START_TIME={start_ms}"
    assert "its window had begun" in refusal(polled_ns, config)
