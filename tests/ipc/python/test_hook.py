"""The start-up hook and its LD_PRELOAD form, and samples of Python's stacks. None needs PyTorch."""

import re
import shutil
import signal

import pytest

from support.needs import ROOT, need
from support.rig import NO_SAMPLES, PYTHON, script, select_records, until


def trainers(result):
    return int(re.search(r"records of (\d+) trainer", result.stderr)[1])


@pytest.mark.parametrize("switch", ["1", "0"])
def test_the_users_sitecustomize_still_runs_and_torch_is_not_imported(rig, switch):
    (rig.folder / "site").mkdir()
    (rig.folder / "site/sitecustomize.py").write_text("print('theirs ran'); VALUE = 7")
    (rig.folder / "site/torch.py").write_text("print('torch was imported')")
    source = "import sitecustomize, sys; print(sitecustomize.VALUE, 'rankscope' in sys.modules)"
    env = {"PYTHONPATH": f"{rig.env['PYTHONPATH']}:site", "RANKSCOPE_HOOK": switch}
    result = rig.run([PYTHON, "-c", source], env=env)
    assert result.stdout == "theirs ran\n7 False\n"
    assert trainers(result) == 0


def test_a_python_too_old_for_the_hook_runs_its_own_sitecustomize_and_says_nothing(rig):
    python = ROOT / "build/old-python/bin/python"
    need(python.exists(), "Python 3.8; run scripts/install-torch with micromamba")
    ours = rig.env["PYTHONPATH"]
    for folder in ("site", "another"):
        (rig.folder / folder).mkdir()
    (rig.folder / "site/sitecustomize.py").write_text("VALUE = 7")
    shutil.copy(f"{ours}/sitecustomize.py", rig.folder / "another")
    source = (
        f"import site, sitecustomize, sys; site.addsitedir({ours!r});"  # which runs our .pth
        "print((sitecustomize.VALUE, '_rankscope_hook' in sys.modules))"
    )
    env = {"PYTHONPATH": f"{ours}:another:site", "RANKSCOPE_HOOK": "1", "RANK": "0"}
    result = rig.call([python, "-c", source], env=env)
    assert (result.stdout, result.stderr) == ("(7, False)\n", "")


def test_a_warning_from_a_watched_import_names_the_line_that_imports(rig):
    (rig.folder / "torch.py").write_text("import warnings; warnings.warn('old', stacklevel=2)")
    result = rig.call([PYTHON, "-c", "pass\nimport torch"], env={"RANKSCOPE_HOOK": "1"})
    assert result.stderr.startswith("<string>:2: UserWarning: old")


def test_a_hooked_function_is_recorded_and_its_warnings_name_its_caller(rig):
    """On the system's Python, which may not be the version that has PyTorch."""
    (rig.folder / "safetensors").mkdir()
    (rig.folder / "safetensors/torch.py").write_text(
        "import warnings\ndef save_file(tensors, path): warnings.warn('old', stacklevel=2)"
    )
    source = """
        import inspect, pickle, warnings, safetensors.torch as module
        from rankscope._torch import phases
        def save(): module.save_file({}, "path")
        phases.hook_safetensors(module)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(100): save()
        assert {(w.filename, w.lineno) for w in caught} == {
            ("<string>", save.__code__.co_firstlineno)
        }
        assert pickle.loads(pickle.dumps(module.save_file)) is module.save_file
        assert inspect.getfullargspec(module.save_file).args == ["tensors", "path"]
    """
    assert len(select_records(rig.run(script(source)).records, "Marker", name="save")) == 100


def test_a_torch_that_is_nothing_like_ours_still_imports(rig):
    (rig.folder / "torch.py").write_text("VALUE = 7")
    result = rig.run([PYTHON, "-W", "error", "-c", "import torch; print(torch.VALUE)"])
    assert result.stdout == "7\n"
    assert result.stderr.count("warning: not recording PyTorch: AttributeError") == 1


def test_a_switch_that_means_nothing_is_named(rig):
    said = rig.call([PYTHON, "-c", ""], env={"RANKSCOPE_HOOK": "maybe"}).stderr
    assert "RANKSCOPE_HOOK must be 1 or 0, not 'maybe'" in said


def test_ranks_register_as_python_starts_and_launchers_and_helpers_do_not(rig):
    (rig.folder / "torchrun").write_text(
        "import os, subprocess, sys\n"
        "for rank in '01':\n"
        "    subprocess.run([sys.executable, 'job.py'], env=dict(os.environ, RANK=rank))"
    )
    (rig.folder / "job.py").write_text(
        "import subprocess, sys\n"
        "threads = 'import os; print(len(os.listdir(\"/proc/self/task\")))'\n"
        "subprocess.run([sys.executable, '-c', threads])"
    )
    result = rig.run([PYTHON, "-u", "torchrun"], env={"RANK": "0", "SLURM_PROCID": "0"})
    assert trainers(result) == 2
    assert result.stdout == "1\n1\n"


