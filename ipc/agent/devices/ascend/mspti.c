/* Subscribes to MSPTI, Ascend's profiling library, and passes its activity records on. */
#include "ipc/agent/devices/activity.h"
#include "ipc/agent/devices/ascend/mspti_records.h"
#include "ipc/agent/devices/ascend/private.h"

#include <dlfcn.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>

#define FLUSH_PERIOD_NS (100 * MS_NS)
#define READER_MS 50
#define BUFFER_BYTES (2 * MIB)
#define MAX_BUFFERS 16
#define OTHER_USER "another profiler in the process uses MSPTI"
/*
 * The source fails after this many launches with no device kernel at all. The first limit is more
 * than any queue holds. The second applies at the last flush.
 */
#define MAX_UNMATCHED_LAUNCHES 100000
#define MAX_FINAL_UNMATCHED_LAUNCHES 100

enum {
    RESULT_BAD_ARGUMENT = 1,
    RESULT_SUBSCRIBED = 2,
    RESULT_NO_MORE = 3,
};

static struct {
    int (*msptiSubscribe)(void **handle, void *callback, void *context);
    int (*msptiUnsubscribe)(void *handle);
    int (*msptiActivityRegisterCallbacks)(void (*request)(uint8_t **, size_t *, size_t *),
                                          void (*complete)(uint8_t *, size_t, size_t));
    int (*msptiActivityEnable)(int kind);
    int (*msptiActivityDisable)(int kind);
    int (*msptiActivityGetNextRecord)(uint8_t *buffer, size_t size, void **record);
    int (*msptiActivityFlushAll)(uint32_t flag);
} mspti;

struct batch {
    struct batch *next;
    size_t used;
    uint8_t bytes[BUFFER_BYTES];
};

/* Only the live thread uses these. */
static void *subscription;
static uint32_t enabled; /* a bit for each kind */
static struct mspti_seen seen;

/* These two are atomic, since MSPTI asks for buffers and completes them on any thread. */
static struct batch *completed; /* the newest first */
static unsigned buffers;

/* Given out when we have no buffer, since with NULL, MSPTI starts a thread for every record. */
static uint8_t discard_buffer[BUFFER_BYTES];

static void on_request(uint8_t **buffer, size_t *size, size_t *record_limit)
{
    bool has_room = __atomic_add_fetch(&buffers, 1, __ATOMIC_RELAXED) <= MAX_BUFFERS;
    struct batch *batch = has_room ? malloc(sizeof(*batch)) : NULL;

    *buffer = batch ? batch->bytes : discard_buffer;
    *size = BUFFER_BYTES;
    *record_limit = 0;
    if (!batch)
        __atomic_sub_fetch(&buffers, 1, __ATOMIC_RELAXED);
}

/* Only queues the buffer, since MSPTI may call this with the lock that every launch takes. */
static void on_complete(uint8_t *buffer, size_t size, size_t used)
{
    if (!buffer || live_is_forked())
        return;
    if (buffer == discard_buffer) {
        device_count_lost(used / MIN_RECORD_BYTES);
        return;
    }
    struct batch *batch = (struct batch *)(buffer - offsetof(struct batch, bytes));
    batch->used = used;
    batch->next = load_acquire(&completed);
    while (!compare_exchange(&completed, &batch->next, batch))
        continue;
}

static void take_batch(struct batch *batch)
{
    void *record;
    int result;

    live_wait_for_room();
    live_note_call("msptiActivityGetNextRecord");
    while (!(result = mspti.msptiActivityGetNextRecord(batch->bytes, batch->used, &record)))
        mspti_take_record(record, &seen);
    if (result != RESULT_NO_MORE) {
        /* MSPTI's per-thread cursor resets only at a buffer's end, so pass an empty buffer. */
        mspti.msptiActivityGetNextRecord(batch->bytes, 0, &record);
        device_count_lost(1);
    }
    free(batch);
    __atomic_sub_fetch(&buffers, 1, __ATOMIC_RELAXED);
}

static void flush_all(void)
{
    struct batch *batches[MAX_BUFFERS];
    size_t count = 0;

    LIVE_CALL(mspti, msptiActivityFlushAll, 1);
    struct batch *newest = __atomic_exchange_n(&completed, NULL, __ATOMIC_ACQ_REL);
    for (struct batch *batch = newest; batch; batch = batch->next)
        batches[count++] = batch;
    while (count)
        take_batch(batches[--count]);
}

static int enable(enum kind kind)
{
    int result = LIVE_CALL(mspti, msptiActivityEnable, kind);

    enabled |= (uint32_t)!result << kind;
    return result;
}

