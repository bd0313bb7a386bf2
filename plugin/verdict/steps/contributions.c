/* Records which threads delayed or woke the training thread, and what those were doing. */
#include "plugin/verdict/steps/rank_steps_builder.h"

#define LONG_WAIT_NS (200 * MS_NS)
/* A thread that wants the GIL waits for one switch interval, 5 ms by default, before it asks. */
#define MIN_TIMEOUT_NS (900 * US_NS)
#define MAX_TIMEOUT_NS (110 * MS_NS)
/* A contribution below this share of its step is dropped. */
#define LEAST_SHARE 0.004

/* As rank_steps_get_thread(). A record names up to 66 threads, nearly always the same few. */
static inline struct contributor *get_thread(struct rank_steps_builder *builder, uint32_t pid,
                                             uint32_t tid, const char *comm)
{
    struct contributor **recent = &builder->recent[tid % COUNT_OF(builder->recent)];

    if (!*recent || (*recent)->tid != tid || (*recent)->pid != pid ||
        (comm && *comm && strcmp(comm, (*recent)->comm) != 0))
        *recent = rank_steps_get_thread(builder->rank, pid, tid, comm);
    return *recent;
}

struct contributor *contributions_own_thread(struct rank_steps_builder *builder,
                                             const activity_t *record)
{
    const char *comm = record->kind == RANKSCOPE_SAMPLE ? NULL : record->comm;
    struct contributor *thread = get_thread(builder, record->pid, record->tid, comm), *process;

    if (thread && !thread->is_own) {
        thread->is_own = true;
        process = rank_steps_get_thread(builder->rank, record->pid, record->pid, NULL);
        if (process)
            process->is_own = true;
    }
    return thread;
}

static struct contribution *begin_contribution(struct rank_steps_builder *builder,
                                               struct contributor *who, unsigned type)
{
    struct buffer *contributions = &builder->rank->contributions;
    size_t count = BUFFER_COUNT(contributions, struct contribution);
    struct contribution *item =
        count < UINT32_MAX ? buffer_grow(contributions, sizeof(*item)) : NULL;

    builder->is_out_of_memory |= !item;
    if (item) {
        *item = (struct contribution){.contributor = who, .type = (uint16_t)type};
        who->contributions[type] = (uint32_t)count;
    }
    return item;
}

static inline void add_contribution(struct rank_steps_builder *builder, struct contributor *who,
                                    unsigned type, int64_t ns)
{
    const struct buffer *contributions = &builder->rank->contributions;

    if (!who || (ns <= 0 && type != CONTRIBUTION_RANGE))
        return;
    size_t at = who->contributions[type];
    struct contribution *item =
        at >= builder->first_contribution && at < BUFFER_COUNT(contributions, struct contribution)
            ? (struct contribution *)contributions->data + at
            : NULL;
    if (!item || item->contributor != who || item->type != type)
        item = begin_contribution(builder, who, type);
    if (item) {
        item->ns += (float)ns;
        item->count += item->count < UINT16_MAX;
    }
}

void contributions_keep_text(struct rank_steps_builder *builder, char **place, const char *text)
{
    if (text && *text)
        builder->is_out_of_memory |= !text_replace(place, text);
}

static void add_own_wait(struct rank_steps_builder *builder, const activity_t *record,
                         int64_t asleep_ns)
{
    struct step_extras *seen = &builder->seen;
    enum ledger_part range = ledger_range_of_sleep(&builder->ledger, record);
    struct contributor *waker =
        record->waker_tid
            ? get_thread(builder, record->waker_pid, record->waker_tid, record->waker_comm)
            : NULL;

    if (waker)
        waker->last_ns = record->end_ns;
    if (record->nested) {
        seen->paging_ns += record->start_ns < builder->fault_until_ns ? asleep_ns : 0;
        return;
    }
    if (record->state != RANKSCOPE_SLEEPING && record->state != RANKSCOPE_BLOCKED)
        return;
    if (record->kind == RANKSCOPE_OFF_CPU && record->on_lock && !record->waker_tid &&
        asleep_ns >= MIN_TIMEOUT_NS && asleep_ns <= MAX_TIMEOUT_NS)
        seen->timeouts_ns[range == PART_RUNNING ? PART_LOCK_WAIT : range] += asleep_ns;
    if (range == PART_DATA_WAIT)
        add_contribution(builder, waker, CONTRIBUTION_FED, asleep_ns);
    if (range != PART_RUNNING)
        return;
    if (record->kind == RANKSCOPE_OFF_CPU)
        device_add_wait(builder, record);
    if (record->start_ns < builder->api_until_ns)
        *(record->on_lock || record->state == RANKSCOPE_BLOCKED ? &seen->api_lock_ns
                                                                : &seen->api_sleep_ns) += asleep_ns;
    else if (record->state == RANKSCOPE_BLOCKED)
        seen->uninterruptible_ns += asleep_ns;
    else
        add_contribution(builder, waker, CONTRIBUTION_WOKE, asleep_ns);
}

