/* Adding, limiting and forgetting trainers. */
#include "plugin/core/registry.h"

#include <unistd.h>

#define MAX_RETIRED 1024
#define MAX_KEPT_OF_USER 2048
#define MIN_THREAD_IDS 1024 /* that a trainer keeps, whatever its user's others have */
#define MAX_THREAD_IDS 65536
#define MAX_THREAD_IDS_OF_USER (4 * MAX_THREAD_IDS)
#define SCRATCH_BYTES (32 * MIB)
#define CLOCK_STEP_NS MS_NS

void registry_init(struct registry *registry, const struct config *config, struct log *log)
{
    *registry = (struct registry){
        .config = config,
        .log = log,
        .store.limit_bytes = config->store_bytes,
        .scratch.limit_bytes = SCRATCH_BYTES,
    };
    gethostname(registry->host, sizeof(registry->host) - 1);
}

static void remove_trainer(struct registry *registry, struct trainer *trainer)
{
    DL_DELETE(registry->trainers, trainer);
    store_log_free(trainer->log);
    span_aggregator_free(&trainer->aggregator);
    trainer_forget_thread_ids(trainer);
    trainer->tenant->trainers--;
    containers_release(&registry->containers, &trainer->container);
    free(trainer);
}

void registry_free(struct registry *registry)
{
    while (registry->trainers)
        remove_trainer(registry, registry->trainers);
    table_clear(&registry->tenants);
}

/* NULL when out of memory. */
static struct tenant *registry_tenant(struct registry *registry, tenant_id id)
{
    struct tenant *tenant =
        table_get(&registry->tenants, &id, sizeof(id), sizeof(*tenant), SIZE_MAX);

    if (!tenant)
        return NULL;
    tenant->id = id;
    tenant->is_trusted = tenant_is_trusted(id);
    return tenant;
}

static void forget(struct registry *registry, struct trainer *trainer)
{
    registry->forgotten_until_ns = MAX(registry->forgotten_until_ns, trainer->retired_ns);
    if (registry->on_forget)
        registry->on_forget(registry->step_table, trainer);
    remove_trainer(registry, trainer);
}

/* The oldest of the user who has most, so that one user's churn cannot erase another's crash. */
static struct trainer *least_needed(const struct registry *registry)
{
    struct tally {
        struct entry entry;
        unsigned count;
        struct trainer *oldest;
    } * tally, *most = NULL;
    struct table users = {0};
    struct trainer *trainer;

    DL_FOREACH(registry->trainers, trainer) {
        if (!trainer->retired_ns || trainer->readers)
            continue;
        tally =
            table_get(&users, &trainer->tenant->id, sizeof(tenant_id), sizeof(*tally), SIZE_MAX);
        if (!tally)
            break;
        if (!tally->count++ || trainer->retired_ns < tally->oldest->retired_ns)
            tally->oldest = trainer;
        if (!most || tally->count > most->count)
            most = tally;
    }
    trainer = most ? most->oldest : NULL;
    table_clear(&users);
    return trainer;
}

void registry_expire(struct registry *registry)
{
    int64_t cutoff_ns = monotonic_ns() - registry->config->keep_exited_ns;
    struct trainer *trainer, *next;
    size_t retired = 0;

    DL_FOREACH_SAFE(registry->trainers, trainer, next) {
        if (!trainer->retired_ns || trainer->readers)
            continue;
        if (trainer->is_mistaken)
            remove_trainer(registry, trainer);
        else if (trainer->retired_ns <= cutoff_ns)
            forget(registry, trainer);
        else
            retired++;
    }
    for (; retired > MAX_RETIRED && (trainer = least_needed(registry)); retired--)
        forget(registry, trainer);
    /* A process that has changed its container may still have a ring of the former tenant's. */
    TABLE_EACH(tenant, tenant, &registry->tenants)
        if (!tenant->trainers && !tenant->listed_ranks && !tenant->ring_bytes)
            table_remove(&registry->tenants, tenant);
}

static void keep(struct trainer *trainer, struct store_log *log, const activity_t *activity,
                 int64_t at_ns, bool has_detail)
{
    trainer->unkept += !store_append(log, activity, at_ns, has_detail);
}

static void on_sum(void *context, const activity_t *activity)
{
    struct trainer *trainer = context;

    trainer->records++;
    trainer->kernel_records++;
    keep(trainer, trainer->log, activity, activity->end_ns, trainer->detail_wanted);
}

