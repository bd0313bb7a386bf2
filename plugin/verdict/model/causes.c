/* The table of causes, and that of the shares of a step, each with its cause and its limit. */
#include "plugin/verdict/private.h"

const char *const outcome_names[] = {"healthy", "insufficient-data", "slow", "hung", "failed"};

const struct share_words share_words[SHARE_COUNT] = {
    [SHARE_WORK] = {CAUSE_MORE_WORK, true, "ran", "on its CPU", 0, 0},
    [SHARE_UNSEEN] = {CAUSE_UNKNOWN, true, "spent",
                      "outside collectives, with no kernel events or device times to say on what",
                      0, 0},
    [SHARE_SLEEP] = {CAUSE_BLOCKED, true, "slept", "outside collectives", 0, 0},
    [SHARE_LOCK] = {CAUSE_BLOCKED, true, "waited", "on a lock", 0, 0},
    [SHARE_IN_API] = {CAUSE_SLOW_DEVICE, true, "waited", "in calls to its device", 0, 0},
    [SHARE_KERNELS] = {CAUSE_SLOW_DEVICE, false, "ran kernels for", "on its device", 0, 0},
    [SHARE_FOREIGN_CPU] = {CAUSE_CPU_CONTENTION, false, "waited", "for a CPU", 0.05, 0.5},
    [SHARE_OWN_CPU] = {CAUSE_CPU_CONTENTION, true, "waited",
                       "for a CPU that its own threads or workers held", 0.3, 5},
    [SHARE_JOB_CPU] = {CAUSE_CPU_CONTENTION, true, "waited", "for a CPU", 0, 0},
    [SHARE_THROTTLED] = {CAUSE_CPU_THROTTLED, false, "was held back", "by a CPU quota", 0.03, 0},
    [SHARE_IRQ] = {CAUSE_IRQ, false, "lost", "to interrupts", 0.06, 0.5},
    [SHARE_MINOR_FAULTS] = {CAUSE_PAGE_FAULTS, true, "spent", "in page faults that needed no disk",
                            0, 0},
    [SHARE_MAJOR_FAULTS] = {CAUSE_PAGE_FAULTS, false, "spent", "in page faults", 0.03, 0},
    [SHARE_SWAP] = {CAUSE_SWAP, false, "spent", "reading its memory back from swap", 0.03, 0},
    [SHARE_RECLAIM] = {CAUSE_RECLAIM, false, "spent", "reclaiming memory", 0.03, 0},
    [SHARE_COMPACTION] = {CAUSE_COMPACTION, false, "spent", "compacting memory", 0.03, 0},
    [SHARE_IO] = {CAUSE_IO_WAIT, false, "waited", "for I/O", 0.05, 1},
    [SHARE_GC] = {CAUSE_GC, false, "spent", "in Python's garbage collector", 0.05, 0.5},
    [SHARE_GIL] = {CAUSE_GIL, false, "waited", "for the GIL", 0.05, 0},
    [SHARE_DATA] = {CAUSE_DATALOADER, false, "waited", "for its loader", 0.25, 5},
    [SHARE_STOPPED] = {CAUSE_STOPPED, false, "was stopped for",
                       "by a signal, a debugger or the freezer", 0.03, 0},
    [SHARE_PEERS] = {CAUSE_SLOW_COMMUNICATION, true, "spent", "in collectives", 0, 0},
    [SHARE_UNTIMED] = {CAUSE_UNKNOWN, true, "spent", "in its device's work or waits", 0, 0},
};

const struct cause_row cause_table[CAUSE_COUNT] = {
    [CAUSE_UNKNOWN] =
        {"unknown", "trace again with kernel events; `rankscope doctor` says what this host lacks"},
    [CAUSE_CPU_CONTENTION] = {"cpu-contention",
                              "give the rank more CPUs, or fewer threads and workers"},
    [CAUSE_CPU_THROTTLED] =
        {"cpu-throttled", "raise or remove the cgroup's CPU limit, or run fewer threads under it"},
    [CAUSE_IRQ] = {"irq", "steer interrupts away from the rank's CPUs; /proc/interrupts and "
                          "/proc/softirqs say which"},
    [CAUSE_PAGE_FAULTS] =
        {"page-faults",
         "read the data ahead, keep it on a local disk or in memory, and reuse buffers"},
    [CAUSE_SWAP] = {"swap", "give the rank more memory, or turn swap off for the job"},
    [CAUSE_RECLAIM] =
        {"reclaim",
         "raise the memory limit, or keep files that are written once out of the page cache"},
    [CAUSE_COMPACTION] =
        {"compaction",
         "set /sys/kernel/mm/transparent_hugepage/defrag to defer, or reserve huge pages at boot"},
    [CAUSE_IO_WAIT] = {"io-wait",
                       "move the reads and writes off the training thread, or to faster storage"},
    [CAUSE_GC] = {"gc", "call gc.freeze() after set-up, or gc.disable() and collect on all ranks "
                        "in the same step"},
    [CAUSE_GIL] = {"gil", "move that thread's work into a process of its own"},
    [CAUSE_DATALOADER] = {"dataloader",
                          "add loader workers or prefetching, or make a sample cheaper to load"},
    [CAUSE_MORE_WORK] = {"more-work",
                         "the host did not hold it up: compare its batches, sequence lengths and "
                         "layers, and its CPU's clock, with a good rank's or step's"},
    [CAUSE_SLOW_DEVICE] =
        {"slow-device",
         "the host did not hold it up: check the device's clocks, temperature and errors"},
    [CAUSE_SLOW_COMMUNICATION] =
        {"slow-communication",
         "no rank was late: check the links and switches between the ranks, and what shares them"},
    [CAUSE_STOPPED] = {"stopped",
                       "find who stops it: a debugger, a profiler, job control or a frozen cgroup"},
    [CAUSE_BLOCKED] = {"blocked", ""},
    [CAUSE_DIED] = {"died", "read this rank's log first; the others' errors follow from it"},
    [CAUSE_STAGE_IMBALANCE] = {"stage-imbalance",
                               "move layers, or other work, from this stage to the others"},
    [CAUSE_LOAD_IMBALANCE] = {"load-imbalance",
                              "give all ranks the same number of tokens in a step, as by packing"},
    [CAUSE_COLLECTIVE_MISMATCH] = {"collective-mismatch",
                                   "make every rank call the same collectives in the same order"},
    [CAUSE_DEADLOCK] = {"deadlock",
                        "order these calls so that each send meets a receive, and each group is "
                        "entered in the same order"},
    [CAUSE_PROFILER] = {"profiler",
                        "nothing is wrong with the job; ask for shorter or fewer traces"},
    [CAUSE_NON_FINITE] = {"non-finite", "look at this rank's batch in that step, and resume from "
                                        "a checkpoint before it"},
    [CAUSE_COMPILATION] = {"compilation", "pad inputs to fixed shapes, or mark them dynamic; "
                                          "TORCH_LOGS=recompiles says which one changes"},
};

bool share_is_over_limit(enum share share, double ns, double step_ns)
{
    const struct share_words *row = &share_words[share];

    return row->limit_share && ns >= MAX(row->limit_share * step_ns, row->limit_ms * MS_NS);
}