static void add_other_wait(struct rank_steps_builder *builder, struct contributor *thread,
                           const activity_t *record, const struct off_cpu_phases *phases)
{
    add_contribution(builder, thread, SHARE_THROTTLED, phases->throttled_ns);
    if (record->state == RANKSCOPE_STOPPED || (record->state == RANKSCOPE_IO && !record->nested))
        add_contribution(builder, thread, record->state == RANKSCOPE_IO ? SHARE_IO : SHARE_STOPPED,
                         phases->blocked_ns);
    if (record->kind != RANKSCOPE_OFF_CPU)
        return;
    if (record->on_timer && record->tid == record->pid)
        add_contribution(builder, thread, SHARE_SLEEP, phases->blocked_ns);
    if (thread->back_ns)
        add_contribution(builder, thread, SHARE_WORK, record->start_ns - thread->back_ns);
    thread->back_ns = record->end_ns;
}

/* Where the ledger counts a sleep of the training thread, unless a stall or a device takes it. */
static enum share share_of_wait(const struct rank_steps_builder *builder, const activity_t *record)
{
    enum ledger_part range = ledger_range_of_sleep(&builder->ledger, record);

    if (record->state == RANKSCOPE_IO)
        return SHARE_IO;
    if (range == PART_DATA_WAIT)
        return SHARE_DATA;
    if (range == PART_PEER_WAIT)
        return SHARE_PEERS;
    if (record->start_ns < builder->api_until_ns)
        return SHARE_IN_API;
    return record->on_lock || record->state == RANKSCOPE_BLOCKED ? SHARE_LOCK : SHARE_SLEEP;
}

void contributions_add_launching(struct rank_steps_builder *builder, enum share share, int64_t ns)
{
    struct rank_steps *rank = builder->rank;

    if (ns > 0)
        add_contribution(builder, get_thread(builder, rank->trainer.pid, rank->tid, NULL), share,
                         ns);
}

void contributions_add_off_cpu(struct rank_steps_builder *builder, const activity_t *record)
{
    struct off_cpu_phases phases = off_cpu_phases_of(record);
    struct contributor *thread = contributions_own_thread(builder, record);
    bool is_training = record->tid == builder->rank->tid;
    bool is_on_path = is_training || ledger_follows(&builder->ledger, record);

    if (!thread)
        return;
    if (is_on_path) {
        add_own_wait(builder, record, phases.blocked_ns);
        thread->back_ns = 0;
    } else {
        add_other_wait(builder, thread, record, &phases);
    }
    for (uint32_t i = 0; i < record->holder_count; i++) {
        const struct rankscope_holder *held = &record->holders[i];
        struct contributor *holder =
            held->pid ? get_thread(builder, held->pid, held->pid, held->comm) : NULL;
        int64_t held_ns = (int64_t)MIN(held->held_ns, (uint64_t)phases.run_delay_ns);

        if (holder && record->kind == RANKSCOPE_OFF_CPU)
            holder->cpu = record->cpu;
        if (is_on_path) {
            add_contribution(builder, holder, CONTRIBUTION_HELD_CPU, held_ns);
        } else if (holder && !holder->is_own) {
            add_contribution(builder, holder, CONTRIBUTION_HELD_WORKER, held_ns);
            add_contribution(builder, thread, SHARE_FOREIGN_CPU, held_ns);
        }
    }
    if (record->kind == RANKSCOPE_OFF_CPU && record->end_ns - record->start_ns >= LONG_WAIT_NS) {
        thread->wait = (activity_t){.kind = record->kind,
                                    .start_ns = record->start_ns,
                                    .end_ns = record->end_ns,
                                    .state = record->state,
                                    .on_lock = record->on_lock,
                                    .on_timer = record->on_timer,
                                    .unfinished = record->unfinished};
        contributions_keep_text(builder, &thread->native_stack, record->kernel_stack);
        if (is_training)
            builder->rank->wait_share = share_of_wait(builder, record);
    }
}

