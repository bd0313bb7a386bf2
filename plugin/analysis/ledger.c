/*
 * A sweep line over the training thread's time. Each scheduler or memory record assigns some of the
 * time in its span to a part. The rest goes to the innermost range (a garbage collection, a wait
 * for data or a collective), or else counts as running.
 */
#include "plugin/analysis/ledger.h"

#include <string.h>

/* A thread has about a dozen open spans. The limits only stop an absurd trace from taking hours. */
#define MAX_OWN_SPANS 256
#define MAX_OTHER_SPANS 65536
/* A loop that polls for a collective's end sleeps for a millisecond or less at a time. */
#define LONGEST_POLL_NS (1500 * US_NS)

const char *const ledger_part_names[PART_COUNT] = {
    "running", "runQueue", "throttled", "irq",      "pageFault", "swap",    "reclaim", "compaction",
    "ioWait",  "gc",       "dataWait",  "peerWait", "lockWait",  "stopped", "sleep",   "unknown",
};

/* The parts that get the unassigned time, in the order that balance_remainders() reduces them. */
static const enum ledger_part remainders[] = {PART_UNKNOWN, PART_RUNNING, PART_PEER_WAIT,
                                              PART_DATA_WAIT, PART_GC};

struct span {
    int64_t start_ns, end_ns;
    int64_t left_ns; /* the time yet to be assigned, spread evenly over the span; 0 for a range */
    uint32_t tid;
    enum ledger_part part;
    bool is_async;  /* a collective that does not block the thread, and so gets only its sleeps */
    bool is_chosen; /* a sleep that the thread chose, and that waits for no such collective */
};

static bool is_range(enum ledger_part part)
{
    return part == PART_GC || part == PART_DATA_WAIT || part == PART_PEER_WAIT;
}

/* ns * part / whole. Most spans are assigned whole, and few need the slow 128-bit division. */
static int64_t share_of(int64_t ns, int64_t part, int64_t whole)
{
    int64_t product;

    if (ns == whole)
        return part;
    return __builtin_mul_overflow(ns, part, &product) ? (int64_t)((__int128)ns * part / whole)
                                                      : product / whole;
}

/* Removes and returns the span's share of the time before `ns`. */
static int64_t take_until(struct span *span, int64_t ns)
{
    int64_t share_ns = span->left_ns;
    int64_t past_ns = ns - span->start_ns, length_ns = span->end_ns - span->start_ns;

    if (past_ns <= 0 || is_range(span->part))
        return 0;
    if (past_ns < length_ns)
        share_ns = share_of(share_ns, past_ns, length_ns);
    span->left_ns -= share_ns;
    span->start_ns = MIN(ns, span->end_ns);
    return share_ns;
}

static int64_t next_boundary(const struct ledger *ledger, int64_t ns, int64_t other_ns)
{
    return other_ns > ledger->now_ns && other_ns < ns ? other_ns : ns;
}

/* The innermost current range. An asynchronous collective ranks below any other. */
static const struct span *find_range(const struct ledger *ledger)
{
    const struct span *found = NULL;

    BUFFER_EACH(const struct span, span, &ledger->own_spans) {
        if (!is_range(span->part))
            continue;
        if (!found || found->is_async > span->is_async ||
            (found->is_async == span->is_async && span->start_ns >= found->start_ns))
            found = span;
    }
    return found;
}

enum ledger_part ledger_range(const struct ledger *ledger)
{
    const struct span *range = find_range(ledger);

    return range ? range->part : PART_RUNNING;
}

static bool is_chosen_sleep(const activity_t *record)
{
    return record->on_timer && record->end_ns - record->start_ns > LONGEST_POLL_NS;
}

enum ledger_part ledger_range_of_sleep(const struct ledger *ledger, const activity_t *record)
{
    const struct span *range = find_range(ledger);

    return range && !(range->is_async && is_chosen_sleep(record)) ? range->part : PART_RUNNING;
}

static bool is_blocking_wait(const struct span *span)
{
    return !span->is_async && (span->part == PART_DATA_WAIT || span->part == PART_PEER_WAIT);
}

enum phase ledger_phase_at(const struct ledger *ledger, int64_t ns, bool is_waiting)
{
    enum phase phase = phase_line_at(&ledger->phases, ns);

