"""Real Ascend captures, against what the vendor's tools made of the same bytes."""

import csv
import json
import shutil
import struct
from collections import Counter
from decimal import Decimal
from statistics import mean

import pytest

from support.captures import CAPTURES, as_set, decode, prof
from support.needs import capture
from support.rig import length, select_records
from support.vendor import ns, vendor_rows

pytestmark = pytest.mark.slow


def agrees(record, start, duration):
    pairs = [("startNs", "endNs")] + [("coreStartNs", "coreEndNs")] * ("coreStartNs" in record)
    return any(
        abs(record[a] - ns(start)) <= 200 and abs(record[b] - record[a] - ns(duration)) <= 2
        for a, b in pairs
    )


def replay(rig, folder):
    return rig.run([rig.command, "replay", folder]).records


def writable_copy(rig, name):
    copy = rig.path("")
    shutil.copytree(prof(name), copy, copy_function=shutil.copyfile)
    for folder in [copy, *copy.rglob("*/")]:
        folder.chmod(0o755)
    return copy


@pytest.mark.parametrize("name", CAPTURES)
def test_replay_gives_the_vendors_tasks_kernels_and_calls_and_decode_the_same(rig, name):
    folder = prof(name)
    records = replay(rig, folder)
    assert not select_records(records, "Gap")

    found = select_records(records, "Kernel") + select_records(records, "DeviceTask")
    tasks = {(r["streamId"], r["taskId"]): r for r in found}
    rows = vendor_rows(folder, "task_time")
    assert len(found) == len(tasks) == len(rows)
    for row in rows:
        task = tasks[int(row["stream_id"]), int(row["task_id"])]
        assert agrees(task, row["task_start(us)"], row["task_time(us)"]), (row, task)
        # These two columns have changed their meaning between the vendor's versions.
        assert row["kernel_name"] in ("N/A", task["name"], task.get("kernelName"))
        assert row["kernel_type"] in (task["type"], "AI_VECTOR_CORE")
        assert (task["kind"] == "Kernel") == row["kernel_type"].startswith(("KERNEL", "AI_V"))
        assert task["deviceId"] == int(row["Device_id"])

    calls = {r["correlationId"]: r for r in select_records(records, "API")}
    for row in vendor_rows(folder, "op_summary"):
        kernel = tasks[int(row["Stream ID"]), int(row["Task ID"])]
        assert (kernel["kind"], kernel["name"]) == ("Kernel", row["Op Name"])
        assert agrees(kernel, row["Task Start Time(us)"], row["Task Duration(us)"]), (row, kernel)
        assert kernel.get("opType", "N/A") == row["OP Type"]
        launch = calls[kernel["correlationId"]]
        assert (launch["name"], launch["op"]) == ("launch", row["Op Name"])
        assert launch["startNs"] < kernel["endNs"]

    statistics = vendor_rows(folder, "api_statistic")
    counts = Counter(r["name"] for r in select_records(records, "API"))
    assert counts == {row["API Name"]: int(row["Count"]) for row in statistics}
    for row in statistics:
        named = select_records(records, "API", name=row["API Name"])
        assert {r["layer"].lower() for r in named} == {row["Level"]}
        for column, measure in (("Min(us)", min), ("Avg(us)", mean), ("Max(us)", max)):
            assert abs(measure(map(length, named)) - ns(row[column])) <= 2, row

    assert as_set(decode(rig, folder)[0]) == as_set(records)


def test_all_kernels_of_the_910a_capture_match_to_the_tick(rig):
    folder = capture("910a-widedeep-hwts")
    with (folder / "profiler/output_timeline_data_1.txt").open() as file:
        rows = list(csv.reader(file))[1:]
    expected = Counter(
        (name, int(stream), round(Decimal(start) * 10**5) * 10, round(Decimal(ms) * 10**5) * 10)
        for name, stream, start, ms in rows
    )
    records = replay(rig, folder / "JOB3")
    kernels = select_records(records, "Kernel")
    assert len(kernels) == 2817
    assert Counter((r["name"], r["streamId"], r["startNs"], length(r)) for r in kernels) == expected
    decoded, said = decode(rig, folder)
    assert as_set(decoded) == as_set(records)
    assert "not from the wall clock" in said


def test_a_replay_is_in_the_recent_past_of_a_running_monitor_with_its_own_times(rig):
    rig.serve()
    rig.cli("replay", prof("310b-addcmul"), env={"RANK": "3", "RANKSCOPE_JOB": "again"})
    [kernel] = rig.trace("--last", "10s", "--kinds", "Kernel")
    assert (kernel["job"], kernel["rank"]) == ("again", 3)
    assert abs(kernel["startNs"] - 1713394568077174383) <= 200


