/*
 * A sweep over the training thread's time. Each kernel record is a claim to some of the time in its
 * span. What no record claims goes to the innermost range, or else the thread was running.
 */
#include "plugin/analysis/ledger.h"

#include <string.h>

/* A thread has a dozen or so at a time. The limits only keep an absurd trace from taking hours. */
#define MAX_OWN_CLAIMS 256
#define MAX_OTHER_CLAIMS 65536

const char *const ledger_part_names[PART_COUNT] = {
    "running", "runQueue", "throttled", "irq",      "pageFault", "swap",    "reclaim", "compaction",
    "ioWait",  "gc",       "dataWait",  "peerWait", "lockWait",  "stopped", "sleep",   "unknown",
};

/* The parts that get what is left over, in the order in which they give way to an excess. */
static const enum ledger_part remainders[] = {PART_UNKNOWN, PART_RUNNING, PART_PEER_WAIT,
                                              PART_DATA_WAIT, PART_GC};

struct claim {
    int64_t start_ns, end_ns;
    int64_t left_ns; /* spread evenly over the span; 0 for a range */
    uint32_t tid;
    enum ledger_part part;
    bool is_async; /* a collective that the thread does not sit in, and so claims only its sleeps */
};

static bool is_range(enum ledger_part part)
{
    return part == PART_GC || part == PART_DATA_WAIT || part == PART_PEER_WAIT;
}

/* Most claims are to all of their span, and few need the slow division of 128 bits. */
static int64_t share_of(int64_t ns, int64_t part, int64_t whole)
{
    int64_t product;

    if (ns == whole)
        return part;
    return __builtin_mul_overflow(ns, part, &product) ? (int64_t)((__int128)ns * part / whole)
                                                      : product / whole;
}

/* Takes from a claim its share of the time before `ns`. */
static int64_t take_until(struct claim *claim, int64_t ns)
{
    int64_t share_ns = claim->left_ns;
    int64_t past_ns = ns - claim->start_ns, length_ns = claim->end_ns - claim->start_ns;

    if (past_ns <= 0 || is_range(claim->part))
        return 0;
    if (past_ns < length_ns)
        share_ns = share_of(share_ns, past_ns, length_ns);
    claim->left_ns -= share_ns;
    claim->start_ns = MIN(ns, claim->end_ns);
    return share_ns;
}

static int64_t sooner(const struct ledger *ledger, int64_t ns, int64_t other_ns)
{
    return other_ns > ledger->now_ns && other_ns < ns ? other_ns : ns;
}

/* The innermost range that the sweep is in. An asynchronous collective gives way to any other. */
static const struct claim *find_range(const struct ledger *ledger)
{
    const struct claim *found = NULL;

    BUFFER_EACH(const struct claim, claim, &ledger->own)
        if (is_range(claim->part) &&
            (!found || (found->is_async == claim->is_async ? claim->start_ns >= found->start_ns
                                                           : found->is_async)))
            found = claim;
    return found;
}

enum ledger_part ledger_range(const struct ledger *ledger)
{
    const struct claim *range = find_range(ledger);

    return range ? range->part : PART_RUNNING;
}

/* Divides the time up to the next change of range or of coverage, or up to `to_ns`. */
static void divide_some(struct ledger *ledger, int64_t to_ns)
{
    struct claim *claims = ledger->own.data;
    size_t count = BUFFER_COUNT(&ledger->own, struct claim), kept = 0;
    bool is_seen = ledger->now_ns >= MAX(ledger->since_ns, ledger->blind_ns);
    enum ledger_part rest = is_seen ? PART_RUNNING : PART_UNKNOWN;
    const struct claim *range = find_range(ledger);
    enum ledger_part asleep = range ? range->part : PART_COUNT;
    int64_t *parts = ledger->step.parts;

    to_ns = sooner(ledger, to_ns, MAX(ledger->since_ns, ledger->blind_ns));
    for (size_t i = 0; i < count; i++)
        if (is_range(claims[i].part))
            to_ns = sooner(ledger, to_ns, claims[i].end_ns);
    /* Without the scheduler's events, a wait cannot be told from work that overlaps it. */
    if (range && (!range->is_async || !is_seen))
        rest = range->part;
    parts[rest] += to_ns - ledger->now_ns;
    for (size_t i = 0; i < count; i++) {
        enum ledger_part part = claims[i].part;
        int64_t share_ns = take_until(&claims[i], to_ns);

        /* A range says what a sleep was for. It does not excuse what the kernel did. */
        if (asleep != PART_COUNT && (part == PART_SLEEP || part == PART_LOCK_WAIT))
            part = asleep;
        if (part != rest) {
            ledger->step.is_contradicted |=
                __builtin_add_overflow(parts[part], share_ns, &parts[part]);
            ledger->step.is_contradicted |=
                __builtin_sub_overflow(parts[rest], share_ns, &parts[rest]);
        }
        if (claims[i].end_ns > to_ns && kept++ != i)
            claims[kept - 1] = claims[i];
    }
    ledger->own.size = kept * sizeof(struct claim);
    ledger->now_ns = to_ns;
}

