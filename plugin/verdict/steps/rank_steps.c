/* Turns the ledger's steps into rows, and keeps how far the trainer came after the last. */
#include "plugin/verdict/steps/rank_steps_builder.h"
#include "proto/util/text.h"

#include <signal.h>

/* Some dozens of page faults, or one that fills a huge page or reads a disk. */
#define MIN_FAULTS_NS (50 * US_NS)
/* Signs of progress that are no further apart count for the time between them. */
#define PROGRESS_GAP_NS (500 * MS_NS)

static void share_out_parts(struct step_row *row, const int64_t hidden_ns[PART_COUNT])
{
    static const enum share shares[PART_COUNT] = {
        [PART_RUNNING] = SHARE_WORK,
        [PART_RUN_QUEUE] = SHARE_JOB_CPU,
        [PART_THROTTLED] = SHARE_THROTTLED,
        [PART_IRQ] = SHARE_IRQ,
        [PART_PAGE_FAULT] = SHARE_MINOR_FAULTS,
        [PART_SWAP] = SHARE_SWAP,
        [PART_RECLAIM] = SHARE_RECLAIM,
        [PART_COMPACTION] = SHARE_COMPACTION,
        [PART_IO_WAIT] = SHARE_IO,
        [PART_GC] = SHARE_GC,
        [PART_DATA_WAIT] = SHARE_DATA,
        [PART_PEER_WAIT] = SHARE_PEERS,
        [PART_LOCK_WAIT] = SHARE_LOCK,
        [PART_STOPPED] = SHARE_STOPPED,
        [PART_SLEEP] = SHARE_SLEEP,
        [PART_UNKNOWN] = SHARE_UNSEEN,
    };

    for (int part = 0; part < PART_COUNT; part++)
        row->shares[shares[part]] = (float)MAX(0, row->parts[part] - hidden_ns[part]);
}

/* Waits for the GIL are futex waits that time out while another thread of the process runs. */
static void share_out_gil(const struct accountant *accountant, struct step_row *row)
{
    const struct account *account = accountant->account;
    const int64_t *timeouts_ns = accountant->seen.timeouts_ns;
    double all_ns = (double)(timeouts_ns[PART_LOCK_WAIT] + timeouts_ns[PART_PEER_WAIT] +
                             timeouts_ns[PART_DATA_WAIT]);
    double siblings_ns = 0, handed_ns = 0;

    EACH_LEAD(lead, account, row) {
        if (lead->actor->pid != account->trainer.pid)
            continue;
        siblings_ns += lead->type == SHARE_WORK ? lead->ns : 0;
        handed_ns += lead->type == LEAD_WOKE ? lead->ns : 0;
    }
    if (!all_ns || siblings_ns < all_ns / 2)
        return;
    /* A holder that lets go of its own accord ends the wait early. */
    share_move(row, SHARE_LOCK, SHARE_GIL,
               (double)timeouts_ns[PART_LOCK_WAIT] + MIN(handed_ns, all_ns));
    share_move(row, SHARE_PEERS, SHARE_GIL, (double)timeouts_ns[PART_PEER_WAIT]);
    share_move(row, SHARE_DATA, SHARE_GIL, (double)timeouts_ns[PART_DATA_WAIT]);
}

static void share_out_device(const struct step_extras *seen, const struct device_step *device,
                             struct step_row *row)
{
    share_move(row, SHARE_SLEEP, SHARE_IN_API,
               (double)(seen->api_sleep_ns - device->hidden_ns[PART_SLEEP]));
    share_move(row, SHARE_LOCK, SHARE_IN_API,
               (double)(seen->api_lock_ns - device->hidden_ns[PART_LOCK_WAIT]));
    row->shares[SHARE_KERNELS] = (float)device->kernels_ns;
    row->shares[SHARE_PEERS] += (float)device->transfers_ns;
}

static int64_t hole_time_ns(const struct hole *hole, int64_t from_ns, int64_t to_ns)
{
    return MAX(0, MIN(hole->to_ns, to_ns) - MAX(hole->from_ns, from_ns));
}

