"""A synchronous job in plain Python: a loader, CPU work, a device's wait, and an all-reduce."""

import itertools
import os
import socket
import time

import rankscope

from .stage import FORK, compute, rounds_a_second

GRADIENT_BYTES = 32 << 10


def in_checkpoint(action):
    with rankscope.range("save", domain="checkpoint"):
        action()


class Job:
    def __init__(self):
        self.speed = rounds_a_second(compute, 50_000)

    def prepare(self, stage):
        """Connects every pair of ranks."""
        self.links = [[] for _ in range(stage.scenario.world)]
        with socket.create_server(("127.0.0.1", 0)) as server:
            for one, other in itertools.combinations(self.links, 2):
                one.append(socket.create_connection(server.getsockname()))
                other.append(server.accept()[0])
        for link in itertools.chain(*self.links):
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def launched(self, stage):
        """While the launcher holds the links open, a dead rank's peers hang, as NCCL's do."""
        if stage.scenario.ending == "fail":
            self.close_links()

    def close_links(self, keep=()):
        for link in itertools.chain(*self.links):
            if link not in keep:
                link.close()

    def exchange(self, data):
        for link in self.peers:
            link.sendall(data)
        return [receive(link, len(data)) for link in self.peers]

    def all_reduce(self, size):
        """Like a real one, it moves nothing until all have come, and all leave it together."""
        with rankscope.collective("all_reduce", count=size // 4, data_type="FP32", comm_name="dp"):
            self.exchange(b"<")
            sum(int.from_bytes(part, "little") for part in self.exchange(b"\1" * size))
            self.exchange(b">")

    def serve_batches(self, rank, pipe, other_end):
        self.close_links()
        other_end.close()
        while pipe.recv(1):
            rank.load()
            pipe.sendall(bytes(1024))

    def evaluate(self, rank, step):
        with rankscope.range("evaluate", domain="phase"):
            for _ in range(2 * rank.pause_steps(step)):
                compute(round(self.speed * rank.work_s / 2))
                time.sleep(rank.device_time_s() / 2)
            self.all_reduce(4)

    def save(self, rank, step):
        with rankscope.range("save", domain="checkpoint"):
            with open(rank.stage.folder / f"state{rank.number}", "wb") as state:
                for _ in range(4 * rank.pause_steps(step)):
                    state.write(bytes(1 << 20))
                    os.fsync(state.fileno())
            self.all_reduce(4)

    def train(self, rank):
        scenario = rank.scenario
        self.peers = self.links[rank.number]
        self.close_links(keep=self.peers)
        for link in self.peers:
            link.settimeout(rank.timeout_s)
        rank.stage.in_checkpoint = in_checkpoint
        lead_s = 0.3 * scenario.step_s * rank.stage.turn_of(rank.number)

        rankscope.register(rank=rank.number, world_size=scenario.world)
        rank.start()
        loader, far_end = socket.socketpair()
        FORK.Process(target=self.serve_batches, args=(rank, far_end, loader), daemon=True).start()
        far_end.close()
        loader.sendall(b"+")

        for step in range(scenario.steps):
            if step in scenario.evaluations:
                self.evaluate(rank, step)
            if step in scenario.checkpoints:
                self.save(rank, step)
            with rankscope.range("next", domain="dataloader"):
                receive(loader, 1024)
                loader.sendall(b"+")
            time.sleep(lead_s)
            work_s = rank.begin_work(step)
            with rankscope.range("forward", domain="phase"):
                compute(round(self.speed * work_s))
            with rankscope.range("backward", domain="phase"):
                time.sleep(max(0, rank.device_time_s() - lead_s))
            if self.peers:
                self.all_reduce(GRADIENT_BYTES)
            rankscope.step()
            rank.end_step(step)


def receive(link, size):
    data = b""
    while len(data) < size:
        part = link.recv(size - len(data))
        if not part:
            raise ConnectionError("the peer has gone")
        data += part
    return data
