"""A data-parallel job as Ascend captures, a folder for each rank as torch_npu keeps them."""

from support.prof import LAST_TASK_ID, US, Capture

FORWARD = [("aclnnMatmul_MatMulV2", "MatMulV2"), ("aclnnRelu_Relu", "Relu")]
BACKWARD = [("aclnnReluGrad_ReluGrad", "ReluGrad"), ("aclnnMm_MatMulV3", "MatMulV3")]
GRAPH = [("optimizer/ApplyAdam", "ApplyAdamD"), ("optimizer/Assign", "Assign")]
GROUP = "10.0.0.1%eth0_60000_0_1750000000"
LONG_TEXT = "".join(f"loss {n}: 0.25, " for n in range(25))  # three records' worth
MODEL_ID = 7


def compute(capture, step, kernel_ns):
    capture.keypoint(2, step)
    with capture.range("forward", "model", stream=1):
        for name, op_type in FORWARD:
            capture.kernel(name, op_type, kernel_ns, vector=op_type == "Relu")
    if step == 2:  # the ids then wrap, and those of the first steps are used again
        capture.skip_to_task(1, LAST_TASK_ID)
    with capture.range("backward", "model"):
        for name, op_type in BACKWARD:
            capture.kernel(name, op_type, kernel_ns)
    capture.keypoint(3, step)
    capture.mark("gradients ready", stream=1)


def make_job(
    ranks=8,
    steps=6,
    kernel_ns=lambda rank, step: 500 * US + rank * US,
    stall_ns=lambda rank, step: 0,
    transfer_ns=lambda step: 200 * US,
    chip=5,
    now=1000 * US,
):
    """The captures, not yet written. Steps count from 1, and each has six kernels.

    A stall is time that the host lets pass inside the step, before it launches anything. Each
    capture's `steps` has the start and end of its steps by number, in Unix time.
    """
    captures = [Capture(r, chip, r % 8, 4000 + r, f"node{r // 8}", now) for r in range(ranks)]
    graphs = [capture.load_graph(MODEL_ID, GRAPH, stream=3) for capture in captures]
    for step in range(1, steps + 1):
        starts, collectives = [], []
        for rank, capture in enumerate(captures):
            starts.append(capture.keypoint(60000, step))
            capture.now += stall_ns(rank, step)
            compute(capture, step, kernel_ns(rank, step))
            what = "hcom_allReduce_", 1024 * step, "FP16", GROUP, "MESH-RING", ranks
            collectives.append(capture.submit_collective(*what))
        all_here = max(capture.free_at(1) for capture in captures)
        for rank, capture in enumerate(captures):
            capture.run_collective(collectives[rank], all_here, transfer_ns(step))
            capture.replay(MODEL_ID, step, graphs[rank], [kernel_ns(rank, step) // 4] * len(GRAPH))
            capture.mark(LONG_TEXT, "log")
            end = capture.keypoint(60001, step)
            capture.steps[step] = tuple(map(capture.device_clock.unix_ns, (starts[rank], end)))
            capture.synchronize()
    return captures


def write_job(folder, slice_bytes=2 << 20, **options):
    """Writes make_job(**options) under `folder`. Each capture then has its PROF_ `folder`."""
    captures = make_job(**options)
    for capture in captures:
        top = folder / f"{capture.host}_{capture.pid}_20250615150640_ascend_pt"
        capture.write(top / f"PROF_000001_20250615150640000_{capture.pid}", slice_bytes)
        (top / f"profiler_info_{capture.rank}.json").write_text(f'{{"rank_id": {capture.rank}}}')
    return captures
