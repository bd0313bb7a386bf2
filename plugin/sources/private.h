/* The state and functions that the files of this folder share. */
#pragma once

#include "decoders/ascend/decoder.h"
#include "ipc/ring/reader.h"
#include "plugin/sources/processes.h"
#include "plugin/sources/sampler/sampler.h"
#include "plugin/sources/span_aggregator.h"

#define NO_LEASE (-1)
/* An agent's record that ends further in the future than this is malformed. */
#define MAX_FUTURE_NS (3600 * SECOND_NS)

/* How much one user or container has of the resources that all share. */
struct tenant_usage {
    struct entry entry; /* by tenant_id */
    bool is_trusted;
    unsigned trainers; /* running or not */
    unsigned decoders, proc_readings, samplers;
    size_t ring_bytes, thread_ids;
    /* A drain reads a limited number of bytes from the tenant's rings. A round reads each ring
     * once, and takes several drains if the rings hold more than that limit. */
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
    uint64_t devices_used;   /* bit N is set if it was seen to use device N */
    uint64_t kernel_records; /* the spans and sums that have been stored */
    struct span_aggregator aggregator;

    /* For the agents. */
    struct table thread_ids;
    /* This drain skipped a ring or met a half-written record, so may have missed a Sum boundary. */
    bool may_lack_boundary;
    bool device_has_failed;
    uint64_t declared_ranks; /* in all the groups that were read */
    uint64_t saved_steps;    /* see collector_note_saved_steps() */

    /* Totals of the trainer's processes, as last read from /proc; see overdue_counters.c. */
    struct usage {
        int64_t read_ns, due_ns;
        int64_t io_bytes, worker_cpu_ns;
    } usage;

    /* See sampling.c. */
    struct sampling {
        struct sampler *sampler; /* NULL until it starts, and if there is no Python to read */
        struct sampler_plan plan;
        unsigned traces;            /* that ask for stacks */
        int64_t start_ns, retry_ns; /* when to start a sampler, and how long it then last waited */
        int64_t fast_until_ns;
        int64_t fast_debt_ns; /* a leaky bucket: when the fast sampling so far is paid for */
    } sampling;
    struct table facts;
};

/* One process's agent ring. Set `owner` and `pid`; the rest starts as zeros. */
struct agent_source {
    struct trainer_sources *owner; /* NULL until the process is assigned to a trainer */
    pid_t pid;

    /* agent_ring.c */
    struct ring_reader reader;
    struct tenant_usage *tenant;  /* the owner's when the ring was opened; its limits apply */
    bool in_container;            /* its thread ids are not the host's */
    bool threads_listed;          /* during this drain */
    bool was_skipped;             /* by the last drain */
    uint64_t round;               /* in which it was last read; see struct read_quota */
    uint64_t kernel_taken_before; /* the ring's `kernel_taken` when this monitor opened it */
    int64_t clock_offset_ns, drained_ns, drain_began_ns;
    activity_t span; /* the last span that was read; its texts are no longer valid */
    uint16_t span_type;

    /* agent_devices.c */
    struct decoder *decoder; /* made at the first device bytes */
    bool device_is_live;     /* its latest device record was recent, so it is not from a replay */
    bool is_repeating;       /* the decoder is being fed what an earlier monitor has read */
    bool has_stale_graphs;   /* the replay log had no room for the reports of later graphs */
    uint64_t stale_reports;  /* reports skipped as stale during this drain */
    uint32_t reports_pid;    /* the process whose host reports it sends; 0 for its own */
    int64_t unix_offset_ns, fed_ns;
    int64_t device_reached_ns; /* the end of the latest task that has been decoded */

    /* lost_steps.c */
    uint64_t next_step;        /* the step after those read or counted as lost */
    uint32_t next_step_serial; /* 0 if it is not known */
    uint64_t missing_steps;    /* found during this drain */
    uint64_t recently_lost;    /* lost records, which may be steps not yet found missing */
};

