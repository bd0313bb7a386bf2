"""A user who takes all that the monitor allows. It runs as a script, with no agent."""

import contextlib
import fcntl
import itertools
import os
import resource
import signal
import socket
import struct
import time

KIB, MIB = 1 << 10, 1 << 20
REGISTER, START_TRACE = 1, 4
RANGE, RAW, HASH_NAMES = 2, 5, 11
HEAD_OFFSET = 64
links, unpublished, ranks = [], [], itertools.count()


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def message(fields):
    """A protobuf message, from its fields' numbers and values."""
    return b"".join(
        varint(number << 3 | 2) + varint(len(value)) + value
        if isinstance(value, bytes)
        else varint(number << 3) + varint(value)
        for number, value in fields.items()
    )


def connect():
    """None if the monitor closes the connection."""
    link = socket.socket(socket.AF_UNIX)
    link.connect(os.environ["RANKSCOPE_SOCKET"])
    if not link.recv(8, socket.MSG_WAITALL):
        return link.close()
    link.sendall(b"\0SP\0\0\x30\0\0")
    return link


def framed(body):
    return b"\1" + struct.pack(">QI", len(body) + 4, 0x80000001) + body


def refusal(link, call, fields):
    """The error's bytes, if the answer is one."""
    link.sendall(framed(message({call: message(fields)})))
    size = struct.unpack(">xQ", link.recv(9, socket.MSG_WAITALL))[0]
    reply = link.recv(size, socket.MSG_WAITALL)[4:]
    return reply if reply[0] == 1 << 3 | 2 else b""


def until_refused(attempt, most=10_000):
    """How many went well, and what was then said."""
    for count in range(most):
        if why := attempt():
            return count, why.decode("latin-1")
    return most, ""


def records(payloads):
    data = bytearray()
    for payload in payloads:
        data += struct.pack("Q", (len(data) // 8 + 1) << 16 | len(payload)) + payload
        data += bytes(-len(data) % 8)
    return data


def ranges(count, times=1):
    span = struct.pack("HHIIIqqQ", RANGE, 1, 0, 1, 0, now := time.monotonic_ns(), now, 0)
    return records([span + b"%0250d\0any\0" % number for number in range(count)] * times)


def names(count):
    lines = (b"%d:%s\n" % (number, b"n" * 2000) for number in range(count))
    return records(struct.pack("HBBHH", RAW, HASH_NAMES, 0, len(line), 0) + line for line in lines)


def make_ring(capacity, data):
    """RING is the magic number and the header's size in a real agent's."""
    magic, header_bytes = map(int, os.environ["RING"].split())
    fd = os.memfd_create("ring", os.MFD_ALLOW_SEALING)
    os.ftruncate(fd, header_bytes + capacity)
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
    os.pwrite(fd, struct.pack("QQq", magic, capacity, time.monotonic_ns()), 0)
    os.pwrite(fd, data, header_bytes)
    unpublished.append((fd, len(data)))
    return fd


def publish():
    """Lets the monitor see what the rings hold."""
    while unpublished:
        fd, head = unpublished.pop()
        os.pwrite(fd, struct.pack("Q", head), HEAD_OFFSET)
        os.close(fd)


def become_another_rank():
    return refusal(links[0], REGISTER, {1: b"greedy", 3: next(ranks)})


def start_trace():
    return refusal(links[0], START_TRACE, {4: True, 9: True})


def fork(count, is_worker=True, capacity=0, data=b""):
    """Children that register, and stay. Returns how many were let in, and what the rest heard."""
    reading, writing = os.pipe()
    for rank in itertools.islice(ranks, count):
        ring = {7: make_ring(capacity, data)} if capacity else {}
        if os.fork():
            continue
        link = connect()
        why = refusal(link, REGISTER, {1: b"greedy", 3: rank, 8: is_worker} | ring)
        os.write(writing, why.hex().encode() + b"\n")
        os.close(writing)
        signal.pause()
    os.close(writing)
    with open(reading, "rb") as pipe:
        lines = pipe.read().splitlines()
    return lines.count(b""), bytes.fromhex(max(lines).decode()).decode("latin-1")


def hold_connection(unfinished_bytes=0):
    link = connect()
    if not link:
        return b"closed"
    links.append(link)
    with contextlib.suppress(ConnectionError):
        link.sendall(framed(bytes(64 * KIB - 4))[:unfinished_bytes])
    return b""


def count_open():
    """Forgets the connections that the monitor has closed."""
    for link in links[:]:
        try:
            link.recv(1, socket.MSG_DONTWAIT)
        except BlockingIOError:
            continue
        except ConnectionResetError:
            pass
        links.remove(link)
        link.close()
    return len(links)


resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
