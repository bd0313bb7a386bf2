/* Every threshold of the verdict, with its unit and its reason. */
#pragma once

#include "proto/util/base.h"

/* Slowdowns */

/* Steps. Fewer say nothing of a job's health. */
#define MIN_STEPS 4
/* Steps. What comes less often is a single event. */
#define SEVERAL 3

/* Of the steps that it is in. A smaller slowdown is not worth anyone's time. */
#define LEAST_SHARE 0.05
/* The same, for ranks that share CPUs: they take them from each other by chance. */
#define LEAST_SHARE_AMONG_RANKS 0.15
/* The same, for uneven work. No division of it is perfect. */
#define LEAST_IMBALANCE_SHARE 0.08
/* In all. The scheduler's time slices alone add up to less. */
#define LEAST_COST_NS (40.0 * MS_NS)
/* Any machine stalls a process for this long now and then, however short its steps are. */
#define LEAST_STALL_NS (150.0 * MS_NS)
/* A loss of this much matters in a run of any length. A short run needs only LEAST_SHARE of it. */
#define LARGE_COST_NS (1.0 * SECOND_NS)
/* A slowdown that has gone on for so many steps, and so long, matters whatever it has cost. */
#define LASTING_STEPS 10
#define LASTING_NS (1.0 * SECOND_NS)

/* Standard errors. Many stretches of many series are tested, so two or three would be too few. */
#define LEAST_Z_SCORE 6.0
/* How much less a reference may vary than the steps after it, by luck alone. */
#define LUCK_FACTOR 4.0
/* Times the highest rise among the reference's own blocks of steps. */
#define BLOCK_MARGIN 2.0
/* Of a reference's steps: the slowest, which are cut down to the next. */
#define OUTLIER_SHARE 0.02

/*
 * On a shared machine the same work takes longer for seconds at a time, and more so where it varies
 * more from step to step. The drift is taken to be so many times that jitter, up to a share.
 */
#define DRIFT_BY_JITTER 8.0
#define MOST_DRIFT 0.6
/* It evens out over a time that is longer than both of these, down to a factor. */
#define DRIFT_NS (5.0 * SECOND_NS)
#define DRIFT_STEPS 30.0
#define LEAST_DRIFT_FACTOR (1 / 3.0)
/*
 * A CPU that shares its core has a second, slower speed, which it can keep for minutes. Work that
 * has risen by less than so many times its jitter, and MOST_DRIFT, may be only that.
 */
#define SLOW_CPU_BY_JITTER 24.0
/* Of its steps: what putting such a rise right must gain, on some ranks and on all. */
#define LEAST_DOUBTED_SHARE 0.08
#define LEAST_DOUBTED_SHARE_ON_ALL 0.15
/* Of a rank's work. Two healthy CPUs were measured to differ by 4% for a whole run. */
#define PEER_SPREAD 0.11
/* Steps. Over fewer, it can be twice as large. */
#define BRIEF_STEPS 12

/* Healthy steps after which a slowdown is over, however long its stall was. */
#define EPISODE_GAP_STEPS 50
/* Of a stretch's cost. If one step has this much, that step is the finding. */
#define STALL_SHARE 0.7
/* Of the distances between a fault's steps, which must be multiples of its period. */
#define PERIODIC_SHARE 0.8
/* Of a rank's work, from one step to the next. A CPU's own noise was measured at 0.02 to 0.1. */
#define LEAST_TURNOVER 0.15
/* Of the slowest ranks' lead over the mean. If one rank has this much, the load is not what varies.
 */
#define ONE_RANKS_SHARE 0.85
/* Times the transfers of other links that move the same data, for one that was always slow. */
#define SLOW_LINK_RATIO 3.0
/* Times the transfer of an operation like it. What seems to take longer has waits in it. */
#define RUN_MARGIN 2.0F
/* A fault this many times as large explains a smaller one beside it. */
#define SIDE_EFFECT_RATIO 3.0
/* Of every rank's work. Where it has all risen so much, the machine itself has become slower. */
#define SLOWER_CPU_SHARE 0.3
/* A wait that no record marks is as long as the fault behind it, to within this share, */
#define ECHO_SHARE 0.25
/* or this one, where it could as well be a second fault. */
#define EXACT_ECHO_SHARE 0.05
/* Of a step. A worker that is busy for less of it has waited for something to do. */
#define IDLE_WORKER_SHARE 0.95
/* Of a step's growth. If findings explain less, the rest was a wait for something else. */
#define EXPLAINED_SHARE 0.5
/* Of the time between the first rank and the last. If no rank has marked as much, none marks waits.
 */
