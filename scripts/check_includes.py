#!/usr/bin/env python3
"""Checks that includes point one way, and that private headers stay in their folders.

Usage: scripts/check_includes.py [ROOT]
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# Lowest first. A file may include its own part and the layers below, but not another part of its
# own layer. A part is a folder, or the stem of a .c and .h pair.
LAYERS = [
    ["proto"],
    ["ipc", "bpf", "decoders"],
    ["plugin/core"],
    ["plugin/sources", "plugin/import", "plugin/sinks"],
    ["plugin/analysis"],
    ["plugin/verdict"],
    ["plugin/clickhouse", "plugin/service"],
    ["plugin/watch"],
    ["plugin/frontends"],
    ["plugin/monitor", "plugin/private_monitor"],
    ["plugin/cli", "plugin/helpers"],
]
LEVELS = {part: level for level, parts in enumerate(LAYERS) for part in parts}

# Folders that have one way in: from outside, only the header of the folder's name is included.
# The helper programs are the other half of the code that starts them, so they may include more.
CLOSED_FOLDER = re.compile(r"(ipc/agent/devices/\w+|plugin/frontends/dynolog)/")

INCLUDE = re.compile(r'\s*#\s*include\s+"([^"]+)"')


def is_under(path: str, folder: str) -> bool:
    return path.startswith(f"{folder}/")


def part_of(path: str) -> str | None:
    stem = str(PurePosixPath(path).with_suffix(""))
    return next((part for part in LEVELS if part == stem or is_under(path, part)), None)


def broken_rule(source: str, header: str) -> str | None:
    """Why `source` may not include `header`, or None if it may."""
    if header.endswith(".pb-c.h"):
        return None
    ours, theirs = part_of(source), part_of(header)
    if ours is None or theirs is None or ".." in header:
        return "name a header by its path from the root, in a folder that LAYERS lists"
    if ours != theirs and LEVELS[theirs] >= LEVELS[ours]:
        return f"{theirs} is not below {ours}"
    header_folder = str(PurePosixPath(header).parent)
    if header.endswith("private.h") and not is_under(source, header_folder):
        return f"it is private to {header_folder}"
    if (closed := CLOSED_FOLDER.match(header)) and not is_under(source, "plugin/helpers"):
        folder = closed[1]
        entry = f"{PurePosixPath(folder).name}.h"
        if not is_under(source, folder) and header != f"{folder}/{entry}":
            return f"{folder} is used only through {entry}"
    return None


def problems(root: Path) -> Iterator[str]:
    for top in sorted({part.split("/")[0] for part in LEVELS}):
        for path in sorted((root / top).rglob("*.[ch]")):
            source = path.relative_to(root).as_posix()
            for number, line in enumerate(path.read_text().splitlines(), 1):
                match = INCLUDE.match(line)
                if not match:
                    continue
                if reason := broken_rule(source, match[1]):
                    yield f"{source}:{number}: may not include {match[1]}: {reason}"


def main() -> int:
    found = list(problems(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1]))
    for problem in found:
        print(problem, file=sys.stderr)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
