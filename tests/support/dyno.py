"""Both of dynolog's clients, dyno and Kineto's poll. Other users run this text as a script."""

import json
import os
import socket
import struct
import uuid


def exchange(port, data, host="127.0.0.1"):
    """The reply to these bytes, or None if the connection is closed without one."""
    with socket.create_connection((host, port), timeout=60) as connection:
        connection.sendall(data)
        with connection.makefile("rb") as stream:
            size = stream.read(4)
            return json.loads(stream.read(*struct.unpack("=i", size))) if size else None


def frame(text):
    return struct.pack("=i", len(text)) + text


def call(port, fn, host="127.0.0.1", **members):
    return exchange(port, frame(json.dumps({"fn": fn, **members}).encode()), host)


def gputrace(port, file, *lines, **members):
    config = "\n".join([f"ACTIVITIES_LOG_FILE={file}", *lines])
    return call(port, "setKinetOnDemandRequest", **{"config": config, "pids": [0], **members})


def datagram(kind, payload):
    return struct.pack("=Q32s", len(payload), kind) + payload


class Kineto:
    def __init__(self):
        folder = os.environ.get("KINETO_IPC_SOCKET_DIR")
        name = f"dynoconfigclient{uuid.uuid4()}"
        self.daemon = f"{folder}/dynolog" if folder else "\0dynolog\0"
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(f"{folder}/{name}" if folder else f"\0{name}\0")
        self.socket.settimeout(60)

    def exchange(self, data):
        self.socket.sendto(data, self.daemon)
        return self.socket.recv(65536)

    def poll(self, job=0, mask=3, pids=None):
        """The config, by key."""
        pids = pids or [os.getpid()]
        payload = struct.pack(f"=iiq{len(pids)}i", mask, len(pids), job, *pids)
        return parse(self.exchange(datagram(b"req", payload)))


def parse(reply):
    assert reply[:40] == datagram(b"req", reply[40:])[:40]
    pairs = [line.strip().split("=") for line in reply[40:].decode().split("\n") if line.strip()]
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)
