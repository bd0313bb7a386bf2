/* Flattens a row into plain members, which one function then names, writes or reads. */
#include "plugin/clickhouse/rows.h"

#include "ipc/identity.h"
#include "plugin/clickhouse/group_columns.h"
#include "plugin/clickhouse/standstill_columns.h"
#include "plugin/verdict/steps/codec.h"
#include "plugin/verdict/support.h"

#include <limits.h>

/* Of a step's contributions the longest are kept. */
#define MAX_CONTRIBUTIONS 32
#define NAME_BYTES 96
#define CONTRIBUTION_IS_OWN 0x80

static const char *const part_columns[PART_COUNT] = {
    "running_ns",   "run_queue_ns",  "throttled_ns", "irq_ns",     "page_fault_ns", "swap_ns",
    "reclaim_ns",   "compaction_ns", "io_wait_ns",   "gc_ns",      "data_wait_ns",  "peer_wait_ns",
    "lock_wait_ns", "stopped_ns",    "sleep_ns",     "unknown_ns",
};

struct flat_step {
    struct rankscope_trainer trainer;
    char job[MAX_JOB_BYTES + 1], host[HOST_NAME_MAX + 1], stall_cause[32];
    uint32_t tid;
    struct step_row row;
    float busy_ns, stall_ns;
    uint8_t flags;
    uint32_t layout; /* a checksum of what the elements of the row's arrays stand for */
    struct view share_names;
    size_t share_count;
    struct {
        float ns;
    } shares[MAX_STORED_SHARES];
    struct flat_groups groups;
    size_t contribution_count;
    struct flat_contribution {
        uint8_t type; /* a place in `shares`, or else counted on from their end */
        uint16_t count;
        float ns;
        uint32_t pid, tid, cpu;
        char domain[NAME_BYTES], name[NAME_BYTES];
    } contributions[MAX_CONTRIBUTIONS];
};

static void describe_step(struct codec *codec, struct flat_step *step)
{
    CODEC_TEXT(codec, "job", step->job);
    CODEC_NUMBER(codec, "uid", step->trainer.uid);
    CODEC_NUMBER(codec, "attempt", step->trainer.attempt);
    CODEC_NUMBER(codec, "rank", step->trainer.rank);
    CODEC_NUMBER(codec, "world_size", step->trainer.world_size);
    CODEC_TEXT(codec, "host", step->host);
    CODEC_NUMBER(codec, "pid", step->trainer.pid);
    CODEC_NUMBER(codec, "tid", step->tid);
    CODEC_NUMBER(codec, "step", step->row.number);
    CODEC_NUMBER(codec, "start_ns", step->row.start_ns);
    CODEC_NUMBER(codec, "wall_ns", step->row.wall_ns);
    for (int part = 0; part < PART_COUNT; part++)
        CODEC_NUMBER(codec, part_columns[part], step->row.parts[part]);
    CODEC_NUMBER(codec, "busy_ns", step->busy_ns);
    CODEC_NUMBER(codec, "stall_ns", step->stall_ns);
    CODEC_TEXT(codec, "stall_cause", step->stall_cause);
    CODEC_NUMBER(codec, "kernels", step->row.kernels);
    CODEC_NUMBER(codec, "calls", step->row.calls);
    CODEC_NUMBER(codec, "flags", step->flags);
    CODEC_VIEW(codec, "share_names", step->share_names);
    CODEC_ARRAY(codec, "shares_ns", step->share_count, step->shares, CODEC_NUMBER, ns);
    CODEC_NUMBER(codec, "arrival_ns", step->row.arrival_ns);
    CODEC_NUMBER(codec, "profiled_ns", step->row.profiled_ns);
    CODEC_NUMBER(codec, "hole_ns", step->row.hole_ns);
    CODEC_NUMBER(codec, "progress_ns", step->row.progress_ns);
    CODEC_NUMBER(codec, "effort_ns", step->row.effort_ns);
    CODEC_NUMBER(codec, "layout", step->layout);
    groups_describe(codec, &step->groups);
    CODEC_ARRAY(codec, "lead_types", step->contribution_count, step->contributions, CODEC_NUMBER,
                type);
    CODEC_ARRAY(codec, "lead_ns", step->contribution_count, step->contributions, CODEC_NUMBER, ns);
    CODEC_ARRAY(codec, "lead_counts", step->contribution_count, step->contributions, CODEC_NUMBER,
                count);
    CODEC_ARRAY(codec, "lead_pids", step->contribution_count, step->contributions, CODEC_NUMBER,
                pid);
    CODEC_ARRAY(codec, "lead_tids", step->contribution_count, step->contributions, CODEC_NUMBER,
                tid);
    CODEC_ARRAY(codec, "lead_cpus", step->contribution_count, step->contributions, CODEC_NUMBER,
                cpu);
    CODEC_ARRAY(codec, "lead_domains", step->contribution_count, step->contributions, CODEC_TEXT,
                domain);
    CODEC_ARRAY(codec, "lead_names", step->contribution_count, step->contributions, CODEC_TEXT,
                name);
}

