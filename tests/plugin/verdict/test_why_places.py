"""The line, the wait and the phase of a finding, and where a step goes."""

import json

import pytest

from support.synthetic.code import TORCH, CodeJob, calls, fact, instant, run_in, stack_of
from support.synthetic.jobs import MS, waits_for_the_gil
from support.synthetic.traces import why

PHASES = ("dataloaderNs", "forwardNs", "backwardNs", "optimizerNs", "communicationNs", "otherNs")
UNWATCHED = {"scheduler_since_unix_ns": 0, "memory_since_unix_ns": 0}
SOCKET = {"wait_kind": "socket", "wait_name": "10.2.0.7:5000"}


def test_a_wait_gets_its_line_its_peer_and_its_place_in_the_step(rig, traces):
    path = CodeJob(traces).run(20).run(30, {2: calls("log_metrics", 20, **SOCKET)}).write()
    [finding] = why(rig, path)["findings"]
    assert finding["where"] == {"function": "log_metrics", "file": "/src/train.py", "line": 20}
    assert finding["stack"] == stack_of("log_metrics").split(";")
    assert finding["waitsOn"] == {"kind": "socket", "name": "10.2.0.7:5000"}
    lines = rig.cli("why", path, status=1).stdout.splitlines()
    assert lines[2].endswith(
        "between the optimizer and the next forward; it waited on a socket to 10.2.0.7:5000"
    )
    assert lines[3].startswith("WHERE log_metrics, train.py:20; called from main, train.py:70")


@pytest.mark.parametrize("healthy_steps", [0, 20])
def test_the_function_that_grew_or_differs_is_named_and_not_the_largest(rig, traces, healthy_steps):
    def usual(rank):
        run_in(rank, 40, stack_of("prepare"))

    def slow(rank):
        usual(rank)
        inner = ";".join(f"encode (/usr/lib/python3.12/json/encoder.py:{n})" for n in range(1, 9))
        run_in(rank, 25, f"{stack_of('serialize')};{inner}")

    job = CodeJob(traces)
    job.run(healthy_steps, job.everyone(usual)).run(30, {**job.everyone(usual), 1: slow})
    [finding] = why(rig, job.write())["findings"]
    assert (finding["rank"], finding["where"]["function"]) == (1, "serialize")
    inner = "encode (json/encoder.py)"
    assert finding["stack"][3:] == [inner, "...", inner, inner]
    assert "waitsOn" not in finding and "outside the model" in finding["advice"]


def test_a_wait_with_no_sample_is_not_given_a_line_of_another_phase(rig, traces):
    def waits(rank):
        with rank.range("next", "dataloader"):
            rank.off(40)

    [finding] = why(rig, CodeJob(traces).run(20).run(30, {3: waits}).write())["findings"]
    assert finding["cause"] == "dataloader" and "stack" not in finding


@pytest.mark.parametrize("waker", [7, 0])
def test_a_loader_is_followed_into_its_worker_and_not_into_its_parents_frames(rig, traces, waker):
    loop = f"{stack_of('iterate')};_worker_loop ({TORCH}/utils/data/_utils/worker.py:300)"
    wait = {"wait_kind": "file", "wait_name": "/data/a.jpg", "mount": "/data (nfs4)"}

    def waits(rank):
        run_in(rank, 40, f"{loop};__getitem__ (/src/data.py:8)", pid=7, tid=7, **wait)
        run_in(rank, 40, f"{loop};get (/usr/lib/python3.12/queues.py:1)", pid=8, tid=8)
        with rank.range("next", "dataloader"):
            rank.work(0.1)
            run_in(rank, 40, stack_of("iterate"), pid=rank.pid, wait_kind="pipe")
            rank.off(40, waker_pid=waker, waker_tid=waker, waker_comm="pt_data_worker")

    [finding] = why(rig, CodeJob(traces).run(20).run(30, {3: waits}).write())["findings"]
    assert (finding["cause"], finding["where"]["function"]) == ("dataloader", "__getitem__")
    assert finding["waitsOn"] == {"kind": "file", "name": "/data/a.jpg", "mount": "/data (nfs4)"}
    assert "file system" in finding["advice"]


def test_a_wait_for_a_cpu_has_no_line(rig, traces):
    job = CodeJob(traces).run(20).run(30, {2: lambda rank: rank.preempted(20)})
    [finding] = why(rig, job.write())["findings"]
    assert finding["cause"] == "cpu-contention" and "where" not in finding


def test_phases_sum_to_the_step_and_a_wait_inside_a_pass_is_communication(rig, traces):
    job = CodeJob(traces, world=2)
    for _ in range(20):
        for rank in job.ranks:
            with rank.range("next", "dataloader"):
                rank.work(3)
            rank.work(7)
            with rank.range("optimizer"):
                with rank.range("forward"):
                    rank.work(20)
                with rank.range("backward"):
                    start = rank.now
                    rank.work(30)
                    rank.off(10, on_lock=True)
                    fields = {"name": "all_reduce", "comm_name": "dp", "asynchronous": True}
                    rank.add("communication", start, rank.now, seq=job.step, **fields)
                rank.work(5)
            rank.work(1)
        job.end_step()
    path = job.write()
    [found] = why(rig, path)["jobs"]
    [role] = found["phases"]
    assert role["ranks"] == [0, 1]
    assert [role[name] / MS for name in PHASES] == pytest.approx([3, 20, 30, 5, 10, 8])
    assert sum(role[name] for name in PHASES) == role["step"]["lengthNs"] == 76 * MS
    assert role["step"]["beforeForwardNs"] == 7 * MS
    assert [line["forwardNs"] for line in found["rankPhases"]] == [20 * MS] * 2
    lines = traces.analyze(path, "--tool", "phases")
    assert [(line.get("ranks"), line.get("rank")) for line in lines] == [
        ([0, 1], None),
        (None, 0),
        (None, 1),
    ]
    assert {line["backwardNs"] for line in lines} == {30 * MS}


