/* Builds a rank's steps: a row for each step of the ledger, and the state after the last. */
#include "plugin/verdict/steps/rank_steps_builder.h"
#include "proto/util/text.h"

#include <signal.h>

/* Some dozens of page faults, or one that fills a huge page or reads a disk. */
#define MIN_FAULTS_NS (50 * US_NS)
/* Signs of progress that are no further apart count for the time between them. */
#define PROGRESS_GAP_NS (500 * MS_NS)
/* Workers are busy if they were kept from a CPU for a third of a window of at least this length. */
#define STARVED_WINDOW_NS (200 * MS_NS)

static int64_t hole_time_ns(const struct hole *hole, int64_t from_ns, int64_t to_ns)
{
    return MAX(0, MIN(hole->to_ns, to_ns) - MAX(hole->from_ns, from_ns));
}

static int64_t holes_in_step_ns(const struct rank_steps_builder *builder,
                                const struct ledger_step *step)
{
    int64_t sum_ns = 0;

    BUFFER_EACH(const struct hole, hole, &builder->holes)
        sum_ns = MIN(sum_ns + hole_time_ns(hole, step->start_ns, step->end_ns), MAX_TIME_NS);
    return MAX(sum_ns, builder->seen.hole_ns);
}

static void fill_row(struct rank_steps_builder *builder, const struct ledger_step *step,
                     struct step_row *row)
{
    const struct step_extras *seen = &builder->seen;

    *row = (struct step_row){
        .number = step->number,
        .start_ns = step->start_ns,
        .wall_ns = step->end_ns - step->start_ns,
        .arrival_ns = (float)MAX(0, seen->arrival_ns - step->start_ns),
        .profiled_ns = (float)hole_time_ns(&builder->profiled, step->start_ns, step->end_ns),
        .calls = seen->calls,
        .hole_ns = holes_in_step_ns(builder, step),
        .progress_ns = seen->progress_ns,
        .effort_ns = seen->effort_ns,
        .resident_bytes = seen->resident_bytes,
        .is_unsound = seen->is_unsound || step->is_contradicted,
        .has_gap = step->has_gap,
    };
    memcpy(row->parts, step->parts, sizeof(row->parts));
    shares_close(builder, step, row);
}

static void on_step(void *context, const struct ledger_step *step)
{
    struct rank_steps_builder *builder = context;
    struct step_row *row =
        builder->in_tail ? &builder->rank->tail : buffer_grow(&builder->rank->steps, sizeof(*row));

    builder->is_out_of_memory |= !row;
    if (row)
        fill_row(builder, step, row);
    if (!builder->in_tail && !communicators_end_step(builder->rank, &builder->calls, step->number))
        builder->is_out_of_memory = true;
    builder->seen = (struct step_extras){.is_unsound = builder->unsound_until_ns > step->end_ns};
}

/* To the ledger, the time after a step is one more, whose end is set once it is known. */
static int begin_tail(struct rank_steps_builder *builder, const struct rankscope_trainer *trainer,
                      uint64_t number, int64_t start_ns)
{
    const activity_t step = {.kind = RANKSCOPE_MARKER,
                             .domain = DOMAIN_STEP,
                             .id = number,
                             .tid = builder->rank->tid,
                             .start_ns = start_ns,
                             .end_ns = MAX_TIME_NS};

    builder->in_tail = true;
    return ledger_add(&builder->ledger, trainer, &step);
}

static void end_tail(struct rank_steps_builder *builder, int64_t end_ns)
{
    if (!builder->in_tail)
        return;
    builder->ledger.step.end_ns =
        MAX(end_ns, MAX(builder->ledger.now_ns, builder->ledger.step.start_ns));
    ledger_finish_step(&builder->ledger, INT64_MAX);
    builder->in_tail = false;
}

static void note_coverage(struct rank_steps *rank, const struct rankscope_trainer *trainer)
{
    rank->lacks_scheduler |= !trainer->scheduler_since_ns;
    rank->lacks_memory |= !trainer->memory_since_ns;
}

