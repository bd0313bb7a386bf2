"""Captures as users keep them: in parents, in parts, and with files missing or changed."""

import json
import os
import shutil
from collections import Counter

import pytest

from support.prof import US, Capture
from support.prof_job import write_job
from support.rig import MS, length, select_records


def decode(rig, folder, **options):
    path = rig.path()
    said = rig.cli("decode", folder, "-o", path, **options).stderr
    return rig.records(path), said


def small(folder, kernels=3, slice_bytes=2 << 20, start_us=0, **options):
    capture = Capture(now=(start_us + 1000) * US, **options)
    for n in range(kernels):
        capture.kernel(f"op{n}", "Add", (20 + n) * US)
    capture.write(folder, slice_bytes)
    for path in folder.glob("*/start_info*"):
        path.write_text(
            json.dumps(
                {
                    key: str(int(value) + start_us * (US if key == "clockMonotonicRaw" else 1))
                    for key, value in json.loads(path.read_text()).items()
                    if value.isdigit()
                }
            )
        )
    return folder


def trainers(records):
    return Counter((r["attempt"], r["rank"], r["host"]) for r in select_records(records, "Kernel"))


def kernels(records):
    return [(r["name"], r["startNs"], r["endNs"]) for r in select_records(records, "Kernel")]


def test_why_takes_the_ranks_of_a_parent_as_one_job(rig, pb):
    write_job(
        rig.folder / "runs/today",
        ranks=4,
        steps=20,
        kernel_ns=lambda rank, step: (20 if rank == 2 else 10) * MS,
    )
    rig.cli("decode", "runs/", "-o", "t.pb", env={"RANKSCOPE_JOB": "bert", "SLURM_PROCID": "0"})
    trace = pb.trace.Trace.FromString((rig.folder / "t.pb").read_bytes())
    found = {(c.trainer.job, c.trainer.rank, c.trainer.world_size) for c in trace.chunks}
    assert found == {("bert", rank, 4) for rank in range(4)}
    [finding] = json.loads(rig.cli("why", "t.pb", "--json", status=1).stdout)["findings"]
    assert (finding["job"], finding["rank"], finding["cause"]) == ("bert", 2, "slow-device")


def test_groups_come_from_torch_npus_metadata(rig):
    top = small(rig.folder / "a_ascend_pt/PROF_1").parent
    listed = {
        "group_name_19": {"group_name": "pp", "group_rank": 0, "global_ranks": [0, 2]},
        "negative": {"global_ranks": [0, -1]},
        "no object": 7,
    }
    (top / "profiler_metadata.json").write_text(json.dumps({"parallel_group_info": listed}))
    decoded, said = decode(rig, top)
    assert "2 group(s) in profiler_metadata.json have no list of ranks" in said
    for records in (decoded, rig.run([rig.command, "replay", top]).records):
        [group] = select_records(records, "Group")
        assert (group["commName"], group["ranks"], group["description"]) == (
            "group_name_19",
            [0, 2],
            "pp",
        )
    [group], kernels = select_records(decoded, "Group"), select_records(decoded, "Kernel")
    assert 0 <= kernels[0]["startNs"] - group["startNs"] < 1000 * MS


def test_a_rank_comes_from_the_framework_else_the_runtime_else_the_device(rig):
    top = rig.folder / "job"
    small(top / "a_ascend_pt/PROF_1", rank=0, pid=1)
    (top / "a_ascend_pt/profiler_info_5.json").touch()
    small(top / "PROF_2", rank=2, pid=2, host="far")
    records, said = decode(rig, top)
    assert set(trainers(records)) == {(0, 5, "node0"), (0, 2, "far")}
    assert "no rank" not in said
    assert decode(rig, top / "a_ascend_pt/PROF_1/device_0")[0][0]["rank"] == 5
    assert decode(rig, top / "PROF_2", env={"SLURM_PROCID": "0"})[0][0]["rank"] == 2
    assert decode(rig, top / "PROF_2", env={"RANK": "9"})[0][0]["rank"] == 9

    for host in ("node10", "node9"):
        for device in (0, 1):
            small(
                rig.folder / f"bare/{host}/PROF_{device}", host=host, device=device, pid=device + 1
            )
    records, said = decode(rig, "bare")
    assert set(trainers(records)) == {(0, r, "node9" if r < 2 else "node10") for r in range(4)}
    assert "4 of the 4 captures state no rank" in said
    (rig.folder / "bare/node9/PROF_1/profiler_info_7.json").touch()
    assert (0, 7, "node9") in trainers(decode(rig, "bare")[0])


