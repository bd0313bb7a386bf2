"""Reads each step's device time from a trace of torch.profiler's, without rankscope's importer."""

STEP_PREFIX = "check-gpu step "
_DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
_LAUNCHES = ("cuda_runtime", "cuda_driver")


def union_length(intervals):
    total, reached = 0, float("-inf")
    for start, end in sorted(intervals):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def work_ns_by_step(events):
    """A kernel belongs to the step whose range holds its launch, from whichever thread."""

    def select(*categories):
        return [event for event in events if event.get("cat") in categories]

    launched_us = {e.get("args", {}).get("correlation"): e["ts"] for e in select(*_LAUNCHES)}
    kernels = [(launched_us.get(e["args"]["correlation"]), e) for e in select(*_DEVICE_WORK)]
    work_ns = {}
    for step in select("user_annotation"):
        if not step["name"].startswith(STEP_PREFIX):
            continue
        intervals = [
            (kernel["ts"], kernel["ts"] + kernel["dur"])
            for at_us, kernel in kernels
            if at_us is not None and step["ts"] <= at_us < step["ts"] + step["dur"]
        ]
        work_ns[int(step["name"][len(STEP_PREFIX) :])] = 1000 * union_length(intervals)
    return work_ns
