"""A simulated job whose ranks also have samples of their stacks, facts and exceptions."""

from support.synthetic.jobs import MS, Job
from support.synthetic.traces import span

TORCH = "/env/lib/python3.12/site-packages/torch"
LOOP = "<module> (/src/train.py:90);main (/src/train.py:70)"
FORWARD = f"{LOOP};_call_impl ({TORCH}/nn/modules/module.py:1750);forward (/src/model.py:12)"
BACKWARD = f"{LOOP};backward ({TORCH}/_tensor.py:640)"
SAMPLE_MS = 5


def stack_of(function, line=20):
    return f"{LOOP};{function} (/src/train.py:{line})"


def run_in(rank, ms, stack, **fields):
    """Works for that long, with a sample in every few milliseconds. With a wait, it sleeps."""
    start = rank.now
    for at in range(round(ms / SAMPLE_MS)):
        instant = start + at * SAMPLE_MS * MS + MS
        rank.add("sample", instant, instant, user_stack=stack, weight_ns=SAMPLE_MS * MS, **fields)
    if "wait_kind" in fields and "pid" not in fields:
        rank.off(ms)
    elif "pid" not in fields:
        rank.work(ms)


def calls(function, ms, **wait):
    return lambda rank: run_in(rank, ms, stack_of(function), **wait)


def instant(rank, kind, **fields):
    rank.add(kind, rank.now, rank.now, **fields)


def fact(rank, name, text):
    rank.records.append(span("fact", rank.now, rank.now, name=name, text=text))


def counter(rank, name, value):
    rank.records.append(span("counter", rank.now, rank.now, name=name, value=value))


def raises(rank, name, text, source="uncaught", function="update", **who):
    stack = f"{stack_of(function, 31)};cross_entropy ({TORCH}/nn/functional.py:3400)"
    instant(rank, "exception", name=name, text=text, source=source, user_stack=stack, **who)


class CodeJob(Job):
    """A step has 30 ms forward, 60 ms backward, a transfer of 5 ms, and 5 ms in the optimizer."""

    def run(self, count, faults=None, speed=1.0, transfer_ms=5):
        """A rank's fault comes before its forward pass."""
        for _ in range(count):
            for rank in self.ranks:
                (faults or {}).get(rank.number, lambda rank: None)(rank)
                for name, ms, stack in (("forward", 30, FORWARD), ("backward", 60, BACKWARD)):
                    with rank.range(name):
                        run_in(rank, ms * speed, stack)
            self.all_reduce(transfer_ms)
            for rank in self.ranks:
                with rank.range("optimizer"):
                    run_in(rank, 5 * speed, LOOP)
            self.end_step()
        return self

    def end(self, ms, statuses):
        """The open step lasts so much longer, and the ranks then exit with those statuses."""
        end = max(rank.now for rank in self.ranks) + ms * MS
        for rank, status in zip(self.ranks, statuses):
            rank.now = end = end + MS
            rank.end_step(self.step, unfinished=True)
            if status is not None:
                rank.exit(status=status)
        return self
