"""The hook's groups, peers, waits for a group, and profiler markers, on real PyTorch."""

import json

import pytest

from support.needs import ROOT, need_torch
from support.rig import MS, length, script, select_records, steps, until

pytestmark = pytest.mark.unsanitized


@pytest.fixture
def python(rig):
    rig.env.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", HOME=str(rig.folder))
    return need_torch()


def test_each_group_has_its_members_and_each_message_its_global_peer(rig, python):
    traced = rig.run([python, ROOT / "tests/torch/groups.py", rig.folder], timeout=40)
    assert "warning: not recording" not in traced.stderr
    world = [0, 1, 2]

    def groups(rank):
        found = select_records(traced.records, "Group", rank=rank)
        return [(r["commName"], r["ranks"], r.get("description")) for r in found]

    def messages(count):
        found = select_records(traced.records, "Communication", count=count)
        return sorted((r["rank"], r["name"], r["commName"], r.get("peer")) for r in found)

    for rank in world:
        assert groups(rank)[:3] == [
            ("init_process_group", world, None),
            ("0", world, "default_pg"),
            ("new_group", world, None),
        ]
        assert [ranks for _, ranks, text in groups(rank) if text == "mesh_tp"] == [[rank]]
        assert (("1", [0, 2], "ends") in groups(rank)) == (rank != 1)
        assert (([0, 2], "local") in [group[1:] for group in groups(rank)]) == (rank != 1)
        assert (groups(rank)[-1] == ("1", [1, 2], None)) == (rank > 0)
        for name, count in [("init_process_group", 2), ("new_group", 5)]:
            waits = select_records(traced.records, "Communication", rank=rank, name=name)
            assert [(r["commName"], r["seq"]) for r in waits] == [(name, n) for n in range(count)]
            assert not [r for r in waits if "asynchronous" in r or "unfinished" in r]
    assert messages(1) == [(0, "send", "1:0>1#5", 2), (2, "recv", "1:0>1#5", 0)]
    assert [(rank, name, peer) for rank, name, _, peer in messages(2)] == [
        (rank, name, (rank + way) % 3)
        for rank in world
        for name, way in [("recv", -1), ("send", 1)]
    ]
    assert messages(3) == [(0, "recv", "0:any>0", None), (1, "send", "0:1>0", 0)]
    assert messages(4) == [(1, "send", "1:0>1", 2), (2, "recv", "1:0>1", 1)]
    assert not [r for r in select_records(traced.records, "Communication", count=0) if "peer" in r]


def test_a_rank_that_waits_for_its_peers_has_its_rank_and_knows_who_must_come(rig, python, pb):
    source = """
        import torch.distributed as dist
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=2, world_size=4)
    """
    rig.serve()
    rig.start(script(source, python), env={"RANKSCOPE_HOOK": "1"})
    until(lambda: select_records(rig.trace("--last", "1m"), "Communication"), timeout=60)
    path = rig.path()
    rig.cli("trace", "--last", "1m", "-o", path)
    records = rig.records(path)
    [wait], [group] = select_records(records, "Communication"), select_records(records, "Group")
    assert (wait["rank"], wait["name"], wait["seq"]) == (2, "init_process_group", 0)
    assert wait["unfinished"]
    assert (group["commName"], group["ranks"]) == (wait["commName"], [0, 1, 2, 3])
    assert [
        chunk.trainer.world_size for chunk in pb.trace.Trace.FromString(path.read_bytes()).chunks
    ] == [4]


def test_a_profiler_is_marked_from_its_warm_up_to_the_end_of_its_export(rig, python):
    source = """
        import torch
        optimizer = torch.optim.SGD([torch.ones(1)])
        def export(profiler):
            time.sleep(0.05)
            profiler.export_chrome_trace("scheduled.json")
        schedule = torch.profiler.schedule(wait=2, warmup=1, active=2, repeat=1)
        with torch.profiler.profile(schedule=schedule, on_trace_ready=export) as profiler:
            for _ in range(8):
                optimizer.step()
                profiler.step()
        with torch.profiler.profile() as profiler:
            optimizer.step()
        optimizer.step()
        profiler.export_chrome_trace("plain.json")
        optimizer.step()
        optimizer.step()
    """
    traced = rig.run(script(source, python))
    assert "warning: not recording" not in traced.stderr
    assert json.loads((rig.folder / "scheduled.json").read_text())["traceEvents"]
    assert steps(traced.records) == list(range(12))
    markers = select_records(traced.records, "Marker", domain="profiler")
    assert not [marker for marker in markers if "unfinished" in marker]
    profiled = {
        step["id"]: sum(
            max(0, min(step["endNs"], m["endNs"]) - max(step["startNs"], m["startNs"]))
            for m in markers
        )
        for step in select_records(traced.records, "Marker", domain="step")
    }
    assert [number for number, ns in profiled.items() if ns] == [2, 3, 4, 5, 8, 9, 10]
    assert profiled[5] > 50 * MS
    assert sum(profiled.values()) == sum(map(length, markers))