static int add_step(struct rank_steps_builder *builder, const struct rankscope_trainer *trainer,
                    const activity_t *marker)
{
    struct rank_steps *rank = builder->rank;

    /* Of several traces, an earlier one may have seen this step unfinished. */
    if (builder->ledger.in_step && builder->ledger.step.number == marker->id &&
        builder->ledger.step.start_ns == marker->start_ns &&
        (marker->unfinished || !builder->in_tail))
        return 0;
    end_tail(builder, marker->start_ns);
    ledger_finish_step(&builder->ledger, INT64_MAX);
    /* The trace began between two of the host's steps, and the device's are numbered otherwise. */
    if (builder->steps == DEVICE_STEPS)
        rank->steps.size = builder->stream.pending.size = 0;
    if (marker->id || !marker->unfinished)
        builder->steps = HOST_STEPS;
    if (!rank_steps_count(rank))
        rank->saw_start =
            trainer->scheduler_since_ns && marker->start_ns > trainer->scheduler_since_ns;
    rank->tail = (struct step_row){0};
    rank->tid = marker->tid;
    rank->began_ns = marker->start_ns;
    rank->has_open_step = marker->unfinished;
    note_coverage(rank, trainer);
    return marker->unfinished ? begin_tail(builder, trainer, marker->id, marker->start_ns)
                              : ledger_add(&builder->ledger, trainer, marker);
}

/*
 * A graph that loops on the device logs its steps there. They stand in where the host ends none.
 * Each runs from the end of the one before, so that a wait for the host is inside it.
 */
static void add_device_step(struct rank_steps_builder *builder, const activity_t *marker)
{
    struct rank_steps *rank = builder->rank;

    if (builder->steps == HOST_STEPS ||
        (builder->steps == DEVICE_STEPS && marker->device_id != builder->stepping_device))
        return;
    builder->steps = DEVICE_STEPS;
    builder->stepping_device = marker->device_id;
    rank->began_ns = marker->start_ns;
    rank->has_open_step |= marker->unfinished;
    if (!builder->in_tail)
        return;
    /* Steps are missing before it, and the time that they took is no wait for the host. */
    if (rank_steps_count(rank) && marker->id > builder->ledger.step.number) {
        int64_t before_ns = marker->start_ns - builder->ledger.step.start_ns;

        if (before_ns > marker->end_ns - marker->start_ns)
            builder->seen.hole_ns = before_ns;
    }
    builder->ledger.step.number = marker->id;
    if (marker->unfinished)
        return;
    builder->ledger.step.end_ns = marker->end_ns;
    builder->in_tail = false;
}

static void add_collective(struct rank_steps_builder *builder, const activity_t *record)
{
    struct rank_steps *rank = builder->rank;

    if (record->tid && record->pid != rank->trainer.pid)
        return;
    if (activity_is_timed_collective(record)) {
        stream_add_collective(builder, record);
        return;
    }
    if (record->tid)
        builder->seen.arrival_ns = rank->began_ns = record->start_ns;
    else
        device_add(builder, record);
    /* The timed ones have the numbers and the groups of the host's calls. */
    if (!record->tid && builder->stream.has_collectives)
        return;
    if (!communicators_add_operation(rank, &builder->calls, record, builder->ledger.step.number))
        builder->is_out_of_memory = true;
    const struct communicator *group = rank_steps_get_communicator(rank, record->comm_name);
    if (group && !builder->stream.has_collectives)
        segments_add(builder, record, group, 0);
}

/* Those of one step count as one, with the time between them. */
static void add_profiler(struct rank_steps_builder *builder, const activity_t *record)
{
    struct hole *profiled = &builder->profiled;

    if (profiled->to_ns <= builder->ledger.step.start_ns)
        profiled->from_ns = record->start_ns;
    profiled->to_ns = MAX(profiled->to_ns, record->end_ns);
}