static int64_t holes_in_step_ns(const struct accountant *accountant, const struct ledger_step *step)
{
    int64_t sum_ns = 0;

    BUFFER_EACH(const struct hole, hole, &accountant->holes)
        sum_ns += hole_time_ns(hole, step->start_ns, step->end_ns);
    return MAX(sum_ns, accountant->seen.hole_ns);
}

static void fill_row(struct accountant *accountant, const struct ledger_step *step,
                     struct step_row *row)
{
    const struct step_extras *seen = &accountant->seen;
    const struct device_step device = device_end_step(accountant, step);

    *row = (struct step_row){
        .number = step->number,
        .start_ns = step->start_ns,
        .wall_ns = step->end_ns - step->start_ns,
        .arrival_ns = (float)MAX(0, seen->arrival_ns - step->start_ns),
        .kernels = device.kernels,
        .calls = seen->calls,
        .hole_ns = holes_in_step_ns(accountant, step),
        .progress_ns = seen->progress_ns,
        .effort_ns = seen->effort_ns,
        .is_unsound = seen->is_unsound || step->is_contradicted,
        .has_gap = step->has_gap,
    };
    memcpy(row->parts, step->parts, sizeof(row->parts));
    memcpy(row->collectives_ns, seen->collectives_ns, sizeof(row->collectives_ns));
    leads_close(accountant, row);
    share_out_parts(row, device.hidden_ns);
    /* A fault that goes to the disk also spends time on the CPU, finding pages and mapping them. */
    share_move(row, SHARE_MINOR_FAULTS, SHARE_MAJOR_FAULTS, 2 * (double)seen->paging_ns);
    /* A file system waits for its journal without calling it I/O. */
    if (row->shares[SHARE_IO] > 0)
        share_move(row, SHARE_LOCK, SHARE_IO, (double)seen->uninterruptible_ns);
    share_out_gil(accountant, row);
    share_out_device(seen, &device, row);
}

static void on_step(void *context, const struct ledger_step *step)
{
    struct accountant *accountant = context;
    struct step_row *row = accountant->in_tail
                               ? &accountant->account->tail
                               : buffer_grow(&accountant->account->steps, sizeof(*row));

    accountant->is_out_of_memory |= !row;
    if (row)
        fill_row(accountant, step, row);
    accountant->seen =
        (struct step_extras){.is_unsound = accountant->unsound_until_ns > step->end_ns};
}

/* To the ledger, the time after a step is one more, whose end is set once it is known. */
static int begin_tail(struct accountant *accountant, const struct rankscope_trainer *trainer,
                      uint64_t number, int64_t start_ns)
{
    const activity_t step = {.kind = RANKSCOPE_MARKER,
                             .domain = DOMAIN_STEP,
                             .id = number,
                             .tid = accountant->account->tid,
                             .start_ns = start_ns,
                             .end_ns = MAX_TIME_NS};

    accountant->in_tail = true;
    return ledger_add(&accountant->ledger, trainer, &step);
}

static void end_tail(struct accountant *accountant, int64_t end_ns)
{
    if (!accountant->in_tail)
        return;
    accountant->ledger.step.end_ns =
        MAX(end_ns, MAX(accountant->ledger.now_ns, accountant->ledger.step.start_ns));
    ledger_reach(&accountant->ledger, INT64_MAX);
    accountant->in_tail = false;
}

static void note_coverage(struct account *account, const struct rankscope_trainer *trainer)
{
    account->lacks_scheduler |= !trainer->scheduler_since_ns;
    account->lacks_memory |= !trainer->memory_since_ns;
}

