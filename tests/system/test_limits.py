"""Input far past a limit is refused, by a process that may use little memory and CPU time."""

import contextlib
import gzip
import resource
import socket
import struct

import pytest

from support import dyno, metrics
from support.msmonitor import Dyno

# A sanitizer reserves terabytes of addresses.
pytestmark = pytest.mark.unsanitized
MIB = 1 << 20


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (192 * MIB,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (10, 10))


def endless(head, piece):
    """A small file that unpacks to a gigabyte."""
    return gzip.compress(head) + gzip.compress(piece * (MIB // len(piece))) * 1024


def test_commands(rig):
    def file(suffix, data, size=None):
        with (path := rig.path(suffix)).open("wb") as stream:
            stream.write(data)
            stream.truncate(size)
        return path

    export = ["export", "--format", "jsonl"]
    events = b'{"traceEvents": ['
    trace = ["trace", "-o", "t.pb", "--last", "1s"]
    for arguments, words in [
        (["serve", "--config", "/dev/zero"], "16 KiB"),
        (["serve", "--max-trainers", "1025"], "1024"),
        ([*export, file(".json.gz", endless(events + b'{"name": "', b"x"))], "8 MiB"),
        ([*export, file(".json.gz", endless(events + b'{"args": ', b"["))], "deep"),
        ([*export, file(".json.gz", endless(b"{", b'"a": 1, '))], "64 MiB"),
        ([*trace, "--ranks", "0-2000000000"], "16384"),
        ([*trace, "--hosts", "n[0-999999]-[0-999999]"], "65536"),
        (["analyze", "t.pb", "--tool=summary", "--workers=1025"], "1024"),
    ]:
        assert words in rig.error(*arguments, preexec_fn=capped), arguments
    # A chunk that says it has 4 GiB, and has.
    huge = file(".pb", b"\x08\x01\x12\x80\x80\x80\x80\x10", 5 << 30)
    assert "damaged after byte 2" in rig.cli(*export, huge, preexec_fn=capped).stderr


def sent_until_closed(link, head):
    """Whether the other end hangs up long before a gigabyte has followed `head`."""
    with link, contextlib.suppress(ConnectionError):
        link.settimeout(60)
        link.sendall(head)
        for _ in range(1024):
            link.sendall(b"x" * MIB)
        return False
    return True


def test_the_monitor(rig):
    one_arena = {"MALLOC_ARENA_MAX": "1"}
    msmonitor = Dyno(rig, more=metrics.ANY_PORT, preexec_fn=capped, env=one_arena)
    port = metrics.port_of(msmonitor.monitor)
    control = socket.socket(socket.AF_UNIX)
    control.connect(rig.socket)
    assert sent_until_closed(control, b"\0SP\0\0\x30\0\0\1" + struct.pack(">Q", 1 << 30))
    for where, head in [
        (msmonitor.port, struct.pack("=i", 1 << 30)),
        (port, b"GET /metrics HTTP/1.1\r\nX: "),
        (port, b"GET /metrics HTTP/1.1\r\nContent-Length: 1073741824\r\n\r\n"),
    ]:
        assert sent_until_closed(socket.create_connection(("127.0.0.1", where)), head)
    for lines, members, words in [
        ([f"K{n}=1" for n in range(256)], {}, "256 keys"),
        (["A=" + "x" * 8192], {}, "8 KiB"),
        ([f"ACTIVITIES_LOG_FILE=/{'x' * 1024}"], {}, "1024 bytes"),
        ([], {"pids": [1] * 257}, "at most 256"),
    ]:
        assert words in dyno.gputrace(msmonitor.port, "t.json", *lines, **members)["reason"]
    words = ",".join(f"w{n}" for n in range(65))
    assert "64" in msmonitor.start(filter=f"Marker:{words}")["reason"]
    trace = ["trace", "-o", "t.pb", "--last"]
    assert "a year" in rig.error(*trace, "9000h")
    assert "64" in rig.error(*trace, "1s", *["--filter=Marker:x"] * 65)
    assert rig.ps() == []