@pytest.mark.parametrize(
    ("damage", "tasks_lost"),
    [
        (lambda data: data[:-20], 1),
        (lambda data: data[7:], 1),
        (lambda data: data[:6400] + b"junk!" + data[6400:], 0),
        (lambda data: data[:6410] + data[6464:], 1),
        (lambda data: data[:6400] + b"\xff" * 256 + data[6656:], 2),
        (lambda data: data[:6400] + data[6656:], 2),
        (lambda data: data[:-256], 2),
    ],
    ids=[
        "truncated",
        "first bytes gone",
        "misaligned",
        "record cut short",
        "overwritten",
        "taken out",
        "last records gone",
    ],
)
def test_a_damaged_real_log_costs_only_the_damaged_records(rig, damage, tasks_lost):
    whole = as_set(decode(rig, prof("910b-torch-relu"))[0])
    folder = writable_copy(rig, "910b-torch-relu")
    log = folder / "device_0/data/stars_soc.data.0.slice_0"
    log.write_bytes(damage(log.read_bytes()))
    for records in (decode(rig, folder)[0], replay(rig, folder)):
        [gap] = select_records(records, "Gap")
        assert (gap["source"], gap["lost"]) == ("stars", 4 if tasks_lost == 2 else 1)
        records.remove(gap)
        assert not as_set(records) - whole
        assert (whole - as_set(records)).total() == tasks_lost


def test_slices_join_in_numeric_order_wherever_they_are_cut(rig):
    folder = writable_copy(rig, "910b-pypto-ffts")
    for path in list(folder.rglob("*.slice_0")):
        data = path.read_bytes()
        size = len(data) // 12 + 1
        for number in range(12):
            path.with_suffix(f".slice_{number}").write_bytes(data[number * size :][:size])
    assert as_set(decode(rig, folder)[0]) == as_set(decode(rig, prof("910b-pypto-ffts"))[0])


def test_a_capture_without_its_host_files_gives_its_tasks_and_says_what_is_missing(rig):
    folder = writable_copy(rig, "910b-torch-relu")
    shutil.rmtree(folder / "host")
    records, said = decode(rig, folder)
    assert len(select_records(records, "DeviceTask")) == len(records) == 713
    assert "no task_track file" in said


def write_long_capture(folder, tasks):
    """More tasks than a decoder remembers, on ids that wrap, in more bytes than a ring holds."""
    host, device = folder / "host", folder / "device_0"
    for side, suffix in ((host, ""), (device, ".0")):
        (side / "data").mkdir(parents=True)
        info = {"platform_version": "5", "pid": "7", "CPU": [{"Frequency": "1000"}]}
        (side / f"info.json{suffix}").write_text(json.dumps(info))
        start = {"collectionTimeBegin": "1700000000000000", "clockMonotonicRaw": "0"}
        (side / f"start_info{suffix}").write_text(json.dumps(start))
        (side / f"host_start.log{suffix}").write_text("clock_monotonic_raw: 0\ncntvct: 0\n")
    (device / "dev_start.log.0").write_text("cntvct: 0\n")
    names = "".join(f"{n + 1}:op{n}\n" for n in range(7))
    (host / "data/unaging.additional.hash_dic.slice_0").write_text(names)
    calls, tracks, nodes, log = bytearray(), bytearray(), bytearray(), bytearray()
    for n in range(tasks):
        at, task = 20_000 * (n + 1), n & 0xFFFF
        calls += struct.pack("<HHII4xQQQ", 0x5A5A, 10000, 5, 7, at, at + 100, n % 7 + 1)
        tracks += struct.pack("<HHII4xQ2xHH2xQ24x", 0x5A5A, 5000, 802, 7, at + 50, 1, task, 66)
        nodes += struct.pack("<HHII4xQQ4xQ20x", 0x5A5A, 10000, 0, 7, at + 60, n % 7 + 1, n % 3 + 1)
        for edge in (0, 1):
            head = edge | (2 * n + edge) % 16 << 6
            log += struct.pack("<HHHHQ48x", head, 0x6BD3, 1, task, at // 20 + 100 + edge)
    (host / "data/aging.api_event.data.slice_0").write_bytes(calls)
    (host / "data/aging.compact.task_track.slice_0").write_bytes(tracks)
    (host / "data/aging.compact.node_basic_info.slice_0").write_bytes(nodes)
    (device / "data/stars_soc.data.0.slice_0").write_bytes(log)


def test_a_long_capture_loses_no_record_and_no_name(rig):
    write_long_capture(rig.folder / "PROF_long", 150_000)
    for records in (decode(rig, "PROF_long")[0], replay(rig, "PROF_long")):
        kernels = select_records(records, "Kernel")
        assert [k["name"] for k in kernels] == [f"op{n % 7}" for n in range(150_000)]
        assert [k["opType"] for k in kernels] == [f"op{n % 3}" for n in range(150_000)]
        assert not select_records(records, "Gap")


def test_a_wrong_capture_is_named_and_empties_no_file(rig):
    kept = rig.folder / "kept.pb"
    kept.write_text("precious")
    assert "No such file" in rig.error("decode", "nowhere", "-o", kept)
    assert "no Ascend profile data" in rig.error("decode", ".", "-o", kept)
    assert "no Ascend profile data" in rig.error("decode", kept, "-o", kept)
    write_long_capture(rig.folder / "PROF_a", 1)
    assert kept.read_text() == "precious"
    assert "no monitor at" in rig.error("replay", "PROF_a")
