"""The verdict on real jobs: from the running monitor, by its triggers, and at the end of `run`."""

import re
import signal
import stat

import pytest

from support.findings import (
    assert_mentions,
    await_finding,
    has_logged_a_hang,
    identify,
    logged,
)
from support.live_job import ALL_TRIGGERS, JOB, await_incident, start_job
from support.needs import need_root
from support.rig import NO_SAMPLES, script, select_records, until
from support.synthetic.traces import why

pytestmark = pytest.mark.slow


def assert_logged(rig, monitor, path):
    said = rig.cli("why", path, status=1).stdout
    assert "".join(f"rankscope: warning:   {line}\n" for line in said.splitlines()) in monitor.log()
    return why(rig, path)


def await_logged(monitor, *finding, **options):
    return await_finding(lambda: logged(monitor), *finding, **options)


def await_live(rig, *finding, **options):
    return await_finding(lambda: why(rig)["findings"], *finding, **options)


def test_a_slowdown_is_logged_and_saved_and_the_file_says_the_same(rig):
    monitor = rig.serve(*ALL_TRIGGERS, "--incident-interval", "0s", bpf=True)
    job = start_job(rig, "a/../b c")
    job.stdin.write(b"slow_loader()\n")
    await_logged(monitor, "slow", 1, "dataloader")
    path = await_incident(monitor, "slow")
    assert path.parent == rig.state_folder() / "incidents"
    assert [stat.S_IMODE(p.stat().st_mode) for p in (path.parent, path)] == [0o700, 0o600]
    assert assert_logged(rig, monitor, path)["named"] == [(1, "dataloader")]
    await_live(rig, "slow", 1, "dataloader")
    assert why(rig, "--job", "another")["verdict"] == "insufficient-data"


def test_a_hang_is_logged_once_with_its_file_and_line(rig):
    monitor = rig.serve(*ALL_TRIGGERS, bpf=True)
    start_job(rig).stdin.write(b"deadlock()\n")
    await_logged(monitor, "hung", 1, "blocked")
    [finding] = assert_logged(rig, monitor, await_incident(monitor, "hung"))["findings"]
    assert identify(finding) == ("hung", 1, "blocked")
    assert_mentions(finding["who"], "rank 0", "all_reduce", "dp")
    await_live(rig, "hung", 1, "blocked", having=lambda f: "deadlock (<string>:" in f["evidence"])
    await_live(rig, "hung", 1, "blocked", having=lambda f: f["costNs"] > 4e9)
    assert [identify(f) for f in logged(monitor)].count(("hung", 1, "blocked")) == 1


@pytest.mark.unsanitized
def test_the_copy_of_a_busy_job_fits_the_stores_size_and_counts_what_it_leaves_out(rig):
    monitor = rig.serve(
        *ALL_TRIGGERS, "--store-size", "1MiB", "--incident-interval", "0s", bpf=True
    )
    trainer = rig.trainer("""
        rankscope.register(timeout=30)
        real_time()
        for step in range(8):
            for _ in range(10000): rankscope.mark("work")
            rankscope.flush(30)
            rankscope.step()
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    assert trainer.wait(timeout=60) == -signal.SIGKILL
    await_logged(monitor, "failed", 0, "died")
    path = await_incident(monitor, "failed")
    records = rig.records(path)
    assert path.stat().st_size <= 1.25 * 2**20
    kept = len(select_records(records, "Marker", unfinished=None))
    assert 10000 < kept < 70000
    assert kept + sum(gap["lost"] for gap in select_records(records, "Gap")) >= 80008


def test_a_death_is_logged_and_the_oldest_incident_makes_room(rig):
    folder = rig.folder / "kept"
    folder.mkdir()
    for name in ("incident-1.pb", "incident-2.pb", "notes.pb"):
        (folder / name).write_bytes(bytes(600_000 if name == "incident-1.pb" else 500_000))
    monitor = rig.serve(
        *ALL_TRIGGERS, "--incident-dir", folder, "--incident-quota", "1MiB", bpf=True
    )
    start_job(rig).stdin.write(b"os.kill(os.getpid(), 9)\n")
    await_logged(monitor, "failed", 1, "died")
    path = await_incident(monitor, "failed")
    assert why(rig, path)["named"][0] == (1, "died")
    assert "signal 9" in monitor.log()
    assert {"incident-2.pb", "notes.pb"} <= {p.name for p in folder.iterdir()}
    assert not (folder / "incident-1.pb").exists()


def test_a_containers_traces_make_room_before_those_of_another_with_the_same_uid(rig):
    need_root()
    folder = rig.folder / "kept"
    folder.mkdir()
    sizes = {"incident-1.container7.pb": 300_000, "incident-2.container8.pb": 748_000}
    for name, size in sizes.items():
        (folder / name).write_bytes(bytes(size))
    monitor = rig.serve(
        *ALL_TRIGGERS, "--incident-dir", folder, "--incident-quota", "1MiB", bpf=True
    )
    container = ["unshare", "--pid", "--fork", "--mount-proc"]
    rig.trainer(JOB, wrapper=container, env={"FAULT": "os.kill(os.getpid(), 9)"})
    await_logged(monitor, "failed", 1, "died")
    path = await_incident(monitor, "failed")
    assert re.search(r"-j\.container\d+\.pb$", path.name)
    assert {p.name for p in folder.iterdir()} == {"incident-1.container7.pb", path.name}


def test_a_folder_that_others_could_have_planted_is_refused_and_the_verdict_still_comes(rig):
    rig.state_folder().mkdir(parents=True)
    (rig.state_folder() / "incidents").symlink_to(rig.folder)
    monitor = rig.serve(*ALL_TRIGGERS)
    start_job(rig).stdin.write(b"deadlock()\n")
    await_logged(monitor, "hung", 1, "unknown")
    until(lambda: "not saved: cannot open" in monitor.log(), 40)
    assert not list(rig.folder.glob("incident-*"))


def test_a_second_slowdown_within_the_interval_is_logged_and_not_saved(rig):
    monitor = rig.serve(*ALL_TRIGGERS, NO_SAMPLES)  # which may or may not see so short a sleep
    job = start_job(rig)
    job.stdin.write(b"slow_loader()\n")
    await_logged(monitor, "slow", 1, "dataloader")
    await_incident(monitor, "slow")
    job.stdin.write(b"time.sleep(0.6)\n")
    await_logged(monitor, "slow", 1, "unknown", earlier=[(1, "dataloader")])
    until(lambda: "within incident_interval" in monitor.log())
    assert len(list(rig.state_folder().glob("incidents/*-slow-*"))) == 1


def test_without_triggers_a_stopped_rank_is_still_found_on_request(rig):
    monitor = rig.serve(bpf=True)
    start_job(rig).stdin.write(b"os.kill(os.getpid(), %d)\n" % signal.SIGSTOP)
    await_live(rig, "hung", 1, "stopped")
    assert why(rig, "--last", "30s")["named"][0] == (1, "stopped")
    assert not has_logged_a_hang(monitor)


def test_run_ends_with_the_verdict_and_keeps_the_jobs_status(rig):
    result = rig.run(script(JOB), env={"STEPS": "12", "FAULT": "slow_loader()"})
    assert result.stderr.endswith(rig.cli("why", result.path, status=1).stdout)
    assert why(rig, result.path)["named"][0] == (1, "dataloader")
