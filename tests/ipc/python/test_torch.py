"""The hook on real PyTorch, over gloo. Few jobs in tests/torch import rankscope."""

import json
import re
from collections import Counter
from itertools import pairwise

import pytest

from support.needs import ROOT, need_torch
from support.rig import MS, length, script, select_records, steps, until

pytestmark = pytest.mark.unsanitized
JOBS = ROOT / "tests/torch"
PARAMETERS = 16 * 32 + 32 + 32 + 1


@pytest.fixture
def python(rig):
    rig.env.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", HOME=str(rig.folder))
    rig.env["TORCHINDUCTOR_CACHE_DIR"] = str(rig.folder / "inductor")
    return need_torch()


@pytest.fixture
def ddp(python):
    torchrun = [python.with_name("torchrun"), "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    return [*torchrun, JOBS / "ddp.py"]


def losses(result):
    assert "warning: not recording" not in result.stderr
    found = {line["rank"]: line["losses"] for line in map(json.loads, result.stdout.splitlines())}
    assert sorted(found) == [0, 1]
    return found


def markers(records, **fields):
    found = select_records(records, "Marker", **fields)
    return Counter(f"{r['domain']} {r['name']}" for r in found if r["domain"] != "gc")


def test_ddp_gives_its_steps_phases_and_all_reduces_and_the_same_losses(rig, ddp):
    job = [*ddp, "--accumulate", "2", "--save", "model.pt"]
    traced = rig.run(job)
    assert losses(traced) == losses(rig.call(job))
    assert "of 2 trainers, 0 lost" in traced.stderr
    for rank in (0, 1):
        assert steps(traced.records, rank=rank) == list(range(6))
        reduces = select_records(traced.records, "Communication", rank=rank, name="all_reduce")
        assert [(r["count"], r["dataType"]) for r in reduces] == [(PARAMETERS, "FP32")] * 6
        assert markers(traced.records, rank=rank) == {
            "step step": 6,
            "phase forward": 12,
            "phase backward": 12,
            "phase optimizer": 6,
            "dataloader start": 1,
            "loop workers start": 1,
            "dataloader next": 13,
            "worker load": 12,
            **({"checkpoint save": 1} if rank == 0 else {}),
        }
        assert select_records(traced.records, "Marker", rank=rank, domain="gc")
    assert not select_records(traced.records, "Communication", unfinished=True)


@pytest.mark.timeout(400)
def test_compiled_ddp_has_the_same_losses(rig, ddp):
    job = [*ddp, "--compile", "inductor"]
    traced = rig.run(job, timeout=300)
    assert losses(traced) == losses(rig.call(job))
    for rank in (0, 1):
        assert steps(traced.records, rank=rank) == list(range(6))
        assert markers(traced.records, rank=rank)["phase forward"] == 6
        assert (
            len(select_records(traced.records, "Communication", rank=rank, name="all_reduce")) == 6
        )


def test_a_slow_spawned_loader_is_data_wait_on_its_rank_and_peer_wait_on_the_other(rig, bpf, ddp):
    traced = rig.run([*ddp, "--slow-rank", "1", "--start", "spawn", "--steps", "12"])
    assert "of 2 trainers" in traced.stderr
    ledger = rig.cli("analyze", traced.path, "--tool", "ledger", "--skip-steps", "2", "--json")
    for rank, part in [(0, "peerWait"), (1, "dataWait")]:
        parts = Counter()
        for row in map(json.loads, ledger.stdout.splitlines()):
            parts.update(row["parts"] if row["rank"] == rank else {})
        assert parts.most_common(1)[0][0] == part
        [worker] = {
            r["pid"] for r in select_records(traced.records, "Marker", rank=rank, name="load")
        }
        assert select_records(traced.records, "OffCpu", rank=rank, pid=worker)


def test_one_variable_does_it_under_a_running_monitor(rig, ddp):
    rig.serve()
    job = rig.start([*ddp, "--steps", "3000", "--slow-rank", "0"], env={"RANKSCOPE_HOOK": "1"})
    try:
        until(lambda: [t["step"] > 1 for t in rig.ps()] == [True, True], timeout=90)
        records = rig.trace("--steps", "15", "--stacks")
    finally:
        job.terminate()  # torchrun's ranks have sessions of their own
        job.wait()
    assert steps(records, rank=0) == steps(records, rank=1)
    assert len(steps(records, rank=0)) == 15
    stacks = {r["userStack"].split(";")[-1] for r in select_records(records, "Sample", rank=0)}
    assert any(re.fullmatch(r"__getitem__ \(.*/ddp\.py:\d+\)", stack) for stack in stacks)


def test_every_collective_is_recorded_alike_on_ranks_that_have_no_variables(rig, python):
    traced = rig.run([python, JOBS / "collectives.py", rig.folder])
    assert "of 2 trainers" in traced.stderr
    assert "warning: not recording" not in traced.stderr
    assert not select_records(traced.records, "Communication", unfinished=True)

    def calls(rank, group):
        found = select_records(traced.records, "Communication", rank=rank, commName=group)
        found.sort(key=lambda r: r["seq"])
        assert [r["seq"] for r in found] == list(range(len(found)))
        return found

    def shapes(rank, group):
        return [(r["name"], r["count"], r["dataType"]) for r in calls(rank, group)]

    for rank in (0, 1):
        assert shapes(rank, "0")[:12] == [
            ("all_reduce", 3, "BFP16"),
            ("broadcast", 4, "INT64"),
            ("all_gather", 5, "FP32"),
            ("all_gather", 6, "FP32"),
            ("reduce_scatter", 7, "FP32"),
            ("all_to_all", 8, "FP32"),
            ("reduce", 9, "FP64"),
            ("gather", 10, "FP32"),
            ("scatter", 11, "FP32"),
            ("monitored_barrier", 0, ""),
            ("all_reduce", 12, "FP32"),
            ("barrier", 0, ""),
        ]
        assert shapes(rank, "1")[:2] == [("all_reduce", 13, "FP32"), ("all_reduce", 16, "FP32")]
        assert shapes(rank, "1")[3:] == [("reduce_scatter", 18, "FP32")] * 3
        assert shapes(rank, "0:0>1") == [(["send", "recv"][rank], 14, "FP32")]
        assert shapes(rank, "0:1>0#7") == [(["recv", "send"][rank], 15, "FP32")]
        assert markers(traced.records, rank=rank)["checkpoint save"] >= 1
        assert "asynchronous" not in calls(rank, "0")[0]
        ended_early, following = calls(rank, "1")[1], calls(rank, "0")[12]
        assert following["startNs"] - ended_early["endNs"] > 250 * MS
    early, late = calls(0, "1")[0], calls(1, "1")[0]
    assert early["asynchronous"]
    assert length(early) > 300 * MS
    assert early["endNs"] > late["startNs"]


@pytest.mark.parametrize("ending", ["destroys its group", "exits"])
def test_a_rank_that_leaves_while_a_collective_is_going_neither_hangs_nor_aborts(
    rig, python, ending
):
    traced = rig.run([python, JOBS / "leaves.py", rig.folder, ending])
    assert "terminate called" not in traced.stderr
    assert len(select_records(traced.records, "Communication", count=19)) == 2


@pytest.mark.parametrize("last_call", ["backward", "all_reduce"])
def test_a_rank_that_exits_before_gloo_has_freed_its_tensors_does_not_abort(rig, python, last_call):
    pairs = 12
    traced = rig.run([python, JOBS / "exits.py", rig.folder, last_call, str(pairs)])
    assert "warning: not recording" not in traced.stderr
    assert json.loads(traced.stdout) == [0, 0] * pairs
    recorded = {r["pid"] for r in select_records(traced.records, "Communication")}
    assert len(recorded) == 2 * pairs


def test_a_round_of_optimizers_is_one_step(rig, python):
    traced = rig.run([python, JOBS / "loops.py"])
    assert "warning: not recording" not in traced.stderr
    counts = [0]
    for marker in sorted(select_records(traced.records, "Marker"), key=lambda r: r["endNs"]):
        counts[-1] += marker["domain"] == "step"
        counts += [0] * (marker["domain"] == "checkpoint")
    names = json.loads(traced.stdout)
    assert len(names) == 12
    assert dict(zip(names, counts)) == dict.fromkeys(names, 6)
    assert any(
        outer["startNs"] < inner["startNs"] < outer["endNs"]
        for outer in select_records(traced.records, "Marker", name="optimizer")
        for inner in select_records(traced.records, "Marker", name="backward")
    ), "a closure's passes are recorded"


def test_compilers_and_pickles_see_the_same_model(rig, python):
    traced = rig.run([python, JOBS / "tracers.py"])
    assert "warning: not recording" not in traced.stderr
    assert json.loads(traced.stdout) == json.loads(rig.call([python, JOBS / "tracers.py"]).stdout)
    assert steps(traced.records) == list(range(10))
    assert markers(traced.records)["phase forward"] >= 6


def test_pytorchs_api_gives_the_same_results_and_warnings(rig, python):
    for name in ("plain", "hooked"):
        (rig.folder / name).mkdir()
    plain = rig.start([python, JOBS / "public_api.py", rig.folder / "plain"])
    traced = rig.run([python, JOBS / "public_api.py", rig.folder / "hooked"])
    expected, found = json.loads(plain.communicate(timeout=120)[0]), json.loads(traced.stdout)
    assert not [outcome for outcome in expected.values() if isinstance(outcome, dict)]
    assert found == expected
    assert "warning: not recording" not in traced.stderr
    assert set(markers(traced.records)) >= {
        *("phase forward", "phase backward", "phase optimizer", "step step"),
        *("dataloader start", "dataloader next", "checkpoint save"),
    }


def test_a_program_that_numbers_its_steps_keeps_every_wait_for_a_batch(rig, python):
    records = rig.run([python, JOBS / "numbered.py"]).records
    found, numbers = {}, []
    for marker in sorted(select_records(records, "Marker"), key=lambda r: r["endNs"]):
        if marker["domain"] == "step":
            numbers.append(marker["id"])
        elif marker["domain"] == "default":
            found[marker["name"]], numbers = numbers, []
    assert found == {
        "at the top": [0, 1, 2, 3, 4, 5],
        "from 1 again": [1, 2, 3, 4, 5, 6],
        "in twos": [20, 22, 24, 26, 28, 30],
        "every third": [40, 41, 42, 43, 44, 45],
        "repeated": [50, 51, 52, 53, 54, 55],
        "the one that ended, at the bottom": [56, 57, 58, 59, 60, 61],
        "the next, at the bottom": [62, 63, 64, 65, 66, 67],
        "each micro-batch": [200, 201, 202, 203, 204],
        "after a resume": [68, 100, 101, 102, 103, 104, 105],
        "after the same resume": [100, 101, 102, 103, 104, 105],
    }
    all_steps = select_records(records, "Marker", domain="step")
    assert all(a["endNs"] == b["startNs"] for a, b in pairwise(all_steps))


def test_a_collective_that_was_not_seen_to_end_is_unfinished_or_counted(rig, python):
    traced = rig.run([python, JOBS / "unfinished.py", rig.folder])
    assert "warning: not recording" not in traced.stderr
    joined = [r["startNs"] for r in select_records(traced.records, "Marker", name="save")]

    def calls(count):
        return select_records(traced.records, "Communication", rank=0, count=count)

    many, [timed_out], scatters, receives = calls(1), calls(2), calls(3), calls(4)
    assert min(r["endNs"] for r in many) > joined[0]
    assert {r["seq"] for r in many} >= set(range(512))
    assert timed_out["endNs"] > joined[1]
    assert [r.get("unfinished") for r in scatters] == [None] * 20
    assert [r.get("unfinished") for r in receives] == [True] * 8
    gaps = select_records(traced.records, "Gap", rank=0, source="agent")
    assert sum(gap["lost"] for gap in gaps) == (600 - len(many)) + (20 - len(receives))
    verdict = json.loads(rig.cli("why", "--json", traced.path, status=None).stdout)
    assert verdict["verdict"] not in ("hung", "failed")


def test_a_private_call_that_has_changed_costs_one_warning(rig, python):
    source = """if True:
        import torch, torch.distributed as dist
        dist.init_process_group("gloo", "file://store", rank=0, world_size=1)
        dist.ProcessGroup.unbox = None
        dist.ProcessGroup.group_desc = property(lambda group: 1 / 0)
        dist.new_group(), dist.new_group()
        optimizer = torch.optim.SGD([torch.ones(1)])
        for _ in range(3):
            dist.all_reduce(torch.ones(1))
            optimizer.step()
    """
    traced = rig.run(
        [python, "-W", "error::RuntimeWarning", "-c", source.replace("://", f"://{rig.folder}/")]
    )
    assert traced.stderr.count("rankscope: warning: not recording collectives: TypeError") == 1
    assert traced.stderr.count("rankscope: warning: not recording groups: ZeroDivisionError") == 1
    assert steps(traced.records) == [0, 1, 2]


def test_a_job_that_mocks_the_clock_gets_its_own_values(rig, python):
    source = """
        from unittest import mock
        import torch, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        with mock.patch("time.monotonic", side_effect=[10.0, 15.0]):
            began = time.monotonic()
            dist.all_reduce(torch.ones(2)), dist.all_reduce(torch.ones(2))
            say(time.monotonic() - began)
        dist.destroy_process_group()
    """
    result = rig.run(script(source, python))
    assert result.stdout == "5.0\n"
    assert len(select_records(result.records, "Communication", name="all_reduce")) == 2
