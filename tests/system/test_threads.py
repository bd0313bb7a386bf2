"""Every thread that we start, at work at once. The rig fails on any report of ThreadSanitizer."""

import json
import re
import signal
from pathlib import Path

import pytest

from support import dyno, metrics
from support.faults import TIMEOUT_S
from support.needs import ROOT
from support.rig import script, select_records, until

pytestmark = pytest.mark.threads

STEPPER = "say(rankscope.register(timeout=60))\nwhile True: time.sleep(0.05); rankscope.step()"
POLLER = f"""{Path(dyno.__file__).read_text()}
kineto = Kineto()
say(kineto.poll())
while not (config := kineto.poll()): time.sleep(0.05)
say(config)
"""


def thread_names(process):
    try:
        return {
            path.read_text().strip() for path in Path(f"/proc/{process.pid}/task").glob("*/comm")
        }
    except OSError:
        return set()


def test_the_agents_threads_through_traces_reconnections_and_a_restart(rig):
    monitor = rig.serve()
    env = {"LD_LIBRARY_PATH": str(ROOT / "build/tests/standins")}
    crowd = rig.start([rig.prefix / "tests/programs/crowd"], env=env)
    for restarts in (True, False):
        until(lambda: [t["records"] > 15_000 for t in rig.ps()] == [True], TIMEOUT_S)
        trace = rig.start_trace("--duration", "1h", "--stacks", "--device=driver", "--kinds=Sample")
        until(lambda: {"rankscope-stack", "rankscope-npu"} <= thread_names(crowd), TIMEOUT_S)
        until(lambda: rig.trace("--last", "1h", "--kinds", "Sample"), TIMEOUT_S)
        if restarts:
            monitor.terminate()
            assert (monitor.wait(TIMEOUT_S), trace.wait(TIMEOUT_S)) == (0, 2)
            monitor = rig.serve()
    crowd.tell()
    assert crowd.hear(TIMEOUT_S) > 15_000
    assert crowd.wait(TIMEOUT_S) == 0
    assert select_records(trace.finish(interrupt=True), "Sample")


def test_the_monitors_threads_all_at_once(rig, clickhouse):
    rig.env["KINETO_IPC_SOCKET_DIR"] = str(rig.folder)
    database = clickhouse.new_database()
    monitor = rig.serve(
        *["--triggers", "all", "--dynolog=0", *metrics.ANY_PORT],
        *["--clickhouse", clickhouse.url, "--clickhouse-database", database],
        *["--clickhouse-flush", "100ms"],
        bpf=True,
    )
    trainers = [rig.trainer(STEPPER, env={"RANK": rank, "WORLD_SIZE": "2"}) for rank in "01"]
    assert all(trainer.hear(TIMEOUT_S) for trainer in trainers)
    traces = [rig.start_trace("--duration", "1h", "--stacks") for _ in range(2)]

    poller = rig.start(script(POLLER), env={"RANK": "5", "RANKSCOPE_JOB": "polls"})
    assert poller.hear(TIMEOUT_S) == {}
    port = int(re.search(r"answered on port (\d+)", monitor.log())[1])
    assert dyno.gputrace(port, rig.folder / "t.json")["processesMatched"] == [poller.pid]
    assert poller.hear(TIMEOUT_S)

    metrics_port = metrics.port_of(monitor)
    until(lambda: sum(metrics.values(metrics_port, "rankscope_steps_total")) > 20, TIMEOUT_S)
    until(
        lambda: clickhouse.query("SELECT count() FROM steps", database=database) != "0", TIMEOUT_S
    )
    trainers[1].send_signal(signal.SIGKILL)
    until(lambda: "saved as" in monitor.log(), TIMEOUT_S)
    # The rows then go to the spool, whose writer is another thread.
    clickhouse.kill()
    until(lambda: list(rig.state_folder().glob("spool/*.rows")), TIMEOUT_S)
    for trace in traces:
        assert select_records(trace.finish(interrupt=True), "Exit", pid=trainers[1].pid)
    rig.cli("analyze", traces[0].path, "--tool", "ledger", "--workers", "2")


def test_a_host_uses_the_libraries_from_several_threads(rig):
    sockets = [f"socket={path}" for path in (rig.socket, rig.path(".sock"), rig.path(".sock"))]
    said = rig.call([rig.prefix / "tests/programs/hosts", *sockets]).stdout
    markers, lines, reports = zip(*map(json.loads, said.splitlines()))
    assert markers == (100, 0, 0)
    assert all(lines) and all(reports)


def test_run_records_beside_its_monitor(rig):
    (config := rig.path(".json")).write_text('{"bpf": "off"}')
    result = rig.run([rig.prefix / "tests/programs/trainer", 4, 500], "-c", config)
    assert len(select_records(result.records, "Marker", name="work")) == 2000
