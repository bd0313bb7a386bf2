/* The reporter interface of an agent with no monitor, and its replay log as a monitor reads it. */
#include "ipc/agent/devices/ascend/private.h"
#include "ipc/ring/reader.h"
#include "tests/support/check.h"

#include <limits.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#define THREADS 8
#define NAMES 3000
#define REFUSED RANKSCOPE_REPORT_REFUSED

struct report {
    uint16_t magic, level;
    uint32_t type, tid, length;
    uint64_t stamp, rest[29];
};

static struct ring_reader reader;
static struct {
    size_t entries, repeats;
    struct buffer bytes;
} seen;

static bool on_log_entry(void *context, const struct kept_entry *entry, bool is_repeat)
{
    seen.entries++;
    seen.repeats += is_repeat;
    return buffer_append(&seen.bytes, entry + 1, entry->size);
}

static bool on_record(void *context, void *payload, size_t size)
{
    return true;
}

/* `seen` then has what came since the last time. Returns the count of damaged entries. */
static uint64_t drain(bool writer_is_gone)
{
    struct ring_drain result = {
        .on_record = on_record, .on_log_entry = on_log_entry, .writer_is_gone = writer_is_gone};

    seen.entries = seen.repeats = seen.bytes.size = 0;
    ring_reader_drain(&reader, &result);
    buffer_append(&seen.bytes, "", 1);
    return result.damaged;
}

static int open_reader(void **state)
{
    ring_reader_close(&reader);
    return !agent_is_started() || ring_reader_open(&reader, ring_memfd()->number, NULL);
}

static int skip_ahead(void **state)
{
    return (int)drain(false);
}

static uint64_t hash(const char *text)
{
    return rankscope_report_hash(text, strlen(text));
}

static void an_unused_log_takes_no_memory(void **state)
{
    size_t page = (size_t)getpagesize(), pages = REPLAY_LOG_BYTES / page - 1024 * KIB * 4 / page;
    uint8_t *data = writer->ring->kept.data + 2 * MIB, resident[REPLAY_LOG_BYTES / 4096];

    assert_int_equal(mincore(data - (uintptr_t)data % page, pages * page, resident), 0);
    for (size_t i = 0; i < pages; i++)
        assert_false(resident[i] & 1);
}

static void the_hash_is_the_vendors_and_its_text_is_logged_once(void **state)
{
    const uint32_t byte = CHAR_MIN ? 0xffffffe9 : 0xe9;

    assert_int_equal(rankscope_report_hash("", 0), UINT64_MAX);
    assert_int_equal(rankscope_report_hash(NULL, 3), UINT64_MAX);
    for (int i = 0; i < 1000; i++)
        assert_int_equal(rankscope_report_hash("abc", 2), UINT64_C(2911) << 32 | 12805);
    drain(false);
    assert_string_equal(seen.bytes.data, "12502649811461:ab\n");
    assert_int_equal(hash("\xe9"), (uint64_t)byte << 32 | byte);
}

static void a_text_cannot_define_another_name_and_a_long_one_is_cut(void **state)
{
    static char text[3 * RING_LINE_BYTES];

    rankscope_report_type(1, 2, "a\n3_4:b", 7);
    drain(false);
    assert_string_equal(seen.bytes.data, "1_2:a 3_4:b\n");
    hash(memset(text, 'x', sizeof(text) - 1));
    rankscope_device_buffer(RANKSCOPE_CHANNEL_TYPE_NAMES, 0, text, sizeof(text));
    rankscope_device_buffer(RANKSCOPE_CHANNEL_TYPE_NAMES, 0, NULL, 0);
    assert_int_equal(drain(false), 0);
    assert_int_equal(seen.bytes.size, 2 * RING_LINE_BYTES + 1);
}

static void a_name_is_logged_again_only_when_it_changes(void **state)
{
    const char lines[] = "9_1:a\n9_1:a\n9_1:b\n9_1:a\n\n9_2:a";

    for (const char *name = "xxyx"; *name; name++)
        assert_int_equal(rankscope_report_type(8, 1, name, 1), 0);
    for (size_t i = 0; i < sizeof(lines); i++)
        assert_int_equal(
            rankscope_device_buffer(RANKSCOPE_CHANNEL_TYPE_NAMES, 0, lines + i, !!lines[i]), 0);
    drain(false);
    assert_string_equal(seen.bytes.data, "8_1:x\n8_1:y\n8_1:x\n9_1:a\n9_1:b\n9_1:a\n9_2:a\n");
}

static int32_t legacy_report(const char *tag, const void *data, size_t length)
{
    struct rankscope_reporter_data report = {.length = length, .data = data};

    memcpy(report.tag, tag, MIN(strlen(tag), sizeof(report.tag)));
    return rankscope_reporter_callback(0, RANKSCOPE_REPORTER_REPORT, &report, sizeof(report));
}

