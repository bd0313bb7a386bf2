"""`serve --dynolog`, with scripted clients, the recorded ones, and real Kineto."""

import contextlib
import json
import os
import re
import signal
import socket
import struct
import time
from pathlib import Path

import pytest

from support import dyno
from support.needs import dynolog_wire, need_root, need_torch
from support.rig import ALICE, BOB, MS, PYTHON, as_user, script, select_records, steps, until

# It evaluates each line that it hears, and says the value.
PUPPET = (
    Path(dyno.__file__).read_text()
    + """
import subprocess
kineto = Kineto()
children = []
def spawn(**env):
    argv = [sys.executable, "-c", os.environ["PUPPET"]]
    children.append(subprocess.Popen(argv, 0, env={**os.environ, **env}, stdin=-1, stdout=-1))
    return children[-1].pid
def tell(index, line):
    children[index].stdin.write(line.encode() + b"\\n")
    return json.loads(children[index].stdout.readline())
while line := hear():
    say(eval(line))
"""
)
SOON = ["ACTIVITIES_WARMUP_PERIOD_SECS=0", "ACTIVITIES_DURATION_MSECS=300"]
OPERATORS = 61100
# Brings up the loopback interface, and runs its arguments.
UP = (
    f"{PYTHON} -c 'import fcntl, socket, struct; "
    'fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))\' && exec "$@"'
)


class Server:
    def __init__(self, rig):
        self.rig = rig
        self.file = rig.folder / "t.json"
        rig.env["KINETO_IPC_SOCKET_DIR"] = str(rig.folder)
        rig.env["PUPPET"] = script(PUPPET)[2]

    def serve(self, *arguments, **options):
        self.monitor = self.rig.serve("--dynolog=0", *arguments, **options)
        self.port = int(re.search(r"answered on port (\d+)", self.monitor.log())[1])

    def puppet(self, argv=None, **options):
        process = self.rig.start(argv or script(PUPPET), **options)

        def ask(line):
            process.stdin.write(line.encode() + b"\n")
            return process.hear()

        process.ask = ask
        return process

    def rank(self, rank, job=0, **options):
        process = self.puppet(env={"RANK": str(rank), "WORLD_SIZE": "8"}, **options)
        assert process.ask(f"kineto.poll({job})") == {}
        return process

    def gputrace(self, *lines, file=None, **members):
        return dyno.gputrace(self.port, file or self.file, *lines, **members)

    def refusal(self, *lines, **members):
        reply = self.gputrace(*lines, **members)
        assert reply["processesMatched"] == []
        return reply["reason"]

    def status(self):
        return dyno.call(self.port, "getStatus")

    def outcomes(self, member="state"):
        return {o["pid"]: o.get(member) for o in self.status().get("outcomes", [])}


@pytest.fixture
def server(rig):
    return Server(rig)


def wire(name):
    path = dynolog_wire() / name
    if not path.exists():
        pytest.skip("needs dynolog's recorded traffic; see docs/development.md")
    return json.loads(path.read_text())


