/* The table of spans that have started, and the folding of a lone subtask into its task. */
#include "decoders/ascend/pairing.h"

#include "decoders/ascend/clock.h"
#include "proto/util/bound.h"

#define MAX_OPEN BOUND(16384, PAIRING_SEATS + 4)

struct spilled_span {
    struct entry entry;
    struct open_span open;
};

static struct open_span *seat_of(struct pairing *pairing, const struct event_key *key)
{
    return &pairing->seats[(key->stream_id * 2 + (key->subject != SUBJECT_TASK)) % PAIRING_SEATS];
}

static struct open_span *find(struct pairing *pairing, const struct event_key *key)
{
    struct open_span *seat = seat_of(pairing, key);
    struct spilled_span *spilled;

    if (seat->is_seated && !table_keys_differ(&seat->span.key, key, sizeof(*key)))
        return seat;
    spilled = table_find(&pairing->spilled, key, sizeof(*key));
    return spilled ? &spilled->open : NULL;
}

static void forget(struct pairing *pairing, struct open_span *open)
{
    if (open->is_seated)
        open->is_seated = false;
    else
        table_remove(&pairing->spilled, (char *)open - offsetof(struct spilled_span, open));
    pairing->open_count--;
}

void pairing_note_loss(struct pairing *pairing, uint64_t records)
{
    pairing->losses++;
    pairing->lost_to_find += records;
}

/* A span is beyond repair. If that is the echo of a known loss, it has been counted. */
static void lose_span(struct pairing *pairing)
{
    if (pairing->lost_to_find)
        pairing->lost_to_find--;
    else
        pairing->on_loss(pairing->context, 1);
}

static void spill(struct pairing *pairing, struct open_span *seat)
{
    struct spilled_span *spilled =
        table_add(&pairing->spilled, &seat->span.key, sizeof(seat->span.key), sizeof(*spilled));

    seat->is_seated = false;
    if (spilled) {
        spilled->open = *seat;
    } else {
        pairing->open_count--;
        lose_span(pairing);
    }
}

/* Field by field, as clearing the whole first costs as much as the rest of the pairing. */
static void begin_span(struct device_span *span, const struct device_event *event, int64_t ns)
{
    span->key = event->key;
    span->label = event->label;
    span->stream_id = event->stream_id;
    span->unfinished = false;
    span->start_ns = span->end_ns = ns;
    span->core_start_ns = span->core_end_ns = 0;
    span->warn_status = event->warn_status;
}

static void start(struct pairing *pairing, const struct device_event *event, int64_t ns)
{
    struct open_span *open = find(pairing, &event->key);

    /* A second start replaces the first; real logs have such starts without any loss. */
    if (open) {
        forget(pairing, open);
    } else if (pairing->open_count >= MAX_OPEN) {
        forget(pairing, &((struct spilled_span *)table_oldest(&pairing->spilled))->open);
        lose_span(pairing);
    }
    open = seat_of(pairing, &event->key);
    if (open->is_seated)
        spill(pairing, open);
    begin_span(&open->span, event, ns);
    open->is_seated = true;
    open->losses_at_start = pairing->losses;
    open->subtasks = 0;
    pairing->open_count++;
}

/* A mixed-core kernel logs one subtask, its inner pair. Where there are more, each is a record. */
static void end_subtask(struct pairing *pairing, const struct device_span *subtask)
{
    struct event_key key = subtask->key;
    struct open_span *task;

    key.subject = SUBJECT_TASK;
    key.subtask.context_id = key.subtask.thread_id = 0;
    task = find(pairing, &key);
    if (task && !task->subtasks++) {
        task->first_subtask = *subtask;
        task->span.core_start_ns = subtask->start_ns;
        task->span.core_end_ns = subtask->end_ns;
        return;
    }
    if (task) {
        task->span.core_start_ns = MIN(task->span.core_start_ns, subtask->start_ns);
        task->span.core_end_ns = MAX(task->span.core_end_ns, subtask->end_ns);
        if (task->subtasks == 2)
            pairing->on_span(pairing->context, &task->first_subtask);
    }
    pairing->on_span(pairing->context, subtask);
}

static void end(struct pairing *pairing, const struct device_event *event, int64_t ns)
{
    struct open_span *open = find(pairing, &event->key);
    struct device_span span;

    if (open) {
        span = open->span;
        forget(pairing, open);
    } else if (event->key.subject == SUBJECT_BLOCK) {
        begin_span(&span, event, ns); /* the end of a block is kept even alone, for its warning */
    } else {
        lose_span(pairing);
        return;
    }
    span.end_ns = ns;
    span.warn_status = event->warn_status;
    if (!span.core_start_ns || !span_is_plausible(span.core_start_ns, span.core_end_ns))
        span.core_start_ns = span.core_end_ns = 0;
    if (!span_is_plausible(span.start_ns, span.end_ns))
        pairing->on_loss(pairing->context, 1);
    else if (span.key.subject == SUBJECT_SUBTASK)
        end_subtask(pairing, &span);
    else
        pairing->on_span(pairing->context, &span);
}

void pairing_take(struct pairing *pairing, const struct device_event *event, int64_t ns)
{
    struct device_span instant;
    struct open_span *open;

    pairing->latest_ns = ns;
    if (event->edge == EVENT_START) {
        start(pairing, event, ns);
    } else if (event->edge == EVENT_END) {
        end(pairing, event, ns);
    } else if (event->edge == EVENT_INSTANT) {
        begin_span(&instant, event, ns);
        pairing->on_span(pairing->context, &instant);
    } else {
        open = find(pairing, &event->key);
        if (open && event->edge == EVENT_CORE_START)
            open->span.core_start_ns = ns;
        else if (open)
            open->span.core_end_ns = ns;
    }
}

/* Returns how many it left out: their ends may be among the lost records. */
static size_t show_open(const struct pairing *pairing, const struct open_span *open,
                        void (*show)(void *context, const struct device_span *span), void *context)
{
    struct device_span span = open->span;

    if (open->losses_at_start != pairing->losses)
        return 1;
    span.unfinished = true;
    span.end_ns = MAX(span.start_ns, pairing->latest_ns);
    span.core_start_ns = span.core_end_ns = 0;
    show(context, &span);
    return 0;
}

size_t pairing_each_open(const struct pairing *pairing,
                         void (*show)(void *context, const struct device_span *span), void *context)
{
    size_t in_doubt = 0;

    TABLE_EACH(spilled_span, spilled, &pairing->spilled)
        in_doubt += show_open(pairing, &spilled->open, show, context);
    for (size_t i = 0; i < PAIRING_SEATS; i++)
        if (pairing->seats[i].is_seated)
            in_doubt += show_open(pairing, &pairing->seats[i], show, context);
    return in_doubt;
}

void pairing_finish(struct pairing *pairing)
{
    for (size_t n = pairing_each_open(pairing, pairing->on_span, pairing->context); n; n--)
        lose_span(pairing);
    pairing_free(pairing);
}

void pairing_free(struct pairing *pairing)
{
    table_clear(&pairing->spilled);
    for (size_t i = 0; i < PAIRING_SEATS; i++)
        pairing->seats[i].is_seated = false;
    pairing->open_count = 0;
}
