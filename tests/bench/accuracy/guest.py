"""Records in a QEMU guest, which may swap and compact its memory as the host must not."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

from support.needs import ROOT

from .recorder import BenchmarkError

SERIES = "6.1"
UNUSED = ("test", "config-*", "*-packages", "idlelib", "tkinter", "lib2to3", "ensurepip", "*.opt-*")
SECONDS_A_RUN = 120


def copy_python(root):
    """The interpreter and its libraries keep their paths."""
    python = Path(sys.executable).resolve()
    library = Path(sysconfig.get_path("stdlib"))
    shutil.copytree(
        library, root / library.relative_to("/"), ignore=shutil.ignore_patterns(*UNUSED)
    )
    ldd = ["ldd", python, *library.glob("lib-dynload/*.so")]
    needed = re.findall(r"(/\S+) \(0x", subprocess.run(ldd, capture_output=True, text=True).stdout)
    for path in {python, *map(Path, needed)}:
        target = root / path.relative_to("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(path, target)
    return python


def record_in_guest(folder, seeds, only):
    """One boot records all the seeds, with the same command as on the host."""
    with tempfile.TemporaryDirectory(dir=ROOT / "build") as work:
        root, results = Path(work) / "root", Path(work) / "results"
        python = copy_python(root)
        for part in ("tests/bench/accuracy", "tests/support", "build/python"):
            shutil.copytree(ROOT / part, root / part)
        record = f"PYTHONPATH=/tests {python} -m {__package__} record /disk/runs --job guest"
        commands = [
            "mkdir /dev/shm /disk/runs",
            "echo 0 >/proc/sys/vm/page-cluster && swapon /dev/nvme0n2",
            *(f"{record} --seeds {seed}" + (f" --only {only}" if only else "") for seed in seeds),
            "tar -cf /dev/nvme0n3 -C /disk/runs . && sync",
        ]
        env = {
            **os.environ,
            "GUEST_FILES": str(root),
            "GUEST_RESULTS": str(results),
            "GUEST_MEMORY": "1024",
            "GUEST_TIMEOUT": str(SECONDS_A_RUN * (len(seeds) + 1)),
        }
        status = subprocess.run([ROOT / "scripts/run-guest", SERIES, *commands], env=env).returncode
        if results.exists():
            with tarfile.open(results) as archive:
                for member in filter(tarfile.TarInfo.isfile, archive):
                    (folder / Path(member.name).name).write_bytes(
                        archive.extractfile(member).read()
                    )
    if status:
        raise BenchmarkError("the guest failed; it needs `make test-programs` and QEMU")
