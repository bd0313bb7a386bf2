"""nng's wire format on a plain socket, for clients that misbehave."""

import socket
import struct

GREETING = b"\0SP\0\0\x30\0\0"


def connect(rig):
    """It waits out a full backlog."""
    peer = socket.socket(socket.AF_UNIX)
    peer.connect(rig.socket)
    peer.settimeout(60)
    return peer


def framed(body):
    return b"\1" + struct.pack(">QI", len(body) + 4, 0x80000001) + body


def request(pb, **fields):
    return framed(pb.control.Request(**fields).SerializeToString())


def read_to_end(peer):
    data = b""
    try:
        while piece := peer.recv(1 << 16):
            data += piece
    except ConnectionResetError:
        pass
    return data


class IdleReader:
    """Starts a trace, and asks for none of it until `finish`."""

    def __init__(self, rig, pb):
        self.rig, self.pb, self.peer = rig, pb, connect(rig)
        self.stream = self.peer.makefile("rb")
        self.peer.sendall(GREETING)
        self.stream.read(len(GREETING))
        self.which = {
            "trace_id": self.ask(start_trace={"until_stopped": True}).trace_started.trace_id
        }

    def ask(self, **fields):
        self.peer.sendall(request(self.pb, **fields))
        [size] = struct.unpack(">xQ", self.stream.read(9))
        return self.pb.control.Response.FromString(self.stream.read(size)[4:])

    def finish(self):
        """Returns the records, and leaves the last page in `page`."""
        path = self.rig.path()
        with self.peer, self.stream, path.open("wb") as file:
            self.ask(stop_trace=self.which)
            while True:
                self.page = self.ask(read_trace=self.which).trace_page
                file.write(self.page.data)
                if self.page.last:
                    break
        return self.rig.records(path)
