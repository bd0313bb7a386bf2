"""The timelines, read by Perfetto's own definitions, its UI, and HolisticTraceAnalysis."""

import json
import os
import random
from collections import defaultdict
from decimal import Decimal

import pytest
from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as perfetto

from support.browser import Perfetto
from support.rig import script
from support.synthetic.traces import EPOCH, TID, off_cpu, span, step

US = 1000
NASTY = 'a"b\\c\n\x1b[2J<img src=x>=1+1 "rank": 7 前向'
PEER = 80

pytestmark = pytest.mark.filterwarnings("ignore:The inplace keyword")  # HTA's use of pandas
slow_reader = pytest.mark.skipif(
    "sanitize" in os.environ.get("RANKSCOPE_BUILD", ""),
    reason="the plain build has given this reader the same bytes",
)


def export(rig, path, name):
    out = rig.path(f".{name}")
    rig.cli("export", path, "--format", name, "-o", out)
    return out


def tangle(count):
    """Spans that often share an edge, overlap without nesting, or have no length."""
    dice = random.Random(1)
    for n in range(count):
        start = 2000 * US + dice.randrange(300) * 1001
        kind = dice.choice(["marker", "communication"])
        yield span(kind, start, start + dice.randrange(30) * 1001, name=f"tangle {n}", tid=TID)


@pytest.fixture
def job(traces):
    """Ranks 2 and 10. The second wakes the first. The records are in no order."""
    wake = {"waker_pid": PEER, "waker_tid": PEER, "waker_comm": "peer"}
    first = [
        step(0, 0, 500 * US),
        step(1, 500 * US, 1000 * US),
        span("marker", 500 * US, 900 * US, name=NASTY, tid=TID),
        span("page_fault", 510 * US, 520 * US, tid=TID),
        span("api", 530 * US, 540 * US, name="launch", tid=TID, correlation_id=2**64 - 1),
        span("kernel", 550 * US, 560 * US, name="first", correlation_id=2**64 - 1),
        span("kernel", 560 * US, 570 * US, name="second", correlation_id=2**64 - 1),
        span("communication", 490 * US, 950 * US, name="all_reduce", tid=TID),
        off_cpu(600 * US, 800 * US, run_delay_ns=50 * US, holders=[(0, "", 5)], **wake),
        off_cpu(100 * US, 200 * US, waker_pid=1, waker_tid=1, waker_comm="init"),
        span("gap", 10 * US, 20 * US, source="kernel", lost=3),
        *tangle(300),
    ]
    random.Random(2).shuffle(first)
    second = [
        span("api", 5 * US, 9 * US, name="another launch", tid=PEER, correlation_id=1),
        span("kernel", 580 * US, 590 * US, name="stranger", correlation_id=2**64 - 1),
    ]
    return traces.write(
        traces.chunk(first[:150], rank=2),
        traces.chunk(second, rank=10, pid=PEER),
        traces.chunk(first[150:], rank=2),
        notes=["no memory events"],
    )


def spans_of(records):
    return sorted((r["kind"], r["startNs"], r["endNs"]) for r in records)


def read_perfetto(path):
    """The tracks, and the slices as a reader that sorts by time pairs them."""
    trace = perfetto.Trace.FromString(path.read_bytes())
    size = trace.ByteSize()
    trace.DiscardUnknownFields()
    assert trace.ByteSize() == size
    tracks, events, words = {}, [], {}
    for packet in trace.packet:
        if packet.sequence_flags & packet.SEQ_INCREMENTAL_STATE_CLEARED:
            words.clear()
        for field, entries in packet.interned_data.ListFields():
            words.update({(field.number, e.iid): e.ListFields()[1][1] for e in entries})
        if packet.HasField("track_descriptor"):
            tracks[packet.track_descriptor.uuid] = packet.track_descriptor
        elif packet.HasField("track_event"):
            event = packet.track_event
            found = {"type": event.type, "startNs": packet.timestamp, "endNs": packet.timestamp}
            found["track"] = tracks[event.track_uuid]
            if event.type != event.TYPE_SLICE_END:
                found.update(name=words[2, event.name_iid], kind=words[1, event.category_iids[0]])
                found["args"] = {words[3, a.name_iid]: a for a in event.debug_annotations}
            events.append(found)
    stacks = defaultdict(list)
    for event in sorted(events, key=lambda event: event["startNs"]):
        if event["type"] == perfetto.TrackEvent.TYPE_SLICE_BEGIN:
            stacks[event["track"].uuid].append(event)
        elif event["type"] == perfetto.TrackEvent.TYPE_SLICE_END:
            stacks[event["track"].uuid].pop()["endNs"] = event["startNs"]
    assert not any(stacks.values())
    return list(tracks.values()), [event for event in events if "name" in event]


