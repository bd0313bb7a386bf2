/* Reads the file through a window, finds its events, and finds its way on after a damaged one. */
#include "plugin/import/kineto/private.h"
#include "proto/util/bound.h"
#include "proto/util/text.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

/* The window always holds so much, so an event or a member up to this size is never split. */
#define MAX_VALUE_BYTES BOUND(8 * MIB, KIB / 2)
#define WINDOW_BYTES (2 * MAX_VALUE_BYTES)
#define MAX_OTHER_BYTES BOUND(64 * MIB, 2 * KIB)
/* With so many events, and no sign of Kineto, it is another program's trace. */
#define MAX_STRANGE_EVENTS BOUND(1000000, 32)

struct reader {
    const struct kineto_options *options;
    struct sorter *sorter;
    struct facts *facts;
    error_text *error;

    gzFile file;
    struct scan scan;
    uint64_t window_offset, event_bytes, events;
    bool is_at_end, has_events, is_kineto;
    enum role thread_role; /* of the event that named the training thread */
    struct event_room room;
    char window[];
};

bool kineto_recognizes(const char *path)
{
    char head[256];
    struct scan scan = {head, head};
    struct stat status;
    int fd =
        stat(path, &status) || !S_ISREG(status.st_mode) ? -1 : open(path, O_RDONLY | O_CLOEXEC);
    ssize_t got = fd < 0 ? 0 : read(fd, head, sizeof(head));

    if (fd >= 0)
        close(fd);
    if (got < 3 || !memcmp(head, "\x1f\x8b", 2) || !memcmp(head, BYTE_ORDER_MARK, 3))
        return got >= 3 || (got > 0 && *head == '{');
    scan.end += got;
    /* Our own traces begin with a backspace. */
    return *head != '\b' && (scan_peek(&scan) == '{' || scan_peek(&scan) == '[');
}

static uint64_t offset_of(const struct reader *reader)
{
    return reader->window_offset + (uint64_t)(reader->scan.at - reader->window);
}

static int fill(struct reader *reader)
{
    size_t left = (size_t)(reader->scan.end - reader->scan.at);
    int code;

    if (reader->is_at_end || left >= MAX_VALUE_BYTES)
        return 0;
    reader->window_offset = offset_of(reader);
    memmove(reader->window, reader->scan.at, left);
    /* In pieces, as zlib gives nothing of a read that meets damage. */
    while (!reader->is_at_end && left < WINDOW_BYTES) {
        int got = gzread(reader->file, reader->window + left, MIN(WINDOW_BYTES - left, 64 * KIB));

        reader->is_at_end = got <= 0;
        left += (size_t)MAX(got, 0);
    }
    reader->scan = (struct scan){reader->window, reader->window + left};
    gzerror(reader->file, &code);
    if (code == Z_ERRNO)
        return fail_errno(reader->error, "cannot read %s", reader->options->path);
    reader->options->progress(reader->options->context, (uint64_t)gzoffset(reader->file));
    return code == Z_MEM_ERROR ? fail_memory(reader->error) : 0;
}

static int stop(struct reader *reader, const char *reason)
{
    bool is_spent = reader->scan.at == reader->scan.end;
    bool is_deep = !is_spent && (*reader->scan.at == '[' || *reader->scan.at == '{');

    reader->facts->stop = reason              ? reason
                          : is_deep           ? "is damaged or nested over 64 deep"
                          : !is_spent         ? "is damaged"
                          : reader->is_at_end ? "is cut short"
                                              : "has a value of over 8 MiB";
    reader->facts->stop_offset = offset_of(reader);
    return 0;
}

static void note_thread(struct reader *reader, const struct event *event)
{
    struct facts *facts = reader->facts;

    if (!event->record.tid || reader->thread_role == ROLE_STEP)
        return;
    if (event->role == ROLE_STEP || (event->role == ROLE_OPTIMIZER && !reader->thread_role)) {
        reader->thread_role = event->role;
        facts->pid = event->record.pid;
        facts->tid = event->record.tid;
    } else if (!facts->pid && !reader->thread_role) {
        facts->pid = facts->tid = event->record.pid;
    }
}

static bool holds(struct scan value, const char *text)
{
    return value.at && memmem(value.at, (size_t)(value.end - value.at), text, strlen(text));
}

/* Our own export passes on the notes of what it was made from. */
static bool tells_of_damage(const struct event_text *text)
{
    return scan_is(text->category, "Note") &&
           (holds(text->name, "cut short") || holds(text->name, "damaged chunk"));
}

static int take_event(struct reader *reader, const struct event_text *text)
{
    struct facts *facts = reader->facts;
    struct event event;
    enum mapping mapping = event_map(text, &reader->room, &event);

    facts->damaged += mapping == BROKEN;
    facts->had_damage |= mapping == NOT_A_SPAN && tells_of_damage(text);
    if (mapping == BROKEN || mapping == NOT_A_SPAN)
        return 0;
    reader->is_kineto |= mapping == MAPPED;
    facts->first_ns = MIN(facts->first_ns, event.record.start_ns);
    facts->last_ns = MAX(facts->last_ns, event.record.end_ns);
    if (event.role == ROLE_WINDOW) {
        facts->window_end_ns = MAX(facts->window_end_ns, event.record.end_ns);
        return 0;
    }
    facts->spans++;
    facts->has_steps |= event.role == ROLE_STEP;
    facts->has_backward |= event.role == ROLE_BACKWARD;
    if (mapping == MAPPED)
        note_thread(reader, &event);
    return sorter_add(reader->sorter, &event, reader->error);
}

