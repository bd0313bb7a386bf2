"""What a trainer's calls record, who it is taken to be, and that nothing harms it."""

import json
import signal
import subprocess
import time

import pynng
import pytest

from support.needs import ROOT, need_root
from support.rig import (
    ALICE,
    MS,
    PYTHON,
    as_user,
    descriptors,
    length,
    script,
    select_records,
    steps,
    until,
)


def test_the_python_calls_give_the_documented_records(rig):
    source = """
        import gc
        assert rankscope.register(rank=3, job="demo")
        for _ in range(3):
            with rankscope.range("forward", domain="model"), rankscope.api("launch", 9): pass
            with rankscope.collective("all_reduce", count=4096, data_type="FP32", comm_name="dp"):
                pass
            with rankscope.collective("broadcast", comm_name="tp"): gc.collect()
            rankscope.step()
        rankscope.step(100)
        rankscope.mark("resumed")
        rankscope.step()
        rankscope.step(102)
        say(os.getpid())
    """
    result = rig.run(script(source))
    pid, records = json.loads(result.stdout), result.records
    assert {(r["job"], r["rank"], r["attempt"]) for r in records} == {("demo", 3, 0)}
    assert steps(records) == [0, 1, 2, 100, 101]
    first, second, *_ = select_records(records, "Marker", domain="step")
    assert first["endNs"] == second["startNs"]
    assert not select_records(records, "Marker", unfinished=True)
    forward = select_records(records, "Marker", name="forward", domain="model", pid=pid, tid=pid)
    assert [r["sourceKind"] for r in forward] == ["Host"] * 3
    assert len({r["id"] for r in forward}) == 3
    assert len(select_records(records, "API", name="launch", correlationId=9, tid=pid)) == 3
    reduces = select_records(records, "Communication", count=4096, dataType="FP32", commName="dp")
    assert [(r["name"], r["seq"], r["tid"]) for r in reduces] == [
        ("all_reduce", seq, pid) for seq in range(3)
    ]
    assert [r["seq"] for r in select_records(records, "Communication", commName="tp")] == [0, 1, 2]
    assert len(select_records(records, "Marker", domain="gc", name="generation 2")) >= 3
    assert [length(r) for r in select_records(records, "Marker", name="resumed")] == [0]


@pytest.mark.slow
def test_the_c_calls_from_many_threads_are_all_kept_or_counted(rig):
    result = rig.run([rig.prefix / "tests/programs/trainer", 4, 50_000])
    records = result.records
    work = select_records(records, "Marker", name="work", domain="c", job="c", rank=4)
    lost = sum(r["lost"] for r in select_records(records, "Gap", source="agent"))
    assert len(work) + lost == 200_000
    # A thread may have made all of its ranges while the ring was full.
    assert 4 - lost // 50_000 <= len({r["tid"] for r in work}) <= 4
    [outer] = select_records(records, "Marker", name="outer")
    [call] = select_records(records, "API", name="launch", correlationId=77)
    assert outer["startNs"] <= call["startNs"] <= outer["endNs"] <= call["endNs"]
    expected = {"count": 512, "algType": "RING", "deviceId": 2, "streamId": 9, "correlationId": 78}
    assert select_records(records, "Communication", name="all_gather", commName="tp", **expected)
    assert [r["ranks"] for r in select_records(records, "Group", commName="pp")] == [[0, 4]]
    assert [r.get("peer") for r in select_records(records, "Communication", name="send")] == [
        0,
        None,
    ]


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, ("default", 0, 0)),
        ({"RANK": "7", "SLURM_PROCID": "1", "SLURM_JOB_ID": "88"}, ("88", 7, 0)),
        ({"SLURM_PROCID": "2", "SLURM_RESTART_COUNT": "3", "RANK": "junk"}, ("default", 2, 3)),
        ({"TORCHELASTIC_RUN_ID": "r", "TORCHELASTIC_RESTART_COUNT": "1"}, ("r", 0, 1)),
        ({"TORCHELASTIC_RUN_ID": "none", "POD_NAME": "p", "RANK_ID": "5"}, ("p", 5, 0)),
        ({"RANKSCOPE_JOB": "j", "RANKSCOPE_ATTEMPT": "2", "SLURM_JOB_ID": "88"}, ("j", 0, 2)),
        ({"OMPI_COMM_WORLD_RANK": "4096"}, ("default", 4096, 0)),
    ],
)
def test_the_first_call_registers_as_the_launcher_says_and_loses_nothing(rig, env, expected):
    rig.serve()
    assert rig.trainer("rankscope.step()", env=env).wait() == 0
    [step] = rig.trace("--last", "10s", "--kinds", "Marker", "--filter", "Marker:step")
    assert (step["job"], step["rank"], step["attempt"]) == expected