@pytest.mark.slow
def test_one_process_stays_one_trainer_and_another_with_its_rank_is_another_attempt(rig):
    top = rig.folder / "job"
    small(top / "PROF_z", rank=0, pid=10)
    small(top / "PROF_y", rank=0, pid=10, start_us=100_000)
    small(top / "PROF_x", rank=1, pid=21, start_us=900_000)  # its first attempt left nothing
    small(top / "PROF_w", rank=0, pid=20, start_us=900_100)
    records, said = decode(rig, top)
    assert trainers(records) == {(0, 0, "node0"): 6, (1, 0, "node0"): 3, (1, 1, "node0"): 3}
    assert len({r["correlationId"] for r in select_records(records, "Kernel", attempt=0)}) == 6
    assert "2 attempts" in said
    replayed = rig.run([rig.command, "replay", top]).records
    assert Counter((r["attempt"], r["rank"]) for r in select_records(replayed, "Kernel")) == {
        (0, 0): 6,
        (1, 0): 3,
        (1, 1): 3,
    }
    assert sorted(kernels(replayed)) == sorted(kernels(records))


def test_a_device_can_be_named_in_any_way_and_brings_the_hosts_names(rig):
    capture = Capture()
    for capture.device in (0, 1):
        capture.kernel(f"on{capture.device}", "Add", 20 * US)
    folder = capture.write(rig.folder / "PROF_1")
    (rig.folder / "link").symlink_to(folder / "device_1")
    both, _ = decode(rig, folder)
    assert {(r["name"], r["deviceId"]) for r in select_records(both, "Kernel")} == {
        ("on0", 0),
        ("on1", 1),
    }
    wanted = [k for k in kernels(both) if k[0] == "on1"]
    for path in (
        "PROF_1/device_1",
        "PROF_1/device_1//",
        "PROF_1/device_1/data/",
        "link",
        "link/data",
        "link/.",
    ):
        records, said = decode(rig, path)
        assert (kernels(records), len(said.splitlines())) == (wanted, 1), path
    (folder / "device_1").rename(rig.folder / "moved")
    (folder / "device_1").symlink_to(rig.folder / "moved")
    assert kernels(decode(rig, "PROF_1/device_1")[0]) == wanted
    for path in ("moved", "moved/data"):
        records, said = decode(rig, path)
        assert [(r["startNs"], r["endNs"]) for r in records] == [wanted[0][1:]]
        assert "no task_track file" in said
    records, said = decode(rig, "PROF_1/host")
    assert {r["kind"] for r in records} == {"API"}
    assert "no device log" in said


def test_links_lead_to_each_capture_once_and_an_empty_capture_is_named(rig):
    top = rig.folder / "data"
    small(top / "device_0/PROF_1", rank=0)
    (top / "latest").symlink_to(top / "device_0/PROF_1")
    (top / "circle").symlink_to(top)
    (top / "other").symlink_to(small(rig.folder / "PROF_2", rank=1))
    (top / "hwts.data.0.slice_0").touch()
    (top / "PROF_empty/host/data").mkdir(parents=True)
    records, said = decode(rig, top)
    assert trainers(records) == {(0, 0, "node0"): 3, (0, 1, "node0"): 3}
    assert "PROF_empty is left out" in said


def remove(path):
    path.unlink()


def make_fifo(path):
    path.unlink()
    os.mkfifo(path)


