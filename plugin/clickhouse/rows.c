/* Flattens a row into plain members, which one function then names, writes or reads. */
#include "plugin/clickhouse/rows.h"

#include "ipc/identity.h"
#include "plugin/verdict/support.h"

#include <limits.h>
#include <math.h>

/* Of a step's contributions the longest are kept, and of a rank's communicators the latest. */
#define MAX_CONTRIBUTIONS 32
#define MAX_COMMUNICATORS 32
#define NAME_BYTES 96

/* Stored rows have these numbers, so a new share or type needs a table that maps them. */
_Static_assert(SHARE_COUNT == 22 && CONTRIBUTION_TYPE_COUNT == 27, "the columns' layout");
#define CONTRIBUTION_IS_OWN 0x80

enum {
    COLLECTIVE_IS_OPEN = 1,
    COLLECTIVE_IS_ASYNC = 2,
    COLLECTIVE_IS_UNNUMBERED = 4,
    COLLECTIVE_IS_LAST = 8,
};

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
    size_t contribution_count;
    struct flat_contribution {
        uint8_t type;
        uint16_t count;
        float ns;
        uint32_t pid, tid, cpu;
        char domain[NAME_BYTES], name[NAME_BYTES];
    } contributions[MAX_CONTRIBUTIONS];
};

struct flat_final_state {
    char name[32];
    int64_t began_ns, saved_ns, exit_ns;
    uint32_t status, signal;
    uint8_t oom_killed;
    struct running_kernel kernel;
    size_t count; /* of `groups`: its communicators */
    struct flat_communicator {
        char comm_name[256];
        struct communicator value;
        uint8_t flags;
    } groups[MAX_COMMUNICATORS];
};

/* A column that has one member of each element. The first of them gives the count. */
#define ARRAY(codec, name, count, elements, CODEC, member)                                         \
    for (size_t i = 0, end = (count) = codec_array(codec, name, count, COUNT_OF(elements));        \
         i < end; i++)                                                                             \
    CODEC(codec, NULL, (elements)[i].member)

static void describe_floats(struct codec *codec, const char *name, float *values, size_t count)
{
    for (size_t i = 0, end = codec_array(codec, name, count, count); i < end; i++)
        CODEC_NUMBER(codec, NULL, values[i]);
}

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
    describe_floats(codec, "shares_ns", step->row.shares, SHARE_COUNT);
    CODEC_NUMBER(codec, "arrival_ns", step->row.arrival_ns);
    describe_floats(codec, "collectives_ns", NULL, 0);
    ARRAY(codec, "lead_types", step->contribution_count, step->contributions, CODEC_NUMBER, type);
    ARRAY(codec, "lead_ns", step->contribution_count, step->contributions, CODEC_NUMBER, ns);
    ARRAY(codec, "lead_counts", step->contribution_count, step->contributions, CODEC_NUMBER, count);
    ARRAY(codec, "lead_pids", step->contribution_count, step->contributions, CODEC_NUMBER, pid);
    ARRAY(codec, "lead_tids", step->contribution_count, step->contributions, CODEC_NUMBER, tid);
    ARRAY(codec, "lead_cpus", step->contribution_count, step->contributions, CODEC_NUMBER, cpu);
    ARRAY(codec, "lead_domains", step->contribution_count, step->contributions, CODEC_TEXT, domain);
    ARRAY(codec, "lead_names", step->contribution_count, step->contributions, CODEC_TEXT, name);
}

static void describe_final_state(struct codec *codec, struct flat_final_state *state)
{
    CODEC_TEXT(codec, "state", state->name);
    CODEC_NUMBER(codec, "began_ns", state->began_ns);
    CODEC_NUMBER(codec, "saved_ns", state->saved_ns);
    CODEC_NUMBER(codec, "exit_ns", state->exit_ns);
    CODEC_NUMBER(codec, "exit_status", state->status);
    CODEC_NUMBER(codec, "exit_signal", state->signal);
    CODEC_NUMBER(codec, "oom_killed", state->oom_killed);
    CODEC_TEXT(codec, "kernel", state->kernel.name);
    CODEC_NUMBER(codec, "kernel_since_ns", state->kernel.since_ns);
    CODEC_NUMBER(codec, "kernel_until_ns", state->kernel.until_ns);
    CODEC_NUMBER(codec, "kernel_device", state->kernel.device_id);
    CODEC_NUMBER(codec, "kernel_stream", state->kernel.stream_id);
    ARRAY(codec, "communicators", state->count, state->groups, CODEC_TEXT, comm_name);
    ARRAY(codec, "collective_names", state->count, state->groups, CODEC_TEXT,
          value.current.call.name);
    ARRAY(codec, "collective_seqs", state->count, state->groups, CODEC_NUMBER, value.current.seq);
    ARRAY(codec, "collective_last_seqs", state->count, state->groups, CODEC_NUMBER, value.last_seq);
    ARRAY(codec, "collective_since_ns", state->count, state->groups, CODEC_NUMBER,
          value.current.start_ns);
    ARRAY(codec, "collective_until_ns", state->count, state->groups, CODEC_NUMBER,
          value.current.end_ns);
    ARRAY(codec, "collective_flags", state->count, state->groups, CODEC_NUMBER, flags);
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
    snprintf(step->stall_cause, sizeof(step->stall_cause), "%s", most ? cause_names[most] : "");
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
                            (rank->has_open_step && row == &rank->tail) * ROW_IS_OPEN);
    find_stall(step);
    EACH_CONTRIBUTION(item, rank, row)
        keep_contribution(step, item);
}