@pytest.mark.parametrize("pause", [0, 0.3])
def test_a_call_before_register_leaves_no_trainer_with_the_wrong_name(rig, pause):
    rig.serve("--bpf", "auto")
    source = (
        f"rankscope.step(40); time.sleep({pause}); say(rankscope.register(3, 'demo', timeout=9))"
    )
    assert rig.call(script(source + "; rankscope.step()")).stdout == "true\n"
    assert [(t["job"], t["rank"]) for t in rig.ps()] == [("demo", 3)]
    assert steps(rig.trace("--last", "9s", "--ranks", "3")) == [40]


def test_importing_starts_nothing(rig):
    rig.serve()
    trainer = rig.trainer("import gc; gc.collect(); say(os.listdir('/proc/self/task')); hear()")
    assert len(trainer.hear()) == 1
    assert rig.ps() == []


def test_a_signal_during_a_collection_is_not_swallowed(rig):
    source = """
        import gc
        rankscope.register()
        heap = [[] for _ in range(1_000_000)]
        signal.signal(signal.SIGALRM, lambda *_: sys.exit(7))
        signal.setitimer(signal.ITIMER_REAL, 0.002)
        gc.collect()
        time.sleep(1)
    """
    assert select_records(rig.run(script(source), status=7).records, "Marker", domain="gc")


def test_python_shares_the_agent_that_c_code_has_loaded(rig):
    source = f"""if True:
        import ctypes
        agent = ctypes.CDLL("{ROOT}/build/lib/librankscope-agent.so")
        agent.rankscope_step()
        import rankscope
        rankscope.step()
        agent.rankscope_step()
    """
    assert steps(rig.run([PYTHON, "-c", source]).records) == [0, 1, 2]


@pytest.mark.slow
def test_the_agent_finds_a_late_and_a_restarted_monitor_and_keeps_its_counters(rig):
    trainer = rig.trainer("""
        say(rankscope.register())
        while True:
            with rankscope.collective("all_reduce"): time.sleep(0.005)
            rankscope.step()
    """)
    assert trainer.hear() is False
    for ending in (signal.SIGKILL, signal.SIGTERM, None):
        monitor = rig.serve()
        [listed] = until(rig.ps, timeout=2)
        assert listed["pid"] == trainer.pid
        if ending:
            until(lambda: steps(rig.trace("--last", "1s")))
            monitor.send_signal(ending)
            monitor.wait()
            time.sleep(0.3)
    records = rig.trace("--last", "60s")
    numbers = steps(records)
    assert numbers == list(range(numbers[0], numbers[0] + len(numbers)))
    last_step = select_records(records, "Marker", domain="step", unfinished=None)[-1]
    assert [
        r["seq"]
        for r in select_records(records, "Communication")
        if last_step["startNs"] <= r["startNs"] < last_step["endNs"]
    ] == [last_step["id"]]
    # What the earlier monitors took is counted, and what happened between them is there.
    [gap] = select_records(records, "Gap")
    assert gap["source"] == "restart"
    assert select_records(records, "Marker", domain="step")[0]["startNs"] <= gap["endNs"]


