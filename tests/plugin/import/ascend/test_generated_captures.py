"""Generated captures decode to what was put in."""

from collections import defaultdict

import pytest

from support.prof import CHIP_MHZ, LAST_TASK_ID, US, Capture
from support.prof_job import write_job
from support.rig import select_records


def decode(rig, folder):
    path = rig.path()
    said = rig.cli("decode", folder, "-o", path).stderr
    return rig.records(path), said


def is_keypoint(record):
    return record.get("domain") in ("step", "phase", "keypoint")


def assert_decoded(records, capture):
    """Each record that was put in comes once, and nothing else but keypoints does."""
    left = defaultdict(list)
    for record in records:
        if not is_keypoint(record):
            left[record["kind"], record["startNs"]].append(record)
    for wanted in capture.expected:
        near = left[wanted["kind"], wanted["startNs"]]
        same = [r for r in near if wanted.items() <= r.items()]
        assert same, (wanted, near)
        assert same[0].get("unfinished") == wanted.get("unfinished")
        near.remove(same[0])
    assert not [r for near in left.values() for r in near]
    steps = select_records(records, "Marker", domain="step")
    assert [(r["id"], (r["startNs"], r["endNs"])) for r in steps] == list(capture.steps.items())


def of_rank(records, rank):
    return [r for r in records if r["rank"] == rank]


def test_eight_ranks_decode_to_what_was_put_in(rig):
    captures = write_job(rig.folder / "job", slice_bytes=1000)
    records, said = decode(rig, "job")
    assert len(said.splitlines()) == 1, said
    assert {(r["job"], r["attempt"], r["host"]) for r in records} == {("default", 0, "node0")}
    for capture in captures:
        own = of_rank(records, capture.rank)
        assert_decoded(own, capture)
        calls = {r["correlationId"]: r for r in select_records(own, "API")}
        collectives = select_records(own, "Communication")
        for record in select_records(own, "Kernel") + collectives:
            assert calls[record["correlationId"]]["op"] == record["name"]
        assert [r["seq"] - collectives[0]["seq"] for r in collectives] == list(range(6))
        assert len(select_records(own, "Marker", name="forward-backward")) == 6


@pytest.mark.parametrize("chip", CHIP_MHZ)
def test_every_chip_decodes_at_its_default_frequency(rig, chip):
    [capture] = write_job(rig.folder / "job", ranks=1, steps=3, chip=chip)
    info = capture.folder / "device_0/info.json.0"
    info.write_text(info.read_text().replace("hwts_frequency", "other"))
    assert_decoded(decode(rig, "job")[0], capture)


@pytest.mark.parametrize(
    "variant",
    [{"host_mhz": ""}, {"track_v2": True}, {"track_v2": True, "chip": 15}, {"expanded": False}],
    ids=str,
)
def test_other_runtimes_and_hosts_decode_too(rig, variant):
    capture = Capture(chip=variant.get("chip", 5))
    vars(capture).update(variant)
    with capture.range("before CANN 9.1", stream=1, tag=11):
        capture.kernel("first", "Add", 30 * US)
    with capture.range("msproftx", mstx=False):
        capture.kernel("stuck", "Mul", 30 * US, finishes=False)
    assert_decoded(decode(rig, capture.write(rig.folder / "PROF_1"))[0], capture)


def test_files_that_share_a_channel_keep_pace_with_each_other(rig):
    """It lasts for seconds, so its files are cut into many pieces, and its ids wrap."""
    capture = Capture()
    capture.skip_to_task(1, LAST_TASK_ID - 500)
    for n in range(1500):
        with (
            capture.range(f"layer {n}", stream=1)
            if n % 50 == 0
            else capture.call(20000, "aclnnExecute")
        ):
            capture.kernel(f"op{n % 7}", f"Type{n % 5}", 2000 * US)
        if n % 100 == 99:
            collective = capture.submit_collective("hcom_allGather_", n, "FP32", "tp", "RING", 2)
            capture.run_collective(collective, 0, 50 * US)
        if n % 20 == 0:
            capture.synchronize()
    capture.write(rig.folder / "PROF_1", slice_bytes=10_003)
    assert_decoded(decode(rig, "PROF_1")[0], capture)