struct process {
    struct entry entry;
    struct process *prev, *next; /* in its trainer's list of processes */
    struct collector *collector;
    struct agent_source source;
    uint64_t start_ticks;
    bool ring_pending; /* its agent was asked to send the ring, and has not yet */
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
    int64_t drained_ns, checked_ns, trimmed_ns;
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
/* Frees the process, and leaves its ring's unread records for the next monitor. */
void process_remove(struct process *process);

/* Maps the ring, unless it is the one already mapped. The descriptor stays the caller's. */
int agent_source_open(struct agent_source *source, int ring_fd, error_text *error);
/* Skips the ring if its tenant has used its quota of the drain that began at `began_ns`. */
void agent_source_drain(struct agent_source *source, int64_t began_ns);
/* Emits the spans that were open at the last read, and a Gap if the ring was skipped since. */
void agent_source_each_open(struct agent_source *source, activity_sink sink, void *context);
/* For a worker that has become a trainer: reads the groups that it declared before. */
void agent_source_repeat_groups(struct agent_source *source);
/* Reads the last records and closes. Open spans are stored as unfinished, up to `end_ns`. */
void agent_source_finish(struct agent_source *source, int64_t end_ns);
/* Unmaps the ring, and leaves its unread records for the next monitor. */
void agent_source_close(struct agent_source *source);
/* Maps a thread id as the process sees it to the host's. 0 if the thread ended unseen. */
uint32_t agent_source_host_tid(struct agent_source *source, uint32_t own_tid);

/* The next three functions fail if the record is malformed, or no decoder can be made for it. */
int agent_devices_read_raw(struct agent_source *source, const struct ring_raw *raw, size_t size);
int agent_devices_read_activity(struct agent_source *source, const struct ring_activity *given,
                                size_t size);
int agent_devices_read_clock(struct agent_source *source, const struct ring_clock *clock,
                             size_t size);
/* For the replay log's entries other than groups. */
bool agent_devices_on_replay(void *source, const struct kept_entry *entry, bool is_repeat);
/* Gives the decoder the clocks in the ring's header. `at_tail` prefers those that the last monitor
 * used, because they apply to the oldest unread records. */
void agent_devices_read_clocks(struct agent_source *source, bool at_tail);
void agent_devices_each_open(struct agent_source *source, activity_sink sink, void *context);

/* For a ring just opened: counts on from an earlier monitor's position, or from the first step. */
void lost_steps_resume(struct agent_source *source);
void lost_steps_on_step(struct agent_source *source, const struct ring_span *step);
void lost_steps_after_drain(struct agent_source *source, const struct ring_drain *result);
/* Writes into the ring how many of the trainer's steps would be lost if this monitor died. */
void lost_steps_publish(struct agent_source *source);

/* Fails for lack of memory, or if BPF is required and missing. Free `*out` even then. */
int kernel_source_new(struct kernel_source **out, struct collector *collector, error_text *error);
void kernel_source_free(struct kernel_source *kernel);
void kernel_release(struct kernel_source *kernel, struct trainer_sources *sources);
/* Reads the probes' rings. `note_open` also brings kernel_each_open() up to date. */
void kernel_drain(struct kernel_source *kernel, bool note_open);
void kernel_each_open(const struct kernel_source *kernel, const struct trainer_sources *sources,
                      activity_sink sink, void *context);

/* Starts the trainer's sampler, and sets its rate. Call it about four times a second. */
void sampling_update(struct trainer_sources *sources);
void sampling_drain(struct trainer_sources *sources);
void sampling_stop(struct trainer_sources *sources);
/* The process is one of the trainer's, or with `is_alive` false, is so no longer. */
void sampling_note_process(struct trainer_sources *sources, pid_t pid, bool is_alive);

/* Stores the Fact, unless the trainer's last of that name has the same value. */
void facts_add(struct trainer_sources *sources, const activity_t *fact);

bool step_is_overdue(const struct trainer *trainer, int64_t now_ns);
/* Call it about four times a second. It reads /proc only for trainers whose step is overdue. */
void overdue_counters_sample(struct collector *collector);

/* `own_tid` is the id that the thread sees, and `tid` the host's. */
void thread_ids_add(void *sources, pid_t pid, pid_t tid, pid_t own_tid);
/* The host's id of the thread, or -1 if the thread has not been added. */
pid_t thread_ids_find(const struct trainer_sources *sources, pid_t pid, pid_t own_tid);
void thread_ids_clear(struct trainer_sources *sources);
