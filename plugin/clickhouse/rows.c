/* A row is flattened into plain members, which one function describes for every direction. */
#include "plugin/clickhouse/rows.h"

#include "ipc/identity.h"
#include "plugin/verdict/private.h"

#include <limits.h>
#include <math.h>

/* Of a step's leads the longest are kept, and of a rank's communicators the latest. */
#define MAX_LEADS 32
#define MAX_COMMUNICATORS 32
#define NAME_BYTES 96

/* Stored rows have these numbers, so a new share or lead needs a table that maps them. */
_Static_assert(SHARE_COUNT == 22 && LEAD_TYPE_COUNT == 27 && PILES == 8, "the columns' layout");
#define LEAD_IS_OWN 0x80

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
    size_t lead_count;
    struct flat_lead {
        uint8_t type;
        uint16_t count;
        float ns;
        uint32_t pid, tid, cpu;
        char domain[NAME_BYTES], name[NAME_BYTES];
    } leads[MAX_LEADS];
};

struct flat_ending {
    char state[32];
    int64_t began_ns, saved_ns, exit_ns;
    uint32_t status, signal;
    uint8_t oom_killed;
    struct running_kernel kernel;
    size_t channel_count;
    struct flat_channel {
        char communicator[256];
        struct channel channel;
        uint8_t flags;
    } channels[MAX_COMMUNICATORS];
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
    describe_floats(codec, "collectives_ns", step->row.collectives_ns, PILES);
    ARRAY(codec, "lead_types", step->lead_count, step->leads, CODEC_NUMBER, type);
    ARRAY(codec, "lead_ns", step->lead_count, step->leads, CODEC_NUMBER, ns);
    ARRAY(codec, "lead_counts", step->lead_count, step->leads, CODEC_NUMBER, count);
    ARRAY(codec, "lead_pids", step->lead_count, step->leads, CODEC_NUMBER, pid);
    ARRAY(codec, "lead_tids", step->lead_count, step->leads, CODEC_NUMBER, tid);
    ARRAY(codec, "lead_cpus", step->lead_count, step->leads, CODEC_NUMBER, cpu);
    ARRAY(codec, "lead_domains", step->lead_count, step->leads, CODEC_TEXT, domain);
    ARRAY(codec, "lead_names", step->lead_count, step->leads, CODEC_TEXT, name);
}

static void describe_ending(struct codec *codec, struct flat_ending *ending)
{
    CODEC_TEXT(codec, "state", ending->state);
    CODEC_NUMBER(codec, "began_ns", ending->began_ns);
    CODEC_NUMBER(codec, "saved_ns", ending->saved_ns);
    CODEC_NUMBER(codec, "exit_ns", ending->exit_ns);
    CODEC_NUMBER(codec, "exit_status", ending->status);
    CODEC_NUMBER(codec, "exit_signal", ending->signal);
    CODEC_NUMBER(codec, "oom_killed", ending->oom_killed);
    CODEC_TEXT(codec, "kernel", ending->kernel.name);
    CODEC_NUMBER(codec, "kernel_since_ns", ending->kernel.since_ns);
    CODEC_NUMBER(codec, "kernel_until_ns", ending->kernel.until_ns);
    CODEC_NUMBER(codec, "kernel_device", ending->kernel.device_id);
    CODEC_NUMBER(codec, "kernel_stream", ending->kernel.stream_id);
    ARRAY(codec, "communicators", ending->channel_count, ending->channels, CODEC_TEXT,
          communicator);
    ARRAY(codec, "collective_names", ending->channel_count, ending->channels, CODEC_TEXT,
          channel.name);
    ARRAY(codec, "collective_seqs", ending->channel_count, ending->channels, CODEC_NUMBER,
          channel.seq);
    ARRAY(codec, "collective_last_seqs", ending->channel_count, ending->channels, CODEC_NUMBER,
          channel.last_seq);
    ARRAY(codec, "collective_since_ns", ending->channel_count, ending->channels, CODEC_NUMBER,
          channel.since_ns);
    ARRAY(codec, "collective_until_ns", ending->channel_count, ending->channels, CODEC_NUMBER,
          channel.until_ns);
    ARRAY(codec, "collective_flags", ending->channel_count, ending->channels, CODEC_NUMBER, flags);
}

