"""The vendor's parser reads captures, generated ones above all, and must find what we do."""

import json
import shutil

import pytest

from support.needs import capture, vendor_parser
from support.prof import NO_MODEL, name_hash
from support.prof_job import write_job
from support.rig import length, select_records
from support.vendor import ns, vendor_rows

pytestmark = pytest.mark.unsanitized


def export(rig, folder):
    """Our records, and the spans of the vendor's timeline. Its tables are then in the folder."""
    parser, path = vendor_parser(), rig.path()
    rig.cli("decode", folder, "-o", path)
    for form in ("summary", "timeline"):
        rig.call([*parser, "export", form, "-dir", folder], timeout=600)
    [timeline] = folder.glob("mindstudio_profiler_output/msprof_[0-9]*.json")
    return rig.records(path), [e for e in json.loads(timeline.read_text()) if e["ph"] == "X"]


def assert_same(ours, theirs, slack=2):
    """Lists of (start, duration, ...). The vendor rounds its times in doubles."""
    assert len(ours) == len(theirs) > 0
    for a, b in zip(*(sorted(x, key=lambda r: (r[2:], r[0])) for x in (ours, theirs)), strict=True):
        assert a[2:] == b[2:]
        assert abs(a[0] - b[0]) <= 200, (a, b)
        assert abs(a[1] - b[1]) <= slack, (a, b)


def spans(records, *fields):
    return [(r["startNs"], length(r), *(r[field] for field in fields)) for r in records]


def tasks_of(records):
    return select_records(records, "Kernel") + select_records(records, "DeviceTask")


def vendor_tasks(folder):
    return [
        (ns(r["task_start(us)"]), ns(r["task_time(us)"]), int(r["stream_id"]), int(r["task_id"]))
        for r in vendor_rows(folder, "task_time")
    ]


def vendor_kernels(folder):
    return [
        (ns(r["Task Start Time(us)"]), ns(r["Task Duration(us)"]), r["Op Name"], r["OP Type"])
        for r in vendor_rows(folder, "op_summary")
        if r["Task Type"] != "COMMUNICATION"
    ]


def vendor_calls(timeline):
    return [e for e in timeline if "level" in e.get("args", {})]


def check_calls(records, timeline):
    theirs = [
        (ns(e["ts"]), ns(e["dur"]), e["name"].split("@")[1], e["tid"])
        for e in vendor_calls(timeline)
    ]
    assert_same(spans(select_records(records, "API"), "name", "tid"), theirs)


def check_links(records, timeline):
    """The numbers differ, so a link is told by when its call began."""
    calls = {r["correlationId"]: r["startNs"] for r in select_records(records, "API")}
    ours = {
        (calls[r["correlationId"]], 0, r["streamId"], r["taskId"])
        for r in select_records(records, "Kernel")
        if r["correlationId"]
    }
    tasks = {link[2:] for link in ours}
    calls = {e["args"]["connection_id"]: ns(e["ts"]) for e in vendor_calls(timeline)}
    theirs = {
        (calls[a["connection_id"]], 0, a["Physic Stream Id"], a["Task Id"])
        for e in timeline
        if "Batch Id" in (a := e.get("args", {}))
        and (a["Physic Stream Id"], a["Task Id"]) in tasks
        and a["Task Type"].startswith(("AI_", "KERNEL", "MIX"))
    }
    assert_same(ours, theirs)


def check_markers(records, folder):
    rows = vendor_rows(folder, "msprof_tx")
    for source, prefix in (("Host", ""), ("Device", "Device ")):
        theirs = [
            (ns(start), ns(r[f"{prefix}End_time(us)"]) - ns(start), r["message"], r["domain"])
            for r in rows
            if (start := r[f"{prefix}Start_time(us)"]) != "N/A"
        ]
        ours = select_records(records, "Marker", sourceKind=source)
        ours = [r for r in ours if r["domain"] not in ("step", "phase", "keypoint")]
        assert_same(spans(ours, "name", "domain"), theirs)


def check_collectives(records, timeline):
    ours = [
        (
            r["startNs"],
            length(r),
            f"{r['name']}_{name_hash(r['commName']) % 1000:03}",
            r["count"],
            r["dataType"],
            r["algType"],
        )
        for r in select_records(records, "Communication")
    ]
    theirs = [
        (
            ns(e["ts"]),
            ns(e["dur"]),
            e["name"].rsplit("_", 2)[0],
            a["count"],
            a["data_type"],
            a["alg_type"],
        )
        for e in timeline
        if "alg_type" in (a := e.get("args", {}))
    ]
    assert_same(ours, theirs)


def check_steps(records, folder):
    theirs = [
        (ns(r["Iteration End(us)"]) - took, took, int(r["Iteration ID"]))
        for r in vendor_rows(folder, "step_trace")
        if int(r["Model ID"]) == NO_MODEL and (took := ns(r["Iteration Time(us)"]))
    ]
    assert_same(spans(select_records(records, "Marker", domain="step"), "id"), theirs)


@pytest.mark.parametrize("chip", [5, 7, 1, 4, 15])
def test_the_vendor_reads_a_generated_rank_as_we_do(rig, chip):
    vendor_parser()
    folder = write_job(rig.folder / "job", chip=chip)[3].folder
    records, timeline = export(rig, folder)
    assert_same(spans(tasks_of(records), "streamId", "taskId"), vendor_tasks(folder))
    assert_same(spans(select_records(records, "Kernel"), "name", "opType"), vendor_kernels(folder))
    check_calls(records, timeline)
    check_links(records, timeline)
    check_markers(records, folder)
    check_collectives(records, timeline)
    check_steps(records, folder)


def test_the_vendor_reads_a_timeline_of_chip_0_as_we_do(rig):
    """For this chip it exports one iteration of a graph, and no collectives."""
    vendor_parser()
    folder = write_job(rig.folder / "job", ranks=1, steps=1, chip=0)[0].folder
    records, _ = export(rig, folder)
    in_graph = select_records(records, "Kernel", streamId=3)
    assert_same(spans(in_graph, "name", "opType"), vendor_kernels(folder))
    check_markers(records, folder)


@pytest.mark.parametrize(
    "name", ["310b-addcmul", "910b-div-nodeinfo", "910b-pypto-ffts", "910b-torch-relu"]
)
def test_each_real_call_and_link_is_the_vendors(rig, name):
    vendor_parser()
    folder = rig.folder / "PROF_1"
    for side in ("host", "device_0"):
        shutil.copytree(
            next(capture(name).glob(f"PROF_*/{side}")), folder / side, copy_function=shutil.copyfile
        )
    for path in folder.rglob("*/"):
        path.chmod(0o755)
    records, timeline = export(rig, folder)
    check_calls(records, timeline)
    check_links(records, timeline)