@pytest.mark.unsanitized
def test_the_preloaded_form_registers_a_program_and_not_its_shell(rig):
    rig.serve()
    env = {"LD_PRELOAD": f"{rig.prefix}/lib/librankscope-preload.so"}
    rig.start(["sh", "-c", "RANK=3 sleep 60 & RANK=4 sleep 60 & sleep 60 & wait"], env=env)
    until(lambda: [t["rank"] for t in rig.ps()] == [0, 3, 4])
    for trainer in rig.ps():
        with open(f"/proc/{trainer['pid']}/comm") as comm:
            assert comm.read() == "sleep\n"


HANGS = """
    def stuck():
        threading.Event().wait()
    def busy():
        while True: pass
    threading.Thread(target=busy, name='=saver; "x"', daemon=True).start()
    say(rankscope.register())
    stuck()
"""


@pytest.mark.slow
def test_with_no_sample_period_a_hang_has_a_file_and_a_line_only_on_request(rig):
    rig.serve(NO_SAMPLES)
    (rig.folder / "job.py").write_text(script(HANGS)[-1])
    lines = (rig.folder / "job.py").read_text().splitlines()
    trainer = rig.start([PYTHON, "job.py"])
    assert trainer.hear()
    assert not select_records(rig.trace("--duration", "300ms"), "Sample")
    samples = until(lambda: select_records(rig.trace("--duration", "1s", "--stacks"), "Sample"))
    main = select_records(samples, "Sample", tid=trainer.pid, comm="MainThread")[-1]
    path, line = rig.folder / "job.py", lines.index("    threading.Event().wait()") + 1
    assert main["userStack"].startswith(f"<module> ({path}:{len(lines)});stuck ({path}:{line});")
    [*_, other] = select_records(samples, "Sample", comm='=saver; "x"')
    assert other["tid"] != trainer.pid
    assert other["userStack"].split(";")[-1].startswith("busy (")
    until(lambda: not select_records(rig.trace("--last", "300ms"), "Sample"))

    trainer.send_signal(signal.SIGSTOP)
    stopped = rig.trace("--duration", "300ms", "--kinds", "Sample")
    assert select_records(stopped, "Sample", tid=trainer.pid)[-1]["userStack"] == main["userStack"]


def test_a_thread_that_is_stuck_with_the_lock_of_the_thread_list_is_sampled(rig):
    rig.serve()
    trainer = rig.trainer("with threading._active_limbo_lock: say(rankscope.register()); hear()")
    assert trainer.hear()
    samples = until(lambda: rig.trace("--duration", "400ms", "--kinds", "Sample"), timeout=5)
    assert samples[-1]["userStack"].split(";")[-1].startswith("hear (")


def test_a_deep_stack_keeps_its_innermost_frames(rig):
    source = """
        def a_function_with_a_name_so_long_that_it_fills_the_record(depth):
            if depth: return a_function_with_a_name_so_long_that_it_fills_the_record(depth - 1)
            innermost()
        def innermost(): say(rankscope.register()); hear()
        a_function_with_a_name_so_long_that_it_fills_the_record(500)
    """
    rig.serve()
    assert rig.trainer(source).hear()
    records = until(lambda: rig.trace("--duration", "400ms", "--kinds", "Sample"))
    frames = records[-1]["userStack"].split(";")
    assert frames[0].startswith("a_function_with")
    assert frames[-2].startswith("innermost (")
    assert 8000 < len(records[-1]["userStack"]) < 8192


@pytest.mark.slow
def test_trainers_fork_and_exit_unharmed_while_they_are_sampled(rig):
    source = """
        for _ in range(20):
            if not os.fork():
                rankscope.mark("child")
                time.sleep(0.01)
                sys.exit(5)
            assert os.wait()[1] == 5 << 8
    """
    result = rig.run(script(f"rankscope.register()\nif True:{source}"), "--stacks")
    assert len(select_records(result.records, "Marker", name="child")) == 20
    assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_a_backward_pass_is_trusted_to_end_with_its_last_collective_only_while_it_does(rig):
    trainer = rig.trainer(
        """
        from rankscope._torch import works
        class Work:
            def __init__(self, is_done): self.is_completed = lambda: is_done
        watch, wakes = works.watch, []
        def backward(*completions, then=lambda: None):
            wakes.clear()
            for is_done in completions: watch.add(Work(is_done), 0, True, ())
            then()
            watch.end_pass()
            return len(wakes)
        def go_on_long_after():
            while watch.pending: time.sleep(0.01)
            with watch._looking: time.sleep(0.01 + (time.monotonic() - watch._passed_s) / 10)
        wake, watch._wake = watch._wake, lambda: wakes.append(1)
        say([backward(True, True) for _ in range(34)])
        say([backward(True, False), backward(True, True)])
        watch.pending.clear(), backward(True, True), wake()
        say(backward(True, then=go_on_long_after))
        with watch._looking: say(backward(True))
        # Nothing wakes the thread for this one, and it still ends it.
        say(backward(True, then=go_on_long_after))
        """
    )
    assert trainer.hear() == [2, *[1] * 31, 2, 1]
    assert trainer.hear() == [2, 3]
    assert [trainer.hear() for _ in range(3)] == [1, 1, 0]
