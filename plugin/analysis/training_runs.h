/*
 * Groups trainers into runs: the processes of one job that trained together. A job's name may stand
 * for several runs, in turn or at once, and each node counts restarts by itself.
 */
#pragma once

#include "proto/record/activity.h"
#include "proto/util/buffer.h"

/* Evidence of training. A launcher or a helper process may register under a rank, but has none. */
enum training_signs {
    SIGNS_NONE,
    SIGNS_COLLECTIVES,
    SIGNS_STEPS
};

struct run_member {
    const struct rankscope_trainer *trainer;
    void *item;                     /* the caller's */
    int64_t first_ns, last_ns;      /* of its records, by its host's clock */
    uint64_t first_step, last_step; /* with SIGNS_STEPS */
    enum training_signs signs;
    bool has_exited;
};

struct run {
    const struct run_member *const *members; /* in order of rank, and one for each */
    size_t count;
    uint32_t attempt; /* the highest of its members' */
    bool shares_name; /* another run had its name, user and one of its ranks at the same time */
    bool is_mixed;    /* and some of these members could belong to either run */
};

typedef bool (*run_fn)(void *context, const struct run *run);

/*
 * Calls `on_run` for each run, in order of job, user, attempt and time. Both return false when out
 * of memory. The members are reordered.
 */
bool training_runs_each(struct run_member *members, size_t count, run_fn on_run, void *context);
