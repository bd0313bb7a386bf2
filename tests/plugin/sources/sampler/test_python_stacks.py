"""Stacks, waits and exceptions, read from the memory of real interpreters."""

import json
import re
import textwrap
from pathlib import Path

import pytest

from support.needs import ROOT, need, need_root
from support.rig import ALICE, BOB, NO_SAMPLES, PYTHON, as_user, script, select_records, until
from support.synthetic.traces import why

pytestmark = pytest.mark.slow
VERSIONS = {
    **{v: ROOT / f"build/pythons/{v}/bin/python" for v in ("3.9", "3.10", "3.13", "3.14")},
    "3.11": Path(PYTHON),
    "3.12": ROOT / "build/torch/bin/python",
}
PROGRAM = """
    import ctypes, os, threading, time
    class Worker(threading.Thread):
        def __init__(self):
            self.path = "a text before the name"
            super().__init__(name="Lader \\u00fc\\u4e2d\\U0001f600", daemon=True)
        def run(self):
            größe(3)
    def größe(depth):
        if depth:
            return größe(
                depth - 1,
            )
        threading.Event().wait()
    def batches():
        for number in range(3):
            yield number
        time.sleep(600)
    class Opens:
        def __init__(self):
            self.all = [batch for batch in batches()]
    def lookup(table):
        return table["labels"]
    def main():
        Worker().start()
        threading.Thread(target=lambda: os.read(os.pipe()[0], 1), name="piped", daemon=True).start()
        print(1, flush=True)
        try:
            lookup({})
        finally:
            sorted([1], key=lambda _: Opens())
    FAR
    main()
"""


def attach(rig, source, python=PYTHON, rank=0, **options):
    """A program with no agent, which says when it is ready."""
    path = rig.path(".py")
    path.write_text(textwrap.dedent(source).replace("FAR", "\n" * 400))
    process = rig.start([python, path], **options)
    process.said = process.hear()
    rig.cli("attach", process.pid, "--rank", rank, "--job", "bare")
    return process


def stacks(rig, **options):
    """The last sample of each thread, by its name."""
    records = rig.trace("--duration", "400ms", "--kinds", "Sample", **options)
    return {r["comm"]: r for r in select_records(records, "Sample")}


def functions(sample):
    return [frame.split()[0] for frame in sample["userStack"].split(";")]


@pytest.mark.parametrize("version", VERSIONS)
def test_each_python_gives_what_py_spy_gives_and_the_exception_in_hand(rig, version):
    spy = ROOT / "build/venv/bin/py-spy"
    need(VERSIONS[version].exists() and spy.exists(), "py-spy and Python; run scripts/check")
    rig.serve(bpf=True)
    process = attach(rig, PROGRAM, VERSIONS[version])
    found = stacks(rig)
    theirs = json.loads(rig.call([spy, "dump", "--json", "--pid", process.pid]).stdout)
    assert sorted(found) == ["Lader \u00fc\u4e2d\U0001f600", "MainThread", "piped"]
    assert {s["tid"]: s["userStack"] for s in found.values()} == {
        thread["os_thread_id"]: ";".join(
            f"{f['name'].split('.')[-1]} ({f['filename']}:{f['line']})"  # it qualifies names
            for f in reversed(thread["frames"])
        )
        for thread in theirs
    }
    assert [found[name]["waitKind"] for name in sorted(found)] == ["lock", "timer", "pipe"]

    records = rig.trace("--last", "10s")
    raised = select_records(records, "Exception")[-1]
    assert (raised["name"], raised["text"], raised["source"]) == ("KeyError", "labels", "handling")
    assert re.findall(r"(\w+) \(.*?:(\d+)\)", raised["userStack"]) == [
        ("main", "29"),
        ("lookup", "23"),
    ]
    assert select_records(records, "Fact", name="python")[0]["text"].startswith(version)


@pytest.mark.parametrize(
    ("folder", "words"), [("old-python", "before 3.9"), ("pythons/free-threaded", "3.14")]
)
def test_an_unknown_version_is_said_to_be_one(rig, folder, words):
    python = ROOT / f"build/{folder}/bin/python"
    need(python.exists(), f"{python}; run scripts/install-torch")
    rig.serve(bpf=True)
    attach(rig, PROGRAM, python)
    assert stacks(rig) == {}
    [job] = why(rig)["jobs"]
    assert any(f"no Python stacks, as its Python is {words}" in note for note in job["notes"])


def test_a_stack_that_cannot_be_read_whole_is_dropped_and_counted(rig):
    """A chain of frames that seems to have no end is what a torn link looks like."""
    rig.serve(bpf=True)
    source = """
        import signal, sys
        def deeper(depth):
            deeper(depth - 1) if depth else (print(1, flush=True), signal.pause())
        sys.setrecursionlimit(6000)
        deeper(5000)
    """
    attach(rig, source)
    records = rig.trace("--duration", "1500ms", "--stacks")
    assert not select_records(records, "Sample")
    until(lambda: any("were dropped" in note for note in why(rig)["jobs"][0]["notes"]))
    assert select_records(rig.trace("--last", "1m"), "Counter", name="torn_stacks")[0]["value"] > 0


