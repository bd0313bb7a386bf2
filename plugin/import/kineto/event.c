/* Converts one of Kineto's events to a record. */
#include "plugin/import/kineto/private.h"
#include "proto/util/text.h"

#include <ctype.h>

#define MAX_ENUM_VALUE 32

struct member {
    const char *name;
    size_t length, offset;
};

#define MEMBER(name, member)                                                                       \
    {                                                                                              \
        name, sizeof(name) - 1, offsetof(struct event_text, member)                                \
    }

static const struct member event_members[] = {
    MEMBER("ph", phase), MEMBER("cat", category), MEMBER("name", name),    MEMBER("pid", pid),
    MEMBER("tid", tid),  MEMBER("ts", time),      MEMBER("dur", duration), {0},
};

static const struct member arg_members[] = {
    MEMBER("kind", kind),
    MEMBER("correlation", correlation),
    MEMBER("device", device),
    MEMBER("stream", stream),
    MEMBER("finished", finished),
    MEMBER("Collective name", collective),
    MEMBER("dtype", data_type),
    MEMBER("In msg nelems", count),
    MEMBER("Process Group Name", group),
    MEMBER("Process Group Ranks", group_ranks),
    MEMBER("Process Group Description", group_description),
    MEMBER("Src Rank", source_rank),
    MEMBER("Dst Rank", target_rank),
    MEMBER("Seq", seq),
    MEMBER("Input type", input_types),
    MEMBER("Input Dims", input_sizes),
    {0},
};

static bool read_member(struct scan *scan, struct scan key, const struct member *member,
                        struct event_text *text)
{
    struct scan unused;

    for (; member->name; member++)
        if (member->length == (size_t)(key.end - key.at) &&
            !memcmp(member->name, key.at, member->length))
            return scan_value(scan, (struct scan *)((char *)text + member->offset));
    return scan_value(scan, &unused);
}

static bool read_args(struct scan *scan, struct event_text *text)
{
    struct scan key;
    int more;

    text->args.at = scan->at++;
    while ((more = scan_key(scan, &key)) > 0)
        if (!read_member(scan, key, arg_members, text))
            return false;
    text->args.end = scan->at;
    return !more;
}

bool event_scan(struct scan *scan, struct event_text *text, const char *name_end)
{
    struct scan key;
    int more;

    *text = (struct event_text){0};
    if (!scan_take(scan, '{'))
        return false;
    while ((more = scan_key(scan, &key)) > 0) {
        if (text->phase.at && scan_is(key, "ph"))
            return false; /* two events have run together */
        if (name_end && scan->at < name_end && scan_is(key, "name") && scan_take(scan, '"')) {
            text->name = (struct scan){MIN(scan->at, name_end), name_end};
            scan->at = name_end + 1;
        } else if (scan_is(key, "args") && scan_peek(scan) == '{') {
            if (!read_args(scan, text))
                return false;
        } else if (!read_member(scan, key, event_members, text)) {
            return false;
        }
    }
    return !more;
}

static bool starts_with(const char *text, const char *prefix)
{
    return !strncmp(text, prefix, strlen(prefix));
}

/* Parses a pid or tid. Older Kineto writes "25738" or "stream 7", or a negative thread id. */
static uint32_t id_of(struct scan value)
{
    __int128 number = 0;

    while (value.at < value.end && !isdigit((unsigned char)*value.at) && *value.at != '-')
        value.at++;
    return scan_number(value, 0, &number) ? (uint32_t)number : 0;
}

/* Converts Kineto's name of a data type to the name that rankscope's PyTorch hook uses. */
static const char *data_type_of(struct scan value, char *storage)
{
    static const char *const names[][2] = {
        {"FLOAT", "FP32"},          {"DOUBLE", "FP64"},      {"HALF", "FP16"},
        {"BFLOAT16", "BFP16"},      {"LONG", "INT64"},       {"LONG INT", "INT64"},
        {"INT", "INT32"},           {"SHORT", "INT16"},      {"CHAR", "INT8"},
        {"BYTE", "UINT8"},          {"SIGNED CHAR", "INT8"}, {"SHORT INT", "INT16"},
        {"UNSIGNED CHAR", "UINT8"},
    };
    char *name = scan_text(value, storage, 64);

    for (char *at = name; *at; at++)
        *at = (char)toupper((unsigned char)*at);
    name += starts_with(name, "C10::") ? strlen("C10::") : 0;
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (!strcmp(name, names[i][0]))
            return names[i][1];
    return name;
}

static struct scan first_of(struct scan list)
{
    struct scan first;

    return scan_take(&list, '[') && scan_value(&list, &first) ? first : (struct scan){0};
}

static uint64_t product_of(struct scan sizes)
{
    uint64_t product = scan_take(&sizes, '[');
    struct scan size;

    while (product && scan_peek(&sizes) != ']' && scan_value(&sizes, &size)) {
        if (__builtin_mul_overflow(product, scan_unsigned(size, 0), &product))
            return 0;
        scan_take(&sizes, ',');
    }
    return product;
}

