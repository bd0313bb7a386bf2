/* Chrome's trace event JSON, in Kineto's dialect, which HolisticTraceAnalysis (HTA) requires. */
#include "plugin/sinks/fields.h"
#include "plugin/sinks/timeline.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define LANES_PER_SECTION 10000000

struct chrome {
    FILE *out;
    int64_t base_ns;
    bool has_events;
};

/* Perfetto orders threads by id, and ignores their sort index. */
static uint32_t tid_of(const struct lane *lane)
{
    uint32_t section = lane->is_main ? 1 : lane->section + 2;

    return lane->number ? section * LANES_PER_SECTION + lane->number : 0;
}

static void begin_event(struct chrome *chrome, const char *phase, const char *name,
                        const struct lane *lane)
{
    json_raw(chrome->out, chrome->has_events ? ",\n{\"ph\":" : "\n{\"ph\":");
    chrome->has_events = true;
    json_string(chrome->out, phase);
    json_text_member(chrome->out, "name", name);
    json_number_member(chrome->out, "pid", lane->group + 1); /* viewers take 0 for the idle task */
    json_number_member(chrome->out, "tid", tid_of(lane));
}

static void begin_timed_event(struct chrome *chrome, const char *phase, const char *name,
                              const struct lane *lane, const char *category, int64_t at_ns)
{
    begin_event(chrome, phase, name, lane);
    json_text_member(chrome->out, "cat", category);
    json_key(chrome->out, "ts");
    json_microseconds(chrome->out, MAX(at_ns - chrome->base_ns, 0));
}

static void draw_lane(void *context, const struct lane *lane, const char *name)
{
    struct chrome *chrome = context;

    begin_event(chrome, "M", lane->number ? "thread_name" : "process_name", lane);
    json_raw(chrome->out, ",\"args\":{\"name\":");
    json_string(chrome->out, name);
    json_raw(chrome->out, "}}");
    begin_event(chrome, "M", lane->number ? "thread_sort_index" : "process_sort_index", lane);
    fprintf(chrome->out, ",\"args\":{\"sort_index\":%u}}", lane->sort_index);
}

static void draw_group(void *context, uint32_t group, const char *name)
{
    draw_lane(context, &(struct lane){.group = group, .sort_index = group}, name);
}

/* How Kineto would show a record. */
struct event_style {
    const char *category;
    const char *prefix; /* HTA tells copies and collectives from computation by their names */
    bool keeps_device_busy;
};

static struct event_style event_style_of(const activity_t *activity)
{
    switch (activity->kind) {
    case RANKSCOPE_API:
        return (struct event_style){"cuda_runtime", "", false};
    case RANKSCOPE_MARKER:
        if (activity->source_kind == RANKSCOPE_DEVICE)
            return (struct event_style){"gpu_user_annotation", "", false};
        return (struct event_style){"user_annotation", "", false};
    case RANKSCOPE_KERNEL:
        return (struct event_style){"kernel", "", true};
    case RANKSCOPE_COMMUNICATION:
        if (activity_is_on_stream(activity))
            return (struct event_style){"kernel", "ncclKernel_", true};
        return (struct event_style){"user_annotation", "", false};
    case RANKSCOPE_DEVICE_TASK:
        if (strcasestr(activity->type, "memcpy") || strstr(activity->type, "SDMA"))
            return (struct event_style){"gpu_memcpy", "Memcpy ", true};
        if (strcasestr(activity->type, "memset"))
            return (struct event_style){"gpu_memset", "Memset ", true};
        break; /* HTA would count a wait for an event as computation */
    default:
        break;
    }
    return (struct event_style){kind_name(activity->kind), "", false};
}

static void put_kineto_args(FILE *out, const activity_t *activity, const struct event_style *style)
{
    if (style->keeps_device_busy) {
        json_number_member(out, "device", activity->device_id);
        json_number_member(out, "stream", activity->stream_id);
    }
    /*
     * HTA counts a device kernel once for each host event with the same correlation id, so the only
     * host events that get the id are API calls. HTA also needs the id to be a number.
     */
    if (style->keeps_device_busy || (activity->kind == RANKSCOPE_API && activity->correlation_id))
        json_number_member(out, "correlation", activity->correlation_id % MAX_EXACT_DOUBLE);
    if (activity->kind == RANKSCOPE_COMMUNICATION) {
        json_text_member(out, "Collective name", activity->name);
        json_text_member(out, "dtype", activity->data_type);
        json_text_member(out, "Process Group Name", activity->comm_name);
        if (activity->count <= MAX_EXACT_DOUBLE)
            json_number_member(out, "In msg nelems", activity->count);
    }
}