static int add_step(struct accountant *accountant, const struct rankscope_trainer *trainer,
                    const activity_t *marker)
{
    struct account *account = accountant->account;

    /* Of several traces, an earlier one may have seen this step unfinished. */
    if (accountant->ledger.in_step && accountant->ledger.step.number == marker->id &&
        accountant->ledger.step.start_ns == marker->start_ns &&
        (marker->unfinished || !accountant->in_tail))
        return 0;
    end_tail(accountant, marker->start_ns);
    ledger_reach(&accountant->ledger, INT64_MAX);
    /* The trace began between two of the host's steps, and the device's are numbered otherwise. */
    if (accountant->steps == DEVICE_STEPS)
        account->steps.size = 0;
    if (marker->id || !marker->unfinished)
        accountant->steps = HOST_STEPS;
    if (!account_step_count(account))
        account->saw_start =
            trainer->scheduler_since_ns && marker->start_ns > trainer->scheduler_since_ns;
    account->tail = (struct step_row){0};
    account->tid = marker->tid;
    account->began_ns = marker->start_ns;
    account->has_open_step = marker->unfinished;
    note_coverage(account, trainer);
    return marker->unfinished ? begin_tail(accountant, trainer, marker->id, marker->start_ns)
                              : ledger_add(&accountant->ledger, trainer, marker);
}

/*
 * A graph that loops on the device logs its steps there. They stand in where the host ends none.
 * Each runs from the end of the one before, so that a wait for the host is inside it.
 */
static void add_device_step(struct accountant *accountant, const activity_t *marker)
{
    struct account *account = accountant->account;

    if (accountant->steps == HOST_STEPS ||
        (accountant->steps == DEVICE_STEPS && marker->device_id != accountant->stepping_device))
        return;
    accountant->steps = DEVICE_STEPS;
    accountant->stepping_device = marker->device_id;
    account->began_ns = marker->start_ns;
    account->has_open_step |= marker->unfinished;
    if (!accountant->in_tail)
        return;
    /* Steps are missing before it, and the time that they took is no wait for the host. */
    if (account_step_count(account) && marker->id > accountant->ledger.step.number) {
        int64_t before_ns = marker->start_ns - accountant->ledger.step.start_ns;

        if (before_ns > marker->end_ns - marker->start_ns)
            accountant->seen.hole_ns = before_ns;
    }
    accountant->ledger.step.number = marker->id;
    if (marker->unfinished)
        return;
    accountant->ledger.step.end_ns = marker->end_ns;
    accountant->in_tail = false;
}

static void add_collective(struct accountant *accountant, const activity_t *record)
{
    struct account *account = accountant->account;
    struct channel *channel;

    if (record->tid && record->pid != account->trainer.pid)
        return;
    if (record->tid)
        accountant->seen.arrival_ns = account->began_ns = record->start_ns;
    else
        device_add(accountant, record);
    /* A message's wait is a pipeline's bubble, and the other ranks have no part in it. */
    if (!strcasestr(record->name, "send") && !strcasestr(record->name, "recv"))
        accountant->seen
            .collectives_ns[(record->tid ? record->seq : accountant->seen.transfers++) % PILES] +=
            (float)(record->end_ns - record->start_ns);
    channel = account_get_channel(account, record->comm_name);
    if (!channel)
        return;
    channel->is_unnumbered = !record->tid;
    channel->last_seq = MAX(channel->last_seq, record->seq);
    account->last_channel = channel;
    if (channel->is_open && channel->until_ns > record->start_ns)
        return;
    channel->seq = record->seq;
    channel->since_ns = record->start_ns;
    channel->until_ns = record->end_ns;
    channel->is_open = record->unfinished;
    channel->is_async = record->asynchronous;
    text_repair(channel->name, sizeof(channel->name), record->name);
}

static void add_marker(struct accountant *accountant, const activity_t *record)
{
    struct account *account = accountant->account;

    if (record->source_kind != RANKSCOPE_HOST && !strcmp(record->domain, DOMAIN_STEP))
        add_device_step(accountant, record);
    if (record->source_kind != RANKSCOPE_HOST || !strcmp(record->domain, DOMAIN_GC))
        return;
    leads_add_range(accountant, record);
    if (record->tid == account->tid)
        account->began_ns = record->start_ns;
    if (!record->unfinished && !strcmp(record->domain, DOMAIN_CHECKPOINT))
        account->saved_ns = record->end_ns;
}

