/* Builds Chunk messages from records. */
#include "proto/codec/binding.h"
#include "proto/codec/chunk.h"
#include "proto/codec/wire.h"
#include "proto/util/table.h"
#include "trace.pb-c.h"

#define FULL_RECORDS 8192
#define FULL_RECORD_BYTES (512 * KIB)
#define FULL_STRING_BYTES (512 * KIB)

#define MAX_PAIR_BYTES (2 + VARINT_MAX_BYTES)
#define MAX_RANK_BYTES 5
#define MAX_BODY_BYTES (MAX_PAIR_BYTES * (MAX_FIELDS + 4 * MAX_HOLDERS))

/* A record whose start is not yet encoded, because starts are relative to the chunk's earliest. */
struct pending {
    uint64_t start_ns;
    size_t size; /* of the rest of its Activity */
};

struct interned {
    struct entry entry;
    uint32_t index;
};

struct chunk_builder {
    struct arena arena;
    struct table interned;
    struct buffer strings; /* of char * */
    struct buffer pending; /* of struct pending */
    struct buffer encoded; /* each record's fields but its start */
    struct buffer ranks;   /* the last field of the record that is being added, if it is a Group */
    size_t string_bytes;
    bool out_of_memory;
};

struct chunk_builder *chunk_builder_new(void)
{
    struct chunk_builder *builder = calloc(1, sizeof(*builder));

    if (builder)
        arena_init(&builder->arena, SIZE_MAX / 2);
    return builder;
}

static void reset(struct chunk_builder *builder)
{
    arena_release(&builder->arena);
    table_clear(&builder->interned);
    builder->strings.size = builder->pending.size = builder->encoded.size = 0;
    builder->string_bytes = 0;
    builder->out_of_memory = false;
}

void chunk_builder_free(struct chunk_builder *builder)
{
    if (!builder)
        return;
    reset(builder);
    buffer_free(&builder->strings);
    buffer_free(&builder->pending);
    buffer_free(&builder->encoded);
    buffer_free(&builder->ranks);
    free(builder);
}

size_t chunk_builder_count(const struct chunk_builder *builder)
{
    return BUFFER_COUNT(&builder->pending, struct pending);
}

bool chunk_builder_is_full(const struct chunk_builder *builder)
{
    return chunk_builder_count(builder) >= FULL_RECORDS ||
           builder->encoded.size >= FULL_RECORD_BYTES || builder->string_bytes >= FULL_STRING_BYTES;
}

static uint32_t add_string(struct chunk_builder *builder, const char *text)
{
    char *repaired = arena_text(&builder->arena, text);

    builder->out_of_memory |= !buffer_append(&builder->strings, &repaired, sizeof(repaired));
    builder->string_bytes += strlen(repaired);
    return (uint32_t)BUFFER_COUNT(&builder->strings, char *) - 1;
}

static uint32_t intern(struct chunk_builder *builder, const char *text)
{
    if (!text || !*text)
        return 0;
    size_t length = strlen(text);
    struct interned *string = table_find(&builder->interned, text, length);
    if (string)
        return string->index;
    string = table_add(&builder->interned, text, length, sizeof(*string));
    if (!string) {
        builder->out_of_memory = true;
        return 0;
    }
    if (!builder->strings.size)
        add_string(builder, "");
    string->index = add_string(builder, text);
    return string->index;
}

static uint8_t *put_pair(uint8_t *at, unsigned number, unsigned type, uint64_t value)
{
    return varint_put(varint_put(at, WIRE_TAG(number, type)), value);
}

static uint8_t *put_number(uint8_t *at, unsigned number, uint64_t value)
{
    return value ? put_pair(at, number, WIRE_VARINT, value) : at;
}

static uint8_t *put_holders(struct chunk_builder *builder, uint8_t *at, unsigned number,
                            const activity_t *activity)
{
    for (size_t i = 0; i < MIN(activity->holder_count, MAX_HOLDERS); i++) {
        uint8_t *body = put_pair(at, number, WIRE_BYTES, 0);

        at = put_number(body, HOLDER_PID, activity->holders[i].pid);
        at = put_number(at, HOLDER_COMM, intern(builder, activity->holders[i].comm));
        at = put_number(at, HOLDER_HELD, activity->holders[i].held_ns);
        body[-1] = (uint8_t)(at - body); /* the length is under 128, so it takes one byte */
    }
    return at;
}

/* The list may be far larger than any other record, so it has a buffer of its own. */
static void put_ranks(struct chunk_builder *builder, unsigned number, const activity_t *activity)
{
    size_t count = MIN(activity->rank_count, MAX_GROUP_RANKS);
    uint8_t *first = buffer_grow(&builder->ranks, MAX_PAIR_BYTES + count * MAX_RANK_BYTES);

    builder->out_of_memory |= !first;
    if (!first)
        return;
    uint8_t *list = first + MAX_PAIR_BYTES, *at = list;
    for (size_t i = 0; i < count; i++)
        at = varint_put(at, activity->ranks[i]);
    size_t size = (size_t)(at - list);
    at = memmove(put_pair(first, number, WIRE_BYTES, size), list, size);
    builder->ranks.size = (size_t)(at - first) + size;
}