static void draw_record(struct chrome *chrome, const struct slice *slice)
{
    const activity_t *activity = slice->activity;
    const struct event_style style = event_style_of(activity);
    const char *title = slice->title;
    FILE *out = chrome->out;
    error_text storage;

    if (activity_is_step(activity)) {
        error_format(&storage, "ProfilerStep#%" PRIu64, activity->id);
        title = storage.text;
    } else if (*style.prefix && strlen(title) < sizeof(storage.text) - strlen(style.prefix)) {
        error_format(&storage, "%s%s", style.prefix, title);
        title = storage.text;
    }
    begin_timed_event(chrome, "X", title, &slice->lane, style.category, slice->start_ns);
    json_key(out, "dur");
    json_microseconds(out, slice->end_ns - slice->start_ns);
    json_raw(out, ",\"args\":{\"kind\":");
    json_string(out, slice->category);
    json_number_member(out, "rank", slice->rank);
    fields_write_json(out, activity, true);
    put_kineto_args(out, activity, &style);
    if (slice->is_collapsed)
        json_number_member(out, "durationNs", (uint64_t)(activity->end_ns - activity->start_ns));
    json_raw(out, "}}");
}

static void draw_arrow(struct chrome *chrome, const struct slice *to)
{
    const char *name = to->activity ? "ac2g" : to->category;
    const struct arrow_start *from = &to->arrow_in;

    begin_timed_event(chrome, "s", name, &from->lane, name, from->at_ns);
    json_number_member(chrome->out, "id", from->arrow);
    json_raw(chrome->out, "}");
    begin_timed_event(chrome, "f", name, &to->lane, name, to->start_ns);
    json_number_member(chrome->out, "id", from->arrow);
    json_raw(chrome->out, ",\"bp\":\"e\"}");
}

static void draw_slice(void *context, const struct slice *slice)
{
    struct chrome *chrome = context;

    if (slice->activity) {
        draw_record(chrome, slice);
    } else {
        begin_timed_event(chrome, "i", slice->title, &slice->lane, slice->category,
                          slice->start_ns);
        json_raw(chrome->out, ",\"s\":\"t\"}");
    }
    if (slice->arrow_in.arrow)
        draw_arrow(chrome, slice);
}

static int close_chrome(void *context)
{
    struct chrome *chrome = context;

    json_raw(chrome->out, "\n]}\n");
    free(chrome);
    return 0;
}

/* Lets the Kineto importer read the file back. */
static void put_trainers(FILE *out, const struct sink_setup *setup)
{
    json_raw(out, "\"rankscopeTrainers\":[");
    for (size_t i = 0; i < setup->trainer_count; i++) {
        const struct rankscope_trainer *trainer = &setup->trainers[i];

        json_raw(out, i ? ",{\"host\":" : "{\"host\":");
        json_string(out, trainer->host);
        json_text_member(out, "job", trainer->job);
        fprintf(
            out,
            ",\"attempt\":%u,\"rank\":%u,\"uid\":%u,\"pid\":%u,\"localRank\":%u,\"worldSize\":%u,"
            "\"container\":%" PRIu64 ",\"schedulerSinceNs\":\"%" PRId64
            "\",\"memorySinceNs\":\"%" PRId64 "\"}",
            trainer->attempt, trainer->rank, trainer->uid, trainer->pid, trainer->local_rank,
            trainer->world_size, trainer->container, trainer->scheduler_since_ns,
            trainer->memory_since_ns);
    }
    json_raw(out, "],");
}

static int open_chrome(const struct sink_setup *setup, void **sink)
{
    static const struct timeline_ops ops = {draw_group, draw_lane, draw_slice, close_chrome};
    struct chrome *chrome = calloc(1, sizeof(*chrome));

    if (!chrome)
        return -ENOMEM;
    /* Times are relative to base_ns, since a double holds a Unix time only to 0.25 microseconds. */
    chrome->base_ns = setup->start_ns / SECOND_NS * SECOND_NS;
    chrome->out = setup->out;
    json_raw(chrome->out, "{\"schemaVersion\":1,");
    /* HTA finds the rank by a text search, which needs the space after the colon. */
    if (setup->trainer_count == 1)
        fprintf(chrome->out, "\"distributedInfo\": {\"rank\": %u, \"world_size\": %u},",
                setup->trainers->rank, setup->trainers->world_size);
    put_trainers(chrome->out, setup);
    fprintf(chrome->out,
            "\"displayTimeUnit\":\"ms\",\"baseTimeNanoseconds\":%" PRId64 ",\"traceEvents\":[",
            chrome->base_ns);
    return timeline_open(setup, &ops, chrome, sink);
}

const struct sink_format chrome_format = {
    .name = "chrome",
    .extension = "json",
    .hint = "also for HolisticTraceAnalysis",
    .needs_order = true,
    .open = open_chrome,
    .write = timeline_write,
    .note = timeline_note,
    .close = timeline_close,
};
