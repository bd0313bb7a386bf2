/*
 * Stores segments in order of channel, so that each has the same place in every step. Stores a
 * group's members as text, in runs such as "0-7,64-512/64", which keeps a large group short.
 */
#include "plugin/clickhouse/group_columns.h"

#include "plugin/clickhouse/http.h"

#include <ctype.h>
#include <zlib.h>

#define NAME_BYTES 1024

#define GROUP_COLUMN(name, CODEC, member)                                                          \
    CODEC_ARRAY(codec, name, flat->group_count, flat->groups, CODEC, member)
#define SEGMENT_COLUMN(name, member)                                                               \
    CODEC_ARRAY(codec, name, flat->segment_count, flat->segments, CODEC_NUMBER, member)

void groups_describe(struct codec *codec, struct flat_groups *flat)
{
    GROUP_COLUMN("group_members", CODEC_VIEW, members);
    GROUP_COLUMN("group_descriptions", CODEC_TEXT_VIEW, description);
    GROUP_COLUMN("group_names", CODEC_TEXT_VIEW, name);
    /* The rows of schema 1 have only this one, and so no segments. */
    SEGMENT_COLUMN("collectives_ns", value.wait_ns);
    SEGMENT_COLUMN("segment_kinds", value.kind);
    SEGMENT_COLUMN("segment_peers", value.peer);
    SEGMENT_COLUMN("segment_places", value.place);
    SEGMENT_COLUMN("segment_counts", value.count);
    SEGMENT_COLUMN("segment_hashes", value.hash);
    SEGMENT_COLUMN("segment_start_ns", value.start_ns);
    SEGMENT_COLUMN("segment_end_ns", value.end_ns);
    SEGMENT_COLUMN("segment_start_shares", value.start_share);
    SEGMENT_COLUMN("segment_end_shares", value.end_share);
    SEGMENT_COLUMN("segment_groups", group);
}

/* Appends nothing for a list that is too irregular to fit. */
static bool put_members(struct buffer *out, const uint32_t *members, size_t count)
{
    size_t start = out->size;
    bool ok = true;

    for (size_t first = 0, last = 0; first < count; first = ++last) {
        uint32_t stride = first + 1 < count ? members[first + 1] - members[first] : 0;

        while (last + 1 < count && members[last + 1] > members[last] &&
               members[last + 1] - members[last] == stride)
            last++;
        ok &= sql_printf(out, "%s%u", first ? "," : "", members[first]);
        if (last > first)
            ok &= sql_printf(out, "-%u", members[last]);
        if (last > first && stride > 1)
            ok &= sql_printf(out, "/%u", stride);
        if (out->size - start > MAX_TEXT_BYTES) {
            out->size = start;
            break;
        }
    }
    return ok;
}

static struct view view_of(const char *text)
{
    return (struct view){text, strlen(text)};
}

/* The members' view gets only its size, as the buffer may yet move. */
static bool add_group(struct flat_groups *flat, const struct communicator *group,
                      struct buffer *members)
{
    size_t start = members->size;
    bool ok = put_members(members, group->members, group->member_count);

    flat->groups[flat->group_count++] =
        (struct flat_group){.name = view_of(communicator_name(group)),
                            .members.size = members->size - start,
                            .description = view_of(group->description)};
    return ok;
}

static bool is_listed(const struct flat_groups *flat, const struct communicator *group)
{
    for (size_t i = 0; i < flat->group_count; i++)
        if (flat->groups[i].name.data == communicator_name(group))
            return true;
    return false;
}

static int by_channel(const void *left, const void *right)
{
    const struct segment *a = left, *b = right;

    return ORDER_BY(strcmp(communicator_name(a->communicator), communicator_name(b->communicator)),
                    ORDER(a->kind, b->kind), ORDER(a->peer, b->peer), ORDER(a->place, b->place));
}

bool groups_flatten(struct flat_groups *flat, const struct rank_steps *rank,
                    const struct step_row *row, struct buffer *members)
{
    const struct communicator *previous = NULL;
    bool ok = buffer_grow(members, 0);

    flat->segment_count = MIN(row->segment_count, MAX_SEGMENTS_OF_ROW);
    for (size_t i = 0; i < flat->segment_count; i++)
        flat->segments[i].value = row_segments(rank, row)[i];
    qsort(flat->segments, flat->segment_count, sizeof(*flat->segments), by_channel);
    for (size_t i = 0; i < flat->segment_count; i++) {
        if (flat->segments[i].value.communicator != previous) {
            previous = flat->segments[i].value.communicator;
            ok &= add_group(flat, previous, members);
        }
        flat->segments[i].group = (uint8_t)flat->group_count;
    }
    if (row == &rank->tail)
        TABLE_EACH(communicator, group, &rank->communicators)
            if (flat->group_count < COUNT_OF(flat->groups) && !is_listed(flat, group))
                ok &= add_group(flat, group, members);
    for (size_t i = 0, at = 0; ok && i < flat->group_count; at += flat->groups[i++].members.size)
        flat->groups[i].members.data = (const char *)members->data + at;
    return ok;
}

