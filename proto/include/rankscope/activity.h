/* The Activity record: one span or instant. docs/protocol.md lists the fields of each kind. */
#ifndef RANKSCOPE_ACTIVITY_H
#define RANKSCOPE_ACTIVITY_H

#include <stdbool.h>
#include <stdint.h>

/* The values of these three enumerations are those of trace.proto. */
enum rankscope_kind {
    RANKSCOPE_API = 1,
    RANKSCOPE_KERNEL,
    RANKSCOPE_COMMUNICATION,
    RANKSCOPE_MARKER,
    RANKSCOPE_DEVICE_TASK,
    RANKSCOPE_DEVICE_BLOCK,
    RANKSCOPE_OFF_CPU,
    RANKSCOPE_PAGE_FAULT,
    RANKSCOPE_SWAP,
    RANKSCOPE_COMPACTION,
    RANKSCOPE_RECLAIM,
    RANKSCOPE_IRQ,
    RANKSCOPE_SUM,
    RANKSCOPE_GAP,
    RANKSCOPE_EXIT,
    RANKSCOPE_SAMPLE,
    RANKSCOPE_COUNTER,
    RANKSCOPE_GROUP,
    RANKSCOPE_EXCEPTION,
    RANKSCOPE_FACT,
};

enum rankscope_thread_state {
    RANKSCOPE_PREEMPTED = 1,
    RANKSCOPE_SLEEPING,
    RANKSCOPE_IO,
    RANKSCOPE_BLOCKED,
    RANKSCOPE_THROTTLED,
    RANKSCOPE_STOPPED,
};

enum rankscope_source_kind {
    RANKSCOPE_HOST,
    RANKSCOPE_DEVICE,
};

/* The process, with its children, that is one rank of a job. */
struct rankscope_trainer {
    const char *host;
    const char *job;
    uint32_t attempt, rank, uid, pid, local_rank, world_size;
    /* Since when (Unix time) the trace has all scheduler events, and all memory events; or 0. */
    int64_t scheduler_since_ns, memory_since_ns;
    uint64_t container; /* the number of its PID or user namespace; 0 for the monitor's own */
};

/* A process that ran on the CPU for which a thread was waiting. */
struct rankscope_holder {
    const char *comm;
    uint64_t held_ns;
    uint32_t pid;
};

/*
 * Fields that the kind does not have are zero or NULL. Texts and lists are borrowed: a record that
 * is given to a callback is valid until the callback returns. Later versions add fields at the end.
 */
/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): members never move. */
struct rankscope_activity {
    uint32_t kind;   /* enum rankscope_kind */
    bool unfinished; /* still in progress at end_ns */
    bool unix_time;  /* always true outside the monitor; false means CLOCK_MONOTONIC */
    int64_t start_ns, end_ns;

    const char *name;
    uint32_t pid, tid;
    uint64_t correlation_id; /* links device work to the call that launched it; 0 if unknown */
    const char *op;          /* the operator that a launch runs */

    uint32_t device_id, stream_id, task_id, core_id, block_id;
    uint32_t source_kind; /* enum rankscope_source_kind */
    const char *type, *kernel_name;
    int64_t core_start_ns, core_end_ns; /* the part of a task spent on the cores, or 0 */
    uint64_t warn_status;

    const char *domain;
    uint64_t id; /* of a marker; in the domain "step", the step's number */

    const char *data_type, *comm_name, *alg_type;
    uint64_t count, seq; /* elements, or a Sum's spans; a collective's number in its communicator */

    const char *comm, *next_comm, *waker_comm;
    uint32_t state; /* enum rankscope_thread_state */
    uint32_t of;    /* enum rankscope_kind: what a Sum adds up */
    uint32_t next_pid, waker_pid, waker_tid, cpu;
    uint64_t run_delay_ns, throttled_ns, lead_ns, own_ns, total_ns;
    const struct rankscope_holder *holders;
    uint32_t holder_count;
    bool on_lock, nested, oom_killed, asynchronous;
    uint32_t status, signal;

    const char *source; /* where a Gap's records were lost, or how an Exception was seen */
    uint64_t lost;

    const char *user_stack, *kernel_stack; /* frames, outermost first, joined by ';' */
    const char *layer, *op_type;

    const char *scope; /* what a Counter measures, such as "process" */
    uint64_t value;

    /* A Group: the global ranks of `comm_name`, in the order of their ranks within it. */
    const uint32_t *ranks;
    const char *description;
    uint32_t rank_count;

    uint32_t peer; /* the global rank at the other end of a send or receive, if `has_peer` */
    bool has_peer;
    bool on_timer; /* the thread asked to sleep for a time */

    uint64_t queued_ns; /* of a span of a stream: how long before its end all of it was queued */

    /* A Sample stands for `weight_ns` of its thread's time. `wait_kind` is empty if it ran. */
    uint64_t weight_ns;
    const char *wait_kind, *wait_name, *mount;
    const char *text; /* an Exception's message, or a Fact's value */
};

/* Receives the records of a trace. A result other than 0 stops the reading and is passed on. */
typedef int (*rankscope_activity_fn)(void *context, const struct rankscope_trainer *trainer,
                                     const struct rankscope_activity *activity);

#endif
