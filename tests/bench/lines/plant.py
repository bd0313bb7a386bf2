"""Writes a job's script anew, with a fault in one of its functions."""

import ast
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Optional

JOBS = {path.stem: path for path in sorted((Path(__file__).parent / "jobs").glob("*.py"))}

# Each takes `seconds`, in the function itself or in a library that it calls.
KINDS = {
    "sleep": "time.sleep(seconds)",
    "loop": "until = time.thread_time() + seconds\n"
    "while time.thread_time() < until: sum(range(300))",
    "library": "until = time.thread_time() + seconds\n"
    "while time.thread_time() < until: json.dumps([0.5] * 50, indent=1)",
    "socket": "ends = socket.socketpair()\nselect.select(ends[:1], [], [], seconds)\n"
    "ends[0].close(), ends[1].close()",
    "lock": "threading.Event().wait(seconds)",
}
PREAMBLE = "import itertools, json, os, select, socket, threading, time\n_calls = itertools.count()"


@dataclass
class Fault:
    function: str
    kind: str
    step_seconds: float
    first_step: int = 0
    rank: Optional[int] = None  # None: every rank
    is_in_worker: bool = False


def calls_of(job):
    """How often a step calls each function that may get a fault."""
    lines = [line for line in JOBS[job].read_text().splitlines() if line.startswith("CALLS")]
    return {k: v for line in lines for k, v in ast.literal_eval(line.split("= ", 1)[1]).items()}


def write(job, fault, path):
    tree = ast.parse(JOBS[job].read_text())
    if fault:
        calls = calls_of(job)[fault.function]
        on_rank = "True" if fault.rank is None else f"os.environ['RANK'] == '{fault.rank}'"
        body = f"seconds = {fault.step_seconds / calls}\n{KINDS[fault.kind]}"
        test = f"if next(_calls) >= {fault.first_step * calls} and {on_rank}:\n"
        [function] = (
            node
            for node in ast.walk(tree)
            if isinstance(node, ast.FunctionDef) and node.name == fault.function
        )
        function.body[:0] = ast.parse(test + textwrap.indent(body, "    ")).body
    tree.body[1:1] = ast.parse(PREAMBLE).body
    path.write_text(ast.unparse(tree))