def test_recorded_traffic_gets_dynologs_answers(server):
    calls = wire("rpc-dyno-dynolog.json")["connections"]
    datagrams = wire("ipcfabric-kineto-dynolog.json")["datagrams"]
    server.serve()
    puppets = {}

    def replay_call(index):
        # The folder's name is as long as the recorded one, so that the frame stays whole.
        folder = f"{server.rig.folder}".ljust(21, "/").encode()
        request = bytes.fromhex(calls[index]["request_hex"])
        ours = dyno.exchange(server.port, request.replace(b"/tmp/example/traces/a", folder))
        theirs = json.loads(calls[index]["response_text"])
        for key, value in theirs.items():
            if isinstance(value, list) and value:
                assert ours[key] == sorted(puppets[name].pid for name in pollers)
            else:
                assert ours[key] == value or key == "version"

    for index in range(5):
        replay_call(index)
    pollers = {d["client_sun_path"] for d in datagrams if d["type"] == "req"}
    before = {6: 5, 14: 6}
    for index in range(0, len(datagrams), 2):
        sent, answer = datagrams[index : index + 2]
        if index in before:
            for puppet in puppets.values():
                if puppet.pid in server.outcomes():
                    deliver(server, puppet, "wire-dur.json")
            replay_call(before[index])
        if sent["client_sun_path"] not in puppets:
            puppets[sent["client_sun_path"]] = server.puppet()
        puppet = puppets[sent["client_sun_path"]]
        ours = puppet.ask(f"kineto.exchange(bytes.fromhex('{sent['hex']}')).hex()")
        if not answer["decoded"].get("config"):
            assert ours == answer["hex"]
            continue
        ours, theirs = (dyno.parse(bytes.fromhex(text)) for text in (ours, answer["hex"]))
        name = Path(ours.pop("ACTIVITIES_LOG_FILE")).name
        assert name == Path(theirs.pop("ACTIVITIES_LOG_FILE")).name
        assert ours.pop("REQUEST_TRACE_ID") != theirs.pop("REQUEST_TRACE_ID")
        assert {**ours, "PROFILE_START_TIME": "0"} == {**theirs, "PROFILE_START_TIME": "0"}


def deliver(server, puppet, name="t.json"):
    """Writes the file as Kineto would, until the monitor has seen a new one."""

    until(lambda: server.outcomes()[puppet.pid] == "delivered")

    def has_arrived():
        (server.rig.folder / name.replace(".json", f"_{puppet.pid}.json")).write_text("{}")
        return server.outcomes()[puppet.pid] == "arrived"

    return until(has_arrived, 30)


def test_ranks_share_a_window_and_each_has_its_outcome(server):
    server.serve()
    ranks = [server.rank(rank, job=1 << 40) for rank in (3, 2, 1, 0)][::-1]
    pids = [rank.pid for rank in ranks]
    reply = server.gputrace("ACTIVITIES_WARMUP_PERIOD_SECS=600", job_id=1 << 40, process_limit=3)
    assert reply["processesMatched"] == reply["activityProfilersTriggered"] == pids[:3]
    assert [o["state"] for o in reply["outcomes"]] == ["waiting"] * 3 + ["over-limit"]
    assert reply["reason"] == "1 left out by --process-limit 3"
    assert "no probes" in reply["outcomes"][0]["traceNote"]

    assert ranks[3].ask(f"kineto.poll(1 << 40, pids=[{pids[0]}])") == {}
    assert ranks[0].ask("kineto.poll(1 << 40, mask=1)") == {}
    configs = [rank.ask("kineto.poll(1 << 40)") for rank in ranks[:2]]
    until(lambda: list(server.outcomes().values()) == ["delivered", "delivered", "waiting"])
    starts, notes = server.outcomes("startMs"), server.outcomes("note")
    for pid, config in zip(pids, configs):
        assert config["ACTIVITIES_LOG_FILE"] == str(server.file)
        assert int(config["PROFILE_START_TIME"]) == starts[pid]
        assert starts[pid] == reply["outcomes"][0]["startMs"] or "polled late" in notes[pid]
    assert ranks[0].ask("kineto.poll(1 << 40)") == {}
    assert "1 busy" in server.refusal(job_id=1 << 40, pids=[pids[0]])

    for rank in ranks[1:3]:
        rank.kill()
    deliver(server, ranks[0])
    until(lambda: server.outcomes() == dict(zip(pids, ["arrived", "died", "died"])), 30)
    assert f"rank 0 (pid {pids[0]}): arrived: " in server.monitor.log()