static void make_collective(const struct event_text *text, struct event_storage *storage,
                            activity_t *record)
{
    record->kind = RANKSCOPE_COMMUNICATION;
    record->count = scan_unsigned(text->count, product_of(first_of(text->input_sizes)));
    struct scan type = text->data_type.at ? text->data_type : first_of(text->input_types);
    record->data_type = data_type_of(type, storage->texts[2]);
    record->comm_name = scan_text(text->group, storage->texts[3], MAX_NAME_BYTES);
    /* Use Kineto's Seq. A count would differ by rank, as each starts recording at another point. */
    record->seq = scan_unsigned(text->seq, 0);
    uint64_t peer = scan_unsigned(text->target_rank, scan_unsigned(text->source_rank, UINT64_MAX));
    activity_set_peer_code(record, peer <= UINT32_MAX ? peer + 1 : 0);
    if (text->collective.at != text->collective.end)
        record->name = scan_text(text->collective, storage->texts[4], MAX_NAME_BYTES);
}

static void classify_annotation(const struct event_text *text, struct event_storage *storage,
                                struct event *event)
{
    activity_t *record = &event->record;
    const char *name = record->name;

    if (starts_with(name, "ProfilerStep#") &&
        text_to_number(name + strlen("ProfilerStep#"), UINT64_MAX, &record->id)) {
        event->role = ROLE_STEP;
        record->unfinished = scan_is(text->finished, "false");
    } else if (starts_with(name, "Optimizer.step#")) {
        event->role = ROLE_OPTIMIZER;
    } else if (starts_with(name, "autograd::engine::evaluate_function")) {
        event->role = ROLE_BACKWARD;
    } else if (starts_with(name, "enumerate(DataLoader)#")) {
        event->role = ROLE_LOADER;
        record->domain = DOMAIN_LOADER;
    } else if (starts_with(name, "gloo:")) {
        record->name += strlen("gloo:");
        make_collective(text, storage, record);
    }
}

static const struct category {
    const char *name;
    uint32_t kind;
    bool on_device;
    const char *label; /* the domain, the layer or the type */
} categories[] = {
    {"cpu_op", RANKSCOPE_MARKER, false, "operator"},
    {"cuda_runtime", RANKSCOPE_API, false, "runtime"},
    {"kernel", RANKSCOPE_KERNEL, true, "KERNEL"},
    {"python_function", RANKSCOPE_MARKER, false, "python"},
    {"user_annotation", RANKSCOPE_MARKER, false, "annotation"},
    {"cuda_driver", RANKSCOPE_API, false, "driver"},
    {"gpu_memcpy", RANKSCOPE_DEVICE_TASK, true, "MEMCPY"},
    {"gpu_memset", RANKSCOPE_DEVICE_TASK, true, "MEMSET"},
    {"gpu_user_annotation", RANKSCOPE_MARKER, true, "annotation"},
    {"cuda_sync", RANKSCOPE_MARKER, true, "sync"},
    {"xpu_runtime", RANKSCOPE_API, false, "runtime"},
    {"xpu_driver", RANKSCOPE_API, false, "driver"},
    {"mtia_runtime", RANKSCOPE_API, false, "runtime"},
    {"privateuse1_runtime", RANKSCOPE_API, false, "runtime"},
    {"privateuse1_driver", RANKSCOPE_API, false, "driver"},
    /* Before PyTorch 1.13. */
    {"Operator", RANKSCOPE_MARKER, false, "operator"},
    {"Runtime", RANKSCOPE_API, false, "runtime"},
    {"Kernel", RANKSCOPE_KERNEL, true, "KERNEL"},
    {"Memcpy", RANKSCOPE_DEVICE_TASK, true, "MEMCPY"},
    {"Memset", RANKSCOPE_DEVICE_TASK, true, "MEMSET"},
};

/* NCCL, HCCL or RCCL. */
static bool is_collective_kernel(const char *name)
{
    return *name && strchr("nhr", *name) && starts_with(name + 1, "ccl");
}

static enum event_status convert_kineto_event(const struct event_text *text,
                                              struct event_storage *storage, struct event *event)
{
    struct category other = {NULL, RANKSCOPE_MARKER, text->stream.at != NULL, NULL};
    const struct category *category = &other;
    activity_t *record = &event->record;

