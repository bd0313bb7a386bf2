"""The accuracy benchmark: real faults in real jobs, and rankscope's verdicts on their traces.

`scenarios` turns a seed into a plan. `recorder` has `launcher` run it, as a `synthetic` or a `ddp`
job with `faults`. `truth` says what it cost by the job's own clock, and `score` judges the verdict.
"""
