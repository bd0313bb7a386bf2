"""Real BPF events from real processes."""

import json
import os
import shutil
import struct
import subprocess
import time
from pathlib import Path

import pytest

from support.cgroups import cgroup
from support.needs import ROOT, need, need_program
from support.process_resources import held_ids
from support.rig import ALICE, MS, as_user, length, script, select_records, steps, until

pytestmark = pytest.mark.slow

KERNEL_KINDS = {"OffCpu", "PageFault", "Swap", "Compaction", "Reclaim", "Irq", "Sum", "Exit"}
SLEEPER = """
    say(rankscope.register())
    while True:
        time.sleep(0.01)
        rankscope.step()
"""


def bpftool(*arguments):
    command = [need_program("bpftool"), "-j", *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def maps_of(monitor):
    held = held_ids(monitor, "map_id")
    return {m["name"]: m["id"] for m in bpftool("map", "show") if m["id"] in held}


def dump(map_id):
    entries = [entry["formatted"] for entry in bpftool("map", "dump", "id", map_id)]
    return {entry["key"]: entry["value"] for entry in entries}


def cold_file(rig, megabytes):
    path = rig.path(".data")
    with path.open("wb") as file:
        file.write(os.urandom(1 << 20) * megabytes)
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    system = subprocess.run(["stat", "-fc%T", path], capture_output=True, text=True).stdout
    need(system.strip() != "tmpfs", "/tmp on a disk")
    return path


def test_twenty_trainers_of_two_jobs_fill_all_rings_and_get_only_their_own_events(rig):
    monitor = rig.serve(bpf=True)
    bystander = rig.start(["sh", "-c", "while :; do sleep 0.01; done"])
    pids = {}
    for job in ("one", "two"):
        for rank in range(10):
            trainer = rig.trainer(SLEEPER, env={"RANKSCOPE_JOB": job, "RANK": str(rank)})
            assert trainer.hear()
            pids[job, rank] = trainer.pid

    listed = rig.ps()
    assert {(t["job"], t["rank"]): t["pid"] for t in listed} == pids
    maps = maps_of(monitor)
    names = {"proc_filter_map", "kernel_filter_m", "trace_cfg_map"}
    assert names | {f"osprobe_map_{n}" for n in range(16)} <= set(maps)
    followed = dump(maps["proc_filter_map"])
    assert {pid: owner["rank"] for pid, owner in followed.items()} == {
        pid: rank for (_, rank), pid in pids.items()
    }
    assert bystander.pid not in followed

    records = rig.trace("--duration", "1s")
    assert not select_records(records, "Gap")
    assert all(r["pid"] == pids[r["job"], r["rank"]] for r in records)
    with_events = {r["pid"] for r in select_records(records, "OffCpu", unfinished=None)}
    assert with_events == set(pids.values())
    # The kernel's own count of the bytes that each lease has put in its ring.
    leases = dump(maps["lease_map"]).values()
    assert {lease["ring"] for lease in leases if lease["produced"]} == set(range(16))
    assert {t["ring"] for t in listed} == set(range(16))


def test_a_trainer_gets_a_ring_to_itself_again_once_there_are_sixteen(rig):
    rig.serve(bpf=True)
    trainers = [rig.trainer(SLEEPER, env={"RANK": str(rank)}) for rank in range(18)]
    for trainer in trainers:
        trainer.hear()
    rings = {t["pid"]: t["ring"] for t in rig.ps()}
    alone = [t for t in trainers if list(rings.values()).count(rings[t.pid]) == 1]
    for trainer in alone[:2]:
        trainer.kill()
    until(lambda: sum(t["state"] == "exited" for t in rig.ps()) == 2)
    assert sorted(t["ring"] for t in rig.ps() if t["state"] != "exited") == list(range(16))
    assert len({r["pid"] for r in rig.trace("--duration", "300ms", "--kinds", "OffCpu")}) == 16


def test_a_sleep_is_an_off_cpu_span_of_its_length_on_the_markers_clock(rig, bpf):
    source = """
        rankscope.register()
        before = time.time_ns()
        with rankscope.range("nap"):
            time.sleep(0.05)
        say([before, time.time_ns(), os.getpid()])
    """
    result = rig.run(script(source))
    before, after, pid = json.loads(result.stdout)
    [nap] = select_records(result.records, "Marker", name="nap")
    [span] = [
        r
        for r in select_records(result.records, "OffCpu", tid=pid, state="sleeping")
        if r["startNs"] >= nap["startNs"] and length(r) > 10 * MS
    ]
    assert before - 1000 <= nap["startNs"] <= span["startNs"]
    assert span["endNs"] <= nap["endNs"] <= after + 1000
    assert 49.5 * MS <= length(span) <= length(nap)
    assert (span["pid"], span["comm"]) == (pid, "python3")
    assert span["runDelayNs"] < length(span) - 49 * MS


def test_every_thread_and_worker_is_followed_including_those_from_before(rig):
    rig.serve(bpf=True)
    trainer = rig.trainer("""
        import subprocess
        def naps(ids):
            ids.append(threading.get_native_id())
            while True: time.sleep(0.01)
        ids, loop = [], ["sh", "-c", "while :; do sleep 0.01; done"]
        threading.Thread(target=naps, args=(ids,)).start()
        old = subprocess.Popen(loop)
        rankscope.register(rank=5)
        threading.Thread(target=naps, args=(ids,)).start()
        new = os.fork() or naps([])
        time.sleep(0.1)
        say([*ids, old.pid, new])
        hear()
    """)
    tids = trainer.hear()
    records = rig.trace("--duration", "500ms", "--kinds", "OffCpu")
    assert set(tids) <= {r["tid"] for r in select_records(records, "OffCpu", unfinished=None)}
    assert "sleep" in {r["comm"] for r in select_records(records, "OffCpu")}
    assert [t["rank"] for t in rig.ps()] == [5]


def test_a_cold_mapped_file_shows_a_page_fault_for_each_major_fault(rig, bpf):
    source = f"""
        import mmap, resource
        file = open("{cold_file(rig, 8)}", "rb")
        pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        pages.madvise(mmap.MADV_RANDOM)
        rankscope.register()
        def faults():
            usage = resource.getrusage(resource.RUSAGE_THREAD)
            return usage.ru_majflt, usage.ru_majflt + usage.ru_minflt
        with rankscope.range("read"):
            before = faults()
            for offset in range(0, len(pages), 32768):
                pages[offset]
            after = faults()
        say([after[0] - before[0], after[1] - before[1]])
    """
    result = rig.run(script(source), "--detail", "full")
    major, total = json.loads(result.stdout)
    [read] = select_records(result.records, "Marker", name="read")
    faults = [
        r
        for r in select_records(result.records, "PageFault", tid=read["tid"])
        if read["startNs"] <= r["startNs"] <= read["endNs"]
    ]
    assert major >= 256
    assert total <= len(faults) <= total + 10
    assert not select_records(result.records, "Swap") + select_records(result.records, "Sum")


def test_a_small_memory_cgroup_shows_reclaim_on_its_own_rank(rig):
    rig.serve(bpf=True)
    source = f"""
        say(rankscope.register())
        hear()
        with open("{cold_file(rig, 128)}", "rb") as file:
            while file.read(1 << 20): pass
    """
    with cgroup("memory") as group:
        group.limit_memory(48 << 20)
        squeezed = rig.trainer(source, wrapper=group.wrapper, env={"RANK": "1"})
        free = rig.trainer(source, env={"RANK": "0"})
        for trainer in (squeezed, free):
            trainer.hear()
        trace = rig.start_trace("--duration", "60s", "--kinds", "Reclaim", "--detail", "full")
        for trainer in (squeezed, free):
            trainer.tell()
            assert trainer.wait() == 0
    reclaims = select_records(trace.finish(interrupt=True), "Reclaim")
    assert len(reclaims) >= 10
    assert {(r["rank"], r["pid"]) for r in reclaims} == {(1, squeezed.pid)}


def test_trace_cfg_map_is_the_union_of_the_requests_and_changes_back(rig):
    monitor = rig.serve("--scheduler", "off", "--memory", "off", bpf=True)
    trainer = rig.trainer(SLEEPER)
    trainer.hear()
    config = maps_of(monitor)["trace_cfg_map"]
    assert dump(config) == {0: 0, 1: 0, 2: 100_000, 3: 0}

    scheduler = rig.start_trace("--duration", "60s", "--kinds", "OffCpu")
    assert dump(config) == {0: 1, 1: 0, 2: 100_000, 3: 0}
    everything = rig.start_trace("--duration", "60s", "--detail", "full")
    assert dump(config) == {0: 1, 1: 1, 2: 0, 3: 0}
    everything.kill()
    until(lambda: dump(config) == {0: 1, 1: 0, 2: 100_000, 3: 0})
    assert select_records(scheduler.finish(interrupt=True), "OffCpu")
    assert dump(config) == {0: 0, 1: 0, 2: 100_000, 3: 0}

    quiet = rig.start_trace("--duration", "300ms", "--kinds", "Marker")
    assert dump(config) == {0: 0, 1: 0, 2: 100_000, 3: 0}
    assert steps(quiet.finish())
    past = rig.start_trace("--last", "200ms")
    assert not select_records(past.finish(), "OffCpu", tid=trainer.pid)
    assert "scheduler events are missing" in past.said


FAULTER = """
    import mmap
    def touch(pages):
        with mmap.mmap(-1, pages * 4096) as memory:
            for page in range(pages): memory[page * 4096] = 1
    say(rankscope.register())
    hear()
    for _ in range(20):
        touch(200)
        with rankscope.range("next", domain="dataloader"): touch(100)
        with rankscope.collective("all_reduce"): touch(50)
        import gc; gc.collect()
        touch(200)
        rankscope.step()
"""


def test_overlapping_requests_each_get_their_own_detail(rig):
    rig.serve(bpf=True)
    trainer = rig.trainer(FAULTER)
    trainer.hear()
    normal = rig.start_trace("--duration", "60s")
    full = rig.start_trace("--duration", "60s", "--detail", "full")
    trainer.tell()
    trainer.wait()
    in_full, summed = full.finish(interrupt=True), normal.finish(interrupt=True)

    each = select_records(in_full, "PageFault")
    sums, alone = select_records(summed, "Sum", of="PageFault"), select_records(summed, "PageFault")
    assert len(each) >= 20 * 550
    assert not select_records(in_full, "Sum") + select_records(in_full + summed, "Gap")
    assert all(length(r) >= 100_000 for r in alone)
    assert sum(r["count"] for r in sums) + len(alone) == len(each)
    assert sum(r["totalNs"] for r in sums) + sum(map(length, alone)) == sum(map(length, each))


def test_no_sum_crosses_a_step_loader_wait_collection_or_collective(rig, bpf):
    records = rig.run(script(FAULTER.replace("hear()", ""))).records
    spans = [r for r in records if r["kind"] in ("Marker", "Communication")]
    assert {r.get("domain") for r in spans} == {"step", "dataloader", "gc", None}
    boundaries = [r[edge] for r in spans for edge in ("startNs", "endNs")]
    sums = select_records(records, "Sum")
    assert not [s for s in sums if any(s["startNs"] < b < s["endNs"] for b in boundaries)]
    for wait in select_records(records, "Marker", domain="dataloader"):
        inside = [r for r in records if wait["startNs"] <= r["startNs"] < wait["endNs"]]
        summed = sum(r["count"] for r in select_records(inside, "Sum", of="PageFault"))
        assert 100 <= summed + len(select_records(inside, "PageFault")) <= 130


def test_the_probes_are_attached_only_while_there_is_a_trainer_and_leave_nothing(rig):
    monitor = rig.serve(bpf=True)
    maps = maps_of(monitor)
    assert not held_ids(monitor, "link_id")
    trainer = rig.trainer("say(rankscope.register()); os.fork(); hear()")
    trainer.hear()
    assert held_ids(monitor, "link_id")
    until(lambda: len(dump(maps["proc_filter_map"])) == 2)
    trainer.kill()
    until(lambda: not held_ids(monitor, "link_id"))
    until(lambda: not dump(maps["proc_filter_map"]) and not dump(maps["thread_map"]))
    trainer.tell()
    monitor.kill()
    until(lambda: not set(maps.values()) & {m["id"] for m in bpftool("map", "show")})


def test_a_stall_whose_thread_left_its_cpu_unseen_is_a_gap(rig):
    """No switch can be hidden at will, so the CPUs are told that such a thread runs on them."""
    maps = maps_of(rig.serve(bpf=True))
    trainer = rig.trainer("say(rankscope.register()); hear()")
    assert trainer.hear()
    owner = dump(maps["proc_filter_map"])[trainer.pid]
    running = [owner["rank"], owner["lease"], owner["generation"], 0, trainer.pid, trainer.pid]
    value = struct.pack("6I16xQ", *running, time.monotonic_ns())
    value = value.ljust(bpftool("map", "show", "id", maps["running_map"])["bytes_value"], b"\0")
    bpftool("map", "update", "id", maps["running_map"], "key", *bytes(4), "value", *value)
    gaps = until(lambda: rig.trace("--last", "1m", "--kinds", "Gap"))
    assert {gap["source"] for gap in gaps} == {"kernel"}


def test_a_user_process_cannot_pass_for_a_driver_thread(rig):
    monitor = rig.serve(bpf=True)
    rig.trainer(SLEEPER, env={"DEVICE_ID": "12"}).hear()
    entries = bpftool("map", "dump", "id", maps_of(monitor)["kernel_filter_m"])
    names = {bytes(int(byte, 16) for byte in e["key"]).rstrip(b"\0") for e in entries}
    assert names == {b"dev12_sq_send_w", b"dev12_sq_task"}
    impostor = rig.trainer("""
        open("/proc/self/comm", "w").write("dev12_sq_task")
        say()
        while True: time.sleep(0.005)
    """)
    impostor.hear()
    assert impostor.pid not in {r["pid"] for r in rig.trace("--duration", "300ms")}


def test_a_container_gets_no_driver_thread_by_naming_a_device(rig):
    monitor = rig.serve(bpf=True)
    rig.trainer(SLEEPER, wrapper=["unshare", "--pid", "--fork"], env={"DEVICE_ID": "12"}).hear()
    assert len(rig.ps()) == 1
    assert bpftool("map", "dump", "id", maps_of(monitor)["kernel_filter_m"]) == []


def test_driver_threads_go_to_who_uses_the_device_and_then_to_who_named_it(rig):
    names = maps_of(rig.serve("--device", "driver", bpf=True))["kernel_filter_m"]

    def ranks():
        entries = bpftool("map", "dump", "id", names)
        keys = [bytes(int(byte, 16) for byte in e["key"]).rstrip(b"\0") for e in entries]
        return {k: int(e["value"][0], 16) for k, e in zip(keys, entries) if k.endswith(b"task")}

    rig.trainer(SLEEPER, env={"RANK": "1", "DEVICE_ID": "3"}).hear()
    assert ranks() == {b"dev3_sq_task": 1}
    user = rig.trainer(
        "import npu; npu.open_device(3); rankscope.register(); hear()",
        env={
            "RANK": "2",
            "DEVICE_ID": "0",
            "LD_LIBRARY_PATH": str(ROOT / "build/tests/standins"),
            "PYTHONPATH": f"{rig.env['PYTHONPATH']}:{ROOT}/tests/support",
        },
    )
    until(lambda: ranks() == {b"dev3_sq_task": 2})
    user.tell()
    until(lambda: ranks() == {b"dev3_sq_task": 1})


@pytest.mark.parametrize("privileged", [False, True])
def test_a_setuid_program_is_not_followed(rig, privileged):
    rig.serve(bpf=True)
    need(not os.statvfs(rig.folder).f_flag & os.ST_NOSUID, "/tmp without nosuid")
    program = Path(shutil.copy("/bin/sleep", rig.folder / "napper"))
    program.chmod(0o4755 if privileged else 0o755)
    source = f"rankscope.register(); os.spawnl(os.P_WAIT, '{program}', 'napper', '0.1')"
    assert rig.trainer(source, **as_user(ALICE)).wait() == 0
    naps = select_records(rig.trace("--last", "10s"), "OffCpu", comm="napper", state="sleeping")
    assert bool(naps) != privileged


def test_without_bpf_rights_run_gives_the_rest_and_says_what_is_missing(rig):
    source = """
        from rankscope import device
        import struct
        device.set_clock(0, 50_000_000, 0, time.time_ns())
        for n, edge in enumerate((0, 1)):
            record = struct.pack("<HHHHQ48x", edge | n << 6, 0x6BD3, 3, 7, 100 + 50 * n)
            device.send(device.Channel.STARS, record)
        with rankscope.range("forward"): time.sleep(0.01)
        rankscope.step()
    """
    user = as_user(ALICE) if os.geteuid() == 0 else {}
    result = rig.run(script(source), **user)
    assert "kernel events (BPF) are missing: no right to use BPF" in result.stderr
    assert steps(result.records) == [0]
    assert select_records(result.records, "Marker", name="forward")
    assert [length(r) for r in select_records(result.records, "DeviceTask", taskId=7)] == [1000]
    assert not KERNEL_KINDS & {r["kind"] for r in result.records}
    # The file says so too, to whoever reads it later.
    assert "are missing" in rig.cli("export", result.path, "--format", "jsonl").stderr
    assert "MISSING  kernel events (BPF): no right" in rig.cli("doctor", **user).stdout
    assert "no right to use BPF" in rig.error("serve", "--bpf", "required", **user)
