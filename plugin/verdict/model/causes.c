/* The words for each cause: its name, how its time reads, and what to do about it. */
#include "plugin/verdict/private.h"

const char *const outcome_names[] = {"healthy", "insufficient-data", "slow", "hung", "failed"};

const char *const cause_names[CAUSE_COUNT] = {
    "unknown",
    "cpu-contention",
    "cpu-throttled",
    "irq",
    "page-faults",
    "swap",
    "reclaim",
    "compaction",
    "io-wait",
    "gc",
    "gil",
    "dataloader",
    "more-work",
    "slow-device",
    "slow-communication",
    "stopped",
    "blocked",
    "died",
    "stage-imbalance",
    "load-imbalance",
    "collective-mismatch",
    "deadlock",
    "profiler",
};

const struct share_words share_words[SHARE_COUNT] = {
    [SHARE_WORK] = {CAUSE_MORE_WORK, "ran", "on its CPU", true, 0, 0},
    [SHARE_UNSEEN] = {CAUSE_UNKNOWN, "spent",
                      "outside collectives, with no kernel events to say on what", true, 0, 0},
    [SHARE_SLEEP] = {CAUSE_BLOCKED, "slept", "outside collectives", true, 0, 0},
    [SHARE_LOCK] = {CAUSE_BLOCKED, "waited", "on a lock", true, 0, 0},
    [SHARE_IN_API] = {CAUSE_SLOW_DEVICE, "waited", "in calls to its device", true, 0, 0},
    [SHARE_KERNELS] = {CAUSE_SLOW_DEVICE, "ran kernels for", "on its device", false, 0, 0},
    [SHARE_FOREIGN_CPU] = {CAUSE_CPU_CONTENTION, "waited", "for a CPU", false, 0.05, 0.5},
    [SHARE_OWN_CPU] = {CAUSE_CPU_CONTENTION, "waited",
                       "for a CPU that its own threads or workers held", true, 0.3, 5},
    [SHARE_JOB_CPU] = {CAUSE_CPU_CONTENTION, "waited", "for a CPU", true, 0, 0},
    [SHARE_THROTTLED] = {CAUSE_CPU_THROTTLED, "was held back", "by a CPU quota", false, 0.03, 0},
    [SHARE_IRQ] = {CAUSE_IRQ, "lost", "to interrupts", false, 0.06, 0.5},
    [SHARE_MINOR_FAULTS] = {CAUSE_PAGE_FAULTS, "spent", "in page faults that needed no disk", true,
                            0, 0},
    [SHARE_MAJOR_FAULTS] = {CAUSE_PAGE_FAULTS, "spent", "in page faults", false, 0.03, 0},
    [SHARE_SWAP] = {CAUSE_SWAP, "spent", "reading its memory back from swap", false, 0.03, 0},
    [SHARE_RECLAIM] = {CAUSE_RECLAIM, "spent", "reclaiming memory", false, 0.03, 0},
    [SHARE_COMPACTION] = {CAUSE_COMPACTION, "spent", "compacting memory", false, 0.03, 0},
    [SHARE_IO] = {CAUSE_IO_WAIT, "waited", "for I/O", false, 0.05, 1},
    [SHARE_GC] = {CAUSE_GC, "spent", "in Python's garbage collector", false, 0.05, 0.5},
    [SHARE_GIL] = {CAUSE_GIL, "waited", "for the GIL", false, 0.05, 0},
    [SHARE_DATA] = {CAUSE_DATALOADER, "waited", "for its loader", false, 0.25, 5},
    [SHARE_STOPPED] = {CAUSE_STOPPED, "was stopped for", "by a signal, a debugger or the freezer",
                       false, 0.03, 0},
    [SHARE_PEERS] = {CAUSE_SLOW_COMMUNICATION, "spent", "in collectives", true, 0, 0},
};

const char *const cause_advice[CAUSE_COUNT] = {
    [CAUSE_UNKNOWN] =
        "trace again with kernel events; `rankscope doctor` says what this host lacks",
    [CAUSE_CPU_CONTENTION] = ("give the rank more CPUs, or fewer threads and workers; check its "
                              "affinity with `taskset -p`"),
    [CAUSE_CPU_THROTTLED] = "raise or remove the cgroup's CPU limit, or run fewer threads under it",
    [CAUSE_IRQ] =
        "steer interrupts away from the rank's CPUs; /proc/interrupts and /proc/softirqs say which",
    [CAUSE_PAGE_FAULTS] =
        "read the data ahead, keep it on a local disk or in memory, and reuse buffers",
    [CAUSE_SWAP] = "give the rank more memory, or turn swap off for the job",
    [CAUSE_RECLAIM] =
        "raise the memory limit, or keep files that are written once out of the page cache",
    [CAUSE_COMPACTION] =
        "set /sys/kernel/mm/transparent_hugepage/defrag to defer, or reserve huge pages at boot",
    [CAUSE_IO_WAIT] = "move the reads and writes off the training thread, or to faster storage",
    [CAUSE_GC] =
        "call gc.freeze() after set-up, or gc.disable() and collect on all ranks in the same step",
    [CAUSE_GIL] = "move that thread's work into a process of its own",
    [CAUSE_DATALOADER] = "add loader workers or prefetching, or make a sample cheaper to load",
    [CAUSE_MORE_WORK] = ("the host did not hold it up: compare its batches, sequence lengths and "
                         "layers, and its CPU's clock, with a good rank's or step's"),
    [CAUSE_SLOW_DEVICE] =
        "the host did not hold it up: check the device's clocks, temperature and errors",
    [CAUSE_SLOW_COMMUNICATION] =
        "no rank was late: check the links and switches between the ranks, and what shares them",
    [CAUSE_STOPPED] = ("find who stops it: a debugger, a profiler, job control or a frozen cgroup; "
                       "`kill -CONT` resumes it"),
    [CAUSE_BLOCKED] =
        "see what it waits for: `rankscope trace --duration 2s --stacks` gives the file and line",
    [CAUSE_DIED] = "read this rank's log first; the others' errors follow from it",
    [CAUSE_STAGE_IMBALANCE] = "move layers, or other work, from this stage to the others",
    [CAUSE_LOAD_IMBALANCE] = "give all ranks the same number of tokens in a step, as by packing",
    [CAUSE_COLLECTIVE_MISMATCH] = "make every rank call the same collectives in the same order",
    [CAUSE_DEADLOCK] = "order these calls so that each send meets a receive, and each group is "
                       "entered in the same order",
    [CAUSE_PROFILER] = "nothing is wrong with the job; ask for shorter or fewer traces",
};

bool share_is_over_limit(enum share share, double ns, double step_ns)
{
    const struct share_words *row = &share_words[share];

    return row->limit_share && ns >= MAX(row->limit_share * step_ns, row->limit_ms * MS_NS);
}
