/* Buffers short spans until their boundaries are known, then adds them up by thread and state. */
#include "plugin/sources/span_aggregator.h"

#include "proto/record/holders.h"

#define MAX_SUM_AGE_NS SECOND_NS
/* Longer than the longest span that may be summed. */
#define BOUNDARY_MEMORY_NS (150 * MS_NS)
#define MAX_SUMS 4096
#define SUM_HOLDERS 4

struct sum_key {
    uint32_t pid, tid;
    uint8_t kind, state, on_lock, nested;
};

struct short_span {
    struct sum_key key;
    uint32_t next_pid, waker_pid, waker_tid, cpu;
    int64_t start_ns, end_ns;
    uint64_t own_ns, run_delay_ns, throttled_ns, lead_ns;
    struct holder_share holder;
    char comm[COMM_BYTES], next_comm[COMM_BYTES], waker_comm[COMM_BYTES];
};

struct sum {
    struct entry entry;
    activity_t activity;
    int64_t limit_ns; /* the first boundary after its start */
    uint32_t holder_count;
    struct holder_share holders[SUM_HOLDERS];
};

static void copy_comm(char out[COMM_BYTES], const char *comm)
{
    if (comm)
        memcpy(out, comm, strnlen(comm, COMM_BYTES - 1));
}

void span_aggregator_add_span(struct span_aggregator *aggregator, const activity_t *span)
{
    struct short_span *copy = buffer_grow(&aggregator->spans, sizeof(*copy));
    uint32_t holders = 0;

    if (!copy) {
        aggregator->sink(aggregator->context, span);
        return;
    }
    *copy = (struct short_span){
        .key = {span->pid, span->tid, (uint8_t)span->kind, (uint8_t)span->state, span->on_lock,
                span->nested},
        .next_pid = span->next_pid,
        .waker_pid = span->waker_pid,
        .waker_tid = span->waker_tid,
        .cpu = span->cpu,
        .start_ns = span->start_ns,
        .end_ns = span->end_ns,
        .own_ns = span->own_ns,
        .run_delay_ns = span->run_delay_ns,
        .throttled_ns = span->throttled_ns,
        .lead_ns = span->lead_ns,
    };
    copy_comm(copy->comm, span->comm);
    copy_comm(copy->next_comm, span->next_comm);
    copy_comm(copy->waker_comm, span->waker_comm);
    if (span->holder_count)
        holders_add(&copy->holder, &holders, 1, span->holders[0].pid, span->holders[0].comm,
                    span->holders[0].held_ns);
}

void span_aggregator_add_boundary(struct span_aggregator *aggregator, int64_t at_ns)
{
    if (at_ns >= aggregator->horizon_ns &&
        !buffer_append(&aggregator->boundaries, &at_ns, sizeof(at_ns)))
        aggregator->horizon_ns = at_ns;
}

size_t span_aggregator_backlog(const struct span_aggregator *aggregator)
{
    return BUFFER_COUNT(&aggregator->spans, struct short_span) +
           BUFFER_COUNT(&aggregator->boundaries, int64_t);
}

static size_t boundaries_until(const struct span_aggregator *aggregator, int64_t ns)
{
    return buffer_count_below(&aggregator->boundaries, sizeof(int64_t), 0, (uint64_t)ns + 1);
}

static int64_t boundary_after(const struct span_aggregator *aggregator, int64_t ns)
{
    size_t index = boundaries_until(aggregator, ns);

    return index < BUFFER_COUNT(&aggregator->boundaries, int64_t)
               ? ((const int64_t *)aggregator->boundaries.data)[index]
               : INT64_MAX;
}

static activity_t record_of(const struct short_span *span)
{
    return (activity_t){
        .kind = span->key.kind,
        .pid = span->key.pid,
        .tid = span->key.tid,
        .state = span->key.state,
        .on_lock = span->key.on_lock,
        .nested = span->key.nested,
        .start_ns = span->start_ns,
        .end_ns = span->end_ns,
    };
}

static void emit_span(struct span_aggregator *aggregator, struct short_span *span)
{
    activity_t activity = record_of(span);
    struct rankscope_holder holder;

    activity.comm = span->comm;
    activity.next_pid = span->next_pid;
    activity.next_comm = span->next_comm;
    activity.waker_pid = span->waker_pid;
    activity.waker_tid = span->waker_tid;
    activity.waker_comm = span->waker_comm;
    activity.cpu = span->cpu;
    activity.own_ns = span->own_ns;
    activity.run_delay_ns = span->run_delay_ns;
    activity.throttled_ns = span->throttled_ns;
    activity.lead_ns = span->lead_ns;
    holders_attach(&span->holder, span->holder.pid != 0, &holder, &activity);
    aggregator->sink(aggregator->context, &activity);
}

