/*
 * What a vendor implements to read its devices while a job runs, and what it may call.
 * tests/programs/minimal_vendor.c is the smallest example.
 *
 * One thread of the agent's runs all of these operations, and so makes every call into a vendor's
 * library. Each time that it wakes it makes a "pass", which starts, runs or stops the source.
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
    bool has_other_user; /* a vendor's own note that another profiler has the device */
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
    const char *runtime_library; /* a SONAME; the vendor is tried only in a process that has it */
    const struct live_ops *sources[LIVE_SOURCE_COUNT]; /* NULL for those of other vendors */
    /* Optional, before each start. It may replace LIVE_AUTO, which otherwise means the first
     * source. */
    int (*prepare)(enum live_source *source, struct live_status *status);
    /* Optional, before each run. A failure stops the source. */
    int (*check)(struct live_status *status);
};

/* Called once, at load. The table ends with NULL. */
void live_init(const struct live_vendor *const *table);

/*
 * Any thread may call these three. A wake has the thread make a pass now. With `waits`, it returns
 * once that pass has ended, unless a vendor call keeps it for 2 s.
 */
void live_wake(bool waits);
bool live_is_forked(void);
bool live_is_this_thread(void);

/* Sets the state and the reason, and returns -ENODEV. Every failing operation calls it. */
int live_fail(struct live_status *status, enum live_state state, const char *format, ...)
    PRINTF_LIKE(3, 4);
/* Waits briefly while the ring is half full, as this thread can afford and a trainer's cannot. */
void live_wait_for_room(void);
/* Names the vendor call that the thread is about to make, to report it if it hangs. */
void live_note_call(const char *name);
#define LIVE_CALL(library, function, ...)                                                          \
    (live_note_call(#function), (library).function(__VA_ARGS__))

/* NULL unless the process has loaded it. It then stays loaded. */
void *live_find_library(const char *name);

struct live_symbol {
    const char *name;
    void *place; /* of a function pointer */
};
/* NOLINTNEXTLINE(bugprone-macro-parentheses): `function` is a member's name. */
#define LIVE_SYMBOL(library, function) .name = #function, .place = &(library).function
/* Looks the symbols up. The list ends with a NULL name. */
int live_bind(void *library, const char *name, const struct live_symbol *symbols,
              struct live_status *status);
