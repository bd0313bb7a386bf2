/*
 * `reporter FORM CAPTURE` plays the runtime: it reports a capture's host records and names, and
 * sends its device logs as buffers. FORM is `slots`, `tags` or `operations`.
 */
#define RANKSCOPE_DECLARE_MSPROF
#include "plugin/import/ascend/capture.h"
#include "proto/util/buffer.h"

#include <err.h>
#include <rankscope/agent.h>
#include <rankscope/reporter_double.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TIMEOUT_MS 60000

static const struct {
    const char *tag;
    uint32_t operation, size;
} channels[] = {
    [RANKSCOPE_CHANNEL_API] = {"aging.api_event.data", RANKSCOPE_REPORTER_API, 40},
    [RANKSCOPE_CHANNEL_COMPACT] = {"aging.compact.task_track", RANKSCOPE_REPORTER_COMPACT, 64},
    [RANKSCOPE_CHANNEL_COMPACT_UNAGING] = {"unaging.compact.task_track", 0, 64},
    [RANKSCOPE_CHANNEL_ADDITIONAL] = {"aging.additional.msproftx", RANKSCOPE_REPORTER_ADDITIONAL,
                                      256},
    [RANKSCOPE_CHANNEL_HASH_NAMES] = {"unaging.additional.hash_dic", 0, 0},
    [RANKSCOPE_CHANNEL_TYPE_NAMES] = {"unaging.additional.type_info_dic", 0, 0},
};

static const char *form;
static struct buffer held[COUNT_OF(channels)];

static void check(int result, const char *what)
{
    if (result)
        errx(1, "%s gave %d", what, result);
}

static void send_tagged(uint32_t channel, const void *data, size_t size)
{
    struct rankscope_reporter_data report = {.length = size, .data = data};

    snprintf(report.tag, sizeof(report.tag), "%s", channels[channel].tag);
    check(rankscope_reporter_callback(4, RANKSCOPE_REPORTER_REPORT, &report, sizeof(report)),
          report.tag);
}

static void send_record(uint32_t channel, char *record)
{
    static const char event_flag[] = "\xff\xff\xff\xff\xff\xff\xff\xff";
    bool is_event = channel == RANKSCOPE_CHANNEL_API && !memcmp(record + 24, event_flag, 8);
    uint32_t size = channels[channel].size, operation = channels[channel].operation + is_event;

    if (!strcmp(form, "operations") && operation)
        check(rankscope_reporter_callback(3, operation, record, size), "an operation");
    else if (strcmp(form, "slots") != 0)
        send_tagged(channel, record, size);
    else if (channel == RANKSCOPE_CHANNEL_API)
        check((is_event ? MsprofReportEvent : MsprofReportApi)(1, record), "an Api");
    else if (channel == RANKSCOPE_CHANNEL_ADDITIONAL)
        check(MsprofReportAdditionalInfo(1, record, size), "an additional record");
    else
        check(MsprofReportCompactInfo(channel == RANKSCOPE_CHANNEL_COMPACT, record, size),
              "a compact record");
}

/* The agent must come to the id that the vendor's runtime gave the same text. */
static void send_hashed(const char *line, const char *text)
{
    struct rankscope_reporter_hash hash = {.length = strlen(text), .text = text};

    if (!strcmp(form, "slots"))
        hash.id = MsprofGetHashId(text, hash.length);
    else
        check(rankscope_reporter_callback(3, RANKSCOPE_REPORTER_HASH, &hash, sizeof(hash)), line);
    check(hash.id != strtoull(line, NULL, 10), line);
}

static void send_line(uint32_t channel, char *line, char *end)
{
    bool is_type = channel == RANKSCOPE_CHANNEL_TYPE_NAMES;

    if (!strcmp(form, "tags") || (is_type && !strcmp(form, "operations"))) {
        send_tagged(channel, line, (size_t)(end + 1 - line));
        return;
    }
    *end = '\0';
    if (is_type)
        check(MsprofRegTypeInfo((uint16_t)strtoul(line, NULL, 10),
                                (uint32_t)strtoul(strchr(line, '_') + 1, NULL, 10),
                                strchr(line, ':') + 1),
              line);
    else
        send_hashed(line, strchr(line, ':') + 1);
}

static void send_host_bytes(uint32_t channel, const void *data, size_t size)
{
    struct buffer *bytes = &held[channel];
    size_t used = 0, unit = channels[channel].size;
    char *end;

    check(!buffer_append(bytes, data, size), "malloc");
    for (; unit && bytes->size - used >= unit; used += unit)
        send_record(channel, (char *)bytes->data + used);
    for (; !unit && (end = memchr((char *)bytes->data + used, '\n', bytes->size - used));
         used = (size_t)(end + 1 - (char *)bytes->data))
        send_line(channel, (char *)bytes->data + used, end);
    buffer_drop_front(bytes, used);
}

static int on_bytes(void *context, uint32_t channel, uint32_t device_id, const void *data,
                    size_t size)
{
    static size_t unflushed;

    if (channel >= COUNT_OF(channels) || !channels[channel].tag)
        check(rankscope_device_buffer(channel, device_id, data, size), "a buffer");
    else if (size)
        send_host_bytes(channel, data, size);
    unflushed += size;
    if (unflushed > MIB) {
        check(rankscope_flush(TIMEOUT_MS), "a flush");
        unflushed = 0;
    }
    return 0;
}

static int on_clock(void *context, const struct rankscope_clock *clock)
{
    return rankscope_device_clock(clock);
}

static void on_note(void *context, const char *text)
{
}

static void on_progress(void *context, uint64_t done, uint64_t total)
{
}

int main(int argc, char **argv)
{
    const struct rankscope_identity identity = {.size = sizeof(identity), .timeout_ms = TIMEOUT_MS};
    const struct capture_sink sink = {
        .clock = on_clock, .bytes = on_bytes, .note = on_note, .progress = on_progress};
    struct capture_set set = {0};
    error_text error = {0};

    check(argc != 3, "counting the arguments");
    form = argv[1];
    for (const struct rankscope_reporter_slot *row = rankscope_reporter_slots(); row->function;
         row++)
        check(MsprofRegisterProfileCallback(row->slot, row->function, sizeof(void *)), "a slot");
    check(rankscope_register(&identity, &error), error.text);
    check(rankscope_reporter_callback(4, RANKSCOPE_REPORTER_INIT, NULL, 0), "init");
    check(capture_set_find(&set, argv[2], &sink, &error), error.text);
    check(capture_read(&set, set.captures.data, &sink, &error), error.text);
    capture_set_free(&set);
    check(rankscope_reporter_callback(4, RANKSCOPE_REPORTER_UNINIT, NULL, 0), "uninit");
    check(rankscope_flush(TIMEOUT_MS), "a flush");
    return 0;
}
