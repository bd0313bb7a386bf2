"""`rankscope.step(n)` in a loop without PyTorch. test_torch.py has the same under the hook."""

from itertools import pairwise

import pytest

from support.rig import script, select_records, steps

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ([0, 1, 2, 3], [0, 1, 2]),
        ([1, 2, 3], [0, 1, 2]),
        ([0, 0, 1, 1, 2, 2, 3], [0, 1, 2]),
        ([10, 20, 30], [0, 10, 20]),
        ([0, 1, 2, 0, 1, 2], [0, 1, 2, 0, 1]),
        ([100, None, None], [0, 100, 101]),
        ([0, None, 1, None, 7, None], [0, 1, 7]),
    ],
    ids=["from 0", "from 1", "repeats", "jumps", "by epoch", "a resume", "with step()"],
)
def test_no_time_falls_between_steps(rig, calls, expected):
    source = f"""
        rankscope.register()
        for number in {calls}:
            with rankscope.range("next", domain="dataloader"): time.sleep(0.001)
            rankscope.step(number)
    """
    records = rig.run(script(source)).records
    assert steps(records) == expected
    found = select_records(records, "Marker", domain="step")
    waits = select_records(records, "Marker", domain="dataloader")
    assert all(a["endNs"] == b["startNs"] for a, b in pairwise(found))
    assert found[0]["startNs"] <= waits[0]["startNs"]
    assert found[-1]["endNs"] >= waits[-1]["endNs"]