    BUFFER_EACH(const struct span, span, &ledger->own_spans) {
        if (is_blocking_wait(span) && span->end_ns > ns)
            return span->part == PART_DATA_WAIT ? PHASE_DATALOADER : PHASE_COMMUNICATION;
        if (is_waiting && span->is_async && span->end_ns > ns)
            phase = PHASE_COMMUNICATION;
    }
    return phase;
}

/* A sleep beside an asynchronous collective is communication, in whatever phase it lies. */
static void move_to_communication(struct ledger *ledger, int64_t from_ns, int64_t to_ns, int64_t ns)
{
    if (!ns || to_ns <= from_ns)
        return;
    phase_line_divide(&ledger->phases, from_ns, to_ns, -(double)ns / (double)(to_ns - from_ns),
                      ledger->step.phases_ns);
    ledger->step.phases_ns[PHASE_COMMUNICATION] += (double)ns;
}

static void add_to_phases(struct ledger *ledger, enum ledger_part part, int64_t to_ns)
{
    double *phases_ns = ledger->step.phases_ns;

    if (part == PART_DATA_WAIT || part == PART_PEER_WAIT)
        phases_ns[part == PART_DATA_WAIT ? PHASE_DATALOADER : PHASE_COMMUNICATION] +=
            (double)(to_ns - ledger->now_ns);
    else
        phase_line_divide(&ledger->phases, ledger->now_ns, to_ns, 1, phases_ns);
}

/* Divides the time until a range ends, the scheduler's events begin or resume, or `to_ns`. */
static void divide_segment(struct ledger *ledger, int64_t to_ns)
{
    struct span *spans = ledger->own_spans.data;
    size_t count = BUFFER_COUNT(&ledger->own_spans, struct span), kept = 0;
    int64_t covered_from_ns = MAX(ledger->scheduler_since_ns, ledger->lost_until_ns);
    bool has_scheduler = ledger->now_ns >= covered_from_ns;
    enum ledger_part default_part = has_scheduler ? PART_RUNNING : PART_UNKNOWN;
    const struct span *range = find_range(ledger);
    enum ledger_part range_part = range ? range->part : PART_COUNT; /* the loop moves `*range` */
    bool is_async = range && range->is_async;
    int64_t *parts = ledger->step.parts;

    to_ns = next_boundary(ledger, to_ns, covered_from_ns);
    for (size_t i = 0; i < count; i++)
        if (is_range(spans[i].part))
            to_ns = next_boundary(ledger, to_ns, spans[i].end_ns);
    /* Without the scheduler's events, a wait cannot be told from work that overlaps it. */
    if (range && (!range->is_async || !has_scheduler))
        default_part = range_part;
    parts[default_part] += to_ns - ledger->now_ns;
    for (size_t i = 0; i < count; i++) {
        enum ledger_part part = spans[i].part;
        int64_t from_ns = spans[i].start_ns, share_ns = take_until(&spans[i], to_ns);

        /* A range explains a sleep, but not a delay that Linux caused. */
        if (range && (part == PART_SLEEP || part == PART_LOCK_WAIT) &&
            !(is_async && spans[i].is_chosen))
            part = range_part;
        if (part != default_part) {
            if (part == PART_PEER_WAIT)
                move_to_communication(ledger, from_ns, spans[i].start_ns, share_ns);
            ledger->step.is_contradicted |=
                __builtin_add_overflow(parts[part], share_ns, &parts[part]);
            ledger->step.is_contradicted |=
                __builtin_sub_overflow(parts[default_part], share_ns, &parts[default_part]);
        }
        if (spans[i].end_ns > to_ns && kept++ != i)
            spans[kept - 1] = spans[i];
    }
    ledger->own_spans.size = kept * sizeof(struct span);
    add_to_phases(ledger, default_part, to_ns);
    ledger->now_ns = to_ns;
}

void ledger_advance(struct ledger *ledger, int64_t to_ns)
{
    while (ledger->now_ns < to_ns) {
        if (!ledger->in_step || ledger->step.is_contradicted)
            memset(ledger->step.parts, 0, sizeof(ledger->step.parts));
        divide_segment(ledger, to_ns);
    }
}

/*
 * A Sum's time is spread evenly although its spans were not, so a part in `remainders` may be
 * negative. Takes that deficit from the other remainders, and returns whether they had enough.
 */
