"""The monitor inside a C++ daemon, whose logger gets the metrics."""

import json
import os
import signal
import subprocess

import pytest

from support.findings import (
    await_finding,
    findings_in_metrics,
)
from support.needs import ROOT, need_program
from support.rig import until

pytestmark = pytest.mark.slow

JOB = 'a "quoted" job'
TRAINER = f"""
    rankscope.register(rank=3, job={JOB!r})
    real_time()
    say()
    while line := hear():
        for _ in range(int(line)):
            with rankscope.range("next", domain="dataloader"):
                time.sleep(0.004)
            rankscope.step()
        say()
"""


@pytest.fixture(scope="module")
def program(prefix):
    path = prefix / "host_logger"
    flags = ["-fsanitize=address,undefined"] * ("sanitize" in os.environ.get("RANKSCOPE_BUILD", ""))
    flags += ["-std=c++17", "-Wall", "-Wextra", "-Werror", f"-I{prefix}/include"]
    libraries = [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lrankscope-monitor"]
    source = ROOT / "docs/examples/host_logger.cpp"
    subprocess.run([need_program("g++"), *flags, source, *libraries, "-o", path], check=True)
    return path


def start_host(rig, program, interval):
    log = rig.path(".jsonl")
    with log.open("wb") as out:
        host = rig.start([program, f"interval={interval}", "bpf=off", "triggers=off"], stdout=out)

    def entries(name):
        every = [json.loads(line) for line in log.read_text().split("\n")[:-1]]
        return [entry for entry in every if name in entry]

    def values(name, **labels):
        return [entry[name] for entry in entries(name) if labels.items() <= entry.items()]

    host.entries, host.values = entries, values
    until(lambda: os.path.exists(rig.socket))
    return host


def take_steps(trainer, count):
    trainer.stdin.write(b"%d\n" % count)
    trainer.hear()


def test_each_step_is_counted_once_whenever_the_metrics_are_collected(rig, program):
    host = start_host(rig, program, "100ms")
    trainer = rig.trainer(TRAINER)
    trainer.hear()
    take_steps(trainer, 200)
    until(lambda: 200 in host.values("rankscope_steps_total"))
    take_steps(trainer, 7)
    host.stdin.close()
    assert host.wait(timeout=30) == 0
    rank = {"training_job": JOB, "rank": "3", "uid": str(os.getuid())}
    counts = host.values("rankscope_steps_total", **rank)
    assert counts == sorted(counts)
    assert counts[-1] == 207, "the last steps are counted at the stop"
    assert host.values("rankscope_last_step_number", **rank)[-1] == 206
    waited = host.values("rankscope_stall_seconds_total", cause="dataloader", **rank)[-1]
    assert 207 * 0.004 <= waited <= host.values("rankscope_step_seconds_total", **rank)[-1]
    assert host.values("rankscope_lost_records_total", **rank)[-1] == 0
    assert host.values("rankscope_trainers")[-1] == 1
    assert host.values("rankscope_monitor_resident_bytes")[-1] > 1 << 20


def test_a_process_that_returns_to_a_rank_has_its_earlier_steps_counted_once(rig, program):
    host = start_host(rig, program, "100ms")
    trainer = rig.trainer("""
        while line := hear():
            assert rankscope.register(rank=int(line), job="j", timeout=30)
            for _ in range(5):
                rankscope.step()
            say()
    """)
    for rank, total in [(0, 5), (1, 5), (0, 10)]:
        take_steps(trainer, rank)
        until(lambda r=rank, t=total: t in host.values("rankscope_steps_total", rank=str(r)))
    host.stdin.close()
    assert host.wait(timeout=30) == 0
    assert host.values("rankscope_steps_total", rank="0")[-1] == 10


def test_a_finding_is_a_metric_and_the_totals_outlive_the_rank(rig, program):
    host = start_host(rig, program, "100ms")
    trainer = rig.trainer(TRAINER.replace("0.004", "0.03"))
    trainer.hear()
    take_steps(trainer, 12)
    cost = "rankscope_finding_cost_seconds"
    await_finding(lambda: findings_in_metrics(host.entries(cost)), "slow", 3, "dataloader")
    assert host.values(cost, verdict="slow")[-1] > 0.1
    trainer.send_signal(signal.SIGKILL)
    until(lambda: host.values("rankscope_rank_running")[-1] == 0)
    rounds = len(host.values("rankscope_trainers"))
    until(lambda: len(host.values("rankscope_trainers")) > rounds + 10)
    assert host.values("rankscope_steps_total")[-1] == 12