void ledger_divide(struct ledger *ledger, int64_t to_ns)
{
    while (ledger->now_ns < to_ns) {
        if (!ledger->in_step || ledger->step.is_contradicted)
            memset(ledger->step.parts, 0, sizeof(ledger->step.parts));
        divide_some(ledger, to_ns);
    }
}

/* A Sum is spread evenly although its spans were not, so one remainder may owe time to another. */
static bool settle_remainders(int64_t parts[PART_COUNT])
{
    __int128 owed_ns = 0;

    for (size_t i = 0; i < COUNT_OF(remainders); i++) {
        owed_ns -= MIN(parts[remainders[i]], 0);
        parts[remainders[i]] = MAX(parts[remainders[i]], 0);
    }
    for (size_t i = 0; i < COUNT_OF(remainders); i++) {
        int64_t paid_ns = (int64_t)MIN(owed_ns, parts[remainders[i]]);

        parts[remainders[i]] -= paid_ns;
        owed_ns -= paid_ns;
    }
    return !owed_ns;
}

void ledger_reach(struct ledger *ledger, int64_t ns)
{
    struct ledger_step *step = &ledger->step;
    int64_t lead_ns;

    if (!ledger->in_step || ns < step->end_ns)
        return;
    ledger_divide(ledger, step->end_ns);
    if (step->is_contradicted || !settle_remainders(step->parts)) {
        step->is_contradicted = true;
        memset(step->parts, 0, sizeof(step->parts));
        step->parts[PART_UNKNOWN] = step->end_ns - step->start_ns;
    }
    /* As the kernel's own counters have it. The thread may have been in a stall, which keeps its
     * time. */
    lead_ns = (int64_t)MIN(step->lead_ns, (uint64_t)step->parts[PART_RUNNING]);
    step->parts[PART_RUNNING] -= lead_ns;
    step->parts[PART_RUN_QUEUE] += lead_ns;
    ledger->in_step = false;
    ledger->on_step(ledger->context, step);
}

static bool keep(struct buffer *claims, const struct claim *claim)
{
    struct claim *place = buffer_grow(claims, sizeof(*claim));

    if (place)
        *place = *claim;
    return place;
}

static bool keep_own(struct ledger *ledger, struct claim claim)
{
    if (claim.end_ns <= ledger->now_ns)
        return true;
    take_until(&claim, ledger->now_ns);
    if (BUFFER_COUNT(&ledger->own, struct claim) < MAX_OWN_CLAIMS)
        return keep(&ledger->own, &claim);
    ledger->blind_ns = MAX(ledger->blind_ns, claim.end_ns);
    return true;
}

/* No step that is yet to come starts before `ns`, so the claims that have ended by then can go. */
static bool keep_other(struct ledger *ledger, const struct claim *claim, int64_t ns)
{
    struct claim *claims = ledger->other.data;
    size_t count = BUFFER_COUNT(&ledger->other, struct claim), kept = 0;

    if (count >= ledger->other_limit) {
        for (size_t i = 0; i < count; i++)
            if (claims[i].end_ns > ns && kept < MAX_OTHER_CLAIMS)
                claims[kept++] = claims[i];
        ledger->other.size = kept * sizeof(*claim);
        ledger->other_limit = 2 * kept + 64;
    }
    return keep(&ledger->other, claim);
}

