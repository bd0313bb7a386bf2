"""The package, installed by pip into fresh environments outside the checkout, with no network."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from support.needs import ROOT, need_program
from support.rig import PYTHON, script, steps

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        os.environ.get("RANKSCOPE_BUILD", "build") != "build",
        reason="a wheel has only the plain build",
    ),
]

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-cache-dir", "-q"]
OFFLINE = ["--no-index", "--no-build-isolation"]
JOB = """
    rankscope.register(timeout=30)
    with rankscope.range("forward"): pass
    rankscope.step()
    say(sys.path[1])
"""
RECORDER = """
    from rankscope import ActivityKind, Monitor
    Monitor().start([ActivityKind.API])
    with rankscope.api("copy"): pass
    Monitor().stop()
    say([rankscope.__file__, [call.name for call in Monitor().get_result()[ActivityKind.API]]])
"""


def install_and_use(rig, requirement, **variables):
    venv = rig.folder / "venv"
    python = venv / "bin" / "python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    # The build backend is lent from the tests' own environment.
    env = {**os.environ, "PYTHONPATH": sysconfig.get_path("purelib"), **variables}
    install = [*PIP, "--python", python, "install", *OFFLINE, requirement]
    subprocess.run(install, env=env, cwd=rig.folder, check=True)

    del rig.env["PYTHONPATH"]
    module, calls = json.loads(rig.call(script(RECORDER, python)).stdout)
    assert module.startswith(f"{venv}/lib/") and calls == ["copy"]

    rig.command = str(venv / "bin" / "rankscope")
    # The job's interpreter is not the environment's, and must get nothing else of it.
    result = rig.run(script(JOB, PYTHON))
    assert steps(result.records) == [0]
    assert json.loads(result.stdout).endswith("/rankscope/_prefix/lib/rankscope/python")
    ignored = ["grep", "SigIgn", "/proc/self/status"]
    assert rig.run(ignored).stdout == rig.call(ignored).stdout
    return venv


def test_a_wheel_installs_and_runs(rig):
    subprocess.run([*PIP, "wheel", *OFFLINE, "-w", rig.folder, ROOT], check=True)
    [wheel] = rig.folder.glob("*.whl")
    venv = install_and_use(rig, wheel)

    version = rig.cli("--version").stdout.split()[1]
    assert re.fullmatch(rf"rankscope-{version}-py3-none-linux_\w+\.whl", wheel.name)
    with zipfile.ZipFile(wheel) as archive:
        top = {name.split("/")[0] for name in archive.namelist()}
    built = set(os.listdir(ROOT / "build/python")) - {"sitecustomize.py", "__pycache__"}
    assert top == {*built, f"rankscope-{version}.dist-info"}
    rig.serve()
    for switch, expected in [("", []), ("1", [3])]:
        job = ["sh", "-c", f'RANK=3 "{venv}/bin/python" -c pass; true']
        rig.call(job, env={"RANKSCOPE_HOOK": switch})
        assert [trainer["rank"] for trainer in rig.ps()] == expected
    for name in "symbolize", "scribe":
        [helper] = venv.glob(f"lib/*/site-packages/rankscope/_prefix/lib/rankscope/{name}")
        assert os.access(helper, os.X_OK)


def test_a_git_url_installs_and_runs_with_only_the_files_of_the_sdist(rig):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", rig.folder]
    subprocess.run(build, cwd=ROOT, check=True)
    [sdist] = rig.folder.glob("*.tar.gz")
    source = rig.folder / "source"
    source.mkdir()
    rig.call(["tar", "-xf", sdist, "-C", source, "--strip-components=1", "--no-same-owner"])
    git = [need_program("git"), "-C", source, "-c", "user.name=t", "-c", "user.email=t@t.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "source"]):
        rig.call([*git, *arguments])
    # A build from nothing, which takes half as long without the optimizer.
    install_and_use(rig, f"git+file://{source}", CFLAGS="-O0")


def test_a_missing_build_tool_is_named(rig):
    tools = rig.folder / "bin"
    tools.mkdir()
    for tool in ("cc", "make"):
        (tools / tool).symlink_to(shutil.which(tool))
    build = [*PIP, "wheel", *OFFLINE, "-w", rig.folder, ROOT]
    said = rig.call(build, env={"PATH": str(tools)}, status=1).stderr
    assert "cannot build without clang, llvm-strip, protoc-c; on Debian" in said