int registry_add(struct registry *registry, const struct identity *identity, uid_t uid,
                 const struct container *container, pid_t pid, struct trainer **out,
                 error_text *error)
{
    uint64_t limit = registry->config->max_trainers, all = 0, own = 0;
    struct trainer *trainer;
    struct tenant *tenant;

    registry_expire(registry);
    tenant = registry_tenant(registry, tenant_of(uid, container));
    if (!tenant)
        return fail_memory(error);
    DL_FOREACH(registry->trainers, trainer) {
        all += !trainer->retired_ns;
        own += !trainer->retired_ns && trainer->tenant == tenant;
    }
    /* No one user may take every place. */
    if (all >= limit || (!tenant->is_trusted && own >= howmany(limit, 2)))
        return fail(
            error, -EDQUOT,
            "this monitor holds at most %u trainers, and half that for one user; see max_trainers",
            (unsigned)limit);
    /* An exited trainer stays until each trace that has it has been read. */
    if (tenant->trainers >= MAX_KEPT_OF_USER && !tenant->is_trusted)
        return fail(error, -EDQUOT,
                    "this monitor keeps at most %d of a user's trainers, with the exited ones that "
                    "a trace has yet to read; read or end that trace",
                    MAX_KEPT_OF_USER);
    trainer = calloc(1, sizeof(*trainer));
    if (trainer)
        trainer->log = store_log_new(&registry->store, tenant->id);
    if (!trainer || !trainer->log) {
        free(trainer);
        return fail_memory(error);
    }
    trainer->registry = registry;
    trainer->identity = *identity;
    trainer->tenant = tenant;
    tenant->trainers++;
    trainer->uid = uid;
    trainer->container = *container;
    containers_hold_again(&registry->containers, container);
    trainer->pid = trainer->step_tid = pid;
    trainer->lease = NO_LEASE;
    trainer->last_agent_record_ns = trainer->step_times.stepped_ns = monotonic_ns();
    trainer->aggregator = (struct span_aggregator){.sink = on_sum, .context = trainer};
    DL_APPEND(registry->trainers, trainer);
    *out = trainer;
    return 0;
}

int64_t registry_clock_offset_ns(struct registry *registry)
{
    int64_t best_ns = INT64_MAX, offset_ns = 0;

    for (int attempt = 0; attempt < 5; attempt++) {
        int64_t before_ns = monotonic_ns(), unix_ns = clock_ns(CLOCK_REALTIME);
        int64_t took_ns = monotonic_ns() - before_ns;

        if (took_ns < best_ns) {
            best_ns = took_ns;
            offset_ns = unix_ns - before_ns - took_ns / 2;
        }
    }
    /* Keeping the old value gives a record the same times in every trace. */
    if (llabs(offset_ns - registry->clock_offset_ns) > CLOCK_STEP_NS)
        registry->clock_offset_ns = offset_ns;
    return registry->clock_offset_ns;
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

void trainer_add_at(struct trainer *trainer, const activity_t *activity, int64_t at_ns)
{
    struct registry *registry = trainer->registry;

    if (activity->kind == RANKSCOPE_GAP)
        trainer->lost += activity->lost;
    else
        trainer->records++;
    keep(trainer, trainer->log, activity, at_ns, false);
    if (!activity_is_step(activity) || activity->unfinished)
        return;
    trainer->steps.pending++;
    step_time_detector_add_step(&trainer->step_times, activity->start_ns, activity->end_ns);
    if (registry->on_step)
        registry->on_step(registry->context, trainer, activity);
}

void trainer_add(void *trainer, const activity_t *activity)
{
    trainer_add_at(trainer, activity, activity->end_ns);
}

void trainer_add_gap(struct trainer *trainer, const char *source, uint64_t lost, int64_t start_ns,
                     int64_t end_ns)
{
    activity_t gap;

    if (!lost)
        return;
    gap = activity_gap(source, lost, start_ns, end_ns);
    trainer_add(trainer, &gap);
}

void trainer_add_kernel_span(struct trainer *trainer, const activity_t *span)
{
    if (span->end_ns - span->start_ns >= trainer->registry->config->sum_below_ns) {
        trainer->kernel_records++;
        trainer_add(trainer, span);
        return;
    }
    span_aggregator_add_span(&trainer->aggregator, span);
    if (trainer->detail_wanted)
        keep(trainer, trainer->detail, span, span->end_ns, false);
}

struct thread_id {
    struct entry entry;
    pid_t tid;
};

void trainer_note_thread_id(struct trainer *trainer, pid_t pid, pid_t own_tid, pid_t tid)
{
    const pid_t key[] = {pid, own_tid};
    size_t count = table_count(&trainer->thread_ids);
    struct thread_id *id;

    if (count >= MAX_THREAD_IDS ||
        (count >= MIN_THREAD_IDS && trainer->tenant->thread_ids >= MAX_THREAD_IDS_OF_USER))
        table_remove(&trainer->thread_ids, table_oldest(&trainer->thread_ids));
    id = table_get(&trainer->thread_ids, key, sizeof(key), sizeof(*id), SIZE_MAX);
    if (id)
        id->tid = tid;
    trainer->tenant->thread_ids += table_count(&trainer->thread_ids) - count;
}

void trainer_forget_thread_ids(struct trainer *trainer)
{
    trainer->tenant->thread_ids -= table_count(&trainer->thread_ids);
    table_clear(&trainer->thread_ids);
}

pid_t trainer_find_thread_id(const struct trainer *trainer, pid_t pid, pid_t own_tid)
{
    const pid_t key[] = {pid, own_tid};
    const struct thread_id *id = table_find(&trainer->thread_ids, key, sizeof(key));

    return id ? id->tid : -1;
}
