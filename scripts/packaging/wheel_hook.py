"""Hatchling's build hook: runs make, and puts what it built in the wheel.

The wheel has build/python at its top, and a whole `make install` in rankscope/_prefix. The second
copy of the package there is what `rankscope run` gives a job, which may use another interpreter.
"""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

TOOLS = {"CC": "cc", "CLANG": "clang", "LLVM_STRIP": "llvm-strip", "PROTOC_C": "protoc-c"}
REMEDY = "on Debian or Ubuntu, scripts/install-deps in the source installs what the build needs"


def check_tools() -> None:
    tools = ["make", *(shlex.split(os.environ.get(v) or tool)[0] for v, tool in TOOLS.items())]
    missing = [tool for tool in tools if not shutil.which(tool)]
    bpftool = shlex.split(os.environ.get("BPFTOOL") or "bpftool")[0]
    if not shutil.which(bpftool) and not shutil.which(bpftool, path="/usr/sbin"):
        missing.append(bpftool)
    if missing:
        raise SystemExit(f"rankscope: cannot build without {', '.join(missing)}; {REMEDY}")


class MakeHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        check_tools()
        self.prefix = tempfile.TemporaryDirectory(prefix="rankscope-wheel-")
        jobs = f"-j{len(os.sched_getaffinity(0))}"
        places = ["BUILD=build", "PREFIX=", f"DESTDIR={self.prefix.name}"]
        if subprocess.call(["make", "-s", jobs, "install", *places], cwd=self.root):
            raise SystemExit(f"rankscope: make failed; if it lacks a header or library: {REMEDY}")

        files = build_data["force_include"]
        files[self.prefix.name] = "rankscope/_prefix"
        for path in Path(self.root, "build", "python").iterdir():
            # In site-packages, sitecustomize.py would hide the system's own.
            if path.name not in ("sitecustomize.py", "__pycache__"):
                files[str(path)] = path.name
        # It reaches C through ctypes, so it serves any Python.
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.prefix.cleanup()