@pytest.mark.parametrize("state", ["absent", "stopped", "stopped later", "killed later"])
@pytest.mark.slow
def test_a_trainer_runs_on_whatever_becomes_of_the_monitor(rig, state):
    monitor = None if state == "absent" else rig.serve(bpf=False)
    if state == "stopped":
        monitor.send_signal(signal.SIGSTOP)
    source = """
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        say(rankscope.register(timeout=0.3 if sys.argv[1] == "stopped" else 10))
        hear()
        for _ in range(100_000):
            with rankscope.range("a name long enough to fill the ring"): pass
            rankscope.step()
        if not os.fork():
            rankscope.mark("child")
            sys.exit()
        say(os.wait()[1])
    """
    trainer = rig.start([*script(source), state], stderr=subprocess.PIPE)
    assert trainer.hear() is state.endswith("later")
    if state.endswith("later"):
        monitor.send_signal(signal.SIGSTOP if state == "stopped later" else signal.SIGKILL)
    trainer.tell()
    assert trainer.hear() == 0
    assert trainer.wait(timeout=30) == 0
    assert trainer.stderr.read() == b""


def test_the_last_records_of_a_killed_trainer_are_in_the_flight_recorder(rig):
    monitor = rig.serve()
    rig.ps()
    before = descriptors(monitor)
    trainer = rig.trainer("""
        say(rankscope.register())
        if not os.fork(): time.sleep(5); os._exit(0)
        hear()
        for _ in range(50): rankscope.step()
        with rankscope.range("last words"): pass
        with rankscope.collective("all_reduce"): os.kill(os.getpid(), signal.SIGKILL)
    """)
    trainer.hear()
    # It has no chance to read before the trainer is dead.
    monitor.send_signal(signal.SIGSTOP)
    trainer.tell()
    assert trainer.wait() == -signal.SIGKILL
    monitor.send_signal(signal.SIGCONT)
    records = rig.trace("--last", "2s")
    assert steps(records) == list(range(50))
    assert select_records(records, "Marker", name="last words", unfinished=None)
    assert select_records(records, "Communication", name="all_reduce", unfinished=True)
    assert select_records(records, "Marker", domain="step", id=50, unfinished=True)
    # Although its child lives on.
    assert [(t["state"], t["step"]) for t in rig.ps()] == [("exited", 50)]
    until(lambda: descriptors(monitor) <= before)


@pytest.mark.slow
def test_a_trainer_that_closes_every_descriptor_finds_its_files_untouched(rig):
    rig.serve()
    source = """
        rankscope.register()
        os.closerange(3, 100)
        files = [open(f"{n}.out", "w+") for n in range(8)]
        for _ in range(60_000): rankscope.mark("a name long enough to ask for a drain")
        time.sleep(2)
        rankscope.step()
        say([os.fstat(file.fileno()).st_size for file in files])
    """
    assert json.loads(rig.call(script(source)).stdout) == [0] * 8
    assert steps(rig.trace("--last", "10s")) == [0]


def test_a_trainer_that_calls_exec_stays_one_trainer(rig):
    again = "import rankscope; rankscope.step(7); rankscope.step()"
    source = (
        f"rankscope.step(); rankscope.flush(); os.execv(sys.executable, ['p', '-c', '{again}'])"
    )
    result = rig.run(script(source))
    assert steps(result.records) == [0, 7]
    assert "of 1 trainer," in result.stderr


def test_a_trainer_under_a_small_file_size_limit_is_not_killed(rig):
    rig.serve()
    program = [rig.prefix / "tests/programs/trainer", 1, 10]
    assert rig.call(["sh", "-c", 'ulimit -f 8; exec "$@"', "sh", *program]).stdout == "false\n"


@pytest.mark.parametrize("lacking", ["CAP_SYS_PTRACE", "pidfd"])
def test_a_monitor_that_cannot_take_the_ring_is_handed_it(rig, lacking):
    need_root()
    if lacking == "pidfd":
        rig.serve(wrapper=[rig.prefix / "tests/programs/without_pidfd"])
    else:
        rig.serve(wrapper=["setpriv", "--bounding-set=-sys_ptrace"])
    source = "rankscope.step(); rankscope.step()"
    assert rig.trainer(source, **as_user(ALICE)).wait() == 0
    until(lambda: [t["state"] for t in rig.ps()] == ["exited"])
    assert steps(rig.trace("--last", "10s")) == [0, 1]