def test_the_tool_stacks_folds_the_samples(rig, traces):
    path = CodeJob(traces, world=1).run(10, {0: calls("log", 20, **SOCKET)}).write()
    folded = {line["stack"]: line["totalNs"] for line in traces.analyze(path, "--tool", "stacks")}
    assert folded[f"rank 0;thread (100);{stack_of('log')};socket"] == 200 * MS
    assert sum(folded.values()) == 1150 * MS


def test_names_stay_text_and_the_report_has_the_flame_graphs_and_the_script(rig, traces):
    name = '<img src=x>"\x1b[2J'
    job = CodeJob(traces).run(20).run(30, {2: calls(name, 20, wait_kind="file", wait_name=name)})
    fact(job.ranks[0], "script", f"/src/{name}")
    path = job.write()
    verdict = why(rig, path)
    assert verdict["findings"][0]["where"]["function"] == name
    assert verdict["jobs"][0]["script"] == f"/src/{name}"
    page = rig.cli("report", path, "-o", "-").stdout
    folded = rig.cli("analyze", path, "--tool", "stacks").stdout
    assert "\x1b" not in rig.cli("why", path, status=1).stdout + page + folded
    assert "<img" not in page and page.count('class="marked"') == 1
    for words in ("rank 2: ", "the other ranks of its role: ", "Where a step goes", "<code>/src/"):
        assert words in page


def test_compilations_are_a_finding_unless_all_ranks_have_one_or_two(rig, traces):
    def compiles(rank):
        with rank.range("compile", "compile"):
            run_in(rank, 900, stack_of("update"))

    def verdict(ranks, times):
        job = CodeJob(traces).run(15)
        for _ in range(times):
            job.run(1, dict.fromkeys(ranks, compiles)).run(14)
        return why(rig, job.write())

    [finding] = verdict([1], 4)["findings"]
    assert (finding["rank"], finding["cause"], finding["periodSteps"]) == (1, "compilation", 15)
    assert (finding["costNs"], finding["where"]["function"]) == (3600 * MS, "update")
    assert verdict(range(4), 3)["findings"][0]["everyRank"]
    assert verdict(range(4), 2)["verdict"] == "healthy"


@pytest.mark.parametrize(("ms", "causes"), [(900, ["dataloader"]), (100, [])])
def test_workers_that_start_in_each_epoch_are_named_if_that_costs(rig, traces, ms, causes):
    def starts(rank):
        with rank.range("start", "dataloader"):
            instant(rank, "marker", name="workers start", domain="loop")
            rank.off(ms)

    job = CodeJob(traces).run(20)
    for _ in range(3):
        job.run(1, job.everyone(starts)).run(19)
    findings = why(rig, job.write())["findings"]
    assert [f["cause"] for f in findings] == causes
    assert all("persistent_workers" in f["advice"] for f in findings)


@pytest.mark.parametrize(
    ("facts", "words"),
    [
        ({"torch threads": "8", "cpus": "4"}, "outnumber"),
        ({"torch threads": "1", "cpus": "1", "only cpu": "0"}, "affinity is one CPU"),
        ({"torch threads": "1", "cpus": "1"}, None),
    ],
)
def test_ranks_that_crowd_their_cpus_by_a_setting_are_told_which(rig, traces, facts, words):
    job = CodeJob(traces, world=2)
    for rank in job.ranks:
        for name, text in facts.items():
            fact(rank, name, text)
    job.run(30, job.everyone(lambda rank: rank.preempted(50, pid=300 - rank.pid, comm="python")))
    findings = why(rig, job.write())["findings"]
    assert [(f["cause"], f["everyRank"], words in f["advice"]) for f in findings] == (
        [("cpu-contention", True, True)] if words else []
    ), json.dumps(findings)


def test_a_slower_machine_slows_the_optimizer_too_and_is_no_finding(rig, traces):
    assert why(rig, CodeJob(traces).run(30).run(30, speed=1.3).write())["verdict"] == "healthy"
    job = CodeJob(traces).run(30)
    assert why(rig, job.run(30, job.everyone(calls("log", 30))).write())["verdict"] == "slow"


def test_a_generator_expression_is_a_part_of_its_function(rig, traces):
    def sums(rank):
        run_in(rank, 30, f"{stack_of('histogram')};<genexpr> (/src/train.py:20)")

    [finding] = why(rig, CodeJob(traces).run(20).run(30, {1: sums}).write())["findings"]
    assert finding["where"]["function"] == "histogram"


def test_without_kernel_events_the_samples_show_a_sleep(rig, traces):
    job = CodeJob(traces).run(20).run(30, {2: calls("log_metrics", 80, **SOCKET)})
    [finding] = why(rig, job.write(**UNWATCHED))["findings"]
    assert (finding["cause"], finding["waitsOn"]["kind"]) == ("blocked", "socket")


def test_short_waits_with_a_time_out_are_not_taken_for_the_gil(rig, traces):
    def polls(rank):
        stack = f"{stack_of('poll')};wait (/usr/lib/python3.12/threading.py:359)"
        run_in(rank, 20, stack, pid=rank.pid, wait_kind="lock")
        waits_for_the_gil(rank)

    [finding] = why(rig, CodeJob(traces).run(20).run(30, {1: polls}).write())["findings"]
    assert (finding["cause"], finding["where"]["function"]) == ("blocked", "poll")