uint32_t groups_checksum(const struct flat_groups *flat, struct view prefix)
{
    uLong sum = crc32_z(0, (const Bytef *)prefix.data, prefix.size);

    for (size_t i = 0; i < flat->group_count; i++)
        sum = crc32_z(sum, (const Bytef *)flat->groups[i].name.data, flat->groups[i].name.size);
    for (size_t i = 0; i < flat->segment_count; i++) {
        const struct flat_segment *segment = &flat->segments[i];
        const uint32_t channel[] = {segment->group, segment->value.kind, segment->value.peer};

        sum = crc32_z(sum, (const Bytef *)channel, sizeof(channel));
    }
    return (uint32_t)sum;
}

static bool is_share(float share)
{
    return share >= 0 && share <= 1;
}

bool groups_are_sane(const struct flat_groups *flat)
{
    bool sane = true;

    for (size_t i = 0; i < flat->segment_count; i++) {
        const struct segment *segment = &flat->segments[i].value;

        sane &= flat->segments[i].group && flat->segments[i].group <= flat->group_count &&
                segment->kind < SEGMENT_KIND_COUNT && segment->place < MAX_SEGMENTS_OF_CHANNEL &&
                is_span(segment->wait_ns) && is_span(segment->start_ns) &&
                is_span(segment->end_ns) && is_share(segment->start_share) &&
                is_share(segment->end_share);
    }
    return sane;
}

static int by_start(const void *left, const void *right)
{
    const struct segment *a = left, *b = right;

    return ORDER_BY(ORDER(a->start_ns, b->start_ns), ORDER(a->end_ns, b->end_ns),
                    ORDER(a->place, b->place));
}

bool groups_restore_segments(struct flat_groups *flat, struct rank_steps *rank,
                             struct step_row *row)
{
    char name[NAME_BYTES];
    bool ok = true;

    for (size_t i = 0, named = 0; i < flat->segment_count; named = flat->segments[i++].group) {
        const struct flat_segment *segment = &flat->segments[i];

        if (segment->group != named)
            view_to_text(flat->groups[segment->group - 1].name, name, sizeof(name));
        ok &= rank_steps_add_segment(rank, row, &segment->value, name);
    }
    if (row->segment_count)
        qsort((struct segment *)rank->segments.data + row->first_segment, row->segment_count,
              sizeof(struct segment), by_start);
    return ok;
}

/* Reads a number of 32 bits if the text goes on with `mark` and a digit, or else gives `usual`. */
static uint32_t take_number(const char **at, char mark, uint32_t usual)
{
    char *end;

    if (**at != mark || !isdigit((unsigned char)(*at)[1]))
        return usual;
    unsigned long long number = strtoull(*at + 1, &end, 10);
    if (number > UINT32_MAX)
        return usual;
    *at = end;
    return (uint32_t)number;
}

/* Leaves `members` empty if the text is no list, or has more than `limit`. */
static bool parse_members(struct buffer *members, struct view view, size_t limit)
{
    char text[MAX_TEXT_BYTES + 2] = ",";

    view_to_text(view, text + 1, sizeof(text) - 1);
    for (const char *at = text; *at;) {
        const char *start = at;
        uint32_t first = take_number(&at, ',', 0);
        bool has_first = at != start;
        uint32_t last = take_number(&at, '-', first), stride = take_number(&at, '/', 1);

        if (!has_first || last < first || !stride ||
            (last - first) / stride >= limit - BUFFER_COUNT(members, uint32_t)) {
            members->size = 0;
            break;
        }
        size_t count = (size_t)((last - first) / stride) + 1;
        uint32_t *run = buffer_grow(members, count * sizeof(*run));
        if (!run)
            return false;
        for (size_t i = 0; i < count; i++)
            run[i] = first + (uint32_t)i * stride;
    }
    return true;
}

bool groups_restore_members(const struct flat_groups *flat, struct rank_steps *rank, size_t *room)
{
    char name[NAME_BYTES], description[NAME_BYTES];
    struct buffer members = {0};
    bool ok = true;

    for (const struct flat_group *group = flat->groups; group < flat->groups + flat->group_count;
         group++) {
        if (!group->members.size && !group->description.size)
            continue;
        view_to_text(group->name, name, sizeof(name));
        const struct communicator *known = table_find(&rank->communicators, name, strlen(name));
        if (known && known->member_count)
            continue;
        members.size = 0;
        ok &= parse_members(&members, group->members, *room);
        *room -= BUFFER_COUNT(&members, uint32_t);
        view_to_text(group->description, description, sizeof(description));
        ok &= communicators_add_group(rank, name, members.data,
                                      (uint32_t)BUFFER_COUNT(&members, uint32_t), description);
    }
    buffer_free(&members);
    return ok;
}
