/* Writes a rank's steps as a RankSteps message. */
#include "plugin/verdict/steps/codec_private.h"
#include "proto/util/text.h"

/* Rows go into further messages of a trace beyond about this size. */
#define TRACE_MESSAGE_BYTES MIB

struct indexed {
    struct entry entry; /* by the address of `item` */
    const void *item;
    uint32_t index;
};

struct encoder {
    struct wire_writer writer;
    const struct rank_steps *rank;
    struct table contributors, communicators; /* of struct indexed */
};

static uint32_t index_of(struct encoder *encoder, struct table *table, const void *item)
{
    struct indexed *known = table_find(table, &item, sizeof(item));

    if (known)
        return known->index;
    known = table_add(table, &item, sizeof(item), sizeof(*known));
    encoder->writer.is_out_of_memory |= !known;
    if (!known)
        return 0;
    known->item = item;
    known->index = (uint32_t)table_count(table) - 1;
    return known->index;
}

static void write_times(struct wire_writer *writer, unsigned field, const uint64_t *times_ns,
                        size_t count)
{
    size_t begun = writer_begin(writer, field);

    while (count && !times_ns[count - 1])
        count--;
    for (size_t i = 0; i < count; i++)
        writer_varint(writer, times_ns[i]);
    writer_end(writer, begun);
}

static void write_row(struct encoder *encoder, unsigned field, const struct step_row *row)
{
    struct wire_writer *writer = &encoder->writer;
    uint64_t parts_ns[PART_COUNT], shares_ns[SHARE_COUNT];
    size_t begun = writer_begin(writer, field);

    for (int part = 0; part < PART_COUNT; part++)
        parts_ns[part] = (uint64_t)MIN(MAX(row->parts[part], 0), MAX_TIME_NS);
    for (int share = 0; share < SHARE_COUNT; share++)
        shares_ns[share] = whole_ns(row->shares[share]);
    writer_members(writer, &row_layout, row);
    write_times(writer, ROW_PARTS, parts_ns, PART_COUNT);
    write_times(writer, ROW_CATEGORIES, shares_ns, SHARE_COUNT);
    EACH_CONTRIBUTION(item, encoder->rank, row) {
        const struct stored_contribution stored = {
            index_of(encoder, &encoder->contributors, item->contributor), item->type, *item};

        writer_struct(writer, ROW_CONTRIBUTIONS, &contribution_layout, &stored);
    }
    for (uint32_t i = 0; i < row->segment_count; i++) {
        const struct segment *segment = row_segments(encoder->rank, row) + i;
        const struct stored_segment stored = {
            index_of(encoder, &encoder->communicators, segment->communicator), segment->peer + 1,
            *segment};

        writer_struct(writer, ROW_SEGMENTS, &segment_layout, &stored);
    }
    writer_end(writer, begun);
}

static void write_final_state(struct encoder *encoder)
{
    struct wire_writer *writer = &encoder->writer;
    const struct rank_steps *rank = encoder->rank;
    size_t begun = writer_begin(writer, STEPS_FINAL_STATE);

    write_row(encoder, FINAL_TAIL, &rank->tail);
    writer_members(writer, &final_state_layout, rank);
    writer_number(writer, FINAL_WAIT_CATEGORY, rank->wait_share);
    if (rank->exit.kind)
        writer_struct(writer, FINAL_EXIT, &exit_layout, &rank->exit);
    if (rank->worker_exit.kind)
        writer_struct(writer, FINAL_WORKER_EXIT, &exit_layout, &rank->worker_exit);
    writer_end(writer, begun);
}

static void write_contributor(struct wire_writer *writer, const struct contributor *who,
                              bool in_full)
{
    size_t begun = writer_begin(writer, STEPS_CONTRIBUTORS);

    writer_members(writer, in_full || who->site ? &contributor_layout : &brief_contributor_layout,
                   who);
    if (who->site)
        writer_text(writer, CONTRIBUTOR_SITE, who->site);
    if (who->name) {
        writer_text(writer, CONTRIBUTOR_NAME, who->name);
        writer_text(writer, CONTRIBUTOR_DOMAIN, who->domain);
    }
    if (in_full && who->wait.kind)
        writer_struct(writer, CONTRIBUTOR_WAIT, &wait_layout, &who->wait);
    writer_end(writer, begun);
}