static bool balance_remainders(int64_t parts[PART_COUNT])
{
    __int128 deficit_ns = 0;

    for (size_t i = 0; i < COUNT_OF(remainders); i++) {
        deficit_ns -= MIN(parts[remainders[i]], 0);
        parts[remainders[i]] = MAX(parts[remainders[i]], 0);
    }
    for (size_t i = 0; i < COUNT_OF(remainders); i++) {
        int64_t taken_ns = (int64_t)MIN(deficit_ns, parts[remainders[i]]);

        parts[remainders[i]] -= taken_ns;
        deficit_ns -= taken_ns;
    }
    return !deficit_ns;
}

void ledger_finish_step(struct ledger *ledger, int64_t ns)
{
    struct ledger_step *step = &ledger->step;

    if (!ledger->in_step || ns < step->end_ns)
        return;
    ledger_advance(ledger, step->end_ns);
    if (step->is_contradicted || !balance_remainders(step->parts)) {
        step->is_contradicted = true;
        memset(step->parts, 0, sizeof(step->parts));
        step->parts[PART_UNKNOWN] = step->end_ns - step->start_ns;
    }
    /* Linux counts lead_ns as run-queue time. Take it from running time, never from a stall. */
    int64_t lead_ns = (int64_t)MIN(step->lead_ns, (uint64_t)step->parts[PART_RUNNING]);
    step->parts[PART_RUNNING] -= lead_ns;
    step->parts[PART_RUN_QUEUE] += lead_ns;
    ledger->in_step = false;
    ledger->on_step(ledger->context, step);
}

static bool append_span(struct buffer *spans, const struct span *span)
{
    struct span *place = buffer_grow(spans, sizeof(*span));

    if (place)
        *place = *span;
    return place;
}

static bool add_own_span(struct ledger *ledger, struct span span)
{
    if (span.end_ns <= ledger->now_ns)
        return true;
    take_until(&span, ledger->now_ns);
    if (BUFFER_COUNT(&ledger->own_spans, struct span) < MAX_OWN_SPANS)
        return append_span(&ledger->own_spans, &span);
    ledger->lost_until_ns = MAX(ledger->lost_until_ns, span.end_ns);
    return true;
}

/* Adds the part of it that lies in the training thread's wait. */
static bool add_launcher_span(struct ledger *ledger, struct span span)
{
    if (span.start_ns >= ledger->launcher_until_ns)
        return true;
    if (span.end_ns > ledger->launcher_until_ns) {
        struct span rest = span;

        span.left_ns = take_until(&rest, ledger->launcher_until_ns);
        span.end_ns = ledger->launcher_until_ns;
    }
    return add_own_span(ledger, span);
}

/* A wait that has not ended has no waker yet, but in a backward pass it is for the same thread. */
static uint32_t awaited_launcher(const struct ledger *ledger, const activity_t *record)
{
    if (record->kind != RANKSCOPE_OFF_CPU || record->state != RANKSCOPE_SLEEPING)
        return 0;
    if (record->waker_pid == record->pid && thread_launches_work(record->waker_comm))
        return record->waker_tid;
    bool is_in_backward = record->on_lock && record->start_ns < ledger->backward_until_ns;
    return record->unfinished && is_in_backward ? ledger->launcher_tid : 0;
}

static bool follow_launcher(struct ledger *ledger, uint32_t tid, int64_t until_ns)
{
    bool ok = true;

    ledger->launcher_tid = tid;
    ledger->launcher_until_ns = until_ns;
    BUFFER_EACH(const struct span, span, &ledger->other_spans)
        if (span->tid == tid)
            ok &= add_launcher_span(ledger, *span);
    return ok;
}

bool ledger_follows(const struct ledger *ledger, const activity_t *record)
{
    return record->tid == ledger->step.tid ||
           (record->tid == ledger->launcher_tid && record->start_ns < ledger->launcher_until_ns);
}

/* No later step starts before `ns`, so the spans that have ended by then are pruned. */
static bool add_other_span(struct ledger *ledger, const struct span *span, int64_t ns)
{
    struct span *spans = ledger->other_spans.data;
    size_t count = BUFFER_COUNT(&ledger->other_spans, struct span), kept = 0;

    if (count >= ledger->other_limit) {
        for (size_t i = 0; i < count; i++)
            if (spans[i].end_ns > ns && kept < MAX_OTHER_SPANS)
                spans[kept++] = spans[i];
        ledger->other_spans.size = kept * sizeof(*span);
        ledger->other_limit = 2 * kept + 64;
    }
    return append_span(&ledger->other_spans, span);
}

