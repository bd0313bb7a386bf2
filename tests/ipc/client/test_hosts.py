"""`--hosts`, on a job that runs over four test hosts."""

import json
import signal

import pytest

from support.certificates import listening
from support.findings import (
    await_finding,
)
from support.needs import need_program
from support.rig import select_records, steps, until
from support.synthetic.jobs import Job

ALL = ("--hosts", "node[1-4]")
# Only this monitor's idea of the date changes.
SKEW = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <time.h>
int clock_gettime(clockid_t clock, struct timespec *now) {
    int (*real)(clockid_t, struct timespec *) = dlsym(RTLD_NEXT, "clock_gettime");
    int result = real(clock, now);
    now->tv_sec += clock == CLOCK_REALTIME ? 7200 : 0;
    return result;
}
"""


@pytest.fixture
def hub(hosts, certs):
    hosts.hub.rig.env["RANKSCOPE_TLS_DIR"] = str(certs)
    return hosts.hub.rig


def serve(nodes, certs, **options):
    for node in nodes:
        node.serve(*listening(certs, node.name), **options)


def why(hub, *arguments, status):
    verdict = json.loads(hub.cli("why", "--json", *arguments, status=status).stdout)
    verdict["named"] = [(f["rank"], f.get("host"), f["cause"]) for f in verdict["findings"][:1]]
    return verdict


def steps_by_host(records):
    return {host: steps(records, host=host) for host in {r["host"] for r in records}}


@pytest.mark.unsanitized
def test_a_straggler_is_named_although_a_clock_is_wrong_and_then_a_node_is_dead(hosts, hub, certs):
    source, skew = hub.path(".c"), hub.path(".so")
    source.write_text(SKEW)
    hub.call([need_program("gcc"), "-shared", "-fPIC", source, "-o", skew])
    serve(hosts.nodes[:1], certs, env={"LD_PRELOAD": str(skew)})
    serve(hosts.nodes[1:], certs)
    job = hosts.job()
    job.run(15)
    job.slow_down(2, 0.1)
    job.run(20)
    verdict = why(hub, *ALL, status=1)
    assert (verdict["verdict"], verdict["named"]) == ("slow", [(2, "node3", "dataloader")])

    last = {r["host"]: r["endNs"] for r in hub.trace(*ALL, "--last", "1h")}
    assert last["node1"] - last["node2"] > 3600e9
    hosts.nodes[3].kill_monitor()
    verdict = why(hub, *ALL, status=1)
    assert verdict["named"][0][:2] == (2, "node3")
    assert json.dumps(verdict).count("node4: missing: connection refused") == 1


def test_one_list_one_trace_of_the_same_steps_and_a_hang_with_its_stack(hosts, hub, certs, pb):
    serve(hosts.nodes, certs)
    job = hosts.job(step_seconds=0.002)
    listed = json.loads(hub.cli("ps", "--json", "--hosts", "node[4,3],node[1-3]").stdout)
    assert [(t["host"], t["rank"]) for t in listed] == [(f"node{r + 1}", r) for r in range(4)]
    head, first, *_ = hub.cli("ps", *ALL).stdout.splitlines()
    assert (head.split()[:2], first.split()[:3]) == (["HOST", "JOB"], ["node1", "demo", "0"])

    path = hub.path()
    said = hub.cli("trace", *ALL, "--steps", "5", "--ranks", "0-4", "-o", path).stderr
    found = steps_by_host(hub.records(path))
    first = found["node1"][0]
    assert found == {node.name: list(range(first, first + 5)) for node in hosts.nodes}
    notes = list(pb.trace.Trace.FromString(path.read_bytes()).end.notes)
    assert notes[0] == "no trainer on these hosts has rank 4"
    assert [note.split(": ")[0] for note in notes[1:]] == ["node[1-4]"]
    assert "of 4 trainers" in said
    one = hub.trace(*ALL, "--steps", "2", "--ranks", "2")
    assert {host: len(found) for host, found in steps_by_host(one).items()} == {"node3": 2}
    assert "no running trainer" in hub.error("trace", *ALL, "--steps=1", "--job=x", "-o", path)
    assert "Nope" in hub.error("trace", *ALL, "--last=1s", "--kinds=Nope", "-o", path)

    job.run(25)
    job.hang(1)
    until(lambda: hosts.nodes[0].rig.ps()[0]["waitingNs"] > 1.2e9, timeout=60)

    def ask():
        return why(hub, "--hosts", "node[1-4],hub", status=None)

    def has_stack(finding):
        return "stuck_in_the_loader" in finding["evidence"]

    await_finding(lambda: ask()["findings"], "hung", 1, "dataloader", having=has_stack)
    verdict = ask()
    assert (verdict["verdict"], verdict["named"]) == ("hung", [(1, "node2", "dataloader")])
    assert json.dumps(verdict).count("hub: missing") == 1


def test_nodes_whose_restart_counts_differ_agree_on_the_first_step(hosts, hub, certs):
    serve(hosts.nodes[:2], certs)
    source = """
        rankscope.register(job="j", world_size=2, timeout=30)
        rankscope.step(1000 * int(os.environ["RANK"]))
        rankscope.flush(30), say(), hear()
        for _ in range(1010): rankscope.step()
        hear()
    """
    ranks = [
        node.rig.trainer(source, env={"RANK": str(n), "TORCHELASTIC_RESTART_COUNT": str(n)})
        for n, node in enumerate(hosts.nodes[:2])
    ]
    for rank in ranks:
        rank.hear()
    trace = hub.start_trace("--hosts", "node[1-2]", "--steps", "2")
    for rank in ranks:
        rank.tell()
    assert steps_by_host(trace.finish()) == {"node1": [1001, 1002], "node2": [1001, 1002]}


def test_each_kind_of_dead_node_is_reported_in_one_line(hosts, hub, certs, pb):
    serve(hosts.nodes, certs)
    job = hosts.job()
    trace = hub.start_trace(*ALL, "--duration", "1h")
    until(
        lambda: len(steps_by_host(hub.records(trace.path))) == 4 if trace.path.stat().st_size else 0
    )
    hosts.nodes[3].kill_monitor()
    job.run(3)
    assert len(steps_by_host(trace.finish(interrupt=True))) == 4
    assert "node4: cut short: the connection was lost" in trace.said
    assert pb.trace.Trace.FromString(trace.path.read_bytes()).end.missing_hosts == ["node4"]
    assert "node4: cut short" in " ".join(why(hub, trace.path, status=None)["notes"])

    hosts.black_hole(hosts.nodes[1])
    hosts.nodes[2].monitor.send_signal(signal.SIGSTOP)
    # Long enough for the living node to answer on a busy machine.
    listed = hub.cli("ps", "--json", "--hosts", "node[1-4],hub,10.77.0.4", "--timeout", "5s")
    assert [t["host"] for t in json.loads(listed.stdout)] == ["node1"]
    assert [line.removeprefix("rankscope: ") for line in listed.stderr.splitlines()] == [
        "node2: missing: no answer in 5.00 s; the host is down, or cut off",
        "node3: missing: no answer in 5.00 s; its monitor is stopped, or too busy",
        "10.77.0.4,hub,node4: missing: connection refused; does its monitor run with --listen?",
    ]
    assert "no host answered. node4: missing" in hub.error("why", "--hosts", "node4")


@pytest.mark.unsanitized
def test_hosts_with_one_name_stay_apart_and_a_host_with_two_counts_once(hosts, hub, certs):
    for node in hosts.nodes[:2]:
        node.rig.call(["sh", "-c", "echo twin >/proc/sys/kernel/hostname"])
        node.serve(*listening(certs, "node1"))
        source = "rankscope.register(0, 'j', timeout=30); rankscope.mark('m'); rankscope.flush(30)"
        node.rig.trainer(f"{source}; say(); hear()").hear()
    ask = ("--tls-name", "node1", "--last", "1h")
    marks = select_records(hub.trace("--hosts", "node[1-2],10.77.0.1", *ask), "Marker", name="m")
    assert sorted(r["host"] for r in marks) == ["node1", "node2"]
    assert {r["host"] for r in hub.trace("--hosts", "node2", *ask)} == {"twin"}


def test_a_missing_host_is_never_healthy_and_never_the_culprit(rig, traces, pb):
    def judge(job, *missing):
        path = rig.path()
        chunks = job.chunks(skews={0: 0})
        trace = pb.trace.Trace(format_version=1, chunks=chunks, end={"missing_hosts": missing})
        path.write_bytes(trace.SerializeToString())
        return why(rig, path, status=None)

    job = Job(traces).run(30)
    assert judge(job)["verdict"] == "healthy"
    verdict = judge(job, "n9")
    assert verdict["verdict"] == "insufficient-data"
    assert "lost records" not in json.dumps(verdict)

    # All wait in a collective, but rank 1's records stop before it.
    for rank in job.ranks:
        rank.work(99)
        if rank.number != 1:
            rank.all_reduce(rank.now + 5 * 10**9, job.seq, unfinished=True)
            rank.end_step(30, unfinished=True)
    assert [rank for rank, *_ in judge(job)["named"]] == [1]
    verdict = judge(job, "n1")
    assert verdict["verdict"] == "hung"
    assert 1 not in [finding["rank"] for finding in verdict["findings"]]