def test_a_trainer_is_marked_as_profiled_from_the_warm_up_until_the_file_or_its_end(server):
    def markers():
        found = select_records(server.rig.trace("--last", "1m"), "Marker", domain="profiler")
        return sorted((r["rank"], r["name"], "unfinished" in r) for r in found)

    server.serve()
    ranks = [server.puppet(env={"RANK": str(rank)}) for rank in range(3)]
    for rank in ranks:
        assert rank.ask("rankscope.register()")
        assert rank.ask("kineto.poll(0)") == {}
    server.gputrace(*SOON, pids=[rank.pid for rank in ranks[:2]])
    in_an_hour = f"PROFILE_START_TIME={time.time_ns() // MS + 3_600_000}"
    server.gputrace(in_an_hour, pids=[ranks[2].pid])
    assert markers() == []
    for rank in ranks:
        assert rank.ask("kineto.poll(0)")
    until(lambda: set(server.outcomes().values()) == {"delivered"})
    assert until(lambda: len(found := markers()) >= 2 and found) == [
        (0, "Kineto", True),
        (1, "Kineto", True),
    ]
    deliver(server, ranks[0])
    ranks[1].kill()
    until(lambda: server.outcomes()[ranks[1].pid] == "died")
    assert markers() == [(0, "Kineto", False), (1, "Kineto", False)]


def test_it_says_why_nothing_is_triggered(server):
    server.serve()
    assert "KINETO_USE_DAEMON=1" in server.refusal()
    first, _, other = server.rank(0, job=7), server.rank(1, job=7), server.rank(0, job=9)
    assert server.refusal().endswith("give --job-id one of: 7, 9")
    assert server.refusal(job_id=7, pids=[other.pid]).endswith("give --job-id 9")
    assert "none of those pids" in server.refusal(job_id=7, pids=[server.monitor.pid])
    assert server.refusal(job_id=7, process_limit=0) == "2 left out by --process-limit 0"
    assert "No such file" in server.refusal(job_id=7, file=server.rig.folder / "none/t.json")
    for line, why in [
        (f"PROFILE_START_TIME={time.time_ns() // MS + 3000}", "would drop this start time"),
        ("ACTIVITIES_DURATION_MSECS=-1", "ACTIVITIES_DURATION_MSECS must be a whole number"),
        ("PROFILE_WITH_STACK=maybe", "true or false"),
        ("ACTIVITIES_ITERATIONS=", "no value"),
        ("ACTIVITIES_ENABLED=no", "ACTIVITIES_ENABLED"),
        ("A=b=c", "exactly one ="),
        ("A=b\0", "control character"),
        ("A=" + "b" * 9000, "8 KiB"),
    ]:
        assert why in server.refusal(line, job_id=7)
    for members in ({"pids": 3}, {"pids": ["1"]}, {"job_id": 1 << 64}, {"process_limit": -1}):
        assert next(iter(members)) in server.refusal(**members)
    reply = server.gputrace(job_id=7, file=server.rig.folder / "plain")
    assert reply["processesMatched"] == [first.pid]
    assert "the same file" in reply["reason"]

    reply = server.gputrace("ACTIVITY_TYPES=kernel,newer", "ACTIVITIES_LOG_FILE=k.json", job_id=9)
    assert reply["processesMatched"] == [other.pid]
    assert 'ACTIVITY_TYPES has "newer"' in reply["reason"]
    # A Kineto that stops at that line must already have the name that was checked.
    lines = list(other.ask("kineto.poll(9)").items())
    assert lines[:2] == [("ACTIVITIES_LOG_FILE", "k.json"), ("ACTIVITY_TYPES", "kernel,newer")]