    for (size_t i = 0; category == &other && i < COUNT_OF(categories); i++)
        if (scan_is(text->category, categories[i].name))
            category = &categories[i];
    if (category == &other)
        other.label = scan_is(text->category, DOMAIN_STEP)
                          ? "user.step"
                          : scan_text(text->category, storage->texts[1], MAX_NAME_BYTES);
    record->kind = category->kind;
    record->name = scan_text(text->name, storage->texts[0], MAX_NAME_BYTES);
    record->domain = record->layer = record->type = category->label;
    record->correlation_id = scan_unsigned(text->correlation, 0);
    if (scan_is(text->category, "Trace")) {
        event->role = ROLE_WINDOW;
        return EVENT_KNOWN;
    }
    if (category->on_device) {
        record->source_kind = RANKSCOPE_DEVICE;
        record->device_id = (uint32_t)scan_unsigned(text->device, id_of(text->pid));
        record->stream_id =
            (uint32_t)scan_unsigned(text->stream, text->stream.at ? 0 : id_of(text->tid));
        if (record->kind == RANKSCOPE_KERNEL && is_collective_kernel(record->name))
            make_collective(text, storage, record);
    } else {
        record->pid = id_of(text->pid);
        /* A record without a tid would be taken for a device's. */
        record->tid = id_of(text->tid) ?: MAX(record->pid, 1);
        if (record->kind == RANKSCOPE_MARKER && category != &other)
            classify_annotation(text, storage, event);
    }
    return category == &other ? EVENT_UNKNOWN : EVENT_KNOWN;
}

static void read_holders(struct scan list, struct event_storage *storage, activity_t *record)
{
    struct scan holder;

    record->holders = storage->holders;
    record->holder_count = 0;
    for (size_t i = 0; i < MAX_HOLDERS && scan_array_object(&list, i, &holder); i++)
        storage->holders[record->holder_count++] = (struct rankscope_holder){
            .comm = scan_text(scan_member(holder, "comm"), storage->comms[i],
                              sizeof(storage->comms[i])),
            .held_ns = scan_unsigned(scan_member(holder, "heldNs"), 0),
            .pid = (uint32_t)scan_unsigned(scan_member(holder, "pid"), 0),
        };
}

static uint64_t number_of(const struct field *field, struct scan value)
{
    for (uint32_t i = 0; field->type == FIELD_ENUM && i < MAX_ENUM_VALUE; i++)
        if (scan_is(value, field->name_of(i)))
            return i;
    if (field->type == FIELD_TIME)
        return (uint64_t)scan_time_ns(value);
    return field->type == FIELD_BOOL ? scan_is(value, "true") : scan_unsigned(value, 0);
}

/* Our own export has all of a record's fields in the args. */
static enum event_status convert_own_export(const struct event_text *text,
                                            struct event_storage *storage, struct event *event)
{
    activity_t *record = &event->record;
    const struct kind *kind = &activity_kinds[record->kind];
    struct scan args = text->args, key, value;

    event->process = MAX(id_of(text->pid), 1) - 1; /* pid 1 holds the notes; trainers follow */
    record->ranks = storage->ranks;
    scan_take(&args, '{');
    while (scan_key(&args, &key) > 0 && scan_value(&args, &value)) {
        size_t i = 0;

        while (i < kind->field_count && !scan_is(key, kind->fields[i].label))
            i++;
        if (scan_is(key, "unfinished"))
            record->unfinished = scan_is(value, "true");
        else if (scan_is(key, "durationNs"))
            record->end_ns = record->start_ns + scan_time_ns(value);
        else if (i == kind->field_count)
            continue;
        else if (kind->fields[i].type == FIELD_TEXT)
            field_set_text(record, &kind->fields[i],
                           scan_text(value, storage->texts[i], MAX_NAME_BYTES));
        else if (kind->fields[i].type == FIELD_HOLDERS)
            read_holders(value, storage, record);
        else if (kind->fields[i].type == FIELD_RANKS)
            record->rank_count = scan_ranks(value, storage->ranks);
        else
            field_set_number(record, &kind->fields[i], number_of(&kind->fields[i], value));
    }
    return event->process && record->end_ns <= MAX_TIME_NS ? EVENT_KNOWN : EVENT_DAMAGED;
}

enum event_status event_convert(const struct event_text *text, struct event_storage *storage,
                                struct event *event)
{
    __int128 start_ns, length_ns;
    char kind[32];

    if (!scan_is(text->phase, "X"))
        return text->phase.at ? EVENT_NOT_A_SPAN : EVENT_DAMAGED;
    if (!scan_number(text->time, 3, &start_ns) || !scan_number(text->duration, 3, &length_ns))
        return EVENT_DAMAGED;
    __int128 end_ns = start_ns + MAX(length_ns, 0);
    if (start_ns < 0 || end_ns > MAX_TIME_NS)
        return EVENT_DAMAGED;
    *event = (struct event){.record = {.start_ns = (int64_t)start_ns, .end_ns = (int64_t)end_ns}};
    if (text->kind.at && scan_member(text->args, "rank").at)
        event->record.kind = kind_by_name(scan_text(text->kind, kind, sizeof(kind)));
    return (event->record.kind ? convert_own_export : convert_kineto_event)(text, storage, event);
}
