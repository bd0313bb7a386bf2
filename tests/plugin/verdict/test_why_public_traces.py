"""The verdict on real GPU jobs, against the answers of those who published their traces."""

import pytest

from support import bytedance
from support.needs import public_trace
from support.synthetic.traces import why

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "form", "cause", "ranks"),
    [
        ("bytedance-slow-worker", "device", "slow-device", [0]),
        ("bytedance-slow-worker", "host", "more-work", [0]),
        ("bytedance-long-last-stage", "device", "stage-imbalance", [6, 7]),
        ("bytedance-long-last-stage", "host", "stage-imbalance", [6, 7]),
    ],
)
def test_the_publishers_cause_ranks_and_slowdown_are_found(rig, traces, name, form, cause, ranks):
    folder = public_trace(name)
    verdict = why(rig, traces.write(*bytedance.chunks(traces, folder, form == "device")))
    assert verdict["verdict"] == "slow"
    assert [(f["cause"], f["ranks"]) for f in verdict["findings"]] == [(cause, ranks)]
    [job] = verdict["jobs"]
    slowdown = job["medianStepNs"] / job["idealStepNs"]
    assert slowdown == pytest.approx(bytedance.published_slowdown(folder), rel=0.1)