def test_a_rank_that_polls_too_late_gets_no_config(server):
    server.serve()
    rank = server.rank(0)

    def ask():
        rank.ask("[kineto.poll(), kineto.poll()]")
        start = time.time_ns() // MS + 1400
        return server.gputrace(SOON[0], f"PROFILE_START_TIME={start}")["processesMatched"] and start

    start = until(ask, 60)
    until(lambda: time.time_ns() // MS > start - 1000)
    assert rank.ask("kineto.poll()") == {}
    until(lambda: server.outcomes() == {rank.pid: "too-late"})
    assert server.outcomes("file") == {rank.pid: None}


def test_bad_and_silent_clients_hold_up_nobody(server):
    server.serve()
    for data, why in [
        (struct.pack("=i", -1), "64 KiB"),
        (struct.pack("=i", 65537), "64 KiB"),
        (b"\x16\x03\x01\x02", "no TLS"),
        (dyno.frame(b'{"fn": "a"b"}'), "not a JSON object"),
        (dyno.frame(b"[" * 5000), "not a JSON object"),
        (dyno.frame(b'{"fn": "\xff"}'), "no call named"),
    ]:
        assert why in dyno.exchange(server.port, data)["reason"]
    assert "is refused: there is no TLS" in server.monitor.log()
    with socket.create_connection(("127.0.0.1", server.port)) as hasty:
        hasty.sendall(dyno.frame(b'{"fn": "getStatus"}'))
    puppet = server.puppet()
    for count, size in [(0, 0), (-1, 4), (9, 4), (99, 396)]:
        poll = dyno.datagram(b"req", struct.pack("=iiq", 3, count, 5) + bytes(size))
        puppet.ask(f"[kineto.socket.sendto({poll!r}[:n], kineto.daemon) for n in (0, 41, 999)]")
    assert puppet.ask("kineto.poll()") == {}
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as silent:
        silent.sendall(b"\x10\0")
        jobs = until(lambda: server.status().get("jobs"))
        assert jobs == [{"jobId": 0, "ranks": 1, "otherProcesses": 0}]
    server.monitor.send_signal(signal.SIGSTOP)
    with contextlib.ExitStack() as crowd:
        for _ in range(40):
            crowd.enter_context(socket.create_connection(("127.0.0.1", server.port)))
        server.monitor.send_signal(signal.SIGCONT)
        until(lambda: "too many connections" in server.monitor.log())
        assert puppet.ask("kineto.poll()") == {}


def test_a_parent_does_not_use_up_the_limit_of_children_without_ranks(server):
    server.serve()
    parent = server.puppet()
    parent.ask("kineto.poll()")
    pids = [parent.ask("spawn()") for _ in range(3)]
    parent.ask("tell(2, \"open('/proc/self/comm', 'wb', 0).write(b'pt_data_worker')\")")
    parent.ask("[tell(index, 'kineto.poll()') for index in range(3)]")
    reply = server.gputrace(process_limit=2)
    assert reply["processesMatched"] == [parent.pid, *sorted(pids[:2])]
    assert "reason" not in reply


def test_it_has_dynologs_port_and_name_on_loopback_only(server):
    need_root()
    rig = server.rig
    del rig.env["KINETO_IPC_SOCKET_DIR"]
    monitor = rig.serve("--dynolog", wrapper=["unshare", "-n", "sh", "-c", UP, "sh"])
    inside = ["nsenter", "-n", "-t", monitor.pid]
    client = server.puppet([*inside, *script(PUPPET)])
    assert client.ask("kineto.poll()") == {}
    listening = {
        line.split()[1]
        for table in Path(f"/proc/{monitor.pid}/net").glob("tcp*")
        for line in table.read_text().splitlines()
        if line.split()[3] == "0A"
    }
    has_six = any(table.read_text() for table in Path(f"/proc/{monitor.pid}/net").glob("if_inet6"))
    assert listening == {"0100007F:06F2", *["0" * 24 + "01000000:06F2"] * has_six}
    for host in ["127.0.0.1", *["::1"] * has_six]:
        assert client.ask(f"call(1778, 'getVersion', '{host}')")["version"].startswith("rankscope")
    for flag, taken in [("--dynolog", "port 1778"), ("--dynolog=0", "socket @dynolog")]:
        second = [*inside, rig.command, "serve", "--bpf=off", "--socket=2.sock", flag]
        assert re.search(f"{taken} .*taken, probably by dynolog", rig.call(second, status=2).stderr)


def test_nobody_aims_anothers_trainer_at_a_file(server):
    need_root()
    folder = server.rig.folder
    (allowed := folder / "traces").mkdir()
    allowed.chmod(0o1777)
    for name, owner in [("bobs", BOB), ("alices", ALICE), ("roots", 0)]:
        (allowed / name).mkdir(0o755)
        os.chown(allowed / name, owner, owner)
    (allowed / "link").symlink_to("alices")
    server.serve("--group", OPERATORS, "--dynolog-dir", allowed)
    alice = server.rank(0, umask=0o077, **as_user(ALICE))
    bob, operator = (server.puppet(**as_user(BOB, *groups)) for groups in ([], [OPERATORS]))

    def ask(who, file, *lines):
        return who.ask(f"gputrace({server.port}, {str(file)!r}, *{lines!r})")

    assert "no process of yours" in ask(bob, allowed / "t.json")["reason"]
    assert "jobs" not in bob.ask(f"call({server.port}, 'getStatus')")
    assert "cannot write" in ask(alice, allowed / "roots/t.json")["reason"]
    (allowed / f"old_{alice.pid}.json").write_text("precious")
    (allowed / f"draft_{alice.pid}.json.tmp").symlink_to(folder / "precious")
    for file, line, why in [
        (folder / "t.json", "", "outside"),
        (allowed / "../t.json", "", '".."'),
        (allowed / "t.json", f" ACTIVITIES_LOG_FILE\t= {folder}/t.json # again", "outside"),
        (f"{folder}/t.json#/../traces/t.json", "", "outside"),
        (allowed / "t.json", f"EVENTS_LOG_FILE={folder}/e", "may set EVENTS_LOG_FILE"),
        (allowed / "t.json", "PROFILE_MEMORY=true", "outside"),
        ("traces/t.json", "", "begin with /"),
        (allowed / ".bashrc", "", "end in"),
        (allowed / "a.json/t.json", "", "end in"),
        (allowed / "t.pt.trace.json", "", "may not end in"),
        (allowed / "link/t.json", "", "is a link"),
        (allowed / "bobs/t.json", "", "another user could"),
        (allowed / "old.json", "", "exists"),
        (allowed / "draft.json", "", ".tmp exists"),
    ]:
        for reply in (ask(operator, file, line), server.gputrace(line, file=file)):
            assert reply["processesMatched"] == []
            assert why in reply["reason"]
        assert alice.ask("kineto.poll()") == {}

    assert ask(operator, allowed / "t.json")["processesMatched"] == [alice.pid]
    held = allowed / f"t_{alice.pid}.json.tmp"
    assert (held.stat().st_uid, held.stat().st_mode & 0o777) == (ALICE, 0o600)
    # Another's file is no sign that Kineto is done with the name. The last look follows the death.
    alice.ask("kineto.poll()")
    until(lambda: server.outcomes()[alice.pid] == "delivered")
    forgery = allowed / f"t_{alice.pid}.json"
    bob.ask(f"open('{forgery}', 'wb', 0).write(b'1')")
    alice.kill()
    until(lambda: forgery.touch() or server.outcomes()[alice.pid] != "delivered")
    assert server.outcomes()[alice.pid] == "died"
    until(lambda: not held.exists())
    alice = server.rank(0, **as_user(ALICE))
    assert (
        ask(alice, "anywhere.json")["outcomes"][0]["file"] == f"{folder}/anywhere_{alice.pid}.json"
    )


def test_only_a_caller_from_another_host_reaches_all_trainers(server):
    need_root()
    rig = server.rig
    apart = ["unshare", "-n", "sh", "-c", UP, "sh"]
    server.serve("--dynolog-address", "0.0.0.0", "--dynolog-dir", rig.folder, wrapper=apart)
    alice = server.rank(0, **as_user(ALICE))
    far = server.puppet([*apart, *script(PUPPET)])
    assert far.ask("True")
    here, there = (["nsenter", "-n", "-t", process.pid] for process in (server.monitor, far))
    pair = rig.call(
        [*here, *f"ip link add name near type veth peer name far netns {far.pid}".split()], None
    )
    if pair.returncode:
        pytest.skip("needs iproute2 and veth devices")
    for where, name, host in [(here, "near", 1), (there, "far", 2)]:
        up = f"ip address add 192.0.2.{host}/24 dev {name} && ip link set {name} up"
        rig.call([*where, "sh", "-c", up])
    request = {"config": f"ACTIVITIES_LOG_FILE={server.file}", "pids": [0]}

    # A socket that is bound to a device is hidden from the question of whose it is.
    rig.call([*here, *["ip", "address", "add", "198.51.100.1/32", "dev", "lo"]])
    data = dyno.frame(json.dumps({"fn": "setKinetOnDemandRequest", **request}).encode())
    for device, source, target in [
        ("lo", "198.51.100.1", "127.0.0.1"),
        ("near", "192.0.2.1", "192.0.2.1"),
    ]:
        hidden = f"""
            import socket
            os.setuid({BOB})
            with socket.socket() as connection:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"{device}")
                connection.bind(("{source}", 0))
                connection.connect(("{target}", {server.port}))
                connection.sendall({data!r})
                say(json.loads(connection.makefile("rb").read()[4:]))
        """
        reply = rig.trainer(hidden, wrapper=here).hear()
        assert reply["processesMatched"] == []
        assert re.search("whose connection|no process of yours", reply["reason"])

    def ask(**changes):
        members = request | changes
        return far.ask(f"call({server.port}, 'setKinetOnDemandRequest', '192.0.2.1', **{members})")

    assert "outside" in ask(config="ACTIVITIES_LOG_FILE=/t.json")["reason"]
    assert ask()["processesMatched"] == [alice.pid]


def test_a_snapshot_of_anothers_trainer_goes_only_to_the_name_that_was_checked(server):
    need_root()
    server.serve()
    alice = server.rank(0, **as_user(ALICE))
    snapshot = Path(f"/tmp/memory_snapshot_{alice.pid}.pickle")
    reply = server.gputrace("PROFILE_MEMORY=true", file="/home/alice/t.json")
    assert reply["outcomes"][0]["file"] == str(snapshot)
    poll = dyno.datagram(b"req", struct.pack("=iiqi", 3, 1, 0, alice.pid))
    text = alice.ask(f"kineto.exchange({poll!r})[40:].decode()")
    assert re.findall("ACTIVITIES_LOG_FILE=(.*)", text)[-1] == str(snapshot)
    alice.kill()
    until(lambda: not snapshot.exists() and not Path(f"{snapshot}.tmp").exists())


def test_launchers_are_no_ranks_and_an_agent_takes_over(server):
    need_root()
    rig = server.rig
    server.serve(bpf=True)
    launcher = server.puppet(env={"SLURM_JOB_ID": "5", "SLURM_PROCID": "0", "SLURM_NTASKS": "1"})
    launcher.ask("kineto.poll(5)")
    until(rig.ps)
    pids = [launcher.ask(f"spawn(RANK='{rank}', WORLD_SIZE='2')") for rank in (0, 1)]
    for rank in (0, 1):
        launcher.ask(f"tell({rank}, 'kineto.poll(5)')")
    expected = [("5", rank, pid) for rank, pid in enumerate(pids)]
    until(lambda: sorted((t["job"], t["rank"], t["pid"]) for t in rig.ps()) == expected)

    launcher.ask("tell(1, '[rankscope.register(), rankscope.step(), rankscope.step()]')")
    until(lambda: steps(rig.trace("--last", "60s"), rank=1) == [0, 1])
    assert sorted((t["job"], t["rank"], t["pid"]) for t in rig.ps()) == expected
    assert server.gputrace(job_id=5, process_limit=2)["processesMatched"] == pids


def test_a_container_is_promised_the_file_that_it_will_write(server):
    need_root()
    server.serve()
    inner = server.puppet(["unshare", "-pf", "--kill-child", *script(PUPPET)])
    inner.ask("kineto.poll()")
    reply = server.gputrace(pids=[inner.pid])
    assert reply["processesMatched"] == [1]
    assert reply["outcomes"][0]["file"] == str(server.rig.folder / "t_1.json")
    assert (
        f"PPid:\t{inner.pid}\n" in Path(f"/proc/{reply['outcomes'][0]['pid']}/status").read_text()
    )
    assert inner.ask("kineto.poll()")["ACTIVITIES_LOG_FILE"] == str(server.file)


@pytest.mark.unsanitized
@pytest.mark.timeout(600)
def test_real_kineto_delivers_its_traces_and_gets_ours_beside_them(server):
    rig = server.rig
    torchrun = need_torch().with_name("torchrun")
    server.serve(bpf=True)
    silent = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    (rig.folder / "kineto.conf").write_text("ON_DEMAND_CONFIG_UPDATE_INTERVAL_SECS=1\n")
    (rig.folder / "job.py").write_text(
        "import os, time, torch\n"
        "open('ready' + os.environ['RANK'], 'w').close()\n"
        "while True: torch.ones(8).sum(); time.sleep(0.01)"
    )
    env = {"KINETO_USE_DAEMON": "1", "KINETO_CONFIG": "kineto.conf", "OMP_NUM_THREADS": "1"}
    launcher = rig.start([torchrun, "--nproc-per-node=2", "--master-addr=127.0.0.1", "job.py"], env)
    try:
        jobs = [{"jobId": 0, "ranks": 2, "otherProcesses": 1}]
        until(lambda: server.status().get("jobs") == jobs, 200)
        until(lambda: sorted(t["rank"] for t in rig.ps()) == [0, 1], 60)
        # Kineto polls while PyTorch still loads, and may then wake too late for the start.
        until(lambda: len(list(rig.folder.glob("ready?"))) == 2, 200)
        outcomes = traced_by_kineto(server)
    finally:
        launcher.terminate()
        launcher.wait(60)
    with silent:
        assert silent.recv(1) == b""
    for rank, outcome in enumerate(outcomes):
        start = outcome["startMs"] * MS
        theirs = json.loads(Path(outcome["file"]).read_text())
        (window,) = [e for e in theirs["traceEvents"] if e.get("cat") == "Trace"]
        assert theirs["baseTimeNanoseconds"] + window["ts"] * 1000 > start - 10 * MS
        assert outcome["trace"] == outcome["file"].replace(".json", ".rankscope.pb")
        spans = select_records(rig.records(outcome["trace"]), "OffCpu")
        assert {(r["rank"], r["pid"]) for r in spans} == {(rank, outcome["pid"])}
        assert all(r["endNs"] > start - 10 * MS for r in spans)


def traced_by_kineto(server):
    """Both ranks' outcomes. They must get their files for one window."""

    def finished():
        outcomes = server.status().get("outcomes", [])[-2:]
        unfinished = {"waiting", "delivered", "planned", "recording"}
        return all(not {o["state"], o["traceState"]} & unfinished for o in outcomes) and outcomes

    reply = server.gputrace(*SOON, file=server.rig.path(".json"), process_limit=2)
    assert reply["processesMatched"], reply
    outcomes = until(finished, 120)
    ends = [(o["rank"], o["state"], o["traceState"], o["startMs"]) for o in outcomes]
    start = reply["outcomes"][0].get("startMs")
    assert ends == [(rank, "arrived", "done", start) for rank in (0, 1)]
    return outcomes
