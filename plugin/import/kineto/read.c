/* Reads the file through a sliding buffer, finds its events, and resyncs after a damaged one. */
#include "plugin/import/kineto/private.h"
#include "proto/util/bound.h"
#include "proto/util/text.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sys/stat.h>
#include <zlib.h>

/* The buffer is kept this full, so an event or a member up to this size is never split. */
#define MAX_VALUE_BYTES BOUND(8 * MIB, KIB / 2)
#define BUFFER_BYTES (2 * MAX_VALUE_BYTES)
#define MAX_OTHER_BYTES BOUND(64 * MIB, 2 * KIB)
/* A file with no sign of Kineto in this many events is taken for another program's trace. */
#define MAX_FOREIGN_EVENTS BOUND(1000000, 32)

struct reader {
    const struct import *import;
    struct sorter *sorter;
    struct file_info *info;
    error_text *error;

    gzFile file;
    struct scan scan;
    uint64_t buffer_offset, event_bytes, events;
    bool is_at_end, has_events, is_kineto;
    enum role thread_role; /* of the event that named the training thread */
    struct event_storage storage;
    char buffer[];
};

/* Whether `path` is a regular file that begins as JSON does, or is compressed with gzip. */
bool kineto_recognizes(const char *path)
{
    char head[256];
    struct scan scan = {head, head};
    struct stat status;

    if (stat(path, &status) || !S_ISREG(status.st_mode))
        return false;
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    ssize_t got = read(fd, head, sizeof(head));
    close(fd);
    if (got < 3)
        return got > 0 && *head == '{';
    if (!memcmp(head, "\x1f\x8b", 2) || !memcmp(head, BYTE_ORDER_MARK, 3))
        return true;
    scan.end += got;
    /* A rankscope trace begins with byte 8, which the scanner would skip as white space. */
    return *head != '\b' && (scan_peek(&scan) == '{' || scan_peek(&scan) == '[');
}

static uint64_t offset_of(const struct reader *reader)
{
    return reader->buffer_offset + (uint64_t)(reader->scan.at - reader->buffer);
}

static int fill_buffer(struct reader *reader)
{
    size_t left = (size_t)(reader->scan.end - reader->scan.at);
    int code;

    if (reader->is_at_end || left >= MAX_VALUE_BYTES)
        return 0;
    reader->buffer_offset = offset_of(reader);
    memmove(reader->buffer, reader->scan.at, left);
    /* Read in small pieces, because zlib returns no data from a read that meets damage. */
    while (!reader->is_at_end && left < BUFFER_BYTES) {
        int got = gzread(reader->file, reader->buffer + left, MIN(BUFFER_BYTES - left, 64 * KIB));

        reader->is_at_end = got <= 0;
        left += (size_t)MAX(got, 0);
    }
    reader->scan = (struct scan){reader->buffer, reader->buffer + left};
    gzerror(reader->file, &code);
    if (code == Z_ERRNO)
        return fail_errno(reader->error, "cannot read %s", reader->import->path);
    import_progress(reader->import, (uint64_t)gzoffset(reader->file));
    return code == Z_MEM_ERROR ? fail_memory(reader->error) : 0;
}

static const char *syntax_problem(const struct reader *reader)
{
    const char *at = reader->scan.at;

    if (at == reader->scan.end)
        return reader->is_at_end ? "is cut short" : "has a value of over 8 MiB";
    return *at == '[' || *at == '{' ? "is damaged or nested over 64 deep" : "is damaged";
}

/* Ends the reading early. That is no failure: the events so far are kept. */
static int stop(struct reader *reader, const char *reason)
{
    reader->info->stop_reason = reason;
    reader->info->stop_offset = offset_of(reader);
    return 0;
}

static void find_training_thread(struct reader *reader, const struct event *event)
{
    struct file_info *info = reader->info;

    if (!event->record.tid || reader->thread_role == ROLE_STEP)
        return;
    if (event->role == ROLE_STEP || (event->role == ROLE_OPTIMIZER && !reader->thread_role)) {
        reader->thread_role = event->role;
        info->pid = event->record.pid;
        info->tid = event->record.tid;
    } else if (!info->pid && !reader->thread_role) {
        info->pid = info->tid = event->record.pid;
    }
}