static void emit_sum(struct span_aggregator *aggregator, struct sum *sum)
{
    struct rankscope_holder holders[SUM_HOLDERS];

    holders_attach(sum->holders, sum->holder_count, holders, &sum->activity);
    aggregator->sink(aggregator->context, &sum->activity);
    table_remove(&aggregator->sums, sum);
}

static struct sum *sum_for(struct span_aggregator *aggregator, const struct short_span *span)
{
    struct sum *sum = table_find(&aggregator->sums, &span->key, sizeof(span->key));

    if (sum && span->start_ns >= sum->activity.start_ns && span->end_ns <= sum->limit_ns)
        return sum;
    if (sum)
        emit_sum(aggregator, sum);
    int64_t limit_ns = boundary_after(aggregator, span->start_ns);
    if (span->start_ns < aggregator->horizon_ns || span->end_ns > limit_ns)
        return NULL;
    if (table_count(&aggregator->sums) >= MAX_SUMS)
        emit_sum(aggregator, table_oldest(&aggregator->sums));
    sum = table_add(&aggregator->sums, &span->key, sizeof(span->key), sizeof(*sum));
    if (sum) {
        sum->activity = record_of(span);
        sum->activity.kind = RANKSCOPE_SUM;
        sum->activity.of = span->key.kind;
        sum->limit_ns = limit_ns;
    }
    return sum;
}

static void add_to_sum(struct span_aggregator *aggregator, struct short_span *span)
{
    struct sum *sum = sum_for(aggregator, span);

    if (!sum) {
        emit_span(aggregator, span);
        return;
    }
    sum->activity.end_ns = MAX(sum->activity.end_ns, span->end_ns);
    sum->activity.count++;
    sum->activity.total_ns += (uint64_t)(span->end_ns - span->start_ns);
    sum->activity.own_ns += span->own_ns;
    sum->activity.run_delay_ns += span->run_delay_ns;
    sum->activity.throttled_ns += span->throttled_ns;
    sum->activity.lead_ns += span->lead_ns;
    holders_add(sum->holders, &sum->holder_count, SUM_HOLDERS, span->holder.pid, span->holder.comm,
                span->holder.held_ns);
}

static int earliest_first(const void *left, const void *right)
{
    return ORDER(*(const int64_t *)left, *(const int64_t *)right);
}

/* An insertion sort, since boundaries come nearly in order. qsort() takes over if they do not. */
static void sort_boundaries(struct buffer *boundaries)
{
    size_t count = BUFFER_COUNT(boundaries, int64_t), moves = 0;
    int64_t *times_ns = boundaries->data;

    for (size_t i = 1; i < count; i++) {
        int64_t ns = times_ns[i];
        size_t at = i;

        for (; at && times_ns[at - 1] > ns; at--)
            times_ns[at] = times_ns[at - 1];
        times_ns[at] = ns;
        moves += i - at;
        if (moves > 16 * count) {
            buffer_sort(boundaries, sizeof(int64_t), earliest_first);
            return;
        }
    }
}

void span_aggregator_process(struct span_aggregator *aggregator, int64_t read_ns)
{
    sort_boundaries(&aggregator->boundaries);
    TABLE_EACH(sum, sum, &aggregator->sums)
        sum->limit_ns = MIN(sum->limit_ns, boundary_after(aggregator, sum->activity.start_ns));
    BUFFER_EACH(struct short_span, span, &aggregator->spans)
        add_to_sum(aggregator, span);
    aggregator->spans.size = 0;
    if (aggregator->spans.capacity > 256 * KIB)
        buffer_free(&aggregator->spans);

    TABLE_EACH(sum, sum, &aggregator->sums)
        if (sum->limit_ns < read_ns || read_ns - sum->activity.start_ns >= MAX_SUM_AGE_NS)
            emit_sum(aggregator, sum);
    aggregator->horizon_ns = MAX(aggregator->horizon_ns, read_ns - BOUNDARY_MEMORY_NS);
    buffer_drop_front(&aggregator->boundaries,
                      boundaries_until(aggregator, aggregator->horizon_ns) * sizeof(int64_t));
}

void span_aggregator_flush(struct span_aggregator *aggregator)
{
    TABLE_EACH(sum, sum, &aggregator->sums)
        emit_sum(aggregator, sum);
}

void span_aggregator_free(struct span_aggregator *aggregator)
{
    buffer_free(&aggregator->spans);
    buffer_free(&aggregator->boundaries);
    table_clear(&aggregator->sums);
}
