"""scripts/check-gpu, on hosts with no GPU."""

import os
import subprocess

import pytest

from support.needs import ROOT, need_simdevice, need_torch

pytestmark = pytest.mark.unsanitized


def check_gpu(*arguments, **variables):
    env = {**os.environ, "PYTHON": str(need_torch()), **variables}
    command = [ROOT / "scripts/check-gpu", *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True)


def test_with_no_gpu_it_says_so_and_checks_nothing():
    result = check_gpu(CUDA_VISIBLE_DEVICES="")
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("check-gpu: no usable GPU: PyTorch ")


def test_a_check_passes_on_the_simulated_device_and_another_is_skipped_aloud():
    need_simdevice()
    result = check_gpu("--device", "sim", "--only", "all-reduce,graph-callables")
    assert result.returncode == 0, result.stdout + result.stderr
    _, passed, skipped, totals = (" ".join(line.split()) for line in result.stdout.splitlines())
    assert passed == "PASS all-reduce 20 blocking and 20 async calls timed on the device"
    assert skipped == "SKIP graph-callables the simulated device has no make_graphed_callables"
    assert totals.startswith("1 passed, 0 failed, 1 skipped")