static bool is_hooks_instant(const activity_t *marker)
{
    return marker->start_ns == marker->end_ns &&
           (!strcmp(marker->domain, DOMAIN_LOSS) || !strcmp(marker->domain, DOMAIN_LOOP));
}

static void add_marker(struct rank_steps_builder *builder, const activity_t *record)
{
    struct rank_steps *rank = builder->rank;

    if (record->source_kind != RANKSCOPE_HOST && !strcmp(record->domain, DOMAIN_STEP))
        add_device_step(builder, record);
    if (activity_is_stream_span(record))
        stream_add_span(builder, record);
    if (record->source_kind != RANKSCOPE_HOST || !strcmp(record->domain, DOMAIN_GC))
        return;
    if (!strcmp(record->domain, "profiler")) {
        add_profiler(builder, record);
        return;
    }
    if (!strcmp(record->domain, DOMAIN_LOSS) && record->pid == rank->trainer.pid)
        failures_add_loss(rank, record);
    /* The steps so far were inferred from a loop in the start-up. */
    if (!strcmp(record->domain, DOMAIN_LOOP) && !strcmp(record->name, LOOP_TRAINING_BEGINS))
        rank->steps.size = builder->stream.pending.size = 0;
    contributions_add_range(builder, record);
    if (record->tid == rank->tid && !is_hooks_instant(record)) {
        rank->began_ns = record->start_ns;
        communicators_add_range(&builder->calls, record);
    }
    if (!record->unfinished && !strcmp(record->domain, DOMAIN_CHECKPOINT))
        rank->saved_ns = record->end_ns;
}

static void add_exit(struct rank_steps *rank, const activity_t *record)
{
    bool is_worker = record->pid != rank->trainer.pid;
    bool has_failed = (record->signal || record->status) && record->signal != SIGTERM;
    activity_t *kept = is_worker ? &rank->worker_exit : &rank->exit;

    if (is_worker && (!has_failed || rank->exit.kind))
        return;
    *kept = *record;
    kept->comm = NULL;
    if (is_worker)
        text_repair(rank->worker_comm, sizeof(rank->worker_comm), record->comm);
}

static void add_gap(struct rank_steps_builder *builder, const activity_t *gap)
{
    builder->rank->lost += gap->lost;
    /* The ledger allows for the kernel's losses. A lost collective would look like work. */
    if (!strcmp(gap->source, "kernel") || !strcmp(gap->source, "setuid"))
        return;
    builder->seen.is_unsound = true;
    builder->unsound_until_ns = MAX(builder->unsound_until_ns, gap->end_ns);
}

static void add_counter(struct rank_steps_builder *builder, const activity_t *counter)
{
    if (!strcmp(counter->name, COUNTER_RESIDENT))
        builder->seen.resident_bytes = counter->value;
    else if (!strcmp(counter->name, COUNTER_TORN))
        builder->rank->torn_count += counter->value;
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
        return true;
    case RANKSCOPE_COUNTER:
        return record->end_ns > record->start_ns;
    default:
        return false;
    }
}

static void add_progress(struct rank_steps_builder *builder, const activity_t *record)
{
    struct rank_steps *rank = builder->rank;
    int64_t from_ns = MAX(rank->progressed_ns, builder->ledger.step.start_ns);
    /* A Sum or a Counter shows progress all through it, and one long span only at its end. */
    bool is_spread = record->kind == RANKSCOPE_SUM || record->kind == RANKSCOPE_COUNTER;
    int64_t first_end_ns = is_spread ? record->start_ns : record->end_ns;

    /* A busy worker for which the loader waits may be in an endless loop. */
    if (record->kind == RANKSCOPE_COUNTER && !strcmp(record->name, COUNTER_WORKER_CPU) &&
        ledger_range(&builder->ledger) == PART_DATA_WAIT)
        return;
    if (record->kind == RANKSCOPE_COUNTER)
        rank->counted_ns = MAX(rank->counted_ns, record->end_ns);
    builder->seen.effort_ns += record->kind == RANKSCOPE_SUM
                                   ? (float)record->total_ns
                                   : (float)(record->end_ns - record->start_ns);
    if (first_end_ns - from_ns > PROGRESS_GAP_NS)
        from_ns = first_end_ns;
    builder->seen.progress_ns += MAX(0, record->end_ns - from_ns);
    rank->progressed_ns = MAX(rank->progressed_ns, record->end_ns);
}

