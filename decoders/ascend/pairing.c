/* Holds each start event until the end event with the same key arrives. */
#include "decoders/ascend/pairing.h"

#define MAX_OPEN BOUND(16384, PAIRING_CACHE_SLOTS + 4)

struct spilled_span {
    struct entry entry;
    struct open_span open;
};

static struct open_span *cache_slot(struct pairing *pairing, const struct event_key *key)
{
    return &pairing->cache[(key->stream_id * 2 + (key->subject != SUBJECT_TASK)) %
                           PAIRING_CACHE_SLOTS];
}

static struct open_span *find_open(struct pairing *pairing, const struct event_key *key)
{
    struct open_span *slot = cache_slot(pairing, key);

    if (slot->in_cache && !table_keys_differ(&slot->span.key, key, sizeof(*key)))
        return slot;
    struct spilled_span *spilled = table_find(&pairing->spilled, key, sizeof(*key));
    return spilled ? &spilled->open : NULL;
}

static void remove_open(struct pairing *pairing, struct open_span *open)
{
    if (open->in_cache)
        open->in_cache = false;
    else
        table_remove(&pairing->spilled, (char *)open - offsetof(struct spilled_span, open));
    pairing->open_count--;
}

void pairing_note_loss(struct pairing *pairing, uint64_t records)
{
    pairing->loss_count++;
    pairing->unmatched_losses += records;
}

/* Counts a span as lost, unless a loss that was already reported explains it. */
static void lose_span(struct pairing *pairing)
{
    if (pairing->unmatched_losses)
        pairing->unmatched_losses--;
    else
        ++*pairing->lost;
}

static void spill(struct pairing *pairing, struct open_span *slot)
{
    struct spilled_span *spilled =
        table_add(&pairing->spilled, &slot->span.key, sizeof(slot->span.key), sizeof(*spilled));

    slot->in_cache = false;
    if (spilled) {
        spilled->open = *slot;
    } else {
        pairing->open_count--;
        lose_span(pairing);
    }
}

/* Sets each field, because zeroing the struct first costs as much as the rest of the pairing. */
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

static void on_start(struct pairing *pairing, const struct device_event *event, int64_t ns)
{
    struct open_span *open = find_open(pairing, &event->key);

    /* A second start replaces the first; real logs have such starts without any loss. */
    if (open) {
        remove_open(pairing, open);
    } else if (pairing->open_count >= MAX_OPEN) {
        remove_open(pairing, &((struct spilled_span *)table_oldest(&pairing->spilled))->open);
        lose_span(pairing);
    }
    open = cache_slot(pairing, &event->key);
    if (open->in_cache)
        spill(pairing, open);
    begin_span(&open->span, event, ns);
    open->in_cache = true;
    open->losses_at_start = pairing->loss_count;
    open->subtasks = 0;
    pairing->open_count++;
}

/* Subtasks set their task's core times. They are emitted too, unless the task has only one. */
static void end_subtask(struct pairing *pairing, const struct device_span *subtask)
{
    struct event_key key = subtask->key;

    key.subject = SUBJECT_TASK;
    key.subtask.context_id = key.subtask.thread_id = 0;
    struct open_span *task = find_open(pairing, &key);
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

static void on_end(struct pairing *pairing, const struct device_event *event, int64_t ns)
{
    struct open_span *open = find_open(pairing, &event->key);
    struct device_span span;

    if (open) {
        span = open->span;
        remove_open(pairing, open);
    } else if (event->key.subject == SUBJECT_BLOCK) {
        begin_span(&span, event, ns); /* a block's end is kept without a start, for warn_status */
    } else {
        lose_span(pairing);
        return;
    }
    span.end_ns = ns;
    span.warn_status = event->warn_status;
    if (!span.core_start_ns || !span_is_plausible(span.core_start_ns, span.core_end_ns))
        span.core_start_ns = span.core_end_ns = 0;
    if (!span_is_plausible(span.start_ns, span.end_ns))
        ++*pairing->lost;
    else if (span.key.subject == SUBJECT_SUBTASK)
        end_subtask(pairing, &span);
    else
        pairing->on_span(pairing->context, &span);
}

void pairing_add(struct pairing *pairing, const struct device_event *event, int64_t ns)
{
    pairing->latest_ns = ns;
    if (event->edge == EVENT_START) {
        on_start(pairing, event, ns);
    } else if (event->edge == EVENT_END) {
        on_end(pairing, event, ns);
    } else if (event->edge == EVENT_INSTANT) {
        struct device_span instant;

        begin_span(&instant, event, ns);
        pairing->on_span(pairing->context, &instant);
    } else {
        struct open_span *open = find_open(pairing, &event->key);

        if (open && event->edge == EVENT_CORE_START)
            open->span.core_start_ns = ns;
        else if (open)
            open->span.core_end_ns = ns;
    }
}

/* Returns 1 if the span is left out. */
static size_t visit_open(const struct pairing *pairing, const struct open_span *open,
                         span_sink visit, void *context)
{
    struct device_span span = open->span;

    if (open->losses_at_start != pairing->loss_count)
        return 1;
    span.unfinished = true;
    span.end_ns = MAX(span.start_ns, pairing->latest_ns);
    span.core_start_ns = span.core_end_ns = 0;
    visit(context, &span);
    return 0;
}

size_t pairing_each_open(const struct pairing *pairing, span_sink visit, void *context)
{
    size_t left_out = 0;

    TABLE_EACH(spilled_span, spilled, &pairing->spilled)
        left_out += visit_open(pairing, &spilled->open, visit, context);
    for (size_t i = 0; i < PAIRING_CACHE_SLOTS; i++)
        if (pairing->cache[i].in_cache)
            left_out += visit_open(pairing, &pairing->cache[i], visit, context);
    return left_out;
}

void pairing_advance(struct pairing *pairing, int64_t ns)
{
    pairing->latest_ns = MAX(pairing->latest_ns, ns);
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
    for (size_t i = 0; i < PAIRING_CACHE_SLOTS; i++)
        pairing->cache[i].in_cache = false;
    pairing->open_count = 0;
}
