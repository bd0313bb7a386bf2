/* The live device sources. One thread of the agent's makes every call into a vendor library. */
#pragma once

#include "ipc/agent/devices/ascend/reporter.h"
#include "ipc/live.h"

struct live_status {
    enum live_source source;
    enum live_state state;
    uint64_t devices;
    char reason[LIVE_REASON_BYTES];
};

enum live_flush {
    FLUSH_ROUTINE,
    FLUSH_NOW,
    FLUSH_LAST, /* the source is about to be stopped, so it may lose what comes next */
};

/* `stop` follows every `start`, at once if the state is then neither LIVE_ON nor LIVE_WAITING. */
struct live_ops {
    void (*start)(struct live_status *status);
    void (*run)(struct live_status *status, enum live_flush flush);
    void (*stop)(void);
    int64_t period_ns; /* between two calls of `run` */
};

extern const struct live_ops live_driver, live_mspti;

/* live.c. The first two are called with the agent's lock held. */
void live_ask(enum live_source source, uint64_t serial, bool is_last);
/* Reports a vendor call that does not return. Call it about once a second. */
void live_watch(void);
/* Has the thread look at the devices and at other profilers now. Any thread may call these. */
void live_wake(void);
/* The same, and waits until it has, unless a vendor call keeps it for 2 s. */
void live_settle(void);
bool live_is_forked(void);
bool live_is_this_thread(void);

/* Waits briefly while the ring is half full, as this thread can afford and a trainer's cannot. */
void live_make_room(void);
/* Names the vendor call that the thread is about to make. */
void live_calling(const char *name);
#define LIVE_CALL(library, function, ...) (live_calling(#function), (library).function(__VA_ARGS__))
/* Sets the state and the reason. Always false. */
bool live_fail(struct live_status *status, enum live_state state, const char *format, ...)
    PRINTF_LIKE(3, 4);

/* link.c. Called with the lock held. False if the monitor could not be told. */
bool link_report_device(const struct live_status *status, uint64_t serial);

/* live_runtime.c */
struct live_symbol {
    const char *name;
    void *place; /* of a function pointer */
};

/* NOLINTNEXTLINE(bugprone-macro-parentheses): `function` is a member's name. */
#define LIVE_SYMBOL(library, function)                                                             \
    {                                                                                              \
#function, &(library).function                                                             \
    }

/* NULL unless the process has loaded it. It then stays loaded. */
void *live_find_library(const char *name);
/* The list ends with a NULL name. */
bool live_bind(void *library, const char *name, const struct live_symbol *symbols,
               struct live_status *status);

/* Finds the runtime, and from then on follows the commands of other profilers. */
bool runtime_find(struct live_status *status);
/* False, with LIVE_BUSY, while another profiler uses the runtime. */
bool runtime_is_free(struct live_status *status);
/* Whether the vendor's profiler has sent a command, as it does after opening the channels. */
bool runtime_has_late_rival(void);
/* Whether a collector such as MSPTI has been seen to run for someone else. */
bool runtime_has_collector(void);
/* While it is set, a collector's commands are taken for those of our own MSPTI subscription. */
void runtime_expect_collector(bool is_ours);
/* From now on reporter_open_devices() is true to the runtime. */
bool runtime_watch_devices(struct live_status *status);
/* Has the runtime send its reports about a device to the agent. */
bool runtime_start(uint32_t device, struct live_status *status);
void runtime_stop(uint32_t device);
/* Gives the slots back. */
void runtime_release(void);
