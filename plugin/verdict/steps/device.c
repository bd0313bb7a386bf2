/*
 * Overlaps the training thread's time with its device's. The thread runs ahead of the device, so
 * what it does while the device is busy costs nothing, unless the device later idles for it.
 */
#include "plugin/verdict/steps/rank_steps_builder.h"
#include "proto/util/text.h"

/* A device takes up to this long to start a task that is already in its queue. */
#define DISPATCH_NS (10 * US_NS)
/* A call that lasts so long is waiting for the device. */
#define BLOCKING_CALL_NS MS_NS
/* No host gets further ahead. A task that outlasts so many steps runs beside the job's work. */
#define MAX_STEPS_AHEAD 3

static int64_t busy_until_ns(const struct device_view *view)
{
    return MAX(view->kernels_until_ns, view->transfers_until_ns);
}

static bool is_stall(enum ledger_part part)
{
    return part != PART_RUNNING && part != PART_UNKNOWN && part != PART_PEER_WAIT &&
           part != PART_SLEEP && part != PART_LOCK_WAIT;
}

/* The thread ran and the device had nothing to do: it was catching up on its earlier stalls. */
static void pay_debts(struct device_overlap *step, int64_t running_ns)
{
    int64_t owed_ns = 0;

    if (running_ns <= 0)
        return;
#pragma GCC unroll 16
    for (int part = 0; part < PART_COUNT; part++)
        owed_ns += MAX(0, step->debts_ns[part]);
    for (int part = 0; owed_ns && part < PART_COUNT; part++)
        if (step->debts_ns[part] > 0) {
            int64_t paid_ns = (int64_t)((double)step->debts_ns[part] *
                                        MIN(1, (double)running_ns / (double)owed_ns));

            step->debts_ns[part] -= paid_ns;
            step->hidden_ns[part] -= paid_ns;
            step->hidden_ns[PART_RUNNING] += paid_ns;
        }
}

/* Takes what the ledger has divided since the last call, all of it busy or all of it idle. */
static void take_parts(struct device_view *view, const int64_t parts[PART_COUNT])
{
    struct device_overlap *step = &view->overlap;

    if (!view->is_busy) {
        pay_debts(step, parts[PART_RUNNING] - step->taken_ns[PART_RUNNING]);
    } else {
#pragma GCC unroll 16
        for (int part = 0; part < PART_COUNT; part++) {
            int64_t new_ns = parts[part] - step->taken_ns[part];

            step->hidden_ns[part] += new_ns;
            step->doubted_ns[part] += view->doubt_until_ns ? new_ns : 0;
            step->debts_ns[part] += is_stall(part) ? new_ns : 0;
        }
    }
    memcpy(step->taken_ns, parts, sizeof(step->taken_ns));
}

/* Where a kernel and a transfer overlap, the rank is waiting for nobody. */
static void count_until(struct device_view *view, int64_t ns)
{
    struct device_work *work = &view->work;
    int64_t from_ns = view->now_ns, transfers_ns;

    view->now_ns = MAX(from_ns, ns);
    if (!view->is_busy)
        return;
    transfers_ns = MAX(0, MIN(ns, view->transfers_until_ns) - MAX(from_ns, view->kernels_until_ns));
    work->transfers_ns += transfers_ns;
    *(view->has_untimed_waits ? &work->untimed_ns : &work->kernels_ns) +=
        view->now_ns - from_ns - transfers_ns;
    work->extrapolated_ns += (int64_t)MIN(view->waits_like_this * (double)transfers_ns,
                                          (double)(work->untimed_ns - work->extrapolated_ns));
}

static void turn(struct rank_steps_builder *builder, int64_t ns, bool is_busy)
{
    struct device_view *view = &builder->device;

    ledger_finish_step(&builder->ledger, ns);
    count_until(view, ns);
    if (builder->ledger.in_step) {
        ledger_advance(&builder->ledger, ns);
        take_parts(view, builder->ledger.step.parts);
    }
    view->is_busy = is_busy;
}

static void turn_busy(struct rank_steps_builder *builder, int64_t ns)
{
    if (builder->device.is_busy)
        count_until(&builder->device, ns);
    else
        turn(builder, ns, true);
}

static void turn_idle_by(struct rank_steps_builder *builder, int64_t ns)
{
    struct device_view *view = &builder->device;
    int64_t until_ns = busy_until_ns(view);

    if (!view->is_busy || ns <= until_ns + DISPATCH_NS)
        return;
    turn(builder, MAX(until_ns, view->now_ns), false);
    /* It had to wait for the device all the same, so its stalls were free. A spin has no record. */
    if (view->waits_until_ns >= until_ns ||
        (builder->stream.state == STREAM_IS_TIMED && !builder->stream.has_kernels))
        memset(view->overlap.debts_ns, 0, sizeof(view->overlap.debts_ns));
}

void device_reach(struct rank_steps_builder *builder, int64_t ns)
{
    struct device_view *view = &builder->device;

    if (view->next_until_ns && ns >= view->next_from_ns) {
        int64_t until_ns = view->next_until_ns;

        view->next_until_ns = 0;
        turn_idle_by(builder, view->next_from_ns);
        turn_busy(builder, view->next_from_ns);
        view->kernels_until_ns = MAX(view->kernels_until_ns, until_ns);
    }
    if (view->doubt_until_ns && ns >= view->doubt_until_ns) {
        turn(builder, MAX(view->doubt_until_ns, view->now_ns), true);
        view->doubt_until_ns = 0;
    }
    turn_idle_by(builder, ns);
}

void device_count_until(struct rank_steps_builder *builder, int64_t ns)
{
    count_until(&builder->device, ns);
}

