"""What was released stays: the libraries' ABI, the ring, the messages, flags and Python's API."""

import shutil

import pytest

from support.interface import c_facts, facts
from support.needs import ROOT, need_program

pytestmark = pytest.mark.unsanitized
RELEASED = set((ROOT / "tests/released/interface.txt").read_text().splitlines())


def test_the_interface_has_only_grown(rig):
    need_program("protoc")
    today = facts(rig.prefix, rig.env["PYTHONPATH"])
    assert sorted(RELEASED - today) == [], "these were released, and programs depend on them"
    assert sorted(today - RELEASED) == [], "add these to tests/released/interface.txt"


@pytest.mark.parametrize(
    ("header", "old", "new", "broken"),
    [
        ("client.h", "int timeout_ms; ", "long spare; int timeout_ms; ", "timeout_ms"),
        ("client.h", "close(struct rankscope_client *client", "close(int client", "client_close"),
        ("activity.h", "RANKSCOPE_GAP,", "RANKSCOPE_NEW, RANKSCOPE_GAP,", "RANKSCOPE_GAP"),
        ("monitor.h", "bool is_counter;", "bool is_counter; long more;", "rankscope_metric takes"),
        ("monitor.h", "void *metrics_context;", "void *metrics_context; long more;", None),
    ],
)
def test_a_break_shows_and_a_field_after_the_last_does_not(rig, header, old, new, broken):
    before = set(c_facts(rig.prefix, rig.folder))
    path = shutil.copytree(rig.prefix / "include", rig.folder / "include") / "rankscope" / header
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    (rig.folder / "lib").symlink_to(rig.prefix / "lib")
    gone = before - set(c_facts(rig.folder, rig.folder))
    assert any(broken in line for line in gone) if broken else not gone