static void keep_contribution(struct flat_step *step, const struct contribution *item)
{
    const struct contributor *who = item->contributor;
    struct flat_contribution *place = &step->contributions[step->contribution_count];

    if (step->contribution_count == MAX_CONTRIBUTIONS) {
        place = step->contributions;
        for (size_t i = 1; i < MAX_CONTRIBUTIONS; i++)
            place = step->contributions[i].ns < place->ns ? &step->contributions[i] : place;
        if (place->ns >= item->ns)
            return;
    }
    step->contribution_count += step->contribution_count < MAX_CONTRIBUTIONS;
    *place = (struct flat_contribution){
        .type = (uint8_t)(item->type | (who->is_own ? CONTRIBUTION_IS_OWN : 0)),
        .count = item->count,
        .ns = item->ns,
        .pid = who->pid,
        .tid = who->tid,
        .cpu = who->cpu};
    text_repair(place->domain, sizeof(place->domain), who->name ? who->domain : "");
    text_repair(place->name, sizeof(place->name), who->name ? who->name : who->comm);
}

/* The cause that took longest, of those that show by themselves. */
static void find_stall(struct flat_step *step)
{
    float causes_ns[CAUSE_COUNT] = {0};
    enum cause most = CAUSE_UNKNOWN;

    for (int share = SHARE_KERNELS + 1; share < SHARE_PEERS; share++) {
        enum cause cause = share_words[share].cause;

        causes_ns[cause] += step->row.shares[share];
        most = causes_ns[cause] > causes_ns[most] ? cause : most;
    }
    step->stall_ns = causes_ns[most];
    snprintf(step->stall_cause, sizeof(step->stall_cause), "%s",
             most ? cause_table[most].name : "");
}

/* The step borrows from `names`, which starts empty. */
static bool flatten_shares(struct flat_step *step, struct buffer *names)
{
    bool ok = true;

    for (int share = 0; share < SHARE_COUNT; share++) {
        step->shares[step->share_count++].ns = step->row.shares[share];
        ok &= (!share || buffer_append(names, ",", 1)) &&
              buffer_append(names, category_names[share], strlen(category_names[share]));
    }
    step->share_names = (struct view){names->data, names->size};
    return ok;
}

