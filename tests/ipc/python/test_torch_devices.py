"""The hook's timing events, under real PyTorch on the simulated asynchronous device."""

import json
import statistics
import subprocess

import pytest
from bench.accuracy.device_scenarios import scenario
from bench.accuracy.recorder import Recorder
from bench.accuracy.score import Outcome
from bench.accuracy.score import why as verdict_of

from support.cgroups import cgroup
from support.findings import assert_mentions, await_finding
from support.needs import ROOT, need_program, need_root, need_simdevice
from support.rig import script, select_records
from support.synthetic.traces import why

JOBS = ROOT / "tests/torch"
LAYOUTS = ("ddp", "fsdp", "dtensor")
STEPS = 8
ALL_LAYOUTS = f"""
import dataclasses, json, os, torch, torch.distributed as dist
from bench.accuracy.device_training import Options, train
torch.sim.set_device(int(os.environ["RANK"]))
dist.init_process_group("simccl")
options = [Options(layout, steps={STEPS}, work_ms=100, item_every=4) for layout in {LAYOUTS}]
results = [dataclasses.asdict(train(each)) for each in options]
os.write(1, json.dumps([dist.get_rank(), results]).encode() + b"\\n")
"""


@pytest.fixture
def python(rig):
    rig.env["PYTHONPATH"] += f":{ROOT}/tests:{ROOT}/tests/standins"
    rig.env.update(OMP_NUM_THREADS="1", HOME=str(rig.folder))
    return need_simdevice()


def torchrun(python, *arguments):
    launcher = [python.with_name("torchrun"), "--nproc-per-node", "2", "--standalone"]
    return [*launcher, "--local-addr", "127.0.0.1", *arguments]


def care(rig, python, *arguments, **env):
    result = rig.run([python, JOBS / "device_care.py", *arguments], env={"RANK": "0", **env})
    result.seen = json.loads(result.stdout)
    result.warnings = [line for line in result.stderr.splitlines() if "not recording" in line]
    return result


@pytest.mark.unsanitized
def test_ddp_fsdp_and_tensor_jobs_are_unchanged_and_get_their_devices_work(rig, python):
    job = torchrun(python, "--no-python", python, "-c", ALL_LAYOUTS)
    traced = rig.run(job)
    assert "not recording" not in traced.stderr
    hooked, plain = (dict(map(json.loads, r.stdout.splitlines())) for r in (traced, rig.call(job)))
    rows = why(rig, traced.path, "--steps")["jobs"][0]["steps"]
    work_ns = {(row["rank"], row["step"]): row.get("deviceWorkNs") for row in rows}
    for rank in (0, 1):
        for place, (result, unhooked) in enumerate(zip(hooked[rank], plain[rank])):
            assert result["losses"] == unhooked["losses"]
            assert result["counters"]["syncs"] == unhooked["counters"]["syncs"]
            assert result["counters"]["works_alive"] == unhooked["counters"]["works_alive"]
            shares = [
                work_ns[rank, place * STEPS + step] / result["work_ns"][step]
                for step in range(2, STEPS)
            ]
            assert statistics.median(shares) == pytest.approx(1, abs=0.02), LAYOUTS[place]
    timed = [
        [(r["commName"], r["seq"]) for r in records if "tid" not in r]
        for records in (select_records(traced.records, "Communication", rank=r) for r in (0, 1))
    ]
    assert len(timed[0]) > 100
    assert sorted(timed[0]) == sorted(timed[1])


@pytest.mark.unsanitized
def test_the_hook_never_waits_keeps_a_work_or_disturbs_a_capture(rig, python):
    result = care(rig, python)
    assert not result.warnings
    assert 2048 <= result.seen.pop("events_when_far_ahead") <= 2049  # the pool, and one probe
    assert result.seen == {
        "syncs": 0,
        "events_of_step": 8,
        "events_of_many_collectives": 40,
        "keeps_a_posted_tensor": False,
        "capture_violations": 0,
        "interrupted": True,
        "item_is_itself": True,
        "compiled_item": [2, 2],
        "child_status": 0,
    }


@pytest.mark.unsanitized
@pytest.mark.parametrize(("mode", "cause"), [("slow", "is slow"), ("failing", "failure")])
def test_a_bad_device_call_gives_one_warning_and_training_goes_on(rig, python, mode, cause):
    result = care(rig, python, mode)
    [warning] = result.warnings
    assert_mentions(warning, "device times", cause)
    assert result.seen == {"events_of_step": 0}
    assert_mentions(why(rig, result.path)["jobs"][0]["notes"][0], "not watched")


@pytest.mark.unsanitized
def test_with_one_hardware_queue_events_are_only_at_the_edges_of_phases(rig, python):
    result = care(rig, python, "count", CUDA_DEVICE_MAX_CONNECTIONS="1")
    assert result.seen["events_of_step"] == 6