static bool change_thread(struct ledger *ledger, uint32_t tid)
{
    struct claim *claims;
    size_t kept = 0;
    bool ok = buffer_append(&ledger->other, ledger->own.data, ledger->own.size);

    ledger->own.size = 0;
    ledger->stall_ns = 0;
    claims = ledger->other.data;
    for (size_t i = 0; i < BUFFER_COUNT(&ledger->other, struct claim); i++) {
        if (claims[i].tid == tid)
            ok &= keep_own(ledger, claims[i]);
        else if (claims[i].end_ns > ledger->now_ns)
            claims[kept++] = claims[i];
    }
    ledger->other.size = kept * sizeof(struct claim);
    return ok;
}

static bool begin_step(struct ledger *ledger, const struct rankscope_trainer *trainer,
                       const activity_t *marker)
{
    bool ok = true;

    if (ledger->in_step && marker->id == ledger->step.number)
        return true;
    /* Steps overlap only where the host's clock was set back. The overlap counts as unknown. */
    ledger_reach(ledger, INT64_MAX);
    ledger_divide(ledger, marker->start_ns);
    if (marker->tid != ledger->step.tid)
        ok = change_thread(ledger, marker->tid);
    ledger->step = (struct ledger_step){
        .number = marker->id,
        .tid = marker->tid,
        .start_ns = marker->start_ns,
        .end_ns = marker->end_ns,
        .parts[PART_UNKNOWN] = MIN(ledger->now_ns, marker->end_ns) - marker->start_ns,
        .has_gap = ledger->gap_ns > marker->start_ns,
    };
    ledger->in_step = true;
    ledger->since_ns =
        trainer->scheduler_since_ns && marker->tid ? trainer->scheduler_since_ns : INT64_MAX;
    return ok;
}

/*
 * A Gap spans the times at which the lost records ended. They may have begun at any time since the
 * thread's last record, which is where the sweep stands.
 */
static void add_gap(struct ledger *ledger, const activity_t *gap)
{
    static const char *const kernel_sources[] = {"kernel", "store", "file", "restart"};

    ledger->gap_ns = MAX(ledger->gap_ns, gap->end_ns);
    ledger->step.has_gap = true;
    for (size_t i = 0; i < COUNT_OF(kernel_sources); i++)
        if (!strcmp(gap->source, kernel_sources[i]))
            ledger->blind_ns = MAX(ledger->blind_ns, gap->end_ns);
    /* The process is never followed again. */
    if (!strcmp(gap->source, "setuid"))
        ledger->blind_ns = INT64_MAX;
}

static inline bool add_claim(struct ledger *ledger, const activity_t *record, enum ledger_part part,
                             int64_t start_ns, int64_t end_ns, int64_t amount_ns)
{
    const struct claim claim = {start_ns,    end_ns, amount_ns,
                                record->tid, part,   record->asynchronous};

    if (!amount_ns && !is_range(part))
        return true;
    return record->tid == ledger->step.tid ? keep_own(ledger, claim)
                                           : keep_other(ledger, &claim, record->start_ns);
}

struct off_cpu_phases off_cpu_phases_of(const activity_t *activity)
{
    uint64_t total_ns = (uint64_t)(activity->end_ns - activity->start_ns);
    uint64_t run_delay_ns, throttled_ns;

    if (activity->kind == RANKSCOPE_SUM)
        total_ns = MIN(total_ns, activity->total_ns);
    run_delay_ns = MIN(activity->run_delay_ns, total_ns);
    throttled_ns = MIN(activity->throttled_ns, total_ns - run_delay_ns);
    return (struct off_cpu_phases){(int64_t)(total_ns - run_delay_ns - throttled_ns),
                                   (int64_t)throttled_ns, (int64_t)run_delay_ns};
}

static enum ledger_part part_of_state(const activity_t *record)
{
    switch (record->state) {
    case RANKSCOPE_PREEMPTED:
        return PART_RUN_QUEUE;
    case RANKSCOPE_THROTTLED:
        return PART_THROTTLED;
    case RANKSCOPE_SLEEPING:
        return record->on_lock ? PART_LOCK_WAIT : PART_SLEEP;
    case RANKSCOPE_BLOCKED:
        return PART_LOCK_WAIT;
    case RANKSCOPE_IO:
        return PART_IO_WAIT;
    case RANKSCOPE_STOPPED:
        return PART_STOPPED;
    default:
        return PART_UNKNOWN;
    }
}

