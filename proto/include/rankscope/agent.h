/*
 * librankscope-agent.so: the library that a training process (a trainer) calls. It needs only libc.
 *
 * Any thread may call any function, also after fork(), but not from a signal handler. The first
 * call registers the process, and waits up to 100 ms for a listening monitor to answer. After that,
 * only calls that take a time-out wait. Nothing is recorded until a monitor has been found. Strings
 * are copied: names up to 255 bytes, and domains and communicators up to 95.
 */
#ifndef RANKSCOPE_AGENT_H
#define RANKSCOPE_AGENT_H

#include <rankscope/common.h>
#include <rankscope/device.h>
#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The bits of rankscope_identity.given. What is not given comes from the environment. */
enum {
    RANKSCOPE_GIVEN_RANK = 1 << 0,
    RANKSCOPE_GIVEN_ATTEMPT = 1 << 1,
    RANKSCOPE_GIVEN_LOCAL_RANK = 1 << 2,
    RANKSCOPE_GIVEN_WORLD_SIZE = 1 << 3,
    RANKSCOPE_GIVEN_DEVICE_ID = 1 << 4,
};

struct rankscope_identity {
    size_t size; /* sizeof(struct rankscope_identity) */
    const char *job;
    uint32_t given;
    uint32_t rank, attempt, local_rank, world_size, device_id;
    uint32_t timeout_ms; /* 0: one second */
};

/*
 * Makes this process a trainer, even if it descends from one. `identity` may be NULL. Returns 0 if
 * a monitor answered. On any error but -EINVAL the agent goes on trying in the background.
 */
int rankscope_register(const struct rankscope_identity *identity, struct rankscope_error *error);
/*
 * Connects now to the monitor that $RANKSCOPE_SOCKET names, and waits for its answer. The process
 * keeps its identity and its step. Returns -EISCONN if it is connected to another monitor, which it
 * never leaves, and -ETIMEDOUT if a monitor is listening but does not answer.
 */
int rankscope_reconnect(uint32_t timeout_ms, struct rankscope_error *error);

/*
 * For a start-up hook: registers the process as any first call would, unless this program is a
 * known launcher or shell, or a helper of its parent. Returns whether it registered.
 */
bool rankscope_register_if_trainer(void);

/* Ends a step and begins the next. Step 0 began at the first registration. */
void rankscope_step(void);
/* Like rankscope_step(), for a hook that infers steps. The program may still number them itself. */
void rankscope_step_inferred(void);
/*
 * Ends the current step and begins step `number`. If rankscope_step() or rankscope_step_inferred()
 * began the current step and it has no number from this function yet, that step is renumbered
 * instead and keeps its start, unless rankscope_step() began it and `number` is the next number.
 * Nothing changes if `number` is that of the current step, of the previous call, or of an inferred
 * step that has just ended.
 */
void rankscope_step_set(uint64_t number);

/* A span that has begun; 0 if it is not being recorded. Any thread may end it, in any order. */
typedef uint64_t rankscope_span;

rankscope_span rankscope_range_begin(const char *name, const char *domain);
rankscope_span rankscope_api_begin(const char *name, uint64_t correlation_id);

struct rankscope_collective {
    size_t size; /* sizeof(struct rankscope_collective) */
    const char *name, *data_type, *comm_name, *alg_type;
    uint64_t count; /* elements */
    uint64_t correlation_id;
    uint32_t device_id, stream_id;
    bool asynchronous; /* the calling thread goes on, so only its sleeps count as waiting */
    uint8_t unused[7]; /* padding in earlier versions, so it is never read */
    uint32_t peer;     /* the global rank at the other end of a send or receive, if `has_peer` */
    bool has_peer;
};

/*
 * Declares the members of a communicator: their global ranks, in the order of their ranks within
 * it. Once is enough, with or without a monitor, because every later trace gets the Group record.
 * Repeating a declaration records nothing, and a different one replaces it. `description` may be
 * NULL. Returns -EINVAL for no ranks, -E2BIG for a group that is too large, and -ENOSPC for too
 * many groups; docs/python.md gives the limits. A forked child starts with no groups.
 */
int rankscope_group(const char *comm_name, const uint32_t *ranks, size_t count,
                    const char *description);

/* Call this for every collective, even when not recording: it numbers them in each communicator. */
rankscope_span rankscope_collective_begin(const struct rankscope_collective *collective);
void rankscope_end(rankscope_span span);
/* Drops a span whose end will never be seen. It is counted in a Gap record. */
void rankscope_discard(rankscope_span span);
/* Records an instant. */
void rankscope_mark(const char *name, const char *domain);

