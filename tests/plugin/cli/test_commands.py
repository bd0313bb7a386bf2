"""`run`, `export`, the configuration, and mistakes on the command line."""

import json
import os
import re
import signal

import pytest

from support.needs import ROOT
from support.rig import MS, length, script, select_records, steps
from support.synthetic.traces import why

NASTY = 'a"b\\c\n\x1b[2J<i>=1+1 前向'


@pytest.mark.parametrize(
    ("source", "status"), [("", 0), ("sys.exit(7)", 7), ("os.kill(os.getpid(), 9)", 137)]
)
def test_run_exits_as_the_job_did_and_leaves_its_output_alone(rig, source, status):
    result = rig.run(
        script(f"rankscope.step(); say('out'); rankscope.flush(); {source}"), status=status
    )
    assert result.stdout == '"out"\n'
    assert steps(result.records) == [0]
    assert result.stderr.splitlines()[1].split()[:2] == ["0", "1"]


def test_run_provides_the_package_and_changes_nothing_else_for_the_job(rig):
    look = ["sh", "-c", "ulimit -Sn; grep -E 'SigBlk|SigIgn' /proc/self/status; ls /proc/self/fd"]
    low = ["sh", "-c", 'ulimit -Sn 500; exec "$@"', "sh"]
    under_run = rig.call([*low, rig.command, "run", *look])
    assert under_run.stdout == rig.call([*low, *look]).stdout
    assert "no process registered" in under_run.stderr
    assert len(list(rig.folder.glob("rankscope-*.pb"))) == 1
    source = "say([os.environ['PYTHONPATH'].split(':')[1], os.environ['RANKSCOPE_SOCKET']])"
    kept, socket = json.loads(rig.run(script(source), env={"PYTHONPATH": "/mine"}).stdout)
    assert kept == "/mine"
    assert not (rig.folder / socket).parent.exists()


def test_run_passes_a_signal_on_and_still_writes_the_trace(rig):
    source = """
        signal.signal(signal.SIGTERM, lambda *_: (rankscope.mark("saved"), sys.exit(3)))
        say(rankscope.register())
        time.sleep(60)
    """
    run = rig.start([rig.command, "run", "-o", "t.pb", "--", *script(source)])
    run.hear()
    run.send_signal(signal.SIGTERM)
    assert run.wait(timeout=20) == 3
    assert select_records(rig.records("t.pb"), "Marker", name="saved")


@pytest.mark.parametrize("own_group", [False, True])
@pytest.mark.slow
def test_a_signal_to_the_whole_group_reaches_the_job_once(rig, own_group):
    source = f"""
        if {own_group}: os.setpgid(0, 0)
        wanted = [signal.SIGINT, signal.SIGUSR1]
        signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
        time.sleep(0.3)
        say()
        got = [signal.sigtimedwait(wanted, 20)]
        while got[-1]: got.append(signal.sigtimedwait(wanted, 1))
        say(sorted(info.si_signo for info in got[:-1]))
    """
    run = rig.start([rig.command, "run", "-o", "t.pb", "--", *script(source)])
    run.hear()
    os.killpg(run.pid, signal.SIGINT)
    os.killpg(run.pid, signal.SIGUSR1)
    assert run.hear() == [signal.SIGINT, signal.SIGUSR1]
    assert run.wait(timeout=20) == 0


@pytest.mark.slow
def test_run_writes_more_than_its_store_holds(rig):
    (rig.folder / "small.json").write_text('{"store_size": "1MiB"}')
    source = "for n in range(150_000): rankscope.mark('m'); n % 5000 or time.sleep(0.1)"
    records = rig.run(script(source), "--config", "small.json").records
    assert len(select_records(records, "Marker", name="m")) == 150_000


def test_run_replaces_an_old_trace_only_if_the_job_starts(rig):
    old = rig.folder / "t.pb"
    old.write_bytes(bytes(100_000))
    rig.error("run", "-o", old, "--", "/no/such/program")
    assert old.stat().st_size == 100_000
    rig.cli("run", "-o", old, "--", "true")
    assert "cut short" not in rig.cli("export", old, "--format", "jsonl").stderr


