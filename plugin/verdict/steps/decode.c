/* Reads a RankSteps message, and checks all that the verdict relies on. */
#include "plugin/verdict/steps/codec_private.h"
#include "proto/record/frames.h"

#define MAX_NAMES 256
#define MAX_NAME_BYTES 1024
#define MAX_MEMBERS (1 << 20)
#define UNKNOWN_CATEGORY CONTRIBUTION_TYPE_COUNT

/* What each position in a message's list of names stands for here. */
struct name_map {
    uint8_t values[MAX_NAMES];
    size_t count;
};

struct decoder {
    struct rank_steps *rank;
    uint64_t version;
    struct name_map parts, categories;
    struct buffer contributors, communicators; /* of pointers; NULL for one past the limit */
};

static int add_name(struct name_map *map, struct wire_span name, const char *const *names,
                    size_t count, uint8_t unknown)
{
    size_t length = (size_t)(name.end - name.at);

    if (map->count == MAX_NAMES)
        return -EBADMSG;
    map->values[map->count] = unknown;
    for (size_t i = 0; i < count; i++)
        if (strlen(names[i]) == length && !memcmp(names[i], name.at, length))
            map->values[map->count] = (uint8_t)i;
    map->count++;
    return 0;
}

static enum share share_at(const struct decoder *decoder, size_t position)
{
    unsigned category = decoder->categories.values[position];

    return category < SHARE_COUNT ? category : SHARE_UNSEEN;
}

struct contributor_reading {
    struct contributor who;
    bool is_range;
    char name[MAX_NAME_BYTES], domain[MAX_NAME_BYTES];
    char site[ABRIDGED_STACK_BYTES];
};

static int on_contributor_field(void *context, const struct wire_field *field,
                                struct wire_span payload)
{
    struct contributor_reading *reading = context;
    activity_t *wait = &reading->who.wait;

    if (field->type != WIRE_BYTES)
        return -EBADMSG;
    if (field->number == CONTRIBUTOR_SITE)
        return wire_span_to_chars(payload, reading->site, sizeof(reading->site));
    if (field->number != CONTRIBUTOR_WAIT) {
        char *text = field->number == CONTRIBUTOR_NAME ? reading->name : reading->domain;

        reading->is_range = true;
        return wire_span_to_chars(payload, text, MAX_NAME_BYTES);
    }
    wait->kind = RANKSCOPE_OFF_CPU;
    int result = members_read(&wait_layout, wait, payload, NULL, NULL);
    return wait->state > RANKSCOPE_STOPPED || wait->end_ns < wait->start_ns ? -EBADMSG : result;
}

static int read_contributor(struct decoder *decoder, struct wire_span message)
{
    struct contributor_reading reading = {0};
    struct contributor *read = &reading.who, *who = NULL;
    int result = members_read(&contributor_layout, read, message, on_contributor_field, &reading);

    if (!result && reading.is_range)
        who = rank_steps_get_range(decoder->rank, reading.domain, reading.name);
    else if (!result && *reading.site)
        who = rank_steps_get_site(decoder->rank, read->wait_kind, reading.site);
    else if (!result)
        who = rank_steps_get_thread(decoder->rank, read->pid, read->tid, NULL);
    if (who && reading.is_range) {
        who->last_ns = read->last_ns;
    } else if (who) {
        const struct contributor replaced = *who;

        read->entry = who->entry;
        read->site = who->site;
        *who = *read;
        *read = replaced;
    }
    contributor_free_stacks(read);
    if (result)
        return result;
    return buffer_append(&decoder->contributors, &who, sizeof(void *)) ? 0 : -ENOMEM;
}

struct communicator_reading {
    struct communicator communicator;
    struct buffer members;
    struct operation operations[MAX_OPERATIONS];
    struct departure departures[MAX_DEPARTURES];
    char name[MAX_NAME_BYTES];
    bool is_last;
};

static int read_members(struct buffer *members, struct wire_field field, struct wire_span payload)
{
    uint64_t value;
    int result;

    while ((result = wire_next_number(&field, &payload, &value)) > 0) {
        if (value > UINT32_MAX || BUFFER_COUNT(members, uint32_t) == MAX_MEMBERS)
            return -EBADMSG;
        if (!buffer_append(members, &(uint32_t){(uint32_t)value}, sizeof(uint32_t)))
            return -ENOMEM;
    }
    return result;
}

/* A later version may keep more operations or departures. The oldest then give way. */
static int read_latest(const struct layout *layout, void *items, uint32_t *count, uint32_t limit,
                       size_t size, struct wire_span message)
{
    if (*count == limit)
        memmove(items, (char *)items + size, --*count * size);
    void *item = memset((char *)items + (*count)++ * size, 0, size);
    return members_read(layout, item, message, NULL, NULL);
}

static int on_communicator_field(void *context, const struct wire_field *field,
                                 struct wire_span payload)
{
    struct communicator_reading *reading = context;
    struct communicator *communicator = &reading->communicator;

