"""What the Ascend runtime reports to the agent, through the slots and the legacy callback."""

import signal
from collections import Counter
from pathlib import Path

import pytest

from support.captures import CAPTURES, as_set, decode, prof
from support.prof_job import make_job
from support.rig import MS, length, select_records, until

FORMS = ["slots", "tags", "operations"]

# A trainer that plays the runtime. Its device's counter is the host's.
RUNTIME = """
import ctypes, struct
from ctypes import c_size_t as size
lib = ctypes.CDLL(os.path.dirname(rankscope.__file__) + "/librankscope-agent.so")
lib.rankscope_report_hash.restype = ctypes.c_uint64
def stamp(): return time.clock_gettime_ns(time.CLOCK_MONOTONIC_RAW)
def hashed(text): return lib.rankscope_report_hash(text.encode(), size(len(text)))
def name_type(level, number, text):
    assert not lib.rankscope_report_type(level, number, text.encode(), size(len(text)))
def head(level, number):
    return struct.pack("<HHII4x", 0x5A5A, level, number, threading.get_native_id())
def call(level, number, begin, item=0, aging=1):
    record = head(level, number) + struct.pack("<QQQ", begin, stamp(), item)
    assert not lib.rankscope_report_api(aging, record)
def compact(number, payload, aging):
    record = head(5000, number) + struct.pack("<Q", stamp()) + payload.ljust(40, b"\\0")
    assert not lib.rankscope_report_compact(aging, record, 64)
def launch(op, stream, task, track_aging=1, call_aging=1):
    begin = stamp()
    compact(802, struct.pack("<2xHH2xQQ", stream, task, 66, hashed("binary")), track_aging)
    call(10000, 5, begin, hashed(op), call_aging)
def set_device_clock():
    clock = struct.pack("<QIIQQq", 40, 0, 0, 10**9, stamp(), time.time_ns())
    assert not lib.rankscope_device_clock(clock)
def run(stream, task):
    def edge(n): return struct.pack("<HHHHQ48x", n | n << 6, 0x6BD3, stream, task, stamp() + 10**6)
    log = edge(0) + edge(1)
    assert not lib.rankscope_device_buffer(1, 0, log, size(len(log)))
    assert not lib.rankscope_device_buffer(1, 0, None, size(0))
def flush():
    while lib.rankscope_flush(60000): time.sleep(0.02)
"""


def runtime(rig, source):
    return rig.trainer(RUNTIME + source)


def through(rig, form, folder):
    return rig.run([rig.prefix / "tests/programs/reporter", form, folder]).records


def recent(rig):
    return rig.trace("--last", "600s")


def names(records, kind):
    return Counter(r["name"] for r in select_records(records, kind))


@pytest.mark.unsanitized
@pytest.mark.parametrize("name", CAPTURES)
def test_a_real_captures_reports_give_the_activities_of_its_files(rig, name):
    expected = as_set(decode(rig, prof(name))[0])
    assert expected
    for form in ("slots", FORMS[1 + CAPTURES.index(name) % 2]):
        assert as_set(through(rig, form, prof(name))) == expected, form


@pytest.mark.slow
def test_reports_of_graphs_collectives_and_markers_give_the_activities_of_their_files(rig):
    [capture] = make_job(ranks=1)
    capture.rank = -1
    capture.write(rig.folder / "PROF_job")
    expected = as_set(decode(rig, "PROF_job")[0])
    assert expected.total() > 100
    for form in FORMS:
        assert as_set(through(rig, form, "PROF_job")) == expected, form


@pytest.mark.slow
def test_names_the_id_mode_and_loaded_graphs_reach_a_late_and_a_restarted_monitor(rig):
    trainer = runtime(
        rig,
        """
name_type(20000, 1, "aclEarly")
for piece in (b"20000_2:aclBy", b"Buffer\\n"):
    assert not lib.rankscope_device_buffer(12, 0, piece, size(len(piece)))
compact(804, b"\\1", 0)
set_device_clock()
launch("loaded", 3000, 1, track_aging=0, call_aging=0)
launch("captured", 3000, 2, track_aging=0)
launch("unseen", 3000, 3)
say()
while hear():
    flush()
    call(20000, 1, stamp())
    call(20000, 2, stamp())
    run(3000, 1)
    run(3000, 2)
    flush()
    say()
""",
    )
    trainer.hear()
    for launches in (2, 0):
        monitor = rig.serve()
        until(rig.ps, timeout=60)
        trainer.tell()
        trainer.hear(timeout=90)
        records = until(lambda: (r := recent(rig)) and names(r, "Kernel").total() == 2 and r, 60)
        assert names(records, "Kernel") == {"loaded": 1, "captured": 1}
        assert {k["streamId"] for k in select_records(records, "Kernel")} == {3000}
        assert names(records, "API") == Counter(aclEarly=1, aclByBuffer=1, launch=launches)
        assert {g["source"] for g in select_records(records, "Gap")} <= {"restart"}
        monitor.send_signal(signal.SIGKILL)
        monitor.wait()


