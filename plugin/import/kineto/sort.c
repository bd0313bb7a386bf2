/* An external merge sort: sorted runs go to a temporary file, and a heap merges them. */
#include "plugin/import/kineto/private.h"
#include "proto/util/bound.h"
#include "proto/util/heap.h"
#include "proto/util/temp_streams.h"

#define RUN_BYTES BOUND(8 * MIB, KIB / 2)

/* The start of a stored event. Its fields follow: eight bytes for a number, text with its NUL. */
struct header {
    int64_t start_ns, end_ns;
    uint32_t process, size;
    uint16_t kind, role;
    uint32_t unfinished;
};

struct sorted_run {
    struct temp_stream stream;
    FILE *in;
    struct header header;
    struct buffer fields;
};

struct key {
    struct header header;
    size_t offset;
};

struct sorter {
    struct temp_streams temp_streams;
    struct buffer bytes, keys; /* of the run that is being gathered */
    struct buffer runs;        /* of struct sorted_run, in the order of their writing */
    struct heap heap;
    struct rankscope_holder holders[MAX_HOLDERS];
    bool top_was_returned;
    uint32_t ranks[MAX_GROUP_RANKS];
};

static int header_order(const struct header *a, const struct header *b)
{
    return ORDER_BY(ORDER(a->process, b->process), ORDER(a->start_ns, b->start_ns),
                    ORDER(b->end_ns, a->end_ns));
}

static int key_order(const void *left, const void *right)
{
    const struct key *a = left, *b = right;
    int order = header_order(&a->header, &b->header);

    return order ? order : ORDER(a->offset, b->offset);
}

static bool run_is_before(const void *left, const void *right)
{
    const struct sorted_run *a = left, *b = right;
    int order = header_order(&a->header, &b->header);

    return order ? order < 0 : a < b;
}

int sorter_new(struct sorter **sorter, error_text *error)
{
    *sorter = calloc(1, sizeof(**sorter));
    if (!*sorter)
        return fail_memory(error);
    (*sorter)->heap.is_before = run_is_before;
    return temp_streams_open(&(*sorter)->temp_streams, error);
}

void sorter_free(struct sorter *sorter)
{
    if (!sorter)
        return;
    BUFFER_EACH(struct sorted_run, run, &sorter->runs) {
        if (run->in)
            fclose(run->in);
        buffer_free(&run->fields);
    }
    buffer_free(&sorter->runs);
    buffer_free(&sorter->bytes);
    buffer_free(&sorter->keys);
    buffer_free(&sorter->heap.items);
    temp_streams_close(&sorter->temp_streams);
    free(sorter);
}

static int write_run(struct sorter *sorter, error_text *error)
{
    struct sorted_run *run = buffer_grow(&sorter->runs, sizeof(*run));

    if (!run)
        return fail_memory(error);
    *run = (struct sorted_run){0};
    FILE *out = temp_stream_writer(&sorter->temp_streams, &run->stream);
    if (!out)
        return fail_memory(error);
    buffer_sort(&sorter->keys, sizeof(struct key), key_order);
    BUFFER_EACH(const struct key, key, &sorter->keys) {
        fwrite_unlocked(&key->header, sizeof(key->header), 1, out);
        fwrite_unlocked((char *)sorter->bytes.data + key->offset, key->header.size, 1, out);
    }
    fclose(out);
    sorter->bytes.size = sorter->keys.size = 0;
    return temp_streams_check(&sorter->temp_streams, error);
}

static bool pack_number(struct buffer *out, uint64_t number)
{
    return buffer_append(out, &number, sizeof(number));
}

static bool pack_text(struct buffer *out, const char *text)
{
    return buffer_append(out, text, strlen(text) + 1);
}

static bool pack_field(struct buffer *out, const activity_t *record, const struct field *field)
{
    if (field->type == FIELD_TEXT)
        return pack_text(out, field_text(record, field));
    if (field->type == FIELD_PEER)
        return pack_number(out, activity_peer_code(record));
    if (field->type == FIELD_RANKS)
        return pack_number(out, record->rank_count) &&
               buffer_append(out, record->ranks, record->rank_count * sizeof(uint32_t));
    if (field->type != FIELD_HOLDERS)
        return pack_number(out, field_number(record, field));
    if (!pack_number(out, record->holder_count))
        return false;
    for (size_t i = 0; i < record->holder_count; i++)
        if (!pack_number(out, record->holders[i].pid) ||
            !pack_number(out, record->holders[i].held_ns) ||
            !pack_text(out, record->holders[i].comm))
            return false;
    return true;
}

