"""Scores the verdict on simulated parallel jobs, and measures the noise that they are given."""

import dataclasses
import functools
import json
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from support.needs import ROOT
from support.synthetic import parallel_cases, parallel_noise, parallel_trace

from .recorder import RANKSCOPE, BenchmarkError
from .score import Outcome, report, why
from .stage import FORK

SETS = {"healthy": parallel_cases.HEALTHY, "faulty": parallel_cases.FAULTY}
SETS["all"] = SETS["healthy"] + SETS["faulty"]
SETS |= {name: (name,) for name in SETS["all"]}


def judge(folder, seed, only, drift, keep, rankscope):
    import trace_pb2

    case = parallel_cases.case(seed, SETS[only], drift=drift)
    [trace] = parallel_trace.write(trace_pb2, case.run, folder / f"{seed}.pb")
    truth = json.dumps(case.truth())
    outcome = Outcome(json.loads(truth), why(trace, rankscope))
    if keep:
        trace.with_suffix(".json").write_text(truth + "\n")
    else:
        trace.unlink()
    return outcome


def simulate(options):
    if options.only not in SETS:
        raise BenchmarkError(f"--only takes one of {', '.join(SETS)}")
    with tempfile.TemporaryDirectory() as scratch:
        compile_proto = ["protoc", f"-I{ROOT}/proto", f"--python_out={scratch}", "trace.proto"]
        subprocess.run(compile_proto, check=True)
        sys.path.insert(0, scratch)
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        shared = {name: getattr(options, name) for name in ("only", "drift", "keep", "rankscope")}
        with FORK.Pool(options.processes, signal.signal, (signal.SIGTERM, signal.SIG_DFL)) as pool:
            outcomes = pool.map(functools.partial(judge, folder, **shared), options.seeds, 1)
    return report(outcomes)


def noise(options):
    rows = []
    for trace in options.traces:
        argv = [RANKSCOPE, "analyze", trace, "--tool", "ledger", "--json"]
        result = subprocess.run(argv, capture_output=True, text=True)
        try:
            if result.returncode:
                raise ValueError(result.stderr.strip())
            measured = parallel_noise.measure([*map(json.loads, result.stdout.splitlines())])
        except ValueError as error:
            raise BenchmarkError(f"{trace}: {error}") from None
        rows.append(json.dumps(dataclasses.asdict(measured)))
    print("[\n" + ",\n".join(rows) + "\n]")
    return True
