"""Root in a container is not the host's root, and each container is a tenant of its own."""

import json
import os
import re
import time
from pathlib import Path

import pytest

from support import dyno
from support.needs import need_root
from support.rig import ALICE, BOB, REUSE_PID, as_user, descriptors, script, select_records, until
from support.wire import GREETING, request

pytestmark = pytest.mark.slow

OPERATORS = 61100
PID_NAMESPACE = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
USER_NAMESPACE = ["unshare", "--user", "--map-root-user"]
# It evaluates each line that it hears, and says the value.
SHELL = (
    Path(dyno.__file__).read_text()
    + """
import subprocess
def run(*argv):
    done = subprocess.run(argv, capture_output=True, text=True)
    return done.stdout if not done.returncode else done.stderr
def train(job, *wrapper):
    source = "import rankscope, sys; print(rankscope.register(timeout=60), flush=True); "
    child = subprocess.Popen([*wrapper, sys.executable, "-c", source + "sys.stdin.read()"],
                             env={**os.environ, "RANKSCOPE_JOB": job}, stdin=-1, stdout=-1)
    children.append(child)
    return child.stdout.readline() == b"True\\n"
children = []
while line := hear():
    say(eval(line))
"""
)


@pytest.fixture(autouse=True)
def as_root():
    need_root()


class Box:
    def __init__(self, rig, wrapper=PID_NAMESPACE, **options):
        self.rig = rig
        self.process = rig.trainer(SHELL, wrapper=wrapper, **options)

    def ask(self, line):
        self.process.stdin.write(line.encode() + b"\n")
        return self.process.hear(90)

    def train(self, job, *wrapper):
        return self.ask(f"train(*{[job, *wrapper]})")

    def cli(self, *arguments):
        return self.ask(f"run(*{[self.rig.command, *map(str, arguments)]})")

    def jobs(self):
        return sorted(trainer["job"] for trainer in json.loads(self.cli("ps", "--json")))

    def trace(self):
        path = self.rig.path()
        self.cli("trace", "--last", "60s", "-o", path)
        return path

    def end(self):
        self.process.stdin.close()
        self.process.wait()


def jobs(rig, **options):
    return sorted(trainer["job"] for trainer in rig.ps(**options))


def become(uid):
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]


@pytest.mark.parametrize(
    ("wrapper", "user"),
    [
        (PID_NAMESPACE, {}),
        (USER_NAMESPACE, {}),
        ([*PID_NAMESPACE, *become(ALICE)], {}),
        ([*USER_NAMESPACE, *PID_NAMESPACE], as_user(ALICE)),
    ],
    ids=["root", "root with the host's pids", "a user", "rootless"],
)
def test_two_containers_of_one_uid_see_only_their_own_jobs(rig, wrapper, user):
    rig.serve()
    host, first, second = (Box(rig, each, **user) for each in ([], wrapper, wrapper))
    assert [host.train("host"), first.train("first"), second.train("second")] == [True] * 3
    assert [first.jobs(), second.jobs()] == [["first"], ["second"]]
    assert {record["job"] for record in rig.records(first.trace())} == {"first"}
    refusal = first.cli("trace", "--last", "9s", "--job", "second", "-o", rig.path())
    assert "no trainer that you may see" in refusal
    assert host.jobs() == ["first", "host", "second"]
    assert jobs(rig, **as_user(BOB)) == []


def test_a_containers_root_sees_its_users_and_what_is_nested_in_it(rig):
    rig.serve()
    box = Box(rig)
    assert box.train("user", *become(ALICE))
    assert box.train("nested", *PID_NAMESPACE)
    assert box.jobs() == ["nested", "user"]
    assert json.loads(box.ask(f"run(*{[*become(BOB), rig.command, 'ps', '--json']})")) == []


def test_the_operators_group_counts_only_on_the_host(rig):
    rig.serve("--group", OPERATORS)
    assert Box(rig, [], **as_user(BOB)).train("bob")
    member = ["setpriv", f"--reuid={ALICE}", f"--regid={OPERATORS}", f"--groups={OPERATORS}"]
    assert Box(rig, member).jobs() == ["bob"]
    assert Box(rig, [*PID_NAMESPACE, *member]).jobs() == []


def test_a_new_container_does_not_inherit_the_jobs_of_one_that_ended(rig):
    """The kernel hands out the lowest free inode number, which would be the same again."""
    rig.serve()
    for job in ("first", "second", "third"):
        box = Box(rig)
        assert box.train(job)
        assert box.jobs() == [job]
        box.end()
        until(lambda: {trainer["state"] for trainer in rig.ps()} == {"exited"})


def test_a_container_is_let_go_with_its_last_trainer(rig):
    monitor = rig.serve("--keep-exited", "1ms")
    before = descriptors(monitor)
    box = Box(rig)
    assert box.train("job")
    box.end()
    until(lambda: rig.ps() == [])
    until(lambda: descriptors(monitor) == before)


def test_a_root_container_has_one_share_of_the_places_whatever_uids_it_uses(rig):
    rig.serve("--max-trainers", "4")
    greedy, other = Box(rig), Box(rig)
    answers = [greedy.train("a"), greedy.train("b"), greedy.train("c")]
    assert [*answers, greedy.train("d", *become(ALICE))] == [True, True, False, False]
    assert other.train("e")