@pytest.mark.parametrize("slice_bytes", [1280, 1250])
@pytest.mark.parametrize(
    ("number", "harm", "message"),
    [
        (0, remove, "1 slice(s) before stars_soc.data.0.slice_1 are missing"),
        (2, remove, "1 slice(s) before stars_soc.data.0.slice_3 are missing"),
        (3, remove, "the slice after stars_soc.data.0.slice_2 is missing"),
        (2, lambda path: path.write_bytes(b""), "has 0 of its"),
        (3, lambda path: os.truncate(path, 128), "has 128 of its"),
        (2, make_fifo, "not a regular file"),
    ],
    ids=["first", "middle", "last", "emptied", "truncated", "unreadable"],
)
def test_a_lost_slice_is_a_gap_and_costs_only_its_own_tasks(
    rig, slice_bytes, number, harm, message
):
    folder = small(rig.folder / "PROF_1", 39, slice_bytes)
    whole = kernels(decode(rig, folder)[0])
    harm(folder / f"device_0/data/stars_soc.data.0.slice_{number}")
    records, said = decode(rig, folder)
    assert message in said
    assert set(kernels(records)) <= set(whole)
    lost = sorted(set(whole) - set(kernels(records)))
    assert 8 <= len(lost) <= 11
    gaps = select_records(records, "Gap", source="stars")
    assert gaps
    assert min(gap["startNs"] for gap in gaps) <= lost[0][2] or number == 0
    assert max(gap["endNs"] for gap in gaps) >= lost[-1][1] or number == 3


def test_a_replay_has_the_same_gaps_and_a_lost_host_slice_harms_no_other_file(rig):
    folder = small(rig.folder / "PROF_1", 40, 1000)
    (folder / "host/data/aging.compact.node_basic_info.slice_1").unlink()
    (folder / "host/data/aging.api_event.data.slice_0").unlink()
    records, _ = decode(rig, folder)
    found = select_records(records, "Kernel")
    assert [(r["taskId"], length(r)) for r in found] == [(n, (20 + n) * US) for n in range(40)]
    assert [r["name"] for r in found[13:]] == [f"op{n}" for n in range(13, 40)]
    gaps = Counter((r["source"], r["lost"]) for r in select_records(records, "Gap"))
    assert {"api", "compact"} == {source for source, _ in gaps}
    replayed = select_records(rig.run([rig.command, "replay", folder]).records, "Gap")
    assert {r["source"] for r in replayed} >= {"api", "compact"}


def test_text_files_may_have_crlf_and_a_byte_order_mark(rig):
    folder = small(rig.folder / "PROF_1", rank=3)
    before, _ = decode(rig, folder)
    for pattern in ("info.json*", "start_info*", "*.log*", "*_dic.slice_0"):
        for path in folder.rglob(pattern):
            path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert decode(rig, folder)[0] == before


@pytest.mark.parametrize(
    "pattern",
    ["host/info.json", "host/start_info", "host/host_start.log", "*/info.json.0", "*/start_info.0"],
)
def test_one_side_stands_in_for_a_text_file_that_the_other_lacks(rig, pattern):
    folder = small(rig.folder / "PROF_1")
    before, _ = decode(rig, folder)
    next(folder.glob(pattern)).write_text('{"cut')
    assert decode(rig, folder)[0] == before


def test_a_device_without_its_anchor_is_put_at_its_host_and_says_so(rig):
    folder = small(rig.folder / "PROF_1")
    before = kernels(decode(rig, folder)[0])
    (folder / "device_0/dev_start.log.0").unlink()
    records, said = decode(rig, folder)
    assert "are estimates" in said
    for (name, start, _), (old_name, old_start, _) in zip(kernels(records), before, strict=True):
        assert name == old_name
        assert abs(start - old_start) < 20 * US


def test_a_v6_log_is_known_without_any_other_file(rig):
    folder = small(rig.folder / "PROF_1", chip=15)
    shutil.copytree(folder / "device_0/data", rig.folder / "logs")
    records, said = decode(rig, "logs")
    assert [length(r) for r in records] == [20 * US, 21 * US, 22 * US]
    assert "at 1000 MHz" in said


@pytest.mark.parametrize("name", ["api_event", "hash_dic", "type_info_dic"])
def test_a_missing_host_file_is_named(rig, name):
    folder = small(rig.folder / "PROF_1")
    next(folder.glob(f"host/data/*{name}*.slice_0")).unlink()
    records, said = decode(rig, folder)
    assert len(kernels(records)) == 3
    assert f"no {name} file" in said