static void bad_arguments_are_refused(void **state)
{
    struct report good = {.magic = 0x5a5a, .level = 5000}, bad = {.level = 5000};
    uint32_t most = 0;

    assert_int_equal(rankscope_report_api(0, NULL), REFUSED);
    assert_int_equal(rankscope_report_event(0, &bad), REFUSED);
    assert_int_equal(rankscope_report_compact(0, &good, 63), REFUSED);
    assert_int_equal(rankscope_report_compact(0, NULL, 64), REFUSED);
    assert_int_equal(rankscope_report_additional(0, &good, 23), REFUSED);
    assert_int_equal(rankscope_report_additional(0, &good, 65537), REFUSED);
    assert_int_equal(rankscope_report_type(1, 1, NULL, 1), REFUSED);
    assert_int_equal(rankscope_report_device(&good, 8), REFUSED);
    assert_int_equal(rankscope_report_device(&(struct rankscope_device_state){0, 64, 1}, 12),
                     REFUSED);
    for (uint32_t operation = 0; operation < 10; operation++) {
        int32_t expected = operation == 1 || operation == 2 ? 0 : REFUSED;

        assert_int_equal(rankscope_reporter_callback(0, operation, NULL, 64), expected);
        assert_int_equal(rankscope_reporter_callback(0, operation, &good, 3), expected);
    }
    assert_int_equal(rankscope_reporter_callback(0, RANKSCOPE_REPORTER_MAX_LENGTH, &most, 4), 0);
    assert_int_equal(legacy_report("hash_dic", &good, most + 1), REFUSED);
    assert_int_equal(legacy_report("unaging.compact", &good, 65), REFUSED);
    assert_int_equal(legacy_report("unaging.compacted", &good, 64), REFUSED);
    assert_int_equal(
        legacy_report("unaging.compact.a_tag_that_fills_its_field_and_so_has_no_end_at_all", &good,
                      64),
        REFUSED);
    drain(false);
    assert_int_equal(seen.entries, 0);
    assert_int_equal(legacy_report("unaging.compact", &good, 64), 0);
    assert_int_equal(rankscope_report_additional(0, &good, 24), 0);
    drain(false);
    assert_int_equal(seen.bytes.size, 64 + 256 + 1);
}

static void opened_and_closed_devices_are_followed(void **state)
{
    rankscope_report_device(&(struct rankscope_device_state){0, 63, 1}, 12);
    rankscope_report_device(&(struct rankscope_device_state){0, 1, 1}, 12);
    rankscope_report_device(&(struct rankscope_device_state){0, 1, 0}, 12);
    assert_int_equal(reporter_open_devices(), UINT64_C(1) << 63);
}

static void *hash_names(void *unused)
{
    char name[32];

    for (int i = 0; i < NAMES; i++) {
        snprintf(name, sizeof(name), "shared %d.", i);
        hash(name);
    }
    return NULL;
}

static void names_from_many_threads_are_all_logged_whole(void **state)
{
    pthread_t threads[THREADS];
    bool found[NAMES] = {0};
    char *rest;

    for (size_t i = 0; i < THREADS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, hash_names, NULL), 0);
    for (size_t i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    hash_names(NULL);
    assert_int_equal(drain(false), 0);
    rest = seen.bytes.data;
    while (*rest) {
        char *text, *line = strsep(&rest, "\n");
        uint64_t id = strtoull(line, &text, 10);

        assert_int_equal(id, hash(text + 1));
        found[strtol(text + strlen(":shared "), NULL, 10)] = true;
    }
    assert_null(memchr(found, false, sizeof(found)));
    drain(false);
    assert_int_equal(seen.entries, 0);
}

/* An entry whose writer has been stopped between claiming and filling it. */
static struct kept_entry *claim(uint16_t size)
{
    struct ring_kept *log = &writer->ring->kept;
    struct kept_entry *entry = (struct kept_entry *)(log->data + log->end);

    entry->size = size;
    return entry;
}

static void a_stopped_writer_holds_up_no_other_name(void **state)
{
    struct kept_entry *slow = claim(4), *other;

    rankscope_report_type(7, 1, "quick", 5);
    assert_int_equal(drain(false), 0);
    assert_string_equal(seen.bytes.data, "7_1:quick\n");
    memcpy(slow + 1, "1:a\n", 4);
    slow->channel = RANKSCOPE_CHANNEL_HASH_NAMES;
    other = claim(UINT16_MAX);
    rankscope_report_type(7, 2, "next", 4);
    assert_int_equal(drain(false), 0);
    assert_string_equal(seen.bytes.data, "1:a\n7_2:next\n");
    other->channel = RANKSCOPE_CHANNEL_HASH_NAMES;
    assert_int_equal(drain(false), 1); /* too long to be true */
    claim(4);
    rankscope_report_type(7, 3, "last", 4);
    assert_int_equal(drain(true), 1);
    assert_string_equal(seen.bytes.data, "7_3:last\n");
}