@pytest.mark.slow
def test_names_stay_text_in_every_output(rig):
    monitor = rig.serve("--bpf", "auto")
    source = f"""
        open("/proc/self/comm", "wb").write("前向前向前".encode()[:14])
        rankscope.register()
        with rankscope.range({NASTY!r}, domain="\\ud800\\0"): time.sleep(0.01)
        rankscope.mark("前" * 100)
        rankscope.mark("not a step", domain="step")
    """
    rig.call(script(source), env={"RANKSCOPE_JOB": NASTY + "\udcff"})
    records = rig.trace("--last", "9s")
    assert {r["job"] for r in records} == {rig.ps()[0]["job"]} == {NASTY + "\ufffd"}
    assert select_records(records, "Marker", name=NASTY, domain="?\ufffd")
    assert select_records(records, "Marker", name="前" * 85)
    assert not steps(records)
    summary = rig.run(script("rankscope.step()"), env={"RANKSCOPE_JOB": NASTY}).stderr
    for shown in (rig.cli("ps").stdout, monitor.log(), summary):
        assert "\x1b" not in shown
        assert "\\x0a\\x1b[2J" in shown


@pytest.mark.slow
def test_export_reads_several_files_and_a_cut_one_and_refuses_the_rest(rig):
    first, second = (rig.run(script("rankscope.step()"), env={"RANK": r}).path for r in "01")
    both = rig.records(first, second)
    assert [steps(both, rank=rank) for rank in (0, 1)] == [[0], [0]]
    cut = rig.path()
    cut.write_bytes(first.read_bytes() + second.read_bytes()[:20])
    assert rig.records(cut) == rig.records(first)
    assert "cut short" in rig.cli("export", cut, "--format", "jsonl").stderr
    for content, words in [(b"", "empty"), (b"{}", "not a rankscope"), (b"\x08\x02", "version 2")]:
        cut.write_bytes(content)
        assert words in rig.error("export", first, cut, "--format", "jsonl")
    assert "both input and output" in rig.error("export", first, "--format", "jsonl", "-o", first)
    assert "No space" in rig.error("export", first, "--format", "chrome", "-o", "/dev/full")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "no command"),
        ("tarce", '"tarce"'),
        ("ps --jsno", '"--jsno"'),
        ("ps -zz", '"-zz"'),
        ("ps extra", '"extra"'),
        ("run", "COMMAND"),
        ("run -o t.pb -- /no/such/program", "cannot run /no/such/program"),
        ("decode /no/such/capture -o t.pb", "cannot read /no/such/capture"),
        ("run -o /no/such/t.pb -- true", "cannot write /no/such/t.pb"),
        ("run --detail some -- true", "normal or full"),
        ("trace -o t.pb", "exactly one of"),
        ("trace --last 1s --steps 2 -o t.pb", "exactly one of"),
        ("trace --last 1s", "-o FILE"),
        ("trace --last 1s -o", '"-o"'),
        ("trace --duration 2 -o t.pb", "with its unit"),
        ("trace --steps 0 -o t.pb", "above zero"),
        ("trace --last 1s --detail full -o t.pb", "cannot be combined"),
        ("trace --last 1s --ranks 3-1 -o t.pb", '"3-1"'),
        ("trace --last 1s --filter forward -o t.pb", "Marker:forward"),
        ("trace --last 1s -o t.pb", "no monitor at"),
        ("export t.pb", "--format"),
        ("export t.pb --format xml", "jsonl, perfetto, chrome, sqlite, csv"),
        ("export t.pb --format jsonl", "No such file"),
        ("serve --ring-size 6000", '"ring_size" must be a power of two'),
        ("serve --config none.json", "cannot read none.json"),
    ],
)
def test_a_mistake_is_one_line_with_its_cause_and_leaves_no_file(rig, arguments, words):
    assert words in rig.error(*arguments.split())
    assert not list(rig.folder.iterdir())