static bool contains(struct scan value, const char *text)
{
    return value.at && memmem(value.at, (size_t)(value.end - value.at), text, strlen(text));
}

/* Our own export carries the notes of the trace that it was made from. */
static bool is_damage_note(const struct event_text *text)
{
    return scan_is(text->category, "Note") &&
           (contains(text->name, "cut short") || contains(text->name, "damaged chunk"));
}

static int add_event(struct reader *reader, const struct event_text *text)
{
    struct file_info *info = reader->info;
    struct event event;
    enum event_status status = event_convert(text, &reader->storage, &event);

    info->damaged += status == EVENT_DAMAGED;
    info->source_was_cut |= status == EVENT_NOT_A_SPAN && is_damage_note(text);
    if (status == EVENT_DAMAGED || status == EVENT_NOT_A_SPAN)
        return 0;
    reader->is_kineto |= status == EVENT_KNOWN;
    info->first_ns = MIN(info->first_ns, event.record.start_ns);
    info->last_ns = MAX(info->last_ns, event.record.end_ns);
    if (event.role == ROLE_WINDOW) {
        info->window_end_ns = MAX(info->window_end_ns, event.record.end_ns);
        return 0;
    }
    info->spans++;
    info->has_steps |= event.role == ROLE_STEP;
    info->has_backward |= event.role == ROLE_BACKWARD;
    if (status == EVENT_KNOWN)
        find_training_thread(reader, &event);
    if (!event.process && !kineto_groups_add_event(&info->groups, text, reader->storage.ranks))
        return fail_memory(reader->error);
    return sorter_add(reader->sorter, &event, reader->error);
}

static bool comes_next(struct scan scan, const char *bytes)
{
    while (*bytes && scan_take(&scan, *bytes))
        bytes++;
    return !*bytes;
}

/* Guesses where the current event ends: at a } before another event or the array's end; or NULL. */
static const char *find_event_end(struct scan scan)
{
    while ((scan.at = memchr(scan.at, '}', (size_t)(scan.end - scan.at)))) {
        scan.at++;
        if (comes_next(scan, ",{\"") || comes_next(scan, "],\"") || comes_next(scan, "]}"))
            return scan.at;
    }
    return NULL;
}

/* Rescans an event whose name has unescaped quotes. The name ends where the "pid" key follows. */
static bool scan_with_raw_name(struct scan *event, struct event_text *text)
{
    struct scan rest = *event;

    while ((rest.at = memchr(rest.at, '"', (size_t)(rest.end - rest.at)))) {
        rest.at++;
        if (comes_next(rest, ",\"pid\":"))
            return event_scan(event, text, rest.at - 1);
    }
    return false;
}

static int read_event(struct reader *reader)
{
    struct scan event = reader->scan;
    struct event_text text;

    if (event_scan(&reader->scan, &text, NULL))
        return add_event(reader, &text);
    /* Search on from the syntax error, so that no text is scanned more than a few times. */
    const char *end = find_event_end(reader->scan);
    if (!end)
        return stop(reader, syntax_problem(reader));
    reader->scan.at = event.end = end;
    if (scan_with_raw_name(&event, &text) && event.at == end)
        return add_event(reader, &text);
    reader->info->damaged++;
    return 0;
}

static int read_events(struct reader *reader)
{
    uint64_t first = offset_of(reader);

    reader->has_events = true;
    while (!reader->info->stop_reason) {
        int result = fill_buffer(reader);

        if (result)
            return result;
        scan_take(&reader->scan, ',');
        if (scan_take(&reader->scan, ']'))
            break;
        result = read_event(reader);
        if (result)
            return result;
        if (++reader->events < MAX_FOREIGN_EVENTS)
            continue;
        if (!reader->is_kineto || reader->info->damaged > reader->events / 2)
            stop(reader, "has events that are mostly not Kineto's");
    }
    reader->event_bytes += offset_of(reader) - first;
    return 0;
}

