/* What step_table.c shares with table_memory.c. */
#pragma once

#include "plugin/watch/step_feed.h"
#include "plugin/watch/step_table.h"

/* The memory of one tenant's trainers, or of all. */
struct table_usage {
    struct entry entry; /* by tenant_id */
    unsigned trainers;
    size_t row_bytes, queued_bytes;
};

/* The table's state for each trainer. Times are on the table's clock. */
struct table_rank {
    struct step_feed feed;
    struct table_usage *tenant;
    size_t row_bytes, queued_bytes; /* as counted in the usage */

    size_t added;                /* records since the last round began */
    int64_t round_ns, marked_ns; /* when that was, and when a reader last marked it */
    int64_t drained_ns;          /* when the sources were read for its mark */
    int64_t held_at_ns;          /* the start of the earliest marked span that no round may pass */
    int64_t reached_ns;          /* the last round's horizon */
    int64_t step_ends_ns[5];     /* the latest first; see note_step() */
    int64_t device_ns;           /* when a device's record last came */
    int64_t sampled_ns;          /* when a stack last came; 0 if it keeps none */
    int64_t lost_until_ns;       /* the end of its latest Gap */
    int64_t credit;              /* how many more records it may queue now */
    uint64_t dropped;            /* records that it could not queue, and no Gap counts yet */
    int64_t dropped_from_ns;
};

struct step_table {
    struct registry *registry;
    struct collector *collector;
    struct trainer_observer observer;
    struct event *on_work;
    /* The table's clock is the monotonic one plus this. Setting the wall clock does not move it. */
    int64_t offset_ns;
    size_t unchecked;    /* records queued since rounds last began */
    size_t arrived;      /* records queued since the last turn of work */
    int64_t credited_ns; /* when the trainers last earned credit */
    struct table tenants;
    struct table_usage usage;
    bool (*check)(void *context);
    void *check_context;
};

static inline struct table_rank *rank_of(const struct step_table *table,
                                         const struct trainer *trainer)
{
    return trainer_state(trainer, &table->observer);
}

/* table_memory.c */
bool table_memory_add_rank(struct step_table *table, const struct trainer *trainer);
void table_memory_remove_rank(struct step_table *table, struct table_rank *rank);
/* Whether another record may wait in the rank's queue. */
bool table_memory_has_room(const struct step_table *table, const struct table_rank *rank);
/* These two bring the usage up to date. */
void table_memory_count_queue(struct step_table *table, struct table_rank *rank);
void table_memory_count_rows(struct step_table *table, struct table_rank *rank);
/* Drops rows until all fit in step_table_size. */
void table_memory_enforce(struct step_table *table);
/* Drops all that the table has of the trainer, and logs why. */
void table_memory_reset(struct step_table *table, const struct trainer *trainer, const char *why);
