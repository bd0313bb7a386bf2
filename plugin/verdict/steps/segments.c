/* Cuts a step's operations into segments, and notes how long the rank had waited at each. */
#include "plugin/verdict/steps/rank_steps_builder.h"

#define MAX_CHANNELS 64
#define MAX_OPEN_OPERATIONS 4096

struct channel {
    struct segment segments[MAX_SEGMENTS_OF_CHANNEL]; /* their shares are still nanoseconds */
    uint32_t count, shift; /* of operations; a segment after the first holds 1 << shift */
    uint32_t ended;        /* the operation that ended last */
    int64_t waited_ns;     /* when it did */
    bool is_on_device;
};

struct open_operation {
    int64_t start_ns, end_ns;
    int64_t waited_ns; /* at its start */
    uint32_t channel, index;
};

static uint32_t place_of(const struct channel *channel, uint32_t index)
{
    return index ? 1 + ((index - 1) >> channel->shift) : 0;
}

static uint32_t count_segments(const struct channel *channel)
{
    return place_of(channel, channel->count - 1) + 1;
}

static void merge_pairs(struct channel *channel)
{
    struct segment *segments = channel->segments;

    for (size_t from = 1, to = 1; to < MAX_SEGMENTS_OF_CHANNEL; from += 2, to++) {
        struct segment merged = {0};

        for (size_t i = from; i < MIN(from + 2, MAX_SEGMENTS_OF_CHANNEL); i++) {
            const struct segment earlier = merged;

            merged = segments[i];
            merged.count += earlier.count;
            merged.hash += earlier.hash;
            merged.wait_ns += earlier.wait_ns;
        }
        segments[to] = merged;
    }
    channel->shift++;
}

/* FNV-1a, which gives the same value on every node. */
static uint32_t hash_text(uint32_t hash, const char *text)
{
    for (; text && *text; text++)
        hash = (hash ^ (uint8_t)*text) * 16777619U;
    return hash;
}

/* One pass, since strcasestr() would cost more than all else that is done for an operation. */
static enum segment_kind kind_of(const activity_t *record)
{
    enum segment_kind kind = SEGMENT_COLLECTIVE;

    for (const char *at = record->name; *at; at++) {
        char first = (char)(at[0] | 0x20);

        if ((first != 'r' && first != 's') || (at[1] | 0x20) != 'e' || !at[2])
            continue;
        if ((at[2] | 0x20) == 'c' &&
            (!strncasecmp(at, "recv", 4) || !strncasecmp(at, "receive", 7)))
            return SEGMENT_RECEIVE;
        if (first == 's' && !strncasecmp(at, "send", 4))
            kind = SEGMENT_SEND;
    }
    return kind;
}

static struct channel *get_channel(struct rank_steps_builder *builder, const struct segment *key,
                                   bool is_on_device)
{
    struct buffer *channels = &builder->channels;

    BUFFER_EACH(struct channel, channel, channels) {
        const struct segment *first = channel->segments;

        if (first->communicator == key->communicator && first->kind == key->kind &&
            first->peer == key->peer && channel->is_on_device == is_on_device)
            return channel;
    }
    if (BUFFER_COUNT(channels, struct channel) == MAX_CHANNELS)
        return NULL;
    struct channel *channel = buffer_grow(channels, sizeof(*channel));
    builder->is_out_of_memory |= !channel;
    if (channel)
        *channel = (struct channel){.is_on_device = is_on_device};
    return channel;
}

/* The earliest end comes last, and a new operation most often is that one. */
static void add_open(struct rank_steps_builder *builder, struct open_operation operation)
{
    struct buffer *open = &builder->open_operations;
    size_t at = BUFFER_COUNT(open, operation);

    if (at == MAX_OPEN_OPERATIONS)
        return;
    if (!buffer_grow(open, sizeof(operation))) {
        builder->is_out_of_memory = true;
        return;
    }
    struct open_operation *operations = open->data;
    /* Of timed ones that end together, the last to begin is taken first. */
    int64_t latest_ns = operation.end_ns - builder->stream.has_collectives;
    for (; at && operations[at - 1].end_ns <= latest_ns; at--)
        operations[at] = operations[at - 1];
    operations[at] = operation;
}