    if (field->number == COMMUNICATOR_MEMBERS)
        return read_members(&reading->members, *field, payload);
    if (field->number == COMMUNICATOR_IS_LAST) {
        reading->is_last = field->value != 0;
        return 0;
    }
    if (field->type != WIRE_BYTES)
        return -EBADMSG;
    if (field->number == COMMUNICATOR_NAME)
        return wire_span_to_chars(payload, reading->name, sizeof(reading->name));
    if (field->number == COMMUNICATOR_OPERATIONS)
        return read_latest(&operation_layout, reading->operations, &communicator->operation_count,
                           MAX_OPERATIONS, sizeof(struct operation), payload);
    return read_latest(&departure_layout, reading->departures, &communicator->departure_count,
                       MAX_DEPARTURES, sizeof(struct departure), payload);
}

static int read_communicator(struct decoder *decoder, struct wire_span message)
{
    struct communicator_reading reading = {0};
    struct communicator *read = &reading.communicator;
    int result = members_read(&communicator_layout, read, message, on_communicator_field, &reading);

    read->members = reading.members.data;
    read->member_count = (uint32_t)BUFFER_COUNT(&reading.members, uint32_t);
    read->operations = reading.operations;
    read->departures = reading.departures;
    if (!result && !rank_steps_set_communicator(decoder->rank, reading.name, read, reading.is_last))
        result = -ENOMEM;
    buffer_free(&reading.members);
    if (result)
        return result;
    const struct communicator *kept = rank_steps_get_communicator(decoder->rank, reading.name);
    return buffer_append(&decoder->communicators, &kept, sizeof(void *)) ? 0 : -ENOMEM;
}

static int read_fact(struct decoder *decoder, struct wire_span message)
{
    struct stored_fact fact = {0};
    int result = members_read(&fact_layout, &fact, message, NULL, NULL);

    if (result)
        return result;
    return rank_steps_set_fact(decoder->rank, fact.name, fact.text) ? 0 : -ENOMEM;
}

/* The first pass: all that rows refer to. */
static int on_names_field(void *context, const struct wire_field *field, struct wire_span payload)
{
    struct decoder *decoder = context;

    if (field->number == STEPS_VERSION) {
        decoder->version = field->type == WIRE_VARINT ? field->value : 0;
        return decoder->version > RANK_STEPS_VERSION ? -ENOTSUP : 0;
    }
    if (field->type != WIRE_BYTES)
        return -EBADMSG;
    switch (field->number) {
    case STEPS_TRAINER:
        return members_read(&trainer_layout, &decoder->rank->trainer, payload, NULL, NULL);
    case STEPS_PARTS:
        return add_name(&decoder->parts, payload, ledger_part_names, PART_COUNT, PART_UNKNOWN);
    case STEPS_CATEGORIES:
        return add_name(&decoder->categories, payload, category_names, CONTRIBUTION_TYPE_COUNT,
                        UNKNOWN_CATEGORY);
    case STEPS_CONTRIBUTORS:
        return read_contributor(decoder, payload);
    case STEPS_COMMUNICATORS:
        return read_communicator(decoder, payload);
    case STEPS_FACTS:
        return read_fact(decoder, payload);
    default:
        return 0;
    }
}

struct row_reading {
    struct decoder *decoder;
    struct step_row *row;
    size_t part_count, share_count;
    int64_t parts_ns; /* their sum so far */
};

static int read_parts(struct row_reading *reading, struct wire_field field,
                      struct wire_span payload)
{
    const struct name_map *parts = &reading->decoder->parts;
    uint64_t ns;
    int result;

    while ((result = wire_next_number(&field, &payload, &ns)) > 0) {
        if (reading->part_count == parts->count || ns > (uint64_t)(MAX_TIME_NS - reading->parts_ns))
            return -EBADMSG;
        reading->row->parts[parts->values[reading->part_count++]] += (int64_t)ns;
        reading->parts_ns += (int64_t)ns;
    }
    return result;
}

static int read_shares(struct row_reading *reading, struct wire_field field,
                       struct wire_span payload)
{
    uint64_t ns;
    int result;

    while ((result = wire_next_number(&field, &payload, &ns)) > 0) {
        if (reading->share_count == reading->decoder->categories.count || ns > MAX_TIME_NS)
            return -EBADMSG;
        float *share = &reading->row->shares[share_at(reading->decoder, reading->share_count++)];
        *share = MIN(*share + (float)(int64_t)ns, (float)MAX_TIME_NS);
    }
    return result;
}

static int read_contribution(struct row_reading *reading, struct wire_span message)
{
    const struct decoder *decoder = reading->decoder;
    struct stored_contribution stored = {0};
    struct contribution *item = &stored.contribution;

    if (members_read(&contribution_layout, &stored, message, NULL, NULL) ||
        stored.contributor >= BUFFER_COUNT(&decoder->contributors, void *) ||
        stored.category >= decoder->categories.count)
        return -EBADMSG;
    item->contributor = ((struct contributor **)decoder->contributors.data)[stored.contributor];
    item->type = decoder->categories.values[stored.category];
    if (!item->contributor || item->type == UNKNOWN_CATEGORY)
        return 0;
    if (contribution_has_name(item->type) != (item->contributor->name != NULL) ||
        contribution_is_sample(item->type) != (item->contributor->site != NULL))
        return -EBADMSG;
    if (!buffer_append(&decoder->rank->contributions, item, sizeof(*item)))
        return -ENOMEM;
    reading->row->contribution_count++;
    return 0;
}

