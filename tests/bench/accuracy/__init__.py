"""The accuracy benchmark: real faults in real jobs, and rankscope's verdicts on their traces.

`scenarios` or `parallel_scenarios` turns a seed into a plan. `recorder` has `launcher` run it, as a
`synthetic`, `ddp` or `parallel` job with `faults` and `bugs`. `truth` says what it cost by the
job's own clock, and `score` judges the verdict. `simulate` does the same with simulated jobs.
"""


def seed_range(text):
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)