static void write_communicator(struct encoder *encoder, const struct communicator *communicator,
                               bool in_full)
{
    struct wire_writer *writer = &encoder->writer;
    size_t begun = writer_begin(writer, STEPS_COMMUNICATORS);

    writer_text(writer, COMMUNICATOR_NAME, communicator_name(communicator));
    writer_members(writer, in_full ? &communicator_layout : &brief_communicator_layout,
                   communicator);
    if (in_full) {
        size_t members_begun = writer_begin(writer, COMMUNICATOR_MEMBERS);

        for (uint32_t i = 0; i < communicator->member_count; i++)
            writer_varint(writer, communicator->members[i]);
        writer_end(writer, members_begun);
        writer_number(writer, COMMUNICATOR_IS_LAST,
                      communicator == encoder->rank->last_communicator);
        for (uint32_t i = 0; i < communicator->operation_count; i++)
            writer_struct(writer, COMMUNICATOR_OPERATIONS, &operation_layout,
                          &communicator->operations[i]);
        for (uint32_t i = 0; i < communicator->departure_count; i++)
            writer_struct(writer, COMMUNICATOR_DEPARTURES, &departure_layout,
                          &communicator->departures[i]);
    }
    writer_end(writer, begun);
}

static void write_facts(struct wire_writer *writer, const struct rank_steps *rank)
{
    for (struct fact fact = {0}; rank_steps_next_fact(rank, &fact);) {
        struct stored_fact stored;

        text_repair(stored.name, sizeof(stored.name), fact.name);
        text_repair(stored.text, sizeof(stored.text), fact.text);
        writer_struct(writer, STEPS_FACTS, &fact_layout, &stored);
    }
}

/* In the order of the rank's tables, which a decoded rank then has too. */
static void index_all(struct encoder *encoder)
{
    TABLE_EACH(contributor, thread, &encoder->rank->threads)
        index_of(encoder, &encoder->contributors, thread);
    TABLE_EACH(contributor, range, &encoder->rank->ranges)
        index_of(encoder, &encoder->contributors, range);
    TABLE_EACH(communicator, communicator, &encoder->rank->communicators)
        index_of(encoder, &encoder->communicators, communicator);
}

bool rank_steps_encode(const struct rank_steps *rank, size_t first, size_t end,
                       bool with_final_state, struct buffer *out)
{
    struct encoder encoder = {.writer.out = out, .rank = rank};
    struct wire_writer *writer = &encoder.writer;
    struct rank_steps head = *rank;

    head.saw_start &= !first;
    writer_struct(writer, STEPS_TRAINER, &trainer_layout, &rank->trainer);
    writer_number(writer, STEPS_VERSION, RANK_STEPS_VERSION);
    writer_members(writer, &rank_layout, &head);
    for (int part = 0; part < PART_COUNT; part++)
        writer_text(writer, STEPS_PARTS, ledger_part_names[part]);
    for (int category = 0; category < CONTRIBUTION_TYPE_COUNT; category++)
        writer_text(writer, STEPS_CATEGORIES, category_names[category]);
    if (with_final_state) {
        index_all(&encoder);
        write_facts(writer, rank);
    }
    for (size_t i = first; i < end; i++)
        write_row(&encoder, STEPS_ROWS, rank_steps_at(rank, i));
    if (with_final_state && !rank->lacks_final_state)
        write_final_state(&encoder);
    TABLE_EACH(indexed, who, &encoder.contributors)
        write_contributor(writer, who->item, with_final_state);
    TABLE_EACH(indexed, communicator, &encoder.communicators)
        write_communicator(&encoder, communicator->item, with_final_state);
    table_clear(&encoder.contributors);
    table_clear(&encoder.communicators);
    return !writer->is_out_of_memory;
}

static size_t estimate_bytes(const struct step_row *row)
{
    return 100 + 14 * (size_t)row->contribution_count + 40 * (size_t)row->segment_count;
}

bool rank_steps_append_to_trace(const struct rank_steps *rank, struct buffer *out)
{
    struct wire_writer writer = {.out = out};
    size_t count = rank_steps_count(rank), end = 0;

    do {
        size_t first = end, begun = writer_begin(&writer, TRACE_RANK_STEPS_FIELD);

        for (size_t bytes = 0; end < count && bytes < TRACE_MESSAGE_BYTES; end++)
            bytes += estimate_bytes(rank_steps_at(rank, end));
        writer.is_out_of_memory |= !rank_steps_encode(rank, first, end, end == count, out);
        writer_end(&writer, begun);
    } while (end < count);
    return !writer.is_out_of_memory;
}
