"""Four test hosts and a hub, on a network of their own, and a job that runs over them.

Each is a network, UTS and mount namespace that one sleeping process holds. The bridge is in the
hub's, and each veth pair is made there, so the machine's own network never sees any of it, and all
of it ends with the rig's processes. In each, /etc/hosts knows `hub` and `node1` to `node4`.
"""

import concurrent.futures
import contextlib
import copy
import ctypes
import signal
import socket
import threading
import types

import pytest

from support import certificates
from support.needs import need, need_program, need_root
from support.rig import until

NAMES = ["node1", "node2", "node3", "node4"]
ADDRESSES = {"hub": "10.77.0.100", **{name: f"10.77.0.{n}" for n, name in enumerate(NAMES, 1)}}

# Rank 0 gathers and releases, which makes a barrier. A rank obeys one line of its input at a time.
RANK = """
import select, socket
rank, world, port = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
if rank == 0:
    listener = socket.create_server(("", port))
    say()
    links = [listener.accept()[0] for _ in range(world - 1)]
else:
    links = [socket.create_connection((os.environ["MASTER_ADDR"], port))]
for link in links:
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
def barrier():
    if rank:
        links[0].sendall(b".")
    if not all([link.recv(1) for link in links]):
        sys.exit("a peer has gone")
    for link in [] if rank else links:
        link.sendall(b".")
def stuck_in_the_loader():
    threading.Event().wait()
barrier()
assert rankscope.register(timeout=30)
barrier()
say()
real_time()
delay = 0.0
while True:
    with rankscope.range("next batch", domain="dataloader"):
        if select.select([sys.stdin], [], [], 0)[0]:
            delay = json.loads(hear())
        if delay is None:
            stuck_in_the_loader()
        if delay:
            time.sleep(delay)
    with rankscope.range("forward", domain="model"):
        time.sleep(float(os.environ["STEP_SECONDS"]))
    with rankscope.collective("all_reduce", count=1024, data_type="FP32", comm_name="dp"):
        barrier()
    rankscope.step()
"""


class Host:
    """`host.rig` is the test's rig, but starts everything here and uses this host's monitor."""

    def __init__(self, rig, name, hosts_file):
        self.name = name
        self.address = ADDRESSES[name]
        self.monitor = None
        setup = 'mount --bind "$0" /etc/hosts && echo "$1" >/proc/sys/kernel/hostname'
        setup += " && ip link set lo up && echo true && exec cat"
        unshare = ["unshare", "--net", "--uts", "--mount"]
        holder = rig.start([*unshare, "sh", "-c", setup, hosts_file, name])
        holder.hear()
        self.pid = holder.pid
        self.wrapper = ["nsenter", f"-t{self.pid}", "-n", "-u", "-m", f"--wd={rig.folder}"]
        # The copy shares the lists of processes, so the test's rig ends them.
        self.rig = copy.copy(rig)
        self.rig.socket = str(rig.folder / f"{name}.sock")
        self.rig.path = rig.path
        self.rig.start = lambda argv, env=None, **options: rig.start(
            [*self.wrapper, *argv], {"RANKSCOPE_SOCKET": self.rig.socket, **(env or {})}, **options
        )

    def ip(self, *commands):
        batch = self.rig.path(".ip")
        batch.write_text("".join(f"{command}\n" for command in commands))
        self.rig.call(["ip", "-batch", batch])

    def serve(self, *arguments, **options):
        self.monitor = self.rig.serve(*arguments, **options)
        return self.monitor

    def kill_monitor(self):
        self.monitor.send_signal(signal.SIGKILL)
        self.monitor.wait()