void device_add_timed_work(struct rank_steps_builder *builder, const activity_t *span,
                           int64_t queued_ns, bool seems_busy_before)
{
    struct device_view *view = &builder->device;

    view->has_untimed_waits = span->count;
    view->waits_like_this = 0;
    view->next_from_ns = MAX(seems_busy_before ? span->start_ns : queued_ns, view->now_ns);
    if (queued_ns > view->next_from_ns) {
        turn(builder, view->next_from_ns, true);
        view->doubt_until_ns = queued_ns;
    }
    view->next_until_ns = span->end_ns > view->next_from_ns ? span->end_ns : 0;
    device_reach(builder, span->start_ns);
}

void device_add_timed_wait(struct rank_steps_builder *builder, const activity_t *span)
{
    struct device_view *view = &builder->device;

    turn_busy(builder, span->start_ns);
    view->waits_like_this = (double)span->count;
    view->transfers_until_ns = MAX(view->transfers_until_ns, span->end_ns);
}

int64_t device_waited_ns(struct rank_steps_builder *builder, int64_t ns)
{
    const struct device_view *view = &builder->device;

    device_reach(builder, ns);
    ledger_advance(&builder->ledger, ns);
    if (builder->device.is_busy) {
        count_until(&builder->device, ns);
        take_parts(&builder->device, builder->ledger.step.parts);
    }
    const struct step_row *earlier = stream_oldest_row(builder);
    int64_t on_host_ns =
        builder->ledger.step.parts[PART_PEER_WAIT] - view->overlap.hidden_ns[PART_PEER_WAIT];
    if (earlier && builder->stream.has_collectives)
        on_host_ns = (int64_t)MIN(earlier->shares[SHARE_PEERS], (float)MAX_TIME_NS);
    return on_host_ns + view->work.transfers_ns + view->work.extrapolated_ns;
}

static void note_running_kernel(struct rank_steps_builder *builder, const activity_t *record)
{
    struct running_kernel *running = &builder->rank->running_kernel;

    /* A stream runs one task at a time, so only that kernel's last record is missing. */
    if (running->since_ns && record->start_ns > running->since_ns &&
        record->device_id == running->device_id && record->stream_id == running->stream_id &&
        record->task_id != running->task_id)
        running->since_ns = 0;
    if (record->kind != RANKSCOPE_KERNEL || !record->unfinished || running->since_ns)
        return;
    *running = (struct running_kernel){.since_ns = record->start_ns,
                                       .until_ns = MAX(record->end_ns, builder->api_until_ns),
                                       .device_id = record->device_id,
                                       .stream_id = record->stream_id,
                                       .task_id = record->task_id};
    text_repair(running->name, sizeof(running->name), record->name);
}

void device_add(struct rank_steps_builder *builder, const activity_t *record)
{
    struct device_view *view = &builder->device;
    bool is_kernel = record->kind == RANKSCOPE_KERNEL;
    int64_t *until_ns = is_kernel ? &view->kernels_until_ns : &view->transfers_until_ns;

    if (record->kind != RANKSCOPE_COMMUNICATION)
        note_running_kernel(builder, record);
    /* What the thread did meanwhile helps to tell whether an unfinished kernel is stuck. */
    if (record->kind == RANKSCOPE_DEVICE_TASK || (is_kernel && record->unfinished))
        return;
    turn_busy(builder, record->start_ns);
    if (is_kernel && builder->stream.state == STREAM_IS_TIMED && !builder->stream.has_kernels) {
        builder->stream.has_kernels = true;
        view->doubt_until_ns = view->next_until_ns = 0;
        view->kernels_until_ns = MIN(view->kernels_until_ns, record->start_ns);
        view->has_untimed_waits = false;
    }
    view->work.kernels += is_kernel;
    if (is_kernel && record->end_ns > *until_ns)
        view->steps_outlasted = 0;
    *until_ns = MAX(*until_ns, record->end_ns);
}

void device_add_wait(struct rank_steps_builder *builder, const activity_t *record)
{
    struct running_kernel *running = &builder->rank->running_kernel;

    /* A capture's log ends where a kernel stuck. The call that waited for it shows for how long. */
    if (record->kind == RANKSCOPE_API && record->start_ns < running->since_ns + SECOND_NS)
        running->until_ns = MAX(running->until_ns, record->end_ns);
    if (record->kind != RANKSCOPE_API || record->end_ns - record->start_ns >= BLOCKING_CALL_NS)
        builder->device.waits_until_ns = MAX(builder->device.waits_until_ns, record->end_ns);
}

struct device_overlap device_end_overlap(struct rank_steps_builder *builder,
                                         const struct ledger_step *step)
{
    struct device_view *view = &builder->device;

    count_until(view, step->end_ns);
    take_parts(view, step->parts);
    struct device_overlap ended = view->overlap;
    view->overlap = (struct device_overlap){0};
    return ended;
}

struct device_work device_end_work(struct rank_steps_builder *builder, int64_t end_ns)
{
    struct running_kernel *running = &builder->rank->running_kernel;
    struct device_view *view = &builder->device;
    const struct device_work ended = view->work;

    view->work = (struct device_work){0};
    if (builder->in_tail && !stream_pending_rows(builder))
        return ended;
    if (ended.kernels || builder->stream.state != STREAM_IS_TIMED)
        if (view->kernels_until_ns > end_ns && ++view->steps_outlasted > MAX_STEPS_AHEAD)
            view->kernels_until_ns = end_ns;
    if (running->since_ns && ++running->steps_outlasted > MAX_STEPS_AHEAD)
        running->since_ns = 0;
    return ended;
}