/* On a loaded host, a busy worker gets too little CPU time for a Counter. Its waits show it. */
static void add_starved_worker(struct rank_steps_builder *builder, const activity_t *record)
{
    struct rank_steps *rank = builder->rank;

    if (record->state != RANKSCOPE_PREEMPTED && record->state != RANKSCOPE_THROTTLED)
        return;
    if (record->pid == rank->trainer.pid || ledger_range(&builder->ledger) == PART_DATA_WAIT)
        return;
    struct off_cpu_phases phases = off_cpu_phases_of(record);
    if (!builder->starved_ns)
        builder->starved_from_ns = record->start_ns;
    builder->starved_ns += phases.run_delay_ns + phases.throttled_ns;

    int64_t window_ns = record->end_ns - builder->starved_from_ns;
    if (window_ns < STARVED_WINDOW_NS)
        return;
    if (builder->starved_ns >= window_ns / 3)
        rank->counted_ns = MAX(rank->counted_ns, record->end_ns);
    builder->starved_ns = 0;
}

static void add_record(struct rank_steps_builder *builder, const activity_t *record)
{
    switch (record->kind == RANKSCOPE_SUM && record->of == RANKSCOPE_OFF_CPU ? record->of
                                                                             : record->kind) {
    case RANKSCOPE_OFF_CPU:
        contributions_add_off_cpu(builder, record);
        add_starved_worker(builder, record);
        break;
    case RANKSCOPE_MARKER:
        add_marker(builder, record);
        break;
    case RANKSCOPE_COMMUNICATION:
        add_collective(builder, record);
        break;
    case RANKSCOPE_GROUP:
        builder->is_out_of_memory |=
            !communicators_add_group(builder->rank, record->comm_name, record->ranks,
                                     record->rank_count, record->description);
        break;
    case RANKSCOPE_API:
        builder->seen.calls++;
        if (record->tid != builder->rank->tid)
            break;
        builder->api_until_ns = MAX(builder->api_until_ns, record->end_ns);
        device_add_wait(builder, record);
        break;
    case RANKSCOPE_KERNEL:
    case RANKSCOPE_DEVICE_TASK:
        device_add(builder, record);
        break;
    case RANKSCOPE_SAMPLE:
        samples_add(builder, record);
        break;
    case RANKSCOPE_EXCEPTION:
        failures_add_exception(builder, record);
        break;
    case RANKSCOPE_FACT:
        builder->is_out_of_memory |=
            !rank_steps_set_fact(builder->rank, record->name, record->text);
        break;
    case RANKSCOPE_COUNTER:
        add_counter(builder, record);
        break;
    case RANKSCOPE_EXIT:
        add_exit(builder->rank, record);
        break;
    case RANKSCOPE_GAP:
        add_gap(builder, record);
        break;
    default:
        contributions_add_stall(builder, record);
    }
}

static void reach(struct rank_steps_builder *builder, const activity_t *record)
{
    struct rank_steps *rank = builder->rank;

    rank->first_ns = rank->first_ns ? rank->first_ns : record->start_ns;
    rank->last_ns = MAX(rank->last_ns, record->end_ns);
    segments_reach(builder, record->start_ns);
    device_reach(builder, record->start_ns);
}

int rank_steps_builder_add_time(struct rank_steps_builder *builder,
                                const struct rankscope_trainer *trainer, const activity_t *record)
{
    const struct ledger_step *before = &builder->ledger.step;
    int result = 0;

    reach(builder, record);
    if (record->start_ns >= before->end_ns)
        ledger_finish_step(&builder->ledger, record->start_ns);
    if (!builder->ledger.in_step)
        result = before->end_ns ? begin_tail(builder, trainer, before->number + 1, before->end_ns)
                                : begin_tail(builder, trainer, 0, record->start_ns);
    return result ? result : ledger_add(&builder->ledger, trainer, record);
}