static uint64_t extra_ticks;

static uint64_t triple_counter(void)
{
    return 3 * (uint64_t)monotonic_ns() + extra_ticks;
}

static uint64_t still_counter(void)
{
    return 5;
}

static uint64_t raw_counter(void)
{
    return (uint64_t)clock_ns(CLOCK_MONOTONIC_RAW);
}

static struct ring_clock next_anchor(void)
{
    host_clock_expire();
    host_clock_refresh();
    return writer->ring->clocks[RANKSCOPE_HOST_CLOCK];
}

static int64_t time_by(struct ring_clock clock, uint64_t ticks)
{
    return clock.unix_ns +
           (int64_t)((__int128)(ticks - clock.ticks) * SECOND_NS / clock.frequency_hz);
}

static void anchors_continue_each_other_until_the_error_is_large(void **state)
{
    struct ring_clock first, second, third;
    int64_t began_ns = monotonic_ns();

    assert_int_equal(rankscope_reporter_clock(still_counter, 0), -EINVAL);
    assert_int_equal(rankscope_reporter_clock(raw_counter, 0), 0);
    assert_int_equal(rankscope_report_uses_counter(), 0);
    assert_int_equal(rankscope_reporter_clock(triple_counter, 0), 0);
    assert_int_equal(rankscope_report_uses_counter(), 1);
    assert_in_range(next_anchor().frequency_hz, 2700000000, 3300000000);

    assert_int_equal(rankscope_reporter_clock(triple_counter, 3 * SECOND_NS), 0);
    first = next_anchor();
    extra_ticks += 3 * 100 * US_NS;
    second = next_anchor();
    if (monotonic_ns() - began_ns < SECOND_NS) /* else it may have been taken for a pause */
        assert_int_equal(second.unix_ns, time_by(first, second.ticks));
    extra_ticks += UINT64_C(3) * 24 * 3600 * SECOND_NS;
    third = next_anchor();
    assert_true(third.unix_ns <= clock_ns(CLOCK_REALTIME));
    rankscope_reporter_clock(NULL, 0);
}

static void a_full_log_counts_what_it_refuses_and_graphs_leave_room_for_names(void **state)
{
    static char name[RING_LINE_BYTES];
    const struct ring_kept *log = &writer->ring->kept;
    struct report report = {.magic = 0x5a5a, .level = 10000};
    const size_t sent = REPLAY_LOG_BYTES / sizeof(report), names = 2000;

    for (size_t i = 0; i < sent; i++)
        assert_int_equal(rankscope_report_additional(0, &report, sizeof(report)), 0);
    drain(false);
    assert_true(log->unkept_reports && seen.entries + log->unkept_reports == sent);
    memset(name, 'n', sizeof(name));
    for (size_t i = 0; i < 2 * names; i++)
        rankscope_report_type(6, (uint32_t)(i % names), name, sizeof(name));
    drain(false);
    assert_in_range(seen.entries, 1000, names - 1);
    assert_int_equal(seen.entries + log->unkept_definitions, names);

    assert_int_equal(open_reader(NULL), 0);
    drain(false);
    assert_true(seen.entries > NAMES && seen.repeats == seen.entries);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(an_unused_log_takes_no_memory, skip_ahead),
        cmocka_unit_test_setup(the_hash_is_the_vendors_and_its_text_is_logged_once, skip_ahead),
        cmocka_unit_test_setup(a_text_cannot_define_another_name_and_a_long_one_is_cut, skip_ahead),
        cmocka_unit_test_setup(a_name_is_logged_again_only_when_it_changes, skip_ahead),
        cmocka_unit_test_setup(bad_arguments_are_refused, skip_ahead),
        cmocka_unit_test(opened_and_closed_devices_are_followed),
        cmocka_unit_test_setup(names_from_many_threads_are_all_logged_whole, skip_ahead),
        cmocka_unit_test_setup(a_stopped_writer_holds_up_no_other_name, skip_ahead),
        cmocka_unit_test(anchors_continue_each_other_until_the_error_is_large),
        cmocka_unit_test_setup(a_full_log_counts_what_it_refuses_and_graphs_leave_room_for_names,
                               skip_ahead),
    };
    char folder[] = "/tmp/rs-XXXXXX", path[64];
    int result;

    if (!mkdtemp(folder))
        return 1;
    snprintf(path, sizeof(path), "%s/no-monitor.sock", folder);
    setenv("RANKSCOPE_SOCKET", path, 1);
    result = cmocka_run_group_tests(tests, open_reader, NULL);
    rmdir(folder);
    return result;
}
