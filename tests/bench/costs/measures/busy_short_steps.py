"""The live verdict on a busy node with steps of 0.1 s, which fill the step table."""

from bench.costs.busy_node import measure_steps


def measure(bench):
    healthy_steps, slow_steps = bench.size((1200, 300), (150, 40))
    return measure_steps(bench, 100, healthy_steps, slow_steps, log_limit_s=2)
