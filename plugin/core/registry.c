/* Adds trainers within the limits, and drops those that have retired. */
#include "plugin/core/trainer_private.h"

#include <unistd.h>

#define MAX_RETIRED 1024
#define MAX_TRAINERS_PER_TENANT 2048
#define SCRATCH_BYTES (32 * MIB)
#define GROUPS_BYTES (64 * MIB)
#define CLOCK_STEP_NS MS_NS

void registry_init(struct registry *registry, const struct config *config, struct log *log)
{
    *registry = (struct registry){
        .config = config,
        .log = log,
        .store.limit_bytes = config->store_bytes,
        .scratch.limit_bytes = SCRATCH_BYTES,
        .groups.limit_bytes = GROUPS_BYTES,
    };
    gethostname(registry->host, sizeof(registry->host) - 1);
}

void registry_add_observer(struct registry *registry, struct trainer_observer *observer)
{
    observer->state_offset = offsetof(struct trainer_private, states) + registry->states_size;
    registry->states_size += roundup(observer->state_size, sizeof(max_align_t));
    DL_APPEND(registry->observers, observer);
}

void registry_remove_observer(struct registry *registry, struct trainer_observer *observer)
{
    if (!observer->prev)
        return;
    LIST_EACH(struct trainer, trainer, registry->trainers)
        if (observer->on_free)
            observer->on_free(observer->context, trainer);
    DL_DELETE(registry->observers, observer);
}

static void remove_trainer(struct registry *registry, struct trainer *trainer)
{
    LIST_EACH(const struct trainer_observer, observer, registry->observers)
        if (observer->on_free)
            observer->on_free(observer->context, trainer);
    DL_DELETE(registry->trainers, trainer);
    store_log_free(trainer->log);
    store_log_free(trainer->groups);
    containers_release(&registry->containers, &trainer->container);
    free(trainer);
}

void registry_free(struct registry *registry)
{
    while (registry->trainers)
        remove_trainer(registry, registry->trainers);
}

static void expire(struct registry *registry, struct trainer *trainer)
{
    registry->expired_until_ns = MAX(registry->expired_until_ns, trainer->retired_ns);
    LIST_EACH(const struct trainer_observer, observer, registry->observers)
        if (observer->on_expire)
            observer->on_expire(observer->context, trainer);
    remove_trainer(registry, trainer);
}

static bool may_expire(const struct trainer *trainer)
{
    return trainer->retired_ns && !trainer_is_referenced(trainer);
}

/* Picks the oldest retired trainer of the tenant that has the most, so that one tenant's many short
 * jobs cannot erase the records of another's crash. */
static struct trainer *choose_to_expire(const struct registry *registry)
{
    struct candidates {
        struct entry entry;
        unsigned count;
        struct trainer *oldest;
    } *most = NULL;
    struct table tenants = {0};

    LIST_EACH(struct trainer, trainer, registry->trainers) {
        if (!may_expire(trainer))
            continue;
        struct candidates *own =
            table_get(&tenants, &trainer->tenant, sizeof(tenant_id), sizeof(*own), SIZE_MAX);
        if (!own)
            break;
        if (!own->count++ || trainer->retired_ns < own->oldest->retired_ns)
            own->oldest = trainer;
        if (!most || own->count > most->count)
            most = own;
    }
    struct trainer *oldest = most ? most->oldest : NULL;
    table_clear(&tenants);
    return oldest;
}

void registry_expire(struct registry *registry)
{
    int64_t cutoff_ns = monotonic_ns() - registry->config->keep_exited_ns;
    struct trainer *trainer, *next;
    size_t retired = 0;

    DL_FOREACH_SAFE(registry->trainers, trainer, next) {
        if (!may_expire(trainer))
            continue;
        if (private_of(trainer)->is_discarded)
            remove_trainer(registry, trainer);
        else if (trainer->retired_ns <= cutoff_ns)
            expire(registry, trainer);
        else
            retired++;
    }
    for (; retired > MAX_RETIRED && (trainer = choose_to_expire(registry)); retired--)
        expire(registry, trainer);
}

static int check_limits(const struct registry *registry, tenant_id tenant, error_text *error)
{
    uint64_t limit = registry->config->max_trainers, running = 0, own_running = 0, own = 0;
    bool is_trusted = tenant_is_trusted(tenant);

    LIST_EACH(const struct trainer, trainer, registry->trainers) {
        running += !trainer->retired_ns;
        own_running += !trainer->retired_ns && trainer->tenant == tenant;
        own += trainer->tenant == tenant;
    }
    /* No one user may take every slot. */
    if (running >= limit || (!is_trusted && own_running >= howmany(limit, 2)))
        return fail(
            error, -EDQUOT,
            "this monitor holds at most %u trainers, and half that for one user; see max_trainers",
            (unsigned)limit);
    /* An exited trainer stays until each trace that has it has been read. */
    if (own >= MAX_TRAINERS_PER_TENANT && !is_trusted)
        return fail(error, -EDQUOT,
                    "this monitor keeps at most %d of a user's trainers, with the exited ones that "
                    "a trace has yet to read; read or end that trace",
                    MAX_TRAINERS_PER_TENANT);
    return 0;
}

int registry_add(struct registry *registry, const struct identity *identity, uid_t uid,
                 const struct container *container, pid_t pid, struct trainer **out,
                 error_text *error)
{
    tenant_id tenant = tenant_of(uid, container);

    registry_expire(registry);
    int result = check_limits(registry, tenant, error);
    if (result)
        return result;
    struct trainer *trainer = calloc(1, sizeof(struct trainer_private) + registry->states_size);
    if (!trainer)
        return fail_memory(error);
    *trainer = (struct trainer){
        .registry = registry,
        .identity = *identity,
        .tenant = tenant,
        .uid = uid,
        .container = *container,
        .pid = pid,
        .step_times.stepped_ns = monotonic_ns(),
        .log = store_log_new(&registry->store, tenant),
        .groups = store_log_new(&registry->groups, tenant),
    };
    containers_hold_again(&registry->containers, container);
    DL_APPEND(registry->trainers, trainer);
    result = trainer->log && trainer->groups ? 0 : -ENOMEM;
    LIST_EACH(const struct trainer_observer, observer, registry->observers)
        if (!result && observer->on_add)
            result = observer->on_add(observer->context, trainer);
    if (result) {
        remove_trainer(registry, trainer);
        return fail_memory(error);
    }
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
