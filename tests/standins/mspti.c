/* Stands in for MSPTI. As there, the device's last records come a while after a kind is disabled.
 */
#include "tests/standins/strict.h"

int msptiSubscribe(void **handle, void *callback, void *context);
int msptiUnsubscribe(void *handle);
int msptiActivityRegisterCallbacks(void (*request)(uint8_t **, size_t *, size_t *),
                                   void (*complete)(uint8_t *, size_t, size_t));
int msptiActivityEnable(int kind);
int msptiActivityDisable(int kind);
int msptiActivityGetNextRecord(uint8_t *data, size_t size, void **record);
int msptiActivityFlushAll(uint32_t flag);
void standin_record(const char *record, size_t size, bool is_late);
void standin_burst(const char *record, size_t size, size_t count);

int64_t standin_has_other_user, standin_last_kind = 12, standin_enabled, standin_has_read;

static const size_t record_bytes[] = {
    [1] = 56, [2] = 56, [3] = 48, [9] = 72, [10] = 48, [11] = 48, [12] = 48};
static bool is_subscribed, has_threads;
static void (*on_request)(uint8_t **, size_t *, size_t *);
static void (*on_complete)(uint8_t *, size_t, size_t);
static uint8_t *buffer;
static size_t capacity, used;
static char late[72];
static size_t late_size;
static bool late_is_due;
static __thread bool is_completing; /* with the lock that every report takes */

static bool is_in_use(void)
{
    return is_subscribed || buffer;
}

static void join_threads(void)
{
    REQUIRE(getpid() == owner);
}

int msptiSubscribe(void **handle, void *callback, void *context)
{
    ENTER();
    REQUIRE(handle && !callback && !context && !is_subscribed);
    if (standin_has_other_user)
        return 2;
    construct();
    if (!has_threads)
        has_threads = !atexit(join_threads);
    is_subscribed = true;
    *handle = &is_subscribed;
    return 0;
}

int msptiUnsubscribe(void *handle)
{
    ENTER();
    REQUIRE(handle == &is_subscribed && is_subscribed && !standin_enabled);
    is_subscribed = false;
    return 0;
}

int msptiActivityRegisterCallbacks(void (*request)(uint8_t **, size_t *, size_t *),
                                   void (*complete)(uint8_t *, size_t, size_t))
{
    ENTER();
    REQUIRE(is_subscribed && request && complete);
    on_request = request;
    on_complete = complete;
    return 0;
}

int msptiActivityEnable(int kind)
{
    ENTER();
    REQUIRE(is_subscribed && on_request && kind > 0 && kind <= 12 && record_bytes[kind]);
    REQUIRE(!(standin_enabled >> kind & 1));
    if (kind > standin_last_kind)
        return 1;
    standin_enabled |= INT64_C(1) << kind;
    return 0;
}

static void complete(void)
{
    is_completing = true;
    if (buffer)
        on_complete(buffer, capacity, used);
    is_completing = false;
    buffer = NULL;
    used = 0;
}

void standin_record(const char *record, size_t size, bool is_late)
{
    size_t limit;

    pthread_mutex_lock(&lock);
    if (is_late) {
        memcpy(late, record, late_size = size);
    } else if (standin_enabled >> record[0] & 1 || record[0] > 12) {
        if (buffer && used >= capacity / 5 * 4)
            complete();
        if (!buffer)
            on_request(&buffer, &capacity, &limit);
        REQUIRE(buffer && capacity >= 2 * MIB && used + size <= capacity);
        memcpy(buffer + used, record, size);
        used += size;
    }
    pthread_mutex_unlock(&lock);
}

/* No flush comes between its records. */
void standin_burst(const char *record, size_t size, size_t count)
{
    pthread_mutex_lock(&lock);
    while (count--)
        standin_record(record, size, false);
    pthread_mutex_unlock(&lock);
}

int msptiActivityDisable(int kind)
{
    ENTER();
    REQUIRE(standin_enabled >> kind & 1);
    late_is_due |= late_size && (kind == 2 || kind == 9);
    standin_enabled &= ~(INT64_C(1) << kind);
    return 0;
}

int msptiActivityGetNextRecord(uint8_t *data, size_t size, void **record)
{
    static __thread size_t at;

    REQUIRE(data && record && !is_completing && !is_destroyed);
    /* Its table of sizes is an object that is made here. */
    if (!standin_has_read && !atexit(destroy))
        standin_has_read = true;
    if (at >= size) {
        at = 0;
        return 3;
    }
    if (data[at] > 12)
        return 999;
    *record = data + at;
    at += record_bytes[data[at]];
    return 0;
}

int msptiActivityFlushAll(uint32_t flag)
{
    ENTER();
    REQUIRE(on_complete && !standin_has_other_user);
    pthread_mutex_lock(&lock);
    if (late_is_due)
        standin_record(late, late_size, false);
    late_size = late_is_due ? 0 : late_size;
    late_is_due = false;
    complete();
    pthread_mutex_unlock(&lock);
    return 0;
}