def test_a_user_gets_no_larger_share_by_making_containers(rig):
    rig.serve("--max-trainers", "4")
    alice = Box(rig, [], **as_user(ALICE))
    answers = [alice.train(job, *USER_NAMESPACE, *PID_NAMESPACE) for job in "abc"]
    assert answers == [True, True, False]


def start_impostor(rig, pb, outlives_its_process, **claim):
    """In a container, it connects, and sends a registration when it is told to."""
    message = request(pb, register_trainer=claim)
    source = f"""
        import socket
        connected, ended = os.pipe()
        if os.fork():
            os.close(ended)
            os.wait()
            os.read(connected, 1)
            sys.exit()
        link = socket.socket(socket.AF_UNIX)
        link.connect(os.environ["RANKSCOPE_SOCKET"])
        link.sendall({GREETING!r})
        link.recv(8)
        pid = int(os.readlink("/proc/self"))
        if {outlives_its_process} and os.fork(): os._exit(0)
        say(pid)
        hear()
        link.sendall({message!r})
        say(len(link.recv(4096)) > 0)
        hear()
    """
    impostor = rig.trainer(source, wrapper=["unshare", "--pid", "--fork"])
    impostor.connected_pid = impostor.hear()
    until(lambda: Path(f"/proc/{impostor.connected_pid}").exists() != outlives_its_process)
    return impostor


@pytest.mark.parametrize("outlives_its_process", [False, True])
def test_a_container_cannot_pass_for_a_worker_of_anothers_trainer(rig, pb, outlives_its_process):
    rig.serve()
    assert Box(rig).train("victim")
    [before] = rig.ps()
    claim = {"job": "victim", "automatic": True, "forked": True}
    impostor = start_impostor(rig, pb, outlives_its_process, **claim)
    impostor.tell()
    assert impostor.hear()
    listed = {trainer["pid"]: trainer for trainer in rig.ps()}
    assert listed[before["pid"]]["lost"] == 0
    assert (impostor.connected_pid in listed) != outlives_its_process


def test_a_connection_does_not_speak_for_the_next_process_with_its_pid(rig, pb):
    rig.serve()
    impostor = start_impostor(rig, pb, True, job="stolen")
    time.sleep(0.02)  # start times are in ticks of 10 ms
    victim = script("say(rankscope.register(job='victim', timeout=60)); hear()")
    assert rig.start([*script(REUSE_PID), impostor.connected_pid, *victim]).hear()
    impostor.tell()
    assert impostor.hear()
    assert [(t["job"], t["lost"]) for t in rig.ps() if t["state"] != "exited"] == [("victim", 0)]


def test_a_root_container_neither_attaches_nor_learns_the_names_of_the_hosts_processes(rig):
    rig.serve(bpf=True)
    pin = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    spinner = rig.start([*pin, "sh", "-c", "echo -n secret >/proc/self/comm; while :; do :; done"])
    assert "not a plain process of yours" in Box(rig, USER_NAMESPACE).cli("attach", spinner.pid)
    box = Box(rig)
    box.ask(f"run(*{[*pin, *script('rankscope.register(); spin(0.1)')]})")
    path = box.trace()
    spinner.kill()
    assert select_records(rig.records(path), "OffCpu", nextPid=spinner.pid)
    assert b"secret" not in path.read_bytes()


def test_dyno_in_a_root_container_with_the_hosts_network_reaches_only_its_own(rig):
    rig.env["KINETO_IPC_SOCKET_DIR"] = str(rig.folder)
    monitor = rig.serve("--dynolog=0")
    port = int(re.search(r"answered on port (\d+)", monitor.log())[1])
    first, second = Box(rig), Box(rig)
    for job, box in enumerate([first, second], 1):
        assert box.ask(f"Kineto().poll({job})") == {}
    request = f"gputrace({port}, '{rig.path('.json')}', job_id=2)"
    until(lambda: "give --job-id one of: 1" in first.ask(request).get("reason", ""))
    assert first.ask(request)["reason"].endswith("one of: 1")
    assert second.ask(request)["processesMatched"] == [1]


def test_a_monitor_that_cannot_tell_containers_apart_shows_them_nothing(rig):
    rig.serve(wrapper=["setpriv", "--bounding-set=-sys_ptrace"])
    host, box = Box(rig, [], **as_user(ALICE)), Box(rig, [*PID_NAMESPACE, *become(ALICE)])
    assert [host.train("host"), box.train("box")] == [True, True]
    assert host.jobs() == jobs(rig) == ["box", "host"]
    assert "cannot tell which container" in box.cli("ps")


def test_dyno_is_not_taken_for_root_by_a_monitor_that_cannot_find_its_process(rig):
    rig.env["KINETO_IPC_SOCKET_DIR"] = str(rig.folder)
    monitor = rig.serve("--dynolog=0", **as_user(ALICE))
    port = int(re.search(r"answered on port (\d+)", monitor.log())[1])
    reply = Box(rig).ask(f"gputrace({port}, '{rig.path('.json')}')")
    assert "does not say whose connection this is" in reply["reason"]
