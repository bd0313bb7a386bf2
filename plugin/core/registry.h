/* The trainers of this node, living and lately exited, and the way into the store for their
 * records. */
#pragma once

#include "ipc/identity.h"
#include "ipc/live.h"
#include "plugin/core/config.h"
#include "plugin/core/containers.h"
#include "plugin/core/log.h"
#include "plugin/core/span_aggregator.h"
#include "plugin/core/step_time_detector.h"
#include "plugin/core/store.h"

#include <limits.h>
#include <utlist.h>

#define NO_LEASE (-1)

/* The live device source of a trainer's own process. */
struct trainer_device {
    bool has_agent;
    bool is_ending; /* the last request is the flush for the only window that wants it */
    unsigned wanted[LIVE_SOURCE_COUNT]; /* by so many open windows */
    enum live_source asked, source;
    uint64_t serial, answered; /* counts the requests; and the last that the agent has met */
    enum live_state state, before;
    int64_t since_ns;
    char reason[LIVE_REASON_BYTES]; /* why it is not on, or last was not */
    uint64_t used;                  /* a bit for each device */
};

/* What one user or container holds, of what all share. It lasts while it holds any. */
struct tenant {
    struct entry entry; /* by its id */
    tenant_id id;
    bool is_trusted;
    unsigned trainers; /* running or not */
    unsigned decoders, listed_ranks, usage_readings;
    size_t ring_bytes, thread_ids;
    struct reading {
        int64_t began_ns; /* of the latest drain */
        size_t bytes;     /* in that one */
        uint64_t lap;     /* each ring is read once in a lap, which may take several drains */
        bool is_behind;
    } reading;
};

struct trainer {
    struct trainer *prev, *next;
    struct registry *registry;
    struct identity identity;
    struct tenant *tenant;
    uid_t uid;
    struct container container;
    pid_t pid;
    bool is_attached, is_detached; /* it has no agent; and is no longer followed */
    bool is_polled;                /* it was attached because it polls dynolog */
    bool is_mistaken;   /* it proved to be no rank, and is forgotten once it has retired */
    int64_t exited_ns;  /* 0 while it lives */
    int64_t retired_ns; /* when it, and the last of its workers with an agent, had gone */
    activity_t exit;    /* its Exit record, without text; of kind 0 if none was seen */

    int lease;
    int64_t followed_ns; /* since when the probes have followed it; 0 if they never did */
    struct table thread_ids;

    uint64_t step;
    struct step_time_detector step_times;
    /* Totals of its processes, as last read while its step was overdue. */
    struct usage {
        int64_t read_ns, due_ns;
        int64_t io_bytes, worker_cpu_ns;
    } usage;
    struct step_cursor {
        int64_t until_ns; /* the end of its last step that is in the books */
        uint64_t records, lost;
        int64_t retired_ns; /* the retirement up to which all is booked; a worker may revive it */
    } step_cursor;
    /* Each step passes through `unbooked` or `lost`, and then through `unsaved`. */
    struct step_counts {
        uint64_t pending; /* read, and not yet made into a row */
        uint64_t lost;    /* never read by this monitor, and not yet in the metrics */
        uint64_t unsaved; /* made into a row or counted as lost, but only in memory */
    } steps;
    bool is_being_read; /* the books are among its readers */
    bool has_stepped;
    pid_t stepping_worker; /* the last whose steps were ignored */
    pid_t ringless;        /* the last of its processes whose ring could not be had */
    pid_t step_tid;
    uint64_t records, lost;
    uint64_t kernel_records; /* the spans and sums among those */
    uint64_t unkept;         /* refused by the store, and not yet in a Gap */
    int64_t last_agent_record_ns;
    bool boundary_in_doubt; /* an agent was half way through a record at the last drain */

    struct trainer_device device;

    struct store_log *log;
    struct span_aggregator aggregator;
    struct store_log *detail; /* its short spans one by one, while a trace wants them */
    unsigned detail_wanted;   /* by so many open windows */
    unsigned stacks_wanted, samples_wanted;
    unsigned detail_readers, readers;
    struct process *processes; /* the collector's list of those that have registered */
};

struct registry {
    const struct config *config;
    struct log *log;
    char host[HOST_NAME_MAX + 1];
    struct store store;
    struct store scratch; /* for what only live traces need, so that they push out no history */
    struct trainer *trainers;
    struct table tenants;
    struct containers containers;
    int64_t forgotten_until_ns; /* the latest end among the trainers that have been dropped */
    bool follows_another;       /* an earlier monitor is known to have had this socket */
    int64_t clock_offset_ns;
    void (*on_step)(void *context, const struct trainer *trainer, const activity_t *step);
    void *context;
    /* Set while there are books. Called before a trainer is forgotten. */
    void (*on_forget)(void *step_table, struct trainer *trainer);
    void *step_table;
    bool is_stopping; /* what is in the agents' rings is left for the next monitor */
};

void registry_init(struct registry *registry, const struct config *config, struct log *log);
void registry_free(struct registry *registry);
/* The container must be held. The trainer holds it too. */
int registry_add(struct registry *registry, const struct identity *identity, uid_t uid,
                 const struct container *container, pid_t pid, struct trainer **trainer,
                 error_text *error);
/* Drops the retired trainers that are too old or too many, unless a trace is reading them. */
void registry_expire(struct registry *registry);
/* Unix time less monotonic time. It changes only when the wall clock is set. */
int64_t registry_clock_offset_ns(struct registry *registry);

struct rankscope_trainer trainer_describe(const struct trainer *trainer);
/* `at_ns` places the record in traces' windows; see struct stored. */
void trainer_add_at(struct trainer *trainer, const activity_t *activity, int64_t at_ns);
/* An activity_sink, for a record on the monotonic clock. */
void trainer_add(void *trainer, const activity_t *activity);
void trainer_add_gap(struct trainer *trainer, const char *source, uint64_t lost, int64_t start_ns,
                     int64_t end_ns);
/* A short span goes to the span aggregator. */
void trainer_add_kernel_span(struct trainer *trainer, const activity_t *span);

/* Remembers the host's id for a thread that knows itself by another. */
void trainer_note_thread_id(struct trainer *trainer, pid_t pid, pid_t own_tid, pid_t tid);
void trainer_forget_thread_ids(struct trainer *trainer);
/* -1 if none has been noted. */
pid_t trainer_find_thread_id(const struct trainer *trainer, pid_t pid, pid_t own_tid);

static inline bool trainer_is_same_job(const struct trainer *a, const struct trainer *b)
{
    return a->uid == b->uid && a->identity.attempt == b->identity.attempt &&
           !strcmp(a->identity.job, b->identity.job);
}
