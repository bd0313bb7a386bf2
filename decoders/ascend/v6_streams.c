/* Task ids count up, so a direct-mapped cache holds the recent ones. Unaging ones need a table. */
#include "decoders/ascend/v6_streams.h"

#define RECENT_BITS BOUND(17, 3)
#define RECENT_COUNT (1U << RECENT_BITS)
#define MAX_UNAGING RECENT_COUNT

struct v6_stream {
    uint32_t wide_id;
    uint32_t stream_id : 30;
    bool is_set : 1;
    bool is_narrow : 1; /* its track's key has only the low 16 bits of the id */
};

struct unaging_stream {
    struct entry entry;
    struct v6_stream stream;
};

static size_t slot_of(uint32_t wide_id)
{
    return (wide_id + (wide_id >> RECENT_BITS) * 4099) % RECENT_COUNT;
}

void v6_streams_add(struct v6_streams *streams, uint32_t wide_id, const struct task_key *key,
                    bool unaging)
{
    const struct v6_stream stream = {wide_id, key->stream_id, true, key->task_id != wide_id};
    struct v6_stream **recent;

    if (key->device_id >= RANKSCOPE_MAX_DEVICES)
        return;
    if (unaging) {
        const uint32_t id[] = {key->device_id, wide_id};
        struct unaging_stream *kept;

        if (table_count(&streams->unaging) >= MAX_UNAGING)
            table_remove(&streams->unaging, table_oldest(&streams->unaging));
        kept = table_get(&streams->unaging, id, sizeof(id), sizeof(*kept), SIZE_MAX);
        if (kept)
            kept->stream = stream;
        return;
    }
    recent = &streams->recent[key->device_id];
    if (!*recent)
        *recent = calloc(RECENT_COUNT, sizeof(**recent));
    if (*recent)
        (*recent)[slot_of(wide_id)] = stream;
}

bool v6_streams_find(const struct v6_streams *streams, uint32_t device_id, uint32_t wide_id,
                     struct task_key *key)
{
    const struct v6_stream *recent = streams->recent[device_id];
    const struct v6_stream *stream = recent ? &recent[slot_of(wide_id)] : NULL;

    if (!stream || !stream->is_set || stream->wide_id != wide_id) {
        const uint32_t id[] = {device_id, wide_id};
        const struct unaging_stream *kept = table_find(&streams->unaging, id, sizeof(id));

        if (!kept)
            return false;
        stream = &kept->stream;
    }
    *key = (struct task_key){.device_id = device_id,
                             .stream_id = stream->stream_id,
                             .task_id = stream->is_narrow ? wide_id & 0xffff : wide_id};
    return true;
}

void v6_streams_free(struct v6_streams *streams)
{
    for (size_t i = 0; i < RANKSCOPE_MAX_DEVICES; i++)
        free(streams->recent[i]);
    table_clear(&streams->unaging);
}
