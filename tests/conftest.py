"""Fixtures: the product, installed outside the checkout, and a rig for each test."""

import importlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.needs import ROOT, need, need_program
from support.rig import Rig
from support.synthetic.traces import Traces

pytest_plugins = ["support.browser", "support.clickhouse", "support.hosts"]

BUILD = ROOT / os.environ.get("RANKSCOPE_BUILD", "build")
# A browser, database servers and a network of hosts.
SLOW_FIXTURES = {"chromium", "debian_server", "current_clickhouse", "any_clickhouse", "hosts"}


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("unsanitized") or SLOW_FIXTURES & set(item.fixturenames):
            item.add_marker("slow")

    def is_left_out(item):
        if item.get_closest_marker("threads"):
            return BUILD.name != "thread"
        return BUILD.name == "sanitize" and item.get_closest_marker("unsanitized")

    config.hook.pytest_deselected(items=[i for i in items if is_left_out(i)])
    items[:] = [i for i in items if not is_left_out(i)]


def open_folder(mode):
    """Short enough for a socket's path, and within reach of the other users that tests act as."""
    folder = Path(tempfile.mkdtemp(prefix="rs-", dir="/tmp"))
    folder.chmod(mode)
    return folder


@pytest.fixture(scope="session")
def prefix():
    folder = open_folder(0o755)
    install = ["make", "-s", "install", f"BUILD={BUILD.relative_to(ROOT)}"]
    subprocess.run([*install, f"DESTDIR={folder}", "PREFIX=/opt"], cwd=ROOT, check=True)
    installed = folder / "opt"
    # Python cannot load an agent that was built with sanitizers. The C programs cover that one.
    package = installed / "lib/rankscope/python/rankscope"
    for library in ROOT.glob("build/python/rankscope/*.so"):
        shutil.copy(library, package)
    shutil.copytree(BUILD / "tests/programs", installed / "tests/programs")
    shutil.copy(ROOT / "tests/support/races.supp", installed / "tests")
    yield installed
    shutil.rmtree(folder)


@pytest.fixture
def rig(prefix):
    rig = Rig(prefix, open_folder(0o1777))
    # In files, so that a process that is killed, or whose status nobody checks, is heard too.
    rig.env["TSAN_OPTIONS"] = f"log_path={rig.folder}/race suppressions={prefix}/tests/races.supp"
    try:
        yield rig
    finally:
        try:
            rig.close()
        finally:
            races = "".join(path.read_text() for path in rig.folder.glob("race.*"))
            shutil.rmtree(rig.folder)
            if races:
                pytest.fail(races, pytrace=False)


@pytest.fixture
def traces(rig, pb):
    return Traces(rig, pb)


@pytest.fixture
def bpf(rig):
    """For a test that needs the probes under `run`."""
    need("ok       kernel events" in rig.cli("doctor").stdout, "the right to use BPF")


@pytest.fixture(scope="session")
def pb(tmp_path_factory):
    """The stock Python classes of both .proto files, as `pb.control` and `pb.trace`."""
    folder = tmp_path_factory.mktemp("pb")
    protos = sorted(str(p) for p in (ROOT / "proto").glob("*.proto"))
    subprocess.run(
        [need_program("protoc"), f"-I{ROOT}/proto", f"--python_out={folder}", *protos], check=True
    )
    sys.path.insert(0, str(folder))

    class Modules:
        control = importlib.import_module("control_pb2")
        trace = importlib.import_module("trace_pb2")

    return Modules