int rank_steps_builder_add(struct rank_steps_builder *builder,
                           const struct rankscope_trainer *trainer, const activity_t *activity)
{
    struct rank_steps *rank = builder->rank;

    if (activity->kind == RANKSCOPE_MARKER && activity_is_step(activity)) {
        reach(builder, activity);
        return add_step(builder, trainer, activity);
    }
    int result = rank_steps_builder_add_time(builder, trainer, activity);
    add_record(builder, activity);
    if (shows_progress(activity))
        add_progress(builder, activity);
    if (builder->steps == DEVICE_STEPS)
        note_coverage(rank, trainer);
    return builder->is_out_of_memory ? -ENOMEM : result;
}

struct rank_steps_builder *rank_steps_builder_new(const struct rankscope_trainer *trainer,
                                                  const struct buffer *holes)
{
    struct rank_steps_builder *builder = calloc(1, sizeof(*builder));

    if (!builder)
        return NULL;
    builder->rank = rank_steps_new(trainer);
    builder->ledger = (struct ledger){.on_step = on_step, .context = builder};
    builder->holes = holes ? *holes : (struct buffer){0};
    if (builder->rank)
        return builder;
    free(builder);
    return NULL;
}

/* Whether the training thread is known, or safely taken, to have begun nothing in the hole. */
static bool stood_still_in(const struct rank_steps *rank, const struct hole *hole)
{
    const struct contributor *thread = rank_steps_thread(rank, rank->tid);

    if (thread && thread->wait.start_ns <= hole->from_ns && thread->wait.end_ns >= hole->to_ns)
        return true;
    TABLE_EACH(communicator, group, &rank->communicators)
        if (group->current.start_ns <= hole->from_ns && group->current.end_ns >= hole->to_ns)
            return true;
    /* As when the stacks of a hang are fetched after its trace. */
    return hole->from_ns - rank->began_ns > hole->to_ns - hole->from_ns;
}

static void allow_for_hole(struct rank_steps *rank, const struct hole *hole)
{
    struct running_kernel *kernel = &rank->running_kernel;

    /* What the later trace does not have ended before it. */
    communicators_close_before(&rank->communicators, hole->to_ns);
    if (kernel->until_ns < hole->to_ns)
        *kernel = (struct running_kernel){0};
    if (hole->to_ns <= rank->tail.start_ns || stood_still_in(rank, hole))
        return;
    rank->tail.is_unsound = true;
    int64_t ns =
        hole_time_ns(hole, MAX(rank->began_ns, rank->tail.start_ns), rank_steps_end_ns(rank));
    rank->unwatched_ns = MIN(rank->unwatched_ns + ns, MAX_TIME_NS);
}

struct rank_steps *rank_steps_builder_finish(struct rank_steps_builder *builder)
{
    struct rank_steps *rank = builder->rank;
    int64_t end_ns = rank->exit.kind ? rank->exit.end_ns : rank->last_ns;

    segments_reach(builder, end_ns);
    device_reach(builder, end_ns);
    end_tail(builder, end_ns);
    ledger_finish_step(&builder->ledger, INT64_MAX);
    stream_finish(builder);
    BUFFER_EACH(const struct hole, hole, &builder->holes)
        allow_for_hole(rank, hole);
    if (builder->is_out_of_memory)
        return NULL;
    builder->rank = NULL;
    return rank;
}

void rank_steps_builder_free(struct rank_steps_builder *builder)
{
    if (!builder)
        return;
    rank_steps_free(builder->rank);
    ledger_free(&builder->ledger);
    buffer_free(&builder->stream.pending);
    buffer_free(&builder->channels);
    buffer_free(&builder->open_operations);
    free(builder);
}