def test_every_command_has_help(rig):
    lines = rig.cli("--help").stdout.splitlines()
    commands = [line.split()[0] for line in lines if line.startswith("  ")]
    assert len(commands) >= 8
    for command in commands:
        assert rig.cli(command, "--help").stdout.startswith(f"Usage: rankscope {command}")
        assert f"## `{command}`" in (ROOT / "docs/commands.md").read_text()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b'{"store_sise": "1MiB"}', 'unknown key "store_sise"'),
        (b'{"store_size": 64}', '"store_size" must be a size'),
        (b'{"store_size": 99999999999999999999999}', '"store_size" must be'),
        (b'{"sum_below": 100}', '"sum_below" must be a time with its unit'),
        (b'{"scheduler": "maybe"}', '"scheduler" must be true or false'),
        (b'{"memory": null}', '"memory" must be'),
        (b'{"socket": 5}', '"socket" must be a path'),
        (b'{"group": "no-such-group"}', '"group" must be'),
        (b'{"max_trainers": [4]}', '"max_trainers" must be'),
        (b'{"memory": true, "bpf": "off", "memory": false}', '"memory" is given twice'),
        (b'{\n"memory": true\n"bpf": "off"}', "line 3 is not valid JSON"),
        (b"{} {}", "text follows"),
        (b"", "not valid JSON"),
        (b"[]", "one JSON object"),
        ("{}".encode("utf-16"), "save it as UTF-8"),
        (b" " * 20000, "16 KiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_configuration_is_named(rig, text, words):
    (rig.folder / "c.json").write_bytes(text)
    assert words in rig.error("serve", "--config", "c.json")


def test_a_whole_number_may_have_a_point(rig):
    (rig.folder / "c.json").write_text('{"max_trainers": 1.0}')
    rig.serve("--config", "c.json")
    answers = [rig.trainer("say(rankscope.register(timeout=9)); hear()").hear() for _ in range(2)]
    assert answers == [True, False]


def test_a_configuration_as_people_save_it_works_and_flags_override_it(rig):
    text = '\ufeff{\r\n // "socket": "old",\r\n "socket": "a.sock",\r\n "bpf": "required",\r\n}\r\n'
    (rig.folder / "c.json").write_bytes(text.encode())
    monitor = rig.serve("--config", "c.json")
    assert "listening on a.sock" in monitor.log()
    assert '"bpf" is off' in monitor.log()
    assert rig.cli("ps", "--json", "--socket", "a.sock").stdout == "[]\n"


def test_the_mean_step_of_runs_summary_leaves_out_the_start_up(rig):
    source = """
        rankscope.register(timeout=30)
        time.sleep(0.5)
        for _ in range(5):
            rankscope.step()
            time.sleep(0.01)
    """
    traced = rig.run(script(source))
    ended = select_records(traced.records, "Marker", domain="step", unfinished=None)
    mean_ms = re.search(r"MEAN STEP.*\n +0 +5 +([\d.]+) ms", traced.stderr)[1]
    assert float(mean_ms) * MS == pytest.approx(sum(map(length, ended[1:])) / 4, rel=0.01)


@pytest.mark.unsanitized
def test_the_demo_finds_its_fault_and_leaves_a_trace_to_open(rig, bpf):
    said = rig.call([ROOT / "scripts/demo", rig.folder]).stderr
    assert "MEAN STEP" in said
    verdict = why(rig, "demo.pb")
    blamed = [(f["rank"], f.get("culprit", {}).get("comm")) for f in verdict["findings"]]
    assert (2, "log-shipper") in blamed
    assert "log-shipper" in said
    assert "log-shipper" in (rig.folder / "demo.html").read_text()
    records = rig.records("demo.pb")
    for rank in range(4):
        assert len(steps(records, rank=rank)) == 80
        assert len(select_records(records, "Kernel", rank=rank, name="MatMul")) == 160
    assert not select_records(records, "Gap")
    assert b"rank 2 of demo" in (rig.folder / "demo.pftrace").read_bytes()
