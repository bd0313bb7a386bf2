"""librankscope-dynolog.so, in a stand-in host and, where it is at hand, in the real dynolog."""

import array
import json
import os
import signal
import socket
import struct
import time
from pathlib import Path

import pytest

from support.needs import dynolog_programs, dynolog_wire, need_program, need_root, need_torch
from support.rig import ALICE, BOB, MS, as_user, select_records, until

pytestmark = pytest.mark.slow

RECORDED = dynolog_wire() / "ipcfabric-kineto-dynolog.json"
# It sends each line of hex as a datagram, and says what comes back.
POLLER = """
    import socket
    own = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    own.bind(f"dynoconfigclient{os.getpid()}")
    os.chmod(own.getsockname(), 0o666)
    def train():
        while True: time.sleep(0.005); rankscope.step()
    if os.environ.get("AGENT"):
        assert rankscope.register(timeout=30)
        threading.Thread(target=train, daemon=True).start()
    say()
    while line := hear():
        own.sendto(bytes.fromhex(line), "dynolog")
        say(own.recv(65536).hex())
"""


def datagram(payload=b"", kind=b"req"):
    return struct.pack("=Q32s", len(payload), kind) + payload


def poll(pid=1, job=7):
    return datagram(struct.pack("=iiqi", 3, 1, job, pid))


def config(path):
    lines = [f"ACTIVITIES_LOG_FILE={path}", "PROFILE_START_TIME=0"]
    lines += ["ACTIVITIES_DURATION_MSECS=200", "ACTIVITIES_WARMUP_PERIOD_SECS=0"]
    return datagram("\n".join(lines).encode())


def preloading(rig):
    """The sanitizer's runtime would insist on being the first library."""
    library = rig.prefix / "lib/librankscope-dynolog.so"
    return {"LD_PRELOAD": str(library), "ASAN_OPTIONS": "verify_asan_link_order=0"}


def children(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(word) for path in lists for word in path.read_text().split()]


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(") ", 1)[1][0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


class Host:
    """By default it starts no monitor, and one that it starts has no probes."""

    def __init__(self, rig, argv=None, preload=True, start=False, settings=None, **options):
        self.rig, log, file = rig, rig.path(".log"), rig.path(".json")
        file.write_text(json.dumps({"bpf": "off", "triggers": "off", **(settings or {})}))
        env = {"RANKSCOPE_DYNOLOG_START": str(int(start)), "RANKSCOPE_DYNOLOG_CONFIG": str(file)}
        self.program = rig.prefix / "tests/programs/fabric_host"
        argv = argv or [self.program, rig.folder / "dynolog"]
        with log.open("wb") as stream:
            env |= preloading(rig) if preload else {}
            self.process = rig.start(argv, env=env, stderr=stream, **options)
        self.log = log.read_text
        self.first = self.process.hear()

    def says(self, text, count=1):
        until(lambda: self.log().count(text) >= count, 60)

    def answer(self, reply=None, how=""):
        reply = datagram() if reply is None else reply
        self.process.stdin.write(f"{how}{reply.hex()}\n".encode())
        return self.process.hear()

    def exchange(self, poller, request=None, reply=None):
        poller.stdin.write((request or poll()).hex().encode() + b"\n")
        self.answer(reply)
        assert bytes.fromhex(poller.hear()) == (reply or datagram())

    def relay(self):
        [pid] = children(self.process.pid)
        return pid

    def end(self):
        relays = children(self.process.pid)
        self.process.stdin.close()
        assert self.process.wait(60) == 0, self.log()
        until(lambda: all(map(has_ended, relays)), 60)
        assert "Sanitizer" not in self.log() and "runtime error" not in self.log()


def start_poller(rig, env=None, **options):
    poller = rig.trainer(POLLER, env=env, **options)
    poller.hear()
    return poller


def client(rig):
    own = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    (rig.folder / "client").unlink(missing_ok=True)
    own.bind(str(rig.folder / "client"))
    own.settimeout(30)
    return own


def resend_until(action, condition):
    """Acts again every few seconds, as trainers do: what a busy machine delays may be dropped."""
    for _ in range(30):
        action()
        deadline = time.monotonic() + 4
        while time.monotonic() < deadline:
            if value := condition():
                return value
            time.sleep(0.02)
    pytest.fail("the condition did not come true in time")


def test_the_host_sees_what_it_would_without_the_library(rig):
    rig.serve()
    odd = [
        b"",
        b"x",
        poll()[:41],
        poll()[:56],
        datagram(bytes(60000)),
        datagram(bytes(16), b"ctxt"),
    ]
    odd += [datagram(struct.pack("=iiqi", 3, n, 7, 1)) for n in (0, -1, 2**31 - 1)]
    odd += [struct.pack("=Q", size) + poll()[8:] for size in (0, 3, 2**64 - 1)]
    cases = [(request, "", datagram(), 0) for request in [poll(), *odd]]
    cases += [(poll(), "", datagram(text), 0) for text in (b"\xff\0=", b"A=1\n" * 9000, b"junk")]
    cases += [(poll(), how, datagram(), n) for how in ("", "R", "F") for n in (0, 1, 5)]
    cases += [(poll(), how, datagram(), 1) for how in ("P", "PR")]

    def observe(host):
        seen = [host.first]
        with client(rig) as own:
            for request, how, reply, descriptors in cases:
                rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [2] * descriptors))
                if "P" in how:  # the kernel attaches credentials only once they are asked for
                    host.process.stdin.write(f"{how}{reply.hex()}\n".encode())
                    own.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
                own.sendmsg([request], [rights] * bool(descriptors), 0, str(rig.folder / "dynolog"))
                seen.append(host.process.hear() if "P" in how else host.answer(reply, how))
                assert own.recv(65536) == reply
        return seen

    plain = Host(rig, preload=False)
    expected = observe(plain)
    plain.end()
    host = Host(rig)
    assert observe(host) == expected
    host.says("the config is longer than 8 KiB")
    assert "next try" not in host.log()
    host.end()


