"""scripts/check_includes.py, on small made-up trees."""

import subprocess
import sys

import pytest

from support.needs import ROOT


def check(root, includes):
    """Writes files that each include one header on their second line. Returns the complaints."""
    for source, header in includes:
        (root / source).parent.mkdir(parents=True, exist_ok=True)
        (root / source).write_text(f'#include <stdio.h>\n#include "{header}"\n')
    argv = [sys.executable, ROOT / "scripts/check_includes.py", root]
    result = subprocess.run(argv, capture_output=True, text=True)
    assert result.returncode == (1 if result.stderr else 0)
    return result.stderr.splitlines()


@pytest.mark.parametrize(
    ("source", "header", "reason"),
    [
        pytest.param("proto/a.c", "plugin/core/b.h", "not below", id="upward"),
        pytest.param("plugin/core/a.h", "plugin/monitor.h", "not below", id="upward to a file"),
        pytest.param("ipc/a.c", "bpf/b.h", "not below", id="sideways"),
        pytest.param("plugin/cli/a.c", "plugin/core/b_private.h", "private", id="private"),
        pytest.param("ipc/client/a.c", "ipc/agent/private.h", "private", id="private in one part"),
        pytest.param(
            "plugin/cli/a.c", "plugin/frontends/dynolog/b.h", "dynolog.h", id="past the entry point"
        ),
        pytest.param("ipc/agent/a.c", "ipc/agent/devices/acme/b.h", "acme.h", id="into any vendor"),
        pytest.param("plugin/new/a.c", "proto/b.h", "LAYERS", id="from an unknown folder"),
        pytest.param("plugin/cli/a.c", "plugin/new/b.h", "LAYERS", id="of an unknown folder"),
        pytest.param("proto/a.c", "proto/../ipc/b.h", "from the root", id="relative path"),
    ],
)
def test_a_forbidden_include_is_named_with_its_line_and_reason(tmp_path, source, header, reason):
    [complaint] = check(tmp_path, [(source, header)])
    place, named, said = complaint.split(": ", 2)
    assert place == f"{source}:2"
    assert header in named
    assert reason in said


def test_every_forbidden_include_is_listed(tmp_path):
    assert len(check(tmp_path, [("ipc/a.c", "bpf/b.h"), ("bpf/a.c", "ipc/b.h")])) == 2


def test_a_clean_tree_passes(tmp_path):
    includes = [
        ("ipc/downward.c", "proto/b.h"),
        ("ipc/client/same_part.c", "ipc/ring/b.h"),
        ("ipc/generated.c", "control.pb-c.h"),
        ("ipc/agent/deeper/own_private.c", "ipc/agent/private.h"),
        ("plugin/cli/entry_point.c", "plugin/frontends/dynolog/dynolog.h"),
        ("plugin/frontends/dynolog/inside.c", "plugin/frontends/dynolog/b.h"),
        ("plugin/helpers/other_half.c", "plugin/frontends/dynolog/b.h"),
        ("plugin/monitor.c", "plugin/monitor.h"),
        ("tests/not_checked.c", "plugin/cli/private.h"),
    ]
    assert check(tmp_path, includes) == []
