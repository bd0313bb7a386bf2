/*
 * Groups trainers into runs. A run is the processes of one job that trained together. The job's
 * name and attempt do not identify a run: several runs may use one name, one after another or at
 * the same time, and each node counts restarts separately, so a run's attempts may differ.
 */
#pragma once

#include "proto/record/activity.h"
#include "proto/util/buffer.h"

/* Evidence that a process trained, weakest first. A launcher or a helper has SIGNS_NONE. */
enum training_signs {
    SIGNS_NONE,
    SIGNS_COLLECTIVES,
    SIGNS_STEPS
};

/* One trainer, as the caller describes it. */
struct run_member {
    const struct rankscope_trainer *trainer;
    void *item;                     /* for the caller's own use */
    int64_t first_ns, last_ns;      /* the time that its records cover, by its host's clock */
    uint64_t first_step, last_step; /* valid only with SIGNS_STEPS */
    enum training_signs signs;
    bool has_exited;
};

struct run {
    const struct run_member *const *members; /* one for each rank, in order of rank */
    size_t count;
    uint32_t attempt; /* the highest attempt of any member */
    bool shares_name; /* another run with this job name and user trained the same rank at once */
    bool is_mixed;    /* shares_name is set, and some members could belong to either run */
};

typedef bool (*run_fn)(void *context, const struct run *run);

/*
 * Calls `on_run` for each run, in order of job, user, attempt and time. Reorders `members`. Returns
 * false when out of memory. `on_run` returns false for the same reason, which ends the calls.
 */
bool training_runs_each(struct run_member *members, size_t count, run_fn on_run, void *context);