static int read_member(struct reader *reader, struct scan key, struct scan value)
{
    struct file_info *info = reader->info;
    uint64_t number;

    if (scan_is(key, "schemaVersion")) {
        reader->is_kineto = true;
    } else if (scan_is(key, "host_name")) {
        scan_text(value, info->host, sizeof(info->host));
    } else if (scan_is(key, "baseTimeNanoseconds")) {
        number = scan_unsigned(value, UINT64_MAX);
        info->has_base = number <= MAX_TIME_NS;
        info->base_ns = info->has_base ? (int64_t)number : 0;
    } else if (scan_is(key, "distributedInfo")) {
        number = scan_unsigned(scan_member(value, "rank"), UINT64_MAX);
        info->has_rank = number < INT32_MAX;
        info->rank = info->has_rank ? (uint32_t)number : 0;
        number = scan_unsigned(scan_member(value, "world_size"), 0);
        info->world_size = number < INT32_MAX ? (uint32_t)number : 0;
        if (!kineto_groups_add_config(&info->groups, scan_member(value, "pg_config"),
                                      reader->storage.ranks))
            return fail_memory(reader->error);
    } else if (scan_is(key, "rankscopeTrainers") && !info->exported_trainers.size) {
        size_t size = (size_t)(value.end - value.at);

        if (size && !buffer_append(&info->exported_trainers, value.at, size))
            return fail_memory(reader->error);
    }
    return 0;
}

/* Checks that the file ends here. Text remains if a resync mistook some event for the last. */
static int read_end(struct reader *reader)
{
    int code;

    if (scan_peek(&reader->scan) >= 0 || !reader->is_at_end)
        return stop(reader, "has more text after its end");
    gzerror(reader->file, &code);
    return code ? stop(reader, "fails gzip's check") : 0;
}

static int read_members(struct reader *reader)
{
    struct scan *scan = &reader->scan, key, value;
    int result = fill_buffer(reader);

    scan->at += byte_order_mark_size(scan->at, (size_t)(scan->end - scan->at));
    if (result || !scan_take(scan, '{'))
        return result;
    while (!result && !reader->info->stop_reason) {
        result = fill_buffer(reader);
        if (result)
            return result;
        int more = scan_key(scan, &key);
        if (!more)
            return read_end(reader);
        if (offset_of(reader) - reader->event_bytes > MAX_OTHER_BYTES)
            result = stop(reader, "has over 64 MiB besides events");
        else if (more > 0 && scan_is(key, "traceEvents") && scan_take(scan, '['))
            result = read_events(reader);
        else if (more > 0 && scan_value(scan, &value))
            result = read_member(reader, key, value);
        else
            result = stop(reader, syntax_problem(reader));
    }
    return result;
}

static int check_is_kineto(const struct reader *reader)
{
    const struct file_info *info = reader->info;
    const char *path = reader->import->path, *reason = "it has no member traceEvents";

    if (info->stop_reason && (!info->spans || !reader->is_kineto))
        return fail(reader->error, -EBADMSG,
                    "%s %s at byte %" PRIu64 ", before any span of a Kineto trace; give a file "
                    "that PyTorch's profiler has finished",
                    path, info->stop_reason, info->stop_offset);
    if (reader->has_events && reader->is_kineto)
        return 0;
    if (reader->has_events)
        reason = "none of its events is Kineto's";
    else if (*reader->buffer == '\b')
        reason = "it needs gunzip first";
    return fail(reader->error, -EBADMSG,
                "%s is not a rankscope trace, nor a Kineto trace: %s; give a file written by run, "
                "trace, decode or PyTorch's profiler",
                path, reason);
}

int kineto_read(const struct import *import, struct sorter *sorter, struct file_info *info,
                error_text *error)
{
    struct reader *reader = calloc(1, sizeof(*reader) + BUFFER_BYTES);

    *info = (struct file_info){.first_ns = MAX_TIME_NS};
    if (!reader)
        return fail_memory(error);
    reader->import = import;
    reader->sorter = sorter;
    reader->info = info;
    reader->error = error;
    reader->scan = (struct scan){reader->buffer, reader->buffer};
    reader->file = gzopen(import->path, "rbe");
    int result =
        reader->file ? read_members(reader) : fail_errno(error, "cannot open %s", import->path);
    if (!result)
        result = check_is_kineto(reader);
    info->first_ns = MIN(info->first_ns, info->last_ns);
    gzclose(reader->file); /* accepts NULL */
    free(reader);
    return result;
}
