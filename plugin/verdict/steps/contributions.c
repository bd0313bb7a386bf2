/* Notes who held the training thread up, who woke it, and what those were doing meanwhile. */
#include "plugin/verdict/steps/rank_steps_builder.h"
#include "proto/util/text.h"

#define LONG_WAIT_NS (200 * MS_NS)
/* A thread that wants the GIL waits for one switch interval, 5 ms by default, before it asks. */
#define MIN_TIMEOUT_NS (900 * US_NS)
#define MAX_TIMEOUT_NS (110 * MS_NS)
/* A lead below this share of its step is dropped. */
#define LEAST_SHARE 0.004

/* As account_get_thread(). A record names up to 66 threads, nearly always the same few. */
static inline struct actor *get_thread(struct accountant *accountant, uint32_t pid, uint32_t tid,
                                       const char *comm)
{
    struct actor **recent = &accountant->recent[tid % COUNT_OF(accountant->recent)];

    if (!*recent || (*recent)->tid != tid || (*recent)->pid != pid ||
        (comm && *comm && strcmp(comm, (*recent)->comm) != 0))
        *recent = account_get_thread(accountant->account, pid, tid, comm);
    return *recent;
}

static struct actor *own_thread(struct accountant *accountant, const activity_t *record)
{
    const char *comm = record->kind == RANKSCOPE_SAMPLE ? NULL : record->comm;
    struct actor *thread = get_thread(accountant, record->pid, record->tid, comm), *process;

    if (thread && !thread->is_own) {
        thread->is_own = true;
        process = account_get_thread(accountant->account, record->pid, record->pid, NULL);
        if (process)
            process->is_own = true;
    }
    return thread;
}

static struct lead *begin_lead(struct accountant *accountant, struct actor *actor, unsigned type)
{
    struct buffer *leads = &accountant->account->leads;
    size_t count = BUFFER_COUNT(leads, struct lead);
    struct lead *lead = count < UINT32_MAX ? buffer_grow(leads, sizeof(*lead)) : NULL;

    accountant->is_out_of_memory |= !lead;
    if (lead) {
        *lead = (struct lead){.actor = actor, .type = (uint16_t)type};
        actor->leads[type] = (uint32_t)count;
    }
    return lead;
}

static inline void add_lead(struct accountant *accountant, struct actor *actor, unsigned type,
                            int64_t ns)
{
    const struct buffer *leads = &accountant->account->leads;
    struct lead *lead;
    size_t at;

    if (!actor || (ns <= 0 && type != LEAD_RANGE))
        return;
    at = actor->leads[type];
    lead = at >= accountant->first_lead && at < BUFFER_COUNT(leads, struct lead)
               ? (struct lead *)leads->data + at
               : NULL;
    if (!lead || lead->actor != actor || lead->type != type)
        lead = begin_lead(accountant, actor, type);
    if (lead) {
        lead->ns += (float)ns;
        lead->count += lead->count < UINT16_MAX;
    }
}

static void keep_text(struct accountant *accountant, char **place, const char *text)
{
    if (!text || !*text || (*place && !strcmp(*place, text)))
        return;
    free(*place);
    *place = strdup(text);
    accountant->is_out_of_memory |= !*place;
}

static void add_own_wait(struct accountant *accountant, const activity_t *record, int64_t asleep_ns)
{
    struct step_extras *seen = &accountant->seen;
    enum ledger_part range = ledger_range(&accountant->ledger);
    struct actor *waker = record->waker_tid ? get_thread(accountant, record->waker_pid,
                                                         record->waker_tid, record->waker_comm)
                                            : NULL;

    if (record->nested) {
        seen->paging_ns += record->start_ns < accountant->fault_until_ns ? asleep_ns : 0;
        return;
    }
    if (record->state != RANKSCOPE_SLEEPING && record->state != RANKSCOPE_BLOCKED)
        return;
    if (record->kind == RANKSCOPE_OFF_CPU && record->on_lock && !record->waker_tid &&
        asleep_ns >= MIN_TIMEOUT_NS && asleep_ns <= MAX_TIMEOUT_NS)
        seen->timeouts_ns[range == PART_RUNNING ? PART_LOCK_WAIT : range] += asleep_ns;
    if (range == PART_DATA_WAIT)
        add_lead(accountant, waker, LEAD_FED, asleep_ns);
    if (range != PART_RUNNING)
        return;
    if (record->kind == RANKSCOPE_OFF_CPU)
        device_add_wait(accountant, record);
    if (record->start_ns < accountant->api_until_ns)
        *(record->on_lock || record->state == RANKSCOPE_BLOCKED ? &seen->api_lock_ns
                                                                : &seen->api_sleep_ns) += asleep_ns;
    else if (record->state == RANKSCOPE_BLOCKED)
        seen->uninterruptible_ns += asleep_ns;
    else
        add_lead(accountant, waker, LEAD_WOKE, asleep_ns);
}