static void add_exit(struct account *account, const activity_t *record)
{
    activity_t *kept =
        record->pid == account->trainer.pid ? &account->exit
        : (record->signal || record->status) && !account->exit.kind && record->signal != SIGTERM
            ? &account->worker_exit
            : NULL;

    if (!kept)
        return;
    *kept = *record;
    kept->comm = NULL;
    if (kept == &account->worker_exit)
        text_repair(account->worker_comm, sizeof(account->worker_comm), record->comm);
}

static void add_gap(struct accountant *accountant, const activity_t *gap)
{
    accountant->account->lost += gap->lost;
    /* The ledger allows for the kernel's losses. A lost collective would look like work. */
    if (!strcmp(gap->source, "kernel") || !strcmp(gap->source, "setuid"))
        return;
    accountant->seen.is_unsound = true;
    accountant->unsound_until_ns = MAX(accountant->unsound_until_ns, gap->end_ns);
}

/* A thread that spins, polls or waits for a lock ends none of these. */
static bool shows_progress(const activity_t *record)
{
    if (record->unfinished)
        return false;
    switch (record->kind == RANKSCOPE_SUM ? record->of : record->kind) {
    case RANKSCOPE_PAGE_FAULT:
        return record->own_ns >= MIN_FAULTS_NS;
    case RANKSCOPE_OFF_CPU:
        return record->state == RANKSCOPE_IO;
    case RANKSCOPE_KERNEL:
    case RANKSCOPE_COUNTER:
        return true;
    default:
        return false;
    }
}

/* The time that such a record accounts for. */
static float effort_ns(const activity_t *record)
{
    if (record->kind == RANKSCOPE_SUM)
        return (float)record->total_ns;
    return (float)(record->end_ns - record->start_ns);
}

static void add_progress(struct accountant *accountant, const activity_t *record)
{
    struct account *account = accountant->account;
    int64_t from_ns = MAX(account->progressed_ns, accountant->ledger.step.start_ns);
    /* What a Sum or a Counter adds up ended all through it. One long span shows nothing until its
     * end. */
    bool is_spread = record->kind == RANKSCOPE_SUM || record->kind == RANKSCOPE_COUNTER;
    int64_t first_end_ns = is_spread ? record->start_ns : record->end_ns;

    /* A busy worker for which the loader waits may be in an endless loop. */
    if (record->kind == RANKSCOPE_COUNTER && !strcmp(record->name, COUNTER_WORKER_CPU) &&
        ledger_range(&accountant->ledger) == PART_DATA_WAIT)
        return;
    if (record->kind == RANKSCOPE_COUNTER)
        account->counted_ns = MAX(account->counted_ns, record->end_ns);
    accountant->seen.effort_ns += effort_ns(record);
    if (first_end_ns - from_ns > PROGRESS_GAP_NS)
        from_ns = first_end_ns;
    accountant->seen.progress_ns += MAX(0, record->end_ns - from_ns);
    account->progressed_ns = MAX(account->progressed_ns, record->end_ns);
}

static void add_record(struct accountant *accountant, const activity_t *record)
{
    switch (record->kind == RANKSCOPE_SUM && record->of == RANKSCOPE_OFF_CPU ? record->of
                                                                             : record->kind) {
    case RANKSCOPE_OFF_CPU:
        leads_add_off_cpu(accountant, record);
        break;
    case RANKSCOPE_MARKER:
        add_marker(accountant, record);
        break;
    case RANKSCOPE_COMMUNICATION:
        add_collective(accountant, record);
        break;
    case RANKSCOPE_API:
        accountant->seen.calls++;
        if (record->tid != accountant->account->tid)
            break;
        accountant->api_until_ns = MAX(accountant->api_until_ns, record->end_ns);
        device_add_wait(accountant, record);
        break;
    case RANKSCOPE_KERNEL:
    case RANKSCOPE_DEVICE_TASK:
        device_add(accountant, record);
        break;
    case RANKSCOPE_SAMPLE:
        leads_add_sample(accountant, record);
        break;
    case RANKSCOPE_COUNTER:
        break;
    case RANKSCOPE_EXIT:
        add_exit(accountant->account, record);
        break;
    case RANKSCOPE_GAP:
        add_gap(accountant, record);
        break;
    default:
        leads_add_stall(accountant, record);
    }
}