static void keep_lead(struct flat_step *step, const struct lead *lead)
{
    const struct actor *actor = lead->actor;
    struct flat_lead *place = &step->leads[step->lead_count];

    if (step->lead_count == MAX_LEADS) {
        place = step->leads;
        for (size_t i = 1; i < MAX_LEADS; i++)
            place = step->leads[i].ns < place->ns ? &step->leads[i] : place;
        if (place->ns >= lead->ns)
            return;
    }
    step->lead_count += step->lead_count < MAX_LEADS;
    *place = (struct flat_lead){.type = (uint8_t)(lead->type | (actor->is_own ? LEAD_IS_OWN : 0)),
                                .count = lead->count,
                                .ns = lead->ns,
                                .pid = actor->pid,
                                .tid = actor->tid,
                                .cpu = actor->cpu};
    text_repair(place->domain, sizeof(place->domain), actor->name ? actor->domain : "");
    text_repair(place->name, sizeof(place->name), actor->name ? actor->name : actor->comm);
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

static void flatten_step(struct flat_step *step, const struct account *account,
                         const struct step_row *row)
{
    *step = (struct flat_step){.trainer = account->trainer,
                               .tid = account->tid,
                               .row = *row,
                               .busy_ns = (float)row_busy_ns(row)};
    text_repair(step->job, sizeof(step->job), account->trainer.job);
    text_repair(step->host, sizeof(step->host), account->trainer.host);
    step->flags = (uint8_t)(row->is_unsound * ROW_IS_UNSOUND | row->has_gap * ROW_HAS_GAP |
                            account->lacks_scheduler * ROW_LACKS_SCHEDULER |
                            account->lacks_memory * ROW_LACKS_MEMORY |
                            (account->saw_start && row == account->steps.data) * ROW_IS_FIRST |
                            (account->has_open_step && row == &account->tail) * ROW_IS_OPEN);
    find_stall(step);
    EACH_LEAD(lead, account, row)
        keep_lead(step, lead);
}

static void keep_channel(struct flat_ending *ending, const struct channel *channel, bool is_last)
{
    struct flat_channel *place = &ending->channels[ending->channel_count];

    if (ending->channel_count == MAX_COMMUNICATORS) {
        place = ending->channels;
        for (size_t i = 1; i < MAX_COMMUNICATORS; i++)
            if (ending->channels[i].channel.until_ns < place->channel.until_ns)
                place = &ending->channels[i];
        if (place->channel.until_ns >= channel->until_ns)
            return;
    }
    ending->channel_count += ending->channel_count < MAX_COMMUNICATORS;
    place->channel = *channel;
    place->flags =
        (uint8_t)(channel->is_open * COLLECTIVE_IS_OPEN | channel->is_async * COLLECTIVE_IS_ASYNC |
                  channel->is_unnumbered * COLLECTIVE_IS_UNNUMBERED | is_last * COLLECTIVE_IS_LAST);
    text_repair(place->communicator, sizeof(place->communicator), table_key(channel));
}

/* Ranks in a rare state are the ones to look at. */
static const char *state_of(const struct account *account)
{
    enum share most = SHARE_UNSEEN;

    if (account->exit.kind)
        return account->exit.signal || account->exit.status ? "died" : "exited";
    for (enum share share = 0; share < SHARE_COUNT; share++)
        most = account->tail.shares[share] > account->tail.shares[most] ? share : most;
    if (account->running_kernel.since_ns && most != SHARE_STOPPED)
        return "kernel";
    return most == SHARE_PEERS  ? "collective"
           : most == SHARE_WORK ? "running"
                                : cause_names[share_words[most].cause];
}

static void flatten_ending(struct flat_ending *ending, const struct account *account)
{
    *ending = (struct flat_ending){
        .began_ns = account->began_ns,
        .saved_ns = account->saved_ns,
        .exit_ns = account->exit.end_ns,
        .status = account->exit.status,
        .signal = account->exit.signal,
        .oom_killed = account->exit.oom_killed,
        .kernel = account->running_kernel,
    };
    snprintf(ending->state, sizeof(ending->state), "%s", state_of(account));
    TABLE_EACH(channel, channel, &account->channels)
        keep_channel(ending, channel, channel == account->last_channel);
}

bool rows_put_columns(struct buffer *out, enum row_table table)
{
    struct codec codec = {.mode = CODEC_NAME, .out = out};

    describe_step(&codec, &(struct flat_step){0});
    if (table == TABLE_STANDSTILLS)
        describe_ending(&codec, &(struct flat_ending){0});
    return !codec.has_failed;
}

bool rows_put_step(struct buffer *out, const struct account *account, const struct step_row *row)
{
    struct codec codec = {.mode = CODEC_WRITE, .out = out};
    struct flat_step step;

    flatten_step(&step, account, row);
    describe_step(&codec, &step);
    return !codec.has_failed;
}

bool rows_put_standstill(struct buffer *out, const struct account *account)
{
    struct codec codec = {.mode = CODEC_WRITE,
                          .out = out,
                          .has_failed = !rows_put_step(out, account, &account->tail)};
    struct flat_ending ending;

    flatten_ending(&ending, account);
    describe_ending(&codec, &ending);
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
static bool is_sane(const struct flat_step *step, const struct flat_ending *ending)
{
    const int64_t times[] = {step->row.start_ns,     step->row.wall_ns, ending->began_ns,
                             ending->saved_ns,       ending->exit_ns,   ending->kernel.since_ns,
                             ending->kernel.until_ns};
    bool sane = are_times(step->row.shares, SHARE_COUNT) &&
                are_times(step->row.collectives_ns, PILES) && are_times(&step->row.arrival_ns, 1);

    for (size_t i = 0; i < COUNT_OF(times); i++)
        sane &= is_time(times[i]);
    for (int part = 0; part < PART_COUNT; part++)
        sane &= is_time(step->row.parts[part]);
    for (size_t i = 0; i < step->lead_count; i++)
        sane &= (step->leads[i].type & ~LEAD_IS_OWN) < LEAD_TYPE_COUNT &&
                are_times(&step->leads[i].ns, 1);
    for (size_t i = 0; i < ending->channel_count; i++)
        sane &= is_time(ending->channels[i].channel.since_ns) &&
                is_time(ending->channels[i].channel.until_ns);
    return sane;
}

static bool restore_row(struct account *account, struct step_row *row, const struct flat_step *step)
{
    bool fits = true;

    *row = step->row;
    row->is_unsound = step->flags & ROW_IS_UNSOUND;
    row->has_gap = step->flags & ROW_HAS_GAP;
    row->knows_strangers = true;
    for (const struct flat_lead *flat = step->leads; flat < step->leads + step->lead_count;
         flat++) {
        struct actor actor = {.pid = flat->pid,
                              .tid = flat->tid,
                              .cpu = flat->cpu,
                              .is_own = flat->type & LEAD_IS_OWN};
        const struct lead lead = {&actor, flat->ns, flat->type & ~LEAD_IS_OWN, flat->count};

        if (lead.type == LEAD_RANGE) {
            actor.domain = flat->domain;
            actor.name = flat->name;
        }
        text_repair(actor.comm, sizeof(actor.comm), flat->name);
        fits &= account_add_lead(account, row, &lead);
    }
    account->tid = step->tid;
    account->lacks_scheduler |= step->flags & ROW_LACKS_SCHEDULER;
    account->lacks_memory |= step->flags & ROW_LACKS_MEMORY;
    account->saw_start |= step->flags & ROW_IS_FIRST;
    account->first_ns = account->first_ns ? account->first_ns : row->start_ns;
    account->last_ns = row->start_ns + row->wall_ns;
    return fits;
}

static void restore_ending(struct account *account, const struct flat_ending *ending)
{
    account->lacks_ending = false;
    account->began_ns = ending->began_ns;
    account->saved_ns = ending->saved_ns;
    account->running_kernel = ending->kernel;
    account->exit = (activity_t){.kind = ending->exit_ns ? RANKSCOPE_EXIT : 0,
                                 .end_ns = ending->exit_ns,
                                 .status = ending->status,
                                 .signal = ending->signal,
                                 .oom_killed = ending->oom_killed};
    for (const struct flat_channel *flat = ending->channels;
         flat < ending->channels + ending->channel_count; flat++) {
        struct channel channel = flat->channel;

        channel.is_open = flat->flags & COLLECTIVE_IS_OPEN;
        channel.is_async = flat->flags & COLLECTIVE_IS_ASYNC;
        channel.is_unnumbered = flat->flags & COLLECTIVE_IS_UNNUMBERED;
        account_set_channel(account, flat->communicator, &channel,
                            flat->flags & COLLECTIVE_IS_LAST);
    }
}

void rows_take(struct codec *in, enum row_table table,
               struct account *(*find)(void *context, const struct rankscope_trainer *trainer),
               void *context)
{
    struct flat_ending ending = {0};
    struct flat_step step = {0};
    struct account *account;
    struct step_row *row;

    describe_step(in, &step);
    if (table == TABLE_STANDSTILLS)
        describe_ending(in, &ending);
    step.trainer.job = step.job;
    step.trainer.host = step.host;
    account = !in->has_failed && is_sane(&step, &ending) ? find(context, &step.trainer) : NULL;
    in->has_failed |= !account;
    if (!account ||
        (account_step_count(account) &&
         step.row.start_ns <= account_step(account, account_step_count(account) - 1)->start_ns))
        return;
    row = table == TABLE_STEPS ? buffer_grow(&account->steps, sizeof(*row)) : &account->tail;
    in->has_failed |= !row || !restore_row(account, row, &step);
    if (table == TABLE_STEPS)
        return;
    account->has_open_step = step.flags & ROW_IS_OPEN;
    restore_ending(account, &ending);
}