#define MARKED_WAIT_SHARE 0.25
/* An operation that the rank waited in for less of its span ran beside its work. */
#define BACKGROUND_WAIT_SHARE 0.01
/* Of a step. Less pure work on a device says too little of its speed. */
#define LEAST_PURE_SHARE 0.01
/* Of a step. Where a device waits so long for launches, its spans vary with the host's speed. */
#define LAUNCH_BOUND_SHARE 0.25
/* Of a finding's cost. A rank that waits so long for another counts as waiting for it. */
#define WAITER_SHARE 0.2

/* Of a slowdown's excess. A phase with so much of it is where the time is. */
#define PHASE_SHARE 0.6
/* Of the time. Any loader with workers starts them in each epoch, unless it is told not to. */
#define LEAST_RESTART_SHARE 0.15
/* Of a step: what ranks with too many threads, or with one CPU, must wait for each other. */
#define LEAST_CROWDED_SHARE 0.2

/* Hints */

/* Of the time, for what every job has some of: work outside the model, transfers and a start-up. */
#define LEAST_HINT_SHARE 0.25
/* Importing PyTorch and joining a group take less. */
#define LEAST_START_UP_NS (8.0 * SECOND_NS)
/* Allocators and caches grow by less. */
#define LEAST_GROWTH_BYTES (64.0 * MIB)

/* Two runs */

/* Standard errors. A run has a few dozen functions that take any time. */
#define DIFF_Z_SCORE 3.0
/* Of a step: a change that is listed, and a sum of changes that makes a run slower or faster. */
#define LEAST_CHANGE_SHARE 0.02
#define LEAST_DIFF_SHARE 0.04
/* The most by which two equal runs are taken to differ in all their parts. */
#define MOST_RUN_NOISE 0.5
/* Of that noise: by how much one part's work, or its waits, may differ from the other parts'. */
#define WORK_SLACK 0.35
#define WAIT_SLACK 1.5

/* These bound the output and the work. */
#define MAX_EPISODES 2    /* of one cause on one rank; more are one finding that comes back */
#define MAX_RANKS_APART 3 /* with one cause at one time; more are one finding */
#define MAX_SLOWDOWNS 64  /* of a job; the smallest are dropped */
#define MAX_CHANGES 8     /* in one series */
#define MAX_STAGES 256
#define MAX_REPLAYS 64              /* steps, for one finding */
#define REPLAYED_SEGMENTS (1 << 20) /* for all findings, in one pass */
#define MAX_SUSPECTS 8              /* of a job that is not read whole */
#define MAX_GROUP_MATES 16          /* of one suspect, in one group or on its host */

/* Hangs */

/* A step is overdue after so many steps' length, and at least so long. */
#define HANG_STEPS 5
#define HANG_NS SECOND_NS
/* The same before the second step: start-up has long waits, and no steps to compare them with. */
#define START_HANG_NS (10 * SECOND_NS)
/* Hang limits. With nobody waiting for it, a rank may be saving, evaluating or shutting down. */
#define LONE_SLEEP_FACTOR 2
#define LONE_WORK_FACTOR 30
/* Hang limits. An awaited rank that runs, or is still starting, may be about to show progress. */
#define AWAITED_WORK_FACTOR 4
/* A call that only queues an operation returns sooner, and nobody sets a shorter time-out. */
#define MIN_TIMEOUT_NS SECOND_NS
/* The hook sees the end of a posted operation up to 50 ms late, on each of two ranks. */
#define POLL_LAG_NS (100 * MS_NS)
/* A rank that has raised an error may take so long to exit. */
#define TEARDOWN_NS (2 * SECOND_NS)
/* A loader notices a dead worker when its poll of 5 s runs out. */
#define WORKER_DEATH_NS (5 * SECOND_NS)
/* Signals this close were sent to all ranks. A launcher takes longer to answer a death. */
#define AT_ONCE_NS (50 * MS_NS)
/* A trace sees the open steps of one host's living ranks within so long of each other. */
#define SEEN_WITHIN_NS (500 * MS_NS)
/* Faults, I/O or kernels are progress if they went on for half of the standstill, or this long. */
#define SUSTAINED_NS (10 * SECOND_NS)
/* And until this long ago. A sleeping rank gets less, so that its hang is called as soon. */
#define RECENT_NS (4 * SECOND_NS)
#define RECENT_IN_SLEEP_NS (1250 * MS_NS)
/* Time asleep over time awake. A poll's naps exceed it, and a rank that sends a file does not. */
#define SLEEP_RATIO 9
/* An exception that was last seen so long before a rank's end may be what it ended of. */
#define EXCEPTION_NS (5 * SECOND_NS)
/* Steps. A loader's workers are at most so far ahead. */
#define PREFETCHED_STEPS 64
/* With nothing marked, a rank that sleeps so long at one line, while others wait, is hung. */
#define STILL_STACK_NS (2 * SECOND_NS)
/* Ranks. The world size comes from a trainer, so a list of absent ranks needs a bound. */
#define MAX_ABSENT_RANKS (1U << 20)
