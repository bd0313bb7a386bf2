"""What the hook records of failures and habits, through to the verdict, on real PyTorch."""

import json

import pytest

from support.needs import ROOT, need_torch
from support.rig import select_records
from support.synthetic.traces import why

pytestmark = pytest.mark.unsanitized
KEYS = ("findings", "hints", "jobs")


@pytest.fixture
def judge(rig, bpf):
    """Runs those jobs, and gives what the verdict has on each."""

    def run(*names):
        env = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HOME": str(rig.folder)}
        traced = rig.run([need_torch(), ROOT / "tests/torch/habits.py", *names], env=env)
        assert "warning: not recording" not in traced.stderr
        verdict = why(rig, traced.path, "--steps")
        run.records = traced.records
        return [
            {key: [x for x in verdict[key] if x["job"] == name] for key in verdict if key in KEYS}
            for name in names
        ]

    return run


def test_failures(judge):
    hangs, worker, diverges, skips = judge(
        "clean_up_hangs", "worker_raises", "diverges", "scaler_skips"
    )
    for job, rank, kind, function in (
        (hangs, 1, "IndexError", "update"),
        (worker, 0, "KeyError", "__getitem__"),
    ):
        finding = job["findings"][0]
        assert (finding["cause"], finding["ranks"]) == ("died", [rank])
        assert (finding["exception"]["type"], finding["where"]["function"]) == (kind, function)
    finding = diverges["findings"][0]
    assert (finding["cause"], finding["ranks"], finding["steps"][0]) == ("non-finite", [1], 10)
    assert not [f for f in skips["findings"] if f["verdict"] == "failed"]
    assert select_records(judge.records, "Marker", job="scaler_skips", name="non-finite")


def test_habits(judge):
    restarts, recompiles, extra, anomalies = judge(
        "workers_restart", "recompiles", "extra_syncs", "no_sync_with_anomalies"
    )
    assert "persistent_workers" in restarts["findings"][0]["advice"], json.dumps(restarts)
    compiled = select_records(judge.records, "Marker", job="recompiles", domain="compile")
    assert [r["rank"] for r in compiled] == [0] + [1] * 8
    assert recompiles["jobs"][0]["script"].endswith("habits.py")
    assert "extra-syncs" in [hint["kind"] for hint in extra["hints"]]
    kinds = [hint["kind"] for hint in anomalies["hints"]]
    assert "debug-mode" in kinds and "extra-syncs" not in kinds


def test_loops_without_an_optimizer_have_steps_until_one_comes(judge):
    def numbers(job, rank):
        return [step["step"] for step in job["jobs"][0]["steps"] if step["rank"] == rank]

    infers, reduces, evaluates = judge("infers", "only_reduces", "evaluates_first")
    for rank in (0, 1):
        assert numbers(infers, rank) == list(range(148))
        assert numbers(reduces, rank) == list(range(12))
        assert numbers(evaluates, rank) == list(range(7))