static void flatten_step(struct flat_step *step, const struct rank_steps *rank,
                         const struct step_row *row)
{
    *step = (struct flat_step){.trainer = rank->trainer,
                               .tid = rank->tid,
                               .row = *row,
                               .busy_ns = (float)row_busy_ns(row)};
    text_repair(step->job, sizeof(step->job), rank->trainer.job);
    text_repair(step->host, sizeof(step->host), rank->trainer.host);
    step->flags = (uint8_t)(row->is_unsound * ROW_IS_UNSOUND | row->has_gap * ROW_HAS_GAP |
                            rank->lacks_scheduler * ROW_LACKS_SCHEDULER |
                            rank->lacks_memory * ROW_LACKS_MEMORY |
                            (rank->saw_start && row == rank->steps.data) * ROW_IS_FIRST |
                            (rank->has_open_step && row == &rank->tail) * ROW_IS_OPEN |
                            !row->knows_strangers * ROW_LACKS_STRANGERS);
    find_stall(step);
    EACH_CONTRIBUTION(item, rank, row)
        if (!contribution_is_sample(item->type))
            keep_contribution(step, item);
}

bool rows_put_columns(struct buffer *out, enum row_table table)
{
    struct codec codec = {.mode = CODEC_NAME, .out = out};

    describe_step(&codec, &(struct flat_step){0});
    if (table == TABLE_STANDSTILLS)
        standstill_describe(&codec, &(struct flat_standstill){0});
    return !codec.has_failed;
}

bool rows_put_step(struct buffer *out, const struct rank_steps *rank, const struct step_row *row)
{
    struct codec codec = {.mode = CODEC_WRITE, .out = out};
    struct buffer names = {0}, members = {0};
    struct flat_step step;

    flatten_step(&step, rank, row);
    codec.has_failed =
        !flatten_shares(&step, &names) || !groups_flatten(&step.groups, rank, row, &members);
    if (!codec.has_failed) {
        step.layout = groups_checksum(&step.groups, step.share_names);
        describe_step(&codec, &step);
    }
    buffer_free(&names);
    buffer_free(&members);
    return !codec.has_failed;
}

bool rows_put_standstill(struct buffer *out, const struct rank_steps *rank)
{
    struct codec codec = {.mode = CODEC_WRITE, .out = out};
    struct buffer message = {0};
    struct flat_standstill state;

    codec.has_failed =
        !rows_put_step(out, rank, &rank->tail) || !standstill_flatten(&state, rank, &message);
    if (!codec.has_failed)
        standstill_describe(&codec, &state);
    buffer_free(&message);
    return !codec.has_failed;
}

/* Time under a name that this version does not know counts as unseen. */
static enum share share_named(const char *name)
{
    for (enum share share = 0; share < SHARE_COUNT; share++)
        if (!strcmp(category_names[share], name))
            return share;
    return SHARE_UNSEEN;
}

static void learn_shares(struct row_reader *reader, struct view names)
{
    char text[sizeof(reader->share_names)], *rest = text;

    if (names.size == strlen(reader->share_names) &&
        !memcmp(names.data, reader->share_names, names.size))
        return;
    view_to_text(names, reader->share_names, sizeof(reader->share_names));
    memcpy(text, reader->share_names, sizeof(text));
    for (reader->share_count = 0; rest && reader->share_count < MAX_STORED_SHARES;)
        reader->shares[reader->share_count++] = share_named(strsep(&rest, ","));
}

static unsigned type_of(const struct row_reader *reader, const struct flat_contribution *flat)
{
    unsigned stored = flat->type & ~CONTRIBUTION_IS_OWN;

    if (stored < reader->share_count)
        return reader->shares[stored];
    return stored - reader->share_count + SHARE_COUNT;
}

/* Anyone may have written to the table. */
static bool is_sane(const struct row_reader *reader, const struct flat_step *step)
{
    const struct step_row *row = &step->row;
    bool sane = is_time(row->start_ns) && is_time(row->wall_ns) && is_time(row->hole_ns) &&
                is_time(row->progress_ns) && is_span(row->arrival_ns) &&
                is_span(row->profiled_ns) && is_span(row->effort_ns) &&
                step->share_count <= reader->share_count && groups_are_sane(&step->groups);

    for (int part = 0; part < PART_COUNT; part++)
        sane &= is_time(row->parts[part]);
    for (size_t i = 0; i < step->share_count; i++)
        sane &= is_span(step->shares[i].ns);
    for (size_t i = 0; i < step->contribution_count; i++)
        sane &= is_span(step->contributions[i].ns);
    return sane;
}

