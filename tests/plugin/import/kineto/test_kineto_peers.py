"""Kineto's traces, against the real profiler and against HolisticTraceAnalysis."""

import gzip
import json
from statistics import median

import pytest

from support.needs import ROOT, hta_traces, need_torch
from support.rig import select_records, steps
from support.synthetic.kineto import MS, document, gpu_job
from support.synthetic.traces import why

pytestmark = [
    pytest.mark.unsanitized,
    pytest.mark.filterwarnings("ignore:The inplace keyword"),  # HTA's use of pandas
]


def test_the_real_profiler_and_our_trace_are_one_trainer_on_one_clock(rig, bpf, traces):
    rig.env.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", HOME=str(rig.folder))
    # Rank 0 has the hook. Rank 1 is only registered, so it has kernel events and no steps.
    launch = """export WORLD_SIZE=2
        RANK=0 "$0" "$1" & RANK=1 RANKSCOPE_HOOK=0 LD_PRELOAD=$2 "$0" "$1" && wait $!"""
    preload = rig.prefix / "lib/librankscope-preload.so"
    traced = rig.run(["sh", "-c", launch, need_torch(), ROOT / "tests/torch/profiled.py", preload])
    paths = [traced.path, *rig.folder.glob("kineto-?.json.gz")]
    records = rig.records(*paths)
    assert len({(r["job"], r["host"], r["rank"]) for r in records}) == 2
    assert steps(records, rank=0) == steps(traced.records, rank=0) == list(range(8))
    assert steps(records, rank=1) == list(range(2, 7))
    reduces = select_records(records, "Communication", name="all_reduce", count=17, dataType="FP32")
    assert [r["rank"] for r in reduces] == [0] * 8 + [1] * 5
    # Rank 1 has no hook, so its group is from Kineto's file.
    [group] = select_records(records, "Group", rank=1)
    assert (group["commName"], group["ranks"], group["description"]) == ("0", [0, 1], "default_pg")

    # The probes see the sleep that Kineto sees from outside.
    for rank in (0, 1):
        naps = [r for r in select_records(records, "Marker", rank=rank) if "nap" in r["name"]]
        sleeps = select_records(records, "OffCpu", rank=rank, tid=naps[0]["tid"], state="sleeping")
        margins = []
        for nap in naps:
            sleep = max(
                sleeps,
                key=lambda s: min(s["endNs"], nap["endNs"]) - max(s["startNs"], nap["startNs"]),
            )
            margins.append((sleep["startNs"] - nap["startNs"], nap["endNs"] - sleep["endNs"]))
        assert len(naps) == 5 and all(median(side) > -MS for side in zip(*margins, strict=True))

    rows = [row for row in traces.analyze(*paths, "--tool", "ledger") if row["rank"] == 1]
    assert [row["step"] for row in rows] == list(range(2, 7))
    assert sum(row["parts"]["sleep"] for row in rows) > 0
    assert why(rig, *paths)["verdict"] not in ("hung", "failed")


def breakdowns(traces, ours, theirs):
    """Idle, compute and non-compute microseconds, by us and by HTA."""
    from hta.trace_analysis import TraceAnalysis

    analysis = TraceAnalysis(
        trace_files={0: str(theirs)}, trace_dir=str(theirs.parent), include_last_profiler_step=True
    )
    hta = analysis.get_temporal_breakdown(visualize=False).iloc[0]
    [row] = traces.analyze(ours, "--tool", "device")
    return (
        [ns / 1000 for ns in (row["idleNs"], row["computeNs"], row["busyNs"] - row["computeNs"])],
        [float(hta[f"{part}_time(us)"]) for part in ("idle", "compute", "non_compute")],
    )


@pytest.fixture
def unrounded(monkeypatch):
    monkeypatch.setenv("HTA_DISABLE_NS_ROUNDING", "1")


def test_the_device_tool_agrees_with_hta_on_a_generated_trace(rig, traces, unrounded):
    path = rig.path(".json")
    path.write_text(document(gpu_job(4, lambda step, rank: step * rank * MS)[0], rank=0))
    ours, theirs = breakdowns(traces, path, path)
    assert ours == pytest.approx(theirs, abs=0.1)
    assert ours[1] == 4 * 13_000


@pytest.mark.parametrize(
    "name",
    [
        "amd_trace/mi250_minitoy_train_ROCm6_2_kineto",
        "critical_path/alexnet/benchmark_result_2869224_1695835535_trace",
        "df_index_resolver/df_index_resolver",
        "nccl_parser_config/nccl_data",
        "negative_queue_length_values_check/rank0",
        "ns_resolution_trace/rank-0.Apr_03_18_51_38.1102.pt.trace",
        "trace_diff/control/control",
        "trace_diff/test/test",
        "trace_file_list/inference_rank_1",
        "trace_filter/sampled_rank-0",
        "trace_filter/sampled_rank-1",
    ],
)
def test_the_device_tool_agrees_with_hta_on_a_real_trace(rig, traces, unrounded, name):
    real = hta_traces() / f"{name}.json.gz"
    trace = json.loads(gzip.decompress(real.read_bytes()))
    events = trace["traceEvents"]

    def without(unwanted):
        if not any(map(unwanted, events)):
            return real
        path = rig.path(".json")
        path.write_text(json.dumps(trace | {"traceEvents": [e for e in events if not unwanted(e)]}))
        return path

    # HTA takes a stream's waits for work, and leaves out work that was launched before the window.
    calls = {e["args"]["correlation"] for e in events if e.get("cat") == "cuda_runtime"}
    device = ("kernel", "gpu_memcpy", "gpu_memset")
    theirs = without(lambda e: e.get("cat") == "cuda_sync")
    ours = without(lambda e: e.get("cat") in device and e["args"]["correlation"] not in calls)
    ours, theirs = breakdowns(traces, ours, theirs)
    assert ours == pytest.approx(theirs, abs=0.1)
