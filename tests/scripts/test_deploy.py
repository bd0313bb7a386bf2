"""The Debian package, unpacked outside the checkout: what it holds, its unit, and upgrades."""

import gzip
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from support.findings import (
    findings_in_text,
    identify,
)
from support.live_job import JOB, start_job
from support.metrics import ANY_PORT, port_of, values
from support.needs import ROOT, need_program, need_root
from support.rig import ALICE, BOB, PYTHON, as_user, script, select_records, steps, until
from support.stacks import PROGRAM, attached, helpers_of, sleeps

pytestmark = pytest.mark.unsanitized

STEPPER = """
#include <rankscope/agent.h>
int main(void) { rankscope_step(); rankscope_step(); return 0; }
"""


@pytest.fixture(scope="module")
def deb():
    need_program("dpkg-shlibdeps")
    with tempfile.TemporaryDirectory() as folder:
        build = [ROOT / "scripts/packaging/build-deb", folder]
        env = {**os.environ, "DPKG_DEB_COMPRESSOR_TYPE": "none"}
        yield subprocess.check_output(build, env=env, text=True).strip()


@pytest.fixture
def usr(rig, deb):
    """The rig then uses only the package."""
    rig.call(["dpkg", "-x", deb, "root"])
    usr = rig.folder / "root/usr"
    rig.command = str(usr / "bin/rankscope")
    rig.env["PYTHONPATH"] = str(usr / "lib/python3/dist-packages")
    return usr


def files_under(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir()}


def test_the_package_runs_a_job_to_its_verdict(rig, usr, deb, prefix):
    for folder in ("bin", "include", "lib", "share/rankscope"):
        assert files_under(prefix / folder) <= files_under(usr / folder)
    assert "libbpf1 (>= " in rig.call(["dpkg", "-f", deb, "Depends"]).stdout

    site = rig.env.pop("PYTHONPATH")
    env = {"STEPS": "14", "FAULT": "slow_loader()"}
    said = rig.run(script(JOB), env=env, stdin=subprocess.DEVNULL).stderr
    assert identify(findings_in_text(said)[0]) == ("slow", 1, "dataloader")

    # As Debian's Python would find it, with the hook's .pth file.
    found = f"import site, sys; site.addsitedir({site!r}); import rankscope._command as command;"
    found += "print(command.find(), '_rankscope_hook' in sys.modules)"
    result = rig.call([PYTHON, "-c", found], env={"RANKSCOPE_HOOK": "1"})
    assert result.stdout.split() == [rig.command, "True"]


def test_a_c_program_builds_with_pkg_config(rig, usr):
    names = [path.stem for path in (usr / "lib/pkgconfig").iterdir()]
    rig.env |= {"PKG_CONFIG_PATH": str(usr / "lib/pkgconfig"), "LD_LIBRARY_PATH": str(usr / "lib")}
    flags = rig.call([need_program("pkg-config"), "--cflags", "--libs", *names]).stdout.split()
    includes = [f"#include <rankscope/{p.name}>\n" for p in (usr / "include/rankscope").iterdir()]
    (rig.folder / "job.c").write_text("".join(includes) + STEPPER)
    rig.call(["cc", "-Wall", "-Werror", "job.c", *flags, "-o", "job"])
    assert steps(rig.run(["./job"]).records) == [0, 1]
    version = rig.call(["pkg-config", "--modversion", "rankscope-agent"]).stdout
    assert rig.cli("--version").stdout == f"rankscope {version}"


def test_every_option_has_its_man_page_and_completions(rig, usr):
    def bash(*words):
        setup = f"COMP_WORDS=(rankscope {shlex.join(words)}) COMP_CWORD={len(words)}"
        source = usr / "share/bash-completion/completions/rankscope"
        line = f"compopt() {{ echo files; }}; . {source}; {setup}; _rankscope; "
        line += 'echo "${COMPREPLY[@]}"'
        return rig.call(["bash", "-c", line]).stdout.split()

    zsh = usr / "share/zsh/vendor-completions/_rankscope"
    rig.call([need_program("zsh"), "-n", zsh])
    commands = re.findall(r"^  (\w+) ", rig.cli("--help").stdout, re.M)
    assert "serve" in commands and bash("")[: len(commands)] == commands
    for command in commands:
        said = rig.cli(command, "--help").stdout
        options = re.findall(r"^  (?:-\w, | {4})(--[\w-]+)", said, re.M)
        page = gzip.decompress((usr / f"share/man/man1/rankscope-{command}.1.gz").read_bytes())
        assert bash(command, "--") == options
        for option in options:
            assert f"\\fB{option}\\fR".replace("-", "\\-") in page.decode()
            assert f"'*{option}" in zsh.read_text().split(f"\n{command})\n")[1].split(";;")[0]
    assert bash("export", "-f", "c") == bash("export", "--format", "=", "c") == ["chrome", "csv"]
    assert bash("why", "") == bash("run", "-o", "") == ["files"]