static void add_other_wait(struct accountant *accountant, struct actor *thread,
                           const activity_t *record, const struct off_cpu_phases *phases)
{
    add_lead(accountant, thread, SHARE_THROTTLED, phases->throttled_ns);
    if (record->state == RANKSCOPE_STOPPED || (record->state == RANKSCOPE_IO && !record->nested))
        add_lead(accountant, thread, record->state == RANKSCOPE_IO ? SHARE_IO : SHARE_STOPPED,
                 phases->blocked_ns);
    if (record->kind != RANKSCOPE_OFF_CPU)
        return;
    if (thread->back_ns)
        add_lead(accountant, thread, SHARE_WORK, record->start_ns - thread->back_ns);
    thread->back_ns = record->end_ns;
}

void leads_add_off_cpu(struct accountant *accountant, const activity_t *record)
{
    struct off_cpu_phases phases = off_cpu_phases_of(record);
    struct actor *thread = own_thread(accountant, record);
    bool is_training = record->tid == accountant->account->tid;

    if (!thread)
        return;
    if (is_training)
        add_own_wait(accountant, record, phases.blocked_ns);
    else
        add_other_wait(accountant, thread, record, &phases);
    for (uint32_t i = 0; i < record->holder_count; i++) {
        const struct rankscope_holder *held = &record->holders[i];
        struct actor *holder =
            held->pid ? get_thread(accountant, held->pid, held->pid, held->comm) : NULL;
        int64_t held_ns = (int64_t)MIN(held->held_ns, (uint64_t)phases.run_delay_ns);

        if (holder && record->kind == RANKSCOPE_OFF_CPU)
            holder->cpu = record->cpu;
        if (is_training) {
            add_lead(accountant, holder, LEAD_HELD_CPU, held_ns);
        } else if (holder && !holder->is_own) {
            add_lead(accountant, holder, LEAD_HELD_WORKER, held_ns);
            add_lead(accountant, thread, SHARE_FOREIGN_CPU, held_ns);
        }
    }
    if (record->kind == RANKSCOPE_OFF_CPU && record->end_ns - record->start_ns >= LONG_WAIT_NS) {
        thread->wait = (activity_t){.kind = record->kind,
                                    .start_ns = record->start_ns,
                                    .end_ns = record->end_ns,
                                    .state = record->state,
                                    .on_lock = record->on_lock,
                                    .unfinished = record->unfinished};
        keep_text(accountant, &thread->native_stack, record->kernel_stack);
    }
}

void leads_add_stall(struct accountant *accountant, const activity_t *record)
{
    static const enum share shares[KIND_COUNT] = {
        [RANKSCOPE_PAGE_FAULT] = SHARE_MAJOR_FAULTS,
        [RANKSCOPE_SWAP] = SHARE_SWAP,
        [RANKSCOPE_RECLAIM] = SHARE_RECLAIM,
        [RANKSCOPE_COMPACTION] = SHARE_COMPACTION,
        [RANKSCOPE_IRQ] = SHARE_IRQ,
    };
    uint32_t kind = record->kind == RANKSCOPE_SUM ? record->of : record->kind;

    if (record->tid != accountant->account->tid && kind < KIND_COUNT && shares[kind])
        add_lead(accountant, own_thread(accountant, record), shares[kind],
                 (int64_t)MIN(record->own_ns, (uint64_t)(record->end_ns - record->start_ns)));
    else if (record->kind == RANKSCOPE_PAGE_FAULT)
        accountant->fault_until_ns = record->end_ns;
}

void leads_add_range(struct accountant *accountant, const activity_t *record)
{
    struct actor *actor;

    if (record->tid != accountant->account->tid) {
        actor = own_thread(accountant, record);
        if (actor)
            actor->has_open_range = record->unfinished;
        return;
    }
    actor = account_get_range(accountant->account, record->domain, record->name);
    add_lead(accountant, actor, LEAD_RANGE, record->end_ns - record->start_ns);
}

void leads_add_sample(struct accountant *accountant, const activity_t *record)
{
    struct actor *thread = own_thread(accountant, record);

    if (!thread)
        return;
    keep_text(accountant, &thread->python_stack, record->user_stack);
    keep_text(accountant, &thread->python_name, record->comm);
}

void leads_close(struct accountant *accountant, struct step_row *row)
{
    struct buffer *buffer = &accountant->account->leads;
    struct lead *leads = buffer->data;
    size_t kept = accountant->first_lead;

    for (size_t i = kept; row && i < BUFFER_COUNT(buffer, struct lead); i++)
        if (leads[i].type == LEAD_RANGE || leads[i].ns >= LEAST_SHARE * (double)row->wall_ns)
            leads[kept++] = leads[i];
    if (row) {
        row->first_lead = (uint32_t)accountant->first_lead;
        row->lead_count = (uint32_t)(kept - accountant->first_lead);
    }
    buffer->size = kept * sizeof(struct lead);
    accountant->first_lead = kept;
}
