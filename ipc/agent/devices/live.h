/*
 * What a vendor implements to read its devices while a job runs, and what it may call.
 * tests/programs/minimal_vendor.c is the smallest example.
 *
 * One thread of the agent's, the "live thread", runs all of these operations, and so makes every
 * call into a vendor's library. Each time that it wakes it makes a "pass", which starts, runs or
 * stops the source.
 */
#pragma once

#include "ipc/device_sources.h"
#include "proto/util/base.h"

struct live_status {
    enum live_source source;
    enum live_state state;
    uint64_t devices; /* a bit for each Ascend device whose driver's threads are to be followed */
    char reason[LIVE_REASON_BYTES];
    bool retries_soon;   /* a failed start is retried at each pass, not after ten seconds */
    bool has_other_user; /* for the vendor's code to note that another profiler has the device */
};

enum live_flush {
    FLUSH_ROUTINE,
    FLUSH_NOW,
    FLUSH_LAST, /* the source is about to be stopped, so it may lose what comes next */
};

/*
 * One source. All three operations are required. `run` gives its records to device_put_activity().
 * The state is LIVE_ON when `start` is called. An operation fails by returning live_fail(). `stop`
 * follows every `start`, and comes at once if the state is neither LIVE_ON nor LIVE_WAITING.
 */
struct live_ops {
    int (*start)(struct live_status *status);
    int (*run)(struct live_status *status, enum live_flush flush);
    void (*stop)(void);
    int64_t period_ns; /* between two calls of `run` */
};

struct live_vendor {
    const char *name;
    const char *runtime_library; /* a SONAME; the vendor is tried only if this is loaded */
    const struct live_ops *sources[LIVE_SOURCE_COUNT]; /* NULL for those of other vendors */
    /* Optional, before each start. May replace LIVE_AUTO; if not, the first source is used. */
    int (*prepare)(enum live_source *source, struct live_status *status);
    /* Optional, before each run. A failure stops the source. */
    int (*check)(struct live_status *status);
};

/* Called once, at load. The table ends with NULL. */
void live_init(const struct live_vendor *const *table);

/*
 * Any thread may call these three. live_wake() has the live thread make a pass now. With `waits`,
 * it returns when that pass ends, a vendor call has lasted 2 s, or 3 s have gone by.
 */
void live_wake(bool waits);
bool live_is_forked(void);
bool live_is_this_thread(void);

/* Sets the state and the reason, and returns -ENODEV. Every failing operation calls it. */
int live_fail(struct live_status *status, enum live_state state, const char *format, ...)
    PRINTF_LIKE(3, 4);
/* If the ring is over half full, waits briefly for the monitor. Not for a trainer's threads. */
void live_wait_for_room(void);
/* Names the vendor call that the live thread is about to make, so that a hang can be reported. */
void live_note_call(const char *name);
#define LIVE_CALL(library, function, ...)                                                          \
    (live_note_call(#function), (library).function(__VA_ARGS__))

/* Returns a library's handle and keeps it loaded, or NULL if the process has not loaded it. */
void *live_find_library(const char *name);

struct live_symbol {
    const char *name;
    void *place; /* the address of the function pointer to set */
};
/* NOLINTNEXTLINE(bugprone-macro-parentheses): `function` is a member's name. */
#define LIVE_SYMBOL(library, function) .name = #function, .place = &(library).function
/* Sets each `place` from `library`, which errors call `name`. `symbols` ends with a NULL name. */
int live_bind(void *library, const char *name, const struct live_symbol *symbols,
              struct live_status *status);