static bool add_off_cpu(struct ledger *ledger, const activity_t *record)
{
    struct off_cpu_phases phases = off_cpu_phases_of(record);
    int64_t start_ns = record->start_ns, end_ns = record->end_ns;
    bool is_sum = record->kind == RANKSCOPE_SUM;
    int64_t woken_ns = start_ns + phases.blocked_ns, queued_ns = end_ns - phases.run_delay_ns;

    if (record->tid == ledger->step.tid)
        ledger->step.lead_ns += record->lead_ns;
    /* The stall around it has claimed this time, unless the trace lacks that stall. */
    if (record->nested && (record->tid != ledger->step.tid || start_ns < ledger->stall_ns))
        phases.blocked_ns = 0;
    return add_claim(ledger, record, part_of_state(record), start_ns, is_sum ? end_ns : woken_ns,
                     phases.blocked_ns) &&
           add_claim(ledger, record, PART_THROTTLED, is_sum ? start_ns : woken_ns,
                     is_sum ? end_ns : queued_ns, phases.throttled_ns) &&
           add_claim(ledger, record, PART_RUN_QUEUE, is_sum ? start_ns : queued_ns, end_ns,
                     phases.run_delay_ns);
}

/* PART_COUNT for a record that says nothing of a thread's time. */
static enum ledger_part part_of_record(const activity_t *record)
{
    switch (record->kind == RANKSCOPE_SUM ? record->of : record->kind) {
    case RANKSCOPE_OFF_CPU:
        return PART_RUN_QUEUE;
    case RANKSCOPE_IRQ:
        return PART_IRQ;
    case RANKSCOPE_PAGE_FAULT:
        return PART_PAGE_FAULT;
    case RANKSCOPE_SWAP:
        return PART_SWAP;
    case RANKSCOPE_RECLAIM:
        return PART_RECLAIM;
    case RANKSCOPE_COMPACTION:
        return PART_COMPACTION;
    default:
        if (!activity_divides_time(record))
            return PART_COUNT;
        if (record->kind == RANKSCOPE_COMMUNICATION)
            return PART_PEER_WAIT;
        return strcmp(record->domain, DOMAIN_GC) ? PART_DATA_WAIT : PART_GC;
    }
}

static bool add_span(struct ledger *ledger, const activity_t *record)
{
    enum ledger_part part = part_of_record(record);
    bool is_own = record->tid == ledger->step.tid;

    if (part == PART_COUNT || !record->tid)
        return true;
    if (is_own)
        ledger_divide(ledger, record->start_ns);
    if (!is_own && part == PART_DATA_WAIT)
        ledger->prefetch_tid = record->tid;
    /* A sleep that a prefetching thread ends was a wait for its batch. */
    if (is_own && record->waker_tid && record->waker_tid == ledger->prefetch_tid &&
        !add_claim(ledger, record, PART_DATA_WAIT, record->start_ns, record->end_ns, 0))
        return false;
    if (part == PART_RUN_QUEUE)
        return add_off_cpu(ledger, record);
    if (is_own && !is_range(part) && part != PART_IRQ)
        ledger->stall_ns = MAX(ledger->stall_ns, record->end_ns);
    return add_claim(ledger, record, part, record->start_ns, record->end_ns,
                     (int64_t)MIN(record->own_ns, (uint64_t)(record->end_ns - record->start_ns)));
}

int ledger_add(struct ledger *ledger, const struct rankscope_trainer *trainer,
               const activity_t *activity)
{
    bool ok = true;

    if (activity->start_ns >= ledger->step.end_ns)
        ledger_reach(ledger, activity->start_ns);
    if (activity->kind == RANKSCOPE_GAP)
        add_gap(ledger, activity);
    else if (activity->kind != RANKSCOPE_MARKER || !activity_is_step(activity))
        ok = add_span(ledger, activity);
    else if (!activity->unfinished)
        ok = begin_step(ledger, trainer, activity);
    return ok ? 0 : -ENOMEM;
}

void ledger_free(struct ledger *ledger)
{
    buffer_free(&ledger->own);
    buffer_free(&ledger->other);
}
