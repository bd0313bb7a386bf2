/* Encodes records as the Chunk messages of trace.proto, and decodes them. */
#pragma once

#include "proto/record/activity.h"
#include "proto/util/buffer.h"

/* Readers refuse a chunk above either limit. Ours stay under 1 MiB, plus one Group. */
#define CHUNK_MAX_BYTES (16 * MIB)
#define CHUNK_MAX_RECORDS (1 << 20)

struct chunk_builder;

struct chunk_builder *chunk_builder_new(void);
void chunk_builder_free(struct chunk_builder *builder);
/* Copies a record, which must be in Unix time. Invalid UTF-8 in its text is replaced. */
int chunk_builder_add(struct chunk_builder *builder, const activity_t *activity);
size_t chunk_builder_count(const struct chunk_builder *builder);
bool chunk_builder_is_full(const struct chunk_builder *builder);
/*
 * Appends the chunk to `out` as a field of Trace, and empties the builder. `clock_offset_ns` is
 * Unix time less monotonic time, or 0 where the records have no monotonic clock.
 */
int chunk_builder_finish(struct chunk_builder *builder, const struct rankscope_trainer *trainer,
                         int64_t clock_offset_ns, struct buffer *out);

/* A chunk that has been read. What it points to lives in the arena. */
struct chunk {
    struct rankscope_trainer trainer;
    int64_t start_ns; /* no record in it starts earlier */
    char **strings;
    size_t string_count, count;
    const uint8_t *bytes;
    const struct record_place {
        uint32_t offset, size;
    } * places; /* of each record in the bytes */
    const struct bindings *bindings;
    uint32_t *ranks; /* room for those of its largest Group */
    size_t max_ranks;
};

/* The fields of a record that are cheap to decode, and where the rest is. */
struct record_head {
    int64_t start_ns, end_ns;
    struct record_place body;
    uint8_t kind;
    bool unfinished;
};

/* The size of a chunk's head (its trainer and clock anchor), which unpacks by itself; or 0. */
size_t chunk_head_size(const void *data, size_t size);
/* Returns -EBADMSG for bytes that are no chunk. */
int chunk_unpack(struct chunk *chunk, struct arena *arena, const void *data, size_t size);
size_t chunk_count(const struct chunk *chunk);
/*
 * The next two decode a record's head, and then the whole record, which may point into `holders`.
 * A Group's ranks last until the chunk's next Group is decoded. Each returns false if the record is
 * damaged or of an unknown kind.
 */
bool chunk_record_head(const struct chunk *chunk, size_t index, struct record_head *head);
bool chunk_record(const struct chunk *chunk, const struct record_head *head, activity_t *activity,
                  struct rankscope_holder holders[MAX_HOLDERS]);
/* Visits each record. Those that are damaged or of an unknown kind become one Gap at the end. */
int chunk_each(const struct chunk *chunk, rankscope_activity_fn visit, void *context);