/* Timed collectives are in the device's step, which may be an earlier one than the host's. */
static int64_t step_start_ns(const struct rank_steps_builder *builder)
{
    const struct step_row *earlier = stream_oldest_row(builder);

    if (!builder->stream.has_collectives)
        return builder->ledger.step.start_ns;
    return MAX(builder->stream.step_start_ns,
               earlier ? earlier->start_ns : builder->ledger.step.start_ns);
}

void segments_discard(struct rank_steps_builder *builder)
{
    builder->channels.size = builder->open_operations.size = 0;
}

void segments_add(struct rank_steps_builder *builder, const activity_t *record,
                  const struct communicator *communicator, uint64_t skipped)
{
    int64_t offset_ns = MAX(0, record->start_ns - step_start_ns(builder));
    struct segment added = {.communicator = communicator,
                            .peer = record->has_peer ? record->peer : NO_PEER,
                            .kind = kind_of(record)};
    struct channel *channel = get_channel(builder, &added, !record->tid);

    if (!channel || channel->count == UINT32_MAX)
        return;
    if (place_of(channel, channel->count) == MAX_SEGMENTS_OF_CHANNEL)
        merge_pairs(channel);
    struct segment *segment = &channel->segments[place_of(channel, channel->count)];
    int64_t waited_ns = device_waited_ns(builder, record->start_ns);
    uint32_t hash = hash_text(hash_text(2166136261U, record->name), record->data_type);

    /* It stands for those that were skipped, unless they were of the step before. */
    uint32_t count = 1 + (channel->count ? (uint32_t)MIN(skipped, MAX_OPEN_OPERATIONS) : 0);

    added.count = segment->count + count;
    added.hash = segment->hash + count * (hash ^ (uint32_t)record->count) * 16777619U;
    added.wait_ns = segment->wait_ns;
    added.start_ns = added.end_ns = (float)offset_ns;
    added.start_share = added.end_share = (float)(offset_ns - waited_ns);
    *segment = added;
    add_open(builder, (struct open_operation){
                          .start_ns = record->start_ns,
                          .end_ns = record->end_ns,
                          .waited_ns = waited_ns,
                          .channel = (uint32_t)(channel - (struct channel *)builder->channels.data),
                          .index = channel->count++,
                      });
}

void segments_move_end(struct rank_steps_builder *builder, const activity_t *record, int64_t end_ns)
{
    struct buffer *open = &builder->open_operations;

    BUFFER_EACH(struct open_operation, operation, open) {
        struct open_operation moved = *operation;

        if (moved.start_ns != record->start_ns)
            continue;
        open->size -= sizeof(moved);
        memmove(operation, operation + 1,
                (size_t)((char *)open->data + open->size - (char *)operation));
        moved.end_ns = end_ns;
        add_open(builder, moved);
        return;
    }
}

bool segments_copy(struct rank_steps_builder *builder, const struct rank_steps_builder *from)
{
    if (!buffer_append(&builder->channels, from->channels.data, from->channels.size))
        return false;
    BUFFER_EACH(struct channel, channel, &builder->channels) {
        const struct communicator *own = rank_steps_get_communicator(
            builder->rank, communicator_name(channel->segments->communicator));

        for (size_t i = 0; i < MAX_SEGMENTS_OF_CHANNEL; i++)
            channel->segments[i].communicator = own;
    }
    return buffer_append(&builder->open_operations, from->open_operations.data,
                         from->open_operations.size);
}

