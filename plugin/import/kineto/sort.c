/* A merge sort through a temporary file. */
#include "plugin/import/kineto/private.h"
#include "proto/util/bound.h"

#include <stdlib.h>

#define RUN_BYTES BOUND(8 * MIB, KIB / 2)

/* The kind's fields follow it, as eight bytes for a number and up to a NUL for text. */
struct head {
    int64_t start_ns, end_ns;
    uint32_t process, size;
    uint16_t kind, role;
    uint32_t unfinished;
};

struct run {
    struct temp_stream chain;
    size_t number;
    FILE *in;
    struct head head;
    struct buffer fields;
};

struct key {
    struct head head;
    size_t offset;
};

static int head_order(const struct head *a, const struct head *b)
{
    if (a->process != b->process)
        return a->process < b->process ? -1 : 1;
    if (a->start_ns != b->start_ns)
        return a->start_ns < b->start_ns ? -1 : 1;
    return (a->end_ns < b->end_ns) - (a->end_ns > b->end_ns);
}

static int keys_in_order(const void *left, const void *right)
{
    const struct key *a = left, *b = right;
    int order = head_order(&a->head, &b->head);

    return order ? order : ORDER(a->offset, b->offset);
}

static bool run_is_before(const void *left, const void *right)
{
    const struct run *a = left, *b = right;
    int order = head_order(&a->head, &b->head);

    return order ? order < 0 : a->number < b->number;
}

int sorter_open(struct sorter *sorter, error_text *error)
{
    *sorter = (struct sorter){.heap.is_before = run_is_before};
    return temp_streams_open(&sorter->temp_streams, error);
}

void sorter_close(struct sorter *sorter)
{
    BUFFER_EACH(struct run *, run, &sorter->runs) {
        if ((*run)->in)
            fclose((*run)->in);
        buffer_free(&(*run)->fields);
        free(*run);
    }
    buffer_free(&sorter->runs);
    buffer_free(&sorter->bytes);
    buffer_free(&sorter->keys);
    buffer_free(&sorter->heap.items);
    temp_streams_close(&sorter->temp_streams);
}

static int write_run(struct sorter *sorter, error_text *error)
{
    struct run *run = calloc(1, sizeof(*run));
    FILE *out;

    if (!run || !buffer_append(&sorter->runs, &run, sizeof(void *))) {
        free(run);
        return fail_memory(error);
    }
    run->number = sorter->runs.size;
    out = temp_stream_writer(&sorter->temp_streams, &run->chain);
    if (!out)
        return fail_memory(error);
    qsort(sorter->keys.data, BUFFER_COUNT(&sorter->keys, struct key), sizeof(struct key),
          keys_in_order);
    BUFFER_EACH(const struct key, key, &sorter->keys) {
        fwrite_unlocked(&key->head, sizeof(key->head), 1, out);
        fwrite_unlocked((char *)sorter->bytes.data + key->offset, key->head.size, 1, out);
    }
    fclose(out);
    sorter->bytes.size = sorter->keys.size = 0;
    return temp_streams_check(&sorter->temp_streams, error);
}

static bool put_number(struct buffer *out, uint64_t number)
{
    return buffer_append(out, &number, sizeof(number));
}

static bool put_text(struct buffer *out, const char *text)
{
    return buffer_append(out, text, strlen(text) + 1);
}

static bool put_field(struct buffer *out, const activity_t *record, const struct field *field)
{
    if (field->type == FIELD_TEXT)
        return put_text(out, field_text(record, field));
    if (field->type != FIELD_HOLDERS)
        return put_number(out, field_number(record, field));
    if (!put_number(out, record->holder_count))
        return false;
    for (size_t i = 0; i < record->holder_count; i++)
        if (!put_number(out, record->holders[i].pid) ||
            !put_number(out, record->holders[i].held_ns) || !put_text(out, record->holders[i].comm))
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
        if (!put_field(&sorter->bytes, record, &kind->fields[i]))
            return fail_memory(error);
    key.head.size = (uint32_t)(sorter->bytes.size - key.offset);
    if (!buffer_append(&sorter->keys, &key, sizeof(key)))
        return fail_memory(error);
    return sorter->bytes.size + sorter->keys.size < RUN_BYTES ? 0 : write_run(sorter, error);
}

/* Returns 1, or 0 at the run's end. */
static int read_ahead(struct sorter *sorter, struct run *run, error_text *error)
{
    run->fields.size = 0;
    if (!fread_unlocked(&run->head, sizeof(run->head), 1, run->in))
        return temp_streams_check(&sorter->temp_streams, error);
    if (!buffer_grow(&run->fields, run->head.size))
        return fail_memory(error);
    if (!fread_unlocked(run->fields.data, run->head.size, 1, run->in))
        return temp_streams_check(&sorter->temp_streams, error);
    return 1;
}

int sorter_finish(struct sorter *sorter, error_text *error)
{
    int result = sorter->keys.size ? write_run(sorter, error) : 0;

    buffer_free(&sorter->bytes);
    buffer_free(&sorter->keys);
    BUFFER_EACH(struct run *, run, &sorter->runs) {
        if (result < 0)
            break;
        (*run)->in = temp_stream_reader(&sorter->temp_streams, &(*run)->chain);
        result = (*run)->in ? read_ahead(sorter, *run, error) : fail_memory(error);
        if (result > 0 && !heap_push(&sorter->heap, *run))
            result = fail_memory(error);
    }
    return MIN(result, 0);
}

static uint64_t get_number(const char **at)
{
    uint64_t number;

    memcpy(&number, *at, sizeof(number));
    *at += sizeof(number);
    return number;
}

static const char *get_text(const char **at)
{
    const char *text = *at;

    *at += strlen(text) + 1;
    return text;
}

static void get_field(struct sorter *sorter, const char **at, activity_t *record,
                      const struct field *field)
{
    if (field->type == FIELD_TEXT) {
        field_set_text(record, field, get_text(at));
    } else if (field->type != FIELD_HOLDERS) {
        field_set_number(record, field, get_number(at));
    } else {
        record->holders = sorter->holders;
        record->holder_count = (uint32_t)get_number(at);
        for (size_t i = 0; i < record->holder_count; i++) {
            sorter->holders[i].pid = (uint32_t)get_number(at);
            sorter->holders[i].held_ns = get_number(at);
            sorter->holders[i].comm = get_text(at);
        }
    }
}

int sorter_next(struct sorter *sorter, struct event *event, error_text *error)
{
    struct run *run = heap_top(&sorter->heap);
    const struct kind *kind;
    const char *at;

    if (run && sorter->top_is_spent) {
        int result = read_ahead(sorter, run, error);

        if (result < 0)
            return result;
        if (result)
            heap_sink_top(&sorter->heap);
        else
            heap_pop(&sorter->heap);
        run = heap_top(&sorter->heap);
    }
    if (!run)
        return 0;
    sorter->top_is_spent = true;
    *event = (struct event){run->head.process,
                            run->head.role,
                            {.kind = run->head.kind,
                             .unfinished = run->head.unfinished,
                             .start_ns = run->head.start_ns,
                             .end_ns = run->head.end_ns}};
    kind = &activity_kinds[run->head.kind];
    at = run->fields.data;
    for (size_t i = 0; i < kind->field_count; i++)
        get_field(sorter, &at, &event->record, &kind->fields[i]);
    return 1;
}