static bool comes_next(struct scan scan, const char *bytes)
{
    while (*bytes && scan_take(&scan, *bytes))
        bytes++;
    return !*bytes;
}

/* The end of the event that the scan is in, going by what follows it. NULL if none shows. */
static const char *find_event_end(struct scan scan)
{
    while ((scan.at = memchr(scan.at, '}', (size_t)(scan.end - scan.at)))) {
        scan.at++;
        if (comes_next(scan, ",{\"") || comes_next(scan, "],\"") || comes_next(scan, "]}"))
            return scan.at;
    }
    return NULL;
}

/* Kineto does not escape a name, but it always writes the pid next. */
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
    const char *end;

    if (event_scan(&reader->scan, &text, NULL))
        return take_event(reader, &text);
    /* Onwards from the fault, so that no text is scanned more than a few times. */
    end = find_event_end(reader->scan);
    if (!end)
        return stop(reader, NULL);
    reader->scan.at = event.end = end;
    if (scan_with_raw_name(&event, &text) && event.at == end)
        return take_event(reader, &text);
    reader->facts->damaged++;
    return 0;
}

static int read_events(struct reader *reader)
{
    uint64_t first = offset_of(reader);
    int result = 0;

    reader->has_events = true;
    while (!result && !reader->facts->stop && !(result = fill(reader))) {
        scan_take(&reader->scan, ',');
        if (scan_take(&reader->scan, ']'))
            break;
        result = read_event(reader);
        if (++reader->events >= MAX_STRANGE_EVENTS &&
            (!reader->is_kineto || reader->facts->damaged > reader->events / 2))
            stop(reader, "has events that are mostly not Kineto's");
    }
    reader->event_bytes += offset_of(reader) - first;
    return result;
}

static int take_member(struct reader *reader, struct scan key, struct scan value)
{
    struct facts *facts = reader->facts;
    uint64_t number;

    if (scan_is(key, "schemaVersion")) {
        reader->is_kineto = true;
    } else if (scan_is(key, "host_name")) {
        scan_text(value, facts->host, sizeof(facts->host));
    } else if (scan_is(key, "baseTimeNanoseconds")) {
        number = scan_unsigned(value, UINT64_MAX);
        facts->has_base = number <= MAX_TIME_NS;
        facts->base_ns = facts->has_base ? (int64_t)number : 0;
    } else if (scan_is(key, "distributedInfo")) {
        number = scan_unsigned(scan_member(value, "rank"), UINT64_MAX);
        facts->has_rank = number < INT32_MAX;
        facts->rank = facts->has_rank ? (uint32_t)number : 0;
        number = scan_unsigned(scan_member(value, "world_size"), 0);
        facts->world_size = number < INT32_MAX ? (uint32_t)number : 0;
    } else if (scan_is(key, "rankscopeTrainers") && !facts->exported.size &&
               value.at != value.end &&
               !buffer_append(&facts->exported, value.at, (size_t)(value.end - value.at))) {
        return fail_memory(reader->error);
    }
    return 0;
}

/* An event that was taken for the last one, but was not, would leave text here. */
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
    int result = fill(reader), more;

    if (scan->end - scan->at >= 3 && !memcmp(scan->at, BYTE_ORDER_MARK, 3))
        scan->at += 3;
    if (result || !scan_take(scan, '{'))
        return result;
    while (!result && !reader->facts->stop && !(result = fill(reader))) {
        more = scan_key(scan, &key);
        if (!more)
            return read_end(reader);
        if (offset_of(reader) - reader->event_bytes > MAX_OTHER_BYTES)
            result = stop(reader, "has over 64 MiB besides events");
        else if (more > 0 && scan_is(key, "traceEvents") && scan_take(scan, '['))
            result = read_events(reader);
        else if (more > 0 && scan_value(scan, &value))
            result = take_member(reader, key, value);
        else
            result = stop(reader, NULL);
    }
    return result;
}

static int check_is_kineto(const struct reader *reader)
{
    const struct facts *facts = reader->facts;
    const char *path = reader->options->path;

    if (facts->stop && (!facts->spans || !reader->is_kineto))
        return fail(reader->error, -EBADMSG,
                    "%s %s at byte %" PRIu64 ", before any span of a Kineto trace; give a file "
                    "that PyTorch's profiler has finished",
                    path, facts->stop, facts->stop_offset);
    if (reader->has_events && reader->is_kineto)
        return 0;
    return fail(reader->error, -EBADMSG,
                "%s is not a rankscope trace, nor a Kineto trace: %s; give a file written by run, "
                "trace, decode or PyTorch's profiler",
                path,
                reader->has_events        ? "none of its events is Kineto's"
                : *reader->window == '\b' ? "it needs gunzip first"
                                          : "it has no member traceEvents");
}

int kineto_read(const struct kineto_options *options, struct sorter *sorter, struct facts *facts,
                error_text *error)
{
    struct reader *reader = calloc(1, sizeof(*reader) + WINDOW_BYTES);
    int result;

    *facts = (struct facts){.first_ns = MAX_TIME_NS};
    if (!reader)
        return fail_memory(error);
    reader->options = options;
    reader->sorter = sorter;
    reader->facts = facts;
    reader->error = error;
    reader->scan = (struct scan){reader->window, reader->window};
    reader->file = gzopen(options->path, "rbe");
    if (reader->file) {
        result = read_members(reader);
        result = result ? result : check_is_kineto(reader);
        gzclose(reader->file);
    } else {
        result = fail_errno(error, "cannot open %s", options->path);
    }
    free(reader);
    return result;
}