def read_chrome(path):
    trace = json.loads(path.read_text(), parse_float=Decimal)
    spans = [event for event in trace["traceEvents"] if event["ph"] == "X"]
    for event in spans:
        event["startNs"] = trace["baseTimeNanoseconds"] + event["ts"] * 1000
        event.update(kind=event["args"]["kind"], endNs=event["startNs"] + event["dur"] * 1000)
    return spans


def test_perfetto_has_every_record_exactly_in_a_group_for_its_rank(rig, job):
    tracks, slices = read_perfetto(export(rig, job, "perfetto"))
    records = [s for s in slices if s["args"]]
    assert spans_of(records) == spans_of(rig.records(job))
    groups = {track.uuid: track.name for track in tracks if not track.parent_uuid}
    assert sorted(groups.values()) == [
        "notes: what this trace lacks",
        "rank 02 of demo, attempt 0 (n1, pid 70)",
        "rank 10 of demo, attempt 0 (n1, pid 80)",
    ]
    for record in records:
        group = groups[record["track"].parent_uuid or record["track"].uuid]
        assert int(group.split()[1]) == record["args"]["rank"].uint_value
    assert [s["name"] for s in slices if s["kind"] == "Note"] == [
        "rank 2 lost 3 record(s)",
        f"{job}: no memory events",
    ]


def test_chrome_has_every_record_exactly_and_its_rows_nest(rig, job):
    spans = read_chrome(export(rig, job, "chrome"))
    assert spans_of(spans) == spans_of(rig.records(job))
    assert {e["args"]["correlationId"] for e in spans if e["cat"] == "kernel"} == {str(2**64 - 1)}
    rows = defaultdict(list)
    for event in spans:
        rows[event["pid"], event["tid"]].append((event["startNs"], event["endNs"]))
    for row in rows.values():
        assert not [(a, b) for a in row for b in row if a[0] < b[0] < a[1] < b[1]]


def test_spans_that_fit_no_lane_become_instants_that_give_their_length(rig, traces):
    path = traces.of(*(span("marker", n, n + 1000, tid=TID) for n in range(300)))
    spans = read_chrome(export(rig, path, "chrome"))
    shapes = [(e["endNs"] - e["startNs"], e["args"].get("durationNs")) for e in spans]
    assert shapes == [(1000, None)] * 256 + [(0, 1000)] * 44


def test_names_stay_right_when_perfetto_starts_its_dictionaries_afresh(rig, traces):
    names = [f"{n:04}" * 250 for n in range(3000)]
    path = traces.of(*(span("marker", n, n + 1, name=name) for n, name in enumerate(names)))
    assert [s["name"] for s in read_perfetto(export(rig, path, "perfetto"))[1]] == names


def test_a_damaged_last_chunk_does_not_stretch_the_timeline(rig, traces):
    path = traces.of(step(0, 0, 9))
    path.write_bytes(path.read_bytes() + b"\x12\x02\xff\xff")
    spans = read_chrome(export(rig, path, "chrome"))
    assert spans_of(spans) == [("Gap", EPOCH, EPOCH), ("Marker", EPOCH, EPOCH + 9)]


@slow_reader
@pytest.mark.parametrize("name", ["perfetto", "chrome"])
def test_the_perfetto_ui_shows_stalls_under_steps_and_arrows(rig, job, chromium, name):
    with Perfetto(chromium, export(rig, job, name)) as ui:
        assert not ui.complaints()
        shown = ui.query(
            "SELECT ts - trace_start(), dur FROM slice"
            " WHERE category NOT IN ('Note', 'wakeup', 'launch') ORDER BY 1, 2"
        )
        records = rig.records(job)
        assert shown == sorted((r["startNs"] - EPOCH, r["endNs"] - r["startNs"]) for r in records)
        above = ui.query(
            "SELECT a.name FROM slice AS s, ancestor_slice(s.id) AS a"
            " WHERE s.name = 'PageFault' ORDER BY a.depth"
        )
        assert above == [("step 1" if name == "perfetto" else "ProfilerStep#1",), (NASTY,)]
        arrows = ui.query("""
            SELECT a.name, (a.ts - trace_start()) / 1000, b.name, parent.name FROM flow
            JOIN slice AS a ON a.id = slice_out JOIN slice AS b ON b.id = slice_in
            LEFT JOIN slice AS parent ON parent.id = b.parent_id ORDER BY b.ts""")
        assert arrows == [
            ("init wakes python", 199, "woken", "OffCpu: sleeping"),
            ("launch", 530, "first", None),
            ("launches", 530, "second", None),
            ("peer wakes python", 750, "woken", "OffCpu: sleeping"),
        ]
        ui.page.get_by_text("rank 10 of demo").first.wait_for()


