/* Answers `ps` with the trainers and their states, and `doctor` with the monitor's features. */
#include "plugin/core/proc.h"
#include "plugin/service/private.h"

#include <unistd.h>

/* A shorter wait is part of any step, and showing it would make the state in `ps` flicker. */
#define WAITING_NS SECOND_NS
#define MAX_FEATURES (3 + HOOK_COUNT)

struct wait {
    const struct trainer *trainer;
    pid_t step_tid;
    int64_t length_ns;
    bool named; /* `what` is from the agent or a device, which say more than an off-CPU span */
    error_text what;
};

static void consider_span(void *context, const activity_t *span)
{
    struct wait *wait = context;
    int64_t length_ns = span->end_ns - span->start_ns;

    if (length_ns < WAITING_NS || activity_is_step(span) || wait->named)
        return;
    if (span->pid && (pid_t)span->pid != wait->trainer->pid)
        return;
    /* Whether the device is in a timed collective, only its span says. */
    if (activity_is_timed_collective(span))
        return;
    if (activity_is_stream_span(span))
        length_ns = (int64_t)MIN(span->queued_ns, (uint64_t)length_ns);
    /* A device kernel that is older than the step runs in the background, and is no wait. */
    if (span->kind == RANKSCOPE_KERNEL &&
        length_ns <= monotonic_ns() - wait->trainer->step_times.stepped_ns + WAITING_NS) {
        error_format(&wait->what, "in kernel %s", span->name);
    } else if (activity_is_stream_span(span) && length_ns >= WAITING_NS) {
        error_format(&wait->what, "on its device (%s)", span->name);
    } else if (span->kind == RANKSCOPE_COMMUNICATION) {
        error_format(&wait->what, "in %s %llu%s%s", span->name, (unsigned long long)span->seq,
                     *span->comm_name ? " of " : "", span->comm_name);
    } else if (activity_is_sum_boundary(span)) {
        error_format(&wait->what, "in %s (%s)", span->name, span->domain);
    } else if (span->kind == RANKSCOPE_OFF_CPU && (pid_t)span->tid == wait->step_tid) {
        error_format(&wait->what, "%s",
                     span->on_lock ? "on a lock" : thread_state_name(span->state));
    } else {
        return;
    }
    wait->length_ns = length_ns;
    wait->named = span->kind != RANKSCOPE_OFF_CPU;
}

static void find_state(struct service *service, const struct trainer *trainer, struct arena *arena,
                       Rankscope__V1__TrainerInfo *info)
{
    const struct trainer_coverage *coverage = collector_coverage(service->collector, trainer);
    int64_t silent_ns = monotonic_ns() - coverage->last_agent_record_ns;
    struct wait wait = {.trainer = trainer, .step_tid = coverage->step_tid};
    bool has_scheduler_events = kernel_ring_of(service->kernel, trainer) >= 0 &&
                                kernel_on_since_ns(service->kernel, CLASS_SCHEDULER);
    struct proc_stat stat = {0};

    if (trainer->exited_ns) {
        info->state = RANKSCOPE__V1__TRAINER_INFO__STATE__EXITED;
        if (trainer->exit.signal)
            error_format(&wait.what, "killed by signal %u%s", trainer->exit.signal,
                         trainer->exit.oom_killed ? ", out of memory" : "");
        else if (trainer->exit.kind)
            error_format(&wait.what, "status %u", trainer->exit.status);
        info->detail = arena_text(arena, trainer->is_detached ? "detached" : wait.what.text);
        return;
    }
    collector_each_open(service->collector, trainer, consider_span, &wait);
    if (!proc_stat(trainer->pid, coverage->step_tid, &stat))
        proc_stat(trainer->pid, trainer->pid, &stat);
    /* Without the scheduler's events, silence is the only sign of how long a sleep has lasted. */
    if (!wait.length_ns && !has_scheduler_events && silent_ns >= WAITING_NS &&
        (stat.state == 'S' || stat.state == 'D'))
        wait.length_ns = silent_ns;
    if (stat.state == 'T' || stat.state == 't' ||
        !strcmp(wait.what.text, thread_state_name(RANKSCOPE_STOPPED)))
        info->state = RANKSCOPE__V1__TRAINER_INFO__STATE__STOPPED;
    else if (wait.length_ns)
        info->state = RANKSCOPE__V1__TRAINER_INFO__STATE__WAITING;
    if (!*wait.what.text && coverage->ringless_pid == trainer->pid)
        error_format(&wait.what, "its steps are not recorded");
    info->waiting_ns = (uint64_t)wait.length_ns;
    info->detail = arena_text(arena, wait.what.text);
}

