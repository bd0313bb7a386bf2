/*
 * A trainer is one rank's process, with its workers. This has what every layer needs to know of it,
 * and the calls that put its records in the store.
 *
 * Any layer may read the members, and changes them only through these calls. What a layer knows by
 * itself goes in state of its own: see struct trainer_observer in registry.h.
 */
#pragma once

#include "ipc/identity.h"
#include "plugin/core/step_time_detector.h"
#include "plugin/core/store.h"

struct trainer {
    struct trainer *prev, *next; /* in the registry's list */
    struct registry *registry;
    struct identity identity;
    tenant_id tenant;
    uid_t uid;
    struct container container;
    pid_t pid;
    bool is_attached;   /* it has no agent, and only the probes follow it */
    bool is_detached;   /* it was attached, and is no longer followed */
    int64_t exited_ns;  /* when its own process ended; 0 while it runs */
    int64_t retired_ns; /* when the last of its processes that have an agent ended; 0 until then */
    activity_t exit;    /* its Exit record, without text; `kind` is 0 if none was seen */

    uint64_t step; /* the number of the step in progress */
    bool has_stepped;
    struct step_time_detector step_times; /* the triggers also call its functions */

    struct store_log *log;
    struct store_log *groups; /* a second copy of its Groups and Facts, which `log` may evict */
    uint64_t records, lost;   /* totals: the records that were added, and the counts in its Gaps */
};

/* The registry drops no trainer that has a reference, however long ago it retired. */
void trainer_ref(struct trainer *trainer);
void trainer_unref(struct trainer *trainer);
bool trainer_is_referenced(const struct trainer *trainer);

void trainer_set_identity(struct trainer *trainer, const struct identity *identity);
void trainer_set_attached(struct trainer *trainer, bool is_attached);
void trainer_detach(struct trainer *trainer);
/* Detaches a process that proved to be no rank. It is dropped as soon as it has retired. */
void trainer_discard(struct trainer *trainer);
void trainer_note_exited(struct trainer *trainer, int64_t now_ns);
/* 0 revives the trainer, for a worker that registers after all its other processes have ended. */
void trainer_set_retired(struct trainer *trainer, int64_t retired_ns);
void trainer_note_step_open(struct trainer *trainer, uint64_t number);
void trainer_note_step_ended(struct trainer *trainer, uint64_t number);

/* `at_ns` places the record in traces' windows; see struct stored. */
void trainer_add_at(struct trainer *trainer, const activity_t *activity, int64_t at_ns);
/* An activity_sink, for a record on the monotonic clock. */
void trainer_add(void *trainer, const activity_t *activity);
/* For a Group or a Fact. */
void trainer_add_lasting(struct trainer *trainer, const activity_t *record);
/* Adds the Exit record of any of the trainer's processes. Its own is also kept in `exit`. */
void trainer_add_exit(struct trainer *trainer, const activity_t *exit);
/* Does nothing if `lost` is 0. */
void trainer_add_gap(struct trainer *trainer, const char *source, uint64_t lost, int64_t start_ns,
                     int64_t end_ns);
void trainer_add_gap_now(struct trainer *trainer, const char *source, uint64_t lost);
/* Adds a Gap for the records that the store has refused since the last call. */
void trainer_add_store_gap(struct trainer *trainer, int64_t now_ns);

/*
 * These enclose the time in which a profiler that the monitor has started runs in the trainer, and
 * hold a reference meanwhile. That time becomes a Marker in DOMAIN_PROFILER, with no thread. Those
 * that overlap make one Marker, with the first's `name`, which must be a constant.
 */
void trainer_begin_profiling(struct trainer *trainer, const char *name);
void trainer_end_profiling(struct trainer *trainer);
/* Emits that Marker as unfinished, if there is one. */
void trainer_each_open(const struct trainer *trainer, activity_sink sink, void *context);

/*
 * Short spans are stored only as Sum records. While a trace wants full detail, each is also kept in
 * a second log, the detail log.
 */
void trainer_add_sum(struct trainer *trainer, const activity_t *sum);
void trainer_add_detail(struct trainer *trainer, const activity_t *span);
/* Returns the detail log, which lasts until the last reader has closed it. NULL without memory. */
struct store_log *trainer_open_detail(struct trainer *trainer);
void trainer_close_detail(struct trainer *trainer);
/* Counts the open windows that want the detail log written. `change` is 1 or -1. */
void trainer_want_detail(struct trainer *trainer, int change);

/* The strings in the result point into the trainer and the registry. */
struct rankscope_trainer trainer_describe(const struct trainer *trainer);

static inline bool trainer_is_same_job(const struct trainer *a, const struct trainer *b)
{
    return a->uid == b->uid && a->identity.attempt == b->identity.attempt &&
           !strcmp(a->identity.job, b->identity.job);
}
