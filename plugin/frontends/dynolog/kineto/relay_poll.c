/* What a real dynolog has seen of a process, on the word of the relay beside it. */
#include "plugin/frontends/dynolog/kineto/relay_poll.h"

#include "plugin/core/proc.h"

#include <unistd.h>

#define MAX_AGE_NS (600 * SECOND_NS)
#define ACTIVITY_PROFILER 2 /* in a poll's mask */
/* A monitor that has just started needs so long to know the trainers; their agents take 2 s. */
#define SETTLING_NS (4 * SECOND_NS)
#define LEAD_NS (500 * MS_NS)

static bool speaks_for(const struct service *service, const struct peer *peer, pid_t pid)
{
    if (container_is_host(&peer->container) &&
        (peer->uid == geteuid() || peer->uid == service->registry->config->dynolog_user))
        return true;
    return peer_may_watch(peer, pid);
}

/* The pid may have become another's while the news was on its way. */
static bool was_there(pid_t pid, int64_t age_ns)
{
    int64_t tick_ns = SECOND_NS / sysconf(_SC_CLK_TCK);
    struct proc_stat stat;

    return proc_stat(pid, pid, &stat) && !stat.has_ended &&
           (int64_t)stat.start_ticks * tick_ns <= clock_ns(CLOCK_BOOTTIME) - age_ns + tick_ns;
}

/* The latest time at which a trace can begin and still be of Kineto's window. */
static int read_deadline(const ProtobufCBinaryData *text, int64_t unix_ns, int64_t *deadline_ns,
                         error_text *error)
{
    struct kineto_options request = {0};
    struct kineto_config config;
    int result = kineto_config_parse(&config, (const char *)text->data, text->len, error);

    if (!result)
        result = kineto_options_read(&request, &config, error);
    kineto_config_free(&config);
    *deadline_ns = unix_ns + KINETO_SLACK_NS;
    /* A start that Kineto refuses is reported as that. */
    if (!request.iterations && !kineto_options_are_late(&request, unix_ns))
        *deadline_ns = request.start_unix_ns ?: *deadline_ns + request.warmup_ns;
    return result;
}

static int deliver(struct kineto_requests *requests, const struct poller *poller,
                   const ProtobufCBinaryData *text, int64_t unix_ns, error_text *error)
{
    int64_t now_ns = clock_ns(CLOCK_REALTIME), deadline_ns;
    int result = read_deadline(text, unix_ns, &deadline_ns, error);

    if (result)
        return result;
    if (now_ns > deadline_ns)
        return fail(error, -EINVAL, "its window had begun before the monitor heard of it");
    if (!poller->is_settled && !poller_trainer(poller) &&
        now_ns < MIN(deadline_ns - LEAD_NS, unix_ns + SETTLING_NS))
        return fail(error, -EAGAIN, "the monitor does not yet know its rank");
    return kineto_requests_on_config(requests, poller->ancestry.pid, (const char *)text->data,
                                     text->len, unix_ns, error);
}

int relayed_poll(struct kineto_requests *requests, const struct peer *peer,
                 const Rankscope__V1__DynologPoll *request, error_text *error)
{
    int64_t now_ns = clock_ns(CLOCK_REALTIME);
    int64_t unix_ns = request->unix_ns ? MIN(request->unix_ns, now_ns) : now_ns;
    pid_t pid = (pid_t)MIN(request->pid, INT32_MAX);
    struct poller *poller;
    int result;

    if (!peer->pid || proc_own_thread_id(peer->pid, 0))
        return fail(error, -EPERM,
                    "dynolog's pids mean other processes to the monitor; run both in one PID "
                    "namespace");
    if (unix_ns < now_ns - MAX_AGE_NS)
        return fail(error, -EINVAL, "the poll is more than ten minutes old");
    if (!pid || !was_there(pid, now_ns - unix_ns))
        return fail(error, -ENOENT, "process %d has ended", pid);
    if (!speaks_for(requests->pollers->service, peer, pid))
        return fail(error, -EPERM,
                    "user %u may not speak for another's process; give the monitor "
                    "--dynolog-user %u if that is dynolog's user",
                    peer->uid, peer->uid);
    /* The poll that drew a config has been told already, unless that was to an earlier monitor. */
    poller = request->config.len ? pollers_find(requests->pollers, pid) : NULL;
    result = poller ? 0 : pollers_on_poll(requests->pollers, pid, request->job_id, &poller, error);
    if (result)
        return result;
    poller->is_free = request->mask & ACTIVITY_PROFILER;
    poller->is_busy = !poller->is_free;
    return request->config.len ? deliver(requests, poller, &request->config, unix_ns, error) : 0;
}