void contributions_add_stall(struct rank_steps_builder *builder, const activity_t *record)
{
    static const enum share shares[KIND_COUNT] = {
        [RANKSCOPE_PAGE_FAULT] = SHARE_MAJOR_FAULTS,
        [RANKSCOPE_SWAP] = SHARE_SWAP,
        [RANKSCOPE_RECLAIM] = SHARE_RECLAIM,
        [RANKSCOPE_COMPACTION] = SHARE_COMPACTION,
        [RANKSCOPE_IRQ] = SHARE_IRQ,
    };
    uint32_t kind = record->kind == RANKSCOPE_SUM ? record->of : record->kind;
    int64_t ns = (int64_t)MIN(record->own_ns, (uint64_t)(record->end_ns - record->start_ns));

    if (kind >= KIND_COUNT || !shares[kind])
        return;
    if (record->tid != builder->rank->tid && !ledger_follows(&builder->ledger, record))
        add_contribution(builder, contributions_own_thread(builder, record), shares[kind], ns);
    else if (record->kind == RANKSCOPE_PAGE_FAULT)
        builder->fault_until_ns = record->end_ns;
}

void contributions_add_range(struct rank_steps_builder *builder, const activity_t *record)
{
    if (record->tid != builder->rank->tid) {
        struct contributor *thread = contributions_own_thread(builder, record);

        if (thread)
            thread->has_open_range = record->unfinished;
        return;
    }
    struct contributor *range = rank_steps_get_range(builder->rank, record->domain, record->name);
    if (range)
        range->last_ns = MAX(range->last_ns, record->end_ns);
    if (!strcmp(record->domain, DOMAIN_LOADER))
        builder->rank->loaded_ns = MAX(builder->rank->loaded_ns, record->end_ns);
    add_contribution(builder, range, CONTRIBUTION_RANGE, record->end_ns - record->start_ns);
}

void contributions_add_device_phases(struct rank_steps_builder *builder)
{
    const struct buffer *all = &builder->rank->contributions;
    size_t end = BUFFER_COUNT(all, struct contribution);

    for (size_t i = builder->first_contribution; i < end; i++) {
        const struct contribution item = ((const struct contribution *)all->data)[i];

        if (item.type != CONTRIBUTION_RANGE || strcmp(item.contributor->domain, DOMAIN_PHASE) != 0)
            continue;
        struct contributor *range =
            rank_steps_get_range(builder->rank, DOMAIN_STREAM, item.contributor->name);
        struct contribution *added =
            range ? begin_contribution(builder, range, CONTRIBUTION_RANGE) : NULL;
        if (added)
            added->count = item.count;
    }
}

void contributions_add_phases(struct rank_steps_builder *builder, const struct ledger_step *step)
{
    const double *phases_ns = step->phases_ns;

    if (!phases_ns[PHASE_FORWARD] && !phases_ns[PHASE_BACKWARD] && !phases_ns[PHASE_OPTIMIZER])
        return;
    for (enum phase phase = 0; phase < PHASE_OTHER; phase++) {
        if (phase == PHASE_BETWEEN && !(phases_ns[PHASE_FORWARD] && phases_ns[PHASE_OPTIMIZER]))
            continue;
        if (phases_ns[phase] >= 1)
            add_contribution(builder,
                             rank_steps_get_range(builder->rank, DOMAIN_STEP, phase_names[phase]),
                             CONTRIBUTION_PHASE, (int64_t)MIN(phases_ns[phase], (double)YEAR_NS));
    }
}

void contributions_add(struct rank_steps_builder *builder, struct contributor *who, unsigned type,
                       int64_t ns)
{
    add_contribution(builder, who, type, ns);
}

void contributions_close(struct rank_steps_builder *builder, struct step_row *row)
{
    struct buffer *buffer = &builder->rank->contributions;
    struct contribution *contributions = buffer->data;
    size_t kept = builder->first_contribution;

    for (size_t i = kept; i < BUFFER_COUNT(buffer, struct contribution); i++)
        if (contribution_has_name(contributions[i].type) ||
            contributions[i].ns >= LEAST_SHARE * (double)row->wall_ns)
            contributions[kept++] = contributions[i];
    row->first_contribution = (uint32_t)builder->first_contribution;
    row->contribution_count = (uint32_t)(kept - builder->first_contribution);
    buffer->size = kept * sizeof(struct contribution);
    builder->first_contribution = kept;
}