/* How many collectives the communicator has had, which is the number of its next. */
uint64_t rankscope_collective_count(const char *comm_name);

/* The time between two timing events on a device. docs/devices.md says what to give. */
struct rankscope_device_span {
    size_t size;              /* sizeof(struct rankscope_device_span) */
    int64_t start_ns, end_ns; /* on CLOCK_MONOTONIC */
    bool unfinished;          /* it had not ended at `end_ns`, or with 0 there, it still has not */

    /* Either a collective, and its number, */
    const struct rankscope_collective *collective;
    uint64_t seq;
    /* or a span of the stream that the work is on. */
    const char *name;
    uint64_t queued_ns; /* from when all of it was queued to its end; with no end, from its start */
    uint64_t untimed_waits;
    uint32_t device_id, stream_id;
};

/* Returns 0 for a finished span. An unfinished one stays until rankscope_withdraw() gets it. */
rankscope_span rankscope_device_span(const struct rankscope_device_span *span);
/* Drops an unfinished span that a later one replaces. It is no loss. */
void rankscope_withdraw(rankscope_span span);

/*
 * For an interpreter other than CPython, whose stacks the monitor reads by itself. While a trace
 * asks for stacks, an agent thread calls `take` about ten times a second, and `take` calls
 * rankscope_sample() for each thread. NULL removes the callback, and waits up to a second for a
 * call in progress. This call does not register the process.
 */
void rankscope_set_sampler(void (*take)(void));
/* `stack` is frames joined by ';', outermost first. Only its last 8 KiB are kept. */
void rankscope_sample(uint32_t tid, const char *thread_name, const char *stack);

/*
 * The next four calls never register the process, and do nothing unless it has registered.
 *
 * `source` says how the exception was seen: "uncaught", "handling" (clean-up code is running for
 * it) or "logged". `stack` is as for a sample. The first 1,023 bytes of `message` are kept.
 */
void rankscope_exception(const char *type, const char *message, const char *source,
                         const char *stack);
/* A version or setting, which every later trace gets. The monitor keeps the first 128 names. */
void rankscope_fact(const char *name, const char *value);
/* The number of the step in progress, or 0. */
uint64_t rankscope_step_number(void);
/* As rankscope_mark(), for what is known only after its step. The Marker's id is `step`. */
void rankscope_mark_step(const char *name, const char *domain, uint64_t step);

/* Sets a clock, for this and later monitors. Call it before sending bytes timed by that clock. */
int rankscope_device_clock(const struct rankscope_clock *clock);
/*
 * Sends raw profile bytes, split anywhere. A size of 0 ends the channel's stream. Returns -ENOTCONN
 * with no monitor, or -ENOBUFS if the ring buffer was full, which the monitor reports as a Gap. The
 * NAMES channels are kept for every later monitor, and give neither error.
 */
int rankscope_device_buffer(enum rankscope_channel channel, uint32_t device_id, const void *data,
                            size_t size);
/* Waits until the monitor has read all that was recorded. 0, -ENOTCONN or -ETIMEDOUT. */
int rankscope_flush(uint32_t timeout_ms);

extern int rankscope_idle; /* read it through rankscope_enabled() */

/* Whether anything is being recorded. It costs one memory read: use it to skip building names. */
static inline bool rankscope_enabled(void)
{
    return !__atomic_load_n(&rankscope_idle, __ATOMIC_RELAXED);
}

/* These wrappers skip the library call when not recording. RANKSCOPE_NO_INLINE turns them off. */
#ifndef RANKSCOPE_NO_INLINE
static inline rankscope_span rankscope_inline_range_begin(const char *name, const char *domain)
{
    return rankscope_enabled() ? rankscope_range_begin(name, domain) : 0;
}

static inline rankscope_span rankscope_inline_api_begin(const char *name, uint64_t correlation_id)
{
    return rankscope_enabled() ? rankscope_api_begin(name, correlation_id) : 0;
}

static inline void rankscope_inline_end(rankscope_span span)
{
    if (span)
        rankscope_end(span);
}

#define rankscope_range_begin(...) rankscope_inline_range_begin(__VA_ARGS__)
#define rankscope_api_begin(...) rankscope_inline_api_begin(__VA_ARGS__)
#define rankscope_end(...) rankscope_inline_end(__VA_ARGS__)
#endif

#ifdef __cplusplus
}
#endif
#endif