def test_a_wake_up_is_drawn_in_the_group_of_the_waker(rig, job):
    tracks, slices = read_perfetto(export(rig, job, "perfetto"))
    names = {track.uuid: track.name[:7] for track in tracks}
    wakes = [s for s in slices if " wakes " in s["name"]]
    assert {s["name"]: (names[s["track"].parent_uuid], s["track"].name) for s in wakes} == {
        "init wakes python": ("rank 02", "wake-ups by other processes"),
        "peer wakes python": ("rank 10", "thread 80: wake-ups"),
    }


def analysis_of(rig, path, out):
    from hta.trace_analysis import TraceAnalysis

    rig.cli("export", path, "--format", "chrome", "-o", out)
    return TraceAnalysis(trace_dir=str(rig.folder / "hta"))


def device_step(number, rank):
    """A step of 1000 us, whose MatMul takes 100 us more on each rank."""
    at = number * 1000
    work = [
        ("kernel", 100, 200 + 100 * rank, {"name": "MatMul"}),
        ("device_task", 500, 520, {"name": "MEMCPY_ASYNC", "type": "MEMCPY_ASYNC"}),
        ("device_task", 520, 600, {"name": "EVENT_WAIT", "type": "EVENT_WAIT"}),
        ("communication", 600, 800, {"name": "all_reduce"}),
    ]
    yield step(number, at * US, (at + 1000) * US)
    yield off_cpu((at + 90) * US, (at + 900) * US)
    for n, (kind, start, end, fields) in enumerate(work, 1):
        link = {"correlation_id": 10 * number + n}
        yield span("api", (at + n) * US, (at + n + 1) * US, name="launch", tid=TID, **link)
        yield span(kind, (at + start) * US, (at + end) * US, stream_id=5, **link, **fields)
    yield span("communication", (at + 4) * US, (at + 900) * US, name="host side", tid=TID, **link)


@slow_reader
@pytest.mark.slow
def test_hta_breaks_down_the_device_time_of_each_rank(rig, traces):
    chunks = [
        traces.chunk([r for n in range(3) for r in device_step(n, rank)], rank=rank, job=NASTY)
        for rank in range(3)
    ]
    analysis = analysis_of(rig, traces.write(*chunks, notes=["a note"]), "hta/")
    # It leaves out the last step, so its window runs from 100 to 1800 us.
    columns = ["rank", "compute_time(us)", "non_compute_time(us)", "idle_time(us)"]
    times = analysis.get_temporal_breakdown(visualize=False)[columns]
    assert sorted(times.values.tolist()) == [
        [0, 200, 440, 1060],
        [1, 400, 440, 860],
        [2, 600, 440, 660],
    ]
    types, kernels = analysis.get_gpu_kernel_breakdown(visualize=False)
    assert dict(zip(types.kernel_type, types["sum"])) == {
        "COMPUTATION": 1200,
        "COMMUNICATION": 1200,
        "MEMORY": 120,
    }
    last = kernels[kernels["rank"] == 2]
    assert dict(zip(last.name, last["sum (us)"])) == {
        "MatMul": 600,
        "ncclKernel_all_reduce": 400,
        "Memcpy MEMCPY_ASYNC": 40,
    }


@slow_reader
def test_hta_loads_the_single_file_of_a_real_run_without_a_device(rig):
    source = """
        rankscope.register(rank=5)
        for _ in range(4):
            with rankscope.collective("all_reduce"): time.sleep(0.002)
            rankscope.step()
    """
    path = rig.run(script(source)).path
    (rig.folder / "hta").mkdir()
    analysis = analysis_of(rig, path, "hta/t.json")
    assert analysis.t.get_ranks() == [5]
    assert analysis.t.get_iterations(5)[:3] == [0, 1, 2]