def test_the_units_capabilities_are_enough(rig, usr):
    need_root()
    unit = (usr / "lib/systemd/system/rankscope.service").read_text()
    assert "\nExecStart=/usr/bin/rankscope serve --config /etc/rankscope.json\n" in unit
    names = re.findall(r"CAP_(\w+)", re.search("^CapabilityBoundingSet=.*", unit, re.M)[0])
    assert f"add: [{', '.join(names)}]" in (
        (usr / "share/rankscope/kubernetes/daemonset.yaml").read_text()
    )
    allowed = ",".join(["-all", *(f"+{name.lower()}" for name in names)])
    wrapper = [need_program("setpriv"), "--no-new-privs", f"--bounding-set={allowed}"]
    settings = ["--config", usr.parent / "etc/rankscope.json", "--incident-dir", rig.path("")]
    monitor = rig.serve(*settings, bpf=True, wrapper=wrapper)
    held = re.search(r"CapEff:\s(\w+)", Path(f"/proc/{monitor.pid}/status").read_text())[1]
    assert bin(int(held, 16)).count("1") == len(names)

    source = "rankscope.register(rank=1, timeout=30); rankscope.step(); say(); hear()"
    rig.trainer(source, **as_user(BOB)).hear()
    until(lambda: steps(rig.trace("--last", "5m"), rank=1) == [0])
    (rig.folder / "job.cc").write_text(PROGRAM)
    rig.call([need_program("g++"), "-O0", "-fno-omit-frame-pointer", "job.cc", "-o", "job"])
    attached(rig, ["./job"], "--rank", 7, **as_user(ALICE))
    attached(rig, ["./job", "hang"], "--rank", 8, **as_user(ALICE))

    def has_named_stacks():
        spans = rig.trace("--duration", "500ms", "--stacks", "--kinds", "OffCpu")
        named = [r for r in spans if "wait_for_batch" in r.get("userStack", "")]
        in_kernel = any("nanosleep" in r.get("kernelStack", "") for r in named)
        return in_kernel and {r["rank"] for r in named} == {7, 8}

    until(has_named_stacks, 60)
    until(lambda: not helpers_of(monitor), 30)


def upgrade(rig, deb, root):
    """As dpkg does: each new file is renamed over the old one."""
    rig.call(["dpkg", "-x", deb, "new"])
    for name in files_under(rig.folder / "new"):
        (rig.folder / "new" / name).replace(root / name)
    shutil.rmtree(rig.folder / "new")


def test_an_upgrade_and_a_restart_leave_a_job_running(rig, usr, deb):
    old = rig.serve(*ANY_PORT, bpf=True)
    port = port_of(old)
    job = start_job(rig)
    late = rig.trainer("""
        rankscope.register(job="late", timeout=30); say(); hear()
        from rankscope import ActivityKind, Monitor
        Monitor().start([ActivityKind.API])
        with rankscope.api("copy"): pass
        Monitor().stop()
        say([call.name for call in Monitor().get_result()[ActivityKind.API]])
    """)
    late.hear()
    counted = 'rankscope_steps_total{training_job="j"'
    until(lambda: len(values(port, counted)) == 2)

    upgrade(rig, deb, usr.parent)
    for process in old, job:
        assert re.search(
            r"librankscope\S+ \(deleted\)", Path(f"/proc/{process.pid}/maps").read_text()
        )
    # The old monitor starts the new helper, and the old trainer imports and runs new files.
    tracing = rig.start_trace("--duration", "5m", "--stacks")
    until(lambda: [helper for helper in helpers_of(old) if "symbolize" in helper["Name"]], 30)
    tracing.finish(interrupt=True)
    late.tell()
    assert late.hear() == ["copy"]

    before = {t["rank"]: t for t in rig.ps() if t["job"] == "j"}
    seen = rig.trace("--last", "5m", "--job", "j", "--kinds", "Marker,Communication")
    old.terminate()
    assert old.wait(30) == 0
    rig.serve("--metrics", f"127.0.0.1:{port}", "--interval", "100ms", bpf=True)
    until(lambda: [count >= 5 for count in values(port, counted)] == [True] * 2, 30)

    after = rig.trace("--last", "5m", "--job", "j")
    for trainer in rig.ps():
        if trainer["job"] == "j":
            rank = trainer["rank"]
            lost = {gap["source"]: gap["lost"] for gap in select_records(after, "Gap", rank=rank)}
            assert set(lost) == {"restart", "kernel"}
            assert (trainer["pid"], trainer["lost"]) == (before[rank]["pid"], sum(lost.values()))
            numbers = steps(after, rank=rank)
            assert numbers == list(range(numbers[0], numbers[-1] + 1))
            assert numbers[0] > steps(seen, rank=rank)[-1]
            calls = [r["seq"] for r in after if r["kind"] == "Communication" and r["rank"] == rank]
            assert numbers[0] <= min(calls) <= numbers[0] + 1
            assert sleeps(after, rank=rank)