def test_a_thread_that_keeps_the_gil_a_stopped_process_and_a_child_are_read(rig):
    rig.serve(bpf=True)
    source = """
        import ctypes, os, signal
        def keeps_the_gil():
            print(1, flush=True)
            ctypes.PyDLL(None).pause()
        def stops():
            os.kill(os.getpid(), signal.SIGSTOP)
        keeps_the_gil() if os.fork() else stops()
    """
    attach(rig, source)
    samples = select_records(rig.trace("--duration", "600ms", "--stacks"), "Sample")
    assert {functions(sample)[-1] for sample in samples} == {"keeps_the_gil", "stops"}


def test_a_wait_names_its_peer_or_its_file_and_mount(rig):
    rig.serve(bpf=True)
    source = """
        import os, socket, threading
        def start(name, call):
            threading.Thread(target=call, name=name).start()
        server = socket.create_server(("127.0.0.1", 0))
        start("blocking", lambda: socket.create_connection(server.getsockname()).recv(1))
        os.mkfifo("fi;fo")
        start("opening", lambda: open("fi;fo"))
        print(server.getsockname()[1], flush=True)
    """
    process = attach(rig, source)
    found = stacks(rig)
    waits = {name: (r["waitKind"], r["waitName"]) for name, r in found.items()}
    assert waits["blocking"] == ("socket", f"127.0.0.1:{process.said}")
    assert waits["opening"] == ("file", f"{rig.folder}/fi;fo")
    assert re.fullmatch(r"/(tmp)? \(\w+\)", found["opening"]["mount"])


def test_stacks_that_change_all_the_time_are_real_ones(rig):
    """Each function calls only the next. Calls of under a microsecond fool 1% of the reads."""
    source = """
        def one(n):
            return two(n) + two(n)
        def two(n):
            return sum(three(n))
        def three(n):
            yield four(n)
        def four(n):
            return one(n - 1) if n else 1
        until = time.monotonic() + 2
        while time.monotonic() < until:
            for _ in range(100):
                one(4)
            rankscope.step()
    """
    samples = select_records(rig.run(script(source)).records, "Sample")
    chains = [functions(s) for s in samples if "one" in functions(s)]
    assert len(chains) > 20
    deepest = ["<module>", *["one", "two", "three", "four"] * 5]
    assert all(chain[0] == "<module>" for chain in chains)
    assert sum(chain != deepest[: len(chain)] for chain in chains) <= 3 + len(chains) / 20


def test_a_job_that_hung_before_it_was_attached_gets_its_rank_and_line(rig):
    rig.serve(bpf=True)
    library = rig.folder / "site-packages/torch/distributed/c10d.py"
    library.parent.mkdir(parents=True)
    library.write_text("def barrier(lock):\n    lock.acquire()\n    lock.acquire()\n")
    source = f"""
        import os, sys, threading
        sys.path.append("{library.parent}")
        import c10d
        def read_shard():
            os.read(os.pipe()[0], 1)
        print(1, flush=True)
        read_shard() if os.environ["IS_LATE"] else c10d.barrier(threading.Lock())
    """
    for rank in range(2):
        attach(rig, source, rank=rank, env={"IS_LATE": "1" * rank})
    [finding] = until(lambda: why(rig)["findings"])
    assert (finding["verdict"], finding["rank"], finding["ranks"]) == ("hung", 1, [1])
    assert (finding["where"]["function"], finding["where"]["line"]) == ("read_shard", 6)
    assert finding["waitsOn"]["kind"] == "pipe"


SLEEPER = """
    assert rankscope.register(timeout=10)
    def rests():
        say()
        hear()
    rests()
"""


def test_only_its_owner_sees_a_stack_and_only_harmless_variables_are_recorded(rig):
    need_root()
    rig.serve()
    env = {"OMP_NUM_THREADS": "3", "HF_TOKEN": "secret-token"}
    rig.start([*script(SLEEPER), "--key=secret-key"], env=env, **as_user(ALICE)).hear()
    assert functions(stacks(rig, **as_user(ALICE))["MainThread"])[-2:] == ["rests", "hear"]
    assert stacks(rig, **as_user(BOB)) == {}
    records = rig.trace("--last", "10s")
    assert select_records(records, "Fact", name="OMP_NUM_THREADS", text="3")
    assert "secret" not in json.dumps(records)


def test_a_process_that_is_not_dumpable_is_not_read(rig):
    need_root()
    rig.serve()
    hides = "import ctypes; ctypes.CDLL(None).prctl(4, 0)\n"
    rig.trainer(hides + textwrap.dedent(SLEEPER), **as_user(ALICE)).hear()
    assert stacks(rig) == {}
    assert any("may not read its memory" in note for note in why(rig)["jobs"][0]["notes"])


def test_a_container_has_the_hosts_thread_ids_and_a_period_of_zero_waits_for_a_trace(rig):
    need_root()
    rig.serve(NO_SAMPLES)
    rig.trainer(SLEEPER, wrapper=["unshare", "--pid", "--fork", "--kill-child"]).hear()
    assert not select_records(rig.trace("--duration", "600ms"), "Sample")
    assert stacks(rig)["MainThread"]["tid"] == rig.ps()[0]["pid"]