/* An older library refuses the kinds that it does not know. */
static int enable_all(struct live_status *status)
{
    static const enum kind kinds[] = {KIND_KERNEL,  KIND_COMMUNICATION, KIND_MARKER,
                                      KIND_ACL_API, KIND_NODE_API,      KIND_RUNTIME_API};

    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        int result = enable(kinds[i]);

        /* KIND_API, which older libraries have, holds the same calls as KIND_NODE_API. */
        if (result == RESULT_BAD_ARGUMENT && kinds[i] == KIND_NODE_API)
            result = enable(KIND_API);
        if (result && (result != RESULT_BAD_ARGUMENT || kinds[i] == KIND_KERNEL))
            return live_fail(status, LIVE_FAILED, "msptiActivityEnable() gave %d for kind %d",
                             result, kinds[i]);
    }
    return 0;
}

/*
 * MSPTI flushes the driver's buffers only when an activity kind is disabled, and it then drops the
 * unparsed records of that kind. So briefly disable just one kind that uses both driver channels.
 */
static void drain_driver(void)
{
    enum kind kind = enabled >> KIND_COMMUNICATION & 1 ? KIND_COMMUNICATION : KIND_KERNEL;

    if (!(enabled >> kind & 1))
        return;
    enabled &= ~(1U << kind);
    LIVE_CALL(mspti, msptiActivityDisable, kind);
    enable(kind);
    poll(NULL, 0, READER_MS);
}

/*
 * MSPTI's destructors join its threads, and so crash or hang in a forked child. This exit handler
 * ends the child just before those destructors, but after any handlers that were added later.
 */
static void end_forked_child(int status, void *unused)
{
    if (!live_is_forked())
        return;
    fflush(NULL);
    _exit(status);
}

static int start(struct live_status *status)
{
    static const struct live_symbol symbols[] = {
        {LIVE_SYMBOL(mspti, msptiSubscribe)},
        {LIVE_SYMBOL(mspti, msptiUnsubscribe)},
        {LIVE_SYMBOL(mspti, msptiActivityRegisterCallbacks)},
        {LIVE_SYMBOL(mspti, msptiActivityEnable)},
        {LIVE_SYMBOL(mspti, msptiActivityDisable)},
        {LIVE_SYMBOL(mspti, msptiActivityGetNextRecord)},
        {LIVE_SYMBOL(mspti, msptiActivityFlushAll)},
        {NULL, NULL},
    };
    static bool guards_children;
    void *handle = NULL;

    /* Once another MSPTI client has been seen, stay off, or its next subscription would fail. */
    if (status->has_other_user)
        return live_fail(status, LIVE_BUSY, OTHER_USER);
    /* MSPTI wraps the runtime's functions. RTLD_LOCAL hides those wrappers from the trainer. */
    live_note_call("dlopen");
    void *library = dlopen(MSPTI_LIBRARY, RTLD_LAZY | RTLD_LOCAL | RTLD_NODELETE);
    if (!library)
        return live_fail(status, LIVE_FAILED, "cannot load %s", dlerror());
    if (live_bind(library, MSPTI_LIBRARY, symbols, status))
        return -ENODEV;
    int result = LIVE_CALL(mspti, msptiSubscribe, &handle, NULL, NULL);
    status->has_other_user = result == RESULT_SUBSCRIBED;
    if (status->has_other_user)
        return live_fail(status, LIVE_BUSY, OTHER_USER);
    if (result)
        return live_fail(status, LIVE_FAILED, "msptiSubscribe() gave %d", result);
    subscription = handle;
    seen = (struct mspti_seen){0};
    runtime_expect_collector(true);
    result = LIVE_CALL(mspti, msptiActivityRegisterCallbacks, on_request, on_complete);
    if (result)
        result = live_fail(status, LIVE_FAILED, "msptiActivityRegisterCallbacks() gave %d", result);
    else
        result = enable_all(status);
    if (!guards_children)
        guards_children = !on_exit(end_forked_child, NULL);
    return result;
}

static int run(struct live_status *status, enum live_flush flush)
{
    uint64_t limit = flush == FLUSH_LAST ? MAX_FINAL_UNMATCHED_LAUNCHES : MAX_UNMATCHED_LAUNCHES;

    if (flush == FLUSH_LAST)
        drain_driver();
    flush_all();
    status->devices |= seen.devices;
    /* MSPTI reports success although it could not open a channel. */
    if (seen.has_kernels || seen.launches < limit)
        return 0;
    return live_fail(status, LIVE_FAILED,
                     "MSPTI gives launches but no kernel; another process may be profiling the "
                     "device, or MSPTI may not know the chip");
}

static void stop(void)
{
    if (!subscription)
        return;
    drain_driver();
    /* Flush first, since an exiting trainer may stop waiting before the calls below return. */
    flush_all();
    for (int kind = 0; enabled >> kind; kind++)
        if (enabled >> kind & 1)
            LIVE_CALL(mspti, msptiActivityDisable, kind);
    enabled = 0;
    LIVE_CALL(mspti, msptiUnsubscribe, subscription);
    flush_all();
    subscription = NULL;
    runtime_expect_collector(false);
    mspti_end_records();
}

const struct live_ops ascend_mspti_source = {start, run, stop, FLUSH_PERIOD_NS};