@pytest.mark.unsanitized
def test_ddps_wait_is_timed_on_another_stream_than_it_was_built_on(rig, python):
    rows = why(rig, care(rig, python, "stream").path, "--steps")["jobs"][0]["steps"][3:]
    assert statistics.median(row["deviceWaitNs"] for row in rows) == pytest.approx(20e6, rel=0.1)


@pytest.fixture(scope="module")
def recorder():
    need_root()
    need_simdevice()
    with cgroup("cpu", "job") as group, Recorder(group) as found:
        group.set_highest_cpu_weight()
        yield found


@pytest.mark.unsanitized
@pytest.mark.parametrize(
    ("name", "setup"),
    [
        ("slower-device", {"layout": "fsdp", "spin": True, "queue_depth": 48}),
        ("slower-transfers", {"layout": "ddp", "hccl": True}),
        ("starving-gc", {"layout": "dtensor", "place": "forward"}),
        ("stuck-kernel", {"layout": "megatron", "spin": True, "item_every": 1}),
        ("absent-rank", {"layout": "ddp", "place": "backward"}),
    ],
)
def test_the_rank_and_the_cause_are_named(rig, bpf, recorder, name, setup):
    truth, trace = recorder.record(scenario(1, name, strength=1, world=2, **setup), rig.folder)
    outcome = Outcome(truth, verdict_of(trace))
    assert outcome.is_right, str(outcome)


@pytest.mark.unsanitized
def test_a_live_monitor_names_a_slower_device_and_then_its_stuck_kernel(rig, python):
    rig.serve(bpf=True)
    job = [JOBS / "on_device.py", "--layout", "tensor", "--layers", "50", "--item-every", "8"]
    job += ["--fault", "slow-device-then-stuck", "--steps", "1000"]
    rig.start(torchrun(python, *job), env={"RANKSCOPE_HOOK": "1", "SIM_QUEUE_DEPTH": "300"})

    def findings():
        return [f for f in why(rig)["findings"] if f["cause"] != "cpu-contention"]

    slow = await_finding(findings, "slow", 1, "slow-device")
    assert slow["steps"][0] == 16
    # Its collectives are too many to time them all, but the group's counters show that none waits.
    hung = await_finding(findings, "hung", 1, "slow-device", earlier=[(None, "slow-device")])
    assert hung["steps"] == [60, 60]
    assert_mentions(rig.cli("top", "--once").stdout, "DEVICE", "on its device (forward)")


@pytest.mark.unsanitized
def test_a_loss_on_a_device_that_is_far_behind_is_checked_with_no_synchronisation(rig, python):
    job = [JOBS / "on_device.py", "--fault", "nan", "--onset", "5", "--steps", "12"]
    traced = rig.run(torchrun(python, *job, "--item-every", "12"))
    finding = why(rig, traced.path)["findings"][0]
    assert (finding["cause"], finding["ranks"], finding["steps"][0]) == ("non-finite", [1], 5)
    for counted in map(json.loads, traced.stdout.splitlines()):
        assert counted["syncs"] < 12  # DDP's set-up has some
        assert counted["event_syncs"] == counted["stream_syncs"] == counted["device_syncs"] == 0


ASCEND = """
    import ctypes, types
    from rankscope._torch.device_api import DeviceApi
    ctypes.CDLL("./libascendcl.so")
    class Event:
        def __init__(self, enable_timing): self.npu_event = 1000
        def elapsed_time(self, end): raise AssertionError("this waits for the task queue")
    npu = types.SimpleNamespace(Event=Event, current_stream=None, set_device=None)
    api = DeviceApi(types.SimpleNamespace(npu=npu), types.SimpleNamespace(type="npu", index=3))
    start, end = api.new_event(), api.new_event()
    end.npu_event = 1250
    say(api.elapsed_ms(start, end))
    try: api.elapsed_ms(end, start)
    except RuntimeError as error: say(str(error))
"""
# As acl_rt.h declares it.
ASCEND_LIBRARY = """
int aclrtEventElapsedTime(float *ms, void *start, void *end)
{
    *ms = (float)((char *)end - (char *)start) / 100;
    return *ms < 0 ? 100000 : 0;
}
"""


def test_on_ascend_events_are_timed_by_the_runtime_itself(rig):
    build = [need_program("cc"), "-shared", "-xc", "-", "-Wl,-soname,libascendcl.so"]
    library = rig.folder / "libascendcl.so"
    subprocess.run([*build, "-o", library], input=ASCEND_LIBRARY, text=True, check=True)
    elapsed_ms, error = map(json.loads, rig.call(script(ASCEND)).stdout.splitlines())
    assert elapsed_ms == 2.5
    assert "100000" in error
