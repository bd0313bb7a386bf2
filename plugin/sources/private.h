/* The state that the files of this folder share. */
#pragma once

#include "plugin/sources/collector.h"
#include "plugin/sources/span_aggregator.h"

#define NO_LEASE (-1)

/* How much one user or container has of the resources that all share. */
struct tenant_usage {
    struct entry entry; /* by tenant_id */
    bool is_trusted;
    unsigned trainers; /* running or not */
    unsigned decoders, usage_readings;
    size_t ring_bytes, thread_ids;
    struct reading {
        int64_t began_ns; /* of the latest drain */
        size_t bytes;     /* in that one */
        uint64_t lap;     /* each ring is read once in a lap, which may take several drains */
        bool is_behind;
    } reading;
};

/* This layer's state for each trainer. */
struct trainer_sources {
    struct trainer *trainer;
    struct collector *collector;
    struct tenant_usage *tenant;
    struct process *processes; /* those that have registered */
    struct trainer_coverage coverage;

    /* Of the probes. */
    int lease;
    unsigned stacks_wanted;  /* by so many traces */
    uint64_t devices_used;   /* a bit for each */
    uint64_t kernel_records; /* the spans and sums that have been stored */
    struct span_aggregator aggregator;

    /* Of the agents. */
    struct table thread_ids;
    bool boundary_in_doubt; /* an agent was half way through a record at the last drain */
    bool device_has_failed;
    uint64_t saved_steps; /* see collector_note_saved_steps() */

    /* Totals of its processes, as last read while its step was overdue. */
    struct usage {
        int64_t read_ns, due_ns;
        int64_t io_bytes, worker_cpu_ns;
    } usage;
};

struct collector {
    struct registry *registry;
    struct trainer_observer observer;
    struct kernel_source *kernel;
    struct event_base *events;
    struct event *timer, *kernel_wake;
    struct table processes; /* by pid */
    struct table tenants;   /* of struct tenant_usage */
    int64_t period_ns;      /* of the timer */
    int64_t checked_ns, trimmed_ns;
    unsigned ticks;
    bool follows_another; /* an earlier monitor is known to have had this socket */
    bool agents_are_paused, tracks_unsaved_steps;
    bool (*check)(void *context);
    void *check_context;
    void (*before_exit)(void *context);
    void *before_exit_context;
};

static inline struct trainer_sources *sources_of(const struct collector *collector,
                                                 const struct trainer *trainer)
{
    return trainer_state(trainer, &collector->observer);
}

/* kernel.c. Opening fails only for lack of memory, or if the settings require BPF. */
int kernel_source_new(struct kernel_source **kernel, struct collector *collector,
                      error_text *error);
void kernel_source_free(struct kernel_source *kernel);
/* Readable when one of the probes' rings is filling. There must be probes. */
int kernel_wake_fd(const struct kernel_source *kernel);
void kernel_release(struct kernel_source *kernel, struct trainer_sources *sources);
/* With `note_open`, kernel_each_open() is then up to date. */
void kernel_drain(struct kernel_source *kernel, bool note_open);
void kernel_each_open(const struct kernel_source *kernel, const struct trainer_sources *sources,
                      activity_sink sink, void *context);

/* thread_ids.c. `own_tid` is the id that the thread sees, and `tid` the host's. */
void thread_ids_add(struct trainer_sources *sources, pid_t pid, pid_t own_tid, pid_t tid);
/* -1 if it has not been added. */
pid_t thread_ids_find(const struct trainer_sources *sources, pid_t pid, pid_t own_tid);
void thread_ids_clear(struct trainer_sources *sources);
