"""What the monitor does while there is nothing to do."""

import pytest

from support.process_resources import held_ids, wake_ups_a_second
from support.rig import until

pytestmark = pytest.mark.slow


def test_it_wakes_seldom_for_a_quiet_trainer_and_neither_wakes_nor_probes_once_that_is_gone(rig):
    monitor = rig.serve("--triggers", "all", bpf=True)
    assert not held_ids(monitor, "link_id")
    trainer = rig.trainer("say(rankscope.register(timeout=30)); rankscope.step(); hear()")
    assert trainer.hear()
    assert held_ids(monitor, "link_id")
    rig.trace("--duration", "10ms")
    until(lambda: wake_ups_a_second(monitor, 0.5) < 10, 60)
    trainer.communicate()
    until(lambda: wake_ups_a_second(monitor, 1.1) == 0 and not held_ids(monitor, "link_id"), 60)
    assert [t["state"] for t in rig.ps()] == ["exited"]