static int by_job_and_rank(const void *left, const void *right)
{
    const Rankscope__V1__TrainerInfo *a = *(void *const *)left, *b = *(void *const *)right;

    return ORDER_BY(strcmp(a->job, b->job), ORDER(a->uid, b->uid), ORDER(a->attempt, b->attempt),
                    ORDER(a->rank, b->rank), ORDER(a->pid, b->pid));
}

bool service_list(struct service *service, const struct peer *peer, struct arena *arena,
                  Rankscope__V1__TrainerList *reply)
{
    const struct viewer viewer = viewer_of(service, peer);
    struct trainer *trainer;
    size_t count;

    registry_expire(service->registry);
    collector_drain(service->collector, DRAIN_WITH_OPEN);
    DL_COUNT(service->registry->trainers, trainer, count);
    reply->trainers = arena_alloc(arena, count * sizeof(void *));
    if (!reply->trainers)
        return false;
    DL_FOREACH(service->registry->trainers, trainer) {
        int ring = kernel_ring_of(service->kernel, trainer);

        if (!viewer_sees(&viewer, trainer))
            continue;
        Rankscope__V1__TrainerInfo *info = reply->trainers[reply->n_trainers++] =
            arena_alloc(arena, sizeof(*info));
        if (!info)
            return false;
        rankscope__v1__trainer_info__init(info);
        info->job = trainer->identity.job;
        info->rank = trainer->identity.rank;
        info->attempt = trainer->identity.attempt;
        info->pid = (uint32_t)trainer->pid;
        info->uid = trainer->uid;
        info->step = trainer->step;
        info->lost = trainer->lost;
        info->records = trainer->records;
        if (ring >= 0) {
            info->lease_case = RANKSCOPE__V1__TRAINER_INFO__LEASE_RING;
            info->ring = (uint32_t)ring;
        }
        find_state(service, trainer, arena, info);
    }
    qsort(reply->trainers, reply->n_trainers, sizeof(void *), by_job_and_rank);
    return true;
}

static void add_feature(Rankscope__V1__Status *reply, Rankscope__V1__Feature *features,
                        const char *name, bool works, const char *detail)
{
    Rankscope__V1__Feature *feature = &features[reply->n_features];

    rankscope__v1__feature__init(feature);
    feature->name = (char *)name;
    feature->works = works;
    feature->detail = (char *)detail;
    reply->features[reply->n_features++] = feature;
}

bool service_status(struct service *service, const struct peer *peer, struct arena *arena,
                    Rankscope__V1__Status *reply)
{
    const char *why_missing = kernel_why_missing(service->kernel);
    Rankscope__V1__Feature *features = arena_alloc(arena, MAX_FEATURES * sizeof(*features));
    const struct viewer viewer = viewer_of(service, peer);
    error_text devices;

    reply->features = arena_alloc(arena, MAX_FEATURES * sizeof(void *));
    if (!features || !reply->features)
        return false;
    reply->version = RANKSCOPE_VERSION;
    reply->host = arena_text(arena, service->registry->host);
    reply->pid = (uint32_t)getpid();
    reply->store_used_bytes = service->registry->store.used_bytes;
    reply->store_limit_bytes = service->registry->store.limit_bytes;
    LIST_EACH(const struct trainer, trainer, service->registry->trainers)
        reply->trainers += !trainer->exited_ns && viewer_sees(&viewer, trainer);
    add_feature(reply, features, "kernel events (BPF)", !why_missing, why_missing ?: "");
    for (size_t i = 0; !why_missing && i < HOOK_COUNT; i++) {
        const struct hook *hook = &kernel_hooks(service->kernel)[i];

        add_feature(reply, features, hook->name, hook->works, hook->works ? "" : hook->reason);
    }
    bool works = devices_describe(service, &viewer, &devices);
    add_feature(reply, features, "live device sources", works, arena_text(arena, devices.text));
    if (service->feature)
        add_feature(reply, features, service->feature->name, service->feature->works,
                    arena_text(arena, service->feature->detail.text));
    return true;
}
