"""What a test may lack. It then skips aloud, except in CI, where all of it must be there."""

import os
import shutil
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def need(present, what):
    if present:
        return
    import pytest  # not before: the benchmarks use these modules in interpreters without it

    if os.environ.get("CI"):
        pytest.fail(f"CI must provide {what}")
    pytest.skip(f"needs {what}")


def need_root():
    need(os.geteuid() == 0, "root")


def need_program(name):
    path = shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin:/sbin")
    need(path, f"the program {name}")
    return path


def need_torch():
    """The interpreter that has PyTorch."""
    python = ROOT / "build/torch/bin/python"
    need(python.exists(), "PyTorch; run scripts/install-torch")
    return python


def need_simdevice():
    """The same, for a job that imports simdevice from tests/standins."""
    built = ROOT / "build/tests/standins/_simdevice.so"
    need(built.exists(), "the simulated device; run make simdevice")
    return need_torch()


def capture(name):
    """A real capture. They belong to their authors, so even CI may be without them."""
    folder = Path(os.environ.get("RANKSCOPE_CAPTURES", ROOT.parent / "shared" / "captures")) / name
    if not folder.is_dir():
        import pytest

        pytest.skip(f"needs the real capture {name}; see docs/development.md")
    return folder


def public_trace(name):
    """A trace that others published with its answer, which even CI may be without."""
    folder = Path(os.environ.get("RANKSCOPE_TRACES", ROOT.parent / "shared" / "traces")) / name
    if not folder.is_dir():
        import pytest

        pytest.skip(f"needs the public trace {name}; see docs/development.md")
    return folder


def dynolog_wire():
    """The folder of dynolog's recorded traffic and Kineto's traces, which may not exist."""
    return Path(os.environ.get("RANKSCOPE_DYNOLOG_WIRE", ROOT.parent / "shared" / "dynolog-wire"))


def hta_traces():
    """The folder of real GPU traces in HolisticTraceAnalysis's repository."""
    folder = os.environ.get("RANKSCOPE_HTA_TRACES")
    if not folder or not Path(folder).is_dir():
        import pytest

        pytest.skip("needs real GPU traces in RANKSCOPE_HTA_TRACES; see docs/development.md")
    return Path(folder)


def vendor_parser():
    """The command of the vendor's parser, which is not ours to ship either."""
    script = Path(os.environ.get("RANKSCOPE_MSPROF", "")) / "analysis/msprof/msprof.py"
    if not script.is_file():
        import pytest

        pytest.skip("needs the vendor's parser in RANKSCOPE_MSPROF; see docs/development.md")
    return [sys.executable, "-B", str(script.resolve())]


def dynolog_programs():
    """The folder with the real `dynolog` and `dyno`, which are not ours to ship either."""
    folder = Path(os.environ.get("RANKSCOPE_DYNOLOG", "/nonexistent"))
    if not all((folder / name).is_file() for name in ("dynolog", "dyno")):
        import pytest

        pytest.skip("needs dynolog and dyno in RANKSCOPE_DYNOLOG; see docs/development.md")
    return folder.resolve()
