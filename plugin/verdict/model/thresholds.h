/* Every threshold of the verdict, with its unit and its reason. */
#pragma once

#include "proto/util/base.h"

/* Slowdowns */

/* Steps. Fewer say nothing of a job's health. */
#define MIN_STEPS 4
/* Steps. What comes less often is a single event. */
#define SEVERAL 3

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
/* Ranks. The world size comes from a trainer, so a list of absent ranks needs a bound. */
#define MAX_ABSENT_RANKS (1U << 20)
