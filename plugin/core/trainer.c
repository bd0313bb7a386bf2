/* Updates a trainer's state, and appends its records to the store. */
#include "plugin/core/trainer_private.h"

void trainer_ref(struct trainer *trainer)
{
    private_of(trainer)->references++;
}

void trainer_unref(struct trainer *trainer)
{
    private_of(trainer)->references--;
}

bool trainer_is_referenced(const struct trainer *trainer)
{
    return private_of(trainer)->references;
}

void trainer_set_identity(struct trainer *trainer, const struct identity *identity)
{
    trainer->identity = *identity;
}

void trainer_set_attached(struct trainer *trainer, bool is_attached)
{
    trainer->is_attached = is_attached;
}

void trainer_detach(struct trainer *trainer)
{
    trainer->is_detached = true;
}

void trainer_discard(struct trainer *trainer)
{
    trainer->is_detached = private_of(trainer)->is_discarded = true;
}

static bool is_profiled(const struct trainer *trainer)
{
    return private_of(trainer)->profilers && !trainer->exited_ns;
}

static activity_t profiler_marker(const struct trainer *trainer, bool unfinished)
{
    return (activity_t){.kind = RANKSCOPE_MARKER,
                        .unfinished = unfinished,
                        .start_ns = private_of(trainer)->profiled_since_ns,
                        .end_ns = monotonic_ns(),
                        .name = private_of(trainer)->profiler_name,
                        .domain = DOMAIN_PROFILER,
                        .pid = (uint32_t)trainer->pid};
}

static void store_profiler_marker(struct trainer *trainer)
{
    const activity_t marker = profiler_marker(trainer, false);

    if (is_profiled(trainer))
        trainer_add(trainer, &marker);
}

void trainer_begin_profiling(struct trainer *trainer, const char *name)
{
    struct trainer_private *self = private_of(trainer);

    trainer_ref(trainer);
    if (self->profilers++)
        return;
    self->profiled_since_ns = monotonic_ns();
    self->profiler_name = name;
}

void trainer_end_profiling(struct trainer *trainer)
{
    if (private_of(trainer)->profilers == 1)
        store_profiler_marker(trainer);
    private_of(trainer)->profilers--;
    trainer_unref(trainer);
}

void trainer_each_open(const struct trainer *trainer, activity_sink sink, void *context)
{
    if (!is_profiled(trainer))
        return;
    const activity_t marker = profiler_marker(trainer, true);
    sink(context, &marker);
}

void trainer_note_exited(struct trainer *trainer, int64_t now_ns)
{
    store_profiler_marker(trainer);
    trainer->exited_ns = now_ns;
}

void trainer_set_retired(struct trainer *trainer, int64_t retired_ns)
{
    trainer->retired_ns = retired_ns;
}

void trainer_note_step_open(struct trainer *trainer, uint64_t number)
{
    trainer->step = number;
}

void trainer_note_step_ended(struct trainer *trainer, uint64_t number)
{
    trainer->step = number + 1;
    trainer->has_stepped = true;
}

static void append(struct trainer *trainer, struct store_log *log, const activity_t *activity,
                   int64_t at_ns, bool has_detail)
{
    if (!store_append(log, activity, at_ns, has_detail))
        private_of(trainer)->refused++;
}

static void add(struct trainer *trainer, const activity_t *activity, int64_t at_ns, bool has_detail)
{
    append(trainer, trainer->log, activity, at_ns, has_detail);
    LIST_EACH(const struct trainer_observer, observer, trainer->registry->observers)
        if (observer->on_record)
            observer->on_record(observer->context, trainer, activity);
}

void trainer_add_at(struct trainer *trainer, const activity_t *activity, int64_t at_ns)
{
    if (activity->kind == RANKSCOPE_GAP)
        trainer->lost += activity->lost;
    else
        trainer->records++;
    add(trainer, activity, at_ns, false);
    if (!activity_is_step(activity) || activity->unfinished)
        return;
    step_time_detector_add_step(&trainer->step_times, activity->start_ns, activity->end_ns);
    LIST_EACH(const struct trainer_observer, observer, trainer->registry->observers)
        if (observer->on_step)
            observer->on_step(observer->context, trainer, activity);
}

void trainer_add(void *trainer, const activity_t *activity)
{
    trainer_add_at(trainer, activity, activity->end_ns);
}

void trainer_add_lasting(struct trainer *trainer, const activity_t *record)
{
    append(trainer, trainer->groups, record, record->end_ns, false);
    trainer_add(trainer, record);
}

void trainer_add_exit(struct trainer *trainer, const activity_t *exit)
{
    if ((pid_t)exit->pid == trainer->pid) {
        trainer->exit = *exit;
        trainer->exit.comm = NULL;
    }
    trainer_add(trainer, exit);
}

void trainer_add_gap(struct trainer *trainer, const char *source, uint64_t lost, int64_t start_ns,
                     int64_t end_ns)
{
    if (!lost)
        return;
    activity_t gap = activity_gap(source, lost, start_ns, end_ns);
    trainer_add(trainer, &gap);
}

void trainer_add_gap_now(struct trainer *trainer, const char *source, uint64_t lost)
{
    int64_t now_ns = monotonic_ns();

    trainer_add_gap(trainer, source, lost, now_ns, now_ns);
}

void trainer_add_store_gap(struct trainer *trainer, int64_t now_ns)
{
    uint64_t refused = private_of(trainer)->refused;

    private_of(trainer)->refused = 0;
    trainer_add_gap(trainer, "store", refused, now_ns, now_ns);
}

void trainer_add_sum(struct trainer *trainer, const activity_t *sum)
{
    trainer->records++;
    add(trainer, sum, sum->end_ns, private_of(trainer)->detail_windows);
}

void trainer_add_detail(struct trainer *trainer, const activity_t *span)
{
    if (private_of(trainer)->detail_windows)
        append(trainer, private_of(trainer)->detail, span, span->end_ns, false);
}

struct store_log *trainer_open_detail(struct trainer *trainer)
{
    struct trainer_private *self = private_of(trainer);

    if (!self->detail)
        self->detail = store_log_new(&trainer->registry->scratch, trainer->tenant);
    if (self->detail)
        self->detail_readers++;
    return self->detail;
}

void trainer_close_detail(struct trainer *trainer)
{
    struct trainer_private *self = private_of(trainer);

    if (--self->detail_readers)
        return;
    store_log_free(self->detail);
    self->detail = NULL;
}

void trainer_want_detail(struct trainer *trainer, int change)
{
    private_of(trainer)->detail_windows += (unsigned)change;
}

struct rankscope_trainer trainer_describe(const struct trainer *trainer)
{
    return (struct rankscope_trainer){
        .host = trainer->registry->host,
        .job = trainer->identity.job,
        .attempt = trainer->identity.attempt,
        .rank = trainer->identity.rank,
        .uid = trainer->uid,
        .pid = (uint32_t)trainer->pid,
        .local_rank = trainer->identity.local_rank,
        .world_size = trainer->identity.world_size,
        .container = trainer->container.inode,
    };
}