class Job:
    """Rank N runs on the Nth host, for ever. The hosts' monitors must be running."""

    def __init__(self, nodes, name, step_seconds, port, wrappers):
        self.nodes = nodes
        self.name = name
        self.ranks = []
        env = {"RANKSCOPE_JOB": name, "WORLD_SIZE": str(len(nodes)), "MASTER_PORT": str(port)}
        env |= {"MASTER_ADDR": nodes[0].address, "STEP_SECONDS": str(step_seconds)}
        for rank, node in enumerate(nodes):
            wrapper = wrappers.get(rank, ())
            self.ranks.append(node.rig.trainer(RANK, wrapper, env={**env, "RANK": str(rank)}))
            if rank == 0:
                self.ranks[0].hear()
        for process in self.ranks:
            process.hear(timeout=60)

    def step(self, rank=0):
        """The step in progress."""
        return max(t["step"] for t in self.nodes[rank].rig.ps() if t["job"] == self.name)

    def run(self, steps):
        """Returns after at least that many more steps."""
        goal = self.step() + steps
        until(lambda: self.step() >= goal, timeout=60)

    def slow_down(self, rank, seconds=0.06):
        """From now on, that rank waits so long for each batch: the cause is `dataloader`."""
        self.ranks[rank].stdin.write(f"{seconds}\n".encode())

    def hang(self, rank):
        """That rank's next batch never comes; it waits in `stuck_in_the_loader`."""
        self.ranks[rank].stdin.write(b"null\n")


class Hosts:
    def __init__(self, rig):
        hosts_file = rig.path(".hosts")
        lines = [f"{address} {name}\n" for name, address in ADDRESSES.items()]
        hosts_file.write_text("".join(["127.0.0.1 localhost\n", *lines]))
        self.hub = Host(rig, "hub", hosts_file)
        self.nodes = [Host(rig, name, hosts_file) for name in NAMES]
        commands = ["link add switch up type bridge", f"addr add {self.hub.address}/24 dev switch"]
        for node in self.nodes:
            commands.append(f"link add {node.name} type veth peer name eth0 netns {node.pid}")
            commands.append(f"link set {node.name} master switch up")
        self.hub.ip(*commands)
        for node in self.nodes:
            node.ip(f"addr add {node.address}/24 dev eth0", "link set eth0 up")

    def serve(self, *arguments, **options):
        """A monitor on each node."""
        return [node.serve(*arguments, **options) for node in self.nodes]

    def job(self, name="demo", step_seconds=0.02, port=29500, wrappers=None):
        """`wrappers` maps a rank to a command that it runs under."""
        return Job(self.nodes, name, step_seconds, port, wrappers or {})

    def forward(self, port):
        """Connections to that port of the hub reach the same port on the test's own loopback."""

        def listen():
            with open(f"/proc/{self.hub.pid}/ns/net") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
            return socket.create_server(("", port))

        def copy_bytes(source, target):
            with contextlib.suppress(OSError):
                while data := source.recv(1 << 16):
                    target.sendall(data)
                target.shutdown(socket.SHUT_WR)

        def join(client):
            with client, socket.create_connection(("127.0.0.1", port)) as server:
                back = threading.Thread(target=copy_bytes, args=(server, client), daemon=True)
                back.start()
                copy_bytes(client, server)
                back.join()

        def accept():
            with listener, contextlib.suppress(OSError):
                while True:
                    threading.Thread(target=join, args=listener.accept()[:1], daemon=True).start()

        with concurrent.futures.ThreadPoolExecutor(1) as visitor:
            listener = visitor.submit(listen).result()
        threading.Thread(target=accept, daemon=True).start()
        return contextlib.closing(types.SimpleNamespace(close=lambda: listener.shutdown(2)))

    def black_hole(self, node):
        """What the hub sends to that node vanishes. The job's own traffic goes on."""
        self.hub.ip(f"neigh replace {node.address} lladdr 02:00:00:00:00:01 dev switch")


@pytest.fixture
def hosts(rig):
    need_root()
    for program in ("ip", "nsenter", "unshare"):
        need_program(program)
    probe = rig.call(["unshare", "--net", "--uts", "--mount", "true"], status=None)
    need(probe.returncode == 0, "the right to make namespaces")
    return Hosts(rig)


@pytest.fixture(scope="session")
def certs(tmp_path_factory):
    return certificates.make(tmp_path_factory.mktemp("certs"))
