"""The tests leave nothing running."""

import os
import select


def test_closing_a_rig_ends_the_children_of_a_process_that_has_ended(rig):
    parent = rig.trainer("say(os.fork() or time.sleep(60))")
    child = os.pidfd_open(parent.hear())
    try:
        assert parent.wait() == 0
        rig.close()
        assert select.select([child], [], [], 10)[0]
    finally:
        os.close(child)