static bool restore_contributions(const struct row_reader *reader, struct rank_steps *rank,
                                  struct step_row *row, const struct flat_step *step)
{
    bool ok = true;

    for (const struct flat_contribution *flat = step->contributions;
         flat < step->contributions + step->contribution_count; flat++) {
        struct contributor who = {.pid = flat->pid,
                                  .tid = flat->tid,
                                  .cpu = flat->cpu,
                                  .is_own = flat->type & CONTRIBUTION_IS_OWN};
        const struct contribution item = {&who, flat->ns, (uint16_t)type_of(reader, flat),
                                          flat->count};

        if (item.type >= CONTRIBUTION_TYPE_COUNT || contribution_is_sample(item.type))
            continue;
        if (contribution_has_name(item.type)) {
            who.domain = flat->domain;
            who.name = flat->name;
        }
        text_repair(who.comm, sizeof(who.comm), flat->name);
        ok &= rank_steps_add_contribution(rank, row, &item);
    }
    return ok;
}

static bool restore_row(const struct row_reader *reader, struct rank_steps *rank,
                        struct step_row *row, struct flat_step *step)
{
    *row = step->row;
    for (size_t i = 0; i < step->share_count; i++)
        row->shares[reader->shares[i]] += step->shares[i].ns;
    row->is_unsound = step->flags & ROW_IS_UNSOUND;
    row->has_gap = step->flags & ROW_HAS_GAP;
    row->knows_strangers = !(step->flags & ROW_LACKS_STRANGERS);
    rank->tid = step->tid;
    rank->lacks_scheduler |= step->flags & ROW_LACKS_SCHEDULER;
    rank->lacks_memory |= step->flags & ROW_LACKS_MEMORY;
    rank->saw_start |= step->flags & ROW_IS_FIRST;
    rank->first_ns = rank->first_ns ? rank->first_ns : row->start_ns;
    rank->last_ns = row->start_ns + row->wall_ns;
    return restore_contributions(reader, rank, row, step) &&
           groups_restore_segments(&step->groups, rank, row);
}

static bool restore_standstill(const struct row_reader *reader, struct rank_steps *rank,
                               struct flat_step *step, const struct flat_standstill *state)
{
    rank->lacks_final_state = false;
    rank->first_ns = rank->first_ns ? rank->first_ns : step->row.start_ns;
    if (state->message.size)
        return standstill_restore_message(rank, state);
    rank->has_open_step = step->flags & ROW_IS_OPEN;
    return restore_row(reader, rank, &rank->tail, step) && standstill_restore_columns(rank, state);
}

void rows_take(struct row_reader *reader, struct codec *in, enum row_table table)
{
    struct flat_standstill state;
    struct flat_step step = {0};

    describe_step(in, &step);
    if (table != TABLE_STEPS) {
        state = (struct flat_standstill){0};
        standstill_describe(in, &state);
    }
    learn_shares(reader, step.share_names);
    in->has_failed |= !is_sane(reader, &step);
    if (in->has_failed)
        return;
    step.trainer.job = step.job;
    step.trainer.host = step.host;
    struct rank_steps *rank = NULL;
    in->has_failed = reader->find(reader->context, &step.trainer, &step.row, &rank) != 0;
    if (!rank)
        return;
    const struct step_row *last = BUFFER_LAST(&rank->steps, const struct step_row);
    if (last && step.row.start_ns <= last->start_ns)
        return;
    if (table == TABLE_STEPS) {
        struct step_row *row = buffer_grow(&rank->steps, sizeof(*row));

        in->has_failed |= !row || !restore_row(reader, rank, row, &step);
    } else {
        in->has_failed |= !restore_standstill(reader, rank, &step, &state);
    }
    in->has_failed |= !groups_restore_members(&step.groups, rank, &reader->member_room);
}
