/* The state and functions that the files of this folder share. */
#pragma once

#include "plugin/sources/agent_ring.h"
#include "plugin/sources/processes.h"
#include "plugin/sources/span_aggregator.h"

#define NO_LEASE (-1)
/* An agent's record that ends further ahead than this is malformed. */
#define MAX_FUTURE_NS (3600 * SECOND_NS)

/* How much one user or container has of the resources that all share. */
struct tenant_usage {
    struct entry entry; /* by tenant_id */
    bool is_trusted;
    unsigned trainers; /* running or not */
    unsigned decoders, proc_readings;
    size_t ring_bytes, thread_ids;
    /* Its rings are read round-robin. A round that exceeds one drain's quota spans several. */
    struct read_quota {
        int64_t drain_began_ns;
        size_t used_bytes; /* in that drain */
        uint64_t round;
        bool is_exhausted;
    } quota;
};

/* This layer's state for each trainer. */
struct trainer_sources {
    struct trainer *trainer;
    struct collector *collector;
    struct tenant_usage *tenant;
    struct process *processes; /* those that have registered */
    struct trainer_coverage coverage;

    /* For the probes. A lease is the slot under which they follow one trainer's processes. */
    int lease;
    unsigned stacks_wanted;  /* by this many traces */
    uint64_t devices_used;   /* a bit for each */
    uint64_t kernel_records; /* the spans and sums that have been stored */
    struct span_aggregator aggregator;

    /* For the agents. */
    struct table thread_ids;
    bool may_lack_boundary; /* this drain skipped a ring, or found a record half written */
    bool device_has_failed;
    uint64_t saved_steps; /* see collector_note_saved_steps() */

    /* Totals of its processes, as last read while its step was overdue. */
    struct usage {
        int64_t read_ns, due_ns;
        int64_t io_bytes, worker_cpu_ns;
    } usage;
};

struct process {
    struct entry entry;
    struct process *prev, *next; /* among its trainer's */
    struct collector *collector;
    struct agent_source source;
    uint64_t start_ticks;
    bool ring_pending; /* it has been asked to send its ring, and has not yet */
    int pidfd;         /* -1 where Linux has none; then /proc is polled */
    struct event *on_exit;
};

struct collector {
    struct registry *registry;
    struct trainer_observer observer;
    struct kernel_source *kernel;
    struct event_base *events;
    struct event *timer;
    struct table processes; /* by pid */
    struct table tenants;   /* of struct tenant_usage */
    int64_t period_ns;      /* of the timer */
    int64_t checked_ns, trimmed_ns;
    unsigned ticks;
    bool follows_another, agents_are_paused, tracks_unsaved_steps;
    bool (*check)(void *context);
    void (*before_exit)(void *context);
    void *check_context, *before_exit_context;
};

static inline struct trainer_sources *sources_of(const struct collector *collector,
                                                 const struct trainer *trainer)
{
    return trainer_state(trainer, &collector->observer);
}

static inline bool agent_source_is_worker(const struct agent_source *source)
{
    return source->pid != source->owner->trainer->pid;
}

bool process_has_exited(const struct process *process);
/* Frees it, and leaves its ring's unread records for the next monitor. */
void process_remove(struct process *process);

/* Fails only for lack of memory, or if the settings require BPF. Free it even then. */
int kernel_source_new(struct kernel_source **kernel, struct collector *collector,
                      error_text *error);
void kernel_source_free(struct kernel_source *kernel);
void kernel_release(struct kernel_source *kernel, struct trainer_sources *sources);
/* With `note_open`, kernel_each_open() is then up to date. */
void kernel_drain(struct kernel_source *kernel, bool note_open);
void kernel_each_open(const struct kernel_source *kernel, const struct trainer_sources *sources,
                      activity_sink sink, void *context);

/* Call it about four times a second. It reads /proc only for trainers whose step is overdue. */
void overdue_counters_sample(struct collector *collector);

/* `own_tid` is the id that the thread sees, and `tid` the host's. */
void thread_ids_add(void *sources, pid_t pid, pid_t tid, pid_t own_tid);
/* -1 if it has not been added. */
pid_t thread_ids_find(const struct trainer_sources *sources, pid_t pid, pid_t own_tid);
void thread_ids_clear(struct trainer_sources *sources);
