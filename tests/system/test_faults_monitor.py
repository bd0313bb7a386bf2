"""A monitor that is stopped, killed or out of descriptors, and clients that abort or never read."""

import re
import resource
import signal
import socket
import time
from contextlib import ExitStack

import pytest

from support import dyno, metrics
from support.faults import TIMEOUT_S, Unruly, Watched, kept_and_lost, pause, stat_field
from support.process_resources import held_ids
from support.rig import descriptors, script, select_records, steps, until
from support.wire import GREETING, IdleReader, connect, framed, read_to_end, request

pytestmark = pytest.mark.slow


def test_the_monitor_is_stopped_killed_and_restarted_under_load(rig):
    monitors = [Watched(rig, bpf=True)]
    heavy, *_ = trainers = [Unruly(rig, rank) for rank in range(3)]
    monitors[0].note_probes()
    for trainer in trainers:
        trainer.begin("work", 3000 if trainer is heavy else 1)

    def await_records():
        def counts():
            return [t["records"] for t in rig.ps()]

        before = until(lambda: len(found := counts()) == len(trainers) and found, TIMEOUT_S)
        until(lambda: all(a > b for a, b in zip(counts(), before)), TIMEOUT_S)

    for ending in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL):
        pause(monitors[-1].process)
        heavy.do("marks", 400_000)
        heavy.begin("work", 3000)
        monitors[-1].process.send_signal(signal.SIGCONT)
        await_records()
        monitors[-1].end(ending)
        # Without probes, since the store's Gap would count their records too.
        monitors.append(Watched(rig, "--store-size", "1MiB"))
        await_records()
    for trainer in trainers:
        trainer.leave()

    records = rig.trace("--last", "1h")
    kept, lost = kept_and_lost(records)
    assert kept + lost == {trainer.rank: trainer.made for trainer in trainers}
    for rank in (1, 2):
        assert [r["source"] for r in select_records(records, "Gap", rank=rank)] == ["restart"]
        numbers = steps(records, rank=rank)
        assert numbers == list(range(numbers[0], trainers[rank].made // 2))
    monitors[0].assert_no_probes_remain()
    monitors[-1].assert_leaks_nothing()


def abort_at_every_stage(rig, pb, monitor, count):
    status = GREETING + request(pb, get_status={})
    trace = GREETING + request(pb, start_trace={"until_stopped": True, "stacks": True})
    # What to send, and how many bytes of the answer to wait for.
    stages = [(status[:cut], 0) for cut in range(len(status) + 1)] + [
        (b"", 8),
        (b"GET / HTTP/1.1\r\n", 0),
        (GREETING, 8),
        (status, 9),
        (status + status[8:] * 20, 9),
        (GREETING + framed(bytes(100_000))[:5000], 9),
        (GREETING + request(pb, poll={"generation": 1}), 8),
        (GREETING + request(pb, register_trainer={"ring_fd": 0}), 0),
        (trace, 0),
        (trace, 9),
    ]
    # These hang up before it can greet them, which is what ends nng's own listener.
    pause(monitor.process)
    for _ in range(20):
        connect(rig).close()
    monitor.process.send_signal(signal.SIGCONT)
    # Had each failed greeting paused admission for 100 ms, as in nng, this would time out.
    for n in range(count):
        sent, awaited = stages[n % len(stages)]
        with connect(rig) as peer:
            peer.sendall(sent)
            while awaited:
                piece = peer.recv(awaited)
                assert piece
                awaited -= len(piece)


def test_ten_thousand_aborted_connections_and_peers_that_never_greet_or_read(rig, pb):
    """Together, so that the ten seconds until those two are dropped are not spent idle."""
    monitor = Watched(rig)
    trainer = Unruly(rig, 0)
    trainer.begin("work", 1)
    with connect(rig) as silent, connect(rig) as deaf:
        deaf.sendall(GREETING + request(pb, start_trace={"last_ns": 10**12}))
        deaf.settimeout(0.5)
        with pytest.raises(TimeoutError):
            deaf.sendall(request(pb, get_status={}) * 200_000)
        abort_at_every_stage(rig, pb, monitor, 10_000)
        trainer.leave()
        assert kept_and_lost(rig.trace("--last", "1h")) == ({0: trainer.made}, {})
        until(monitor.is_idle, TIMEOUT_S)
        assert len(read_to_end(silent)) == 8
    monitor.assert_leaks_nothing()


def test_a_trace_that_is_not_read_holds_a_bounded_number_of_exited_trainers(rig, pb):
    monitor = Watched(rig, "--keep-exited", "1ms")
    reader = IdleReader(rig, pb)
    rig.call(script("for r in range(2100): assert rankscope.register(rank=r, timeout=60)"))
    until(lambda: len(rig.ps()) == 2048, TIMEOUT_S)
    reader.finish()
    assert reader.page.trainers == 2048
    assert "52 trainer(s) are missing" in reader.page.notes[-1]
    assert rig.ps() == []
    monitor.assert_leaks_nothing()


def limit_descriptors(process, limit):
    hard = resource.prlimit(process.pid, resource.RLIMIT_NOFILE)[1]
    resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (limit, hard))


def assert_does_not_spin(process):
    """A loop that spins has work at every turn, and so is always ready to run."""

    def sleeps_throughout():
        before = stat_field(process, 14) + stat_field(process, 15)
        time.sleep(0.3)
        return stat_field(process, 14) + stat_field(process, 15) - before <= 2

    until(sleeps_throughout, TIMEOUT_S)


def test_a_monitor_with_no_descriptor_at_all_does_not_spin_and_recovers(rig):
    rig.env["KINETO_IPC_SOCKET_DIR"] = str(rig.folder)
    monitor = Watched(rig, "--dynolog=0", *metrics.ANY_PORT)
    metrics_port = metrics.port_of(monitor.process)
    dyno_port = int(re.search(r"answered on port (\d+)", monitor.process.log())[1])
    early = Unruly(rig, 0)
    limit_descriptors(monitor.process, 3)
    with ExitStack() as peers:
        for _ in range(3):
            peers.enter_context(connect(rig))
            for port in (metrics_port, dyno_port):
                peers.enter_context(socket.create_connection(("127.0.0.1", port)))
        late = Unruly(rig, 1, waits=False)
        early.do("marks", 1000)
        until(lambda: "out of descriptors" in monitor.process.log(), TIMEOUT_S)
        assert_does_not_spin(monitor.process)
    limit_descriptors(monitor.process, 1024)
    late.await_registration()
    late.do("marks", 10)
    assert dyno.call(dyno_port, "getStatus")["status"] == 1
    until(lambda: metrics.values(metrics_port, "rankscope_trainers") == [2], TIMEOUT_S)
    early.leave(), late.leave()
    assert kept_and_lost(rig.trace("--last", "1h")) == ({0: 1000, 1: 10}, {})
    monitor.assert_leaks_nothing()


def test_a_trainer_that_comes_when_descriptors_are_short_waits_and_then_gets_every_probe(rig):
    monitor = Watched(rig, bpf=True)
    features = rig.cli("doctor").stdout
    until(monitor.is_idle)
    # Enough for its socket and its ring, and not for the probes' links.
    limit_descriptors(monitor.process, descriptors(monitor.process) + 6)
    trainer = Unruly(rig, 0, waits=False)
    until(lambda: "out of descriptors" in monitor.process.log(), TIMEOUT_S)
    assert not held_ids(monitor.process, "link_id")
    limit_descriptors(monitor.process, 4096)
    trainer.await_registration()
    monitor.note_probes()
    trainer.begin("work", 1)
    until(lambda: select_records(rig.trace("--last", "1h"), "OffCpu", unfinished=None), TIMEOUT_S)
    trainer.leave()
    assert rig.cli("doctor").stdout == features
    assert kept_and_lost(rig.trace("--last", "1h")) == ({0: trainer.made}, {})
    monitor.assert_leaks_nothing()