def test_a_request_gives_the_trainers_own_file_of_that_window(rig):
    need_root()
    rig.serve()
    host = Host(rig)
    host.says("dynolog uses the monitor at")
    poller = start_poller(rig, {"AGENT": "1", "RANK": "3"}, **as_user(ALICE))
    host.exchange(poller, poll(pid=os.getpid()))  # the pid that it claims counts for nothing
    before_ns = time.time_ns()
    request, path = config(rig.folder / "k.json"), rig.folder / f"k_{poller.pid}.rankscope.pb"
    resend_until(lambda: host.exchange(poller, reply=request), path.exists)
    assert path.stat().st_uid == ALICE
    records = rig.records(path)
    assert {r["rank"] for r in records} == {3}
    # With no warm-up, Kineto begins 2 s after it has got the config.
    assert min(r["endNs"] for r in records) >= before_ns + 1990 * MS
    junk = datagram(b"junk")
    resend_until(lambda: host.exchange(poller, reply=junk), lambda: "exactly one =" in host.log())
    host.end()


@pytest.mark.unsanitized
@pytest.mark.parametrize("traffic", ["generated", "recorded"])
def test_a_process_that_polls_is_followed_with_no_agent(rig, traffic):
    exchanges = [(poll(), datagram()), (poll(), config("/tmp/example/traces/a/wire-dur.json"))]
    if traffic == "recorded":
        if not RECORDED.exists():
            pytest.skip("needs dynolog's recorded traffic; see docs/development.md")
        both = [bytes.fromhex(d["hex"]) for d in json.loads(RECORDED.read_text())["datagrams"]]
        exchanges = list(zip(both[::2], both[1::2], strict=True))
    monitor = rig.serve("--dynolog-dir", rig.folder, bpf=True)
    host = Host(rig)
    host.says("dynolog uses the monitor at")
    poller = start_poller(rig, {"RANK": "5"})
    followed = resend_until(lambda: host.exchange(poller, *exchanges[0]), rig.ps)
    assert [(t["pid"], t["rank"]) for t in followed] == [(poller.pid, 5)]
    resend_until(
        lambda: [host.exchange(poller, *exchange) for exchange in exchanges],
        lambda: f"delivered: /tmp/example/traces/a/wire-dur_{poller.pid}.json" in monitor.log(),
    )
    # The file is not under --dynolog-dir.
    until(lambda: f"pid {poller.pid} gets no rankscope trace" in monitor.log(), 60)
    host.end()