static void keep_communicator(struct flat_final_state *state, const struct communicator *group,
                              bool is_last)
{
    struct flat_communicator *place = &state->groups[state->count];

    if (state->count == MAX_COMMUNICATORS) {
        place = state->groups;
        for (size_t i = 1; i < MAX_COMMUNICATORS; i++)
            if (state->groups[i].value.current.end_ns < place->value.current.end_ns)
                place = &state->groups[i];
        if (place->value.current.end_ns >= group->current.end_ns)
            return;
    }
    state->count += state->count < MAX_COMMUNICATORS;
    place->value = *group;
    place->flags =
        (uint8_t)(group->current.is_open * COLLECTIVE_IS_OPEN |
                  group->current.is_async * COLLECTIVE_IS_ASYNC |
                  group->is_unnumbered * COLLECTIVE_IS_UNNUMBERED | is_last * COLLECTIVE_IS_LAST);
    text_repair(place->comm_name, sizeof(place->comm_name), table_key(group));
}

/* Ranks in a rare state are the ones to look at. */
static const char *state_of(const struct rank_steps *rank)
{
    enum share most = SHARE_UNSEEN;

    if (rank->exit.kind)
        return rank_steps_has_died(rank) ? "died" : "exited";
    for (enum share share = 0; share < SHARE_COUNT; share++)
        most = rank->tail.shares[share] > rank->tail.shares[most] ? share : most;
    if (rank->running_kernel.since_ns && most != SHARE_STOPPED)
        return "kernel";
    if (most == SHARE_PEERS)
        return "collective";
    return most == SHARE_WORK ? "running" : cause_names[share_words[most].cause];
}

static void flatten_final_state(struct flat_final_state *state, const struct rank_steps *rank)
{
    *state = (struct flat_final_state){
        .began_ns = rank->began_ns,
        .saved_ns = rank->saved_ns,
        .exit_ns = rank->exit.end_ns,
        .status = rank->exit.status,
        .signal = rank->exit.signal,
        .oom_killed = rank->exit.oom_killed,
        .kernel = rank->running_kernel,
    };
    snprintf(state->name, sizeof(state->name), "%s", state_of(rank));
    TABLE_EACH(communicator, group, &rank->communicators)
        keep_communicator(state, group, group == rank->last_communicator);
}

bool rows_put_columns(struct buffer *out, enum row_table table)
{
    struct codec codec = {.mode = CODEC_NAME, .out = out};

    describe_step(&codec, &(struct flat_step){0});
    if (table == TABLE_STANDSTILLS)
        describe_final_state(&codec, &(struct flat_final_state){0});
    return !codec.has_failed;
}

bool rows_put_step(struct buffer *out, const struct rank_steps *rank, const struct step_row *row)
{
    struct codec codec = {.mode = CODEC_WRITE, .out = out};
    struct flat_step step;

    flatten_step(&step, rank, row);
    describe_step(&codec, &step);
    return !codec.has_failed;
}

bool rows_put_standstill(struct buffer *out, const struct rank_steps *rank)
{
    struct codec codec = {
        .mode = CODEC_WRITE, .out = out, .has_failed = !rows_put_step(out, rank, &rank->tail)};
    struct flat_final_state state;

    flatten_final_state(&state, rank);
    describe_final_state(&codec, &state);
    return !codec.has_failed;
}

static bool is_time(int64_t ns)
{
    return ns >= 0 && ns <= MAX_TIME_NS;
}

static bool are_times(const float *values, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (!(fabsf(values[i]) < 1e16F))
            return false;
    return true;
}