static void end_operation(struct rank_steps_builder *builder, int64_t offset_ns, int64_t waited_ns)
{
    const struct open_operation ended = *BUFFER_LAST(&builder->open_operations, typeof(ended));
    struct channel *channel = (struct channel *)builder->channels.data + ended.channel;
    uint32_t place = place_of(channel, ended.index);
    struct segment *segment = &channel->segments[place];
    int64_t from_ns = ended.waited_ns;

    builder->open_operations.size -= sizeof(ended);
    /* Operations that are open together share their wait. */
    if (place_of(channel, channel->ended) == place)
        from_ns = MAX(from_ns, channel->waited_ns);
    /*
     * A timed one is known to have ended only where the stream waited for it. Of several that end
     * in one wait, the last to begin is the one that it waited for.
     */
    if (builder->stream.has_collectives) {
        from_ns = MAX(MAX(from_ns, channel->waited_ns), builder->stream.waited_before_ns);
        if (ended.end_ns > builder->stream.wait_end_ns + SAME_INSTANT_NS)
            from_ns = waited_ns;
    }
    segment->wait_ns += (float)MAX(0, waited_ns - from_ns);
    segment->end_ns = MAX(segment->start_ns, (float)offset_ns);
    segment->end_share = MAX(segment->start_share, (float)(offset_ns - waited_ns));
    channel->ended = ended.index;
    channel->waited_ns = waited_ns;
}

void segments_reach(struct rank_steps_builder *builder, int64_t ns)
{
    const struct ledger_step *step = &builder->ledger.step;
    const struct open_operation *next;

    while ((next = BUFFER_LAST(&builder->open_operations, const struct open_operation)) &&
           next->end_ns <= ns) {
        int64_t end_ns = next->end_ns;

        if (end_ns >= step->end_ns && !builder->stream.has_collectives)
            return;
        if (end_ns >= step->end_ns && builder->ledger.in_step) {
            device_reach(builder, end_ns);
            ledger_finish_step(&builder->ledger, end_ns);
            continue;
        }
        int64_t waited_ns = device_waited_ns(builder, end_ns);
        if (builder->open_operations.size)
            end_operation(builder, end_ns - step_start_ns(builder), waited_ns);
    }
}

static int by_start(const void *left, const void *right)
{
    const struct segment *a = left, *b = right;

    return ORDER_BY(ORDER(a->start_ns, b->start_ns), ORDER(a->end_ns, b->end_ns),
                    ORDER(a->place, b->place));
}

static void add_channel(struct rank_steps_builder *builder, const struct channel *channel,
                        struct step_row *row, float busy_ns)
{
    for (uint32_t place = 0; place < count_segments(channel); place++) {
        struct segment segment = channel->segments[place];

        segment.place = (uint8_t)place;
        segment.start_share = MIN(MAX(segment.start_share / busy_ns, 0), 1);
        segment.end_share = MIN(MAX(segment.end_share / busy_ns, 0), 1);
        if (buffer_append(&builder->rank->segments, &segment, sizeof(segment)))
            row->segment_count++;
        else
            builder->is_out_of_memory = true;
    }
}

void segments_close(struct rank_steps_builder *builder, struct step_row *row)
{
    int64_t waited_ns = (int64_t)row->shares[SHARE_PEERS];
    bool has_device = false;

    while (builder->open_operations.size)
        end_operation(builder, row->wall_ns, waited_ns);
    /* Where the device has its own records, the host's are only of the launches. */
    BUFFER_EACH(const struct channel, channel, &builder->channels)
        has_device |= channel->is_on_device;
    row->first_segment = (uint32_t)BUFFER_COUNT(&builder->rank->segments, struct segment);
    BUFFER_EACH(const struct channel, channel, &builder->channels)
        if (channel->is_on_device == has_device &&
            row->segment_count + count_segments(channel) <= MAX_SEGMENTS_OF_ROW)
            add_channel(builder, channel, row, (float)MAX(row->wall_ns - waited_ns, 1));
    builder->channels.size = 0;
    if (row->segment_count)
        qsort((struct segment *)builder->rank->segments.data + row->first_segment,
              row->segment_count, sizeof(struct segment), by_start);
}
