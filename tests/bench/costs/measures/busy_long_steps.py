"""The live verdict on a busy node with steps of 10 s."""

from bench.costs.busy_node import measure_steps

SLOW_STEP_S = 13


def measure(bench):
    step_ms = bench.size(10_000, 2_000)
    return measure_steps(bench, step_ms, 8, 2, log_limit_s=3 * SLOW_STEP_S + 1)