static bool change_thread(struct ledger *ledger, uint32_t tid)
{
    size_t kept = 0;
    bool ok = buffer_append(&ledger->other_spans, ledger->own_spans.data, ledger->own_spans.size);

    ledger->own_spans.size = 0;
    ledger->stall_end_ns = 0;
    struct span *spans = ledger->other_spans.data;
    for (size_t i = 0; i < BUFFER_COUNT(&ledger->other_spans, struct span); i++) {
        if (spans[i].tid == tid)
            ok &= add_own_span(ledger, spans[i]);
        else if (spans[i].end_ns > ledger->now_ns)
            spans[kept++] = spans[i];
    }
    ledger->other_spans.size = kept * sizeof(struct span);
    return ok;
}

static bool begin_step(struct ledger *ledger, const struct rankscope_trainer *trainer,
                       const activity_t *marker)
{
    bool ok = true;

    if (ledger->in_step && marker->id == ledger->step.number)
        return true;
    /* Steps overlap only where the host's clock was set back. The overlap counts as unknown. */
    ledger_finish_step(ledger, INT64_MAX);
    ledger_advance(ledger, marker->start_ns);
    if (marker->tid != ledger->step.tid)
        ok = change_thread(ledger, marker->tid);
    ledger->step = (struct ledger_step){
        .number = marker->id,
        .tid = marker->tid,
        .start_ns = marker->start_ns,
        .end_ns = marker->end_ns,
        .parts[PART_UNKNOWN] = MIN(ledger->now_ns, marker->end_ns) - marker->start_ns,
        .has_gap = ledger->gap_end_ns > marker->start_ns,
    };
    ledger->in_step = true;
    ledger->scheduler_since_ns =
        trainer->scheduler_since_ns && marker->tid ? trainer->scheduler_since_ns : INT64_MAX;
    return ok;
}

/*
 * A Gap spans the times at which the lost records ended. They may have begun at any time since the
 * thread's last record, which is the sweep's position.
 */
static void add_gap(struct ledger *ledger, const activity_t *gap)
{
    static const char *const scheduler_sources[] = {"kernel", "store", "file", "restart"};

    ledger->gap_end_ns = MAX(ledger->gap_end_ns, gap->end_ns);
    ledger->step.has_gap = true;
    for (size_t i = 0; i < COUNT_OF(scheduler_sources); i++)
        if (!strcmp(gap->source, scheduler_sources[i]))
            ledger->lost_until_ns = MAX(ledger->lost_until_ns, gap->end_ns);
    /* The trainer ran a privileged program, so it has no more kernel events. */
    if (!strcmp(gap->source, "setuid"))
        ledger->lost_until_ns = INT64_MAX;
}

static inline bool add_span(struct ledger *ledger, const activity_t *record, enum ledger_part part,
                            int64_t start_ns, int64_t end_ns, int64_t amount_ns)
{
    const struct span span = {start_ns,
                              end_ns,
                              amount_ns,
                              record->tid,
                              part,
                              record->asynchronous,
                              is_chosen_sleep(record)};

    if (!amount_ns && !is_range(part))
        return true;
    if (record->tid == ledger->step.tid)
        return add_own_span(ledger, span);
    if (ledger_follows(ledger, record) && !add_launcher_span(ledger, span))
        return false;
    return add_other_span(ledger, &span, record->start_ns);
}

struct off_cpu_phases off_cpu_phases_of(const activity_t *activity)
{
    uint64_t total_ns = (uint64_t)(activity->end_ns - activity->start_ns);