int sorter_add(struct sorter *sorter, const struct event *event, error_text *error)
{
    const activity_t *record = &event->record;
    const struct kind *kind = &activity_kinds[record->kind];
    struct key key = {{record->start_ns, record->end_ns, event->process, 0, (uint16_t)record->kind,
                       (uint16_t)event->role, record->unfinished},
                      sorter->bytes.size};

    for (size_t i = 0; i < kind->field_count; i++)
        if (!pack_field(&sorter->bytes, record, &kind->fields[i]))
            return fail_memory(error);
    key.header.size = (uint32_t)(sorter->bytes.size - key.offset);
    if (!buffer_append(&sorter->keys, &key, sizeof(key)))
        return fail_memory(error);
    return sorter->bytes.size + sorter->keys.size < RUN_BYTES ? 0 : write_run(sorter, error);
}

/* Returns 1, or 0 at the run's end. */
static int read_ahead(struct sorter *sorter, struct sorted_run *run, error_text *error)
{
    run->fields.size = 0;
    if (!fread_unlocked(&run->header, sizeof(run->header), 1, run->in))
        return temp_streams_check(&sorter->temp_streams, error);
    if (!buffer_grow(&run->fields, run->header.size))
        return fail_memory(error);
    if (!fread_unlocked(run->fields.data, run->header.size, 1, run->in))
        return temp_streams_check(&sorter->temp_streams, error);
    return 1;
}

int sorter_finish(struct sorter *sorter, error_text *error)
{
    int result = sorter->keys.size ? write_run(sorter, error) : 0;

    buffer_free(&sorter->bytes);
    buffer_free(&sorter->keys);
    BUFFER_EACH(struct sorted_run, run, &sorter->runs) {
        if (result < 0)
            break;
        run->in = temp_stream_reader(&sorter->temp_streams, &run->stream);
        result = run->in ? read_ahead(sorter, run, error) : fail_memory(error);
        if (result > 0 && !heap_push(&sorter->heap, run))
            result = fail_memory(error);
    }
    return MIN(result, 0);
}

static uint64_t unpack_number(const char **at)
{
    uint64_t number;

    memcpy(&number, *at, sizeof(number));
    *at += sizeof(number);
    return number;
}

static const char *unpack_text(const char **at)
{
    const char *text = *at;

    *at += strlen(text) + 1;
    return text;
}

static void unpack_field(struct sorter *sorter, const char **at, activity_t *record,
                         const struct field *field)
{
    if (field->type == FIELD_TEXT) {
        field_set_text(record, field, unpack_text(at));
    } else if (field->type == FIELD_PEER) {
        activity_set_peer_code(record, unpack_number(at));
    } else if (field->type == FIELD_RANKS) {
        record->rank_count = (uint32_t)unpack_number(at);
        record->ranks = memcpy(sorter->ranks, *at, record->rank_count * sizeof(uint32_t));
        *at += record->rank_count * sizeof(uint32_t);
    } else if (field->type != FIELD_HOLDERS) {
        field_set_number(record, field, unpack_number(at));
    } else {
        record->holders = sorter->holders;
        record->holder_count = (uint32_t)unpack_number(at);
        for (size_t i = 0; i < record->holder_count; i++) {
            sorter->holders[i].pid = (uint32_t)unpack_number(at);
            sorter->holders[i].held_ns = unpack_number(at);
            sorter->holders[i].comm = unpack_text(at);
        }
    }
}

int sorter_next(struct sorter *sorter, struct event *event, error_text *error)
{
    struct sorted_run *run = heap_top(&sorter->heap);

    if (run && sorter->top_was_returned) {
        int result = read_ahead(sorter, run, error);

        if (result < 0)
            return result;
        if (result)
            heap_sift_down(&sorter->heap);
        else
            heap_pop(&sorter->heap);
        run = heap_top(&sorter->heap);
    }
    if (!run)
        return 0;
    sorter->top_was_returned = true;
    *event = (struct event){run->header.process,
                            run->header.role,
                            {.kind = run->header.kind,
                             .unfinished = run->header.unfinished,
                             .start_ns = run->header.start_ns,
                             .end_ns = run->header.end_ns}};
    const struct kind *kind = &activity_kinds[run->header.kind];
    const char *at = run->fields.data;
    for (size_t i = 0; i < kind->field_count; i++)
        unpack_field(sorter, &at, &event->record, &kind->fields[i]);
    return 1;
}