static int read_segment(struct row_reading *reading, struct wire_span message)
{
    const struct decoder *decoder = reading->decoder;
    struct stored_segment stored = {0};
    struct segment *segment = &stored.segment;

    if (members_read(&segment_layout, &stored, message, NULL, NULL) ||
        stored.communicator >= BUFFER_COUNT(&decoder->communicators, void *))
        return -EBADMSG;
    if (segment->kind >= SEGMENT_KIND_COUNT || segment->place >= MAX_SEGMENTS_OF_CHANNEL ||
        reading->row->segment_count == MAX_SEGMENTS_OF_ROW)
        return -EBADMSG;
    segment->peer = stored.peer_plus_one - 1;
    segment->communicator =
        ((const struct communicator **)decoder->communicators.data)[stored.communicator];
    if (!segment->communicator)
        return 0;
    if (!buffer_append(&decoder->rank->segments, segment, sizeof(*segment)))
        return -ENOMEM;
    reading->row->segment_count++;
    return 0;
}

static int on_row_field(void *context, const struct wire_field *field, struct wire_span payload)
{
    if (field->number == ROW_PARTS)
        return read_parts(context, *field, payload);
    if (field->number == ROW_CATEGORIES)
        return read_shares(context, *field, payload);
    if (field->type != WIRE_BYTES)
        return -EBADMSG;
    return field->number == ROW_SEGMENTS ? read_segment(context, payload)
                                         : read_contribution(context, payload);
}

static int read_row(struct decoder *decoder, struct step_row *row, struct wire_span message)
{
    const struct rank_steps *rank = decoder->rank;
    struct row_reading reading = {.decoder = decoder, .row = row};

    *row = (struct step_row){
        .first_contribution = (uint32_t)BUFFER_COUNT(&rank->contributions, struct contribution),
        .first_segment = (uint32_t)BUFFER_COUNT(&rank->segments, struct segment),
    };
    int result = members_read(&row_layout, row, message, on_row_field, &reading);
    if (result)
        return result;
    if (row->wall_ns > MAX_TIME_NS - row->start_ns || reading.parts_ns > row->wall_ns)
        return -EBADMSG;
    row->parts[PART_UNKNOWN] += row->wall_ns - reading.parts_ns;
    return 0;
}

static int on_final_field(void *context, const struct wire_field *field, struct wire_span payload)
{
    struct decoder *decoder = context;
    struct rank_steps *rank = decoder->rank;

    if (field->number == FINAL_WAIT_CATEGORY) {
        if (field->value >= decoder->categories.count)
            return -EBADMSG;
        rank->wait_share = share_at(decoder, field->value);
        return 0;
    }
    if (field->type != WIRE_BYTES)
        return -EBADMSG;
    if (field->number == FINAL_TAIL)
        return read_row(decoder, &rank->tail, payload);
    activity_t *exit = field->number == FINAL_EXIT ? &rank->exit : &rank->worker_exit;
    exit->kind = RANKSCOPE_EXIT;
    return members_read(&exit_layout, exit, payload, NULL, NULL);
}

/* The second pass. */
static int on_rows_field(void *context, const struct wire_field *field, struct wire_span payload)
{
    struct decoder *decoder = context;
    struct rank_steps *rank = decoder->rank;

    if (field->number == STEPS_FINAL_STATE) {
        rank->lacks_final_state = false;
        rank->wait_share = decoder->categories.count ? share_at(decoder, 0) : SHARE_UNSEEN;
        return members_read(&final_state_layout, rank, payload, on_final_field, decoder);
    }
    if (field->number != STEPS_ROWS)
        return 0;
    struct step_row *row = buffer_grow(&rank->steps, sizeof(*row));
    if (!row)
        return -ENOMEM;
    int result = read_row(decoder, row, payload);
    if (!result && rank_steps_count(rank) > 1 && row->start_ns < row[-1].start_ns)
        return -EBADMSG;
    return result;
}

int rank_steps_decode(struct rank_steps **out, const void *data, size_t size)
{
    const struct wire_span message = {data, size ? (const uint8_t *)data + size : data};
    struct decoder decoder = {
        .rank = rank_steps_new(&(struct rankscope_trainer){.host = "", .job = ""})};

    *out = NULL;
    if (!decoder.rank)
        return -ENOMEM;
    decoder.rank->lacks_final_state = true;
    int result = members_read(&rank_layout, decoder.rank, message, on_names_field, &decoder);
    if (!result && !decoder.version)
        result = -EBADMSG;
    if (!result)
        result = members_read(&rank_layout, decoder.rank, message, on_rows_field, &decoder);
    buffer_free(&decoder.contributors);
    buffer_free(&decoder.communicators);
    if (result)
        rank_steps_free(decoder.rank);
    else
        *out = decoder.rank;
    return result;
}