int accountant_add(struct accountant *accountant, const struct rankscope_trainer *trainer,
                   const activity_t *activity)
{
    struct account *account = accountant->account;
    const struct ledger_step *before = &accountant->ledger.step;
    int result = 0;

    account->first_ns = account->first_ns ? account->first_ns : activity->start_ns;
    account->last_ns = MAX(account->last_ns, activity->end_ns);
    device_reach(accountant, activity->start_ns);
    if (activity->kind == RANKSCOPE_MARKER && activity_is_step(activity))
        return add_step(accountant, trainer, activity);
    if (activity->start_ns >= before->end_ns)
        ledger_reach(&accountant->ledger, activity->start_ns);
    if (!accountant->ledger.in_step)
        result = before->end_ns
                     ? begin_tail(accountant, trainer, before->number + 1, before->end_ns)
                     : begin_tail(accountant, trainer, 0, activity->start_ns);
    if (!result)
        result = ledger_add(&accountant->ledger, trainer, activity);
    add_record(accountant, activity);
    if (shows_progress(activity))
        add_progress(accountant, activity);
    if (accountant->steps == DEVICE_STEPS)
        note_coverage(account, trainer);
    return accountant->is_out_of_memory ? -ENOMEM : result;
}

struct accountant *accountant_new(const struct rankscope_trainer *trainer,
                                  const struct buffer *holes)
{
    struct accountant *accountant = calloc(1, sizeof(*accountant));

    if (accountant) {
        accountant->account = account_new(trainer);
        accountant->ledger = (struct ledger){.on_step = on_step, .context = accountant};
        if (holes)
            accountant->holes = *holes;
    }
    if (accountant && accountant->account)
        return accountant;
    accountant_free(accountant);
    return NULL;
}

/* Whether the training thread is known, or safely taken, to have begun nothing in the hole. */
static bool stood_still_in(const struct account *account, const struct hole *hole)
{
    const struct actor *thread = account_thread(account, account->tid);

    if (thread && thread->wait.start_ns <= hole->from_ns && thread->wait.end_ns >= hole->to_ns)
        return true;
    TABLE_EACH(channel, channel, &account->channels)
        if (channel->since_ns <= hole->from_ns && channel->until_ns >= hole->to_ns)
            return true;
    /* As when the stacks of a hang are fetched after its trace. */
    return hole->from_ns - account->began_ns > hole->to_ns - hole->from_ns;
}

static void allow_for_hole(struct account *account, const struct hole *hole)
{
    struct running_kernel *kernel = &account->running_kernel;

    /* What the later trace does not have ended before it. */
    TABLE_EACH(channel, channel, &account->channels)
        if (channel->until_ns < hole->to_ns)
            channel->is_open = false;
    if (kernel->until_ns < hole->to_ns)
        *kernel = (struct running_kernel){0};
    if (hole->to_ns <= account->tail.start_ns || stood_still_in(account, hole))
        return;
    account->tail.is_unsound = true;
    account->unwatched_ns +=
        hole_time_ns(hole, MAX(account->began_ns, account->tail.start_ns), account_end_ns(account));
}

struct account *accountant_finish(struct accountant *accountant)
{
    struct account *account = accountant->account;
    int64_t end_ns = account->exit.kind ? account->exit.end_ns : account->last_ns;

    device_reach(accountant, end_ns);
    end_tail(accountant, end_ns);
    ledger_reach(&accountant->ledger, INT64_MAX);
    BUFFER_EACH(const struct hole, hole, &accountant->holes)
        allow_for_hole(account, hole);
    if (accountant->is_out_of_memory)
        return NULL;
    accountant->account = NULL;
    return account;
}

void accountant_free(struct accountant *accountant)
{
    if (!accountant)
        return;
    account_free(accountant->account);
    ledger_free(&accountant->ledger);
    free(accountant);
}