def test_the_agent_needs_only_libc_and_speaks_to_a_stock_nng_server(rig, pb):
    library = rig.prefix / "lib/librankscope-agent.so"
    needed = rig.call(
        ["readelf", "-d", rig.prefix / "lib/rankscope/python/rankscope" / library.name]
    )
    assert {line.split("[")[1][:6] for line in needed.stdout.splitlines() if "NEEDED" in line} <= {
        "libc.s",
        "ld-lin",
    }
    with pynng.Rep0(listen=f"ipc://{rig.socket}", recv_timeout=10_000) as server:
        trainer = rig.trainer("say(rankscope.register(rank=6, job='peer', timeout=10)); hear()")
        request = pb.control.Request.FromString(server.recv()).register_trainer
        assert (request.job, request.rank, request.HasField("ring_fd")) == ("peer", 6, True)
        server.send(pb.control.Response(registered={}).SerializeToString())
        assert trainer.hear() is True


def test_live_device_buffers_arrive_on_the_wall_clock_beside_the_markers(rig):
    rig.serve()
    trainer = rig.trainer("""
        import struct
        from rankscope import device
        device.set_clock(1, 100_000_000, 0, zero := time.time_ns())
        say(rankscope.register())
        hear()
        with rankscope.range("kernel"):
            for edge in (0, 1):
                ticks = (time.time_ns() - zero) // 10
                record = struct.pack("<BxH2xHQI44x", edge * 17, 0x6BD3, 5, ticks, 2)
                for byte in record: device.send(device.Channel.HWTS, bytes([byte]), 1)
                time.sleep(0.01)
        say()
        hear()
    """)
    trainer.hear()
    trainer.tell()
    trainer.hear()
    records = rig.trace("--last", "5s")
    [marker] = select_records(records, "Marker", name="kernel")
    [task] = select_records(records, "DeviceTask", deviceId=1, streamId=2, taskId=5)
    assert marker["startNs"] - 1000 <= task["startNs"] <= task["endNs"] - 10 * MS
    assert task["endNs"] <= marker["endNs"]


def test_a_ring_that_a_new_monitor_cannot_get_is_reported(rig):
    monitor = rig.serve()
    rig.trainer("rankscope.register(); os.closerange(3, 100); say(); hear()").hear()
    monitor.kill()
    monitor.wait()
    rig.serve()
    assert [t["lost"] for t in until(rig.ps)] == [1]
    assert "are missing; see the monitor" in rig.cli("trace", "--last", "1s", "-o", "t.pb").stderr


@pytest.mark.slow
def test_a_new_monitor_decodes_a_full_ring_of_device_bytes_and_what_follows(rig):
    monitor = rig.serve()
    trainer = rig.trainer("""
        import struct
        from rankscope import device
        def tasks(stream):
            records = [(n % 2 | n << 6, 0x6BD3, stream, n // 2, n + 1) for n in range(16)]
            data = b"".join(struct.pack("<HHHHQ48x", *record) for record in records)
            return device.send(device.Channel.STARS, data)
        device.set_clock(0, 10**9, 0, time.time_ns())
        say(rankscope.flush(9))
        hear()
        sent = 0
        while tasks(1): sent += 8
        say(sent)
        rankscope.flush(60)
        say(tasks(2))
    """)
    trainer.hear()
    monitor.kill()
    monitor.wait()
    trainer.tell()
    sent = trainer.hear()
    rig.serve()
    assert trainer.hear()
    trainer.wait()
    records = rig.trace("--last", "60s")
    assert [len(select_records(records, "DeviceTask", streamId=s)) for s in (1, 2)] == [sent, 8]


@pytest.mark.slow
def test_one_range_object_serves_two_threads(rig):
    source = """
        wait, ids = rankscope.range("wait"), []
        def hold(seconds):
            ids.append(threading.get_native_id())
            with wait: time.sleep(seconds)
        threads = [threading.Thread(target=hold, args=(seconds,)) for seconds in (0.5, 1)]
        for thread in threads: thread.start(); time.sleep(0.02)
        for thread in threads: thread.join()
    """
    first, second = select_records(rig.run(script(source)).records, "Marker", name="wait")
    assert first["startNs"] < second["startNs"] < first["endNs"] < second["endNs"]