/* Anyone may have written to the table. */
static bool is_sane(const struct flat_step *step, const struct flat_final_state *state)
{
    const int64_t times[] = {step->row.start_ns,    step->row.wall_ns, state->began_ns,
                             state->saved_ns,       state->exit_ns,    state->kernel.since_ns,
                             state->kernel.until_ns};
    bool sane = are_times(step->row.shares, SHARE_COUNT) && are_times(&step->row.arrival_ns, 1);

    for (size_t i = 0; i < COUNT_OF(times); i++)
        sane &= is_time(times[i]);
    for (int part = 0; part < PART_COUNT; part++)
        sane &= is_time(step->row.parts[part]);
    for (size_t i = 0; i < step->contribution_count; i++)
        sane &= (step->contributions[i].type & ~CONTRIBUTION_IS_OWN) < CONTRIBUTION_TYPE_COUNT &&
                are_times(&step->contributions[i].ns, 1);
    for (size_t i = 0; i < state->count; i++)
        sane &= is_time(state->groups[i].value.current.start_ns) &&
                is_time(state->groups[i].value.current.end_ns);
    return sane;
}

static bool restore_row(struct rank_steps *rank, struct step_row *row, const struct flat_step *step)
{
    bool ok = true;

    *row = step->row;
    row->is_unsound = step->flags & ROW_IS_UNSOUND;
    row->has_gap = step->flags & ROW_HAS_GAP;
    row->knows_strangers = true;
    for (const struct flat_contribution *flat = step->contributions;
         flat < step->contributions + step->contribution_count; flat++) {
        struct contributor who = {.pid = flat->pid,
                                  .tid = flat->tid,
                                  .cpu = flat->cpu,
                                  .is_own = flat->type & CONTRIBUTION_IS_OWN};
        const struct contribution item = {&who, flat->ns, flat->type & ~CONTRIBUTION_IS_OWN,
                                          flat->count};

        if (item.type == CONTRIBUTION_RANGE) {
            who.domain = flat->domain;
            who.name = flat->name;
        }
        text_repair(who.comm, sizeof(who.comm), flat->name);
        ok &= rank_steps_add_contribution(rank, row, &item);
    }
    rank->tid = step->tid;
    rank->lacks_scheduler |= step->flags & ROW_LACKS_SCHEDULER;
    rank->lacks_memory |= step->flags & ROW_LACKS_MEMORY;
    rank->saw_start |= step->flags & ROW_IS_FIRST;
    rank->first_ns = rank->first_ns ? rank->first_ns : row->start_ns;
    rank->last_ns = row->start_ns + row->wall_ns;
    return ok;
}

static void restore_final_state(struct rank_steps *rank, const struct flat_final_state *state)
{
    rank->lacks_final_state = false;
    rank->began_ns = state->began_ns;
    rank->saved_ns = state->saved_ns;
    rank->running_kernel = state->kernel;
    rank->exit = (activity_t){.kind = state->exit_ns ? RANKSCOPE_EXIT : 0,
                              .end_ns = state->exit_ns,
                              .status = state->status,
                              .signal = state->signal,
                              .oom_killed = state->oom_killed};
    for (const struct flat_communicator *flat = state->groups; flat < state->groups + state->count;
         flat++) {
        struct communicator group = flat->value;

        group.current.is_open = flat->flags & COLLECTIVE_IS_OPEN;
        group.current.is_async = flat->flags & COLLECTIVE_IS_ASYNC;
        group.is_unnumbered = flat->flags & COLLECTIVE_IS_UNNUMBERED;
        rank_steps_set_communicator(rank, flat->comm_name, &group,
                                    flat->flags & COLLECTIVE_IS_LAST);
    }
}

void rows_take(struct codec *in, enum row_table table,
               struct rank_steps *(*find)(void *context, const struct rankscope_trainer *trainer),
               void *context)
{
    struct flat_final_state state = {0};
    struct flat_step step = {0};

    describe_step(in, &step);
    if (table == TABLE_STANDSTILLS)
        describe_final_state(in, &state);
    step.trainer.job = step.job;
    step.trainer.host = step.host;
    struct rank_steps *rank =
        !in->has_failed && is_sane(&step, &state) ? find(context, &step.trainer) : NULL;
    in->has_failed |= !rank;
    if (!rank || (rank_steps_count(rank) &&
                  step.row.start_ns <= rank_steps_at(rank, rank_steps_count(rank) - 1)->start_ns))
        return;
    struct step_row *row =
        table == TABLE_STEPS ? buffer_grow(&rank->steps, sizeof(*row)) : &rank->tail;
    in->has_failed |= !row || !restore_row(rank, row, &step);
    if (table == TABLE_STEPS)
        return;
    rank->has_open_step = step.flags & ROW_IS_OPEN;
    restore_final_state(rank, &state);
}