static uint8_t *put_field(struct chunk_builder *builder, uint8_t *at, unsigned number,
                          const activity_t *activity, const struct field *field)
{
    if (field->type == FIELD_HOLDERS)
        return put_holders(builder, at, number, activity);
    if (field->type == FIELD_TEXT)
        return put_number(at, number, intern(builder, field_text(activity, field)));
    if (field->type == FIELD_PEER)
        return activity->has_peer ? put_pair(at, number, WIRE_VARINT, activity->peer) : at;
    if (field->type == FIELD_RANKS) {
        put_ranks(builder, number, activity);
        return at;
    }
    uint64_t value = field_number(activity, field);
    if (field->type != FIELD_TIME || !value)
        return put_number(at, number, value);
    value -= (uint64_t)activity->start_ns;
    return put_pair(at, number, WIRE_VARINT, value << 1 ^ -(value >> 63)); /* ZigZag */
}

int chunk_builder_add(struct chunk_builder *builder, const activity_t *activity)
{
    const struct kind *kind = &activity_kinds[activity->kind];
    const struct binding *binding = &bindings_get()->of_kind[activity->kind];
    uint8_t bytes[3 * MAX_PAIR_BYTES + MAX_BODY_BYTES], head[3 * MAX_PAIR_BYTES];
    uint8_t *body = bytes + sizeof(head), *end = body, *at;
    struct pending pending = {.start_ns = (uint64_t)activity->start_ns};

    builder->ranks.size = 0;
    for (size_t i = 0; i < kind->field_count; i++)
        end = put_field(builder, end, binding->numbers[i], activity, &kind->fields[i]);
    at = put_number(head, ACTIVITY_DURATION, (uint64_t)(activity->end_ns - activity->start_ns));
    at = put_number(at, ACTIVITY_UNFINISHED, activity->unfinished);
    at = put_pair(at, binding->number, WIRE_BYTES, (size_t)(end - body) + builder->ranks.size);
    body = memcpy(body - (at - head), head, (size_t)(at - head));
    pending.size = (size_t)(end - body) + builder->ranks.size;
    builder->out_of_memory |= !buffer_append(&builder->encoded, body, (size_t)(end - body)) ||
                              !buffer_append(&builder->pending, &pending, sizeof(pending));
    if (builder->ranks.size)
        builder->out_of_memory |=
            !buffer_append(&builder->encoded, builder->ranks.data, builder->ranks.size);
    return builder->out_of_memory ? -ENOMEM : 0;
}

static bool append_chunk(const struct chunk_builder *builder, const Rankscope__V1__Chunk *head,
                         struct buffer *out)
{
    size_t before = out->size;
    uint8_t *first = buffer_grow(out, MAX_PAIR_BYTES + rankscope__v1__chunk__get_packed_size(head) +
                                          builder->encoded.size +
                                          2 * MAX_PAIR_BYTES * chunk_builder_count(builder));
    const uint8_t *rest = builder->encoded.data;

    if (!first)
        return false;
    uint8_t *body = first + MAX_PAIR_BYTES;
    uint8_t *at = body + rankscope__v1__chunk__pack(head, body);
    BUFFER_EACH(const struct pending, record, &builder->pending) {
        uint8_t start[MAX_PAIR_BYTES];
        uint64_t offset_ns = record->start_ns - (uint64_t)head->anchor->unix_ns;
        size_t size = (size_t)(put_number(start, ACTIVITY_START, offset_ns) - start);

        at = put_pair(at, CHUNK_ACTIVITIES, WIRE_BYTES, size + record->size);
        at = mempcpy(mempcpy(at, start, size), rest, record->size);
        rest += record->size;
    }
    size_t size = (size_t)(at - body);
    *first = TAG_CHUNK;
    at = memmove(varint_put(first + 1, size), body, size);
    out->size = before + (size_t)(at - first) + size;
    return true;
}

int chunk_builder_finish(struct chunk_builder *builder, const struct rankscope_trainer *trainer,
                         int64_t clock_offset_ns, struct buffer *out)
{
    Rankscope__V1__Chunk chunk = RANKSCOPE__V1__CHUNK__INIT;
    Rankscope__V1__Trainer trainer_message = RANKSCOPE__V1__TRAINER__INIT;
    Rankscope__V1__ClockAnchor anchor = RANKSCOPE__V1__CLOCK_ANCHOR__INIT;
    uint64_t earliest_ns = MAX_TIME_NS;

    trainer_message.host = arena_text(&builder->arena, trainer->host);
    trainer_message.job = arena_text(&builder->arena, trainer->job);
    trainer_message.attempt = trainer->attempt;
    trainer_message.rank = trainer->rank;
    trainer_message.uid = trainer->uid;
    trainer_message.pid = trainer->pid;
    trainer_message.local_rank = trainer->local_rank;
    trainer_message.world_size = trainer->world_size;
    trainer_message.scheduler_since_unix_ns = trainer->scheduler_since_ns;
    trainer_message.memory_since_unix_ns = trainer->memory_since_ns;
    trainer_message.container = trainer->container;

    if (!builder->strings.size)
        add_string(builder, "");
    chunk.trainer = &trainer_message;
    chunk.anchor = &anchor;
    chunk.strings = builder->strings.data;
    chunk.n_strings = BUFFER_COUNT(&builder->strings, char *);
    BUFFER_EACH(const struct pending, record, &builder->pending)
        earliest_ns = MIN(earliest_ns, record->start_ns);
    if (builder->pending.size) {
        anchor.unix_ns = (int64_t)earliest_ns;
        anchor.monotonic_ns = clock_offset_ns ? anchor.unix_ns - clock_offset_ns : 0;
    }

    bool appended = !builder->out_of_memory && append_chunk(builder, &chunk, out);
    reset(builder);
    return appended ? 0 : -ENOMEM;
}
