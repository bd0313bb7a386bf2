/*
 * librankscope-agent.so: what a trainer calls. It needs only libc.
 *
 * Any thread may call any function, also after fork(), but not from a signal handler. The
 * first call registers the process, and gives a monitor that is listening up to 100 ms to answer.
 * After that only the calls that take a time-out wait, and none for longer than that. Until
 * a monitor has been found, nothing is recorded. Names are copied, and cut at 255 bytes; domains
 * and communicators at 95.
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
 * Looks for a monitor now, at what RANKSCOPE_SOCKET says now, and waits for its answer. Who the
 * process is, and its step, stay as they are. An agent never leaves a monitor that it has: if the
 * variable names another, the result is -EISCONN. -ETIMEDOUT says that one is there, and silent.
 */
int rankscope_reconnect(uint32_t timeout_ms, struct rankscope_error *error);

/*
 * For a start-up hook: registers as a first call would, unless this program is a known launcher or
 * shell, or a helper of its parent. Returns whether it did.
 */
bool rankscope_register_if_trainer(void);

/* Ends a step and begins the next. Step 0 began at the first registration. */
void rankscope_step(void);
/* The same for a framework's hook, which infers steps that the program may also number. */
void rankscope_step_inferred(void);
/*
 * Ends the step in progress and begins step `number`. But a step that one of the calls above began,
 * and that has not been given a number, takes `number` and keeps its start; the exception is
 * rankscope_step() followed by the next number. Nothing changes for the number of the step in
 * progress, for one that is repeated, or for that of an inferred step that has just ended.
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
};

/* Call this for every collective, recorded or not: it numbers them within their communicator. */
rankscope_span rankscope_collective_begin(const struct rankscope_collective *collective);
void rankscope_end(rankscope_span span);
/* For a span whose end will not be seen: it gives no record, and is counted in a Gap. */
void rankscope_discard(rankscope_span span);
/* An instant. */
void rankscope_mark(const char *name, const char *domain);

/*
 * For an interpreter. While a trace asks for stacks, a thread of the agent's calls `take` about ten
 * times a second, and that gives each thread to rankscope_sample(). NULL removes it, and waits up
 * to a second for a call in progress. This registers nothing.
 */
void rankscope_set_sampler(void (*take)(void));
/* `stack` is frames joined by ';', outermost first. Of a longer one, the last 8 KiB are kept. */
void rankscope_sample(uint32_t tid, const char *thread_name, const char *stack);

/* Sets a clock, before the buffers that need it. A monitor that starts later gets it too. */
int rankscope_device_clock(const struct rankscope_clock *clock);
/*
 * Sends raw profile bytes, cut anywhere. A size of 0 ends the channel's stream. Returns -ENOTCONN
 * with no monitor, or -ENOBUFS if the ring was full, which the monitor reports as a Gap. Names are
 * kept for every later monitor, and so meet neither error.
 */
int rankscope_device_buffer(enum rankscope_channel channel, uint32_t device_id, const void *data,
                            size_t size);
/* Waits until the monitor has read all that was recorded. 0, -ENOTCONN or -ETIMEDOUT. */
int rankscope_flush(uint32_t timeout_ms);

extern int rankscope_idle;

/* False while nothing is recorded: one load, for skipping ranges whose names cost time to make. */
static inline bool rankscope_enabled(void)
{
    return !__atomic_load_n(&rankscope_idle, __ATOMIC_RELAXED);
}

/* With no monitor these make no call. Define RANKSCOPE_NO_INLINE to have the plain functions. */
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
