/* Follows trainers with BPF, and turns their Linux events into records on the monotonic clock. */
#pragma once

#include "proto/record/activity.h"
#include "proto/util/base.h"

#include <sys/types.h>

#define HOOK_COUNT 9

struct probes;
struct probe_stacks;

/* A group of BPF programs that are useful only together. */
struct hook {
    const char *name;
    bool works;
    char reason[128]; /* why the hook does not work */
};

/* Each callback is given the `owner` of the lease that the event belongs to. */
struct probes_options {
    size_t ring_bytes; /* a power of two */
    activity_sink on_activity;
    void (*on_thread_id)(void *owner, pid_t pid, pid_t tid, pid_t tid_in_own_namespace);
    void (*on_setuid)(void *owner, pid_t pid);
    /* Sets a long span's stacks before on_activity. `stacks` may be NULL for an open span. */
    void (*name_stacks)(void *context, void *owner, const struct probe_stacks *stacks,
                        activity_t *span);
    void *stacks_context;
    void (*log)(void *context, const char *line);
    void *log_context;
    int32_t entries_per_user; /* quota of process and thread map entries; 0: the default */
};

struct probe_settings {
    bool scheduler, memory;
    int64_t stacks_from_ns; /* shortest off-CPU span that gets stacks; 0: no stacks */
    int64_t sum_below_ns; /* for a shorter span, the probes name only the last holder of the CPU */
};

/* A thread that was already off its CPU when we began to follow it. */
struct absent_thread {
    pid_t pid, tid;
    enum rankscope_thread_state state;
    bool on_lock;
    const char *comm;
};

int probes_new(struct probes **probes, const struct probes_options *options, error_text *error);
void probes_free(struct probes *probes);
const struct hook *probes_hooks(const struct probes *probes); /* an array of HOOK_COUNT */
void probes_configure(struct probes *probes, const struct probe_settings *settings);

/*
 * Gives a trainer a lease, which is its share of a ring, and returns the lease's number or a
 * negative errno. The hooks are attached, and the rings mapped, only while a lease exists.
 */
int probes_lease(struct probes *probes, void *owner, uint64_t tenant, uint32_t rank,
                 error_text *error);
/* Stops following the lease's processes. Events that have not been read are dropped. */
void probes_release(struct probes *probes, int lease);
/* The rank that proc_filter_map shows for the processes that are followed from now on. */
void probes_set_rank(struct probes *probes, int lease, uint32_t rank);
/* Stacks cost microseconds a switch, so they are taken only for the trainers that want them. */
void probes_want_stacks(struct probes *probes, int lease, bool wanted);
unsigned probes_ring_of(const struct probes *probes, int lease);
/* How many events the lease has lost since the last call. */
uint64_t probes_take_lost(struct probes *probes, int lease);

/* Follows every thread of the process, and the processes that it forks from now on. */
int probes_follow(struct probes *probes, int lease, pid_t pid);
/* Follows kernel threads by name. If several leases ask for one name, the latest gets it. */
int probes_follow_kernel_thread(struct probes *probes, int lease, const char *name);
void probes_forget_kernel_thread(struct probes *probes, const char *name);
/* The owner of the lease that follows this process, or NULL. */
void *probes_owner_of(const struct probes *probes, pid_t pid);
/* Opens an off-CPU span from now, unless the thread has one open. Returns whether it opened one. */
bool probes_open_span(struct probes *probes, int lease, const struct absent_thread *thread);
void probes_forget_thread(struct probes *probes, pid_t tid);

/* Becomes readable when a ring is filling, and should be read before the next timed read. */
int probes_wake_fd(const struct probes *probes);
/*
 * A running thread's short stalls wait in a per-CPU batch for some milliseconds. This interrupts
 * each CPU whose batch belongs to the lease, and makes it write the batch to the ring now.
 */
void probes_flush(const struct probes *probes, int lease);
/* Reads all 16 rings. With `list_open`, probes_each_open() is then up to date. */
void probes_consume(struct probes *probes, bool list_open);
/* Visits the lease's off-CPU spans that were open at probes_consume(), as unfinished records. */
void probes_each_open(const struct probes *probes, int lease, activity_sink sink, void *context);
