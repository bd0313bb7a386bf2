"""Who may register, and who sees whose trainers."""

import os

import pytest

from support.needs import need_root
from support.rig import ALICE, BOB, as_user, script, select_records, steps

OPERATORS = 61100
STEPPER = "say(rankscope.register())\nwhile True: time.sleep(0.01); rankscope.step()"
HIDEPID = ["unshare", "-m", "sh", "-c", 'mount -t proc -o hidepid=2 proc /proc && exec "$@"', "sh"]


@pytest.fixture(autouse=True)
def as_root():
    need_root()


@pytest.mark.slow
def test_users_see_their_own_and_only_root_and_the_group_see_all(rig):
    rig.serve("--group", OPERATORS)
    alice, bob = (rig.trainer(STEPPER, **as_user(uid)) for uid in (ALICE, BOB))
    assert alice.hear()
    assert bob.hear()
    for viewer, expected in [
        (as_user(ALICE), {alice.pid}),
        (as_user(BOB), {bob.pid}),
        (as_user(61003), set()),
        (as_user(61003, OPERATORS), {alice.pid, bob.pid}),
        ({**as_user(61003), "group": OPERATORS}, {alice.pid, bob.pid}),
        ({}, {alice.pid, bob.pid}),
    ]:
        assert {t["pid"] for t in rig.ps(**viewer)} == expected
        for window in (("--last", "5s"), ("--duration", "50ms")):
            assert {r["pid"] for r in rig.trace(*window, **viewer)} == expected
    message = rig.error("trace", "--last", "1s", "--job", "default", "-o", "t.pb", **as_user(61003))
    assert "no trainer that you may see" in message


def test_a_trainer_that_registers_during_a_trace_joins_only_its_owners(rig):
    rig.serve()
    traces = [rig.start_trace("--duration", "60s", **as_user(uid)) for uid in (ALICE, BOB)]
    rig.call(script("rankscope.step()"), **as_user(ALICE))
    assert [steps(trace.finish(interrupt=True)) for trace in traces] == [[0], []]


def test_run_takes_its_job_under_any_user_and_no_stranger(rig):
    become = ["setpriv", f"--reuid={ALICE}", f"--regid={ALICE}", "--clear-groups"]
    job = script("rankscope.step(); say(os.environ['RANKSCOPE_SOCKET']); hear()")
    run = rig.start([rig.command, "run", "-o", "t.pb", "--", *become, *job])
    stranger = rig.trainer(STEPPER, env={"RANKSCOPE_SOCKET": run.hear()}, **as_user(BOB))
    assert stranger.hear() is False
    run.tell()
    assert run.wait() == 0
    assert steps(rig.records("t.pb")) == [0]


def test_one_user_cannot_take_every_place(rig):
    monitor = rig.serve("--max-trainers", "4")
    answers = [rig.trainer(STEPPER, **as_user(uid)).hear() for uid in (ALICE, ALICE, ALICE, BOB)]
    assert answers == [True, True, False, True]
    assert "see max_trainers" in monitor.log()


@pytest.mark.parametrize("hidden", [False, True])
def test_another_users_process_is_named_only_where_proc_would_show_it(rig, hidden):
    rig.serve(bpf=True)
    pin = ["taskset", "-c", min(os.sched_getaffinity(0))]
    spinner = rig.start([*pin, "sh", "-c", "echo -n secret >/proc/self/comm; while :; do :; done"])
    rig.trainer("rankscope.register(); spin(0.1)", wrapper=pin, **as_user(ALICE)).wait()
    spinner.kill()
    path = rig.path()
    become = ["setpriv", f"--reuid={ALICE}", f"--regid={ALICE}", "--clear-groups"]
    rig.call(
        [*(HIDEPID if hidden else []), *become, rig.command, "trace", "--last", "9s", "-o", path]
    )
    behind = select_records(rig.records(path), "OffCpu", nextPid=spinner.pid)
    assert behind
    assert (b"secret" in path.read_bytes()) is not hidden


def test_a_monitor_outside_the_hosts_pid_namespace_refuses_what_it_cannot_see(rig):
    wrapper = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    monitor = rig.serve("--bpf", "auto", wrapper=wrapper)
    assert "not in the host's PID namespace" in monitor.log()
    assert rig.trainer(STEPPER).hear() is False
    assert "cannot see this process" in monitor.log()
    monitor.kill()
    monitor.wait()