def test_the_monitor_that_it_starts_is_apart_comes_back_and_ends_with_the_host(rig):
    with rig.path().open("w") as file:
        host = Host(rig, start=True, pass_fds=[file.fileno()])
        host.says("started a monitor for dynolog")
        first = host.relay()
        held = set()
        for link in Path(f"/proc/{first}/fd").iterdir():
            held.add(os.path.realpath(link) if link.exists() else None)
        assert file.name not in held
    assert b"LD_PRELOAD" not in Path(f"/proc/{first}/environ").read_bytes()

    os.kill(first, signal.SIGSTOP)
    host.says("is stopped; dynolog goes on")
    with client(rig) as own:
        for _ in range(int(Path("/proc/sys/net/core/wmem_default").read_text()) // 1000 + 2):
            own.sendto(datagram(bytes(1000), b"other"), str(rig.folder / "dynolog"))
            host.answer()
            assert own.recv(99) == datagram()
    os.kill(first, signal.SIGKILL)
    host.says("was killed by signal 9; the next try is in")
    host.says("started a monitor for dynolog", 2)
    assert host.relay() != first and not Path(f"/proc/{first}").exists()
    poller = start_poller(rig)
    resend_until(
        lambda: host.exchange(poller), lambda: "fell behind dynolog, and missed" in host.log()
    )

    relay, child = host.relay(), host.answer(b"", "S")
    host.process.kill()
    until(lambda: has_ended(relay), 60)
    assert not has_ended(child) and not Path(rig.socket).exists()
    host.process.stdin.close()


@pytest.mark.unsanitized
def test_a_missing_stopped_or_killed_monitor_is_logged_in_one_line(rig):
    host = Host(rig)
    host.says("dynolog waits for a monitor: no monitor at")
    poller = start_poller(rig)
    host.exchange(poller, reply=config(rig.folder / "k.json"))
    host.says(f"no trace of pid {poller.pid} beside Kineto's: there is no monitor")

    monitor = rig.serve()
    host.says("dynolog uses the monitor at")
    monitor.send_signal(signal.SIGSTOP)
    resend_until(lambda: host.exchange(poller), lambda: "does not answer" in host.log())
    monitor.kill()
    host.says("dynolog has lost the monitor at")
    host.exchange(poller)
    assert not list(rig.folder.glob("*.pb*"))
    host.end()


def test_only_its_own_user_and_dynologs_speak_for_a_process(rig):
    need_root()
    monitor = rig.serve()
    host = Host(rig, **as_user(BOB))
    host.says("dynolog uses the monitor at")
    own, other = (start_poller(rig, **as_user(uid)) for uid in (BOB, ALICE))

    def ask(poller):
        host.exchange(poller, reply=config(rig.folder / "k.json"))

    resend_until(lambda: ask(own), lambda: f"k_{own.pid}.json" in monitor.log())
    for count in (1, 2):
        refusal = f"no trace of pid {other.pid} beside Kineto's: user {BOB} may not speak for"
        resend_until(lambda: ask(other), lambda: host.log().count(refusal) >= count)  # noqa: B023
    assert host.log().count(f"pid {other.pid} polls dynolog") <= 1
    assert f"k_{other.pid}.json" not in monitor.log()
    host.end()

    monitor.terminate()
    monitor.wait()
    monitor = rig.serve("--dynolog-user", BOB)
    host = Host(rig, **as_user(BOB))
    resend_until(lambda: ask(other), lambda: f"k_{other.pid}.json" in monitor.log())
    host.end()


def test_only_the_socket_named_dynolog_starts_anything(rig):
    need_root()
    program = rig.prefix / "tests/programs/fabric_host"
    apart = [need_program("unshare"), "-n", program]
    for argv in ([program, rig.folder / "dynolog2"], [*apart, "@dynolog2"]):
        host = Host(rig, argv, start=True)
        assert os.listdir(f"/proc/{host.process.pid}/task") == [str(host.process.pid)]
        assert not children(host.process.pid)
        host.end()
        assert not host.log()
    host = Host(rig, [*apart, "@dynolog"])
    host.says("dynolog waits for a monitor")
    host.end()


@pytest.mark.unsanitized
def test_the_drop_in_names_the_installed_library(rig):
    text = (rig.prefix / "share/rankscope/dynolog.service.d/rankscope.conf").read_text()
    assert 'Environment="LD_PRELOAD=/opt/lib/librankscope-dynolog.so"' in text.splitlines()


JOB = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
while True:
    model(torch.ones(8, 64)).sum().backward()
    optimizer.step()
    time.sleep(0.02)
"""


def kineto_window(path):
    trace = json.loads(path.read_text())
    spans = [e for e in trace["traceEvents"] if e.get("cat") == "cpu_op"]
    times = [trace["baseTimeNanoseconds"] + int(1000 * e["ts"]) for e in spans]
    return min(times), max(times)


@pytest.mark.unsanitized
def test_the_real_dynolog_gives_each_rank_a_trace_of_kinetos_window(rig, bpf):
    folder, python = dynolog_programs(), need_torch()
    begin = 'ip link set lo up && echo true && exec "$0" --enable_ipc_monitor'
    argv = [need_program("unshare"), "-n", "sh", "-c", begin, folder / "dynolog"]
    host = Host(rig, argv, start=True, settings={"bpf": "required"})
    host.says("started a monitor for dynolog")
    inside = [need_program("nsenter"), f"--net=/proc/{host.process.pid}/ns/net"]
    (rig.folder / "job.py").write_text(JOB)
    launch = [
        python,
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    env = {"KINETO_USE_DAEMON": "1", "GLOO_SOCKET_IFNAME": "lo"}
    job = rig.start([*inside, *launch, "job.py"], env=env)
    try:
        until(lambda: sorted(t["rank"] for t in rig.ps()) == [0, 1], 180)
        ranks = rig.ps()
        until(lambda: all(host.log().count(f"pids = {t['pid']}\n") > 2 for t in ranks), 180)
        ask = ["gputrace", "--duration-ms", "2000", "--log-file", rig.folder / "k.json"]
        rig.call([*inside, folder / "dyno", *ask])
        for trainer in ranks:
            theirs = rig.folder / f"k_{trainer['pid']}.json"
            ours = theirs.with_suffix(".rankscope.pb")
            until(lambda: theirs.exists() and ours.exists(), 120)  # noqa: B023
            first_ns, last_ns = kineto_window(theirs)
            spans = select_records(rig.records(ours), "OffCpu", tid=trainer["pid"])
            assert any(first_ns < r["endNs"] < last_ns for r in spans)
        assert not (rig.folder / f"k_{job.pid}.rankscope.pb").exists()
    finally:
        job.terminate()
        job.wait(120)
    relay = host.relay()
    host.process.terminate()
    until(lambda: has_ended(relay), 60)