@pytest.mark.unsanitized
def test_graphs_past_the_limit_are_a_gap_and_leave_no_stale_name_after_a_restart(rig):
    trainer = runtime(
        rig,
        """
set_device_clock()
launch("replaced", 1, 1, track_aging=0, call_aging=0)
filler = head(5000, 801) + bytes(48)
for _ in range(160_000): lib.rankscope_report_compact(0, filler, 64)
say()
hear()
flush()
launch("current", 1, 1, track_aging=0, call_aging=0)
flush()
say()
hear()
run(1, 1)
flush()
say()
hear()
""",
    )
    trainer.hear(timeout=60)
    for restart in (True, False):
        monitor = rig.serve()
        trainer.tell()
        trainer.hear(timeout=90)
        if restart:
            assert 2000 < select_records(recent(rig), "Gap", source="names")[0]["lost"] < 3000
            monitor.send_signal(signal.SIGKILL)
            monitor.wait()
    records = until(lambda: select_records(r := recent(rig), "DeviceTask") and r, 60)
    assert not select_records(records, "Kernel")
    assert sum(gap["lost"] for gap in select_records(records, "Gap", source="names")) > 160_000


@pytest.mark.unsanitized
def test_names_given_to_a_full_ring_resolve_and_precede_its_records_after_a_sigkill(rig):
    monitor = rig.serve()
    trainer = runtime(
        rig,
        """
say(rankscope.register(timeout=60))
hear()
record = head(20000, 1) + struct.pack("<QQQ", stamp(), stamp(), 0)
for _ in range(80_000): lib.rankscope_report_api(1, record)
name_type(20000, 1, "aclLate")
os.kill(os.getpid(), signal.SIGKILL)
""",
    )
    assert trainer.hear(timeout=90)
    monitor.send_signal(signal.SIGSTOP)
    until(lambda: Path(f"/proc/{monitor.pid}/stat").read_text().split()[2] == "T")
    trainer.tell()
    trainer.wait()
    monitor.send_signal(signal.SIGCONT)
    until(lambda: rig.ps()[0]["state"] == "exited", timeout=60)
    lost = rig.ps()[0]["lost"]
    records = rig.trace("--last", "600s", "--kinds", "API")
    assert lost and names(records, "API") == {"aclLate": 80_000 - lost}


def test_threads_and_a_forked_child_report_whole_records_with_their_parents_names(rig):
    rig.serve()
    trainer = runtime(
        rig,
        """
assert rankscope.register(timeout=60)
name_type(20000, 1, "aclInherited")
def work(number):
    for task in range(300): launch(f"op{number}", number, task)
    ids[f"op{number}"] = threading.get_native_id()
ids = {}
threads = [threading.Thread(target=work, args=(n,)) for n in range(8)]
for thread in threads: thread.start()
child = os.fork()
if not child:
    assert rankscope.register(rank=1, timeout=60)
    call(20000, 1, stamp())
    marker = struct.pack("<QH10xII20xQQ20x", stamp(), 1, 7, os.getpid(), stamp(), stamp()) + b"mark"
    assert not lib.rankscope_report_additional(1, head(20500, 0) + marker, 16 + len(marker))
    flush()
    os._exit(0)
for thread in threads: thread.join()
assert os.waitpid(child, 0)[1] == 0
flush()
say([child, ids])
""",
    )
    child, ids = trainer.hear(timeout=120)
    records = until(lambda: select_records(r := recent(rig), "Marker", name="mark") and r, 60)
    assert select_records(records, "Marker", name="mark", pid=child, tid=child)
    assert not select_records(records, "Gap")
    [inherited] = select_records(records, "API", rank=1)
    assert (inherited["name"], inherited["pid"]) == ("aclInherited", child)
    calls = select_records(records, "API", rank=0, pid=trainer.pid)
    assert Counter((c["op"], c["tid"]) for c in calls) == dict.fromkeys(ids.items(), 300)


@pytest.mark.unsanitized
def test_a_counter_of_the_wrong_frequency_is_tied_to_the_wall_clock(rig):
    rig.serve()
    trainer = runtime(
        rig,
        """
assert rankscope.register(timeout=60)
raw = stamp
def stamp(): return raw() // 10 + 12345
counter = ctypes.CFUNCTYPE(ctypes.c_uint64)(stamp)
assert not lib.rankscope_reporter_clock(counter, ctypes.c_uint64(50_000_000))
call(20000, 1, stamp())
time.sleep(0.3)
before = time.time_ns()
call(20000, 2, stamp())
after = time.time_ns()
flush()
say([before, after])
""",
    )
    before, after = trainer.hear(timeout=120)
    [call] = select_records(recent(rig), "API", name="api 20000_2")
    assert before - 100 * MS < call["startNs"] <= call["endNs"] < after + 100 * MS


def test_finished_activities_are_checked_and_losses_at_the_source_are_gaps(rig):
    records = rig.run([rig.prefix / "tests/programs/finished"]).records
    [call], [kernel] = select_records(records, "API"), select_records(records, "Kernel")
    assert (call["name"], call["layer"], length(call)) == ("launch", "node", 1000)
    assert call["pid"] == call["tid"] > 1
    assert (kernel["name"], kernel["type"]) == ("k" * 4095, "KERNEL_AIVEC")
    assert (kernel["deviceId"], kernel["streamId"], kernel["correlationId"]) == (2, 3, 7)
    what = {"dataType": "FP16", "commName": "group", "algType": "RING", "count": 64}
    [collective] = select_records(records, "Communication", **what)
    assert not collective.get("pid") and not collective.get("tid")
    assert select_records(records, "Marker", name="host", domain="user.step", pid=call["pid"], id=5)
    assert select_records(records, "Marker", name="device", sourceKind="Device", streamId=3, pid=0)
    lost = Counter()
    for gap in select_records(records, "Gap"):
        lost[gap["source"]] += gap["lost"]
    assert lost == {"agent-damaged": 4, "device": 11}