    if (activity->kind == RANKSCOPE_SUM)
        total_ns = MIN(total_ns, activity->total_ns);
    uint64_t run_delay_ns = MIN(activity->run_delay_ns, total_ns);
    uint64_t throttled_ns = MIN(activity->throttled_ns, total_ns - run_delay_ns);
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
    /* The enclosing memory stall has this time already, unless the trace lacks that stall. */
    if (record->nested && (record->tid != ledger->step.tid || start_ns < ledger->stall_end_ns))
        phases.blocked_ns = 0;
    uint32_t launcher = record->tid == ledger->step.tid ? awaited_launcher(ledger, record) : 0;
    if (launcher) {
        phases.blocked_ns = 0;
        if (!follow_launcher(ledger, launcher, woken_ns))
            return false;
    }
    /* An OffCpu's phases follow each other. Each phase of a Sum is spread over the whole Sum. */
    if (!add_span(ledger, record, part_of_state(record), start_ns, is_sum ? end_ns : woken_ns,
                  phases.blocked_ns))
        return false;
    if (!add_span(ledger, record, PART_THROTTLED, is_sum ? start_ns : woken_ns,
                  is_sum ? end_ns : queued_ns, phases.throttled_ns))
        return false;
    return add_span(ledger, record, PART_RUN_QUEUE, is_sum ? start_ns : queued_ns, end_ns,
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
        if (!activity_is_sum_boundary(record))
            return PART_COUNT;
        if (record->kind == RANKSCOPE_COMMUNICATION)
            return PART_PEER_WAIT;
        return strcmp(record->domain, DOMAIN_GC) ? PART_DATA_WAIT : PART_GC;
    }
}

static void add_phase(struct ledger *ledger, enum phase phase, const activity_t *record)
{
    if (phase == PHASE_COUNT)
        return;
    if (!phase_line_make_room(&ledger->phases, ledger->now_ns))
        ledger_advance(ledger, record->start_ns);
    if (phase_line_make_room(&ledger->phases, ledger->now_ns))
        phase_line_add(&ledger->phases, phase, record->start_ns, record->end_ns);
}

static bool add_record(struct ledger *ledger, const activity_t *record)
{
    enum ledger_part part = part_of_record(record);
    bool is_own = record->tid == ledger->step.tid;
    bool is_woken_by_prefetch = record->waker_tid && record->waker_tid == ledger->prefetch_tid;

    if (is_own && record->kind == RANKSCOPE_MARKER && !strcmp(record->name ?: "", "backward"))
        ledger->backward_until_ns = record->end_ns;
    if (is_own && record->kind == RANKSCOPE_MARKER)
        add_phase(ledger, phase_of_record(record), record);
    if (part == PART_COUNT || !record->tid)
        return true;
    if (ledger_follows(ledger, record))
        ledger_advance(ledger, record->start_ns);
    if (!is_own && part == PART_DATA_WAIT)
        ledger->prefetch_tid = record->tid;
    /* If the prefetching thread woke the training thread, the sleep was a wait for data. */
    if (is_own && is_woken_by_prefetch &&
        !add_span(ledger, record, PART_DATA_WAIT, record->start_ns, record->end_ns, 0))
        return false;
    if (part == PART_RUN_QUEUE)
        return add_off_cpu(ledger, record);
    if (is_own && !is_range(part) && part != PART_IRQ)
        ledger->stall_end_ns = MAX(ledger->stall_end_ns, record->end_ns);
    return add_span(ledger, record, part, record->start_ns, record->end_ns,
                    (int64_t)MIN(record->own_ns, (uint64_t)(record->end_ns - record->start_ns)));
}

int ledger_add(struct ledger *ledger, const struct rankscope_trainer *trainer,
               const activity_t *activity)
{
    bool ok = true;

    if (activity->start_ns >= ledger->step.end_ns)
        ledger_finish_step(ledger, activity->start_ns);
    if (activity->kind == RANKSCOPE_GAP)
        add_gap(ledger, activity);
    else if (activity->kind != RANKSCOPE_MARKER || !activity_is_step(activity))
        ok = add_record(ledger, activity);
    else if (!activity->unfinished)
        ok = begin_step(ledger, trainer, activity);
    return ok ? 0 : -ENOMEM;
}

bool ledger_copy(struct ledger *copy, const struct ledger *ledger, void *context)
{
    *copy = *ledger;
    copy->context = context;
    copy->own_spans = copy->other_spans = (struct buffer){0};
    return buffer_append(&copy->own_spans, ledger->own_spans.data, ledger->own_spans.size) &&
           buffer_append(&copy->other_spans, ledger->other_spans.data, ledger->other_spans.size);
}

void ledger_free(struct ledger *ledger)
{
    buffer_free(&ledger->own_spans);
    buffer_free(&ledger->other_spans);
}
